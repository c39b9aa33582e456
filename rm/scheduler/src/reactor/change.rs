//! A running application's weight, priority, lifetime and queue change.

use creel_common::access::Identity;
use creel_common::ids::AppId;
use creel_common::lifecycle::{EventType, Warning};
use creel_common::problem::{Code, Problem};
use creel_common::sharing::Weight;
use creel_common::time::{Span, Timestamp};

use super::Scheduler;
use super::queues::charge_queue;
use crate::keys::{Actor, QueueKey};
use crate::records::Change;
use crate::state::apps::App;

impl Scheduler {
    pub(super) fn on_own_weight(
        &mut self,
        id: AppId,
        weight: Weight,
    ) -> Result<Vec<Warning>, Problem> {
        let App { record, queue, .. } = self.active_app(id)?;
        self.state.queues.check_weight_and_priority(*queue, Some(weight), None, false)?;
        if record.is_weight_pinned {
            let detail =
                format!("an admin has set the weight to {}, and that stands", record.weight);
            return Ok(Vec::from_iter(
                (weight != record.weight).then(|| Warning::new("weight_pinned", detail)),
            ));
        }
        self.change_record(id, |record| record.weight = weight);
        self.state.requests.touch(id);
        Ok(Vec::new())
    }

    pub(super) fn on_change(
        &mut self,
        id: AppId,
        change: Change,
        actor: &Actor,
        owner: Identity,
        now: Timestamp,
    ) -> Result<(), Problem> {
        let app = self.active_app(id)?;
        let administers = |queue| self.state.queues.is_administered_by(queue, actor);
        let target = match change
            .queue
            .as_deref()
            .filter(|name| self.state.queues.resolve(name) != Ok(app.queue))
        {
            None => app.queue,
            Some(name) => {
                let is_admin =
                    actor.is_admin || self.state.queues.resolve(name).is_ok_and(administers);
                self.state.queues.choose(Some(name), &Actor { identity: owner, is_admin }, &[])?
            }
        };
        let (is_admin, is_move) = (administers(target), target != app.queue);
        if change.weight.is_some() && !is_admin {
            let detail = format!(
                "only an admin of queue {} or of the cluster changes a weight; an owner gives it on submitting or registering",
                self.state.queues[target].path
            );
            return Err(Problem::new(Code::Forbidden, detail).at("weight"));
        }
        let priority = change.priority.or(is_move.then_some(app.record.priority));
        self.state.queues.check_weight_and_priority(target, change.weight, priority, is_admin)?;
        if change.max_lifetime.is_some_and(|span| app.record.submitted_at + span <= now) {
            let detail = "the application is already older than that; to end it now, kill it";
            return Err(Problem::invalid("max_lifetime", detail));
        }
        if is_move {
            self.check_move(app, target, now).map_err(|problem| problem.at("queue"))?;
        }

        self.change_record(id, |record| {
            // One queue's admin has no say in another's weights.
            record.is_weight_pinned =
                change.weight.is_some() || record.is_weight_pinned && (is_admin || !is_move);
            record.is_priority_pinned = match change.priority {
                Some(_) => is_admin,
                None => record.is_priority_pinned && (is_admin || !is_move),
            };
            record.weight = change.weight.unwrap_or(record.weight);
            record.priority = change.priority.unwrap_or(record.priority);
        });
        if is_move {
            self.move_app(id, target, now);
        }
        if is_move || change.max_lifetime.is_some() {
            self.renew_lifetime(id, change.max_lifetime);
        }
        self.publish_app(EventType::AppChanged, id);
        self.note_priority(id);
        let record = &self.state.apps[&id].record;
        if record.is_queued && record.after.is_empty() {
            self.join_queued_apps(id);
            self.state.queued_apps.may_be_out_of_order = true;
            self.running_changed = true;
            self.admit_queued_apps();
        }
        self.state.requests.touch(id);
        Ok(())
    }

    fn move_app(&mut self, id: AppId, target: QueueKey, now: Timestamp) {
        self.drop_reservations_of(id);
        let Some(app) = self.state.apps.get_mut(&id) else { return };
        charge_queue(&mut self.state.queues, app, &self.state.requests[id], false);
        app.settle_with_queue(now);
        app.queue = target;
        app.record.queue = self.state.queues[target].path.clone();
        app.record.is_queued = app.last_container == 0;
        charge_queue(&mut self.state.queues, app, &self.state.requests[id], true);
        self.change_record(id, |_| ());
        self.state.requests.wake_all(id);
        self.running_changed = true;
        self.reshare();
    }

    /// Takes its queue's lifetime afresh, and a new one of its own if given.
    fn renew_lifetime(&mut self, id: AppId, own: Option<Span>) {
        let app = &self.state.apps[&id];

        let of_queue = self.state.queues.max_lifetime(app.queue).map(|(most, _)| most);
        self.change_record(id, |record| {
            record.own_lifetime = own.or(record.own_lifetime);
            record.max_lifetime = record.own_lifetime.into_iter().chain(of_queue).min();
        });
        self.timers.set_deadlines(&self.state.apps[&id].record);
    }
}
