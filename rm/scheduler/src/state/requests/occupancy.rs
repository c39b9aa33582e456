//! Where a request's live containers are, for `max_per_node` and `max_per_rack`.

use std::collections::BTreeMap;

use creel_common::names::Rack;

use crate::keys::NodeKey;
use crate::keys::work::charge;
use crate::state::counts::count_down;
use crate::state::nodes::Node;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Occupancy {
    by_node: BTreeMap<NodeKey, u32>,
    by_rack: BTreeMap<Rack, u32>,
}

impl Occupancy {
    pub fn on_node(&self, node: &Node) -> u32 {
        self.by_node.get(&node.key).copied().unwrap_or(0)
    }

    pub fn on_rack(&self, node: &Node) -> u32 {
        charge(2);
        self.by_rack.get(node.rack()).copied().unwrap_or(0)
    }

    pub fn add(&mut self, node: &Node) {
        *self.by_node.entry(node.key).or_default() += 1;
        *self.by_rack.entry(node.rack().clone()).or_default() += 1;
    }

    pub fn remove(&mut self, node: &Node) {
        count_down(&mut self.by_node, &node.key, 1);
        count_down(&mut self.by_rack, node.rack(), 1);
    }
}
