//! New settings take effect, and applications are let in under the limits on running ones.

use std::cmp::Reverse;

use creel_common::ids::AppId;
use creel_common::lifecycle::Warning;
use creel_common::resources::Resources;
use creel_common::sharing::PlacementPolicy;
use creel_common::time::Timestamp;

use super::Scheduler;
use crate::keys::{MASTER_REQUEST, Settings};
use crate::state::State;
use crate::state::apps::App;
use crate::state::queued_apps::QueuedApps;
use crate::state::queues::{QueueTree, Requester};
use crate::state::requests::AppRequests;
use crate::state::shares::Priority;
use crate::state::timers::Timer;
use crate::state::workload::Workload;

impl Scheduler {
    pub(super) fn on_reload(&mut self, settings: Settings, now: Timestamp) -> Vec<Warning> {
        let apps = self.app_ids();
        apps.iter().for_each(|id| self.drop_reservations_of(*id));
        self.preemption_pass.abandon();
        self.state.settings = settings;
        self.configure();
        for id in apps {
            self.state.requests.wake_all(id);
            self.timers.set(Timer::UnlaunchedGrant(id), Some(now));
        }
        self.configuration_warnings()
    }

    pub(super) fn configure(&mut self) {
        self.state.configure_queues();
        self.state.preemption.is_possible = self.state.settings.may_preempt();
        let known = self.state.workload.take();
        self.state.workload = (self.state.settings.placement != PlacementPolicy::Spread)
            .then(|| known.unwrap_or_else(|| self.present_workload()));
        self.running_changed = true;
        self.next_usage_reading = Timestamp::default();
        self.state.queued_apps.may_be_out_of_order = true;
        self.rankings.forget(|_| true);
        self.reshare();
    }

    /// What is held and wanted now, which is all that a restart can know of what has been asked.
    fn present_workload(&self) -> Workload {
        let mut workload = Workload::default();
        for id in self.app_ids() {
            let held = self.state.apps[&id].partitions.values().flat_map(|usage| &usage.sizes);
            held.chain(self.state.requests[id].demands().values().flat_map(|demand| &demand.sizes))
                .for_each(|(size, count)| workload.learn(size, *count));
        }
        workload
    }

    /// Lets a queued application start, if every limit on running ones has room.
    pub(super) fn admit(&mut self, id: AppId) {
        let App { record, queue, .. } = &self.state.apps[&id];
        if !record.after.is_empty() {
            return;
        }
        if self.state.queues.running_limit(*queue, &record.user).is_some() {
            return self.join_queued_apps(id);
        }
        self.start_running(id);
    }

    /// One that is among them already keeps its place.
    pub(super) fn join_queued_apps(&mut self, id: AppId) {
        let (App { record, queue, .. }, queued) =
            (&self.state.apps[&id], &mut *self.state.queued_apps);
        let least = queued.least_priority.get_or_insert(record.priority);
        queued.may_be_out_of_order |= record.priority > *least || record.is_priority_pinned;
        *least = record.priority.min(*least);
        queued.insert(id, queued.place_of(id).unwrap_or(id), *queue, &record.user);
    }

    pub(super) fn start_running(&mut self, id: AppId) {
        let App { record, queue, .. } = &self.state.apps[&id];
        self.state.queued_apps.remove(id);
        self.state.queues.count_running(*queue, &record.user, true);
        self.change_record(id, |record| record.is_queued = false);
        self.state.requests.touch(id);
    }

    pub(super) fn admit_queued_apps(&mut self) {
        if !std::mem::take(&mut self.running_changed) {
            return;
        }
        if self.state.queued_apps.may_be_out_of_order {
            self.line_up_queued_apps();
        }
        let mut next = self.state.queued_apps.firsts();
        while let Some(entry @ (_, id)) = next.pop_first() {
            let App { ref record, queue, .. } = self.state.apps[&id];
            match self.state.queues.running_limit(queue, &record.user) {
                None => self.start_running(id),
                // Only its own user's are held back with it.
                Some((_, _, true)) => {}
                Some(_) => continue,
            }
            next.extend(self.state.queued_apps.first_after(queue, entry));
        }
    }

    /// An application no longer counts as running or as queued where it did.
    pub(super) fn uncount_running(&mut self, id: AppId) {
        let app = &self.state.apps[&id];
        if app.is_running() {
            self.state.queues.count_running(app.queue, &app.record.user, false);
            self.running_changed = true;
        }
        self.state.queued_apps.remove(id);
    }

    /// Groups a user's applications in the share tree, from the first time that one is above the cap.
    pub(super) fn note_priority(&mut self, id: AppId) {
        let app = &self.state.apps[&id];
        if app.priority(&self.state.queues).excess > 0
            && self.state.queues.add_self_ranking(app.queue, &app.record.user)
        {
            self.reshare();
        }
    }

    /// Puts the queued applications in the order in which they may start. A priority takes its place
    /// from another application of its queue or, beyond the cap, of its user.
    fn line_up_queued_apps(&mut self) {
        let mut line: Vec<(AppId, &App, Priority)> = (self.state.queued_apps.iter())
            .map(|(id, place)| {
                (place, &self.state.apps[&id], self.state.apps[&id].priority(&self.state.queues))
            })
            .collect();
        trade_places(
            &mut line,
            |app, priority| (app.queue, &app.record.user, priority.in_queue),
            |_, app, priority| (Reverse(priority.excess), app.record.id),
        );
        trade_places(
            &mut line,
            |app, _| app.queue,
            |place, _, priority| (Reverse(priority.in_queue), place),
        );
        let mut queued = QueuedApps::default();
        queued.least_priority = line.iter().map(|(_, app, _)| app.record.priority).min();
        for (place, App { record, queue, .. }, _) in &line {
            queued.insert(record.id, *place, *queue, &record.user);
        }
        queued.may_be_out_of_order = false;
        *self.state.queued_apps = queued;
    }
}

impl State {
    /// A snapshot whose queues are as a reload would leave them. Only they may be read.
    pub fn with_queues_of(&self, settings: Settings, now: Timestamp) -> Self {
        let mut state = Self { settings, ..self.snapshot() };
        state.configure_queues();
        let readings = state.readings_until(now);
        readings
            .into_iter()
            .for_each(|(account, it)| _ = state.usage_readings.latest.insert(account, it));
        state.usage_readings.read_at = Some(now);
        state.entitle_queues();
        state
    }

    fn configure_queues(&mut self) {
        self.queues.configure(&self.settings);
        self.nodes.set_shared(self.settings.shared_partitions());
        self.queues.clear_accounts();
        for app in self.apps.values() {
            charge_queue(&mut self.queues, app, &self.requests[app.record.id], true);
        }
    }

    pub(super) fn entitle_queues(&mut self) {
        self.queues.entitle(&self.nodes);
        let past_shares = self.past_shares();
        self.queues.set_past_shares(past_shares);
    }
}

/// Puts an application and all that it holds on its queue's accounts, or takes them off.
pub(super) fn charge_queue(queues: &mut QueueTree, app: &App, requests: &AppRequests, is_in: bool) {
    let operation = if is_in { Resources::add } else { Resources::subtract };
    queues.count_app(app.queue, &app.record.user, is_in);
    if app.is_running() {
        queues.count_running(app.queue, &app.record.user, is_in);
    }
    // Masters have an account of their own, and an earlier attempt's may still be stopping.
    let masters = app.record.master.map(|_| requests[MASTER_REQUEST].terms());
    for (partition, usage) in &app.partitions {
        let of_masters = masters
            .filter(|terms| terms.partition == *partition)
            .map(|_| app.held_by_masters.clone())
            .unwrap_or_default();
        let who =
            Requester { queue: app.queue, user: &app.record.user, partition, is_master: false };
        queues.book_return(who, |balance| {
            operation(&mut balance.allocated, &usage.allocated.minus(&of_masters))
        });
        queues.book_return(Requester { is_master: true, ..who }, |balance| {
            operation(&mut balance.allocated, &of_masters)
        });
    }
}

/// Each group keeps the places that it has, and fills them in its own order.
fn trade_places<'a, G: Ord, O: Ord>(
    line: &mut [(AppId, &'a App, Priority)],
    group: impl Fn(&'a App, Priority) -> G,
    order: impl Fn(AppId, &'a App, Priority) -> O,
) {
    line.sort_by_key(|&(place, app, priority)| (group(app, priority), place));
    let places = Vec::from_iter(line.iter().map(|(place, ..)| *place));
    line.sort_by_key(|&(place, app, priority)| (group(app, priority), order(place, app, priority)));
    line.iter_mut().zip(places).for_each(|(entry, place)| entry.0 = place);
}
