//! The scheduling loop: the fairest application's most urgent request, one grant at a time.

use creel_common::ids::AppId;
use creel_common::sharing::Partition;
use creel_common::time::Timestamp;
use foldhash::HashMap;

use super::Scheduler;
use super::rankings::Search;
use crate::decide::attempt::Attempt;
use crate::decide::order::MAX_UNACKNOWLEDGED_EVENTS;
use crate::keys::{QueueKey, RequestRef};
use crate::state::State;
use crate::state::requests::Place;
use crate::state::timers::Timer;

impl Scheduler {
    /// Returns the work done, in plain attempts. Its last attempt may take it past `budget`.
    pub(super) fn schedule(&mut self, now: Timestamp, budget: usize) -> usize {
        self.run_timers(now);
        self.catch_up();
        self.find_overdue(now);
        let (mut grants, mut work) = (HashMap::default(), 0);
        while work < budget
            && let Some((app, partition)) = self.next_in_line()
        {
            let partition = partition.clone();
            let is_alone = self.is_alone_in_line(app);
            loop {
                work += self.try_next_request(app, &partition, now, &mut grants);
                if !is_alone || work >= budget || !self.keeps_turn(app, &partition) {
                    break;
                }
            }
            self.update_shares(app);
            self.catch_up();
        }
        work += self.rank_for_those_aside(now, budget.div_ceil(2));
        self.preempt(now);
        self.displace_masters(now);
        work
    }

    /// Whether one that was alone in line would be next again, which spares working out the shares.
    fn keeps_turn(&self, app: AppId, partition: &Partition) -> bool {
        let app = &self.state.apps[&app];
        !self.is_behind()
            && self.openings.is_empty()
            && self.state.requests[app.record.id].next_to_try(partition).is_some()
            && app.unacknowledged() < MAX_UNACKNOWLEDGED_EVENTS
            // Giving way reads the shares.
            && self.state.reservations.overdue.is_empty()
    }

    /// When `schedule` next has something to do, if nothing else happens. It may be in the past.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        if self.next_in_line().is_some() || self.is_behind() || self.rankings.has_work() {
            return Some(Timestamp::default());
        }
        self.timers.next().into_iter().chain(self.state.requests.next_widening()).min()
    }

    fn run_timers(&mut self, now: Timestamp) {
        for timer in self.timers.due(now) {
            match timer {
                // These two follow placement, which may leave them nothing to do.
                Timer::PreemptionPass | Timer::MasterScan => {}
                // An earlier one may have cancelled it.
                _ if !self.timers.take_if_due(timer, now) => {}
                Timer::AppDeadline(app, _) => self.enforce_deadlines(app, now),
                Timer::DrainDeadline(node) => self.enforce_drain(node, now),
                Timer::UnlaunchedGrant(app) => self.expire_unlaunched(app, now),
                Timer::ReservationLapse(holder) => self.lapse(holder, now),
            }
        }
        self.state.requests.wake_widened(now);
    }

    fn is_behind(&self) -> bool {
        self.state.requests.has_woken_apps()
            || self.state.nodes.has_freed()
            || self.state.queues.has_relieved()
            || self.capacity_changed
            || self.running_changed
    }

    /// Makes ready the requests that freed space or headroom may now serve, and puts the line in order.
    fn catch_up(&mut self) {
        loop {
            if !self.is_behind() {
                self.wake_next_for_openings();
            }
            if !self.is_behind() {
                return;
            }
            if std::mem::take(&mut self.capacity_changed) {
                self.reshare();
            }
            self.admit_queued_apps();
            self.wake_for_room();
            while let Some(queue) = self.state.queues.pop_relieved() {
                self.wake_for_headroom(queue);
            }
            while let Some(app) = self.state.requests.pop_woken_app() {
                self.update_shares(app);
            }
        }
    }

    /// Makes one grant, or parks one request. Returns the work done, in plain attempts.
    fn try_next_request(
        &mut self,
        app: AppId,
        partition: &Partition,
        now: Timestamp,
        grants: &mut HashMap<AppId, u32>,
    ) -> usize {
        const NAMES_PER_ATTEMPT: usize = 16;
        let Some(key) = self.state.requests[app].next_to_try(partition) else { return 1 };
        let holder = RequestRef { app, request: self.state.requests[app].leader(key) };
        let mut work = 0;
        for entry in self.state.requests[app].together_with(key) {
            work += entry.at_once() as usize
                + (entry.request.nodes.len() + entry.request.terms.racks.len()) / NAMES_PER_ATTEMPT;
            entry.waiting.iter().for_each(|waiting| self.state.nodes.index_for(&waiting.shape));
        }
        let (search, more) = self.search_for(holder, now);
        work += more;
        let anywhere = match search {
            Search::Afresh => None,
            Search::Found(best) => Some(best),
            Search::Later => {
                self.step_aside(holder);
                return work;
            }
        };
        match self.attempt(&self.state.apps[&app], holder, anywhere, now) {
            Attempt::One(plan) if self.gives_way(holder, plan.node, now, grants) => {}
            Attempt::Gang(plans)
                if plans
                    .first()
                    .is_some_and(|(_, plan)| self.gives_way(holder, plan.node, now, grants)) => {}
            Attempt::One(plan) => {
                let node = plan.node;
                self.grant(app, key, plan, now);
                self.use_reservation(holder, Some(node));
            }
            Attempt::Gang(plans) => {
                self.grant_gang(app, plans, now);
                self.use_reservation(holder, None);
            }
            Attempt::NoRoom(parkings) => {
                parkings.into_iter().for_each(|(key, parking)| {
                    self.state.requests.repark(app, key, parking, &self.state.nodes)
                });
                self.note_failure(holder, None, now);
            }
            Attempt::AtLimit(queue, cap) => {
                self.park_at_limit(holder, queue);
                self.note_failure(holder, cap, now);
            }
        }
        work
    }

    fn park_at_limit(&mut self, holder: RequestRef, queue: QueueKey) {
        let requests = &self.state.requests[holder.app];
        let is_master = self.state.apps[&holder.app].is_master_request(holder.request);
        let is_ordinary = !requests[holder.request].is_in_gang() && !is_master;
        let mut members: Vec<_> =
            requests.together_with(holder.request).map(|entry| entry.urgency()).collect();
        members.sort_unstable();
        for member in members {
            let State { requests, nodes, .. } = &mut self.state;
            let limit = Place::Queue { queue, is_master };
            requests.park_at_limit(holder.app, member.key, limit, is_ordinary, nodes);
        }
    }
}
