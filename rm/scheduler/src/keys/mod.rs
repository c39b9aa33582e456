//! The keys that name things inside the scheduler, what a request needs of a node, the settings, and
//! the count of work.

mod exclusions;
mod queue_settings;
mod settings;
mod shape;
mod text;
pub mod work;

use std::ops::RangeInclusive;

use creel_common::access::Identity;
use creel_common::ids::{AppId, ContainerId};
use creel_common::time::Timestamp;
use serde::{Deserialize, Serialize};

pub use exclusions::{Exclusion, Exclusions, NO_EXCLUSIONS};
pub use queue_settings::{GuaranteeBase, QueueSettings, ShareSettings};
pub use settings::{DEFAULT_QUEUE, PartitionSettings, QueueRule, Settings, is_within, queue_field};
pub use shape::Shape;
pub use text::{SHOWN, listed};

/// A node's number: dense, stored, and never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeKey(pub u32);

/// It names the same path across reloads. A parent's is below its children's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueKey(pub(crate) usize);

/// Numbers an application's requests from 0, in the order first asked. It is the request's turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RequestKey(pub u32);

/// Where the resource manager starts the master, its request is the first.
pub const MASTER_REQUEST: RequestKey = RequestKey(0);

/// A request or, for a gang, its first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RequestRef {
    pub app: AppId,
    pub request: RequestKey,
}

impl RequestRef {
    pub fn all_of(app: AppId) -> RangeInclusive<Self> {
        Self { app, request: RequestKey(0) }..=Self { app, request: RequestKey(u32::MAX) }
    }
}

/// Names a container among the records, where its grant has the rest of its ID.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ContainerKey {
    pub app: AppId,
    pub number: u64,
}

impl From<ContainerId> for ContainerKey {
    fn from(id: ContainerId) -> Self {
        Self { app: id.app, number: id.number }
    }
}

/// Someone whom the queues' access lists are asked about.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Actor {
    pub identity: Identity,
    /// An admin of the whole cluster, whom no list keeps out.
    pub is_admin: bool,
}

/// One run of a resource manager over the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Epoch {
    pub number: u32,
    pub started_at: Timestamp,
}
