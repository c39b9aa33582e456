//! Room that is held for waiting requests, against starvation or to restore a guarantee.
//!
//! None of this is stored. It follows from what waits and since when, so a restart finds it again.

mod overdue;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use creel_common::ids::AppId;
use creel_common::names::UserName;
use creel_common::resources::{Assignment, Resources};
use creel_common::sharing::Partition;
use creel_common::time::{Span, Timestamp};

use crate::keys::{NodeKey, QueueKey, RequestKey, RequestRef};
use crate::records::{Forecast, Plans};
use crate::state::queues::CapKind;
use overdue::Overdue;

pub const HORIZON: Span = Span::from_secs(7 * 24 * 3600);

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
    /// It waits for containers to end by themselves.
    Starved(Promise),
    /// It waits for masters to leave its room, or is one that has been moved to this.
    Displacing { lapses_at: Timestamp },
    /// It waits for `victims` to be preempted, the last of them at `deadline`.
    Preempting { victims: usize, deadline: Option<Timestamp> },
}

/// When a starved request is expected to start. Its room is lent until then.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Promise {
    pub start: Forecast,
    pub made_at: Timestamp,
    pub replan_at: Timestamp,
    /// However much changes, it is not planned again before this.
    pub rests_until: Timestamp,
}

impl Promise {
    /// It may be behind a service, and so must not keep other large requests from reserving.
    pub fn is_distant(&self) -> bool {
        self.start.at > self.made_at + HORIZON
    }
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

    pub fn promise(&self) -> Option<&Promise> {
        if let Purpose::Starved(promise) = &self.purpose { Some(promise) } else { None }
    }

    fn promise_mut(&mut self) -> Option<&mut Promise> {
        if let Purpose::Starved(promise) = &mut self.purpose { Some(promise) } else { None }
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeKey> {
        let start = (self.last_used, RequestKey(0));
        self.claims.range(start..).chain(self.claims.range(..start)).map(|((node, _), _)| *node)
    }
}

/// What is remembered of a request whose reservation failed or was put off.
#[derive(Debug, Clone, Default)]
pub struct Backoff {
    pub not_before: Timestamp,
    /// The users who put it off, with when they last did and until when they may not borrow from it.
    pub doubted: BTreeMap<UserName, Range<Timestamp>>,
}

#[derive(Debug, Clone, Default)]
pub struct Reservations {
    held: BTreeMap<RequestRef, Reservation>,
    pub overdue: Overdue,
    pub backoffs: BTreeMap<RequestRef, Backoff>,
    /// Looking for overdue requests takes time, so after a long scan it rests until this.
    pub rests_until: Timestamp,
    pub scan: MasterScan,
    pub review: Review,
    promises: usize,
}

/// How things stood after promises were last brought up to date.
#[derive(Debug, Clone, Default)]
pub struct Review {
    /// The count of the nodes' changes.
    pub changes_seen: Option<u64>,
    pub rests_until: Timestamp,
    /// The last application seen, while the search for borrowers is under way.
    pub resumes_after: Option<AppId>,
    /// When the next waiting master may begin to borrow.
    pub again_at: Option<Timestamp>,
}

impl Review {
    pub fn repeat_at(&mut self, at: Timestamp) {
        self.again_at = Some(self.again_at.map_or(at, |it| it.min(at)));
    }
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

    pub fn holds_nodes(&self, holder: RequestRef) -> bool {
        self.get(holder).is_some_and(|held| !held.claims.is_empty())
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

    pub fn has_promises(&self) -> bool {
        self.promises > 0
    }

    pub fn promises(&self) -> impl Iterator<Item = (RequestRef, &Promise)> {
        self.iter().filter_map(|(holder, held)| Some((holder, held.promise()?)))
    }

    pub fn promises_mut(&mut self) -> impl Iterator<Item = (RequestRef, &mut Promise)> {
        self.held.iter_mut().filter_map(|(holder, held)| Some((*holder, held.promise_mut()?)))
    }

    pub fn promise_mut(&mut self, holder: RequestRef) -> Option<&mut Promise> {
        self.get_mut(holder)?.promise_mut()
    }

    /// Whether it holds room for some other reason than that it is starved.
    pub fn is_bound(&self, holder: RequestRef) -> bool {
        self.get(holder).is_some_and(|held| held.promise().is_none())
    }

    pub fn is_backing_off(&self, holder: RequestRef, now: Timestamp) -> bool {
        self.backoffs.get(&holder).is_some_and(|backoff| now < backoff.not_before)
    }

    pub fn doubt(&self, holder: RequestRef, user: &UserName) -> Option<&Range<Timestamp>> {
        self.backoffs.get(&holder)?.doubted.get(user)
    }

    /// The holder must have none yet.
    pub fn insert(&mut self, holder: RequestRef, reservation: Reservation) {
        self.overdue.remove(holder);
        self.promises += usize::from(reservation.promise().is_some());
        self.held.insert(holder, reservation);
    }

    pub fn remove(&mut self, holder: RequestRef) -> Option<Reservation> {
        self.held
            .remove(&holder)
            .inspect(|held| self.promises -= usize::from(held.promise().is_some()))
    }
}
