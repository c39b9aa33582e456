import java.lang.reflect.UndeclaredThrowableException;
import java.net.InetSocketAddress;
import java.security.PrivilegedExceptionAction;
import java.util.List;
import org.apache.hadoop.net.NetUtils;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.security.token.Token;
import org.apache.hadoop.yarn.api.*;
import org.apache.hadoop.yarn.api.protocolrecords.*;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.client.ClientRMProxy;
import org.apache.hadoop.yarn.client.NMProxy;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.ipc.YarnRPC;
import org.apache.hadoop.yarn.util.ConverterUtils;

/** Calls each protocol with its token, a wrong password and no token, and prints what comes of it. */
public class Refusals {
  static final YarnConfiguration CONF = Unmanaged.CONF;

  public static void main(String[] none) throws Exception {
    Token<?> user = UserGroupInformation.getCurrentUser().getTokens().iterator().next();
    tryTokens("client", user, () -> client().getClusterMetrics(GetClusterMetricsRequest.newInstance()));

    UserGroupInformation master = Unmanaged.submit(Unmanaged.client(), "refusals").master();
    tryTokens("master", master.getTokens().iterator().next(), () ->
        ClientRMProxy.createRMProxy(CONF, ApplicationMasterProtocol.class)
            .registerApplicationMaster(RegisterApplicationMasterRequest.newInstance("", -1, "")));

    var ask = ResourceRequest.newInstance(Priority.newInstance(0), "*", Resource.newInstance(64, 1), 1);
    AllocateResponse reply = master.doAs((PrivilegedExceptionAction<AllocateResponse>) () ->
        ClientRMProxy.createRMProxy(CONF, ApplicationMasterProtocol.class)
            .allocate(AllocateRequest.newInstance(0, 0, List.of(ask), List.of(), null)));
    NMToken token = reply.getNMTokens().get(0);
    InetSocketAddress node = NetUtils.createSocketAddr(token.getNodeId().toString());
    tryTokens("node", ConverterUtils.convertFromYarn(token.getToken(), node), () ->
        NMProxy.createNMProxy(
                CONF, ContainerManagementProtocol.class, UserGroupInformation.getCurrentUser(),
                YarnRPC.create(CONF), node)
            .getContainerStatuses(GetContainerStatusesRequest.newInstance(List.of())));

    attempt("unsupported", user, () -> client().getNewReservation(GetNewReservationRequest.newInstance()));
  }

  static ApplicationClientProtocol client() throws Exception {
    return ClientRMProxy.createRMProxy(CONF, ApplicationClientProtocol.class);
  }

  static void tryTokens(String protocol, Token<?> right, PrivilegedExceptionAction<?> call) {
    var wrong = new Token<>(right.getIdentifier(), "wrong".getBytes(), right.getKind(), right.getService());
    attempt(protocol + " wrong", wrong, call);
    attempt(protocol + " missing", null, call);
    attempt(protocol + " right", right, call);
  }

  static void attempt(String what, Token<?> token, PrivilegedExceptionAction<?> call) {
    UserGroupInformation caller = UserGroupInformation.createRemoteUser("admin");
    if (token != null) {
      caller.addToken(token);
    }
    try {
      caller.doAs(call);
      System.out.println(what + ": accepted");
    } catch (UndeclaredThrowableException wrapper) {
      System.out.println(what + ": " + wrapper.getCause().getClass().getSimpleName());
    } catch (Exception thrown) {
      System.out.println(what + ": " + thrown.getClass().getSimpleName());
    }
  }
}
