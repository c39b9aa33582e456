import java.security.PrivilegedExceptionAction;
import org.apache.hadoop.fs.*;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.security.token.Token;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.client.ClientRMProxy;
import org.apache.hadoop.yarn.client.api.YarnClient;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.util.ConverterUtils;
import org.apache.hadoop.yarn.util.Records;

/** As the proxy user that it is given, unless that is "-": submits an application, or else does as it is told. */
public class Submitter {
    public static void main(String[] args) throws Exception {
        UserGroupInformation user = UserGroupInformation.getLoginUser();
        if (!args[0].equals("-")) user = UserGroupInformation.createProxyUser(args[0], user);
        user.doAs((PrivilegedExceptionAction<Void>) () -> {
            run(args.length > 1 ? args[1] : "submit", args.length > 2 ? new Path(args[2]) : null);
            return null;
        });
    }

    static void run(String verb, Path path) throws Exception {
        YarnConfiguration conf = new YarnConfiguration();
        // Otherwise a refusal to sign in would be tried at each standby for a quarter of an hour.
        conf.setInt("yarn.client.failover-max-attempts", 3);
        YarnClient client = YarnClient.createYarnClient();
        client.init(conf);
        client.start();
        if (verb.equals("locate")) {
            RemoteIterator<LocatedFileStatus> files = FileSystem.get(conf).listFiles(path, false);
            while (files.hasNext()) {
                LocatedFileStatus file = files.next();
                if (file.getLen() > 0) System.out.println(file.getPath().getName() + " " + file.getBlockLocations()[0].getHosts()[0]);
            }
        } else if (verb.equals("delegate")) {
            Text service = ClientRMProxy.getRMDelegationTokenService(conf);
            Token<?> token = ConverterUtils.convertFromYarn(client.getRMDelegationToken(new Text("alice")), service);
            if (token.renew(conf) < System.currentTimeMillis()) throw new AssertionError("it has expired");
            Credentials credentials = new Credentials();
            credentials.addToken(service, token);
            credentials.writeTokenStorageFile(new Path("file://" + path), conf);
        } else if (verb.equals("cancel")) {
            for (Token<?> token : Credentials.readTokenStorageFile(new java.io.File(path.toString()), conf).getAllTokens()) token.cancel(conf);
        } else {
            ApplicationSubmissionContext context = client.createApplication().getApplicationSubmissionContext();
            context.setUnmanagedAM(true);
            context.setAMContainerSpec(Records.newRecord(ContainerLaunchContext.class));
            ApplicationId id = client.submitApplication(context);
            client.killApplication(id);
            System.out.println(id);
        }
    }
}
