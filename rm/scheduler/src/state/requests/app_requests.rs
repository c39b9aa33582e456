//! One application's part of the cross-reference map.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;
use std::sync::Arc;

use creel_common::access::Identity;
use creel_common::ids::RequestId;
use creel_common::names::GangName;
use creel_common::resource_request::{PlaceCounts, ResourceRequest, Terms};
use creel_common::resources::Resources;
use creel_common::sharing::Partition;
use creel_common::time::Timestamp;
use foldhash::HashMap;

use super::footprint::{Footprint, bytes_of_terms};
use super::{Occupancy, Place};
use crate::keys::work::charge;
use crate::keys::{Exclusion, Exclusions, RequestKey, Shape};
use crate::records::{LocalGrants, RequestCheckpoint};
use crate::state::recent::Recent;
use crate::state::shared::SharedList;

/// Orders an application's requests. The least is served first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestOrder {
    pub priority: i32,
    pub key: RequestKey,
}

impl RequestOrder {
    pub const MOST: Self = Self { priority: i32::MIN, key: RequestKey(0) };
    pub const LEAST: Self = Self { priority: i32::MAX, key: RequestKey(u32::MAX) };
}

/// A `ResourceRequest` with its counter. Once spent, it holds no more than this.
#[derive(Debug, Clone)]
pub struct PendingRequest {
    pub key: RequestKey,
    pub request: ResourceRequest,
    pub granted: u64,
    /// Those of its grants that have not completed.
    pub live: u32,
    pub nearby: LocalGrants,
    pub cancelled: bool,
    pub revision: u64,
    pub defined_in: u64,
    /// Present exactly while containers are outstanding.
    pub waiting: Option<Box<Waiting>>,
    /// Present where the request has a maximum per node or rack.
    pub occupancy: Option<Box<Occupancy>>,
    /// Where its grants have landed while it had caps.
    pub spent: Option<Box<PlaceCounts>>,
}

impl PendingRequest {
    pub fn new(key: RequestKey, request: ResourceRequest) -> Self {
        Self {
            key,
            request,
            granted: 0,
            live: 0,
            nearby: Default::default(),
            cancelled: false,
            revision: 0,
            defined_in: 0,
            waiting: None,
            occupancy: None,
            spent: None,
        }
    }

    pub fn terms(&self) -> &Terms {
        &self.request.terms
    }

    pub fn outstanding(&self) -> u64 {
        if self.waiting.is_some() { self.request.count - self.granted } else { 0 }
    }

    pub fn spent(&self) -> &PlaceCounts {
        self.spent.as_deref().unwrap_or(PlaceCounts::NONE)
    }

    pub fn is_in_gang(&self) -> bool {
        self.request.terms.gang.is_some()
    }

    /// How many containers it is granted at a time.
    pub fn at_once(&self) -> u64 {
        if self.is_in_gang() { self.outstanding() } else { 1 }
    }

    pub fn wants_more(&self) -> bool {
        !self.cancelled && self.request.count > self.granted
    }

    /// The count that holds `keep` of its containers alive.
    pub fn count_to_keep(&self, keep: u32) -> u64 {
        (self.granted + u64::from(keep)).saturating_sub(self.live.into())
    }

    pub fn has_maximum(&self) -> bool {
        self.request.terms.max_per_node.is_some() || self.request.terms.max_per_rack.is_some()
    }

    pub fn urgency(&self) -> RequestOrder {
        RequestOrder { priority: self.request.terms.priority, key: self.key }
    }

    pub fn checkpoint(&self) -> RequestCheckpoint {
        RequestCheckpoint {
            defined_in: self.defined_in,
            revision: self.revision,
            granted: self.granted,
            nearby: self.nearby,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Waiting {
    /// When the request last went from nothing outstanding to something.
    pub since: Timestamp,
    pub shape: Arc<Shape>,
    pub parking: Parking,
}

impl Waiting {
    pub fn new(terms: &Terms, since: Timestamp) -> Self {
        charge(bytes_of_terms(terms) / 32);
        Self {
            since,
            shape: Arc::new(Shape {
                resources: terms.resources.clone(),
                labels: terms.required_labels().into(),
                capabilities: terms.required_capabilities().into(),
                avoided: terms.avoid_nodes.iter().cloned().map(Exclusion::Node).collect(),
                partition: terms.partition.clone(),
                hardware: terms.hardware.clone(),
            }),
            parking: Parking::default(),
        }
    }
}

/// What must happen before a request that found no room is worth trying again.
#[derive(Debug, Clone, Default)]
pub struct Parking {
    pub places: Vec<Place>,
    pub widens_at: Option<Timestamp>,
    /// What stopped it would stop all of its application's requests of its shape, so it wakes none.
    pub speaks_for_shape: bool,
}

/// An application's outstanding containers in one partition.
#[derive(Debug, Clone, Default)]
pub struct Demand {
    /// Worth trying: new, changed or woken.
    pub(super) ready: BTreeSet<RequestOrder>,
    /// Tried and found no room, though some node could hold them.
    pub parked: BTreeSet<RequestOrder>,
    /// By size. Their total could overflow, so it is not kept.
    pub sizes: BTreeMap<Resources, u64>,
}

impl Demand {
    pub fn most_urgent(&self) -> Option<RequestKey> {
        self.ready.first().into_iter().chain(self.parked.first()).min().map(|urgency| urgency.key)
    }
}

/// What the members of one gang have in common.
pub type GangKey = (GangName, Option<u64>);

pub fn gang_key(terms: &Terms) -> Option<GangKey> {
    terms.gang.as_ref().map(|gang| (gang.name.clone(), gang.number))
}

type Entries = SharedList<PendingRequest, 256>;

#[derive(Debug, Clone, Default)]
pub struct AppRequests {
    pub blacklist: Exclusions,
    /// Whom nodes must admit.
    pub owner: Option<Identity>,
    pub(super) keys: HashMap<RequestId, RequestKey>,
    pub(super) entries: Entries,
    /// For each partition that it has asked for.
    pub(super) demands: BTreeMap<Partition, Demand>,
    /// The requests of each gang that have containers outstanding.
    pub(super) gangs: BTreeMap<GangKey, BTreeSet<RequestKey>>,
    /// Waiting out a locality delay.
    pub(super) delayed: BTreeSet<RequestOrder>,
    pub(super) outstanding: u64,
    pub(super) last_revision: u64,
    pub footprint: Footprint,
    /// A pass that wakes all its requests is about to begin.
    pub(super) is_being_woken: bool,
    /// How often one has been called for, by a change that no node shows.
    pub rewakes: u64,
    /// So that a million IDs of a few kinds hold a few terms.
    pub(super) recent_terms: Recent<Terms>,
    /// The last that was made, which the next request of the same shape shares.
    last_shape: Option<(Arc<Terms>, Arc<Shape>)>,
}

impl Index<RequestKey> for AppRequests {
    type Output = PendingRequest;

    fn index(&self, key: RequestKey) -> &PendingRequest {
        &self.entries[key.0 as usize]
    }
}

impl AppRequests {
    pub fn get(&self, id: &RequestId) -> Option<&PendingRequest> {
        self.keys.get(id).map(|key| &self[*key])
    }

    /// In order of key.
    pub fn all(&self) -> &Entries {
        &self.entries
    }

    pub fn onwards_from(&self, first: RequestKey) -> impl Iterator<Item = &PendingRequest> {
        self.entries.iter_from(first.0 as usize).inspect(|_| charge(1))
    }

    pub fn outstanding(&self) -> u64 {
        self.outstanding
    }

    pub fn last_revision(&self) -> u64 {
        self.last_revision
    }

    /// What the outstanding containers would hold.
    pub fn pending(&self) -> Resources {
        let mut pending = Resources::default();
        self.demands
            .values()
            .flat_map(|demand| &demand.sizes)
            .for_each(|(size, count)| pending.add_times(size, *count));
        pending
    }

    /// The more urgent request whose locality delay `urgency` must wait out, if there is one.
    pub fn holding_back(&self, urgency: RequestOrder) -> Option<&PendingRequest> {
        self.delayed
            .first()
            .filter(|delayed| delayed.priority < urgency.priority)
            .map(|delayed| &self[delayed.key])
    }

    pub fn next_to_try(&self, partition: &Partition) -> Option<RequestKey> {
        let first = self.demands.get(partition)?.ready.first();
        first.filter(|urgency| self.holding_back(**urgency).is_none()).map(|urgency| urgency.key)
    }

    pub fn is_ready(&self, request: &PendingRequest) -> bool {
        self.demands
            .get(&request.request.terms.partition)
            .is_some_and(|demand| demand.ready.contains(&request.urgency()))
    }

    pub fn demands(&self) -> &BTreeMap<Partition, Demand> {
        &self.demands
    }

    pub fn waiting_in(&self, gang: &GangKey) -> impl Iterator<Item = &PendingRequest> + use<'_> {
        self.gangs.get(gang).into_iter().flatten().map(|key| &self[*key])
    }

    /// The requests that are granted along with this one, in order of key: its gang, or itself.
    pub fn together_with(&self, key: RequestKey) -> impl Iterator<Item = &PendingRequest> {
        let gang = gang_key(self[key].terms()).and_then(|gang| self.gangs.get(&gang));
        let alone = gang.is_none().then_some(key);
        gang.into_iter().flatten().copied().chain(alone).map(|key| &self[key])
    }

    /// The request that stands for those, as in a reservation.
    pub fn leader(&self, key: RequestKey) -> RequestKey {
        self.together_with(key).next().map_or(key, |leader| leader.key)
    }

    /// What its next grant would take: one container, or its whole gang.
    pub fn need(&self, key: RequestKey) -> Resources {
        let mut need = Resources::NONE;
        self.together_with(key)
            .for_each(|entry| need.add_times(&entry.request.terms.resources, entry.at_once()));
        need
    }

    pub(super) fn demand_of(&mut self, key: RequestKey) -> &mut Demand {
        self.demands.entry(self.entries[key.0 as usize].terms().partition.clone()).or_default()
    }

    pub(super) fn push(&mut self, request: ResourceRequest) -> RequestKey {
        let key = RequestKey(self.entries.len() as u32);
        self.keys.insert(request.id.clone(), key);
        self.entries.push(PendingRequest::new(key, request));
        key
    }

    pub(super) fn begin_waiting(&mut self, key: RequestKey, since: Timestamp) {
        let entry = &mut self.entries[key.0 as usize];
        let terms = &entry.request.terms;
        let waiting = match &self.last_shape {
            Some((last, shape)) if Arc::ptr_eq(last, terms) => {
                Waiting { since, shape: shape.clone(), parking: Parking::default() }
            }
            _ => {
                let mut waiting = Waiting::new(terms, since);
                // Terms often differ only in a command or a priority.
                if let Some((_, shape)) = self.last_shape.take().filter(|it| it.1 == waiting.shape)
                {
                    waiting.shape = shape;
                }
                self.last_shape = Some((terms.clone(), waiting.shape.clone()));
                waiting
            }
        };
        entry.waiting = Some(Box::new(waiting));
    }

    pub(super) fn entry_mut(&mut self, key: RequestKey) -> &mut PendingRequest {
        &mut self.entries[key.0 as usize]
    }
}
