//! Pools for constraints. There is no end to those, so a constraint gets one only when its searches
//! have passed over as many nodes as building the pool will, and the oldest pools make way.

use std::collections::VecDeque;

use creel_common::constraint::Constraint;
use foldhash::HashMap;

use super::fit_tree::{Room, in_order};
use super::pools::Selector;
use super::{Measure, Node, Nodes};
use crate::keys::NodeKey;
use crate::state::hardware::steps_to_evaluate;

const MOST_POOLS: usize = 256;
/// A node that joins is tried against them all.
const MOST_POOLED_BYTES: usize = 32 << 10;
/// Each slot costs its node an update at every grant.
const MOST_SLOTS_PER_NODE: usize = 4;
const MOST_WATCHED: usize = 1024;
/// A search that passes over no more than this costs less than a pool's upkeep.
const HARMLESS_MISSES: usize = 8;

#[derive(Debug, Clone, Default)]
pub struct ConstraintPools {
    /// Oldest first.
    pooled: VecDeque<Constraint>,
    misses: HashMap<Constraint, usize>,
}

impl ConstraintPools {
    pub fn met_by(&self, node: &Node) -> Vec<Selector> {
        let met = self.pooled.iter().filter(|constraint| node.ledger.machine().meets(constraint));
        met.cloned().map(Selector::Constraint).collect()
    }
}

impl Nodes {
    /// A slot in the constraint's pool tells without reading the node's labels, which lie all over memory.
    pub fn meets(&self, node: &Node, constraint: &Constraint) -> bool {
        match self.pools.number(&Selector::Constraint(constraint.clone())) {
            Some(pool) if node.is_running() => node.slots.iter().any(|slot| slot.pool == pool),
            _ => node.ledger.machine().meets(constraint),
        }
    }

    /// Notes that a search under `constraint` has taken so many `steps`.
    pub fn note_search(&mut self, constraint: &Constraint, steps: usize) {
        let missed = steps / (1 + steps_to_evaluate(constraint.bytes()));
        if missed > HARMLESS_MISSES && !self.has_pool_for(constraint) {
            if self.constraints.misses.len() == MOST_WATCHED {
                self.constraints.misses.clear();
            }
            *self.constraints.misses.entry(constraint.clone()).or_default() += missed;
        }
    }

    pub fn has_pool_for(&self, constraint: &Constraint) -> bool {
        self.pools.number(&Selector::Constraint(constraint.clone())).is_some()
    }

    pub fn is_worth_a_pool(&self, constraint: &Constraint) -> bool {
        self.constraints.misses.get(constraint).is_some_and(|missed| *missed >= self.running)
    }

    /// Of the running nodes.
    pub fn meeting(&self, constraint: &Constraint) -> Vec<NodeKey> {
        let meets = |node: &&Node| node.is_running() && node.ledger.machine().meets(constraint);
        self.iter().filter(meets).map(|node| node.key).collect()
    }

    /// `members` are from [`Self::meeting`], when [`Self::edition`] was `as_of`.
    pub fn build_pool(&mut self, constraint: &Constraint, mut members: Vec<NodeKey>, as_of: u64) {
        self.constraints.misses.remove(constraint);
        let selector = Selector::Constraint(constraint.clone());
        if !self.pools.build(&selector) {
            return;
        }
        self.constraints.pooled.push_back(constraint.clone());
        if as_of != self.edition {
            members.retain(|key| self[*key].edition <= as_of);
            let newer = self.iter().filter(|node| node.edition > as_of && node.is_running());
            let newer = newer.filter(|node| node.ledger.machine().meets(constraint));
            members.extend(newer.map(|node| node.key));
        }
        for key in members {
            self.pools.count_in(&selector);
            self.nodes[key.0 as usize].join_pool(&mut self.pools, &selector);
        }
        while self.has_too_many_pools()
            && let Some(oldest) = self.constraints.pooled.pop_front()
        {
            let selector = Selector::Constraint(oldest);
            let members = self.pools.tree(&selector, Measure::Capacity).into_iter().collect();
            let members = Vec::from_iter(in_order(members, Room::new([0; 4])));
            let pool = self.pools.remove(&selector);
            for key in members {
                self.nodes[key.0 as usize].slots.retain(|slot| Some(slot.pool) != pool);
            }
        }
    }

    fn has_too_many_pools(&self) -> bool {
        let pooled = self.constraints.pooled.iter().cloned().map(Selector::Constraint);
        pooled.len() > MOST_POOLS
            || self.constraints.pooled.iter().map(Constraint::bytes).sum::<usize>()
                > MOST_POOLED_BYTES
            || pooled.map(|selector| self.pools.size(&selector)).sum::<usize>()
                > MOST_SLOTS_PER_NODE * self.running
    }
}
