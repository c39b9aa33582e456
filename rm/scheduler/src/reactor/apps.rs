//! Applications arrive, start and end.

use creel_common::access::Identity;
use creel_common::ids::AppId;
use creel_common::lifecycle::{AppState, CompletionReason, FinalStatus, Warning};
use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::Ask;
use creel_common::sharing::Weight;
use creel_common::time::{Span, Timestamp};

use super::attempts::master_request;
use crate::apps::{App, MASTER_REQUEST};
use crate::{Actor, AppRecord, ContainerKey, Idempotency, MasterPolicy, RequestKey, Scheduler};

#[derive(Debug, Clone)]
pub struct NewApp {
    pub name: String,
    /// Whose it is.
    pub owner: Actor,
    /// The gateway that submits it on behalf of its owner.
    pub submitted_by: Option<UserName>,
    pub queue: Option<String>,
    pub weight: Weight,
    pub kind: Option<String>,
    pub priority: i32,
    pub tags: Vec<String>,
    pub idempotency: Option<Idempotency>,
    /// The ask for a master that the resource manager is to start.
    pub master: Option<(Ask, MasterPolicy)>,
    pub start_deadline: Option<Span>,
    pub max_lifetime: Option<Span>,
}

impl NewApp {
    /// One in the default queue, whose master is its submitter.
    pub fn new(name: String, user: UserName) -> Self {
        Self {
            name,
            owner: Actor { identity: Identity { user, groups: Vec::new() }, is_admin: false },
            submitted_by: None,
            queue: None,
            weight: Weight::ONE,
            kind: None,
            priority: 0,
            tags: Vec::new(),
            idempotency: None,
            master: None,
            start_deadline: None,
            max_lifetime: None,
        }
    }
}

impl Scheduler {
    pub fn on_submit(&mut self, new: NewApp, now: Timestamp) -> Result<AppRecord, Problem> {
        let queue =
            self.queues.choose(new.queue.as_deref(), &new.owner, &self.settings.queue_rules)?;
        self.queues.check_standing(queue, Some(new.weight), Some(new.priority), false)?;
        let (ask, master) = new.master.unzip();
        let request = ask.map(master_request).transpose()?;
        request
            .iter()
            .try_for_each(|request| self.queues.check_terms(queue, &request.terms))
            .map_err(|problem| problem.within("am"))?;
        let longest = self.queues.max_lifetime(queue);
        let Some(number) = self.last_app_number.checked_add(1) else {
            return Err(Problem::new(
                Code::LimitExceeded,
                "this cluster has used all its application numbers",
            ));
        };
        self.last_app_number = number;
        let id = AppId { number, cluster_timestamp: self.epoch.started_at.0 };
        let record = AppRecord {
            id,
            attempt: 1,
            master,
            failures: Vec::new(),
            first_request: RequestKey(master.is_some().into()),
            start_deadline: new.start_deadline,
            max_lifetime: new
                .max_lifetime
                .into_iter()
                .chain(longest.as_ref().map(|(most, _)| *most))
                .min(),
            own_lifetime: new.max_lifetime,
            name: new.name,
            user: new.owner.identity.user,
            submitted_by: new.submitted_by,
            is_queued: true,
            weight: new.weight,
            is_weight_pinned: false,
            queue: self.queues[queue].path.clone(),
            kind: new.kind,
            priority: new.priority,
            tags: new.tags,
            state: AppState::Accepted,
            final_status: None,
            diagnostics: String::new(),
            tracking_url: None,
            blacklist: Vec::new(),
            submitted_at: now,
            started_at: None,
            finished_at: None,
            submission_warnings: Vec::new(),
            idempotency: new.idempotency,
            settled: false,
        };
        self.deadlines.extend(record.deadlines());
        self.queues.count_app(queue, &record.user, true);
        self.apps.insert(id, App::new(record, queue));
        self.requests.add_app(id);
        self.admit_queued_apps();
        self.admit(id);
        let mut warnings = self.cluster_warnings();
        if let Some(request) = request {
            let (_, record) = self.requests.ask(id, request, &self.nodes, now);
            self.output.journal.requests.extend(record);
            warnings = self.ask_warnings(&self.apps[&id], MASTER_REQUEST, now);
        }
        warnings.extend(self.pause_cause(&self.apps[&id]).map(|cause| cause.warning()));
        if let Some((most, setting)) = longest.filter(|(most, _)| new.max_lifetime > Some(*most)) {
            warnings.push(Warning::new(
                "lifetime_shortened",
                format!("max_lifetime is cut to the {most} that its queue allows ({setting})"),
            ));
        }
        self.change_record(id, |record| record.submission_warnings = warnings);
        Ok(self.apps[&id].record.clone())
    }

    /// The master announces itself. It may do so again.
    pub fn on_register(
        &mut self,
        id: AppId,
        tracking_url: Option<String>,
        now: Timestamp,
    ) -> Result<(), Problem> {
        if self.apps.get_mut(&id).and_then(|app| app.restored_at_event.take()).is_some() {
            self.changed_apps.insert(id);
        }
        let record = &self.active_app(id)?.record;
        let is_new_url = tracking_url.is_some() && tracking_url != record.tracking_url;
        if record.state.may_become(AppState::Running) || is_new_url {
            self.change_record(id, |record| {
                record.state = AppState::Running;
                record.started_at.get_or_insert(now);
                record.tracking_url = tracking_url.or(record.tracking_url.take());
            });
        }
        Ok(())
    }

    /// Like `on_kill`, it does nothing to an application that has ended.
    pub fn on_finish(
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

    pub fn on_kill(&mut self, id: AppId, by: &str, now: Timestamp) {
        self.end_app(id, AppState::Killed, None, format!("killed by {by}"), now);
    }

    pub(super) fn end_app(
        &mut self,
        id: AppId,
        state: AppState,
        status: Option<FinalStatus>,
        diagnostics: String,
        now: Timestamp,
    ) {
        let Some(app) = self.apps.get(&id).filter(|app| app.record.state.may_become(state)) else {
            return;
        };
        // A master that has called `finish` is still reading the reply.
        let spared = app.master_container.filter(|_| status.is_some());
        let containers: Vec<u64> =
            app.containers.numbers().filter(|number| Some(*number) != spared).collect();
        self.dismiss(id);
        self.drop_reservations_of(id);
        self.change_record(id, |record| {
            record.state = state;
            record.final_status = status;
            record.diagnostics = diagnostics;
            record.finished_at = Some(now);
        });
        self.deadlines.extend(self.apps[&id].record.deadlines());
        self.requests.close_all(id, &self.nodes);
        for number in containers {
            self.stop(ContainerKey { app: id, number }, CompletionReason::Killed, now);
        }
        self.requests.touch(id);
    }

    pub(crate) fn active_app(&self, id: AppId) -> Result<&App, Problem> {
        let active = self.apps.get(&id).filter(|app| !app.record.state.has_ended());
        active.ok_or_else(|| Problem::new(Code::AppEnded, format!("{id} has ended")))
    }

    pub(super) fn change_record(&mut self, id: AppId, change: impl FnOnce(&mut AppRecord)) {
        if let Some(app) = self.apps.get_mut(&id) {
            change(&mut app.record);
            self.output.journal.apps.insert(id, app.record.clone());
            self.changed_apps.insert(id);
        }
    }
}
