import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.mapred.ShuffleHandler;
import org.apache.hadoop.yarn.server.api.ApplicationInitializationContext;
import org.apache.hadoop.yarn.util.ConverterUtils;

/** Runs Hadoop's own shuffle on its usual port. It takes the local folder, an application, and the file of its token. */
public class HadoopsShuffle {
    public static void main(String[] args) throws Exception {
        Configuration conf = new Configuration();
        conf.set("yarn.nodemanager.local-dirs", args[0]);
        ShuffleHandler shuffle = new ShuffleHandler();
        shuffle.init(conf);
        shuffle.start();
        byte[] token = java.nio.file.Files.readAllBytes(java.nio.file.Paths.get(args[2]));
        shuffle.initializeApplication(new ApplicationInitializationContext("alice", ConverterUtils.toApplicationId(args[1]), java.nio.ByteBuffer.wrap(token)));
        System.out.println("serving");
    }
}
