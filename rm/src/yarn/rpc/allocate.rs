//! A master's `allocate`.
//!
//! A call acknowledges the whole reply before it. The application's cursor has the number of calls,
//! which is the response ID, and the last event of the last reply. Both are stored with what the
//! call did, so a reply that was lost is sent again as it was, even after a restart.

use creel_common::ids::{AttemptId, ContainerId};
use creel_common::lifecycle::{AppState, CompletionReason};
use creel_common::problem::Problem;
use creel_common::text::quoted;
use creel_common::time::Timestamp;
use creel_hadoop::messages::{
    AllocateRequest, AllocateResponse, BlacklistRequest, Priority, UpdateError,
};
use creel_hadoop::{Class, Exception};
use creel_scheduler::{
    Allocation, Cursor, Exclusion, MAX_UNACKNOWLEDGED_EVENTS, Progress, Scheduler,
};

use super::ask_table::{InFlight, Table};
use super::hosts::Hosts;
use super::mail::{Mail, is_grant};
use super::master::{Master, over, web_address};
use super::reply;
use super::rows::{Rows, partition};
use crate::yarn::notes;

/// So that a quiet cluster answers an ask in its own reply.
const PLACEMENTS_IN_A_CALL: usize = 1024;

struct Call {
    response_id: i32,
    rows: Rows,
    release: Vec<ContainerId>,
    blacklist: BlacklistRequest,
    progress: f64,
    tracking_url: Option<String>,
    mail: Mail,
}

fn response_id(seq: u64) -> i32 {
    (seq % (1 << 31)) as i32
}

pub async fn allocate(
    master: &Master<'_>,
    request: AllocateRequest,
) -> Result<AllocateResponse, Exception> {
    if !request.scheduling_requests.is_empty() {
        let detail = "Creel does not support SchedulingRequest; ask with ResourceRequest";
        return Err(Class::InvalidResourceRequest.saying(detail));
    }
    let (session, rows) = (master.session().await?, Rows::read(request.ask)?);
    let call = Call {
        response_id: request.response_id,
        mail: session.events(|it| Mail::read(it, u64::MAX)).await.map_err(over)?,
        rows,
        release: request.release.iter().map(Into::into).collect(),
        blacklist: request.blacklist,
        progress: if request.progress > 0.0 { request.progress.min(1.0).into() } else { 0.0 },
        tracking_url: web_address(&request.tracking_url),
    };
    let attempt = session.attempt;
    let applied = session.call(move |scheduler, now| {
        call.take_once(scheduler, attempt, now)?;
        let Progress { record, cursor, .. } = scheduler.progress(attempt.app).map_err(over)?;
        Ok::<_, Exception>((cursor, record.priority, scheduler.running_nodes()))
    });
    let (cursor, priority, nodes) = applied.await.map_err(over)??;
    session.take();
    let events = session.events(|delivery| Mail::read(delivery, cursor.delivered));
    let refuse =
        |request| UpdateError { reason: "Creel does not resize containers".to_owned(), request };
    Ok(AllocateResponse {
        response_id: response_id(cursor.seq),
        headroom: (&session.headroom()).into(),
        cluster_nodes: nodes.try_into().unwrap_or(i32::MAX),
        priority: Priority { value: priority },
        update_errors: request.updates.into_iter().map(refuse).collect(),
        ..reply::of_events(master.service, attempt, events.await.map_err(over)?)
    })
}

impl Call {
    /// A repeated call changes nothing, whatever it holds.
    fn take_once(
        self,
        scheduler: &mut Scheduler,
        attempt: AttemptId,
        now: Timestamp,
    ) -> Result<(), Exception> {
        let Progress { record, cursor, restored_at_event, .. } =
            scheduler.progress(attempt.app).map_err(over)?;
        if record.state != AppState::Running || restored_at_event.is_some() {
            return Err(Class::NotRegistered.saying(format_args!("{attempt} is not registered")));
        }
        let (sent, expected) = (self.response_id, response_id(cursor.seq));
        if cursor.seq.checked_sub(1).map(response_id) == Some(sent) {
            return Ok(());
        }
        if sent != expected {
            let detail = format!("the responseId of {attempt} should be {expected}, and is {sent}");
            return Err(Class::InvalidMasterRequest.saying(detail));
        }
        let tracking_url = self.tracking_url.clone();
        let allocation = self.translate(scheduler, attempt, cursor)?;
        let refused = |problem: Problem| {
            let is_blacklist = problem.field.as_ref().is_some_and(|it| it.starts_with("blacklist"));
            if is_blacklist { Class::InvalidBlacklist } else { Class::InvalidResourceRequest }
                .saying(problem.detail)
        };
        scheduler.on_allocate(attempt.app, allocation, now).map_err(refused)?;
        scheduler.on_register(attempt.app, tracking_url, now).map_err(over)?;
        scheduler.schedule(now, PLACEMENTS_IN_A_CALL);
        let Progress { cursor, last_event, .. } = scheduler.progress(attempt.app).map_err(over)?;
        let delivered = last_event.min(cursor.acknowledged + MAX_UNACKNOWLEDGED_EVENTS);
        scheduler.on_reply(attempt.app, cursor.seq + 1, delivered);
        Ok(())
    }

    fn translate(
        self,
        scheduler: &Scheduler,
        attempt: AttemptId,
        cursor: Cursor,
    ) -> Result<Allocation, Exception> {
        let (app, ack, hosts) =
            (attempt.app, cursor.delivered.max(cursor.acknowledged), Hosts::new(scheduler));
        if let Some(other) = self.release.iter().find(|id| id.app != app) {
            let detail = format!("cannot release {other}, which does not belong to {attempt}");
            return Err(Class::InvalidRelease.saying(detail));
        }
        let mut allocation = Allocation {
            ack: Some(ack),
            progress: Some(self.progress),
            release: self.release.into_iter().filter(|id| scheduler.is_task(*id)).collect(),
            blacklist_add: exclusions(&self.blacklist.add, &hosts)?,
            blacklist_remove: exclusions(&self.blacklist.remove, &hosts)?,
            ..Allocation::default()
        };
        // The last reply left these out. One that was released was given up on purpose.
        let unseen = self.mail.stillborn(ack, |exit| exit.reason != CompletionReason::Released);
        if self.rows.is_empty() && unseen.is_empty() {
            return Ok(allocation);
        }
        let (mut in_flight, grants) =
            (InFlight::default(), || self.mail.events.iter().filter(|it| is_grant(it)));
        // The mail has those that have already ended, and the scheduler those since it was read.
        grants()
            .filter(|it| it.number > ack)
            .for_each(|it| in_flight.add(&it.request_id, &it.node));
        for (request, node) in scheduler.granted_after(app, self.mail.last_event.max(ack)) {
            in_flight.add(request, node);
        }
        let label = scheduler.progress(app).map_err(over)?.record.notes.get(notes::LABEL);
        let partition = partition(label.map_or("", String::as_str))?.unwrap_or_default();
        let table = Table { scheduler, hosts: &hosts, app, partition, in_flight };
        table.apply(self.rows, &mut allocation)?;
        table.restore(grants().filter(|it| unseen.contains(&it.container)), &mut allocation);
        Ok(allocation)
    }
}

fn exclusions(entries: &[String], hosts: &Hosts<'_>) -> Result<Vec<Exclusion>, Exception> {
    let mut all = Vec::new();
    for entry in entries {
        let before = all.len();
        if entry.starts_with('/') {
            all.extend(entry.parse().map(Exclusion::Rack));
        } else {
            all.extend(hosts.names(entry).into_iter().map(Exclusion::Node));
        }
        if all.len() == before {
            let detail =
                format!("{} cannot be in a blacklist, which has hosts and racks", quoted(entry));
            return Err(Class::InvalidBlacklist.saying(detail));
        }
    }
    Ok(all)
}
