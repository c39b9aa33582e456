import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.security.PrivilegedExceptionAction;
import java.util.*;
import java.util.function.Function;
import org.apache.hadoop.yarn.api.ApplicationMasterProtocol;
import org.apache.hadoop.yarn.api.protocolrecords.*;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.client.ClientRMProxy;
import org.apache.hadoop.yarn.client.api.YarnClient;
import org.apache.hadoop.yarn.exceptions.YarnException;

/** Answers each line of JSON with one: {"op": "begin"} is a new application, and any other an allocate. */
public class RawMaster {
  public static void main(String[] none) throws Exception {
    ObjectMapper json = new ObjectMapper();
    YarnClient client = Unmanaged.client();
    ApplicationMasterProtocol rm = null;
    for (Scanner input = new Scanner(System.in); input.hasNextLine(); ) {
      JsonNode step = json.readTree(input.nextLine());
      Object answer;
      if (step.get("op").asText().equals("begin")) {
        Unmanaged app = Unmanaged.submit(client, "raw");
        rm = app.master().doAs((PrivilegedExceptionAction<ApplicationMasterProtocol>) () ->
            ClientRMProxy.createRMProxy(Unmanaged.CONF, ApplicationMasterProtocol.class));
        rm.registerApplicationMaster(RegisterApplicationMasterRequest.newInstance("", -1, ""));
        answer = app.id().toString();
      } else {
        try {
          answer = describe(rm.allocate(request(step)));
        } catch (YarnException thrown) {
          answer = Map.of("class", thrown.getClass().getName());
        }
      }
      System.out.println(json.writeValueAsString(answer));
    }
  }

  static <T> List<T> each(JsonNode items, Function<JsonNode, T> read) {
    List<T> all = new ArrayList<>();
    items.forEach(item -> all.add(read.apply(item)));
    return all;
  }

  static AllocateRequest request(JsonNode step) {
    return AllocateRequest.newInstance(
        step.get("response_id").asInt(),
        0,
        each(step.path("ask"), RawMaster::row),
        each(step.path("release"), id -> ContainerId.fromString(id.asText())),
        ResourceBlacklistRequest.newInstance(
            each(step.path("blacklist_add"), JsonNode::asText),
            each(step.path("blacklist_remove"), JsonNode::asText)));
  }

  static ResourceRequest row(JsonNode row) {
    ResourceRequest request =
        ResourceRequest.newInstance(
            Priority.newInstance(row.get("priority").asInt()),
            row.get("resource_name").asText(),
            Resource.newInstance(row.get("memory_mb").asInt(), row.get("vcores").asInt()),
            row.get("num_containers").asInt(),
            row.get("relax_locality").asBoolean());
    if (row.has("allocation_request_id")) {
      request.setAllocationRequestId(row.get("allocation_request_id").asLong());
    }
    if (row.has("gpus")) {
      request.getCapability().setResourceValue("yarn.io/gpu", row.get("gpus").asInt());
      request.setNodeLabelExpression(row.get("label").asText());
    }
    return request;
  }

  static Object describe(AllocateResponse reply) {
    var allocated = reply.getAllocatedContainers().stream().map(it -> Map.of(
        "container", it.getId().toString(),
        "node", it.getNodeId().getHost(),
        "priority", it.getPriority().getPriority(),
        "allocation_request_id", it.getAllocationRequestId(),
        "memory_mb", it.getResource().getMemorySize(),
        "gpus", it.getResource().getResourceValue("yarn.io/gpu"),
        "vcores", it.getResource().getVirtualCores()));
    var completed = reply.getCompletedContainersStatuses().stream().map(it -> Map.of(
        "container", it.getContainerId().toString(),
        "exit_status", it.getExitStatus(),
        "diagnostics", it.getDiagnostics()));
    return Map.of(
        "response_id", reply.getResponseId(),
        "allocated", allocated.toList(),
        "completed", completed.toList());
  }
}
