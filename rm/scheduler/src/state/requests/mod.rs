//! The cross-reference map, which is the one truth for demand, and the indexes into it.

mod app_requests;
mod footprint;
mod occupancy;
mod parking;
mod replay;
mod wait_lists;

use std::collections::{BTreeSet, VecDeque};
use std::ops::Index;

use creel_common::access::Identity;
use creel_common::ids::AppId;
use creel_common::names::UserName;
use creel_common::resource_request::{LocalityLevel, ResourceRequest};
use creel_common::time::Timestamp;
use foldhash::HashMap;

pub use app_requests::{
    AppRequests, GangKey, Parking, PendingRequest, RequestOrder, Waiting, gang_key,
};
pub use footprint::{
    BYTES_PER_APP, BYTES_PER_HOST, BYTES_PER_SHAPE, BYTES_PER_TERMS, bytes_but_for_files,
    bytes_of_ask, bytes_of_lists, bytes_of_request, bytes_of_sets, bytes_of_spec, bytes_of_terms,
    steps_to_copy,
};
pub use occupancy::Occupancy;
pub use replay::{ReplayedRequests, replay_requests};
pub use wait_lists::{Place, WORK_PER_NODE, Waiter};

use crate::keys::{RequestKey, RequestRef};
use crate::records::{Definition, RequestRecord};
use crate::state::counts::count_down;
use crate::state::nodes::{Node, Nodes};
use crate::state::shared::{Shared, SharedMap};
use footprint::Footprint;
use wait_lists::WaitLists;

/// The most request IDs that one application may use in its life.
pub const MAX_REQUEST_IDS: usize = 2_000_000;

/// Maps (`AppId`, `RequestId`) to a `ResourceRequest` and its counter.
///
/// A request with containers outstanding is ready to be tried, or parked on wait lists, or both.
#[derive(Debug, Default)]
pub struct PendingRequests {
    by_app: SharedMap<AppId, AppRequests>,
    /// Roughly the memory that each user's applications and requests take.
    bytes_by_user: Shared<HashMap<UserName, usize>>,
    pub wait_lists: WaitLists,
    widenings: BTreeSet<(Timestamp, Waiter)>,
    /// Applications whose place in line may be out of date.
    woken_apps: BTreeSet<AppId>,
    /// Applications whose requests are all to be woken, in turn, with how far each has got.
    being_woken: VecDeque<(AppId, RequestKey)>,
}

impl Index<AppId> for PendingRequests {
    type Output = AppRequests;

    fn index(&self, app: AppId) -> &AppRequests {
        &self.by_app[&app]
    }
}

impl Index<RequestRef> for PendingRequests {
    type Output = PendingRequest;

    fn index(&self, RequestRef { app, request }: RequestRef) -> &PendingRequest {
        &self[app][request]
    }
}

impl PendingRequests {
    pub fn snapshot(&self) -> Self {
        let (by_app, bytes_by_user) = (self.by_app.clone(), self.bytes_by_user.clone());
        Self { by_app, bytes_by_user, wait_lists: self.wait_lists.outline(), ..Self::default() }
    }

    pub fn add_app(&mut self, app: AppId, owner: Identity) {
        *self.bytes_by_user.entry(owner.user.clone()).or_default() += BYTES_PER_APP;
        self.of(app).owner = Some(owner);
    }

    pub fn bytes_of_user(&self, user: &UserName) -> usize {
        self.bytes_by_user.get(user).copied().unwrap_or(0)
    }

    /// Changes what the application counts as taking, and its user with it.
    pub fn count_bytes(&mut self, app: AppId, count: impl FnOnce(&mut Footprint)) {
        let AppRequests { footprint, owner, .. } = self.by_app.get_or_default(app);
        let before = footprint.bytes();
        count(footprint);
        let user = owner.as_ref().filter(|_| footprint.bytes() != before).map(|it| &it.user);
        if let Some(bytes) = user.and_then(|user| self.bytes_by_user.get_mut(user)) {
            *bytes = *bytes + footprint.bytes() - before;
        }
    }

    /// The owner's groups have changed, and with them the nodes that it may use.
    pub fn set_owner(&mut self, app: AppId, owner: Identity) {
        self.of(app).owner = Some(owner);
        self.wake_all(app);
    }

    /// Forgets an application whose requests are all closed.
    pub fn remove_app(&mut self, app: AppId) {
        if let Some(AppRequests { owner: Some(owner), footprint, .. }) = self.by_app.remove(&app) {
            let left = self.bytes_of_user(&owner.user) - footprint.bytes() - BYTES_PER_APP;
            self.bytes_by_user.remove(&owner.user);
            self.bytes_by_user.extend((left > 0).then_some((owner.user, left)));
        }
        self.woken_apps.remove(&app);
    }

    fn of(&mut self, app: AppId) -> &mut AppRequests {
        self.by_app.get_or_default(app)
    }

    /// Adds or changes a request. The record is `None` if that changes nothing.
    pub fn ask(
        &mut self,
        app: AppId,
        mut request: ResourceRequest,
        nodes: &Nodes,
        now: Timestamp,
    ) -> (RequestKey, Option<RequestRecord>) {
        let requests = self.of(app);
        let known_ids = requests.all().len();
        let (key, is_redefined) = match requests.get(&request.id) {
            Some(known) if known.request == request => return (known.key, None),
            Some(known) => (
                known.key,
                (&known.request.nodes, &known.request.terms) != (&request.nodes, &request.terms),
            ),
            None => (requests.push(request.clone()), true),
        };
        if is_redefined {
            request.terms = requests.recent_terms.share(request.terms);
        }
        let since = self.close(app, key, nodes).unwrap_or(now);
        if is_redefined {
            self.count_bytes(app, |it| it.count_request(&request, true));
            let before = std::mem::replace(&mut self.of(app).entry_mut(key).request, request);
            if (key.0 as usize) < known_ids {
                self.count_bytes(app, |it| it.count_request(&before, false));
            }
        } else {
            self.of(app).entry_mut(key).request.count = request.count;
        }
        self.open(app, key, since);
        (key, Some(self.revise(app, key, is_redefined, now)))
    }

    pub fn cancel(
        &mut self,
        app: AppId,
        key: RequestKey,
        nodes: &Nodes,
        now: Timestamp,
    ) -> RequestRecord {
        self.close(app, key, nodes);
        self.of(app).entry_mut(key).cancelled = true;
        self.revise(app, key, false, now)
    }

    /// Ends the demand of up to `most` requests from `first` on. Returns the next, if there is one.
    pub fn close_some(
        &mut self,
        app: AppId,
        first: RequestKey,
        most: u32,
        nodes: &Nodes,
    ) -> Option<RequestKey> {
        let all = self[app].all().len() as u32;
        let end = all.min(first.0 + most);
        (first.0..end).for_each(|key| _ = self.close(app, RequestKey(key), nodes));
        (end < all).then_some(RequestKey(end))
    }

    /// Ends the requests before `first`, except for the master's own, and frees their IDs.
    pub fn retire_before(&mut self, app: AppId, first: RequestKey, nodes: &Nodes) {
        let retired = self.of(app).keys.extract_if(|id, key| *key < first && !id.is_master());
        let mut keys: Vec<RequestKey> = retired.map(|(_, key)| key).collect();
        keys.sort_unstable();
        for key in keys {
            self.close(app, key, nodes);
        }
    }

    /// Puts back a stored request, whose key must be the next. `since` is for one that waits.
    pub fn restore(&mut self, app: AppId, mut entry: PendingRequest, since: Option<Timestamp>) {
        let requests = self.of(app);
        entry.request.terms = requests.recent_terms.share(entry.request.terms);
        requests.last_revision = requests.last_revision.max(entry.revision);
        let key = requests.push(entry.request.clone());
        self.count_bytes(app, |it| it.count_request(&entry.request, true));
        *self.of(app).entry_mut(key) = entry;
        if let Some(since) = since {
            self.open(app, key, since);
        }
    }

    fn revise(
        &mut self,
        app: AppId,
        key: RequestKey,
        is_redefined: bool,
        at: Timestamp,
    ) -> RequestRecord {
        let requests = self.of(app);
        requests.last_revision += 1;
        let revision = requests.last_revision;
        let entry = requests.entry_mut(key);
        entry.revision = revision;
        if is_redefined {
            entry.defined_in = revision;
        }
        let ResourceRequest { id, count, nodes, terms } = &entry.request;
        RequestRecord {
            app,
            revision,
            key,
            id: id.clone(),
            count: *count,
            cancelled: entry.cancelled,
            at,
            waiting_since: entry.waiting.as_ref().map(|waiting| waiting.since),
            definition: is_redefined
                .then(|| Definition { nodes: nodes.clone(), terms: terms.clone() }),
        }
    }

    /// Counts a request's demand, if it has any, and makes it ready.
    fn open(&mut self, app: AppId, key: RequestKey, since: Timestamp) {
        let requests = self.of(app);
        if !requests[key].wants_more() {
            return;
        }
        requests.begin_waiting(key, since);
        let entry = &requests[key];
        let (size, outstanding, urgency) =
            (entry.request.terms.resources.clone(), entry.outstanding(), entry.urgency());
        if let Some(gang) = gang_key(&entry.request.terms) {
            requests.gangs.entry(gang).or_default().insert(key);
        }
        *requests.demand_of(key).sizes.entry(size).or_default() += outstanding;
        requests.outstanding += outstanding;
        self.wake((app, urgency));
    }

    /// Withdraws a request's demand. Returns since when it had been waiting.
    fn close(&mut self, app: AppId, key: RequestKey, nodes: &Nodes) -> Option<Timestamp> {
        self.repark(app, key, Parking::default(), nodes);
        let requests = self.of(app);
        let entry = requests.entry_mut(key);
        let outstanding = entry.outstanding();
        let waiting = entry.waiting.take()?;
        let gang = gang_key(&entry.request.terms);
        count_down(&mut requests.demand_of(key).sizes, &waiting.shape.resources, outstanding);
        requests.outstanding -= outstanding;
        if let Some(gang) = gang
            && let Some(members) = requests.gangs.get_mut(&gang)
        {
            members.remove(&key);
            // What is left of the gang may fit.
            match members.first().copied() {
                Some(other) => self.wake_if_waiting(app, other),
                None => drop(requests.gangs.remove(&gang)),
            }
        }
        Some(waiting.since)
    }

    /// Lowers the one counter behind all of a request's alternatives. Returns the grant's index.
    pub fn count_grant(
        &mut self,
        app: AppId,
        key: RequestKey,
        node: &Node,
        locality: LocalityLevel,
        nodes: &Nodes,
    ) -> u64 {
        if self[app][key].outstanding() == 1 {
            self.close(app, key, nodes);
        } else {
            let requests = self.of(app);
            let size = requests[key].terms().resources.clone();
            count_down(&mut requests.demand_of(key).sizes, &size, 1);
            requests.outstanding -= 1;
        }
        let entry = self.of(app).entry_mut(key);
        if let Some(occupancy) = &mut entry.occupancy {
            occupancy.add(node);
        }
        if entry.request.terms.caps.is_some() {
            entry.spent.get_or_insert_default().count(node.description());
        }
        entry.nearby.count(locality);
        entry.granted += 1;
        entry.granted - 1
    }

    /// Counts grants that a backup lacks.
    pub fn raise_granted(&mut self, app: AppId, key: RequestKey, granted: u64, nodes: &Nodes) {
        let since = self.close(app, key, nodes);
        let entry = self.of(app).entry_mut(key);
        entry.granted = entry.granted.max(granted);
        since.into_iter().for_each(|since| self.open(app, key, since));
    }

    /// One of those has been found on `node`.
    pub fn count_arrival(&mut self, app: AppId, key: RequestKey, node: &Node) {
        if let Some(occupancy) = &mut self.of(app).entry_mut(key).occupancy {
            occupancy.add(node);
        }
    }

    pub fn count_live(&mut self, app: AppId, key: RequestKey) {
        self.of(app).entry_mut(key).live += 1;
    }

    /// One of the request's containers has left `node`, which may lift a maximum.
    pub fn count_completion(&mut self, app: AppId, key: RequestKey, node: &Node) {
        let entry = self.of(app).entry_mut(key);
        entry.live -= 1;
        if let Some(occupancy) = &mut entry.occupancy {
            occupancy.remove(node);
            self.wake_if_waiting(app, key);
        }
    }

    pub fn set_occupancy(&mut self, app: AppId, key: RequestKey, occupancy: Occupancy) {
        self.of(app).entry_mut(key).occupancy = Some(Box::new(occupancy));
        self.wake_if_waiting(app, key);
    }
}
