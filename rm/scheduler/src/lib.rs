//! Every scheduling decision, with no I/O and no clock.
//!
//! The owner of a [`Scheduler`] calls its `on_*` methods as things happen, then
//! [`Scheduler::schedule`], then [`Scheduler::take_output`]. It stores the output's journal, and
//! only then passes on the messages. The same calls at the same times give the same output.

mod apps;
mod explain;
mod invariants;
mod messages;
mod nodes;
mod placement;
mod queues;
mod reactor;
mod recent;
mod reconcile;
mod records;
mod recovery;
mod requests;
mod views;

use std::collections::BTreeSet;

use creel_common::ids::AppId;
use creel_common::time::{Span, Timestamp};
use foldhash::HashMap;

pub use messages::*;
pub use nodes::NodeKey;
pub use reactor::{
    Allocation, Joined, Joining, MAX_UNACKNOWLEDGED_EVENTS, NewApp, attempt_is_over,
};
pub use records::*;
pub use recovery::RecoveryError;
pub use requests::{Exclusion, MAX_REQUEST_IDS, RequestKey};
pub use views::*;

use apps::App;
use nodes::Nodes;
use queues::QueueTree;
use requests::PendingRequests;

/// What an operator configures.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    pub locality_wait: Span,
    /// A grant that has no launch spec after this long expires.
    pub unlaunched_timeout: Span,
    /// Paths such as `prod.etl`. Parents are implied.
    pub queues: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            locality_wait: Span::from_secs(3),
            unlaunched_timeout: Span::from_secs(300),
            queues: vec![queues::DEFAULT_QUEUE.to_owned()],
        }
    }
}

/// One run of a resource manager over the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Epoch {
    pub number: u32,
    pub started_at: Timestamp,
}

/// The state of a cluster. [`Scheduler::recover`] makes one.
pub struct Scheduler {
    settings: Settings,
    epoch: Epoch,
    last_app_number: u32,
    last_session: u64,
    nodes: Nodes,
    /// Applications that are active, or whose containers are still stopping.
    apps: HashMap<AppId, App>,
    requests: PendingRequests,
    queues: QueueTree,
    /// When each application next has to be checked for grants that were never launched.
    expiries: BTreeSet<(Timestamp, AppId)>,
    /// Start deadlines, lifetimes, and the times by which finished masters must have exited.
    deadlines: BTreeSet<(Timestamp, AppId)>,
    /// Applications whose status must go out with the next output.
    changed_apps: BTreeSet<AppId>,
    /// Shares are fractions of the cluster, so they all go stale when its size changes.
    capacity_changed: bool,
    output: Output,
}
