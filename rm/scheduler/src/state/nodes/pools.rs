//! Indexes of running nodes: each partition, each rack, and those with a label, a capability
//! or a resource, or that meet a constraint.

use std::sync::Arc;

use creel_common::capabilities::Capability;
use creel_common::constraint::Constraint;
use creel_common::labels::LabelKey;
use creel_common::names::Rack;
use creel_common::sharing::Partition;
use foldhash::HashMap;

use super::admission::Admission;
use super::fit_tree::{FitTree, Summary};

/// Picks out the nodes of one pool.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Selector {
    Partition(Partition, Admission),
    Rack(Rack),
    Label(LabelKey),
    Capability(Capability),
    Resource(Arc<str>),
    Constraint(Constraint),
}

/// Whether a search asks what a node has free now, or what it could ever hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    Free,
    Capacity,
}

#[derive(Debug, Clone, Default)]
struct Pool {
    free: FitTree,
    capacity: FitTree,
    used_slots: usize,
    vacated_slots: Vec<usize>,
}

/// A node's slot in one pool.
#[derive(Debug, Clone, Copy)]
pub struct PoolSlot {
    pub pool: u32,
    index: u32,
}

/// Each pool costs its nodes an update at every grant, so one for a label or a resource is
/// built only when a request needs it.
#[derive(Debug, Clone, Default)]
pub struct Pools {
    pools: Vec<Pool>,
    removed: Vec<usize>,
    built: HashMap<Selector, usize>,
    /// How many running nodes match, whether or not the pool is built.
    sizes: HashMap<Selector, usize>,
}

impl Pools {
    pub fn size(&self, selector: &Selector) -> usize {
        self.sizes.get(selector).copied().unwrap_or(0)
    }

    pub fn tree(&self, selector: &Selector, measure: Measure) -> Option<&FitTree> {
        let pool = &self.pools[*self.built.get(selector)?];
        Some(match measure {
            Measure::Free => &pool.free,
            Measure::Capacity => &pool.capacity,
        })
    }

    /// As in a [`PoolSlot`]. `None` unless it is built.
    pub fn number(&self, selector: &Selector) -> Option<u32> {
        self.built.get(selector).map(|at| *at as u32)
    }

    /// Makes an empty pool. False if there is one already.
    pub fn build(&mut self, selector: &Selector) -> bool {
        let is_new = !self.built.contains_key(selector);
        if is_new {
            let at = self.removed.pop().unwrap_or_else(|| {
                self.pools.push(Pool::default());
                self.pools.len() - 1
            });
            self.built.insert(selector.clone(), at);
        }
        is_new
    }

    /// Returns its number, so that the slots in it can be dropped.
    pub fn remove(&mut self, selector: &Selector) -> Option<u32> {
        let at = self.built.remove(selector)?;
        self.sizes.remove(selector);
        self.pools[at] = Pool::default();
        self.removed.push(at);
        Some(at as u32)
    }

    pub fn count_in(&mut self, selector: &Selector) {
        *self.sizes.entry(selector.clone()).or_default() += 1;
    }

    pub fn count_out(&mut self, selector: &Selector) {
        match self.sizes.get_mut(selector) {
            Some(size) if *size > 1 => *size -= 1,
            _ => drop(self.sizes.remove(selector)),
        }
    }

    /// Puts a node in the selector's pool, if that is built.
    pub fn insert(
        &mut self,
        selector: &Selector,
        free: Summary,
        capacity: Summary,
    ) -> Option<PoolSlot> {
        let at = *self.built.get(selector)?;
        let pool = &mut self.pools[at];
        let slot = pool.vacated_slots.pop().unwrap_or_else(|| {
            pool.used_slots += 1;
            pool.used_slots - 1
        });
        pool.free.set(slot, free);
        pool.capacity.set(slot, capacity);
        Some(PoolSlot { pool: at as u32, index: slot as u32 })
    }

    pub fn vacate(&mut self, slot: PoolSlot) {
        let pool = &mut self.pools[slot.pool as usize];
        pool.free.set(slot.index as usize, Summary::VACANT);
        pool.capacity.set(slot.index as usize, Summary::VACANT);
        pool.vacated_slots.push(slot.index as usize);
    }

    pub fn free(&self, slot: PoolSlot) -> Summary {
        self.pools[slot.pool as usize].free.get(slot.index as usize)
    }

    pub fn set_free(&mut self, slot: PoolSlot, free: Summary) {
        self.pools[slot.pool as usize].free.set(slot.index as usize, free);
    }
}
