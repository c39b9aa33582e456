//! The line of each record that is stored in bundles. A new item goes last, under `added`.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;
use creel_common::ids::{AppId, ContainerId, RequestId};
use creel_common::node::{Discovery, Exit};
use creel_common::resources::Assignment;
use creel_common::time::Timestamp;
use creel_scheduler::{
    CompletionRecord, ContainerKey, GrantRecord, NodeKey, RequestKey, RequestRecord, StartRecord,
};
use serde::{Deserialize, Serialize, Serializer};

use super::bundles::Bundled;
use super::documents::{StoredDefinition, StoredUsage, to_json};
use super::requests::{Digests, StoredRequest};

/// Declares a struct that is stored as a JSON array of its fields. Lines that were written before
/// an item under `added` existed end without it, and it then has its type's default.
macro_rules! array {
    ($name:ident { $($item:ident: $type:ty,)+ } $(added { $($new:ident: $new_type:ty,)+ })?) => {
        #[derive(Deserialize)]
        struct $name<'a> {
            $($item: $type,)+
            $($(#[serde(default)] $new: $new_type,)+)?
        }

        impl Serialize for $name<'_> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                ($(&self.$item,)+ $($(&self.$new,)+)?).serialize(serializer)
            }
        }
    };
}

array!(RequestLine {
    revision: u64,
    request: u32,
    request_id: Cow<'a, str>,
    total: u64,
    cancelled: u8,
    waiting_since: Option<u64>,
    // Absent where this revision leaves it as it was.
    definition: Option<StoredDefinition>,
} added {
    // The fields that the definition leaves out for their size.
    parts: Cow<'a, Digests>,
    // Absent where it is `waiting_since`.
    at: Option<u64>,
});

/// What every line about the request has.
pub fn request_clue(id: &RequestId) -> String {
    format!(",{},", to_json(id))
}

impl Bundled for StoredRequest<'_> {
    const TABLE: &'static str = "requests";

    fn app(&self) -> AppId {
        self.record.app
    }

    fn key(&self) -> u64 {
        self.record.revision
    }

    fn line(&self) -> impl Serialize {
        let record = &*self.record;
        RequestLine {
            revision: record.revision,
            request: record.key.0,
            request_id: record.id.as_str().into(),
            total: record.count,
            cancelled: record.cancelled.into(),
            waiting_since: record.waiting_since.map(|since| since.0),
            definition: record.definition.as_ref().map(StoredDefinition::from),
            parts: Cow::Borrowed(&self.parts),
            at: (record.waiting_since != Some(record.at)).then_some(record.at.0),
        }
    }

    fn parse(line: &str, app: AppId) -> Result<Self> {
        let line: RequestLine = serde_json::from_str(line)?;
        let record = RequestRecord {
            app,
            revision: line.revision,
            key: RequestKey(line.request),
            id: line.request_id.parse()?,
            count: line.total,
            cancelled: line.cancelled != 0,
            at: Timestamp(line.at.or(line.waiting_since).unwrap_or_default()),
            waiting_since: line.waiting_since.map(Timestamp),
            definition: line.definition.map(Into::into),
        };
        Ok(Self { record: Cow::Owned(record), parts: line.parts.into_owned() })
    }
}

array!(GrantLine {
    container: u64,
    attempt: u32,
    epoch: u32,
    event: u64,
    revision: u64,
    request_index: u64,
    node: u32,
    locality: &'a str,
    assignment: Option<Arc<Assignment>>,
    at: u64,
});

/// What the line of every grant on the node has.
pub fn node_clue(node: NodeKey) -> String {
    format!(",{},\"", node.0)
}

impl Bundled for GrantRecord {
    const TABLE: &str = "grants";

    fn app(&self) -> AppId {
        self.id.app
    }

    fn key(&self) -> u64 {
        self.id.number
    }

    fn line(&self) -> impl Serialize {
        GrantLine {
            container: self.id.number,
            attempt: self.id.attempt,
            epoch: self.id.epoch,
            event: self.event,
            revision: self.revision,
            request_index: self.index,
            node: self.node.0,
            locality: self.locality.as_str(),
            assignment: self.assignment.clone(),
            at: self.at.0,
        }
    }

    fn parse(line: &str, app: AppId) -> Result<Self> {
        let line: GrantLine = serde_json::from_str(line)?;
        let GrantLine { container: number, attempt, epoch, .. } = line;
        Ok(Self {
            id: ContainerId { app, number, attempt, epoch },
            event: line.event,
            revision: line.revision,
            index: line.request_index,
            node: NodeKey(line.node),
            locality: line.locality.parse()?,
            assignment: line.assignment,
            at: Timestamp(line.at),
        })
    }
}

array!(CompletionLine {
    event: u64,
    container: u64,
    reason: &'a str,
    exit_code: Option<i32>,
    diagnostics: Option<Cow<'a, str>>,
    at: u64,
    usage: Option<StoredUsage>,
} added {
    // Its event, its time and its discovery, where `starts` has no row for it.
    start: Option<(u64, u64, Cow<'a, Discovery>)>,
});

/// What the line of the container's completion has.
pub fn completion_clue(container: u64) -> String {
    format!(",{container},\"")
}

/// The container that a completion's line is about.
pub fn completed_container(line: &str) -> Option<u64> {
    line.split(',').nth(1)?.parse().ok()
}

impl Bundled for CompletionRecord {
    const TABLE: &str = "completions";

    fn app(&self) -> AppId {
        self.container.app
    }

    fn key(&self) -> u64 {
        self.event
    }

    fn line(&self) -> impl Serialize {
        let Exit { reason, exit_code, diagnostics, usage } = &self.exit;
        CompletionLine {
            event: self.event,
            container: self.container.number,
            reason: reason.as_str(),
            exit_code: *exit_code,
            diagnostics: (!diagnostics.is_empty()).then(|| diagnostics.into()),
            at: self.at.0,
            usage: usage.as_deref().map(StoredUsage::from),
            start: self.start.as_ref().map(|it| (it.event, it.at.0, Cow::Borrowed(&it.discovery))),
        }
    }

    fn parse(line: &str, app: AppId) -> Result<Self> {
        let line: CompletionLine = serde_json::from_str(line)?;
        let container = ContainerKey { app, number: line.container };
        let start = line.start.map(|(event, at, discovery)| {
            let discovery = discovery.into_owned();
            Box::new(StartRecord { container, event, discovery, at: Timestamp(at) })
        });
        Ok(Self {
            container,
            start,
            event: line.event,
            exit: Exit {
                reason: line.reason.parse()?,
                exit_code: line.exit_code,
                diagnostics: line.diagnostics.unwrap_or_default().into_owned(),
                usage: line.usage.map(|usage| Box::new(usage.into())),
            },
            at: Timestamp(line.at),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    array!(Line { key: u64, name: &'a str, } added { size: u32, note: Option<u32>, });

    #[test]
    fn an_added_item_has_its_default_in_older_lines_and_no_other_item_may_be_missing() {
        let rewritten = |line| serde_json::from_str::<Line>(line).map(|it| to_json(&it)).ok();
        assert_eq!(rewritten(r#"[1,"a"]"#).unwrap(), r#"[1,"a",0,null]"#);
        assert_eq!(rewritten(r#"[1,"a",2]"#).unwrap(), r#"[1,"a",2,null]"#);
        assert_eq!(rewritten(r#"[1,"a",2,3]"#).unwrap(), r#"[1,"a",2,3]"#);
        assert_eq!(rewritten("[1]"), None);
    }
}
