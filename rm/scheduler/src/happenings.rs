//! Changes to applications and nodes, for the cluster's stream of events.

use creel_common::ids::AppId;
use creel_common::lifecycle::{Action, AppState, EventType, NodeState};
use creel_common::names::{HostName, Rack, UserName};

use crate::{AppRecord, NodeKey, Scheduler};

const MAX_DETAIL_BYTES: usize = 1024;

/// Containers have none, since their own records say it all.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Happening {
    pub kind: EventType,
    pub subject: Subject,
    pub detail: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Subject {
    Cluster,
    Node { name: HostName, rack: Rack, state: NodeState },
    App { id: AppId, name: String, user: UserName, queue: String, state: AppState },
}

impl Happening {
    fn new(kind: EventType, subject: Subject, detail: &str) -> Self {
        let detail = detail[..detail.floor_char_boundary(MAX_DETAIL_BYTES)].to_owned();
        Self { kind, subject, detail }
    }

    pub(crate) fn of_app(kind: EventType, record: &AppRecord) -> Self {
        let (name, user, queue) = (record.name.clone(), record.user.clone(), record.queue.clone());
        let subject = Subject::App { id: record.id, name, user, queue, state: record.state };
        let is_explained = matches!(kind, EventType::AppRestarted | EventType::AppEnded);
        Self::new(kind, subject, if is_explained { &record.diagnostics } else { "" })
    }
}

/// A change that somebody made, for the audit log.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Deed {
    pub user: String,
    pub action: Action,
    pub target: String,
    pub detail: String,
}

impl Deed {
    pub fn new(user: impl ToString, action: Action, target: impl ToString) -> Self {
        Self { user: user.to_string(), action, target: target.to_string(), detail: String::new() }
    }

    pub fn with(self, detail: impl ToString) -> Self {
        Self { detail: detail.to_string(), ..self }
    }
}

impl Scheduler {
    /// It is stored along with whatever else this command changes.
    pub fn audit(&mut self, deed: Deed) {
        self.output.journal.deeds.push(deed);
    }

    /// Adds something that only the scheduler's owner knows of.
    pub fn publish(&mut self, kind: EventType, detail: &str) {
        self.output.journal.happenings.push(Happening::new(kind, Subject::Cluster, detail));
    }

    pub(crate) fn publish_app(&mut self, kind: EventType, id: AppId) {
        let happening = self.apps.get(&id).map(|app| Happening::of_app(kind, &app.record));
        self.output.journal.happenings.extend(happening);
    }

    pub(crate) fn publish_node(&mut self, kind: EventType, key: NodeKey) {
        let node = &self.nodes[key];
        let (name, rack, state) = (node.name().clone(), node.rack().clone(), node.state());
        let problem = node.description().health_problem.as_deref().unwrap_or_default();
        let happening = Happening::new(kind, Subject::Node { name, rack, state }, problem);
        self.output.journal.happenings.push(happening);
    }
}
