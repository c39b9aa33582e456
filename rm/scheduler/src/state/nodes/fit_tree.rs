//! Finds the best-ranked node that has enough room, without visiting those that do not.
//!
//! Each branch knows the best rank and the most room of the nodes below it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::keys::NodeKey;

const WIDTH: usize = 8;

/// Amounts of the built-in resources, rounded so that they are compared in one instruction.
/// Rounding keeps their order, so it never hides a node that has enough.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Room([f32; 4]);

impl Room {
    pub fn new(amounts: [u64; 4]) -> Self {
        Self(amounts.map(|amount| amount.min(i64::MAX as u64) as i64 as f32))
    }

    pub fn covers(self, need: Self) -> bool {
        (0..4).fold(true, |covers, at| covers & (self.0[at] >= need.0[at]))
    }

    fn max(self, other: Self) -> Self {
        Self(std::array::from_fn(
            |at| if self.0[at] > other.0[at] { self.0[at] } else { other.0[at] },
        ))
    }
}

/// Orders nodes for placement: the least loaded first, and then the oldest. Those of a named
/// partition come after the rest, so that they are borrowed last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub load: u32,
    pub node: NodeKey,
}

impl Rank {
    fn packed(self) -> u64 {
        u64::from(self.load) << 32 | u64::from(self.node.0)
    }

    fn unpacked(rank: u64) -> Self {
        Self { load: (rank >> 32) as u32, node: NodeKey(rank as u32) }
    }
}

const NO_RANK: u64 = u64::MAX;

/// A node or, higher in the tree, the best rank and the most room of any node below.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Summary {
    pub rank: Rank,
    pub room: Room,
}

impl Summary {
    pub const VACANT: Self =
        Self { rank: Rank { load: u32::MAX, node: NodeKey(u32::MAX) }, room: Room([0.0; 4]) };
}

/// The summaries of a branch's children, in three cache lines.
#[derive(Debug, Clone, Copy)]
#[repr(align(64))]
struct Branch {
    ranks: [u64; WIDTH],
    rooms: [Room; WIDTH],
}

impl Branch {
    const VACANT: Self = Self { ranks: [NO_RANK; WIDTH], rooms: [Summary::VACANT.room; WIDTH] };

    /// `NO_RANK` for those that lack the room.
    fn ranks_with(&self, need: Room) -> [u64; WIDTH] {
        std::array::from_fn(|at| if self.rooms[at].covers(need) { self.ranks[at] } else { NO_RANK })
    }
}

/// A tree in an array. The children of branch `b` are those from `WIDTH * b + 1`.
#[derive(Debug, Clone)]
pub struct FitTree {
    branches: Vec<Branch>,
    /// The branches from this one on hold the slots.
    first_leaf: usize,
}

impl Default for FitTree {
    fn default() -> Self {
        Self { branches: vec![Branch::VACANT], first_leaf: 0 }
    }
}

impl FitTree {
    pub fn get(&self, slot: usize) -> Summary {
        let (leaf, at) = (&self.branches[self.first_leaf + slot / WIDTH], slot % WIDTH);
        Summary { rank: Rank::unpacked(leaf.ranks[at]), room: leaf.rooms[at] }
    }

    pub fn set(&mut self, slot: usize, Summary { rank, mut room }: Summary) {
        if self.first_leaf + slot / WIDTH >= self.branches.len() {
            self.grow_to(slot);
        }
        let (mut branch, mut at) = (self.first_leaf + slot / WIDTH, slot % WIDTH);
        let mut rank = rank.packed();
        loop {
            let Branch { ranks, rooms } = &mut self.branches[branch];
            if (ranks[at], rooms[at]) == (rank, room) {
                return;
            }
            (ranks[at], rooms[at]) = (rank, room);
            if branch == 0 {
                return;
            }
            rank = ranks.iter().copied().fold(rank, u64::min);
            room = rooms.iter().copied().fold(room, Room::max);
            (branch, at) = ((branch - 1) / WIDTH, (branch - 1) % WIDTH);
        }
    }

    fn grow_to(&mut self, slot: usize) {
        let mut first_leaf = self.first_leaf;
        while first_leaf + slot / WIDTH > first_leaf * WIDTH {
            first_leaf = first_leaf * WIDTH + 1;
        }
        let length = first_leaf + slot / WIDTH + 1;
        if first_leaf == self.first_leaf {
            return self.branches.resize(length, Branch::VACANT);
        }
        let taller = Self { branches: vec![Branch::VACANT; length], first_leaf };
        let old = std::mem::replace(self, taller);
        (0..(old.branches.len() - old.first_leaf) * WIDTH).for_each(|at| self.set(at, old.get(at)));
    }

    /// The best-ranked node that `accept` agrees to, of those that may have `need`.
    pub fn best(&self, need: Room, accept: &impl Fn(NodeKey) -> bool) -> Option<Rank> {
        let mut best = NO_RANK;
        self.search(0, need, accept, &mut best);
        (best != NO_RANK).then(|| Rank::unpacked(best))
    }

    fn search(&self, branch: usize, need: Room, accept: &impl Fn(NodeKey) -> bool, best: &mut u64) {
        let mut untried = self.branches[branch].ranks_with(need);
        loop {
            let at = (1..WIDTH)
                .fold(0, |least, at| if untried[at] < untried[least] { at } else { least });
            let rank = std::mem::replace(&mut untried[at], NO_RANK);
            if rank >= *best {
                return;
            }
            if branch < self.first_leaf {
                self.search(WIDTH * branch + 1 + at, need, accept, best);
            } else if accept(Rank::unpacked(rank).node) {
                *best = rank;
            }
            if *best == rank {
                return;
            }
        }
    }
}

/// The nodes of `trees` that may have `need`, best first.
pub fn in_order(trees: Vec<&FitTree>, need: Room) -> impl Iterator<Item = NodeKey> {
    // A rank, its tree, and the branch that it stands for, if it is not a node's own.
    let mut open: BinaryHeap<_> =
        (0..trees.len()).map(|tree| Reverse((0, tree, Some(0)))).collect();
    std::iter::from_fn(move || {
        loop {
            let Reverse((rank, tree, branch)) = open.pop()?;
            let Some(branch) = branch else { return Some(Rank::unpacked(rank).node) };
            let below = |at| (branch < trees[tree].first_leaf).then_some(WIDTH * branch + 1 + at);
            let children = trees[tree].branches[branch].ranks_with(need).into_iter().enumerate();
            let present = children.filter(|(_, rank)| *rank != NO_RANK);
            open.extend(present.map(|(at, rank)| Reverse((rank, tree, below(at)))));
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
            let present =
                Summary { rank, room: Room::new(std::array::from_fn(|_| random.u64(..8))) };
            nodes[slot] = if random.u8(..5) == 0 { Summary::VACANT } else { present };
            tree.set(slot, nodes[slot]);

            let need = Room::new(std::array::from_fn(|_| random.u64(..7)));
            let accept = |node: NodeKey| !node.0.is_multiple_of(3);
            let scanned =
                (nodes.iter().filter(|node| **node != Summary::VACANT && accept(node.rank.node)))
                    .filter(|node| node.room.0.iter().zip(need.0).all(|(have, need)| *have >= need))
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
                Summary {
                    rank: Rank { load: slot % 7, node: NodeKey(slot) },
                    room: Room::new([1; 4]),
                },
            );
        }
        let visits = std::cell::Cell::new(0);
        let count_visit = |_| {
            visits.set(visits.get() + 1);
            true
        };
        assert!(tree.best(Room::new([1; 4]), &count_visit).is_some());
        assert!(tree.best(Room::new([2; 4]), &count_visit).is_none());
        assert_eq!(visits.get(), 1);
    }
}
