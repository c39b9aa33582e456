//! How an entry ranks among its siblings.

use std::cmp::Reverse;

use creel_common::ids::AppId;
use creel_common::resources::Resources;
use creel_common::sharing::Weight;
use creel_common::time::Timestamp;

use super::entries::Group;
use super::{ROOT, ShareKey, ShareTree};

/// Keeps some digits of a small amount when it is rescaled.
const SCALE: f64 = 64.0;

/// The greater goes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Priority {
    /// What counts beside other users.
    pub in_queue: i32,
    /// The rest, beyond the queue's cap, which counts among its user's own applications.
    pub excess: u32,
}

/// An application, as its share tree sees it.
#[derive(Debug)]
pub struct AppShare<'a> {
    pub app: AppId,
    pub weight: Weight,
    pub priority: Priority,
    pub is_fifo: bool,
    pub allocated: &'a Resources,
    /// It has containers outstanding, whether or not they have room.
    pub has_demand: bool,
    /// Present while it has no task here. It then counts as holding nothing, whatever its master
    /// holds, and this orders it among others like it.
    pub turn: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Guaranteed,
    Weighted,
    /// Of weight 0.
    Leftovers,
}

/// The least goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShareRank {
    tier: Tier,
    priority: Reverse<Priority>,
    /// Zero unless the order is FIFO.
    arrival: u32,
    /// The bits of a non-negative float, which order as it does.
    level: u64,
    turn: Option<Timestamp>,
}

/// A claim to the next grant.
#[derive(Debug, Clone)]
pub(super) struct Bid {
    pub rank: ShareRank,
    pub app: AppId,
    need: Resources,
    /// What the entry is counted as holding.
    counted: Resources,
    share: f64,
}

impl ShareTree {
    pub fn rank_of(&self, app_share: &AppShare<'_>) -> ShareRank {
        self.bid(app_share, app_share.allocated.clone(), Resources::NONE).rank
    }

    pub(super) fn bid(&self, app_share: &AppShare<'_>, counted: Resources, need: Resources) -> Bid {
        let share = counted.dominant_share(&self.capacity);
        let rank = ShareRank {
            tier: Tier::Weighted,
            priority: Reverse(app_share.priority),
            arrival: if app_share.is_fifo { app_share.app.number } else { 0 },
            level: app_share.turn.map_or((share / app_share.weight.get()).to_bits(), |_| 0),
            turn: app_share.turn,
        };
        Bid { rank, app: app_share.app, need, counted, share }
    }

    pub(super) fn scaled(&self, allocated: &Resources, weight: f64) -> Resources {
        match allocated.dominant_share(&self.capacity) {
            0.0 => Resources::NONE,
            share => times(allocated, SCALE * weight / share),
        }
    }

    /// The bid of the group at `key`, on behalf of `child`.
    pub(super) fn lift(
        &self,
        key: ShareKey,
        child: ShareKey,
        bid: &Bid,
        ignored: &Resources,
    ) -> Bid {
        let entry = &self.entries[key.0];
        let (allocated, counted) = (
            entry.sums.allocated.minus(ignored),
            bid.counted.plus(&self.siblings(key, child, bid)),
        );
        // A priority reaches across a queue's users up to the cap, and moves nothing between queues.
        let capped = Reverse(Priority { excess: 0, ..bid.rank.priority.0 });
        if let Some(Group::SelfRanking(..)) = entry.group {
            let rank = ShareRank { priority: capped, ..bid.rank };
            let share = bid.share / self.entries[child.0].weight;
            return Bid { rank, counted, share, ..bid.clone() };
        }
        let share =
            counted.dominant_share(&self.capacity).max(self.share_in_kind(&allocated, &bid.need));
        let (tier, level) = match entry.weight {
            _ if entry.guaranteed.covers(&allocated, &bid.need) => {
                (Tier::Guaranteed, entry.guaranteed.promised.usage(&allocated))
            }
            0.0 => (Tier::Leftovers, share + entry.past_share),
            weight => (Tier::Weighted, (share + entry.past_share) / weight),
        };
        let (priority, turn) = match entry.group {
            Some(Group::User(..)) => (capped, bid.rank.turn),
            _ => Default::default(),
        };
        Bid {
            rank: ShareRank { tier, priority, arrival: 0, level: level.to_bits(), turn },
            app: bid.app,
            need: bid.need.clone(),
            counted,
            share,
        }
    }

    /// What the siblings of `child` are counted as holding.
    ///
    /// One that has run ahead on what nobody else wanted must not starve `child`. So those that
    /// want more are scaled back to its level, as in hierarchical DRF, and a resource that the bid
    /// has no use for is left out.
    fn siblings(&self, key: ShareKey, child: ShareKey, bid: &Bid) -> Resources {
        let (entry, child) = (&self.entries[key.0], &self.entries[child.0]);
        if entry.children == 1 {
            return Resources::NONE;
        }
        let mut others = entry.sums.clone();
        others.remove(&child.summary);
        let held = others.allocated.map(&bid.need, |held, need| if need > 0 { held } else { 0 });
        if child.weight == 0.0 {
            return held;
        }
        held.map(
            &times(&others.scaled, bid.share / child.weight / SCALE).plus(&others.satisfied),
            u64::min,
        )
    }

    /// The share of as many containers like `need` as `allocated` would make.
    ///
    /// That much is never scaled back, so among tasks of one shape a queue's share is just what it
    /// holds, however unevenly. Resources that the cluster has in plenty have no say.
    fn share_in_kind(&self, allocated: &Resources, need: &Resources) -> f64 {
        let in_use = &self.entries[ROOT.0].sums.allocated;
        let loads = || {
            need.beside(in_use)
                .zip(need.beside(&self.capacity))
                .map(|((_, used), (_, all))| used as f64 / all.max(1) as f64)
        };
        let scarce = loads().fold(0.0, f64::max) / 2.0;
        let containers = (need.beside(allocated).zip(loads()))
            .filter(|(_, load)| *load >= scarce)
            .map(|((each, held), _)| held as f64 / each as f64)
            .fold(f64::MAX, f64::min);
        let shares = need.beside(&self.capacity).filter(|(_, all)| *all > 0);
        shares.map(|(each, all)| each as f64 * containers / all as f64).fold(0.0, f64::max)
    }
}

fn times(resources: &Resources, factor: f64) -> Resources {
    resources.map(const { &Resources::NONE }, |amount, _| (amount as f64 * factor) as u64)
}
