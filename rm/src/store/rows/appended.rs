//! The tables that are only appended to, with a row for each record.

use anyhow::Result;
use creel_common::ids::AppId;
use creel_common::time::Timestamp;
use creel_scheduler::{
    ContainerKey, GangRecord, LaunchRecord, NodeKey, NodeUpdateRecord, NoticeRecord, StartRecord,
    StopRecord,
};

use super::Name;
use crate::store::documents::{from_json, to_json};
use crate::store::tables::{Kind, row};

/// For rows that can hold megabytes of a caller's text.
const WIDE: Kind = Kind::Appended { chunk_rows: 24 };
const NARROW: Kind = Kind::Appended { chunk_rows: 1024 };

fn time(stored: i64) -> Timestamp {
    Timestamp(stored.cast_unsigned())
}

fn key(app: AppId, container: i64) -> ContainerKey {
    ContainerKey { app, number: container.cast_unsigned() }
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
