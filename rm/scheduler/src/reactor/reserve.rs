//! Reservations against starvation: when they are made, used and given up.
//!
//! A request reserves only at the moment when a smaller one, which does not come before it in the
//! fair order, would take what it waits for. So a full cluster of like tasks reserves nothing, and
//! reserving never gains an application more than its share.

use creel_common::ids::AppId;
use creel_common::resource_request::ResourceRequest;
use creel_common::resources::Resources;
use creel_common::time::{Span, Timestamp};
use foldhash::HashMap;

use super::Scheduler;
use crate::keys::work::{Meter, within};
use crate::keys::{NodeKey, QueueKey, RequestRef};
use crate::records::{Help, RoomToReserve};
use crate::state::State;
use crate::state::nodes::{Claim, Reserved};
use crate::state::queues::CapKind;
use crate::state::requests::gang_key;
use crate::state::reservations::{Claims, HORIZON, Promise, Purpose, Reservation, claims_of};
use crate::state::timers::Timer;

/// Only an application's most urgent waiting requests are looked at, and a few sizes of those.
const REQUESTS_PER_APP: usize = 256;
const SIZES_PER_APP: usize = 8;
/// A scan of this many applications and requests is repeated at once. A longer one rests a millisecond
/// for each further one, up to this share of `reserve_after`.
const LOOKS_WITHOUT_REST: usize = 64;
const RESTS_PER_RESERVE_AFTER: u64 = 10;
/// In plain attempts, for one grant.
const LEAST_WORK_TO_GIVE_WAY: usize = 2048;
const SHORTEST_BACKOFF: Span = Span::from_secs(1);

impl Scheduler {
    /// Notes the requests that have waited for `reserve_after`, if there is anything to grant.
    pub(super) fn find_overdue(&mut self, now: Timestamp) {
        if now < self.state.reservations.rests_until || self.next_in_line().is_none() {
            return;
        }
        let parked = self.state.apps.keys().flat_map(|app| {
            let demands = self.state.requests[*app].demands().values();
            demands
                .flat_map(|demand| demand.parked.iter().take(REQUESTS_PER_APP))
                .map(|urgency| RequestRef { app: *app, request: urgency.key })
        });
        let parked: Vec<RequestRef> = parked.collect();
        let rest = (self.state.apps.len() + parked.len()).saturating_sub(LOOKS_WITHOUT_REST);
        let longest = self.state.settings.reserve_after.millis() / RESTS_PER_RESERVE_AFTER;
        self.state.reservations.rests_until = now + Span::from_millis(longest.min(rest as u64));
        self.state.reservations.overdue = Default::default();
        for of_one_app in parked.chunk_by(|a, b| a.app == b.app) {
            let mut noted = 0;
            for holder in of_one_app {
                noted += usize::from(self.note_if_overdue(*holder, now));
                if noted == SIZES_PER_APP {
                    break;
                }
            }
        }
    }

    fn note_if_overdue(&mut self, holder: RequestRef, now: Timestamp) -> bool {
        let (requests, reservations) =
            (&self.state.requests[holder.app], &mut self.state.reservations);
        let has_waited = requests[holder.request]
            .waiting
            .as_ref()
            .is_some_and(|waiting| waiting.since + self.state.settings.reserve_after <= now);
        if !has_waited
            || reservations.is_backing_off(holder, now)
            || requests.leader(holder.request) != holder.request
            || reservations.get(holder).is_some()
        {
            return false;
        }
        let need = requests.need(holder.request);
        let noted = || reservations.overdue.of_app(holder.app);
        let is_new = noted().count() < SIZES_PER_APP && noted().all(|(_, other)| *other != need);
        if is_new {
            reservations.overdue.insert(holder, &requests[holder.request], need);
        }
        is_new
    }

    /// A request was tried and must wait, for a queue's limit or else for room.
    pub(super) fn note_failure(
        &mut self,
        holder: RequestRef,
        cap: Option<(QueueKey, CapKind)>,
        now: Timestamp,
    ) {
        if self.state.reservations.has_promises()
            && let Some(from) = self.master_borrows_from(holder).filter(|from| now < *from)
        {
            self.state.reservations.review.repeat_at(from);
        }
        match self.state.reservations.get(holder) {
            None => {
                if cap.is_some() || !self.overtakes(holder, now) {
                    self.note_if_overdue(holder, now);
                }
            }
            // What it holds is no longer what it lacks.
            Some(held)
                if held.promise().is_some() && held.claims.is_empty() && held.under != cap =>
            {
                self.drop_reservation(holder);
                self.reserve_if(holder, now, |_| true);
            }
            Some(_) => {}
        }
    }

    /// Lets a request that has just found no room take the place of those whose turn comes after its own.
    fn overtakes(&mut self, holder: RequestRef, now: Timestamp) -> bool {
        let reservations = &self.state.reservations;
        if !reservations.has_promises()
            || reservations.is_backing_off(holder, now)
            || reservations.of_app(holder.app).next().is_some()
            || !self.may_reserve(holder, now)
        {
            return false;
        }
        let meter = Meter::start();
        let overtaken =
            within(self.longest_search, || self.overtaken_by(holder)).unwrap_or_default();
        if overtaken.is_empty() {
            return false;
        }
        let has_reserved = self.reserve_in_place_of(overtaken, holder, now);
        self.note_plans(holder.app, meter, now);
        has_reserved
    }

    /// The `others` keep what they hold, unless `holder` is quickly found room that is not distant.
    fn reserve_in_place_of(
        &mut self,
        others: Vec<RequestRef>,
        holder: RequestRef,
        now: Timestamp,
    ) -> bool {
        let dropped = others.into_iter().filter_map(|it| Some((it, self.drop_reservation(it)?)));
        let dropped = Vec::from_iter(dropped);
        let room = within(self.longest_search, || self.room_to_reserve(holder, now)).flatten();
        let Some(room) = room.filter(|room| room.start.at <= now + HORIZON) else {
            for (other, Reservation { purpose, claims, under, .. }) in dropped {
                self.hold_room(other, purpose, claims, under);
            }
            self.back_off(holder, now);
            return false;
        };
        self.hold_for_starved(holder, room, now);
        self.rest_promise(holder, Span::ZERO, now);
        // The next grant must find the others.
        self.state.reservations.rests_until = now;
        self.find_overdue(now);
        true
    }

    /// Lets an overdue request reserve before `taker` is granted room on `node`. True if one did.
    pub(super) fn gives_way(
        &mut self,
        taker: RequestRef,
        node: NodeKey,
        now: Timestamp,
        grants: &mut HashMap<AppId, u32>,
    ) -> bool {
        if self.state.reservations.overdue.is_empty()
            || self.state.reservations.get(taker).is_some()
        {
            return false;
        }
        // Ever more rarely within one slice, so that many overdue requests do not slow every grant.
        let granted = grants.entry(taker.app).or_default();
        if *granted < 8 || granted.is_power_of_two() {
            let taken = self.need(taker);
            let State { reservations, nodes, .. } = &self.state;
            let is_larger = |need| taken.beside(need).any(|(taken, need)| need > taken);
            let competitors = || match () {
                () if !is_larger(reservations.overdue.largest_need()) => Vec::new(),
                () if self.is_near_a_limit(taker, &taken) => reservations.overdue.all(),
                () => reservations.overdue.wanting(&nodes[node], nodes),
            };
            let (meter, most) = (Meter::start(), self.longest_search.max(LEAST_WORK_TO_GIVE_WAY));
            let competitors =
                within(most, competitors).unwrap_or_else(|| reservations.overdue.all());
            let larger = competitors.into_iter().filter(|(_, need)| is_larger(need));
            let mut larger: Vec<RequestRef> = larger.map(|(holder, _)| *holder).collect();
            larger.sort_by_cached_key(|holder| self.place_in_queue(*holder));
            let mut in_time = larger.into_iter().take_while(|_| meter.attempts() / 2 < most);
            if in_time.any(|holder| {
                let is_starved = |it: &State| it.is_starved_by(holder, taker, &it.nodes[node], now);
                self.reserve_if(holder, now, is_starved)
            }) {
                return true;
            }
        }
        *granted += 1;
        false
    }

    fn may_reserve(&mut self, holder: RequestRef, now: Timestamp) -> bool {
        self.state.apps.contains_key(&holder.app)
            && self.may_plan_for(holder.app, now)
            && !self.help_errands.has(holder, Help::Reservation)
    }

    fn reserve_if(
        &mut self,
        holder: RequestRef,
        now: Timestamp,
        is_due: impl FnOnce(&State) -> bool,
    ) -> bool {
        if !self.may_reserve(holder, now) {
            return false;
        }
        let (meter, most) = (Meter::start(), self.longest_search.max(LEAST_WORK_TO_GIVE_WAY));
        // Only the last of its tests can take long, so it has passed the others.
        let is_due = within(most, || is_due(&self.state)).unwrap_or(true);
        let has_reserved = is_due && self.reserve(holder, now);
        self.note_plans(holder.app, meter, now);
        has_reserved
    }

    /// Holds room for all of the request's next grant, or for none. Behind a limit it holds only headroom.
    fn reserve(&mut self, holder: RequestRef, now: Timestamp) -> bool {
        match within(self.longest_search, || self.room_to_reserve(holder, now)) {
            Some(Some(room)) => {
                self.hold_for_starved(holder, room, now);
                self.rest_promise(holder, Span::ZERO, now);
                return true;
            }
            Some(None) => {
                let distant = self.state.reservations.promises().filter(|(_, it)| it.is_distant());
                let distant = Vec::from_iter(distant.map(|(other, _)| other));
                if !distant.is_empty() {
                    return self.reserve_in_place_of(distant, holder, now);
                }
                self.back_off(holder, now);
            }
            None => self.leave_help_to_errand(holder, Help::Reservation),
        }
        false
    }

    /// In place of what it holds already, which is left alone if it is the same.
    pub(super) fn hold_for_starved(
        &mut self,
        holder: RequestRef,
        room: RoomToReserve,
        now: Timestamp,
    ) {
        let RoomToReserve { plans, start, late_users } = room;
        // For as long as it has waited, so in the end the doubt outlasts all that is in its way.
        let since = self.state.requests[holder].waiting.as_ref().map_or(now, |it| it.since);
        for user in late_users {
            let backoff = self.state.reservations.backoffs.entry(holder).or_default();
            backoff.doubted.insert(user, now..now + now.since(since));
        }
        let claims = claims_of(plans);
        let under = self.limit_in_the_way(holder).filter(|_| claims.is_empty());
        let held = self.state.reservations.get_mut(holder);
        let old = held.as_ref().and_then(|held| held.promise()).copied();
        let made_at = old.map_or(now, |it| it.made_at);
        let purpose =
            Purpose::Starved(Promise { start, made_at, replan_at: now, rests_until: now });
        match held.filter(|held| held.claims == claims && held.under == under) {
            Some(held) => held.purpose = purpose,
            None => {
                self.drop_reservation(holder);
                self.hold_room(holder, purpose, claims, under);
            }
        }
        // Though no node may have changed, there may be more who could borrow from it.
        if old.is_none_or(|old| old.start.at < start.at) {
            self.state.reservations.review.changes_seen = None;
        }
    }

    fn back_off(&mut self, holder: RequestRef, now: Timestamp) {
        self.state.reservations.overdue.remove(holder);
        self.state.reservations.backoffs.entry(holder).or_default().not_before =
            now + self.state.settings.reserve_after.max(SHORTEST_BACKOFF);
    }

    /// What is in its way has turned out to stay, as a master does.
    pub(super) fn give_up_room(&mut self, holder: RequestRef, now: Timestamp) {
        if self.drop_reservation(holder).is_some() {
            self.scan_for_masters_at(now + self.state.settings.reserve_after.max(SHORTEST_BACKOFF));
        }
        self.back_off(holder, now);
    }

    pub(super) fn hold_room(
        &mut self,
        holder: RequestRef,
        purpose: Purpose,
        claims: Claims,
        under: Option<(QueueKey, CapKind)>,
    ) {
        let (requests, is_urgent) =
            (&self.state.requests[holder.app], matches!(purpose, Purpose::Preempting { .. }));
        let mut amounts =
            if claims.is_empty() { requests.need(holder.request) } else { Resources::NONE };
        for ((node, key), placements) in &claims {
            let terms = requests[*key].terms();
            let particular = placements.iter().flatten().filter(|_| terms.hardware.are_binding());
            let room = Reserved {
                amounts: terms.resources.times(placements.len() as u64),
                parts: particular.map(|parts| (terms.resources.clone(), parts.clone())).collect(),
            };
            amounts.add(&room.amounts);
            self.state.nodes.claim(*node, Claim { holder, room, is_urgent });
        }
        let partition = requests[holder.request].terms().partition.clone();
        let who = self.state.apps[&holder.app].requester(holder.request, &partition);
        self.state.queues.reserve(who, under, &amounts, true);
        if let Purpose::Displacing { lapses_at } = purpose {
            self.timers.set(Timer::ReservationLapse(holder), Some(lapses_at));
        }
        self.state.reservations.insert(
            holder,
            Reservation { purpose, partition, claims, under, amounts, last_used: NodeKey(0) },
        );
        self.state.requests.wake_if_waiting(holder.app, holder.request);
    }

    /// The request has been granted one container, on `node`, or else its whole gang.
    pub(super) fn use_reservation(&mut self, holder: RequestRef, node: Option<NodeKey>) {
        let entry = &self.state.requests[holder];
        let held = self.state.reservations.get_mut(holder);
        let Some(held) = held.filter(|held| held.is_preempting() && entry.waiting.is_some()) else {
            return self.forget_reservation(holder);
        };
        // With room found elsewhere, the next pass of preemption takes back what is left over.
        let Some(claim) =
            node.map(|node| (node, holder.request)).filter(|claim| held.claims.contains_key(claim))
        else {
            return;
        };
        let size = &entry.request.terms.resources;
        if held
            .claims
            .get_mut(&claim)
            .is_some_and(|placements| placements.pop().is_some() && placements.is_empty())
        {
            held.claims.remove(&claim);
        }
        held.amounts.subtract(size);
        held.last_used = claim.0;
        self.state.nodes.unclaim(claim.0, holder, Some(size));
        let who = self.state.apps[&holder.app].requester(holder.request, &held.partition);
        self.state.queues.reserve(who, None, size, false);
        if held.claims.is_empty() {
            self.drop_reservation(holder);
        }
    }

    pub(super) fn drop_reservation(&mut self, holder: RequestRef) -> Option<Reservation> {
        let held = self.state.reservations.remove(holder)?;
        self.timers.set(Timer::ReservationLapse(holder), None);
        held.nodes().for_each(|node| self.state.nodes.unclaim(node, holder, None));
        let who = self.state.apps[&holder.app].requester(holder.request, &held.partition);
        self.state.queues.reserve(who, held.under, &held.amounts, false);
        Some(held)
    }

    /// The request has been served, changed or withdrawn, so how it fared no longer matters.
    pub(super) fn forget_reservation(&mut self, holder: RequestRef) {
        self.drop_reservation(holder);
        self.state.reservations.overdue.remove(holder);
        self.state.reservations.backoffs.remove(&holder);
    }

    pub(super) fn drop_reservations_of(&mut self, app: AppId) {
        let reservations = &self.state.reservations;
        let noted = reservations.overdue.of_app(app).map(|(holder, _)| *holder);
        let back_off =
            reservations.backoffs.range(RequestRef::all_of(app)).map(|(holder, _)| *holder);
        let held = reservations.of_app(app).map(|(holder, _)| holder);
        let holders = Vec::from_iter(held.chain(noted).chain(back_off));
        holders.into_iter().for_each(|holder| self.forget_reservation(holder));
    }

    pub(super) fn drop_reservations_on(&mut self, node: NodeKey) {
        while let Some(claim) = self.state.nodes[node].claims.first() {
            self.drop_reservation(claim.holder);
        }
    }

    /// A gang is about to gain, lose or change a member, so any room that it holds is for the wrong shape.
    pub(super) fn regroup(&mut self, app: AppId, request: &ResourceRequest) {
        let leader = gang_key(&request.terms)
            .and_then(|gang| Some(self.state.requests[app].waiting_in(&gang).next()?.key));
        leader.into_iter().for_each(|request| self.forget_reservation(RequestRef { app, request }));
    }
}
