//! The tables that keep only the latest row for each node, application, account or user.

use std::sync::Arc;

use anyhow::{Context, Result};
use creel_common::ids::AppId;
use creel_common::names::UserName;
use creel_common::node::NodeDescription;
use creel_common::time::{Span, Timestamp};
use creel_scheduler::{
    Account, AppRecord, Checkpoint, Cursor, Idempotency, LocalGrants, MasterPolicy, NodeKey,
    NodeRecord, PastRuns, RequestCheckpoint, RequestKey, Totals,
};

use super::Name;
use crate::store::documents::{
    AppDetails, LiveSet, NodeLabels, StoredCounters, from_json, from_nullable, to_json,
};
use crate::store::tables::{Kind, row};
use crate::store::tallies::StoredTotals;

row!(NodeRow in "nodes", Kind::Replaced, {
    node: u32,
    state: Name,
    removed: u8,
    identity: String,
    boot_id: String,
    description: String,
    labels: Option<String>,
    drain: Option<String>,
    generation: i64,
    is_news: u8,
});

impl From<(&NodeKey, &NodeRecord)> for NodeRow {
    fn from((key, record): (&NodeKey, &NodeRecord)) -> Self {
        Self {
            node: key.0,
            state: record.state.as_str().into(),
            removed: record.removed.into(),
            is_news: record.is_news.into(),
            identity: record.identity.clone(),
            boot_id: record.boot_id.clone(),
            description: to_json(&record.description),
            generation: record.generation.cast_signed(),
            drain: record.drain.as_ref().map(to_json),
            labels: (!record.operator_labels.is_empty()).then(|| {
                to_json(&NodeLabels {
                    own: record.own_labels.clone(),
                    operator: record.operator_labels.clone(),
                })
            }),
        }
    }
}

impl NodeRow {
    pub fn record(self) -> Result<(NodeKey, NodeRecord)> {
        let description: Arc<NodeDescription> = from_json(&self.description)?;
        let labels = from_nullable(self.labels)?.unwrap_or_else(|| NodeLabels {
            own: description.labels.clone(),
            operator: Default::default(),
        });
        let record = NodeRecord {
            description,
            own_labels: labels.own,
            operator_labels: labels.operator,
            state: self.state.parse()?,
            generation: self.generation.cast_unsigned(),
            drain: from_nullable(self.drain)?,
            identity: self.identity,
            boot_id: self.boot_id,
            removed: self.removed != 0,
            is_news: self.is_news != 0,
        };
        Ok((NodeKey(self.node), record))
    }
}

row!(AppRow in "apps", Kind::Replaced, {
    app: u32,
    cluster_timestamp: i64,
    name: String,
    user_name: String,
    queue: String,
    kind: Option<String>,
    state: Name,
    settled: u8,
    idempotency_key: Option<String>,
    details: String,
    finished_at: Option<i64>,
});

impl From<&AppRecord> for AppRow {
    fn from(record: &AppRecord) -> Self {
        let record = record.clone();
        let (idempotency_key, submission_fingerprint) =
            record.idempotency.map(|made| (made.key, made.fingerprint)).unzip();
        let queue_lifetime = record.max_lifetime.filter(|span| Some(*span) != record.own_lifetime);
        let details = AppDetails {
            attempt: record.attempt,
            max_attempts: record.master.map(|policy| policy.max_attempts),
            attempt_window_ms: record.master.and_then(|it| it.attempt_window).map(Span::millis),
            keep_containers: record.master.is_some_and(|policy| policy.keep_containers),
            failures: record.failures.iter().map(|time| time.0).collect(),
            first_request: record.first_request.0,
            start_deadline_ms: record.start_deadline.map(Span::millis),
            max_lifetime_ms: record.own_lifetime.map(Span::millis),
            queue_lifetime_ms: queue_lifetime.map(Span::millis),
            submitted_by: record.submitted_by,
            queued: record.is_queued,
            after: record.after,
            weight: record.weight,
            weight_pinned: record.is_weight_pinned,
            priority: record.priority,
            priority_pinned: record.is_priority_pinned,
            groups: record.groups,
            tags: record.tags,
            final_status: record.final_status,
            diagnostics: record.diagnostics,
            tracking_url: record.tracking_url,
            blacklist: record.blacklist,
            images: record.images,
            notes: record.notes,
            submitted_at: record.submitted_at.0,
            started_at: record.started_at.map(|time| time.0),
            finished_at: record.finished_at.map(|time| time.0),
            submission_warnings: record.submission_warnings,
            submission_fingerprint,
            master_partition: record.master_partition,
            attempts: record.attempts.into_iter().map(Into::into).collect(),
            unknown_queue: record.has_unknown_queue,
            restored: record.restored,
            earlier_queues: (record.earlier_queues.iter())
                .map(|(queue, held)| (queue.clone(), held.into()))
                .collect(),
            tally: (&record.tally).into(),
        };
        Self {
            app: record.id.number,
            cluster_timestamp: record.id.cluster_timestamp.cast_signed(),
            name: record.name,
            user_name: record.user.to_string(),
            queue: record.queue,
            kind: record.kind,
            state: record.state.as_str().into(),
            settled: record.settled.into(),
            idempotency_key,
            details: to_json(&details),
            finished_at: record.finished_at.map(|time| time.0.cast_signed()),
        }
    }
}

impl AppRow {
    pub fn record(self) -> Result<AppRecord> {
        let details: AppDetails = from_json(&self.details)?;
        let idempotency = self.idempotency_key.zip(details.submission_fingerprint);
        let cluster_timestamp = self.cluster_timestamp.cast_unsigned();
        let max_lifetime_ms = details.queue_lifetime_ms.or(details.max_lifetime_ms);
        Ok(AppRecord {
            id: AppId { number: self.app, cluster_timestamp },
            attempt: details.attempt,
            master: details.max_attempts.map(|max_attempts| MasterPolicy {
                max_attempts,
                attempt_window: details.attempt_window_ms.map(Span::from_millis),
                keep_containers: details.keep_containers,
            }),
            failures: details.failures.into_iter().map(Timestamp).collect(),
            first_request: RequestKey(details.first_request),
            start_deadline: details.start_deadline_ms.map(Span::from_millis),
            max_lifetime: max_lifetime_ms.map(Span::from_millis),
            own_lifetime: details.max_lifetime_ms.map(Span::from_millis),
            name: self.name,
            user: self.user_name.parse()?,
            queue: self.queue,
            kind: self.kind,
            submitted_by: details.submitted_by,
            is_queued: details.queued,
            after: details.after,
            weight: details.weight,
            is_weight_pinned: details.weight_pinned,
            priority: details.priority,
            is_priority_pinned: details.priority_pinned,
            groups: details.groups,
            tags: details.tags,
            state: self.state.parse()?,
            final_status: details.final_status,
            diagnostics: details.diagnostics,
            tracking_url: details.tracking_url,
            blacklist: details.blacklist,
            images: details.images,
            notes: details.notes,
            submitted_at: Timestamp(details.submitted_at),
            started_at: details.started_at.map(Timestamp),
            finished_at: details.finished_at.map(Timestamp),
            submission_warnings: details.submission_warnings,
            idempotency: idempotency.map(|(key, fingerprint)| Idempotency { key, fingerprint }),
            settled: self.settled != 0,
            master_partition: details.master_partition,
            attempts: details.attempts.into_iter().map(Into::into).collect(),
            has_unknown_queue: details.unknown_queue,
            restored: details.restored,
            earlier_queues: (details.earlier_queues.into_iter())
                .map(|(queue, held)| (queue, held.into()))
                .collect(),
            tally: details.tally.into(),
        })
    }
}

row!(CursorRow in "cursors", Kind::Replaced, {
    app: u32,
    acknowledged: i64,
    seq: i64,
    delivered: i64,
    progress: f64,
    tasks: Option<String>,
});

impl From<(&AppId, &Cursor)> for CursorRow {
    fn from((app, cursor): (&AppId, &Cursor)) -> Self {
        Self {
            app: app.number,
            acknowledged: cursor.acknowledged.cast_signed(),
            seq: cursor.seq.cast_signed(),
            delivered: cursor.delivered.cast_signed(),
            progress: cursor.progress,
            tasks: cursor.tasks.as_ref().map(to_json),
        }
    }
}

impl CursorRow {
    pub fn record(&self) -> Cursor {
        Cursor {
            acknowledged: self.acknowledged.cast_unsigned(),
            seq: self.seq.cast_unsigned(),
            delivered: self.delivered.cast_unsigned(),
            progress: self.progress,
            // They are only shown, and the master's next call replaces them.
            tasks: self.tasks.as_deref().and_then(|json| from_json(json).ok()),
        }
    }
}

row!(CheckpointRow in "checkpoints", Kind::Replaced, {
    app: u32,
    last_event: i64,
    last_container: i64,
    last_revision: i64,
    live_set: String,
});

impl From<(&AppId, &Checkpoint)> for CheckpointRow {
    fn from((app, checkpoint): (&AppId, &Checkpoint)) -> Self {
        let numbers = checkpoint.containers.iter();
        let steps = numbers.scan(0, |last, number| Some(number - std::mem::replace(last, *number)));
        let requests = checkpoint.requests.iter().map(|it| {
            StoredCounters(it.defined_in, it.revision, it.granted, it.nearby.node, it.nearby.rack)
        });
        Self {
            app: app.number,
            last_event: checkpoint.last_event.cast_signed(),
            last_container: checkpoint.last_container.cast_signed(),
            last_revision: checkpoint.last_revision.cast_signed(),
            live_set: to_json(&LiveSet {
                container_steps: steps.collect(),
                requests: requests.collect(),
                spent: checkpoint.spent.iter().map(|(key, it)| (key.0, it.clone())).collect(),
                gangs: checkpoint.gangs.clone(),
                tally: (&checkpoint.tally).into(),
            }),
        }
    }
}

impl CheckpointRow {
    pub fn record(&self) -> Result<Checkpoint> {
        let LiveSet { container_steps, requests, spent, gangs, tally } = from_json(&self.live_set)?;
        let containers = container_steps.into_iter().scan(0, |number, step| {
            *number += step;
            Some(*number)
        });
        let request = |StoredCounters(defined_in, revision, granted, node, rack)| {
            RequestCheckpoint { defined_in, revision, granted, nearby: LocalGrants { node, rack } }
        };
        Ok(Checkpoint {
            last_event: self.last_event.cast_unsigned(),
            last_container: self.last_container.cast_unsigned(),
            last_revision: self.last_revision.cast_unsigned(),
            containers: containers.collect(),
            requests: requests.into_iter().map(request).collect(),
            spent: spent.into_iter().map(|(key, it)| (RequestKey(key), it)).collect(),
            gangs,
            tally: tally.into(),
        })
    }
}

row!(TotalsRow in "totals", Kind::Replaced, {
    account: String,
    figures: String,
});

pub fn account_key((user, queue): &Account) -> String {
    format!("{user} {queue}")
}

pub fn parse_account(key: &str) -> Result<Account> {
    let (user, queue) = key.rsplit_once(' ').context("a stored account is damaged")?;
    Ok((user.parse()?, queue.to_owned()))
}

impl From<(&Account, &Totals)> for TotalsRow {
    fn from((account, totals): (&Account, &Totals)) -> Self {
        Self { account: account_key(account), figures: to_json(&StoredTotals::from(totals)) }
    }
}

impl TotalsRow {
    pub fn record(self) -> Result<(Account, Totals)> {
        Ok((parse_account(&self.account)?, from_json::<StoredTotals>(&self.figures)?.into()))
    }
}

row!(PastRunsRow in "past_runs", Kind::Replaced, {
    user_name: String,
    runs: String,
});

impl From<(&UserName, &PastRuns)> for PastRunsRow {
    fn from((user, runs): (&UserName, &PastRuns)) -> Self {
        Self { user_name: user.to_string(), runs: to_json(runs) }
    }
}

impl PastRunsRow {
    pub fn record(self) -> Result<(UserName, PastRuns)> {
        Ok((self.user_name.parse()?, from_json(&self.runs)?))
    }
}
