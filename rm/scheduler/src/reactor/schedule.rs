//! The scheduling loop: the fairest application's most urgent request, one container at a time.

use std::collections::BTreeSet;

use creel_common::ids::AppId;
use creel_common::time::Timestamp;

use crate::Scheduler;
use crate::queues::Turn;

/// An application's grants pause while this many of its events are unacknowledged.
pub const MAX_UNACKNOWLEDGED_EVENTS: u64 = 20_000;

impl Scheduler {
    /// Grants what can be granted, stopping after about `budget` attempts so that a huge request
    /// cannot keep other calls waiting.
    pub fn schedule(&mut self, now: Timestamp, mut budget: usize) {
        self.wake(now);
        while budget > 0
            && let Some(app) = self.queues.next_app()
        {
            budget = budget.saturating_sub(self.try_next_request(app, now));
            self.refresh_turn(app);
        }
    }

    /// When `schedule` next has something to do, if nothing else happens. It may be in the past.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        if self.queues.next_app().is_some()
            || self.requests.has_woken_apps()
            || self.nodes.has_freed()
        {
            return Some(Timestamp::default());
        }
        let timers = [&self.expiries, &self.deadlines].into_iter().filter_map(BTreeSet::first);
        timers.map(|(time, _)| *time).chain(self.requests.next_widening()).min()
    }

    /// Makes ready the requests that time, or freed space, may now serve.
    fn wake(&mut self, now: Timestamp) {
        while let Some(app) = pop_due(&mut self.deadlines, now) {
            self.enforce_deadlines(app, now);
        }
        while let Some(app) = pop_due(&mut self.expiries, now) {
            self.expire_unlaunched(app, now);
        }
        self.requests.wake_widened(now);
        let freed = self.nodes.take_freed();
        self.requests.wake_for_room(&freed, &self.nodes);
        while let Some(app) = self.requests.pop_woken_app() {
            self.refresh_turn(app);
        }
        if std::mem::take(&mut self.capacity_changed) {
            let in_line: Vec<AppId> = self
                .apps
                .values()
                .filter(|app| app.turn.is_some())
                .map(|app| app.record.id)
                .collect();
            in_line.into_iter().for_each(|app| self.refresh_turn(app));
        }
    }

    /// Grants one container or parks one request. Returns the work done, in plain attempts.
    fn try_next_request(&mut self, app: AppId, now: Timestamp) -> usize {
        const NAMES_PER_ATTEMPT: usize = 16;
        let Some(key) = self.requests[app].next_to_try() else { return 1 };
        let entry = &self.requests[app][key];
        let work =
            1 + (entry.request.nodes.len() + entry.request.terms.racks.len()) / NAMES_PER_ATTEMPT;
        if let Some(waiting) = &entry.waiting {
            self.nodes.index_for(&waiting.shape);
        }
        match self.placer(&self.apps[&app], entry).map(|placer| placer.plan(now)) {
            Some(Ok(plan)) => self.grant(app, key, plan, now),
            Some(Err(parking)) => self.requests.repark(app, key, parking, &self.nodes),
            None => unreachable!("only a waiting request is ever ready"),
        }
        work
    }

    /// Puts an application in line by its dominant share, or out of line if it has nothing to try.
    pub(crate) fn refresh_turn(&mut self, id: AppId) {
        let Some(app) = self.apps.get_mut(&id) else { return };
        // Only a master can acknowledge, so its own container is never held up for that.
        let may_be_granted =
            |key| app.unacknowledged() < MAX_UNACKNOWLEDGED_EVENTS || app.is_master_request(key);
        let is_in_line = self.requests[id].next_to_try().is_some_and(may_be_granted);
        let turn = is_in_line.then(|| {
            Turn::new(id, app.record.priority, app.allocated.dominant_share(self.nodes.capacity()))
        });
        self.queues.replace_turn(app.queue, std::mem::replace(&mut app.turn, turn), turn);
    }
}

fn pop_due(timers: &mut BTreeSet<(Timestamp, AppId)>, now: Timestamp) -> Option<AppId> {
    timers.first().filter(|(time, _)| *time <= now)?;
    timers.pop_first().map(|(_, app)| app)
}
