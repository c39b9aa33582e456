//! Keeps each reservation's promise up to date, and wakes the requests that could borrow its room.
//!
//! The indexes show reserved room as taken, so freeing it wakes nobody. A review follows each
//! change instead, and rests in proportion to the work that it did.

use creel_common::ids::AppId;
use creel_common::resources::Resources;
use creel_common::time::{Span, Timestamp};

use super::Scheduler;
use crate::keys::RequestRef;
use crate::keys::work::{Meter, STEPS_PER_ATTEMPT, charge, within};
use crate::records::Help;
use crate::state::State;
use crate::state::requests::Place;
use crate::state::timers::Timer;

/// Of each application's most urgent waiting requests.
const REQUESTS_PER_APP: usize = 64;
/// In plain attempts, as are the next two.
const WORK_PER_REVIEW: usize = 2048;
const WORK_PER_MILLISECOND_OF_REST: usize = 20;
const WORK_PER_WAKE: usize = 2;
pub(super) const REST_AFTER_ERRAND: Span = Span::from_secs(10);

impl Scheduler {
    pub(super) fn review_reservations(&mut self, now: Timestamp) {
        self.plan_review();
        if !self.timers.take_if_due(Timer::Review, now) {
            return;
        }
        let meter = Meter::start();
        if self.state.reservations.review.resumes_after.is_none() {
            self.replan_those_due(meter, now);
            let review = &mut self.state.reservations.review;
            review.changes_seen = Some(self.state.nodes.changes.count());
            review.again_at = None;
        }
        self.wake_borrowers(now);
        self.state.reservations.review.rests_until = now + self.rest_after(meter);
    }

    fn replan_those_due(&mut self, meter: Meter, now: Timestamp) {
        let (mut due, has_changed) = (Vec::new(), self.has_changed_since_review());
        for (holder, promise) in self.state.reservations.promises_mut() {
            charge(1);
            if has_changed {
                promise.replan_at = promise.rests_until;
            }
            due.extend((promise.replan_at <= now).then_some((promise.replan_at, holder)));
        }
        due.sort_unstable();
        for (_, holder) in due.into_iter().take_while(|_| meter.attempts() < WORK_PER_REVIEW) {
            self.replan(holder, now);
        }
    }

    /// It goes on in the next review, if there are too many applications for one.
    fn wake_borrowers(&mut self, now: Timestamp) {
        let after = self.state.reservations.review.resumes_after.take();
        let (largest, mut apps) = (self.largest_idle_room(), self.app_ids());
        charge(apps.len());
        apps.retain(|app| Some(*app) > after);
        let meter = Meter::start();
        for app in apps {
            for taker in self.parked_leaders(app) {
                if let Some(from) = self.master_borrows_from(taker).filter(|from| now < *from) {
                    self.state.reservations.review.repeat_at(from);
                } else if self.may_borrow(taker, &largest, now) {
                    charge(WORK_PER_WAKE * STEPS_PER_ATTEMPT);
                    self.state.requests.wake_if_waiting(app, taker.request);
                }
            }
            if meter.attempts() >= WORK_PER_REVIEW {
                self.state.reservations.review.resumes_after = Some(app);
                break;
            }
        }
    }

    fn has_changed_since_review(&self) -> bool {
        self.state.reservations.review.changes_seen != Some(self.state.nodes.changes.count())
    }

    pub(super) fn plan_review(&mut self) {
        let reservations = &self.state.reservations;
        let review = &reservations.review;
        let due = if !reservations.has_promises() {
            None
        } else if review.resumes_after.is_some() || self.has_changed_since_review() {
            Some(Timestamp::default())
        } else {
            reservations.promises().map(|(_, it)| it.replan_at).chain(review.again_at).min()
        };
        self.timers.set(Timer::Review, due.map(|due| due.max(review.rests_until)));
    }

    /// Moves a reservation to the room that is now expected first.
    fn replan(&mut self, holder: RequestRef, now: Timestamp) {
        let meter = Meter::start();
        let rest = match within(self.longest_search, || self.room_to_reserve(holder, now)) {
            Some(Some(room)) => {
                self.hold_for_starved(holder, room, now);
                self.rest_after(meter)
            }
            Some(None) => return self.give_up_room(holder, now),
            None => {
                self.leave_help_to_errand(holder, Help::Reservation);
                REST_AFTER_ERRAND
            }
        };
        self.rest_promise(holder, rest, now);
    }

    pub(super) fn rest_promise(&mut self, holder: RequestRef, rest: Span, now: Timestamp) {
        let backoff = self.state.reservations.backoffs.get(&holder);
        let doubts = backoff.into_iter().flat_map(|it| it.doubted.values().map(|doubt| doubt.end));
        let next_trust = doubts.filter(|end| *end > now).min();
        if let Some(promise) = self.state.reservations.promise_mut(holder) {
            // Room that should be free by now may be so in amounts, and not in its parts.
            let due =
                if promise.start.at > now { promise.start.at } else { now + REST_AFTER_ERRAND };
            promise.rests_until = now + rest;
            promise.replan_at = due.min(next_trust.unwrap_or(due)).max(promise.rests_until);
        }
    }

    fn rest_after(&self, meter: Meter) -> Span {
        let work = if self.is_delegating() { meter.attempts() } else { 0 };
        Span::from_millis((work / WORK_PER_MILLISECOND_OF_REST) as u64)
    }
}

impl State {
    /// The most of each resource that is idle on any node with a promise.
    fn largest_idle_room(&self) -> Resources {
        let mut largest = Resources::NONE;
        let held = self.reservations.iter().filter(|(_, held)| held.promise().is_some());
        for node in held.flat_map(|(_, held)| held.nodes()).inspect(|_| charge(1)) {
            largest.add(&self.nodes[node].ledger.unheld().minus(&largest));
        }
        largest
    }

    fn parked_leaders(&self, app: AppId) -> Vec<RequestRef> {
        let requests = &self.requests[app];
        let parked = requests.demands().values().flat_map(|demand| &demand.parked);
        let keys = parked.take(REQUESTS_PER_APP).inspect(|_| charge(2)).map(|urgency| urgency.key);
        let leaders = keys.filter(|key| requests.leader(*key) == *key);
        leaders.map(|request| RequestRef { app, request }).collect()
    }

    /// Whether reserved room may serve it.
    fn may_borrow(&self, taker: RequestRef, largest: &Resources, now: Timestamp) -> bool {
        let (app, Some(waiting)) = (&self.apps[&taker.app], &self.requests[taker].waiting) else {
            return false;
        };
        let is_at_limit = |it: &Place| matches!(it, Place::Queue { .. });
        (largest.holds(&waiting.shape.resources) || waiting.parking.places.iter().any(is_at_limit))
            && self.nodes.free_for(&waiting.shape.partition).holds(&self.need(taker))
            && self.loan(app, taker, now).is_some_and(|it| self.lenders(it).next().is_some())
            && self.block(app, taker, now).is_none()
    }
}
