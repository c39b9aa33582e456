//! The tables that are only appended to.

use std::sync::Arc;

use anyhow::Result;
use creel_common::ids::{AppId, ContainerId};
use creel_common::node::Exit;
use creel_common::resources::Assignment;
use creel_common::time::Timestamp;
use creel_scheduler::{
    CompletionRecord, ContainerKey, GangRecord, GrantRecord, LaunchRecord, NodeKey,
    NodeUpdateRecord, NoticeRecord, RequestKey, RequestRecord, StartRecord, StopRecord,
};

use super::Name;
use crate::store::documents::{
    StoredAssignment, StoredDefinition, StoredUsage, from_json, to_json,
};
use crate::store::sql::{Kind, row};

/// For rows that can hold megabytes of a caller's text.
const WIDE: Kind = Kind::Appended { chunk_rows: 24 };
const NARROW: Kind = Kind::Appended { chunk_rows: 1024 };

fn time(stored: i64) -> Timestamp {
    Timestamp(stored.cast_unsigned())
}

fn key(app: AppId, container: i64) -> ContainerKey {
    ContainerKey { app, number: container.cast_unsigned() }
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
    usage: Option<String>,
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
            usage: exit.usage.as_deref().map(|usage| to_json(&StoredUsage::from(usage))),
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
                usage: self
                    .usage
                    .as_deref()
                    .map(from_json::<StoredUsage>)
                    .transpose()?
                    .map(|it| Box::new(it.into())),
            },
            at: time(self.at),
        })
    }
}

row!(GangRow in "gangs", WIDE, {
    app: u32,
    container: i64,
    members: String,
});

impl From<&GangRecord> for GangRow {
    fn from(GangRecord { first, members }: &GangRecord) -> Self {
        Self {
            app: first.app.number,
            container: first.number.cast_signed(),
            members: to_json(members),
        }
    }
}

impl GangRow {
    pub fn record(self, app: AppId) -> Result<GangRecord> {
        Ok(GangRecord { first: key(app, self.container), members: from_json(&self.members)? })
    }
}

row!(NoticeRow in "notices", NARROW, {
    app: u32,
    event: i64,
    container: i64,
    deadline: i64,
    detail: String,
    reason: Name,
});

impl From<&NoticeRecord> for NoticeRow {
    fn from(NoticeRecord { container, event, reason, deadline, detail }: &NoticeRecord) -> Self {
        Self {
            app: container.app.number,
            event: event.cast_signed(),
            container: container.number.cast_signed(),
            deadline: deadline.0.cast_signed(),
            detail: detail.to_string(),
            reason: reason.as_str().into(),
        }
    }
}

impl NoticeRow {
    pub fn record(self, app: AppId) -> Result<NoticeRecord> {
        Ok(NoticeRecord {
            container: key(app, self.container),
            event: self.event.cast_unsigned(),
            reason: self.reason.parse()?,
            deadline: time(self.deadline),
            detail: self.detail.into(),
        })
    }
}

row!(NodeUpdateRow in "node_updates", NARROW, {
    app: u32,
    event: i64,
    node: u32,
});

impl From<&NodeUpdateRecord> for NodeUpdateRow {
    fn from(NodeUpdateRecord { app, event, node }: &NodeUpdateRecord) -> Self {
        Self { app: app.number, event: event.cast_signed(), node: node.0 }
    }
}

impl NodeUpdateRow {
    pub fn record(self, app: AppId) -> Result<NodeUpdateRecord> {
        Ok(NodeUpdateRecord { app, event: self.event.cast_unsigned(), node: NodeKey(self.node) })
    }
}
