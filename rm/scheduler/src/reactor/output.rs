//! Hands over what has happened, with checkpoints, and lets go of applications that are done.

use creel_common::ids::AppId;

use super::Scheduler;
use crate::records::{AppRecord, AppStatus, Checkpoint, Order, Output};
use crate::state::requests::PendingRequest;

/// Less history than this is quicker to read back than to checkpoint.
const LEAST_HISTORY_TO_CHECKPOINT: u64 = 1024;
/// A request for one container makes this much by itself, and stays in every later checkpoint.
const HISTORY_PER_REQUEST: usize = 3;

impl Scheduler {
    /// How many events and changes to requests the next output has so far.
    pub fn changes_in_output(&self) -> usize {
        self.output.messages.events.len() + self.output.journal.requests.len()
    }

    /// The records and messages since the last call.
    pub fn take_output(&mut self) -> Output {
        for id in std::mem::take(&mut self.changed_apps) {
            let app = &self.state.apps[&id];
            self.output.messages.statuses.push(AppStatus {
                app: id,
                user: app.record.user.clone(),
                queue: app.queue,
                state: app.record.state,
                attempt: app.record.attempt,
                awaits_master: app.awaits_master(),
                is_restored: app.has_news_of_restore(),
                cursor: app.cursor,
                outstanding: self.state.requests[id].outstanding(),
            });
            if app.record.state.has_ended()
                && app.containers.is_empty()
                && app.winding_down.is_none()
                && !self.dependencies.has_more_to_tell_of(id)
            {
                self.settle(id);
            } else if self.is_checkpoint_due(id) {
                self.checkpoint(id);
            }
        }
        if std::mem::take(&mut self.headroom_changed) || !self.output.journal.is_empty() {
            let changed_users = self.state.queues.take_changed_users();
            self.output.messages.headroom = Some(self.headroom(changed_users));
        }
        debug_assert!(self.output.journal.is_in_order(), "the store would refuse these records");
        std::mem::take(&mut self.output)
    }

    fn history(&self, id: AppId) -> u64 {
        self.state.apps[&id].last_event + self.state.requests[id].last_revision()
    }

    /// Waiting until the history is as large as the live set makes the cost constant per grant.
    fn is_checkpoint_due(&self, id: AppId) -> bool {
        let app = &self.state.apps[&id];
        let requests = self.state.requests[id].all().len();
        let live_set = (app.containers.len() + HISTORY_PER_REQUEST * requests) as u64;
        app.needs_checkpoint
            || self.history(id) - app.history_at_checkpoint
                >= live_set.max(LEAST_HISTORY_TO_CHECKPOINT)
    }

    fn checkpoint(&mut self, id: AppId) {
        let history = self.history(id);
        let Some(app) = self.state.apps.get_mut(&id) else { return };
        (app.history_at_checkpoint, app.needs_checkpoint) = (history, false);
        let requests = &self.state.requests[id];
        let checkpoint = Checkpoint {
            last_event: app.last_event,
            last_container: app.last_container,
            last_revision: requests.last_revision(),
            containers: app.containers.numbers().collect(),
            requests: requests.all().iter().map(PendingRequest::checkpoint).collect(),
            spent: (requests.all().iter())
                .filter_map(|entry| Some((entry.key, *entry.spent.clone()?)))
                .collect(),
            gangs: app.gangs.keys().copied().collect(),

            tally: app.tally.clone(),
        };
        self.output.journal.checkpoints.insert(id, checkpoint);
        // They are only for guesses, so a restart may lose the few since.
        if let Some(runs) = self.state.past_runs.get(&app.record.user) {
            self.output.journal.past_runs.insert(app.record.user.clone(), runs.clone());
        }
    }

    /// From here on, the application is read from the store. The checkpoint has its final counters.
    fn settle(&mut self, id: AppId) {
        self.checkpoint(id);
        self.update_shares(id);
        self.state.requests.remove_app(id);
        let Some(app) = self.state.apps.remove(&id) else { return };
        self.state.queues.count_app(app.queue, &app.record.user, false);
        self.timers.cancel_deadlines(id);
        self.errands.forget_plans_of(id);
        self.add_to_totals(AppRecord { tally: app.tally, ..app.record });
        for node in app.launched_on {
            self.order(node, Order::Clean(id));
        }
    }

    /// Stores an application's last record, and adds it to the totals.
    pub(super) fn add_to_totals(&mut self, record: AppRecord) {
        for (account, more) in record.entries(&record.tally) {
            let totals = self.state.totals.entry(account.clone()).or_default();
            totals.add(&more);
            self.output.journal.totals.insert(account, totals.clone());
        }
        self.output.journal.apps.insert(record.id, AppRecord { settled: true, ..record });
    }
}
