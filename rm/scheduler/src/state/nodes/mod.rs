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
mod partitions;
mod pools;
mod prefetch;
mod search;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;
use std::sync::Arc;

use creel_common::lifecycle::NodeState;
use creel_common::names::{HostName, Rack};
use creel_common::node::NodeDescription;
use creel_common::resources::{Assignment, Resources};
use creel_common::sharing::Partition;
use smallvec::SmallVec;
use smol_str::SmolStr;

pub use caches::Holders;
pub use claims::{Claim, Reserved};
pub use directory::Resolution;
pub use fit_tree::Rank;
pub use held::{Aliases, Held};
pub use ledger::Ledger;
pub use names::{condition, name_warning};
pub use pools::Measure;

use crate::keys::work::{Meter, charge, within};
use crate::keys::{ContainerKey, Exclusions, NodeKey, Shape};
use crate::records::{NodeRecord, Session};
use crate::state::hardware::{Layout, Machine};
use crate::state::recent::Recent;
use crate::state::shared::{Shared, SharedList};
use admission::{Admission, Restrictions};
use caches::Caches;
use changes::Changes;
use constraints::ConstraintPools;
use directory::Directory;
use fit_tree::{Room, Summary};
use partitions::Totals;
use pools::{PoolSlot, Pools, Selector};

/// What every grant reads comes first, so that it shares few cache lines.
#[derive(Debug, Clone)]
#[repr(C, align(64))]
pub struct Node {
    pub key: NodeKey,
    /// Its partition lends it to requests that name none.
    pub is_shared: bool,
    is_freed: bool,
    is_running: bool,
    /// Its admission is not `Everyone`.
    is_restricted: bool,
    pub partition: Partition,
    slots: SmallVec<[PoolSlot; 4]>,
    pub containers: BTreeSet<ContainerKey>,
    /// What is reserved on it, in order of precedence.
    pub claims: Vec<Claim>,
    pub ledger: Ledger,
    /// The first label of its name, under which requests wait for it.
    pub stem: SmolStr,
    admission: Admission,
    pub record: NodeRecord,
    pub session: Option<Session>,
    /// The cluster's [`Nodes::edition`] when its record last changed.
    edition: u64,
}

impl Node {
    pub fn description(&self) -> &Arc<NodeDescription> {
        &self.record.description
    }

    pub fn name(&self) -> &HostName {
        &self.record.description.name
    }

    pub fn rack(&self) -> &Rack {
        &self.record.description.rack
    }

    /// Whether it takes work.
    pub fn is_running(&self) -> bool {
        self.is_running
    }

    /// Whether it may have containers.
    pub fn is_alive(&self) -> bool {
        self.record.state == NodeState::Running
    }

    pub fn state(&self) -> NodeState {
        match self.record.effective_state() {
            NodeState::Draining if self.containers.is_empty() => NodeState::Drained,
            state => state,
        }
    }

    pub fn fits(&self, shape: &Shape, measure: Measure) -> bool {
        self.is_running() && self.would_fit(shape, measure)
    }

    /// Whether `shape` would fit, if the node were running.
    pub fn would_fit(&self, shape: &Shape, measure: Measure) -> bool {
        charge(1);
        let has_size = match measure {
            Measure::Free => self.ledger.has_room(shape),
            Measure::Capacity => self.ledger.could_hold(shape),
        };
        has_size && self.is_open_to(shape)
    }

    /// Whether all but its resources suit `shape`.
    pub fn is_open_to(&self, shape: &Shape) -> bool {
        self.serves(&shape.partition)
            && self.has_labels(shape)
            && self.has_capabilities(shape)
            && !self.is_in(&shape.avoided)
    }

    pub fn is_in(&self, exclusions: &Exclusions) -> bool {
        exclusions.covers(self.name(), &self.stem, self.rack())
    }

    pub fn serves(&self, partition: &Partition) -> bool {
        self.partition == *partition || self.is_shared && partition.is_default()
    }

    pub fn has_labels(&self, shape: &Shape) -> bool {
        let mut keys = shape.labels.iter().inspect(|_| charge(1));
        keys.all(|key| self.description().labels.get(key).is_some())
    }

    pub fn has_capabilities(&self, shape: &Shape) -> bool {
        shape.capabilities.iter().all(|it| self.description().capabilities.contains(it))
    }

    pub fn rank(&self) -> Rank {
        self.rank_with(const { &Resources::NONE })
    }

    /// Its rank if it held `more` as well.
    #[inline]
    pub fn rank_with(&self, more: &Resources) -> Rank {
        let (held, reserved) = (&self.ledger.held().amounts, self.ledger.reserved());
        let share = match reserved.is_zero() && more.is_zero() {
            true => held.dominant_share(self.ledger.capacity()),
            false => held.plus(reserved).plus(more).dominant_share(self.ledger.capacity()),
        };
        let load = (share.min(3.0) * f64::from(1 << 29)) as u32;
        Rank { load: load | u32::from(!self.partition.is_default()) << 31, node: self.key }
    }

    fn summary(&self, measure: Measure) -> Summary {
        match measure {
            Measure::Free => {
                Summary { rank: self.rank(), room: Room::new(self.ledger.free().built_in()) }
            }
            Measure::Capacity => Summary {
                rank: Rank { load: 0, node: self.key },
                room: Room::new(self.ledger.capacity().built_in()),
            },
        }
    }

    fn partition_pool(&self) -> Selector {
        Selector::Partition(self.partition.clone(), self.admission.clone())
    }

    fn selectors(&self) -> Vec<Selector> {
        let labels = self.description().labels.keys().cloned().map(Selector::Label);
        let resources = self.ledger.capacity().custom_names().cloned().map(Selector::Resource);
        let capabilities = self.description().capabilities.iter().cloned();
        let places = [self.partition_pool(), Selector::Rack(self.rack().clone())].into_iter();
        places
            .chain(labels)
            .chain(capabilities.map(Selector::Capability))
            .chain(resources)
            .collect()
    }

    /// For a label, a capability or a resource.
    fn offers(&self, selector: &Selector) -> bool {
        match selector {
            Selector::Label(key) => self.description().labels.get(key).is_some(),
            Selector::Capability(it) => self.description().capabilities.contains(it),
            Selector::Resource(name) => self.ledger.capacity().custom_names().any(|it| it == name),
            _ => false,
        }
    }

    /// Whether `shape` fits, unless telling would take `meter` past so many `attempts`. Then only
    /// the amounts are compared.
    pub fn may_fit(&self, shape: &Shape, measure: Measure, meter: Meter, attempts: usize) -> bool {
        let left = attempts.checked_sub(meter.attempts());
        left.and_then(|left| within(left, || self.fits(shape, measure))).unwrap_or_else(|| {
            let room =
                if measure == Measure::Free { self.ledger.free() } else { self.ledger.capacity() };
            room.holds(&shape.resources)
        })
    }

    fn join_pool(&mut self, pools: &mut Pools, selector: &Selector) {
        let slot =
            pools.insert(selector, self.summary(Measure::Free), self.summary(Measure::Capacity));
        self.slots.extend(slot);
    }
}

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
