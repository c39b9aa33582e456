//! Finds the best-ranked node that has enough room, without visiting those that do not.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::NodeKey;

/// Amounts of the built-in resources.
pub type Room = [u64; 4];

/// Orders nodes for placement: the least loaded first, and then the oldest. Those of a named
/// partition come after the rest, so that they are borrowed last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub load: u32,
    pub node: NodeKey,
}

/// A node or, higher in the tree, the best rank and the most room of any node below.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Summary {
    pub rank: Rank,
    pub room: Room,
}

impl Summary {
    pub const VACANT: Self =
        Self { rank: Rank { load: u32::MAX, node: NodeKey(u32::MAX) }, room: [0; 4] };

    fn merge(self, other: Self) -> Self {
        Self {
            rank: self.rank.min(other.rank),
            room: std::array::from_fn(|at| self.room[at].max(other.room[at])),
        }
    }
}

/// A binary tree in an array: the root is at 1, and the second half holds the slots.
#[derive(Debug)]
pub struct FitTree {
    summaries: Vec<Summary>,
}

impl Default for FitTree {
    fn default() -> Self {
        Self { summaries: vec![Summary::VACANT; 2] }
    }
}

impl FitTree {
    fn slots(&self) -> usize {
        self.summaries.len() / 2
    }

    pub fn get(&self, slot: usize) -> Summary {
        self.summaries[self.slots() + slot]
    }

    pub fn set(&mut self, slot: usize, mut summary: Summary) {
        while slot >= self.slots() {
            self.double();
        }
        let mut at = self.slots() + slot;
        while self.summaries[at] != summary {
            self.summaries[at] = summary;
            if at == 1 {
                break;
            }
            summary = summary.merge(self.summaries[at ^ 1]);
            at /= 2;
        }
    }

    fn double(&mut self) {
        let slots = self.slots();
        let mut summaries = vec![Summary::VACANT; 4 * slots];
        summaries[2 * slots..3 * slots].copy_from_slice(&self.summaries[slots..]);
        for at in (1..2 * slots).rev() {
            summaries[at] = summaries[2 * at].merge(summaries[2 * at + 1]);
        }
        self.summaries = summaries;
    }

    /// The best-ranked node with at least `need` that `accept` agrees to.
    pub fn best(&self, need: Room, accept: &impl Fn(NodeKey) -> bool) -> Option<Rank> {
        let mut best = Summary::VACANT.rank;
        self.search(1, need, accept, &mut best);
        (best != Summary::VACANT.rank).then_some(best)
    }

    fn search(&self, at: usize, need: Room, accept: &impl Fn(NodeKey) -> bool, best: &mut Rank) {
        let Summary { rank, room } = self.summaries[at];
        if rank >= *best || room.iter().zip(need).any(|(have, need)| *have < need) {
            return;
        }
        if at >= self.slots() {
            if accept(rank.node) {
                *best = rank;
            }
            return;
        }
        let better = 2 * at + usize::from(self.summaries[2 * at].rank != rank);
        self.search(better, need, accept, best);
        self.search(better ^ 1, need, accept, best);
    }
}

/// The nodes of `trees` that have at least `need`, best first.
pub fn in_order(trees: Vec<&FitTree>, need: Room) -> impl Iterator<Item = NodeKey> {
    let entry = move |tree: usize, summary: Summary, at: usize| {
        let has_room = summary.room.iter().zip(need).all(|(have, need)| *have >= need);
        (has_room && summary.rank != Summary::VACANT.rank).then_some(Reverse((
            summary.rank,
            tree,
            at,
        )))
    };
    let mut open: BinaryHeap<_> =
        trees.iter().enumerate().filter_map(|(at, tree)| entry(at, tree.summaries[1], 1)).collect();
    std::iter::from_fn(move || {
        loop {
            let Reverse((rank, tree, at)) = open.pop()?;
            if at >= trees[tree].slots() {
                return Some(rank.node);
            }
            open.extend(
                [2 * at, 2 * at + 1]
                    .into_iter()
                    .filter_map(|at| entry(tree, trees[tree].summaries[at], at)),
            );
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_scan_of_every_node() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut tree = FitTree::default();
        let mut nodes = [Summary::VACANT; 70];
        for _ in 0..5000 {
            let slot = random.usize(..nodes.len());
            let rank = Rank { load: random.u32(..5), node: NodeKey(slot as u32) };
            let present = Summary { rank, room: std::array::from_fn(|_| random.u64(..8)) };
            nodes[slot] = if random.u8(..5) == 0 { Summary::VACANT } else { present };
            tree.set(slot, nodes[slot]);

            let need: Room = std::array::from_fn(|_| random.u64(..7));
            let accept = |node: NodeKey| !node.0.is_multiple_of(3);
            let scanned =
                (nodes.iter().filter(|node| **node != Summary::VACANT && accept(node.rank.node)))
                    .filter(|node| node.room.iter().zip(need).all(|(have, need)| *have >= need))
                    .map(|node| node.rank)
                    .min();
            assert_eq!(tree.best(need, &accept), scanned);
            assert_eq!(
                in_order(vec![&tree], need).find(|node| accept(*node)),
                scanned.map(|rank| rank.node)
            );
        }
    }

    #[test]
    fn looks_at_one_node_when_the_emptiest_fits() {
        let mut tree = FitTree::default();
        for slot in 0..10_000 {
            tree.set(
                slot as usize,
                Summary { rank: Rank { load: slot % 7, node: NodeKey(slot) }, room: [1; 4] },
            );
        }
        let visits = std::cell::Cell::new(0);
        let count_visit = |_| {
            visits.set(visits.get() + 1);
            true
        };
        assert!(tree.best([1; 4], &count_visit).is_some());
        assert!(tree.best([2; 4], &count_visit).is_none());
        assert_eq!(visits.get(), 1);
    }
}
