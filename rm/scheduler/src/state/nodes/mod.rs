//! The cluster's nodes, with indexes that find room without scanning them.

mod admission;
mod caches;
mod changes;
mod claims;
mod constraints;
mod directory;
mod fit_tree;
mod held;
mod ledger;
mod masters;
mod names;
mod node;
mod partitions;
mod pools;
mod prefetch;
mod search;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use creel_common::lifecycle::NodeState;
use creel_common::names::{HostName, Rack};
use creel_common::resources::{Assignment, Resources};
use creel_common::sharing::Partition;
use smallvec::SmallVec;

pub use caches::Holders;
pub use claims::{Claim, Reserved};
pub use directory::Resolution;
pub use fit_tree::Rank;
pub use held::{Device, Held};
pub use ledger::Ledger;
pub use names::{condition, name_warning};
pub use node::Node;
pub use pools::Measure;

use crate::keys::{ContainerKey, NodeKey};
use crate::records::{NodeRecord, Session};
use crate::state::hardware::{Layout, Machine};
use crate::state::recent::Recent;
use crate::state::shared::{Shared, SharedList};
use admission::{Admission, Restrictions};
use caches::Caches;
use changes::Changes;
use constraints::ConstraintPools;
use directory::Directory;
use partitions::Totals;
use pools::{Pools, Selector};

#[derive(Debug, Clone, Default)]
pub struct Nodes {
    nodes: SharedList<Node, 16>,
    pub directory: Shared<Directory>,
    layouts: Recent<Layout>,
    pools: Pools,
    constraints: ConstraintPools,
    pub restrictions: Restrictions,
    pub caches: Shared<Caches>,
    pub changes: Changes,
    /// The containers of masters, for each node that has any.
    masters: BTreeMap<NodeKey, BTreeSet<ContainerKey>>,
    /// Of the running nodes, with what the others still hold.
    capacity: Resources,
    running: usize,
    /// For each partition that has any of that.
    totals: BTreeMap<Partition, Totals>,
    shared: BTreeSet<Partition>,
    /// Those that are alive, and take no work.
    out_of_service: BTreeSet<NodeKey>,
    /// Nodes that have gained room since waiting requests were last woken.
    freed: Vec<NodeKey>,
    is_indexing_paused: bool,
    edition: u64,
}

impl Index<NodeKey> for Nodes {
    type Output = Node;

    fn index(&self, key: NodeKey) -> &Node {
        &self.nodes[key.0 as usize]
    }
}

impl Nodes {
    pub fn iter(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter()
    }

    pub fn get(&self, key: NodeKey) -> Option<&Node> {
        self.nodes.get(key.0 as usize)
    }

    pub fn capacity(&self) -> &Resources {
        &self.capacity
    }

    /// Of all that it has ever had.
    pub fn count(&self) -> usize {
        self.nodes.len()
    }

    pub fn running(&self) -> usize {
        self.running
    }

    /// Rises whenever a node joins, or its record changes.
    pub fn edition(&self) -> u64 {
        self.edition
    }

    /// Whether its record is as it was at that edition.
    pub fn is_unchanged_since(&self, key: NodeKey, edition: u64) -> bool {
        self[key].edition <= edition
    }

    /// The nodes that are unhealthy, draining or drained.
    pub fn out_of_service(&self) -> impl Iterator<Item = &Node> {
        self.out_of_service.iter().map(|key| &self[*key])
    }

    pub fn running_in(&self, rack: &Rack) -> usize {
        self.pools.size(&Selector::Rack(rack.clone()))
    }

    pub fn resolve(&self, name: &HostName) -> Option<&Node> {
        match self.directory.resolve(name) {
            Resolution::One(key) => Some(&self[key]),
            Resolution::Ambiguous(_) | Resolution::Unknown => None,
        }
    }

    pub fn add(&mut self, record: NodeRecord) -> NodeKey {
        let key = NodeKey(self.nodes.len() as u32);
        if !record.removed {
            self.directory.insert(&record.description.name, key);
        }
        self.nodes.push(Node {
            key,
            stem: record.description.name.stem().into(),
            ledger: Ledger::new(Machine::new(record.description.clone(), &mut self.layouts)),
            record,
            session: None,
            containers: BTreeSet::new(),
            partition: Partition::DEFAULT,
            is_shared: false,
            claims: Vec::new(),
            slots: SmallVec::new(),
            is_running: false,
            is_restricted: false,
            admission: Admission::Everyone,
            is_freed: false,
            edition: 0,
        });
        self.index_node(key);
        key
    }

    /// Replaces a node's record, which keeps its name.
    pub fn update(&mut self, key: NodeKey, record: NodeRecord) {
        self.count_out(key);
        let node = &mut self.nodes[key.0 as usize];
        if node.is_running() {
            let selectors = node.selectors().into_iter().chain(self.constraints.met_by(node));
            selectors.for_each(|selector| self.pools.count_out(&selector));
            node.slots.drain(..).for_each(|slot| self.pools.vacate(slot));
            self.restrictions.count_out(node);
        }
        if record.removed {
            self.directory.remove(node.name());
        }
        node.ledger.describe(Machine::new(record.description.clone(), &mut self.layouts));
        node.record = record;
        self.index_node(key);
    }

    fn index_node(&mut self, key: NodeKey) {
        self.changes.note(key, self.nodes.len());
        let node = &mut self.nodes[key.0 as usize];
        self.edition += 1;
        node.edition = self.edition;
        node.is_running = node.record.effective_state() == NodeState::Running;
        node.partition = Partition::of(&node.record.description.labels);
        node.is_shared = self.shared.contains(&node.partition);
        node.admission = Admission::of(&node.record.description.isolation);
        node.is_restricted = node.admission != Admission::Everyone;
        self.out_of_service.remove(&key);
        if !node.is_running() {
            self.out_of_service.extend(node.is_alive().then_some(key));
            return self.count_in(key);
        }
        self.restrictions.count_in(node);
        self.pools.build(&node.partition_pool());
        self.pools.build(&Selector::Rack(node.rack().clone()));
        for selector in node.selectors().into_iter().chain(self.constraints.met_by(node)) {
            self.pools.count_in(&selector);
            node.join_pool(&mut self.pools, &selector);
        }
        self.count_in(key);
        self.mark_freed(key);
    }

    pub fn set_generation(&mut self, key: NodeKey, generation: u64) {
        self.nodes[key.0 as usize].record.generation = generation;
    }

    pub fn mark_as_told(&mut self, key: NodeKey) -> &NodeRecord {
        let record = &mut self.nodes[key.0 as usize].record;
        record.is_news = false;
        record
    }

    pub fn set_session(&mut self, key: NodeKey, session: Option<Session>) {
        self.nodes[key.0 as usize].session = session;
        self.caches.replace(key, BTreeMap::new());
    }

    pub fn take(
        &mut self,
        key: NodeKey,
        container: ContainerKey,
        amounts: &Resources,
        assignment: Option<&Assignment>,
    ) {
        self.rebook(key, amounts, Resources::add, |node| {
            node.ledger.take(amounts, assignment);
            node.containers.insert(container);
        });
        self.reindex_room(key);
    }

    pub fn give_back(
        &mut self,
        key: NodeKey,
        container: ContainerKey,
        amounts: &Resources,
        assignment: Option<&Assignment>,
    ) {
        self.rebook(key, amounts, Resources::subtract, |node| {
            node.ledger.give_back(amounts, assignment);
            node.containers.remove(&container);
        });
        self.reindex_room(key);
        self.mark_freed(key);
    }

    /// For taking room for very many containers. Nothing may be searched for until it is resumed.
    pub fn pause_indexing(&mut self) {
        self.is_indexing_paused = true;
    }

    pub fn resume_indexing(&mut self) {
        self.is_indexing_paused = false;
        (0..self.nodes.len() as u32).for_each(|key| self.reindex_room(NodeKey(key)));
    }

    fn reindex_room(&mut self, key: NodeKey) {
        if self.is_indexing_paused {
            return;
        }
        self.changes.note(key, self.nodes.len());
        let node = &self.nodes[key.0 as usize];
        let free = node.summary(Measure::Free);
        node.slots.iter().for_each(|slot| self.pools.set_free(*slot, free));
    }

    fn mark_freed(&mut self, key: NodeKey) {
        if !std::mem::replace(&mut self.nodes[key.0 as usize].is_freed, true) {
            self.freed.push(key);
        }
    }

    pub fn has_freed(&self) -> bool {
        !self.freed.is_empty()
    }

    pub fn take_freed(&mut self) -> Vec<NodeKey> {
        for key in &self.freed {
            self.nodes[key.0 as usize].is_freed = false;
        }
        std::mem::take(&mut self.freed)
    }

    /// Whether the indexes show `node` as it is.
    pub fn is_indexed_correctly(&self, node: &Node) -> bool {
        node.is_running() != node.slots.is_empty()
            && node.slots.iter().all(|slot| self.pools.free(*slot) == node.summary(Measure::Free))
    }
}
