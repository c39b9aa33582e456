//! Rebuilds the scheduler from stored records.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use creel_common::ids::AppId;
use creel_common::lifecycle::{CompletionReason, ContainerState};
use creel_common::resource_request::ResourceRequest;
use creel_common::time::Timestamp;
use foldhash::HashMap;

use crate::apps::{App, Container};
use crate::nodes::Nodes;
use crate::queues::QueueTree;
use crate::requests::{Occupancy, PendingRequest, PendingRequests};
use crate::{
    AppRecord, Checkpoint, CompletionRecord, ContainerKey, Cursor, Definition, Epoch, EventKind,
    GangRecord, Journal, NodeUpdateRecord, NoticeRecord, Output, RequestKey, RequestRecord,
    Scheduler, Settings,
};

/// The records contradict each other.
#[derive(Debug)]
pub struct RecoveryError(String);

impl fmt::Display for RecoveryError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the stored state is inconsistent: {}", self.0)
    }
}

impl std::error::Error for RecoveryError {}

/// A container with all that the records say of it.
#[derive(Debug, Clone)]
pub struct ContainerHistory {
    pub container: Container,
    /// Its request as it was defined at the grant.
    pub request: ResourceRequest,
    pub completion: Option<CompletionRecord>,
    /// Only recovery reads these.
    pub notices: Vec<NoticeRecord>,
}

impl ContainerHistory {
    pub fn state(&self) -> ContainerState {
        if self.completion.is_some() { ContainerState::Completed } else { self.container.state() }
    }
}

impl Journal {
    /// Joins each grant to its request and to what happened after, in order of key.
    pub fn container_histories(
        &self,
    ) -> Result<BTreeMap<ContainerKey, ContainerHistory>, RecoveryError> {
        let revisions: HashMap<(AppId, u64), &RequestRecord> =
            self.requests.iter().map(|record| ((record.app, record.revision), record)).collect();
        let history = |grant: &crate::GrantRecord| {
            let record = revisions.get(&(grant.id.app, grant.revision));
            let Some((key, request)) =
                record.and_then(|record| Some((record.key, record.defined_request()?)))
            else {
                return Err(RecoveryError(format!("the request of {} is missing", grant.id)));
            };
            let launch = request.terms.launch.clone();
            let container =
                Container { grant: grant.clone(), request: key, launch, start: None, stop: None };
            Ok((
                grant.id.into(),
                ContainerHistory { container, request, completion: None, notices: Vec::new() },
            ))
        };
        let mut histories: BTreeMap<ContainerKey, ContainerHistory> =
            self.grants.iter().map(history).collect::<Result<_, _>>()?;
        let mut amend = |key: ContainerKey, change: &dyn Fn(&mut ContainerHistory)| {
            histories.get_mut(&key).map(change)
        };
        for launch in &self.launches {
            amend(launch.container, &|history| {
                history.container.launch = Some(launch.spec.clone())
            });
        }
        for start in &self.starts {
            amend(start.container, &|history| {
                history.container.start = Some(Box::new(start.clone()))
            });
        }
        for stop in &self.stops {
            amend(stop.container, &|history| history.container.stop = Some(stop.reason));
        }
        for notice in &self.notices {
            amend(notice.container, &|history| history.notices.push(notice.clone()));
        }
        for completion in &self.completions {
            amend(completion.container, &|history| history.completion = Some(completion.clone()));
        }
        Ok(histories)
    }
}

impl RequestRecord {
    /// The whole request, if this revision holds a definition.
    fn defined_request(&self) -> Option<ResourceRequest> {
        let Definition { nodes, terms } = self.definition.clone()?;
        Some(ResourceRequest { id: self.id.clone(), count: self.count, nodes, terms })
    }
}

/// Requests, each with the time since which it was last waiting.
pub(crate) type ReplayedRequests = BTreeMap<RequestKey, (PendingRequest, Option<Timestamp>)>;

/// One application's requests after `records`, with the counters of `checkpoint`.
pub(crate) fn replay_requests(
    mut records: Vec<RequestRecord>,
    checkpoint: &Checkpoint,
) -> Result<ReplayedRequests, RecoveryError> {
    records.sort_by_key(|record| record.revision);
    let mut requests = ReplayedRequests::new();
    for record in records {
        if let Some(request) = record.defined_request() {
            let entry = PendingRequest {
                defined_in: record.revision,
                ..PendingRequest::new(record.key, request)
            };
            requests.insert(record.key, (entry, None));
        }
        let Some((entry, since)) = requests.get_mut(&record.key) else {
            return Err(RecoveryError(format!(
                "request {} of {} has no definition",
                record.id, record.app
            )));
        };
        entry.request.count = record.count;
        entry.cancelled = record.cancelled;
        entry.revision = record.revision;
        entry.granted =
            checkpoint.requests.get(record.key.0 as usize).map_or(0, |request| request.granted);
        *since = record.waiting_since;
    }
    Ok(requests)
}

impl Scheduler {
    /// The scheduler as it was when the last of `journal` was stored. An empty one gives a new cluster.
    ///
    /// For each unsettled application the journal needs its latest checkpoint, what that refers
    /// to, all that came after, and the containers with unacknowledged events. More does no harm.
    /// The first output has those events again.
    pub fn recover(
        settings: Settings,
        epoch: Epoch,
        last_app_number: u32,
        mut journal: Journal,
    ) -> Result<Self, RecoveryError> {
        let mut scheduler = Self {
            queues: QueueTree::new(&settings),
            settings,
            epoch,
            last_app_number,
            last_session: 0,
            nodes: Nodes::default(),
            apps: HashMap::default(),
            requests: PendingRequests::default(),
            shares: BTreeMap::new(),
            workload: None,
            reservations: Default::default(),
            preemption: Default::default(),
            queued_apps: Default::default(),
            expiries: Default::default(),
            deadlines: Default::default(),
            drain_deadlines: Default::default(),
            changed_apps: Default::default(),
            capacity_changed: false,
            running_changed: false,
            headroom_changed: false,
            output: Output::default(),
        };
        let mut containers: BTreeMap<AppId, Vec<ContainerHistory>> = BTreeMap::new();
        for (key, history) in journal.container_histories()? {
            containers.entry(key.app).or_default().push(history);
        }
        let mut requests: BTreeMap<AppId, Vec<RequestRecord>> = BTreeMap::new();
        for record in journal.requests {
            requests.entry(record.app).or_default().push(record);
        }
        let mut node_updates: BTreeMap<AppId, Vec<NodeUpdateRecord>> = BTreeMap::new();
        journal.node_updates.sort_by_key(|update| update.event);
        journal
            .node_updates
            .into_iter()
            .for_each(|update| node_updates.entry(update.app).or_default().push(update));
        for (key, record) in journal.nodes {
            scheduler
                .drain_deadlines
                .extend(record.drain.and_then(|drain| drain.deadline).map(|time| (time, key)));
            if scheduler.nodes.add(record) != key {
                return Err(RecoveryError(format!("a node before number {} is missing", key.0)));
            }
            if scheduler.nodes[key].is_alive() {
                scheduler.expect_heartbeats(key);
            }
        }
        let mut unheard = Vec::new();
        for (id, record) in journal.apps.into_iter().filter(|(_, record)| !record.settled) {
            let mut checkpoint = journal.checkpoints.remove(&id).unwrap_or_default();
            let updates = node_updates.remove(&id).unwrap_or_default();
            checkpoint.last_event =
                updates.iter().map(|update| update.event).fold(checkpoint.last_event, u64::max);
            let requests = replay_requests(requests.remove(&id).unwrap_or_default(), &checkpoint)?;
            let cursor = journal.cursors.remove(&id).unwrap_or_default();
            unheard.extend(updates.into_iter().filter(|update| update.event > cursor.acknowledged));
            scheduler.restore_app(
                record,
                cursor,
                &checkpoint,
                requests,
                containers.remove(&id).unwrap_or_default(),
            )?;
        }
        // Only now does a draining node have its containers.
        unheard.into_iter().for_each(|update| scheduler.send_node_event(update));
        for GangRecord { first, members } in journal.gangs {
            let is_live = |app: &&mut App| {
                app.containers
                    .within(first.number..first.number + members.len() as u64)
                    .next()
                    .is_some()
            };
            if let Some(app) = scheduler.apps.get_mut(&first.app).filter(is_live) {
                app.gangs.insert(first.number, members);
            }
        }
        scheduler.configure();
        scheduler.output.messages.events.sort_by_key(|event| (event.container.app, event.number));
        Ok(scheduler)
    }

    fn restore_app(
        &mut self,
        record: AppRecord,
        cursor: Cursor,
        checkpoint: &Checkpoint,
        mut requests: ReplayedRequests,
        containers: Vec<ContainerHistory>,
    ) -> Result<(), RecoveryError> {
        let id = record.id;
        let queue = self.queues.find_or_add(&record.queue);
        let mut app = App {
            cursor,
            last_event: checkpoint.last_event,
            last_container: checkpoint.last_container,
            history_at_checkpoint: checkpoint.last_event + checkpoint.last_revision,
            ..App::new(record, queue)
        };
        let mut live = Vec::new();
        for ContainerHistory { container, request, completion, notices } in containers {
            let grant = &container.grant;
            let (Some(node), Some((entry, _))) =
                (self.nodes.get(grant.node), requests.get_mut(&container.request))
            else {
                return Err(RecoveryError(format!("the node of {} is missing", grant.id)));
            };
            entry.granted = entry.granted.max(grant.index + 1);
            app.last_container = app.last_container.max(grant.id.number);

            let started = container
                .start
                .iter()
                .map(|start| (start.event, EventKind::Started(start.discovery.clone())));
            let completed = completion.iter().map(|completion| {
                (completion.event, EventKind::Completed(completion.exit.clone()))
            });
            let warned = notices.iter().map(|notice| (notice.event, notice.kind()));
            let later = started.chain(warned).chain(completed).map(|(number, kind)| {
                container.event(&app.record, number, &request, node.description(), kind)
            });
            for event in
                std::iter::once(container.grant_event(&app.record, &request, node.description()))
                    .chain(later)
            {
                app.last_event = app.last_event.max(event.number);
                if event.number > cursor.acknowledged {
                    self.output.messages.events.push(event);
                }
            }
            if completion.is_none() {
                if entry.has_maximum() {
                    entry.occupancy.get_or_insert_default().add(node);
                }
                // One whose deadline has passed may have been spared. If it is wanted, it gets a new notice.
                let stands = |notice: &NoticeRecord| {
                    notice.deadline > self.epoch.started_at || container.stop.is_some()
                };
                let of_preemption = notices
                    .into_iter()
                    .filter(|notice| notice.reason == CompletionReason::Preempted);
                let notice = of_preemption.max_by_key(|notice| notice.event).filter(stands);
                self.preemption.notices.extend(notice.map(|notice| (notice.container, notice)));
                live.push(container);
            }
        }
        if cursor.acknowledged > app.last_event {
            return Err(RecoveryError(format!("{id} has acknowledged events that are missing")));
        }

        self.requests.add_app(id);
        self.requests.set_blacklist(
            id,
            app.record.blacklist.iter().filter_map(|entry| entry.parse().ok()).collect(),
        );
        for (position, (key, (mut entry, since))) in requests.into_iter().enumerate() {
            if key.0 as usize != position {
                return Err(RecoveryError(format!("a request of {id} is missing")));
            }
            if entry.has_maximum() {
                entry.occupancy.get_or_insert_with(Box::<Occupancy>::default);
            }
            self.requests.restore(id, entry, since.filter(|_| app.is_current(key)));
        }
        self.requests.retire_before(id, app.record.first_request, &self.nodes);
        self.deadlines.extend(app.record.deadlines());
        if app.record.is_queued && !app.record.state.has_ended() {
            self.queued_apps.insert((Reverse(app.record.priority), id));
        }
        self.apps.insert(id, app);
        self.changed_apps.insert(id);
        live.into_iter().for_each(|container| self.hold(container));
        Ok(())
    }
}
