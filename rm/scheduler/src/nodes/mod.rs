//! The cluster's nodes, with indexes that find room without scanning them.

mod directory;
mod fit_tree;
mod ledger;
mod pools;

use std::collections::BTreeSet;
use std::ops::Index;
use std::sync::Arc;

use creel_common::lifecycle::NodeState;
use creel_common::names::{HostName, Rack};
use creel_common::node::NodeDescription;
use creel_common::resources::{Assignment, Resources};

pub use directory::Resolution;
pub use fit_tree::{Rank, Room};
pub use ledger::Held;
pub use pools::Measure;

use crate::requests::{Exclusions, Place, Shape};
use crate::{ContainerKey, NodeRecord, Session};
use directory::Directory;
use fit_tree::Summary;
use ledger::Ledger;
use pools::{Pools, Seat, Selector};

/// A node's number: dense, stored, and never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeKey(pub u32);

#[derive(Debug)]
pub struct Node {
    pub key: NodeKey,
    pub record: NodeRecord,
    pub session: Option<Session>,
    pub ledger: Ledger,
    pub containers: BTreeSet<ContainerKey>,
    /// The first label of its name, under which requests wait for it.
    pub stem: Arc<str>,
    seats: Vec<Seat>,
    is_freed: bool,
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

    pub fn is_running(&self) -> bool {
        self.record.state == NodeState::Running
    }

    pub fn fits(&self, shape: &Shape, measure: Measure) -> bool {
        let labels = &self.description().labels;
        self.is_running()
            && match measure {
                Measure::Free => self.ledger.has_room(&shape.resources),
                Measure::Capacity => self.ledger.could_hold(&shape.resources),
            }
            && shape.labels.iter().all(|key| labels.get(key).is_some())
            && !shape.avoided.covers(self)
    }

    pub fn rank(&self) -> Rank {
        let share = self.ledger.held().amounts.dominant_share(self.ledger.capacity());
        Rank { load: (share.min(1.0) * f64::from(1 << 30)) as u32, node: self.key }
    }

    fn summary(&self, measure: Measure) -> Summary {
        match measure {
            Measure::Free => Summary { rank: self.rank(), room: self.ledger.free().built_in() },
            Measure::Capacity => Summary {
                rank: Rank { load: 0, node: self.key },
                room: self.ledger.capacity().built_in(),
            },
        }
    }

    fn selectors(&self) -> Vec<Selector> {
        let labels = self.description().labels.keys().cloned().map(Selector::Label);
        let resources = self.ledger.capacity().custom_names().cloned().map(Selector::Resource);
        [Selector::All, Selector::Rack(self.rack().clone())]
            .into_iter()
            .chain(labels)
            .chain(resources)
            .collect()
    }

    fn take_seat(&mut self, pools: &mut Pools, selector: &Selector) {
        let seat =
            pools.seat(selector, self.summary(Measure::Free), self.summary(Measure::Capacity));
        self.seats.extend(seat);
    }
}

#[derive(Debug, Default)]
pub struct Nodes {
    nodes: Vec<Node>,
    pub directory: Directory,
    pools: Pools,
    /// Of the running nodes.
    capacity: Resources,
    /// Nodes that have gained room since waiting requests were last woken.
    freed: Vec<NodeKey>,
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

    pub fn running(&self) -> usize {
        self.pools.size(&Selector::All)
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
            record,
            session: None,
            ledger: Ledger::default(),
            containers: BTreeSet::new(),
            seats: Vec::new(),
            is_freed: false,
        });
        self.index_node(key);
        key
    }

    /// Replaces a node's record, which keeps its name.
    pub fn update(&mut self, key: NodeKey, record: NodeRecord) {
        let node = &mut self.nodes[key.0 as usize];
        if node.is_running() {
            self.capacity.subtract(node.ledger.capacity());
            node.selectors().iter().for_each(|selector| self.pools.count_out(selector));
            node.seats.drain(..).for_each(|seat| self.pools.vacate(seat));
        }
        if record.removed {
            self.directory.remove(node.name());
        }
        node.record = record;
        self.index_node(key);
    }

    fn index_node(&mut self, key: NodeKey) {
        let node = &mut self.nodes[key.0 as usize];
        node.ledger.set_offer(&node.record.description.offer);
        if !node.is_running() {
            return;
        }
        self.capacity.add(node.ledger.capacity());
        self.pools.build(&Selector::All);
        self.pools.build(&Selector::Rack(node.rack().clone()));
        for selector in node.selectors() {
            self.pools.count_in(&selector);
            node.take_seat(&mut self.pools, &selector);
        }
        self.mark_freed(key);
    }

    pub fn set_session(&mut self, key: NodeKey, session: Option<Session>) {
        self.nodes[key.0 as usize].session = session;
    }

    pub fn take(
        &mut self,
        key: NodeKey,
        container: ContainerKey,
        amounts: &Resources,
        assignment: Option<&Assignment>,
    ) {
        let node = &mut self.nodes[key.0 as usize];
        node.ledger.take(amounts, assignment);
        node.containers.insert(container);
        self.reindex_room(key);
    }

    pub fn give_back(
        &mut self,
        key: NodeKey,
        container: ContainerKey,
        amounts: &Resources,
        assignment: Option<&Assignment>,
    ) {
        let node = &mut self.nodes[key.0 as usize];
        node.ledger.give_back(amounts, assignment);
        node.containers.remove(&container);
        self.reindex_room(key);
        self.mark_freed(key);
    }

    fn reindex_room(&mut self, key: NodeKey) {
        let node = &self.nodes[key.0 as usize];
        let free = node.summary(Measure::Free);
        node.seats.iter().for_each(|seat| self.pools.set_free(*seat, free));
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

    /// Of the labels and custom resources that `shape` needs, the one that fewest nodes have.
    fn rarest_need(&self, shape: &Shape) -> Option<Selector> {
        let labels = shape.labels.iter().cloned().map(Selector::Label);
        let resources = shape.resources.custom_names().cloned().map(Selector::Resource);
        labels.chain(resources).min_by_key(|selector| self.pools.size(selector))
    }

    /// Builds the pool for `shape`, where that would spare searches most of the cluster.
    pub fn index_for(&mut self, shape: &Shape) {
        let Some(selector) = self.rarest_need(shape) else { return };
        if (1..=self.running() / 2).contains(&self.pools.size(&selector))
            && self.pools.build(&selector)
        {
            for node in self
                .nodes
                .iter_mut()
                .filter(|node| node.is_running() && node.selectors().contains(&selector))
            {
                node.take_seat(&mut self.pools, &selector);
            }
        }
    }

    /// The best node, in `rack` or anywhere, that `shape` fits and `accept` agrees to.
    pub fn best(
        &self,
        rack: Option<&Rack>,
        shape: &Shape,
        measure: Measure,
        accept: impl Fn(&Node) -> bool,
    ) -> Option<Rank> {
        let rarest = self.rarest_need(shape);
        if rarest.as_ref().is_some_and(|selector| self.pools.size(selector) == 0) {
            return None;
        }
        let tree = match rack {
            Some(rack) => self.pools.tree(&Selector::Rack(rack.clone()), measure),
            None => rarest
                .and_then(|selector| self.pools.tree(&selector, measure))
                .or_else(|| self.pools.tree(&Selector::All, measure)),
        };
        tree?.best(shape.resources.built_in(), &|key| {
            self[key].fits(shape, measure) && accept(&self[key])
        })
    }

    /// Whether any node of `place` that is not in `blacklist` has room for `shape` now.
    pub fn has_room(&self, place: &Place, shape: &Shape, blacklist: &Exclusions) -> bool {
        let accept = |node: &Node| !blacklist.covers(node);
        match place {
            Place::Host(stem) => {
                let mut nodes = self.directory.with_stem(stem).iter().map(|key| &self[*key]);
                nodes.any(|node| node.fits(shape, Measure::Free) && accept(node))
            }
            Place::Rack(rack) => self.best(Some(rack), shape, Measure::Free, accept).is_some(),
            Place::Anywhere => self.best(None, shape, Measure::Free, accept).is_some(),
            Place::NewNode => false,
        }
    }

    /// The most of each built-in resource that any one running node offers.
    pub fn largest(&self) -> Room {
        self.pools.tree(&Selector::All, Measure::Capacity).map_or([0; 4], |tree| tree.most_room())
    }

    /// Whether the indexes show `node` as it is.
    pub fn is_indexed_truly(&self, node: &Node) -> bool {
        node.is_running() != node.seats.is_empty()
            && node.seats.iter().all(|seat| self.pools.free(*seat) == node.summary(Measure::Free))
    }
}
