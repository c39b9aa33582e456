//! Who goes next: hierarchical, weighted dominant resource fairness within one partition.
//!
//! Applications are the leaves of a tree of groups. Each entry bids for its next container, and a
//! group passes on its best child's bid with its own rank. One change costs a walk to the root.

mod entries;
mod rank;

use std::collections::{BTreeMap, BTreeSet};

use creel_common::ids::AppId;
use creel_common::resources::Resources;
use creel_common::sharing::Partition;
use foldhash::HashMap;

pub use rank::{AppShare, Priority, ShareRank};

use crate::state::queues::Guarantee;
use entries::Group;
use rank::Bid;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShareKey(usize);

const ROOT: ShareKey = ShareKey(0);

/// What an entry shows its parent.
#[derive(Debug, Clone, Default)]
struct Summary {
    allocated: Resources,
    /// While it wants more: what it would hold at a weighted share of `rank::SCALE`.
    scaled: Option<Resources>,
    bid: Option<Bid>,
}

/// The summaries of a group's children, added up. Integers, so that taking one out leaves no trace.
#[derive(Debug, Clone, Default)]
struct Sums {
    allocated: Resources,
    scaled: Resources,
    /// What is held by those that want no more.
    satisfied: Resources,
    demanding: u32,
}

impl Sums {
    fn add(&mut self, child: &Summary) {
        self.allocated.add(&child.allocated);
        self.demanding += u32::from(child.scaled.is_some());
        match &child.scaled {
            Some(scaled) => self.scaled.add(scaled),
            None => self.satisfied.add(&child.allocated),
        }
    }

    fn remove(&mut self, child: &Summary) {
        self.allocated.subtract(&child.allocated);
        self.demanding -= u32::from(child.scaled.is_some());
        match &child.scaled {
            Some(scaled) => self.scaled.subtract(scaled),
            None => self.satisfied.subtract(&child.allocated),
        }
    }
}

#[derive(Debug, Clone, Default)]
struct ShareEntry {
    parent: Option<ShareKey>,
    /// `None` for an application.
    group: Option<Group>,
    /// Settles ties with its siblings, whatever happens inside them.
    seniority: u64,
    weight: f64,
    /// What a group has held lately, which counts as if it held that now as well.
    past_share: f64,
    guaranteed: Guarantee,
    summary: Summary,
    children: u32,
    sums: Sums,
    /// The children that bid, best first.
    line: BTreeSet<(ShareRank, u64, ShareKey)>,
    /// For an application that has a parked request.
    standing: Option<Standing>,
}

/// Where an application would be in its group's line, if it bid.
type Standing = (ShareRank, u64, AppId);

#[derive(Debug, Clone)]
pub struct ShareTree {
    partition: Partition,
    capacity: Resources,
    entries: Vec<ShareEntry>,
    vacant: Vec<ShareKey>,
    groups: HashMap<Group, ShareKey>,
    /// The applications that have parked requests, for each group that has any.
    parked: BTreeMap<ShareKey, BTreeSet<Standing>>,
}

impl ShareTree {
    /// Shares are fractions of `capacity`, so a tree is built again when that changes.
    pub fn new(partition: Partition, capacity: Resources) -> Self {
        Self {
            partition,
            capacity,
            entries: vec![ShareEntry::default()],
            vacant: Vec::new(),
            groups: HashMap::default(),
            parked: BTreeMap::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn next_app(&self) -> Option<AppId> {
        let (.., best) = self.entries[ROOT.0].line.first()?;
        self.entries[best.0].summary.bid.as_ref().map(|bid| bid.app)
    }

    /// Whether just one application bids.
    pub fn is_uncontested(&self) -> bool {
        let mut entry = &self.entries[ROOT.0];
        while let Some((.., best)) = entry.line.first() {
            if entry.line.len() > 1 {
                return false;
            }
            entry = &self.entries[best.0];
        }
        entry.summary.bid.is_some()
    }

    /// Notes what an application holds, and the size of what it would try next, if anything.
    pub fn update(&mut self, key: ShareKey, app_share: &AppShare<'_>, need: Option<Resources>) {
        self.entries[key.0].weight = app_share.weight.get();
        let summary = Summary {
            allocated: app_share.allocated.clone(),
            scaled: app_share
                .has_demand
                .then(|| self.scaled(app_share.allocated, app_share.weight.get())),
            bid: need.map(|need| self.bid(app_share, app_share.allocated.clone(), need)),
        };
        self.propagate(key, summary);
    }

    pub fn set_parked(&mut self, key: ShareKey, app_share: &AppShare<'_>, is_parked: bool) {
        let rank = || self.rank_of(app_share);
        let standing = is_parked.then(|| (rank(), self.entries[key.0].seniority, app_share.app));
        self.set_standing(key, standing);
    }

    fn set_standing(&mut self, key: ShareKey, standing: Option<Standing>) {
        let entry = &mut self.entries[key.0];
        let Some(parent) = entry.parent.filter(|_| entry.standing != standing) else { return };
        let parked = self.parked.entry(parent).or_default();
        std::mem::replace(&mut entry.standing, standing).inspect(|old| _ = parked.remove(old));
        parked.extend(standing);
        if parked.is_empty() {
            self.parked.remove(&parent);
        }
    }

    /// How many groups have an application with a parked request.
    pub fn parked_groups(&self) -> usize {
        self.parked.len()
    }

    /// Those applications of each group, best first, each with whether it would lead the group if it bid.
    pub fn parked_in_order(&self) -> impl Iterator<Item = impl Iterator<Item = (AppId, bool)>> {
        self.parked.iter().map(|(group, parked)| {
            let leader = self.entries[group.0].line.first();
            parked.iter().map(move |(rank, seniority, app)| {
                (*app, leader.is_none_or(|(best, oldest, _)| (rank, seniority) <= (best, oldest)))
            })
        })
    }

    fn propagate(&mut self, mut key: ShareKey, mut summary: Summary) {
        while let Some(parent) = self.entries[key.0].parent {
            let Ok([entry, above]) = self.entries.get_disjoint_mut([key.0, parent.0]) else {
                return;
            };
            let old = std::mem::replace(&mut entry.summary, summary);
            above.sums.remove(&old);
            above.sums.add(&entry.summary);
            let seniority = |bid: &Bid| match entry.group {
                Some(Group::SelfRanking(..)) => bid.app.number.into(),
                _ => entry.seniority,
            };
            let [was, is] = [&old, &entry.summary]
                .map(|summary| summary.bid.as_ref().map(|bid| (bid.rank, seniority(bid), key)));
            if was != is {
                was.map(|was| above.line.remove(&was));
                above.line.extend(is);
            }
            if parent == ROOT {
                return;
            }
            (key, summary) = (parent, self.summarise(parent));
        }
    }

    fn summarise(&self, key: ShareKey) -> Summary {
        let ShareEntry { sums, line, weight, group, children, .. } = &self.entries[key.0];
        // Each of those applications has a share of its own.
        let weight =
            if let Some(Group::SelfRanking(..)) = group { f64::from(*children) } else { *weight };
        let lift = |(.., best): &(ShareRank, u64, ShareKey)| {
            let bid = self.entries[best.0].summary.bid.as_ref()?;
            Some(self.lift(key, *best, bid, const { &Resources::NONE }))
        };
        Summary {
            allocated: sums.allocated.clone(),
            scaled: (sums.demanding > 0 && weight > 0.0)
                .then(|| self.scaled(&sums.allocated, weight)),
            bid: line.first().and_then(lift),
        }
    }

    /// Whether `app_share`, at `key`, would go before the application that is next now, or tie with
    /// it, if it bid for `need`. `ignored` is left out of what it holds.
    pub fn would_lead(
        &self,
        mut key: ShareKey,
        app_share: &AppShare<'_>,
        need: Resources,
        ignored: &Resources,
    ) -> bool {
        let best_child = |key: &ShareKey| self.entries[key.0].line.first().map(|(.., best)| *best);
        let leaders: Vec<ShareKey> = std::iter::successors(Some(ROOT), best_child).collect();
        let mut bid = self.bid(app_share, app_share.allocated.minus(ignored), need);
        while let Some(parent) = self.entries[key.0].parent {
            if leaders.contains(&parent) {
                return self.entries[parent.0]
                    .line
                    .first()
                    .is_none_or(|(best, ..)| bid.rank <= *best);
            }
            (key, bid) = (parent, self.lift(parent, key, &bid, ignored));
        }
        false
    }
}
