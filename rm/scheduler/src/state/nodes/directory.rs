//! Finds the node that a host name means.

use std::collections::BTreeMap;

use creel_common::names::HostName;
use foldhash::HashMap;
use smol_str::SmolStr;

use crate::keys::NodeKey;

#[derive(Debug, PartialEq, Eq)]
pub enum Resolution<'a> {
    One(NodeKey),
    /// A short name that is the first label of all these.
    Ambiguous(&'a [NodeKey]),
    Unknown,
}

/// The nodes that own a name, running or lost.
#[derive(Debug, Clone, Default)]
pub struct Directory {
    by_name: HashMap<SmolStr, NodeKey>,
    by_stem: HashMap<SmolStr, Vec<NodeKey>>,
    /// For listing only: a hash map is quicker for the lookups of every grant.
    in_order: BTreeMap<Box<str>, NodeKey>,
}

impl Directory {
    pub fn insert(&mut self, name: &HostName, key: NodeKey) {
        self.by_name.insert(name.folded().into(), key);
        self.in_order.insert(name.folded().into(), key);
        self.by_stem.entry(name.stem().into()).or_default().push(key);
    }

    pub fn remove(&mut self, name: &HostName) {
        let key = self.by_name.remove(&*name.folded());
        self.in_order.remove(&*name.folded());
        if let Some(keys) = self.by_stem.get_mut(&*name.stem()) {
            keys.retain(|other| Some(*other) != key);
        }
    }

    /// The node with this very name, in any case.
    pub fn owner(&self, name: &HostName) -> Option<NodeKey> {
        self.by_name.get(&*name.folded()).copied()
    }

    pub fn with_stem(&self, stem: &str) -> &[NodeKey] {
        self.by_stem.get(stem).map_or(&[], Vec::as_slice)
    }

    /// A short name matches the one node whose first label it is, and the other way round.
    pub fn resolve(&self, name: &HostName) -> Resolution<'_> {
        if let Some(key) = self.owner(name) {
            return Resolution::One(key);
        }
        let stem = name.stem();
        if !name.is_short() {
            return self
                .by_name
                .get(&*stem)
                .map_or(Resolution::Unknown, |key| Resolution::One(*key));
        }
        match self.with_stem(&stem) {
            [] => Resolution::Unknown,
            [key] => Resolution::One(*key),
            keys => Resolution::Ambiguous(keys),
        }
    }

    /// The nodes whose names sort after `after`.
    pub fn after(&self, after: &str) -> impl Iterator<Item = NodeKey> {
        use std::ops::Bound::{Excluded, Unbounded};
        self.in_order.range::<str, _>((Excluded(after), Unbounded)).map(|(_, key)| *key)
    }
}
