//! Applications arrive, start and end.

use std::cmp::Ordering;

use creel_common::ids::AppId;
use creel_common::lifecycle::{AppState, EventType, FinalStatus, Warning};
use creel_common::problem::{Code, Problem};
use creel_common::time::Timestamp;

use super::Scheduler;
use crate::decide::charging::charge_what_is_usable;
use crate::decide::submission::master_request;
use crate::keys::work::within;
use crate::keys::{MASTER_REQUEST, RequestKey};
use crate::records::{AppRecord, ClusterEventRecord, NewApp};
use crate::state::State;
use crate::state::apps::{App, WindingDown};
use crate::state::requests::{BYTES_PER_APP, bytes_of_request, bytes_of_terms};

impl Scheduler {
    fn next_app_id(&mut self) -> Result<AppId, Problem> {
        self.last_app_number = self.last_app_number.checked_add(1).ok_or_else(|| {
            Problem::new(Code::LimitExceeded, "this cluster has used all its application numbers")
        })?;
        Ok(AppId { number: self.last_app_number, cluster_timestamp: self.state.epoch.started_at.0 })
    }

    pub(super) fn reserve_app_id(&mut self) -> Result<AppId, Problem> {
        let id = self.next_app_id()?;
        self.output.journal.reserved_app_number = Some(id.number);
        Ok(id)
    }

    pub(super) fn claim_app_id(&mut self, id: AppId) -> Result<(), Problem> {
        /// YARN takes an ID that it never issued. Without a limit for the whole epoch, callers
        /// could use up all the numbers.
        const MOST_SKIPPED: u32 = 10_000;
        let room = MOST_SKIPPED - self.skipped_app_numbers;
        let last = match id.cluster_timestamp.cmp(&self.state.epoch.started_at.0) {
            Ordering::Less => self.last_app_number,
            Ordering::Equal => self.last_app_number.saturating_add(room),
            Ordering::Greater => 0,
        };
        if !(1..=last).contains(&id.number) || self.may_learn_of_app(id) {
            let detail = format!("{id} was not issued by this cluster; ask for a new ID");
            return Err(Problem::invalid("id", detail));
        }
        if id.number > self.last_app_number {
            self.skipped_app_numbers += id.number - self.last_app_number;
            self.last_app_number = id.number;
            self.output.journal.reserved_app_number = Some(id.number);
        }
        Ok(())
    }

    pub(super) fn on_rejected_submission(
        &mut self,
        new: NewApp,
        cause: String,
        now: Timestamp,
    ) -> Result<(), Problem> {
        let id = new.id.map_or_else(|| self.next_app_id(), Ok)?;
        let typed = new.queue.clone().unwrap_or_else(|| "default".to_owned());
        let path = self.queue_path(&typed).ok();
        let record = AppRecord {
            has_unknown_queue: path.is_none(),
            attempts: Vec::new(),
            state: AppState::Failed,
            diagnostics: cause,
            finished_at: Some(now),
            ..new.into_record(id, path.unwrap_or(typed), now)
        };
        self.output
            .journal
            .cluster_events
            .push(ClusterEventRecord::of_app(EventType::AppEnded, &record));
        self.add_to_totals(record);
        Ok(())
    }

    pub(super) fn on_submit(&mut self, new: NewApp, now: Timestamp) -> Result<AppRecord, Problem> {
        let State { queues, settings, .. } = &self.state;
        let queue = queues.choose(new.queue.as_deref(), &new.owner, &settings.queue_rules)?;
        queues.check_weight_and_priority(queue, Some(new.weight), Some(new.priority), false)?;
        let mut request =
            new.master.as_ref().map(|(ask, _)| master_request(ask.clone())).transpose()?;
        let raised = request.as_mut().and_then(charge_what_is_usable);
        request
            .iter()
            .try_for_each(|request| self.state.queues.check_terms(queue, &request.terms))
            .map_err(|problem| problem.within("am"))?;
        let of_master = request.as_ref().map(|it| bytes_of_request(it) + bytes_of_terms(&it.terms));
        self.check_room_for(&new.owner.identity.user, BYTES_PER_APP + of_master.unwrap_or(0))?;
        let (longest, own_lifetime) = (self.state.queues.max_lifetime(queue), new.max_lifetime);
        let awaited = self.awaited(&new.after)?;
        let id = new.id.map_or_else(|| self.next_app_id(), Ok)?;
        self.dependencies.add(id, &awaited.active);
        let record = AppRecord {
            after: awaited.active,
            is_priority_pinned: new.priority > 0
                && self.state.queues.is_administered_by(queue, &new.owner),
            max_lifetime: own_lifetime.into_iter().chain(longest.as_ref().map(|it| it.0)).min(),
            ..new.into_record(id, self.state.queues[queue].path.clone(), now)
        };
        self.timers.set_deadlines(&record);
        self.state.queues.count_app(queue, &record.user, true);
        self.state.requests.add_app(id, record.owner());
        self.state.apps.insert(id, App::new(record, queue));
        self.note_priority(id);
        self.admit_queued_apps();
        self.admit(id);
        let mut warnings = self.cluster_warnings();
        if let Some(request) = request {
            let (_, record) = self.state.requests.ask(id, request, &self.state.nodes, now);
            self.output.journal.requests.extend(record);
            // Without them, the application still tells why its master waits.
            let judge = || self.ask_warnings(&self.state.apps[&id], MASTER_REQUEST, now);
            warnings = within(self.longest_search.saturating_mul(2), judge).unwrap_or_default();
        }
        warnings.extend(self.pause_cause(&self.state.apps[&id]).map(|cause| cause.warning()));
        warnings.extend(raised.into_iter().chain(self.priority_warning(&self.state.apps[&id])));
        if let Some((most, setting)) = longest.filter(|(most, _)| own_lifetime > Some(*most)) {
            warnings.push(Warning::new(
                "lifetime_shortened",
                format!("max_lifetime is cut to the {most} that its queue allows ({setting})"),
            ));
        }
        self.change_record(id, |record| record.submission_warnings = warnings);
        self.publish_app(EventType::AppSubmitted, id);
        if let Some(cause) = awaited.failure {
            self.end_app(id, AppState::Failed, None, cause, now);
        }
        Ok(self.state.apps[&id].record.clone())
    }

    pub(super) fn on_register(
        &mut self,
        id: AppId,
        tracking_url: Option<String>,
        now: Timestamp,
    ) -> Result<(), Problem> {
        self.hear_master(id)?;
        let record = &self.active_app(id)?.record;
        let is_new_url = tracking_url.is_some() && tracking_url != record.tracking_url;
        let is_starting = record.state.may_become(AppState::Running);
        if is_starting || is_new_url {
            self.change_record(id, |record| {
                record.state = AppState::Running;
                record.started_at.get_or_insert(now);
                record.tracking_url = tracking_url.or(record.tracking_url.take());
            });
        }
        if is_starting {
            self.publish_app(EventType::AppStarted, id);
        }
        Ok(())
    }

    pub(super) fn on_finish(
        &mut self,
        id: AppId,
        status: FinalStatus,
        diagnostics: String,
        now: Timestamp,
    ) {
        let state = match status {
            FinalStatus::Succeeded => AppState::Finished,
            FinalStatus::Failed => AppState::Failed,
        };
        self.end_app(id, state, Some(status), diagnostics, now);
    }

    pub(super) fn on_kill(&mut self, id: AppId, by: &str, now: Timestamp) {
        self.end_app(id, AppState::Killed, None, format!("killed by {by}"), now);
    }

    pub(super) fn on_fail(&mut self, id: AppId, cause: String, now: Timestamp) {
        self.end_app(id, AppState::Failed, None, cause, now);
    }

    pub(super) fn end_app(
        &mut self,
        id: AppId,
        state: AppState,
        status: Option<FinalStatus>,
        diagnostics: String,
        now: Timestamp,
    ) {
        if !self.state.apps.get(&id).is_some_and(|app| app.record.state.may_become(state)) {
            return;
        }
        self.uncount_running(id);
        self.drop_reservations_of(id);
        self.change_record(id, |record| {
            record.state = state;
            record.final_status = status;
            record.diagnostics = diagnostics;
            record.finished_at = Some(now);
        });
        self.stop_awaiting(id);
        self.dependencies.on_ended(id);
        self.publish_app(EventType::AppEnded, id);
        self.timers.set_deadlines(&self.state.apps[&id].record);
        self.wind_down(id, WindingDown::Closing(RequestKey(0)), now);
    }

    pub(super) fn change_record(&mut self, id: AppId, change: impl FnOnce(&mut AppRecord)) {
        if let Some(app) = self.state.apps.get_mut(&id) {
            change(&mut app.record);
            app.origin = None;
            self.output.journal.apps.insert(id, app.record.clone());
            self.changed_apps.insert(id);
        }
    }
}
