//! Room that is held for waiting requests, against starvation or to restore a guarantee.
//!
//! None of this is stored. It follows from what waits and since when, so a restart finds it again.

mod overdue;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use creel_common::ids::AppId;
use creel_common::resources::{Assignment, Resources};
use creel_common::sharing::Partition;
use creel_common::time::Timestamp;

use crate::keys::{NodeKey, QueueKey, RequestKey, RequestRef};
use crate::records::Plans;
use crate::state::queues::CapKind;
use overdue::Overdue;

/// The containers of each request that have their room on each node, with the parts that they would get.
pub type Claims = BTreeMap<(NodeKey, RequestKey), Vec<Option<Arc<Assignment>>>>;

pub fn claims_of(plans: Plans) -> Claims {
    let mut claims = Claims::new();
    for (key, plan) in plans {
        claims.entry((plan.node, key)).or_default().push(plan.assignment);
    }
    claims
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// It waits for containers to end by themselves, but not for ever.
    Starved { lapses_at: Timestamp },
    /// It waits for masters to leave its room, or is one that has been moved to this.
    Displacing { lapses_at: Timestamp },
    /// It waits for `victims` to be preempted, the last of them at `deadline`.
    Preempting { victims: usize, deadline: Option<Timestamp> },
}

#[derive(Debug, Clone)]
pub struct Reservation {
    pub purpose: Purpose,
    pub partition: Partition,
    pub claims: Claims,
    /// The limit in its way, where it holds only headroom under that, and no room.
    pub under: Option<(QueueKey, CapKind)>,
    /// What it holds of headroom.
    pub amounts: Resources,
    /// Where the search for filled room resumes, so that thousands of claims are not each passed again.
    pub last_used: NodeKey,
}

impl Reservation {
    pub fn is_preempting(&self) -> bool {
        matches!(self.purpose, Purpose::Preempting { .. })
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeKey> {
        let start = (self.last_used, RequestKey(0));
        self.claims.range(start..).chain(self.claims.range(..start)).map(|((node, _), _)| *node)
    }
}

/// What is remembered of a request whose reservation failed or lapsed.
#[derive(Debug, Clone, Default)]
pub struct Backoff {
    pub not_before: Timestamp,
    pub lapses: u32,
    /// The nodes that never emptied for it.
    pub avoided: BTreeSet<NodeKey>,
}

#[derive(Debug, Clone, Default)]
pub struct Reservations {
    held: BTreeMap<RequestRef, Reservation>,
    pub overdue: Overdue,
    pub backoffs: BTreeMap<RequestRef, Backoff>,
    /// Looking for overdue requests takes time, so after a long scan it rests until this.
    pub rests_until: Timestamp,
    pub scan: MasterScan,
}

/// The search for requests that masters keep waiting.
#[derive(Debug, Clone, Default)]
pub struct MasterScan {
    /// The last application seen, while it is under way.
    pub resumes_after: Option<AppId>,
    /// When another is to begin, for what has changed during this one.
    pub again_at: Option<Timestamp>,
}

impl Reservations {
    pub fn get(&self, holder: RequestRef) -> Option<&Reservation> {
        self.held.get(&holder)
    }

    pub fn nodes_of(&self, holder: RequestRef) -> impl Iterator<Item = NodeKey> {
        self.get(holder).into_iter().flat_map(Reservation::nodes)
    }

    pub fn get_mut(&mut self, holder: RequestRef) -> Option<&mut Reservation> {
        self.held.get_mut(&holder)
    }

    pub fn iter(&self) -> impl Iterator<Item = (RequestRef, &Reservation)> {
        self.held.iter().map(|(holder, reservation)| (*holder, reservation))
    }

    pub fn of_app(&self, app: AppId) -> impl Iterator<Item = (RequestRef, &Reservation)> {
        self.held.range(RequestRef::all_of(app)).map(|(holder, reservation)| (*holder, reservation))
    }

    pub fn insert(&mut self, holder: RequestRef, reservation: Reservation) {
        self.overdue.remove(holder);
        self.held.insert(holder, reservation);
    }

    pub fn remove(&mut self, holder: RequestRef) -> Option<Reservation> {
        self.held.remove(&holder)
    }
}
