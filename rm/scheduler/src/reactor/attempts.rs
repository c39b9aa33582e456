//! Masters that the resource manager starts, their attempts, and applications' deadlines.
//!
//! A master's container comes from a request like any other, which the master does not see.

use creel_common::ids::{AppId, ContainerId};
use creel_common::lifecycle::{AppState, CompletionReason, EventType};
use creel_common::node::Exit;
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::ResourceRequest;
use creel_common::time::{Span, Timestamp};

use super::Scheduler;
use crate::keys::{ContainerKey, Exclusion, Exclusions, MASTER_REQUEST, NodeKey, RequestKey};
use crate::records::{AttemptRecord, Cursor, MasterPlace, RESTORED};
use crate::state::apps::{App, WindingDown};
use crate::state::timers::{Deadline, Timer};

impl Scheduler {
    pub(super) fn on_master_silent(
        &mut self,
        id: AppId,
        attempt: u32,
        timeout: Span,
        now: Timestamp,
    ) {
        let app = self.state.apps.get(&id);
        if app.is_some_and(|app| app.record.attempt == attempt && !app.awaits_master()) {
            let cause = format!("its master expired: it made no call for {timeout} (timeouts.am)");
            self.fail_attempt(id, cause, true, now);
        }
    }

    pub(super) fn on_fail_attempt(
        &mut self,
        id: AppId,
        attempt: u32,
        by: &str,
        now: Timestamp,
    ) -> Result<(), Problem> {
        let Some(app) = self.active_app(id).ok().filter(|app| app.record.attempt == attempt) else {
            return Ok(());
        };
        if app.awaits_master() {
            return Err(Problem::new(Code::NotRunning, "this attempt's master has yet to start"));
        }
        self.fail_attempt(id, format!("{by} failed it"), true, now);
        Ok(())
    }

    pub(super) fn master_placed(&mut self, container: ContainerId, node: NodeKey, at: Timestamp) {
        let node = self.state.nodes[node].description();
        let (address, port) = (node.address.clone(), node.port);
        let place = MasterPlace { container, at, node: node.name.clone(), address, port };
        self.change_record(container.app, |record| {
            record.attempts.last_mut().into_iter().for_each(|it| it.master = Some(place.clone()));
        });
    }

    /// The container of the current attempt's master has ended.
    pub(super) fn master_ended(&mut self, id: AppId, node: NodeKey, exit: &Exit, now: Timestamp) {
        let name = self.state.nodes[node].name().clone();
        let what = match (exit.reason, exit.exit_code) {
            (CompletionReason::Exited, Some(code)) => {
                format!("exited with code {code} on {name}, and had not called finish")
            }
            (reason, _) => format!("ended as {reason} on {name}"),
        };
        let detail = if exit.diagnostics.is_empty() {
            String::new()
        } else {
            format!(": {}", exit.diagnostics)
        };
        let is_its_fault = !matches!(
            exit.reason,
            CompletionReason::NodeLost
                | CompletionReason::Preempted
                | CompletionReason::Drained
                | CompletionReason::Killed
        );
        if let Some(app) = self.state.apps.get_mut(&id).filter(|_| is_its_fault) {
            app.avoided.add(Exclusion::Node(name));
        }
        self.fail_attempt(id, format!("its master {what}{detail}"), is_its_fault, now);
    }

    pub(super) fn fail_attempt(
        &mut self,
        id: AppId,
        cause: String,
        is_counted: bool,
        now: Timestamp,
    ) {
        if self.outlive_master(id, &cause, now) {
            return;
        }
        let Ok(app) = self.active_app(id) else { return };
        let Some(policy) = app.record.master else {
            return self.end_app(id, AppState::Failed, None, cause, now);
        };
        let is_recent =
            |time: &Timestamp| policy.attempt_window.is_none_or(|window| now.since(*time) < window);
        let recent = app.record.failures.iter().copied().filter(is_recent);
        let failures = Vec::from_iter(recent.chain(is_counted.then_some(now)));
        let cause = format!("attempt {} failed: {cause}", app.record.attempt);
        if policy.max_attempts == 1 || failures.len() >= policy.max_attempts as usize {
            let why_no_more = match app.record.restored {
                Some(_) => format!("{RESTORED}, so no other is started"),
                None => format!("max_attempts is {}", policy.max_attempts),
            };
            let cause = format!("{cause}; {why_no_more}");
            return self.end_app(id, AppState::Failed, None, cause, now);
        }
        self.change_record(id, |record| {
            record.attempt += 1;
            if let Some(last) = record.attempts.last_mut() {
                let kept = cause.floor_char_boundary(AttemptRecord::MAX_CAUSE_BYTES);
                last.failure = Some((now, cause[..kept].to_owned()));
            }
            record.attempts.push(AttemptRecord::new(record.attempt, now));
            record.attempts.drain(..record.attempts.len().saturating_sub(AttemptRecord::KEPT));
            record.state = AppState::Accepted;
            record.failures = failures;
            record.diagnostics = cause;
            record.tracking_url = None;
        });
        self.publish_app(EventType::AppRestarted, id);
        self.begin_attempt(id, policy.keep_containers, now);
    }

    pub(super) fn begin_attempt(&mut self, id: AppId, keeps_containers: bool, now: Timestamp) {
        self.drop_reservations_of(id);
        self.on_hold_grants(id, false);
        let Some(app) = self.state.apps.get_mut(&id) else { return };
        let old_master = app.master_container.take();
        if !keeps_containers {
            let first = RequestKey(self.state.requests[id].all().len() as u32);
            self.change_record(id, |record| {
                (record.first_request, record.blacklist) = (first, Vec::new())
            });
            self.state.requests.retire_before(id, first, &self.state.nodes);
            self.state.requests.set_blacklist(id, Exclusions::default());
        }
        if let Some(number) = old_master {
            self.stop(ContainerKey { app: id, number }, CompletionReason::Killed, now);
        }
        if !keeps_containers {
            self.wind_down(id, WindingDown::Stopping(0), now);
        }

        // The old master is fenced by its token, so the new one may number its calls afresh.
        let app = &self.state.apps[&id];
        let cursor = if keeps_containers {
            Cursor { seq: 0, ..app.cursor }
        } else {
            Cursor { acknowledged: app.last_event, ..Cursor::default() }
        };
        let request = ResourceRequest {
            count: app.record.attempt.into(),
            ..self.state.requests[id][MASTER_REQUEST].request.clone()
        };
        self.set_cursor(id, cursor);
        let (_, record) = self.state.requests.ask(id, request, &self.state.nodes, now);
        self.output.journal.requests.extend(record);
    }

    /// Whether it has been granted any container besides its master's.
    fn has_begun_work(&self, app: &App) -> bool {
        let masters = app
            .record
            .master
            .map_or(0, |_| self.state.requests[app.record.id][MASTER_REQUEST].granted);
        app.last_container > masters
    }

    /// A first ask that comes after the start deadline must be served at once.
    pub(super) fn renew_start_deadline(&mut self, id: AppId, now: Timestamp) {
        const TIME_TO_PLACE: Span = Span::from_millis(100);
        let app = &self.state.apps[&id];
        if app.record.start_by().is_some_and(|deadline| deadline <= now)
            && !self.has_begun_work(app)
        {
            self.timers
                .set_no_later_than(Timer::AppDeadline(id, Deadline::Start), now + TIME_TO_PLACE);
        }
    }

    pub(super) fn enforce_deadlines(&mut self, id: AppId, now: Timestamp) {
        let Some(app) = self.state.apps.get(&id) else { return };
        let passed = |deadline: Option<Timestamp>| deadline.filter(|time| *time <= now);
        let record = &app.record;
        let is_unattended = record.master.is_none() && record.started_at.is_none();
        let is_stalled = !self.has_begun_work(app)
            && (is_unattended || self.state.requests[id].outstanding() > 0);
        let cause = if passed(record.exit_by()).is_some() {
            let master = app.master_container.map(|number| ContainerKey { app: id, number });
            return master
                .into_iter()
                .for_each(|key| self.stop(key, CompletionReason::Killed, now));
        } else if let Some(span) = passed(record.end_by()).and(record.max_lifetime) {
            let whose = if record.own_lifetime == Some(span) {
                "its".to_owned()
            } else {
                format!("queue {}'s", record.queue)
            };
            format!("it outlived {whose} max_lifetime of {span}")
        } else if let Some(span) =
            passed(record.start_by()).filter(|_| is_stalled).and(record.start_deadline)
        {
            format!("it was granted no container within its start_deadline of {span}")
        } else {
            return;
        };
        self.end_app(id, AppState::Killed, None, cause, now);
    }

    /// A master that was avoiding some nodes may have been left with no others.
    pub(super) fn wake_masters_with_avoided_nodes(&mut self) {
        for app in self.state.apps.values().filter(|app| app.avoided != Exclusions::default()) {
            self.state.requests.wake_if_waiting(app.record.id, MASTER_REQUEST);
        }
    }
}
