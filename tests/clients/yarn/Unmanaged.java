import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.api.records.ApplicationSubmissionContext;
import org.apache.hadoop.yarn.client.api.YarnClient;
import org.apache.hadoop.yarn.conf.YarnConfiguration;

/** An application whose master is this process, acting as {@code master}. */
record Unmanaged(ApplicationId id, UserGroupInformation master) {
  static final YarnConfiguration CONF = new YarnConfiguration();

  static YarnClient client() {
    YarnClient client = YarnClient.createYarnClient();
    client.init(CONF);
    client.start();
    return client;
  }

  static Unmanaged submit(YarnClient client, String name) throws Exception {
    ApplicationSubmissionContext context =
        client.createApplication().getApplicationSubmissionContext();
    context.setApplicationName(name);
    context.setUnmanagedAM(true);
    ApplicationId id = client.submitApplication(context);
    UserGroupInformation master = UserGroupInformation.createRemoteUser(id.toString());
    master.addToken(client.getAMRMToken(id));
    return new Unmanaged(id, master);
  }
}
