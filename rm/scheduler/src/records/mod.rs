//! What crosses the scheduler's edge: its inputs, its messages, and the records that it is rebuilt from.

mod accounting;
mod app_events;
mod apps;
mod calls;
mod cluster_events;
mod containers;
mod history;
pub mod input;
mod messages;
mod nodes;
mod past_runs;
mod plans;
mod restoration;
mod usage_reading;

use std::collections::BTreeMap;
use std::fmt;

use creel_common::ids::AppId;
use creel_common::names::UserName;
use creel_common::resources::ResourceSeconds;
use creel_common::time::{Day, Timestamp};

pub use accounting::*;
pub use app_events::*;
pub use apps::*;
pub use calls::*;
pub use cluster_events::*;
pub use containers::*;
pub use history::*;
pub use messages::*;
pub use nodes::*;
pub use past_runs::*;
pub use plans::*;
pub use restoration::*;
pub use usage_reading::*;

use crate::keys::NodeKey;

/// Declares [`Journal`], so that its fields are listed once. Each names how later records join it.
macro_rules! journal {
    ($($(#[$doc:meta])* $field:ident: $type:ty => $join:path,)+) => {
        /// Records to store, or to recover from. A map's entry replaces the one before; lists only grow.
        #[derive(Debug, Clone, Default)]
        pub struct Journal {
            $($(#[$doc])* pub $field: $type,)+
        }

        impl Journal {
            /// Adds records that were made after all of these.
            pub fn append(&mut self, later: Self) {
                $($join(&mut self.$field, later.$field);)+
            }

            pub fn is_empty(&self) -> bool {
                $(self.$field.iter().next().is_none())&&+
            }
        }
    };
}

fn replace<T>(earlier: &mut Option<T>, later: Option<T>) {
    *earlier = later.or(earlier.take());
}

journal! {
    nodes: BTreeMap<NodeKey, NodeRecord> => Extend::extend,
    apps: BTreeMap<AppId, AppRecord> => Extend::extend,
    cursors: BTreeMap<AppId, Cursor> => Extend::extend,
    checkpoints: BTreeMap<AppId, Checkpoint> => Extend::extend,
    totals: BTreeMap<Account, Totals> => Extend::extend,
    past_runs: BTreeMap<UserName, PastRuns> => Extend::extend,
    usage_readings: BTreeMap<Account, UsageReading> => Extend::extend,
    usage_read_at: Option<Timestamp> => replace,
    /// A recovery needs none of it.
    daily_usage: BTreeMap<(Day, Account), ResourceSeconds> => Extend::extend,
    /// The highest application number that has been handed out ahead of a submission.
    reserved_app_number: Option<u32> => replace,
    restoration: Option<Restoration> => replace,
    /// Only a replay needs them.
    past_nodes: Vec<PastNode> => Extend::extend,
    cluster_events: Vec<ClusterEventRecord> => Extend::extend,
    audits: Vec<AuditRecord> => Extend::extend,
    requests: Vec<RequestRecord> => Extend::extend,
    grants: Vec<GrantRecord> => Extend::extend,
    /// Those that are taken back after a restore, whose numbers are below others'.
    late_grants: Vec<GrantRecord> => Extend::extend,
    gangs: Vec<GangRecord> => Extend::extend,
    app_events: Vec<AppEventRecord> => Extend::extend,
    launches: Vec<LaunchRecord> => Extend::extend,
    starts: Vec<StartRecord> => Extend::extend,
    stops: Vec<StopRecord> => Extend::extend,
    completions: Vec<CompletionRecord> => Extend::extend,
}

impl Journal {
    /// Whether each application's requests, grants and completions ascend, as the store needs.
    pub(crate) fn is_in_order(&self) -> bool {
        fn ascend(mut keys: impl Iterator<Item = (AppId, u64)>) -> bool {
            let mut last = BTreeMap::new();
            keys.all(|(app, key)| last.insert(app, key) < Some(key))
        }
        ascend(self.requests.iter().map(|it| (it.app, it.revision)))
            && ascend(self.grants.iter().map(|it| (it.id.app, it.id.number)))
            && ascend(self.completions.iter().map(|it| (it.container.app, it.event)))
    }
}

/// The records contradict each other.
#[derive(Debug)]
pub struct RecoveryError(pub(crate) String);

impl fmt::Display for RecoveryError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the stored state is inconsistent: {}", self.0)
    }
}

impl std::error::Error for RecoveryError {}
