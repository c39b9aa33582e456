import org.apache.flink.api.common.functions.MapFunction;
import org.apache.flink.api.common.serialization.SimpleStringEncoder;
import org.apache.flink.api.common.RuntimeExecutionMode;
import org.apache.flink.connector.file.sink.FileSink;
import org.apache.flink.core.fs.Path;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

/** A Flink job that sums squares into a folder in HDFS. Its tasks first wait until the file /gate has gone. */
public class Summing {
    public static void main(String[] args) throws Exception {
        StreamExecutionEnvironment flink = StreamExecutionEnvironment.getExecutionEnvironment();
        flink.setRuntimeMode(RuntimeExecutionMode.BATCH);
        flink.fromSequence(1, 1000).map(new Square()).keyBy(number -> 0).reduce(Long::sum)
            .sinkTo(FileSink.forRowFormat(new Path(args[0]), new SimpleStringEncoder<Long>()).build());
        flink.execute("summing");
    }

    static class Square implements MapFunction<Long, Long> {
        public Long map(Long number) throws Exception {
            Path gate = new Path("hdfs:///gate");
            if (number == 1) System.out.println("at the gate");
            while (number == 1 && gate.getFileSystem().exists(gate)) Thread.sleep(200);
            return number * number;
        }
    }
}
