//! The cluster's info, metrics and counts of applications.

use creel_common::lifecycle::NodeState;
use creel_common::resources::{Resource, Resources};
use creel_common::sharing::Partition;
use creel_common::wire::Whoami;
use creel_rm::service::Service;
use creel_rm::service::access::Right;
use creel_scheduler::Holding;
use serde_json::json;

use super::call::Call;
use super::reply::{Fault, Outcome, Reply};
use super::values::{available, listed, mb, merge, resource, vcores};
use crate::convert::{APP_STATES, app_type, state_of};
use crate::shares::ratio;

/// The release whose API this is. Tools choose what to call by it.
const HADOOP_VERSION: &str = "3.5.0";

pub async fn info(service: &Service) -> Outcome {
    let started_at = service.started_at().await?.0;
    let build = concat!("Creel ", env!("CARGO_PKG_VERSION"));
    let fields = json!({
        "id": started_at, "startedOn": started_at, "state": "STARTED", "haState": "ACTIVE",
        "rmStateStoreName": "creel", "haZooKeeperConnectionState": "Creel does not use ZooKeeper.",
        "resourceManagerVersion": HADOOP_VERSION, "resourceManagerBuildVersion": build, "resourceManagerVersionBuiltOn": "",
        "hadoopVersion": HADOOP_VERSION, "hadoopBuildVersion": build, "hadoopVersionBuiltOn": "",
    });
    Ok(Reply::wrapped("clusterInfo", fields))
}

pub async fn user_info(call: &Call) -> Outcome {
    let user =
        Whoami::of(call.caller.clone())?.user.map_or("dr.who".to_owned(), |it| it.to_string());
    Ok(Reply::wrapped("clusterUserInfo", json!({"rmLoginUser": "creel", "requestedUser": user})))
}

/// As in YARN, the plain amounts are those of the default partition.
pub async fn metrics(call: &Call) -> Outcome {
    let Call { service, reader, .. } = call;
    let totals = service.grand_total(reader).await?;
    let nodes = service.node_views(reader.into()).await?;
    let capacities = service.partition_capacities(reader).await?;
    let (queues, _) = service.snapshot_queues(reader).await?;
    let apps =
        || queues.iter().filter(|queue| queue.parent.is_none()).flat_map(|queue| &queue.apps);
    let plain = Holding::sum(apps().filter_map(|app| app.holdings.get(&Partition::DEFAULT)));
    let across = Holding::sum(apps().flat_map(|app| app.holdings.values()));
    let capacity = capacities.get(&Partition::DEFAULT).cloned().unwrap_or_default();
    let everything = capacities.values().fold(Resources::NONE, |sum, it| sum.plus(it));
    let free = available(&capacity, &plain.allocated.resources.plus(&plain.reserved.resources));
    let active = |has_begun| {
        apps().filter(|it| it.usage.active_apps > 0 && it.has_begun == has_begun).count()
    };
    let count = |state| nodes.iter().filter(|node| node.state == state).count();
    let mut used = Resources::NONE;
    for level in nodes.iter().map(|node| service.measured_use(&node.description.name)) {
        for (it, more) in [(Resource::Cpu, level.cpu), (Resource::Memory, level.memory)] {
            used.set(&it, used.get(&it).saturating_add(more));
        }
    }
    let utilized = |it| (100.0 * ratio(used.get(&it) as f64, everything.get(&it) as f64)) as u64;
    let mut metrics = json!({
        "appsSubmitted": totals.apps(), "appsCompleted": totals.finished + totals.gave_up,
        "appsPending": active(false), "appsRunning": active(true),
        "appsFailed": totals.failed - totals.gave_up, "appsKilled": totals.killed,
        "totalMB": mb(&capacity), "totalVirtualCores": vcores(&capacity),
        "availableMB": mb(&free), "availableVirtualCores": vcores(&free),
        "utilizedMB": mb(&used), "utilizedMBPercent": utilized(Resource::Memory),
        "utilizedVirtualCores": vcores(&used), "utilizedVirtualCoresPercent": utilized(Resource::Cpu),
    });
    for (name, title, lot) in [
        ("allocated", "Allocated", plain.allocated),
        ("pending", "Pending", plain.pending),
        ("reserved", "Reserved", plain.reserved),
    ] {
        metrics[format!("{name}MB")] = mb(&lot.resources).into();
        metrics[format!("{name}VirtualCores")] = vcores(&lot.resources).into();
        metrics[format!("containers{title}")] = lot.containers.into();
    }
    let fields = json!({
        "totalNodes": nodes.len(), "activeNodes": count(NodeState::Running), "lostNodes": count(NodeState::Lost),
        "unhealthyNodes": count(NodeState::Unhealthy), "decommissioningNodes": count(NodeState::Draining),
        "decommissionedNodes": count(NodeState::Drained), "rebootedNodes": 0, "shutdownNodes": 0,
        "crossPartitionMetricsAvailable": true,
        "totalClusterResourcesAcrossPartition": resource(&everything),
        "totalUsedResourcesAcrossPartition": resource(&across.allocated.resources),
        "totalReservedResourcesAcrossPartition": resource(&across.reserved.resources),
        "totalAllocatedContainersAcrossPartition": across.allocated.containers,
        // These measure YARN's own insides.
        "rmSchedulerBusyPercent": -1, "containerAssignedPerSecond": -1,
        "rmEventQueueSize": -1, "schedulerEventQueueSize": -1,
    });
    merge(&mut metrics, fields);
    Ok(Reply::wrapped("clusterMetrics", metrics))
}

pub fn app_states(call: &Call, parameter: &str) -> Result<Vec<&'static str>, Fault> {
    call.checked_choices(parameter, "application-state", &APP_STATES)
}

pub async fn app_statistics(call: &Call) -> Outcome {
    let (states, kinds) = (app_states(call, "states")?, call.list("applicationTypes"));
    if kinds.len() > 1 {
        let message = format!("# of applicationTypes = {}; give at most one", kinds.len());
        return Err(Fault::bad(message));
    }
    let kind = kinds.first().map(|it| it.to_lowercase());
    let counts = call.service.app_counts(&call.reader).await?;
    let wanted = APP_STATES.into_iter().filter(|state| states.is_empty() || states.contains(state));
    let items = wanted.map(|state| {
        let alike = counts.iter().filter(|it| {
            state_of(it.state, it.has_final_status) == state
                && kind.as_ref().is_none_or(|kind| *kind == app_type(it.kind.as_deref()).to_lowercase())
        });
        json!({"state": state, "type": kind.as_deref().unwrap_or("*"), "count": alike.map(|it| it.count).sum::<u64>()})
    });
    Ok(Reply::wrapped("appStatInfo", listed("statItem", items)))
}
