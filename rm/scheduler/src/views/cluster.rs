//! Views of nodes, and of the cluster as a whole.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use creel_common::ids::AppId;
use creel_common::labels::LabelChanges;
use creel_common::lifecycle::NodeState;
use creel_common::names::{HostName, UserName};
use creel_common::node::{Drain, NodeDescription};
use creel_common::problem::Problem;
use creel_common::resources::Resources;
use creel_common::sharing::Partition;

use super::apps::Usage;
use crate::keys::work::charge;
use crate::keys::{Epoch, NodeKey};
use crate::records::Counters;
use crate::state::State;
use crate::state::nodes::Node;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeView {
    pub description: Arc<NodeDescription>,
    pub operator_labels: LabelChanges,
    pub state: NodeState,
    pub drain: Option<Drain>,
    pub drain_waits_for: Vec<AppId>,
    pub capacity: Resources,
    pub allocated: Resources,
    pub reserved: Resources,
    pub live_containers: u64,
    pub partition: Partition,
}

impl From<&Node> for NodeView {
    fn from(node: &Node) -> Self {
        let draining = node.containers.iter().take_while(|_| node.record.drain.is_some());
        let apps = BTreeSet::from_iter(draining.map(|container| container.app));
        Self {
            description: node.description().clone(),
            operator_labels: node.record.operator_labels.clone(),
            state: node.state(),
            drain: node.record.drain,
            drain_waits_for: apps.into_iter().collect(),
            capacity: node.ledger.capacity().clone(),
            allocated: node.ledger.held().amounts.clone(),
            reserved: node.ledger.reserved().clone(),
            live_containers: node.containers.len() as u64,
            partition: node.partition.clone(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClusterView {
    pub epoch: Epoch,
    pub running_nodes: u64,
    pub unhealthy_nodes: u64,
    pub draining_nodes: u64,
    pub drained_nodes: u64,
    pub lost_nodes: u64,
    pub capacity: Resources,
    pub usage: Usage,
}

impl State {
    pub fn node(&self, name: &HostName) -> Result<NodeView, Problem> {
        self.find_node(name).map(NodeView::from)
    }

    pub fn node_key(&self, name: &HostName) -> Result<NodeKey, Problem> {
        self.find_node(name).map(|node| node.key)
    }

    /// The nodes whose names, in lower case, sort after `after`.
    pub fn nodes(&self, after: &str) -> impl Iterator<Item = NodeView> {
        self.nodes
            .directory
            .after(after)
            .inspect(|_| charge(8))
            .map(|key| NodeView::from(&self.nodes[key]))
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn running_nodes(&self) -> usize {
        self.nodes.running()
    }

    pub fn cluster(&self) -> ClusterView {
        let mut usage = Usage::default();
        self.apps.values().for_each(|app| usage.add(&self.usage(app)));
        charge(self.nodes.count());
        let count = |state| {
            self.nodes.iter().filter(|node| node.state() == state && !node.record.removed).count()
                as u64
        };
        ClusterView {
            epoch: self.epoch,
            running_nodes: self.nodes.running() as u64,
            unhealthy_nodes: count(NodeState::Unhealthy),
            draining_nodes: count(NodeState::Draining),
            drained_nodes: count(NodeState::Drained),
            lost_nodes: count(NodeState::Lost),
            capacity: self.nodes.capacity().clone(),
            usage,
        }
    }

    /// Of any node that there has ever been.
    pub fn node_description(&self, key: NodeKey) -> Option<&Arc<NodeDescription>> {
        self.nodes.get(key).map(|node| node.description())
    }

    /// What each partition with a running node offers.
    pub fn partition_capacities(&self) -> BTreeMap<Partition, Resources> {
        let partitions = self.nodes.partitions().into_iter();
        partitions.map(|it| (it.clone(), self.nodes.capacity_of(&it))).collect()
    }

    /// The most of each resource that any one node offers. `None` with no nodes.
    pub fn largest_node(&self) -> Option<Resources> {
        let offers = self.nodes.iter().filter(|node| !node.record.removed);
        offers
            .map(|node| node.ledger.capacity().clone())
            .reduce(|most, it| it.minus(&most).plus(&most))
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// Whether nodes may yet bring containers that a backup lacked.
    pub fn awaits_nodes(&self) -> bool {
        self.restoration.awaits_nodes
    }

    /// The users whose groups decide where their containers go.
    pub fn users_placed_by_group(&self) -> BTreeSet<UserName> {
        if !self.nodes.restrictions.name_a_group() {
            return BTreeSet::new();
        }
        self.apps.values().map(|app| app.record.user.clone()).collect()
    }
}
