import java.lang.reflect.*;
import java.util.*;
import org.apache.hadoop.yarn.api.*;
import org.apache.hadoop.yarn.api.protocolrecords.*;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.client.ClientRMProxy;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.api.ResourceManagerAdministrationProtocol;
import org.apache.hadoop.yarn.util.*;

/** Calls every method that this Hadoop's clients have, about one application, and prints what comes of each. */
public class Methods {
    public static void main(String[] args) throws Exception {
        ApplicationId app = ConverterUtils.toApplicationId(args[0]);
        ApplicationAttemptId attempt = ApplicationAttemptId.newInstance(app, 1);
        Map<String, Object> known = new HashMap<>();
        known.put("setApplicationId", app);
        known.put("setApplicationAttemptId", attempt);
        known.put("setContainerId", ContainerId.newContainerId(attempt, 1));
        known.put("setQueueName", "default");
        known.put("setRenewer", "alice");
        for (Class<?> protocol : new Class<?>[] {ApplicationClientProtocol.class, ResourceManagerAdministrationProtocol.class}) {
            Object proxy = ClientRMProxy.createRMProxy(new YarnConfiguration(), protocol);
            for (Method method : protocol.getMethods()) {
                Class<?> type = method.getParameterTypes()[0];
                Object request = type == String.class ? "alice" : Records.newRecord(type);
                for (Method setter : type.getMethods()) {
                    if (known.containsKey(setter.getName())) setter.invoke(request, known.get(setter.getName()));
                }
                String outcome = "ok";
                try {
                    method.invoke(proxy, request);
                } catch (InvocationTargetException failure) {
                    outcome = failure.getCause().toString().split("\n")[0];
                }
                System.out.println(method.getName() + " " + outcome);
            }
        }
        System.exit(0);
    }
}
