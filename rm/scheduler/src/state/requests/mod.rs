//! The cross-reference map, which is the one truth for demand, and the indexes into it.

mod app_requests;
mod footprint;
mod occupancy;
mod replay;
mod wait_lists;

use std::collections::{BTreeSet, VecDeque};
use std::ops::Index;
use std::sync::Arc;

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
    BYTES_PER_APP, bytes_but_for_files, bytes_of_ask, bytes_of_lists, bytes_of_request,
    bytes_of_spec, bytes_of_terms, steps_to_copy,
};
pub use occupancy::Occupancy;
pub use replay::{ReplayedRequests, replay_requests};
pub use wait_lists::{Place, WORK_PER_NODE, Waiter};

use crate::keys::work::{Meter, within};
use crate::keys::{Exclusions, NodeKey, RequestKey, RequestRef, Shape};
use crate::records::{Definition, RequestRecord};
use crate::state::counts::count_down;
use crate::state::nodes::{Measure, Node, Nodes};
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
        (key, Some(self.revise(app, key, is_redefined)))
    }

    pub fn cancel(&mut self, app: AppId, key: RequestKey, nodes: &Nodes) -> RequestRecord {
        self.close(app, key, nodes);
        self.of(app).entry_mut(key).cancelled = true;
        self.revise(app, key, false)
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

    fn revise(&mut self, app: AppId, key: RequestKey, is_redefined: bool) -> RequestRecord {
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

    /// One of the request's containers has left `node`, which may lift a maximum.
    pub fn count_completion(&mut self, app: AppId, key: RequestKey, node: &Node) {
        if let Some(occupancy) = &mut self.of(app).entry_mut(key).occupancy {
            occupancy.remove(node);
            self.wake_if_waiting(app, key);
        }
    }

    pub fn set_occupancy(&mut self, app: AppId, key: RequestKey, occupancy: Occupancy) {
        self.of(app).entry_mut(key).occupancy = Some(Box::new(occupancy));
        self.wake_if_waiting(app, key);
    }

    /// Takes a request out of the ready set, to wait as `parking` says.
    pub fn repark(&mut self, app: AppId, key: RequestKey, parking: Parking, nodes: &Nodes) {
        let Some(requests) = self.by_app.get_mut(&app) else { return };
        let entry = &mut requests.entries[key.0 as usize];
        let waiter = (app, entry.urgency());
        let Some(waiting) = &mut entry.waiting else { return };
        let demand = requests.demands.entry(waiting.shape.partition.clone()).or_default();
        // One that a limit stopped has kept those behind it waiting.
        let was_ready = demand.ready.remove(&waiter.1) || waiting.parking.speaks_for_shape;
        let old = std::mem::replace(&mut waiting.parking, parking);
        match &waiting.parking.places[..] {
            [] | [Place::NewNode | Place::Aside] => demand.parked.remove(&waiter.1),
            _ => demand.parked.insert(waiter.1),
        };
        for place in &old.places {
            // It may have been woken on behalf of those behind it.
            let is_stopped_here =
                waiting.parking.speaks_for_shape && waiting.parking.places.contains(place);
            if was_ready
                && !is_stopped_here
                && let Some((_, next)) = self.wait_lists.next_after(place, &waiting.shape, waiter)
                && within(WORK_PER_NODE, || {
                    let demand = (&*waiting.shape, requests.owner.as_ref());
                    nodes.has_room(place, demand, &requests.blacklist)
                })
                .unwrap_or(true)
            {
                demand.ready.insert(next);
            }
        }
        if old.places != waiting.parking.places {
            for place in &old.places {
                self.wait_lists.remove(place, &waiting.shape, waiter);
            }
            for place in &waiting.parking.places {
                self.wait_lists.insert(place.clone(), &waiting.shape, waiter);
            }
        }
        if let Some(time) = old.widens_at {
            self.widenings.remove(&(time, waiter));
            requests.delayed.remove(&waiter.1);
        }
        if let Some(time) = waiting.parking.widens_at {
            self.widenings.insert((time, waiter));
            requests.delayed.insert(waiter.1);
        }
    }

    pub fn wake(&mut self, (app, urgency): Waiter) {
        self.of(app).demand_of(urgency.key).ready.insert(urgency);
        self.woken_apps.insert(app);
    }

    /// Notes that an application's place in line must be worked out again.
    pub fn touch(&mut self, app: AppId) {
        self.woken_apps.insert(app);
    }

    /// Parks a request that a queue's `limit` has stopped. It keeps its places on the nodes' lists,
    /// so that it can wake those behind it there once it is past the limit.
    pub fn park_at_limit(
        &mut self,
        app: AppId,
        key: RequestKey,
        limit: Place,
        speaks_for_shape: bool,
        nodes: &Nodes,
    ) {
        let old = self[app][key].waiting.iter().flat_map(|waiting| &waiting.parking.places);
        let on_nodes =
            old.filter(|place| !matches!(place, Place::Queue { .. } | Place::Aside)).cloned();
        let places = on_nodes.chain([limit]).collect();
        self.repark(app, key, Parking { places, widens_at: None, speaks_for_shape }, nodes);
    }

    /// Wakes the first of each application on one list.
    pub fn wake_list(&mut self, place: &Place, shape: &Shape) {
        self.wait_lists.heads(place, shape).into_iter().for_each(|waiter| self.wake(waiter));
    }

    /// It is [`Self::wake_some`] that does it.
    pub fn wake_all(&mut self, app: AppId) {
        self.of(app).rewakes += 1;
        if self[app].outstanding() > 0 && !std::mem::replace(&mut self.of(app).is_being_woken, true)
        {
            self.being_woken.push_back((app, RequestKey(0)));
        }
    }

    pub fn has_more_to_wake(&self) -> bool {
        !self.being_woken.is_empty()
    }

    /// Goes on with what `wake_all` has begun, for about `most` requests. Returns how many it looked at.
    pub fn wake_some(&mut self, most: usize) -> usize {
        const REQUESTS_PER_TURN: u32 = 1024;
        let mut done = 0;
        while done < most
            && let Some((app, RequestKey(first))) = self.being_woken.pop_front()
        {
            let Some(requests) = self.by_app.get_mut(&app) else { continue };
            // From here on, those that have been passed would be missed.
            requests.is_being_woken &= first > 0;
            let all = requests.all().len() as u32;
            let end = all.min(first + REQUESTS_PER_TURN);
            (first..end).for_each(|key| self.wake_if_waiting(app, RequestKey(key)));
            // A pass that is still to begin will do the rest.
            if end < all && !self[app].is_being_woken {
                self.being_woken.push_back((app, RequestKey(end)));
            }
            done += 1 + (end - first) as usize;
        }
        done
    }

    pub fn wake_if_waiting(&mut self, app: AppId, key: RequestKey) {
        let entry = &self[app][key];
        if entry.waiting.is_some() {
            self.wake((app, entry.urgency()));
        }
    }

    /// Wakes all the application's requests: even an addition can leave a level with nothing
    /// to wait for.
    pub fn set_blacklist(&mut self, app: AppId, blacklist: Exclusions) {
        self.of(app).blacklist = blacklist;
        self.wake_all(app);
    }

    /// The lists that the first of `freed` may serve, and how many of those nodes there was time for.
    pub fn lists_served_by(
        &mut self,
        freed: &[NodeKey],
        nodes: &Nodes,
        budget: usize,
    ) -> (Vec<(Place, Arc<Shape>)>, usize) {
        if self.wait_lists.is_empty() {
            return (Vec::new(), freed.len());
        }
        let (meter, mut done) = (Meter::start(), 0);
        let in_time = freed.iter().take_while(|_| meter.attempts() < budget).inspect(|_| done += 1);
        let lists = self.wait_lists.served_by(in_time.map(|key| &nodes[*key]), nodes);
        (lists, done)
    }

    /// Wakes those whose names or levels may mean something else now that `node` has come, gone
    /// or changed. Call it on each side of a change.
    pub fn wake_for_node(&mut self, node: &Node) {
        let meter = Meter::start();
        let mut waiters = self.wait_lists.all_at(&Place::Host(node.stem.clone()), |_| true);
        for place in [Place::Rack(node.rack().clone()), Place::NewNode] {
            let may_fit = |it: &Shape| node.may_fit(it, Measure::Capacity, meter, WORK_PER_NODE);
            waiters.extend(self.wait_lists.all_at(&place, may_fit));
        }
        waiters.into_iter().for_each(|waiter| self.wake(waiter));
    }

    pub fn wake_widened(&mut self, now: Timestamp) {
        while let Some((time, waiter)) = self.widenings.first().copied()
            && time <= now
        {
            self.widenings.pop_first();
            self.wake(waiter);
        }
    }

    pub fn next_widening(&self) -> Option<Timestamp> {
        self.widenings.first().map(|(time, _)| *time)
    }

    pub fn pop_woken_app(&mut self) -> Option<AppId> {
        self.woken_apps.pop_first()
    }

    pub fn has_woken_apps(&self) -> bool {
        !self.woken_apps.is_empty()
    }

    pub fn wait_list_entries(&self) -> usize {
        self.wait_lists.entries()
    }
}
