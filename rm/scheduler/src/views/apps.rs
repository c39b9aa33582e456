//! Views of applications and their requests.

use std::sync::Arc;

use creel_common::ids::{AppId, ContainerId, RequestId};
use creel_common::lifecycle::{ContainerState, Warning};
use creel_common::names::HostName;
use creel_common::node::NodeDescription;
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::{LocalityCounts, ResourceRequest};
use creel_common::resources::Resources;
use creel_common::sharing::Weight;
use creel_common::time::Timestamp;

use super::holdings::Holdings;
use crate::decide::explain::Wait;
use crate::keys::work::charge;
use crate::keys::{MASTER_REQUEST, RequestKey};
use crate::records::{
    AppRecord, Checkpoint, Cursor, LocalGrants, RecoveryError, RequestRecord, Tally,
};
use crate::state::State;
use crate::state::apps::{App, Container, ContainerHistory};
use crate::state::requests::{PendingRequest, replay_requests};

/// In one [`Inventory`].
const MAX_EXPLAINED_REQUESTS: usize = 1000;

/// What some applications hold and want.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Usage {
    pub allocated: Resources,
    pub pending: Resources,
    pub active_apps: u64,
    pub live_containers: u64,
    pub outstanding: u64,
}

impl Usage {
    pub fn add(&mut self, other: &Self) {
        self.allocated.add(&other.allocated);
        self.pending.add(&other.pending);
        self.active_apps += other.active_apps;
        self.live_containers += other.live_containers;
        self.outstanding = self.outstanding.saturating_add(other.outstanding);
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct AppView {
    pub record: AppRecord,
    pub cursor: Cursor,
    pub usage: Usage,
    pub holdings: Holdings,
    pub tally: Tally,
    /// The one in force, which its queue may hold below its record's.
    pub weight: Weight,
    pub master_container: Option<ContainerId>,
    pub warnings: Vec<Warning>,
}

/// An application's requests and live containers as of one event.
#[derive(Debug, Clone)]
pub struct Inventory {
    pub record: AppRecord,
    pub cursor: Cursor,
    pub last_event: u64,
    pub weight: Weight,
    pub requests: Vec<RequestView>,
    pub containers: Vec<(ContainerHistory, Arc<NodeDescription>)>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RequestView {
    pub key: RequestKey,
    pub request: ResourceRequest,
    pub granted: u64,
    pub locality: LocalityCounts,
    pub outstanding: u64,
    pub cancelled: bool,
    pub wait: Option<Wait>,
}

impl RequestView {
    fn new(entry: &PendingRequest, wait: Option<Wait>) -> Self {
        charge(2);
        let PendingRequest { key, granted, nearby: LocalGrants { node, rack }, cancelled, .. } =
            *entry;
        Self {
            key,
            request: entry.request.clone(),
            granted,
            locality: LocalityCounts { node, rack, any: granted.saturating_sub(node + rack) },
            outstanding: entry.outstanding(),
            cancelled,
            wait,
        }
    }

    /// Requests of a settled application, from the revisions that its last checkpoint names.
    pub fn settled(
        records: Vec<RequestRecord>,
        checkpoint: &Checkpoint,
    ) -> Result<Vec<Self>, RecoveryError> {
        Ok(replay_requests(records, checkpoint)?
            .values()
            .map(|(entry, _)| Self::new(entry, None))
            .collect())
    }
}

impl State {
    pub(crate) fn usage(&self, app: &App) -> Usage {
        let requests = &self.requests[app.record.id];
        charge(4 + requests.demands().values().map(|it| it.sizes.len()).sum::<usize>());
        Usage {
            allocated: app.allocated.clone(),
            pending: requests.pending(),
            active_apps: u64::from(!app.record.state.has_ended()),
            live_containers: app.containers.len() as u64,
            outstanding: requests.outstanding(),
        }
    }

    /// `None`, here and below, for an application that has settled or never was.
    pub fn app(&self, id: AppId, now: Timestamp) -> Option<AppView> {
        charge(32);
        let app = self.apps.get(&id)?;
        let master_wait = app
            .record
            .master
            .and_then(|_| self.explainer(app, now).cause(&self.requests[id][MASTER_REQUEST]));
        let mut warnings = match master_wait {
            Some(cause) => vec![
                Warning::new(cause.reason.as_str(), format!("its master waits: {}", cause.detail))
                    .about(&RequestId::master()),
            ],
            None if app.record.state.has_ended() => Vec::new(),
            None => self
                .cluster_warnings()
                .into_iter()
                .chain(self.pause_cause(app).map(|cause| cause.warning()))
                .collect(),
        };
        warnings.extend(self.orphan_warning(app).into_iter().chain(self.priority_warning(app)));
        let master_container = app.master().map(|master| master.grant.id);
        Some(AppView {
            record: app.record.clone(),
            cursor: app.cursor,
            usage: self.usage(app),
            holdings: self.holdings_of(app),
            tally: app.tally_at(now),
            weight: app.weight(&self.queues),
            master_container,
            warnings,
        })
    }

    pub fn request(
        &self,
        app: AppId,
        id: &RequestId,
        now: Timestamp,
    ) -> Option<Option<RequestView>> {
        let found = self.apps.get(&app)?;
        let entry = self.requests[app].get(id);
        Some(entry.map(|entry| RequestView::new(entry, self.explainer(found, now).wait(entry))))
    }

    /// The current attempt's requests from `first` on: all of them, or those that do or do not wait.
    pub fn requests(
        &self,
        id: AppId,
        first: RequestKey,
        waiting: Option<bool>,
        now: Timestamp,
    ) -> Option<impl Iterator<Item = RequestView>> {
        let app = self.apps.get(&id)?;
        let entries = self.requests[id].onwards_from(first.max(app.record.first_request));
        let selected = entries
            .filter(move |entry| waiting.is_none_or(|waiting| waiting == entry.waiting.is_some()));
        let mut explainer = self.explainer(app, now);
        Some(selected.map(move |entry| RequestView::new(entry, explainer.wait(entry))))
    }

    /// The numbers above `after` of the application's live containers in `state`.
    pub fn containers_in(
        &self,
        id: AppId,
        state: ContainerState,
        after: u64,
    ) -> impl Iterator<Item = u64> {
        let numbers = after.saturating_add(1)..u64::MAX;
        let containers =
            self.apps.get(&id).map(|app| app.containers.within(numbers)).into_iter().flatten();
        containers
            .inspect(|_| charge(1))
            .filter(move |container| container.state() == state)
            .map(|container| container.grant.id.number)
    }

    /// `None` unless the container is live on `node`.
    pub fn state_on(&self, id: ContainerId, node: &HostName) -> Option<ContainerState> {
        let container = self.apps.get(&id.app)?.container(id)?;
        (self.nodes[container.grant.node].name() == node).then(|| container.state())
    }

    pub fn inventory(&self, id: AppId, now: Timestamp) -> Option<Inventory> {
        let app = self.apps.get(&id)?;
        // Copying a request is cheap, and explaining one is not.
        let (mut explanations, mut explainer) =
            (0..MAX_EXPLAINED_REQUESTS, self.explainer(app, now));
        let request = |entry: &PendingRequest| {
            let is_explained = entry.waiting.is_some() && explanations.next().is_some();
            RequestView::new(entry, is_explained.then(|| explainer.wait(entry)).flatten())
        };
        let first = app.record.first_request;
        Some(Inventory {
            record: app.record.clone(),
            cursor: app.cursor,
            last_event: app.last_event,
            weight: app.weight(&self.queues),
            requests: self.requests[id].onwards_from(first).map(request).collect(),
            containers: self.live_containers(id, first),
        })
    }

    /// Those of the requests from `first` on.
    pub fn live_containers(
        &self,
        id: AppId,
        first: RequestKey,
    ) -> Vec<(ContainerHistory, Arc<NodeDescription>)> {
        let all = self.apps.get(&id).into_iter().flat_map(|app| app.containers.values());
        let joined = |container: &Container| {
            charge(4);
            let request = self.requests[id][container.request].request.clone();
            let history = ContainerHistory {
                container: container.clone(),
                request,
                completion: None,
                events: Vec::new(),
            };
            (history, self.nodes[container.grant.node].description().clone())
        };
        let mut live = Vec::with_capacity(self.apps.get(&id).map_or(0, |app| app.containers.len()));
        live.extend(all.filter(|container| container.request >= first).map(joined));
        live
    }

    /// Refuses a master whose attempt is over. `None` is the owner or an admin.
    pub fn check_attempt(&self, id: AppId, attempt: Option<u32>) -> Result<(), Problem> {
        match self.apps.get(&id).zip(attempt) {
            Some((app, attempt)) if attempt != app.record.attempt => Err(attempt_is_over(attempt)),
            _ => Ok(()),
        }
    }
}

pub fn attempt_is_over(attempt: u32) -> Problem {
    Problem::new(
        Code::Forbidden,
        format!(
            "this token is for attempt {attempt}, which is over; a new master has taken its place"
        ),
    )
}
