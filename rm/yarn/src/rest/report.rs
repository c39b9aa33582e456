//! An application, as YARN reports it.

use std::collections::BTreeMap;

use creel_common::lifecycle::AppState;
use creel_common::resource_request::LocalityLevel;
use creel_common::resources::{Resource, ResourceSeconds, Resources};
use creel_common::sharing::Partition;
use creel_common::time::Timestamp;
use creel_common::yarn::resource_name;
use creel_rm::service::{AppDetail, WaitingRequest};
use creel_scheduler::{AppRecord, AppView, Holding};
use serde_json::{Value, json};

use super::call::Call;
use super::reply::Fault;
use super::values::{entries, kinds, mb, merge, percent, resource, vcores};
use crate::convert::{
    self, app_state, app_type, diagnostics, final_status, label, launched_at, master_of, progress,
    queue_of,
};
use crate::notes;
use crate::shares::{Share, ratio, shares_of, used_fraction};

/// What the reports of one reply have in common.
pub struct Reporter {
    now: Timestamp,
    cluster_id: u64,
    /// Each partition's capacity, and its queues' shares.
    partitions: BTreeMap<Partition, (Resources, BTreeMap<String, Share>)>,
    everything: Resources,
    deselected: Vec<&'static str>,
}

impl Reporter {
    pub async fn new(call: &Call, deselected: Vec<&'static str>) -> Result<Self, Fault> {
        let Call { service, reader, .. } = call;
        let queues = service.entitlements(reader).await?;
        let capacities = service.partition_capacities(reader).await?;
        let everything = capacities.values().fold(Resources::NONE, |sum, it| sum.plus(it));
        let partitions = capacities.into_iter().map(|(partition, all)| {
            let shares = shares_of(&queues, &partition, &all);
            (partition, (all, shares))
        });
        Ok(Self {
            now: service.clock.now(),
            cluster_id: service.started_at().await?.0,
            partitions: partitions.collect(),
            everything,
            deselected,
        })
    }

    pub fn report(&self, call: &Call, AppDetail { view, waiting }: &AppDetail) -> Value {
        let AppView { record, cursor, .. } = view;
        let tracking = match record.state {
            AppState::Running => Some(("ApplicationMaster", record.tracking_url.as_ref())),
            state if state.has_ended() && !record.attempts.is_empty() => Some(("History", None)),
            _ => None,
        };
        let mut report = json!({
            "id": record.id, "user": record.user, "name": record.name, "queue": queue_of(record),
            "state": app_state(record), "finalStatus": final_status(record), "progress": percent(progress(record, cursor)),
            "trackingUI": tracking.map_or("UNASSIGNED", |(name, _)| name), "clusterId": self.cluster_id,
            "applicationType": app_type(record.kind.as_deref()), "priority": record.priority,
            "unmanagedApplication": record.master.is_none(),
            "appNodeLabelExpression": record.notes.get(notes::LABEL).map_or("", String::as_str), "amNodeLabelExpression": label(&record.master_partition),
            "timeouts": {"timeout": [lifetime(record, self.now)]},
            "masterNodeId": "",
        });
        if let Some((_, url)) = tracking {
            report["trackingUrl"] = url.cloned().unwrap_or_else(|| call.page_of(record.id)).into();
        }
        merge(&mut report, figures(view, self.now).into_iter().collect());
        self.add_details(&mut report, call, view);
        if !waiting.is_empty() {
            report["resourceRequests"] = waiting.iter().flat_map(request_rows).collect();
        }
        if let Value::Object(fields) = &mut report {
            fields.retain(|name, _| !self.deselected.contains(&&**name));
        }
        report
    }

    fn add_details(&self, report: &mut Value, call: &Call, view: &AppView) {
        let AppView { record, holdings, usage, tally, .. } = view;
        let in_queue = holdings.iter().filter_map(|(partition, held)| {
            let (all, shares) = self.partitions.get(partition)?;
            let used = used_fraction(&held.allocated.resources, all);
            Some(ratio(used, shares.get(&record.queue)?.capacity))
        });
        let fields = json!({
            "diagnostics": diagnostics(view),
            "applicationTags": record.tags.join(",").to_lowercase(),
            "logAggregationStatus": "DISABLED",
            "resourceSecondsMap": seconds_map(&tally.held),
            "queueUsagePercentage": percent(in_queue.fold(0.0, f64::max)),
            "clusterUsagePercentage": percent(used_fraction(&usage.allocated, &self.everything)),
        });
        merge(report, fields);
        if let Some(master) = master_of(record) {
            let fields = json!({
                "amContainerLogs": call.logs_of(master.container),
                "amHostHttpAddress": format!("{}:{}", master.address, master.port),
                "masterNodeId": format!("{}:{}", master.node, master.port),
            });
            merge(report, fields);
        }
        if !record.state.has_ended() {
            let mut holdings = holdings.clone();
            holdings.entry(Partition::DEFAULT).or_default();
            let usages = holdings
                .iter()
                .map(|(partition, held)| usage_in(partition, held, &Resources::NONE));
            report["resourceInfo"] = json!({"resourceUsagesByPartition": Value::from_iter(usages)});
        }
    }
}

/// Its times, amounts and counts.
fn figures(view: &AppView, now: Timestamp) -> Vec<(&'static str, i64)> {
    let AppView { record, usage, holdings, tally, .. } = view;
    let reserved = Holding::sum(holdings.values()).reserved.resources;
    let preempted = &tally.preempted;
    let has_run = record.state.has_ended() && !record.attempts.is_empty();
    let held = [
        ("allocatedMB", mb(&usage.allocated)),
        ("allocatedVCores", vcores(&usage.allocated)),
        ("reservedMB", mb(&reserved)),
        ("reservedVCores", vcores(&reserved)),
        ("runningContainers", usage.live_containers),
    ];
    let others = [
        ("startedTime", record.submitted_at.0),
        ("launchTime", launched_at(record).0),
        ("finishedTime", record.finished_at.unwrap_or_default().0),
        ("elapsedTime", record.finished_at.unwrap_or(now).since(record.submitted_at).millis()),
        ("memorySeconds", tally.held.seconds(&Resource::Memory) as u64),
        ("vcoreSeconds", tally.held.seconds(&Resource::Cpu) as u64),
        ("preemptedResourceMB", mb(&preempted.resources)),
        ("preemptedResourceVCores", vcores(&preempted.resources)),
        ("numNonAMContainerPreempted", preempted.tasks),
        ("numAMContainerPreempted", preempted.masters),
        ("preemptedMemorySeconds", preempted.held.seconds(&Resource::Memory) as u64),
        ("preemptedVcoreSeconds", preempted.held.seconds(&Resource::Cpu) as u64),
    ];
    let signed = |value: u64| i64::try_from(value).unwrap_or(i64::MAX);
    let held = held.map(|(name, value)| (name, if has_run { -1 } else { signed(value) }));
    held.into_iter().chain(others.map(|(name, value)| (name, signed(value)))).collect()
}

fn seconds_map(held: &ResourceSeconds) -> Value {
    entries(kinds(held.iter()).map(|it| (resource_name(&it).to_owned(), held.seconds(&it) as u64)))
}

pub fn usage_in(partition: &Partition, held: &Holding, master_limit: &Resources) -> Value {
    json!({
        "partitionName": label(partition), "used": resource(&held.allocated.resources),
        "reserved": resource(&held.reserved.resources), "pending": resource(&held.pending.resources),
        "amUsed": resource(&held.masters.resources),
        "amLimit": resource(master_limit), "userAmLimit": resource(master_limit),
    })
}

/// YARN has a row for each host, each rack and `*`, which says whether a grant may fall back to there.
fn request_rows(WaitingRequest { key, request, outstanding }: &WaitingRequest) -> Vec<Value> {
    const PLACES_SHOWN: usize = 20;
    let terms = &request.terms;
    let is_anywhere = request.nodes.is_empty() && terms.racks.is_empty()
        || terms.relax_locality && terms.relax_to == LocalityLevel::Any;
    let places =
        request.nodes.iter().map(|it| it.as_str()).chain(terms.racks.iter().map(|it| it.as_str()));
    let row = |(name, may_relax): (&str, bool)| {
        json!({
            "priority": terms.priority.max(0), "allocationRequestId": key.0, "resourceName": name,
            "capability": resource(&terms.resources), "numContainers": outstanding, "relaxLocality": may_relax,
            "nodeLabelExpression": label(&terms.partition),
            "executionTypeRequest": {"executionType": "GUARANTEED", "enforceExecutionType": false},
        })
    };
    let places = places.take(PLACES_SHOWN).map(|name| (name, true));
    places.chain([("*", is_anywhere)]).map(row).collect()
}

pub fn lifetime(record: &AppRecord, now: Timestamp) -> Value {
    let (expiry, remaining) = convert::lifetime(record, now);
    json!({"type": "LIFETIME", "expiryTime": expiry, "remainingTimeInSeconds": remaining})
}
