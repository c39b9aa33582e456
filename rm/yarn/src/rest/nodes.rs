//! Nodes.

use creel_common::lifecycle::NodeState;
use creel_common::names::HostName;
use creel_common::problem::Code;
use creel_common::resources::{Resource, UNIT};
use creel_common::text::quoted;
use creel_scheduler::NodeView;
use serde_json::{Value, json};

use super::call::Call;
use super::reply::{Envelope, Fault, Outcome, Reply};
use super::values::{available, listed, mb, merge, percent, resource, vcores};
use crate::convert::{NODE_STATES, node_id, node_state};
use crate::shares::ratio;

pub async fn list(call: Call) -> Outcome {
    let states = call.enum_values("states", &NODE_STATES)?;
    let mut nodes = call.service.node_views((&call.reader).into()).await?;
    nodes.retain(|node| states.is_empty() || states.contains(&node_state(node.state)));
    let envelope = Envelope { path: &["nodes"], is_wrapped: true, item: "node" };
    Ok(Reply::items(envelope, nodes.into_iter().map(move |node| report(&call, &node))))
}

pub async fn one(call: &Call, id: &str) -> Outcome {
    if !id.contains(':') {
        let message = format!("Invalid NodeId [{}]. Expected host:port", quoted(id));
        return Err(Fault::illegal_argument(message));
    }
    Ok(Reply::wrapped("node", report(call, &find(call, id).await?)))
}

/// A name has one node, so the port is not looked at.
pub async fn find(call: &Call, id: &str) -> Result<NodeView, Fault> {
    let not_found = || Fault::not_found(format!("nodeId, {id}, is not found"));
    let name: HostName =
        id.split(':').next().unwrap_or_default().parse().map_err(|_| not_found())?;
    let found = call.service.node_view((&call.reader).into(), name).await;
    found.map_err(|it| if it.code == Code::NotFound { not_found() } else { it.into() })
}

/// What is said of the node's utilisation is that of its containers, which is all that is measured.
fn report(call: &Call, node: &NodeView) -> Value {
    let NodeView { description: it, capacity, allocated, .. } = node;
    let is_gone = matches!(node.state, NodeState::Lost | NodeState::Drained);
    let is_running = node.state == NodeState::Running;
    let free = if is_running { available(capacity, allocated) } else { Default::default() };
    let used = call.service.measured_use(&it.name);
    let cores = used.cpu as f64 / UNIT as f64;
    let share = |used: u64, of| percent(ratio(used as f64, capacity.get(&of) as f64));
    let attributes = it.labels.iter().map(|(name, value)| {
        json!({"prefix": "nm.yarn.io", "name": name, "type": "STRING", "value": value})
    });
    let mut report = json!({
        "id": node_id(it), "nodeHostName": it.name, "rack": it.rack, "state": node_state(node.state),
        "nodeHTTPAddress": if is_gone { String::new() } else { format!("{}:{}", it.address, it.port) },
        "lastHealthUpdate": call.service.last_heartbeat(&it.name).unwrap_or_default().0,
        "version": it.version.as_deref().unwrap_or_default(),
        "healthReport": it.health_problem.as_deref().unwrap_or_default(),
        "numContainers": node.live_containers, "totalResource": resource(capacity),
        "usedMemoryMB": mb(allocated), "availMemoryMB": mb(&free),
        "usedVirtualCores": vcores(allocated), "availableVirtualCores": vcores(&free),
    });
    let fields = json!({
        "memUtilization": share(used.memory, Resource::Memory), "cpuUtilization": share(used.cpu, Resource::Cpu),
        "resourceUtilization": {
            "nodePhysicalMemoryMB": used.memory, "nodeVirtualMemoryMB": used.memory, "nodeCPUUsage": cores,
            "aggregatedContainersPhysicalMemoryMB": used.memory, "aggregatedContainersVirtualMemoryMB": used.memory,
            "containersCPUUsage": cores,
        },
        "numRunningOpportContainers": 0, "usedMemoryOpportGB": 0, "usedVirtualCoresOpport": 0, "numQueuedContainers": 0,
        "allocationTags": {}, "nodeAttributesInfo": listed("nodeAttributeInfo", attributes),
    });
    merge(&mut report, fields);
    if !is_gone {
        report["usedResource"] = resource(allocated);
        report["availableResource"] = resource(&free);
    }
    if !node.partition.is_default() {
        report["nodeLabels"] = json!([node.partition]);
    }
    report
}
