//! The nodes that have room for one shape, kept in order from one grant to the next.
//!
//! The indexes order nodes by load alone. A request that ranks them by more than that, or that must
//! pass over those it has filled, would visit most of the cluster for each grant. With a ranking, only
//! the nodes that have changed since are looked at, and that work can stop and go on at any point.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use creel_common::names::Rack;
use smallvec::SmallVec;

use super::grades::{Grade, Grader};
use super::{Placer, Stage};
use crate::keys::NodeKey;
use crate::keys::work::{Meter, charge, within};
use crate::state::nodes::{Measure, Node, Nodes, Rank};

/// The best nodes in the whole cluster, best first.
pub type Shortlist = SmallVec<[Rank; 1]>;

/// In plain attempts. One node must not take much of a slice.
const MOST_WORK_PER_NODE: usize = 1024;

#[derive(Clone)]
struct Entry {
    grade: Arc<Grade>,
    rank: Rank,
    /// Of the node's ledger.
    edition: u64,
}

#[derive(Default)]
pub struct Ranking {
    /// Grades are few, so comparing them reads little memory.
    order: BTreeMap<Arc<Grade>, BTreeSet<Rank>>,
    /// By node, as is `is_stale`.
    entries: Vec<Option<Entry>>,
    is_stale: Vec<bool>,
    /// Those to look at again. One that is stale no longer is passed over.
    stale: VecDeque<NodeKey>,
    /// Nodes that are left out only until their rack is below the request's maximum.
    in_full_racks: BTreeMap<Rack, Vec<NodeKey>>,
    /// How many changes to nodes it has heard of, and the policy's prices then.
    known: Option<(u64, u64)>,
    /// A node took too long, so it is of no use, and its requests are searched for by errands.
    pub is_too_costly: bool,
}

impl Ranking {
    /// How many nodes it must look at to be exact, at most.
    pub fn backlog(&self, placer: &Placer<'_>) -> usize {
        let all = placer.nodes.count();
        self.unheard(placer).map_or(all, |changes| all.min(changes.len() + self.stale.len()))
    }

    fn unheard<'a>(
        &self,
        placer: &Placer<'a>,
    ) -> Option<impl ExactSizeIterator<Item = NodeKey> + use<'a>> {
        let (count, _) = self.known.filter(|(_, prices)| *prices == placer.prices())?;
        placer.nodes.changes.since(count)
    }

    /// Marks what has changed as stale. Returns how many nodes are then waiting to be looked at.
    pub fn take_note(&mut self, placer: &Placer<'_>) -> usize {
        let nodes: &Nodes = placer.nodes;
        self.entries.resize(nodes.count(), None);
        self.is_stale.resize(nodes.count(), false);
        match self.unheard(placer) {
            Some(changes) => changes.for_each(|key| self.mark_stale(key)),
            None => nodes.iter().for_each(|node| self.mark_stale(node.key)),
        }
        self.known = Some((nodes.changes.count(), placer.prices()));
        self.stale.len()
    }

    fn mark_stale(&mut self, key: NodeKey) {
        if !std::mem::replace(&mut self.is_stale[key.0 as usize], true) {
            self.stale.push_back(key);
        }
    }

    /// Looks at up to `most` stale nodes, the oldest first, for about so many `attempts`. Returns how many.
    pub fn refresh(&mut self, placer: &Placer<'_>, most: usize, attempts: usize) -> usize {
        let (mut grader, mut done, meter) = (placer.grader(), 0, Meter::start());
        while done < most
            && meter.attempts() < attempts
            && let Some(key) = self.stale.pop_front()
        {
            self.look_at(&placer.nodes[key], placer, &mut grader);
            done += 1;
        }
        done
    }

    /// As of when it last took note.
    pub fn is_exact(&self) -> bool {
        self.stale.is_empty()
    }

    fn look_at(&mut self, node: &Node, placer: &Placer<'_>, grader: &mut Grader<'_>) {
        let at = node.key.0 as usize;
        if !std::mem::take(&mut self.is_stale[at]) {
            return;
        }
        let before = self.leave_out(node.key).filter(|it| it.edition == node.ledger.edition());
        // A rack opens only when a container leaves one of its nodes.
        if self.in_full_racks.contains_key(node.rack()) && !placer.has_filled_rack(node) {
            let reopened = self.in_full_racks.remove(node.rack()).into_iter().flatten();
            reopened.filter(|key| *key != node.key).for_each(|key| self.mark_stale(key));
        }
        let graded = within(MOST_WORK_PER_NODE, || match placer.ranks_all() {
            _ if placer.has_filled(node) => None,
            true => grader.grade_if_room(node, before.as_ref().map(|it| &*it.grade)),
            false => node.fits(&placer.waiting.shape, Measure::Free).then(Grade::default),
        });
        self.is_too_costly |= graded.is_none();
        if let Some(grade) = graded.flatten() {
            let known = self.order.get_key_value(&grade).map(|(known, _)| known.clone());
            let (grade, rank) = (known.unwrap_or_else(|| grade.into()), node.rank());
            self.order.entry(grade.clone()).or_default().insert(rank);
            self.entries[at] = Some(Entry { grade, rank, edition: node.ledger.edition() });
        }
    }

    fn leave_out(&mut self, key: NodeKey) -> Option<Entry> {
        let entry = self.entries[key.0 as usize].take()?;
        let alike = self.order.get_mut(&entry.grade)?;
        alike.remove(&entry.rank);
        if alike.is_empty() {
            self.order.remove(&entry.grade);
        }
        Some(entry)
    }

    /// The first nodes that the request may use. They have room, even where others are stale.
    /// `None` if telling takes more than about so many `attempts`.
    pub fn best(
        &mut self,
        placer: &Placer<'_>,
        wanted: usize,
        attempts: usize,
    ) -> Option<Shortlist> {
        let (mut grader, meter) = (placer.grader(), Meter::start());
        while !self.is_too_costly {
            let ranks = self.order.values().flatten().copied().inspect(|_| charge(1));
            let allowed =
                ranks.filter(|it| placer.allows(&placer.nodes[it.node], Stage::Exclusions));
            let (best, mut are_sound) = (Shortlist::from_iter(allowed.take(wanted)), true);
            for rank in &best {
                let node = &placer.nodes[rank.node];
                if self.is_stale[rank.node.0 as usize] {
                    attempts.checked_sub(meter.attempts())?;
                    self.look_at(node, placer, &mut grader);
                } else if placer.has_filled_rack(node) {
                    self.leave_out(rank.node);
                    let left_out = self.in_full_racks.entry(node.rack().clone()).or_default();
                    if let Err(at) = left_out.binary_search(&rank.node) {
                        left_out.insert(at, rank.node);
                    }
                } else {
                    continue;
                }
                are_sound = false;
            }
            if are_sound {
                return Some(best);
            }
            attempts.checked_sub(meter.attempts())?;
        }
        None
    }
}

impl Placer<'_> {
    fn prices(&self) -> u64 {
        self.workload.map_or(0, |workload| workload.edition())
    }

    fn has_filled(&self, node: &Node) -> bool {
        self.occupancy.is_some_and(|it| !self.is_below_maxima(it, node, Stage::MaxPerNode))
    }

    fn has_filled_rack(&self, node: &Node) -> bool {
        let limit = self.request.terms.max_per_rack.zip(self.occupancy);
        limit.is_some_and(|(most, occupancy)| occupancy.on_rack(node) >= most)
    }

    /// What it is likely to cost to grade one node, in plain attempts.
    pub fn work_per_node(&self) -> usize {
        const PLAIN_GRADE: usize = 8;
        const BYTES_PER_ATTEMPT: usize = 8;
        let hardware = &self.waiting.shape.hardware;
        let preferences = hardware.prefer.iter().map(|it| it.bytes());
        let bytes: usize = hardware.constraint.iter().map(|it| it.bytes()).chain(preferences).sum();
        PLAIN_GRADE + bytes / BYTES_PER_ATTEMPT
    }

    /// How many nodes the indexes say may have room, up to `most`.
    pub fn nodes_with_room(&self, most: usize) -> usize {
        let shape = &self.waiting.shape;
        self.nodes
            .ranked(None, (shape, self.owner), Measure::Free, &shape.resources)
            .take(most)
            .count()
    }
}
