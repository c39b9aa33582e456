//! What is stored about a node.

use std::sync::Arc;

use creel_common::labels::{LabelChanges, Labels};
use creel_common::lifecycle::NodeState;
use creel_common::node::{Drain, NodeDescription};
use creel_common::problem::Problem;

use super::restoration::BOOT_BEFORE_RESTORE;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeRecord {
    /// With the operator's labels in place.
    pub description: Arc<NodeDescription>,
    /// As the node reported them.
    pub own_labels: Labels,
    pub operator_labels: LabelChanges,
    /// Running or lost. Its drain and its health refine that.
    pub state: NodeState,
    pub drain: Option<Drain>,
    /// The fingerprint of the data directory that owns the name.
    pub identity: String,
    /// A different one at registration means that the node's launch markers may be gone.
    pub boot_id: String,
    /// Of its newest registration. An older one, delayed past a restart, would list too few containers.
    pub generation: u64,
    /// A removed node's name is free. Its record stays, since old containers refer to it.
    pub removed: bool,
    /// Masters have yet to be told of a change.
    pub is_news: bool,
}

impl NodeRecord {
    /// Its state while it has containers.
    pub fn effective_state(&self) -> NodeState {
        match self {
            Self { state: NodeState::Running, drain: Some(_), .. } => NodeState::Draining,
            Self { state: NodeState::Running, .. } if self.description.health_problem.is_some() => {
                NodeState::Unhealthy
            }
            _ => self.state,
        }
    }

    /// The same record, where `operator_labels` are laid over the node's own.
    pub(crate) fn labelled(self, operator_labels: LabelChanges) -> Result<Self, Problem> {
        let labels = operator_labels.applied_to(&self.own_labels);
        labels.check_size().map_err(|error| {
            Problem::invalid("labels", format!("with both the node's and the operator's, {error}"))
        })?;
        let description =
            Arc::new(NodeDescription { labels, ..Arc::unwrap_or_clone(self.description) });
        Ok(Self { description, operator_labels, ..self })
    }

    /// Whether it has yet to register since a restore.
    pub(crate) fn is_unheard(&self) -> bool {
        self.boot_id == BOOT_BEFORE_RESTORE
    }
}
