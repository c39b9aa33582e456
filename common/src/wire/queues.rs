//! Queues, their shares, and who is asking in them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::ids::AppId;
use crate::model::lifecycle::Warning;
use crate::model::names::UserName;
use crate::model::resources::Resources;
use crate::model::sharing::{Partition, QueueOrder, QueueState, Weight};

/// A queue, with everything below it. Amounts are over all partitions.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Queue {
    /// Such as `prod.etl`.
    pub path: String,
    /// Null at the top.
    pub parent: Option<String>,
    /// One that has left the configuration is `draining` until its applications end.
    pub state: QueueState,
    /// Whether applications can be submitted to it: it is running, and has no children.
    pub accepts_apps: bool,
    pub order: QueueOrder,
    pub weight: Weight,
    pub allocated: Resources,
    pub pending: Resources,
    pub guaranteed: Resources,
    /// The most that it could hold. Where nothing limits it, that is all that it can reach.
    pub max: Resources,
    /// What it would hold if the cluster were shared out afresh among today's demands.
    pub fair_share: Resources,
    /// The fraction of the cluster that it has held lately. Absent unless its parent has a `usage_half_life`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub past_share: Option<f64>,
    pub active_apps: u64,
    /// Of those, the ones that a limit on running applications keeps waiting.
    pub queued_apps: u64,
    pub live_containers: u64,
    pub outstanding: u64,
    /// The same figures for each partition that it may use. Empty in a cluster with no partitions.
    pub partitions: Vec<QueueInPartition>,
    /// The 100 users with most outstanding. One who does not administer the queue sees only their own entry.
    pub users: Vec<UserDemand>,
    /// The 20 applications with most outstanding. One who does not administer the queue sees only their own.
    pub asking: Vec<AppDemand>,
    pub warnings: Vec<Warning>,
}

/// A queue's share of one partition.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct QueueInPartition {
    pub partition: Partition,
    pub weight: Weight,
    pub allocated: Resources,
    pub pending: Resources,
    pub guaranteed: Resources,
    pub max: Resources,
    pub fair_share: Resources,
}

/// What one user holds and wants in a queue.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UserDemand {
    pub user: UserName,
    /// The fraction of the cluster that they have held here lately. Absent unless that counts here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub past_share: Option<f64>,
    pub active_apps: u64,
    pub allocated: Resources,
    pub pending: Resources,
    pub outstanding: u64,
}

/// What one application holds and wants.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct AppDemand {
    pub id: AppId,
    pub user: UserName,
    pub allocated: Resources,
    pub pending: Resources,
    pub outstanding: u64,
}
