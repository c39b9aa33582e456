//! What the nodes of each partition offer and hold.

use std::collections::BTreeSet;

use creel_common::resources::Resources;
use creel_common::sharing::Partition;

use super::{Node, Nodes};
use crate::keys::NodeKey;

#[derive(Debug, Clone, Default)]
pub(super) struct Totals {
    pub nodes: usize,
    capacity: Resources,
    pub held: Resources,
}

impl Node {
    /// What it adds to the cluster's size. One that is out of service adds what it still holds, so
    /// that its containers do not use up their queues' shares of the other nodes.
    pub fn counted_capacity(&self) -> Option<&Resources> {
        match self.is_running() {
            true => Some(self.ledger.capacity()),
            false => (!self.containers.is_empty()).then(|| &self.ledger.held().amounts),
        }
    }
}

impl Nodes {
    pub(super) fn count_in(&mut self, key: NodeKey) {
        let node = &self.nodes[key.0 as usize];
        let Some(capacity) = node.counted_capacity() else { return };
        let totals = self.totals.entry(node.partition.clone()).or_default();
        totals.nodes += 1;
        totals.capacity.add(capacity);
        totals.held.add(&node.ledger.held().amounts);
        self.capacity.add(capacity);
        self.running += usize::from(node.is_running());
    }

    pub(super) fn count_out(&mut self, key: NodeKey) {
        let node = &self.nodes[key.0 as usize];
        let Some((totals, capacity)) =
            self.totals.get_mut(&node.partition).zip(node.counted_capacity())
        else {
            return;
        };
        totals.nodes -= 1;
        totals.capacity.subtract(capacity);
        totals.held.subtract(&node.ledger.held().amounts);
        if totals.nodes == 0 {
            self.totals.remove(&node.partition);
        }
        self.capacity.subtract(capacity);
        self.running -= usize::from(node.is_running());
    }

    /// Changes what a node holds, by `amounts` as `book` applies them.
    pub(super) fn rebook(
        &mut self,
        key: NodeKey,
        amounts: &Resources,
        book: fn(&mut Resources, &Resources),
        change: impl FnOnce(&mut Node),
    ) {
        let node = &mut self.nodes[key.0 as usize];
        if let Some(totals) = self.totals.get_mut(&node.partition).filter(|_| node.is_running()) {
            book(&mut totals.held, amounts);
            return change(node);
        }
        self.count_out(key);
        change(&mut self.nodes[key.0 as usize]);
        self.count_in(key);
    }

    pub fn set_shared(&mut self, shared: BTreeSet<Partition>) {
        // Any change to a node copies it, if a snapshot has it.
        if shared != self.shared {
            self.nodes
                .iter_mut()
                .for_each(|node| node.is_shared = shared.contains(&node.partition));
            self.shared = shared;
        }
    }

    pub fn is_shared(&self, partition: &Partition) -> bool {
        self.shared.contains(partition)
    }

    /// The default partition, and then the others that have running nodes.
    pub fn partitions(&self) -> Vec<Partition> {
        let named = self.totals.keys().filter(|partition| !partition.is_default()).cloned();
        std::iter::once(Partition::DEFAULT).chain(named).collect()
    }

    pub fn capacity_of(&self, partition: &Partition) -> Resources {
        self.totals.get(partition).map(|totals| totals.capacity.clone()).unwrap_or_default()
    }

    pub fn held_in(&self, partition: &Partition) -> Resources {
        self.totals.get(partition).map(|totals| totals.held.clone()).unwrap_or_default()
    }

    /// What a request for `partition` could land on: its nodes, and any that it may borrow.
    pub fn within_reach_of(&self, partition: &Partition) -> Resources {
        self.sum_within_reach(partition, |totals| totals.capacity.clone())
    }

    pub fn free_for(&self, partition: &Partition) -> Resources {
        self.sum_within_reach(partition, |totals| totals.capacity.minus(&totals.held))
    }

    fn sum_within_reach(
        &self,
        partition: &Partition,
        amount: impl Fn(&Totals) -> Resources,
    ) -> Resources {
        let lenders = self.shared.iter().filter(|_| partition.is_default());
        let totals = lenders.chain([partition]).filter_map(|partition| self.totals.get(partition));
        totals.fold(Resources::NONE, |sum, totals| sum.plus(&amount(totals)))
    }
}
