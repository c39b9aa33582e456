//! Which nodes hold each image and large file, as they last reported. None of it is stored.

use std::collections::BTreeMap;

use creel_common::cache_key::CacheKey;
use foldhash::HashMap;

use crate::keys::NodeKey;

/// The nodes that hold one thing.
#[derive(Debug, Clone, Default)]
pub struct Holders {
    /// Its size, as last reported.
    pub mib: u32,
    /// Ascending.
    pub nodes: Vec<NodeKey>,
}

#[derive(Debug, Clone, Default)]
pub struct Caches {
    by_key: HashMap<CacheKey, Holders>,
    by_node: HashMap<NodeKey, Vec<CacheKey>>,
}

impl Caches {
    pub fn holders(&self, key: CacheKey) -> Option<&Holders> {
        self.by_key.get(&key)
    }

    pub fn replace(&mut self, node: NodeKey, cached: BTreeMap<CacheKey, u32>) {
        let old = self.by_node.remove(&node).unwrap_or_default();
        for key in old.into_iter().filter(|key| !cached.contains_key(key)) {
            let nodes = &mut self.by_key.entry(key).or_default().nodes;
            if let Ok(at) = nodes.binary_search(&node) {
                nodes.remove(at);
            }
            if nodes.is_empty() {
                self.by_key.remove(&key);
            }
        }
        for (key, mib) in &cached {
            let holders = self.by_key.entry(*key).or_default();
            holders.mib = (*mib).max(1);
            if let Err(at) = holders.nodes.binary_search(&node) {
                holders.nodes.insert(at, node);
            }
        }
        if !cached.is_empty() {
            self.by_node.insert(node, cached.into_keys().collect());
        }
    }
}
