//! Each table's row, and how it maps to and from the scheduler's record.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;
use creel_common::ids::{AppId, ContainerId};
use creel_common::node::Exit;
use creel_common::resources::Assignment;
use creel_common::time::{Span, Timestamp};
use creel_scheduler::{
    AppRecord, Checkpoint, CompletionRecord, ContainerKey, Cursor, GrantRecord, Idempotency,
    LaunchRecord, MasterPolicy, NodeKey, NodeRecord, RequestCheckpoint, RequestKey, RequestRecord,
    StartRecord, StopRecord,
};

use super::documents::{
    AppDetails, LiveSet, StoredAssignment, StoredDefinition, from_json, to_json,
};
use super::sql::{Kind, row};

/// For rows that can hold megabytes of a caller's text.
const WIDE: Kind = Kind::Appended { chunk_rows: 24 };
const NARROW: Kind = Kind::Appended { chunk_rows: 1024 };

/// The name of an enum's value.
type Name = Cow<'static, str>;

fn time(stored: i64) -> Timestamp {
    Timestamp(stored.cast_unsigned())
}

fn key(app: AppId, container: i64) -> ContainerKey {
    ContainerKey { app, number: container.cast_unsigned() }
}

row!(NodeRow in "nodes", Kind::Replaced, {
    node: u32,
    state: Name,
    removed: u8,
    identity: String,
    boot_id: String,
    description: String,
});

impl From<(&NodeKey, &NodeRecord)> for NodeRow {
    fn from((key, record): (&NodeKey, &NodeRecord)) -> Self {
        Self {
            node: key.0,
            state: record.state.as_str().into(),
            removed: record.removed.into(),
            identity: record.identity.clone(),
            boot_id: record.boot_id.clone(),
            description: to_json(&record.description),
        }
    }
}

impl NodeRow {
    pub fn record(self) -> Result<(NodeKey, NodeRecord)> {
        let Self { node, state, removed, identity, boot_id, description } = self;
        let record = NodeRecord {
            description: from_json(&description)?,
            state: state.parse()?,
            identity,
            boot_id,
            removed: removed != 0,
        };
        Ok((NodeKey(node), record))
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
});

impl From<&AppRecord> for AppRow {
    fn from(record: &AppRecord) -> Self {
        let record = record.clone();
        let (idempotency_key, submission_fingerprint) =
            record.idempotency.map(|made| (made.key, made.fingerprint)).unzip();
        let details = AppDetails {
            attempt: record.attempt,
            max_attempts: record.master.map(|policy| policy.max_attempts),
            attempt_window_ms: record
                .master
                .and_then(|policy| policy.attempt_window)
                .map(Span::millis),
            keep_containers: record.master.is_some_and(|policy| policy.keep_containers),
            failures: record.failures.iter().map(|time| time.0).collect(),
            first_request: record.first_request.0,
            start_deadline_ms: record.start_deadline.map(Span::millis),
            max_lifetime_ms: record.max_lifetime.map(Span::millis),
            priority: record.priority,
            tags: record.tags,
            final_status: record.final_status,
            diagnostics: record.diagnostics,
            tracking_url: record.tracking_url,
            blacklist: record.blacklist,
            submitted_at: record.submitted_at.0,
            started_at: record.started_at.map(|time| time.0),
            finished_at: record.finished_at.map(|time| time.0),
            submission_warnings: record.submission_warnings,
            submission_fingerprint,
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
        }
    }
}

impl AppRow {
    pub fn record(self) -> Result<AppRecord> {
        let details: AppDetails = from_json(&self.details)?;
        let idempotency = self.idempotency_key.zip(details.submission_fingerprint);
        Ok(AppRecord {
            id: AppId {
                number: self.app,
                cluster_timestamp: self.cluster_timestamp.cast_unsigned(),
            },
            attempt: details.attempt,
            master: details.max_attempts.map(|max_attempts| MasterPolicy {
                max_attempts,
                attempt_window: details.attempt_window_ms.map(Span::from_millis),
                keep_containers: details.keep_containers,
            }),
            failures: details.failures.into_iter().map(Timestamp).collect(),
            first_request: RequestKey(details.first_request),
            start_deadline: details.start_deadline_ms.map(Span::from_millis),
            max_lifetime: details.max_lifetime_ms.map(Span::from_millis),
            name: self.name,
            user: self.user_name.parse()?,
            queue: self.queue,
            kind: self.kind,
            priority: details.priority,
            tags: details.tags,
            state: self.state.parse()?,
            final_status: details.final_status,
            diagnostics: details.diagnostics,
            tracking_url: details.tracking_url,
            blacklist: details.blacklist,
            submitted_at: Timestamp(details.submitted_at),
            started_at: details.started_at.map(Timestamp),
            finished_at: details.finished_at.map(Timestamp),
            submission_warnings: details.submission_warnings,
            idempotency: idempotency.map(|(key, fingerprint)| Idempotency { key, fingerprint }),
            settled: self.settled != 0,
        })
    }
}

row!(CursorRow in "cursors", Kind::Replaced, {
    app: u32,
    acknowledged: i64,
    seq: i64,
    progress: f64,
});

impl From<(&AppId, &Cursor)> for CursorRow {
    fn from((app, cursor): (&AppId, &Cursor)) -> Self {
        Self {
            app: app.number,
            acknowledged: cursor.acknowledged.cast_signed(),
            seq: cursor.seq.cast_signed(),
            progress: cursor.progress,
        }
    }
}

impl CursorRow {
    pub fn record(&self) -> Cursor {
        Cursor {
            acknowledged: self.acknowledged.cast_unsigned(),
            seq: self.seq.cast_unsigned(),
            progress: self.progress,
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
        let steps = checkpoint
            .containers
            .iter()
            .scan(0, |last, number| Some(number - std::mem::replace(last, *number)));
        let requests = checkpoint
            .requests
            .iter()
            .map(|request| [request.defined_in, request.revision, request.granted]);
        Self {
            app: app.number,
            last_event: checkpoint.last_event.cast_signed(),
            last_container: checkpoint.last_container.cast_signed(),
            last_revision: checkpoint.last_revision.cast_signed(),
            live_set: to_json(&LiveSet {
                container_steps: steps.collect(),
                requests: requests.collect(),
            }),
        }
    }
}

impl CheckpointRow {
    pub fn record(&self) -> Result<Checkpoint> {
        let LiveSet { container_steps, requests } = from_json(&self.live_set)?;
        let containers = container_steps.into_iter().scan(0, |number, step| {
            *number += step;
            Some(*number)
        });
        let requests = requests.into_iter().map(|[defined_in, revision, granted]| {
            RequestCheckpoint { defined_in, revision, granted }
        });
        Ok(Checkpoint {
            last_event: self.last_event.cast_unsigned(),
            last_container: self.last_container.cast_unsigned(),
            last_revision: self.last_revision.cast_unsigned(),
            containers: containers.collect(),
            requests: requests.collect(),
        })
    }
}

row!(RequestRow in "requests", WIDE, {
    app: u32,
    revision: i64,
    request: u32,
    request_id: String,
    total: i64,
    cancelled: u8,
    waiting_since: Option<i64>,
    definition: Option<String>,
});

impl From<&RequestRecord> for RequestRow {
    fn from(record: &RequestRecord) -> Self {
        Self {
            app: record.app.number,
            revision: record.revision.cast_signed(),
            request: record.key.0,
            request_id: record.id.as_str().to_owned(),
            total: record.count.cast_signed(),
            cancelled: record.cancelled.into(),
            waiting_since: record.waiting_since.map(|since| since.0.cast_signed()),
            definition: record
                .definition
                .as_ref()
                .map(|definition| to_json(&StoredDefinition::from(definition))),
        }
    }
}

impl RequestRow {
    pub fn record(self, app: AppId) -> Result<RequestRecord> {
        Ok(RequestRecord {
            app,
            revision: self.revision.cast_unsigned(),
            key: RequestKey(self.request),
            id: self.request_id.parse()?,
            count: self.total.cast_unsigned(),
            cancelled: self.cancelled != 0,
            waiting_since: self.waiting_since.map(time),
            definition: self
                .definition
                .as_deref()
                .map(from_json::<StoredDefinition>)
                .transpose()?
                .map(Into::into),
        })
    }
}

row!(GrantRow in "grants", NARROW, {
    app: u32,
    container: i64,
    attempt: u32,
    epoch: u32,
    event: i64,
    revision: i64,
    request_index: i64,
    node: u32,
    locality: Name,
    assignment: Option<String>,
    at: i64,
});

impl From<&GrantRecord> for GrantRow {
    fn from(grant: &GrantRecord) -> Self {
        Self {
            app: grant.id.app.number,
            container: grant.id.number.cast_signed(),
            attempt: grant.id.attempt,
            epoch: grant.id.epoch,
            event: grant.event.cast_signed(),
            revision: grant.revision.cast_signed(),
            request_index: grant.index.cast_signed(),
            node: grant.node.0,
            locality: grant.locality.as_str().into(),
            assignment: grant
                .assignment
                .as_ref()
                .map(|held| to_json(&StoredAssignment::from(Assignment::clone(held)))),
            at: grant.at.0.cast_signed(),
        }
    }
}

impl GrantRow {
    pub fn record(self, app: AppId) -> Result<GrantRecord> {
        let assignment =
            self.assignment.as_deref().map(from_json::<StoredAssignment>).transpose()?;
        Ok(GrantRecord {
            id: ContainerId {
                app,
                number: self.container.cast_unsigned(),
                attempt: self.attempt,
                epoch: self.epoch,
            },
            event: self.event.cast_unsigned(),
            revision: self.revision.cast_unsigned(),
            index: self.request_index.cast_unsigned(),
            node: NodeKey(self.node),
            locality: self.locality.parse()?,
            assignment: assignment.map(|stored| Arc::new(stored.into())),
            at: time(self.at),
        })
    }
}

row!(LaunchRow in "launches", WIDE, {
    app: u32,
    container: i64,
    spec: String,
    files: Option<String>,
});

impl LaunchRow {
    pub fn new(LaunchRecord { container, spec }: &LaunchRecord, files: Option<String>) -> Self {
        Self {
            app: container.app.number,
            container: container.number.cast_signed(),
            spec: to_json(&spec.without_inline_content()),
            files,
        }
    }

    pub fn record(self, app: AppId) -> Result<LaunchRecord> {
        Ok(LaunchRecord { container: key(app, self.container), spec: from_json(&self.spec)? })
    }
}

row!(StartRow in "starts", WIDE, {
    app: u32,
    container: i64,
    event: i64,
    discovery: Option<String>,
    at: i64,
});

impl From<&StartRecord> for StartRow {
    fn from(StartRecord { container, event, discovery, at }: &StartRecord) -> Self {
        Self {
            app: container.app.number,
            container: container.number.cast_signed(),
            event: event.cast_signed(),
            discovery: (!discovery.is_empty()).then(|| to_json(discovery)),
            at: at.0.cast_signed(),
        }
    }
}

impl StartRow {
    pub fn record(self, app: AppId) -> Result<StartRecord> {
        Ok(StartRecord {
            container: key(app, self.container),
            event: self.event.cast_unsigned(),
            discovery: self.discovery.as_deref().map(from_json).transpose()?.unwrap_or_default(),
            at: time(self.at),
        })
    }
}

row!(StopRow in "stops", NARROW, {
    app: u32,
    container: i64,
    reason: Name,
});

impl From<&StopRecord> for StopRow {
    fn from(StopRecord { container, reason }: &StopRecord) -> Self {
        Self {
            app: container.app.number,
            container: container.number.cast_signed(),
            reason: reason.as_str().into(),
        }
    }
}

impl StopRow {
    pub fn record(self, app: AppId) -> Result<StopRecord> {
        Ok(StopRecord { container: key(app, self.container), reason: self.reason.parse()? })
    }
}

row!(CompletionRow in "completions", NARROW, {
    app: u32,
    event: i64,
    container: i64,
    reason: Name,
    exit_code: Option<i32>,
    diagnostics: Option<String>,
    at: i64,
});

impl From<&CompletionRecord> for CompletionRow {
    fn from(CompletionRecord { container, event, exit, at }: &CompletionRecord) -> Self {
        Self {
            app: container.app.number,
            event: event.cast_signed(),
            container: container.number.cast_signed(),
            reason: exit.reason.as_str().into(),
            exit_code: exit.exit_code,
            diagnostics: (!exit.diagnostics.is_empty()).then(|| exit.diagnostics.clone()),
            at: at.0.cast_signed(),
        }
    }
}

impl CompletionRow {
    pub fn record(self, app: AppId) -> Result<CompletionRecord> {
        Ok(CompletionRecord {
            container: key(app, self.container),
            event: self.event.cast_unsigned(),
            exit: Exit {
                reason: self.reason.parse()?,
                exit_code: self.exit_code,
                diagnostics: self.diagnostics.unwrap_or_default(),
            },
            at: time(self.at),
        })
    }
}
