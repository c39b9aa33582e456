//! The cluster, its nodes and its queues.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::labels::Labels;
use crate::lifecycle::NodeState;
use crate::names::{Address, HostName, Rack};
use crate::resources::Resources;
use crate::time::Timestamp;
use crate::topology::Topology;

/// The cluster's totals.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Cluster {
    /// The resource manager's version.
    pub version: String,
    /// Rises each time that a resource manager starts from the database.
    pub epoch: u32,
    pub started_at: Timestamp,
    pub running_nodes: u64,
    pub lost_nodes: u64,
    /// Applications that are accepted or running.
    pub active_apps: u64,
    pub live_containers: u64,
    /// What the running nodes offer.
    pub capacity: Resources,
    pub allocated: Resources,
    pub pending: Resources,
}

/// A node's record.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Node {
    pub name: HostName,
    pub rack: Rack,
    pub address: Address,
    /// The port of the node manager's own API.
    pub port: u16,
    pub state: NodeState,
    pub capacity: Resources,
    pub allocated: Resources,
    pub live_containers: u64,
    pub labels: Labels,
    pub topology: Topology,
}

/// A queue, with everything below it.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Queue {
    /// Such as `prod.etl`.
    pub path: String,
    /// Null at the top.
    pub parent: Option<String>,
    /// Whether applications can be submitted to it: it is configured, and has no children.
    pub accepts_apps: bool,
    pub allocated: Resources,
    pub pending: Resources,
    pub active_apps: u64,
    pub live_containers: u64,
    pub outstanding: u64,
}

/// A daemon's answer to a health check.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Health {
    pub ok: bool,
}
