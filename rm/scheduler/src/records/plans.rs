//! What searches for room find. One that is made on another thread comes back as a [`Finding`].

use std::collections::BTreeMap;
use std::sync::Arc;

use creel_common::constraint::Constraint;
use creel_common::ids::AppId;
use creel_common::names::UserName;
use creel_common::resource_request::LocalityLevel;
use creel_common::resources::Assignment;
use creel_common::time::Timestamp;

use crate::keys::{ContainerKey, NodeKey, RequestKey, RequestRef};

#[derive(Debug, Clone)]
pub struct Plan {
    pub node: NodeKey,
    pub locality: LocalityLevel,
    pub assignment: Option<Arc<Assignment>>,
}

/// Each container, with the request that it is for.
pub type Plans = Vec<(RequestKey, Plan)>;

/// How far from its named places a request may land.
#[derive(Debug, Clone)]
pub struct Reach {
    pub widest: LocalityLevel,
    pub widens_at: Option<Timestamp>,
    /// Whether any present node is able ever to hold the request.
    pub is_servable: bool,
}

/// Each request that is granted at once, the revision of its definition, and its containers.
pub type Wanted = Vec<(RequestKey, u64, u64)>;

#[derive(Debug, Clone)]
pub struct Finding {
    pub holder: RequestRef,
    /// What it was when it was searched for.
    pub wanted: Wanted,
    /// How often all its application's requests had been woken by then.
    pub rewakes: u64,
    pub verdict: Verdict,
    /// Its constraint, with the nodes that meet it, so that later searches are short.
    pub pool: Option<(Constraint, Vec<NodeKey>)>,
}

#[derive(Debug, Clone)]
pub enum Verdict {
    Fits(Plans),
    NoRoom(Vec<(RequestKey, Reach)>),
    /// It was not searched for, and is to be tried again.
    Untried,
}

/// How far the nodes had changed, in their room and in their records, when a snapshot was taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AsOf {
    pub changes: u64,
    pub edition: u64,
}

/// What must go for one container, or one gang, to run.
#[derive(Debug, Clone)]
pub struct Eviction {
    pub holder: RequestRef,
    /// What it was when it was planned for.
    pub wanted: Wanted,
    /// How many containers its request had been granted by then.
    pub granted: u64,
    /// Where each of its containers will run, and on which parts.
    pub placements: Vec<(NodeKey, RequestKey, Option<Arc<Assignment>>)>,
    pub victims: Vec<ContainerKey>,
}

#[derive(Debug, Clone, Default)]
pub struct PreemptionPlan {
    pub made_at: Timestamp,
    /// Of the nodes' records.
    pub edition: u64,
    pub evictions: Vec<Eviction>,
    pub work: usize,
    /// The pass was given up at a request of this user's, and is of no use.
    pub too_costly: Option<UserName>,
}

/// The room for one grant, and the masters that must restart for it.
#[derive(Debug, Clone)]
pub struct Displacement {
    pub plans: Plans,
    /// Where each goes. One with no node has no task running, and waits until there is room again.
    pub masters: BTreeMap<AppId, Option<NodeKey>>,
}

impl Displacement {
    /// No master moves, and the request's own gives up its room.
    pub(crate) const WAIVER: Self = Self { plans: Vec::new(), masters: BTreeMap::new() };

    pub(crate) fn is_waiver(&self) -> bool {
        self.masters.is_empty()
    }
}

/// A time to come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Forecast {
    pub at: Timestamp,
    /// It rests on work that has no `timeout`, and so may well be later.
    pub is_guess: bool,
}

impl Forecast {
    pub(crate) fn certain(at: Timestamp) -> Self {
        Self { at, is_guess: false }
    }

    /// When both have come.
    pub(crate) fn and(self, other: Self) -> Self {
        Self { at: self.at.max(other.at), is_guess: self.is_guess || other.is_guess }
    }
}

/// What a starved request could hold, and when that would be free.
#[derive(Debug, Clone)]
pub struct RoomToReserve {
    /// Empty behind a limit, where it holds only headroom.
    pub plans: Plans,
    pub start: Forecast,
    /// Those who have borrowed what it holds already, and have put off its start.
    pub late_users: Vec<UserName>,
}

/// What may be done for a request that finds no room.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Help {
    Reservation,
    Displacement,
}

/// What an errand found could be done.
#[derive(Debug, Clone)]
pub enum PlannedHelp {
    Reservation(Option<RoomToReserve>),
    /// With the time from which it may be carried out, and the containers of its masters.
    Displacement(Option<(Displacement, Timestamp, Vec<ContainerKey>)>),
}
