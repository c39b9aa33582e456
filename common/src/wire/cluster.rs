//! The cluster and its nodes.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, de};
use utoipa::ToSchema;

use super::Assigned;
use crate::model::capabilities::Capability;
use crate::model::ids::{AppId, ContainerId, RequestId};
use crate::model::labels::{LabelChanges, Labels};
use crate::model::lifecycle::{ContainerState, NodeState};
use crate::model::names::{Address, HostName, Rack, UserName};
use crate::model::node::{Drain, Isolation};
use crate::model::resources::{Offer, Resources};
use crate::model::sharing::Partition;
use crate::model::time::{Span, Timestamp};
use crate::model::topology::Topology;
use crate::text::{ParseError, text_value};

/// The cluster's totals.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Cluster {
    /// The resource manager's version.
    pub version: String,
    /// Its Kerberos principal, if it has one. It renews the delegation tokens that name this as their renewer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub principal: Option<String>,
    /// Rises each time that a resource manager starts from the database.
    pub epoch: u32,
    pub started_at: Timestamp,
    pub running_nodes: u64,
    #[serde(default)]
    pub unhealthy_nodes: u64,
    #[serde(default)]
    pub draining_nodes: u64,
    #[serde(default)]
    pub drained_nodes: u64,
    pub lost_nodes: u64,
    /// Applications that are accepted or running.
    pub active_apps: u64,
    pub live_containers: u64,
    /// What the running nodes offer, and what unhealthy or draining ones still hold.
    pub capacity: Resources,
    pub allocated: Resources,
    pub pending: Resources,
    /// What the running nodes of each partition offer. Empty in a cluster with no partitions.
    #[serde(default)]
    pub partitions: BTreeMap<Partition, Resources>,
}

/// A node's record.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Node {
    pub name: HostName,
    pub rack: Rack,
    pub address: Address,
    /// The port of the node manager's own API.
    pub port: u16,
    /// Whether that port speaks TLS.
    #[serde(default)]
    pub tls: bool,
    pub state: NodeState,
    /// Its node manager's release.
    #[serde(default)]
    pub version: Option<String>,
    /// What its node manager can do that not every release can.
    #[serde(default)]
    pub capabilities: Vec<Capability>,
    /// To within half a second. Null for a lost node that has been silent since the resource manager started.
    #[serde(default)]
    pub last_heartbeat_at: Option<Timestamp>,
    /// Why its last health check failed, if it did.
    #[serde(default)]
    pub health_problem: Option<String>,
    /// Present from a drain until it is undone, whatever the node's state.
    #[serde(default)]
    pub drain: Option<Drain>,
    /// During a drain, the applications that still have containers there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drain_waits_for: Vec<AppId>,
    #[serde(default)]
    pub isolation: Isolation,
    pub capacity: Resources,
    pub allocated: Resources,
    /// Held for requests that wait, out of what is free or will be.
    #[serde(default)]
    pub reserved: Resources,
    pub live_containers: u64,
    #[serde(default)]
    pub partition: Partition,
    /// Its own, with the operator's in their place.
    pub labels: Labels,
    #[serde(default)]
    pub operator_labels: LabelChanges,
    /// Its resources one by one, with their labels.
    #[serde(default)]
    pub offer: Offer,
    pub topology: Topology,
}

/// A rack, with how full each of its nodes is.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct RackLoad {
    pub path: Rack,
    pub nodes: Vec<NodeLoad>,
}

/// The whole percentages of a node that are allocated, rounded up. Null for what it lacks.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct NodeLoad {
    pub name: HostName,
    pub state: NodeState,
    /// Left out for the default one.
    #[serde(default, skip_serializing_if = "Partition::is_default")]
    pub partition: Partition,
    pub cpu: Option<u8>,
    pub memory: Option<u8>,
    pub gpu: Option<u8>,
}

/// A live container, as its node's neighbours may see it.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Tenant {
    /// Null where the caller may not read its application.
    pub owner: Option<TenantOwner>,
    pub state: ContainerState,
    pub resources: Resources,
    pub assigned: Assigned,
    pub granted_at: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TenantOwner {
    pub container_id: ContainerId,
    pub request_id: RequestId,
    pub app_id: AppId,
    pub app_name: String,
    pub user: UserName,
}

/// Takes a node out of service. Another drain replaces the deadline.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DrainCall {
    /// When its containers are stopped. Without it, they run to their end.
    pub deadline: Option<Deadline>,
}

/// A time, or how long until it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Deadline {
    In(Span),
    At(Timestamp),
}

impl Deadline {
    pub fn seen_from(self, now: Timestamp) -> Timestamp {
        match self {
            Self::In(span) => now + span,
            Self::At(time) => time,
        }
    }
}

impl std::str::FromStr for Deadline {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.contains(':') { text.parse().map(Self::At) } else { text.parse().map(Self::In) }
    }
}

impl std::fmt::Display for Deadline {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::In(span) => span.fmt(f),
            Self::At(time) => time.fmt(f),
        }
    }
}

text_value!(Deadline, "A duration from now, or an RFC 3339 time.", "10m");

/// An operator's labels for one node, which replace the earlier ones. They may also be sent bare, as the whole body.
#[derive(Debug, Clone, Default, Serialize, ToSchema)]
pub struct LabelsCall {
    pub labels: LabelChanges,
}

impl<'de> Deserialize<'de> for LabelsCall {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let body = serde_json::Value::deserialize(deserializer)?;
        let wrapped = body.get("labels").filter(|labels| {
            labels.is_object() && body.as_object().is_some_and(|all| all.len() == 1)
        });
        let labels = LabelChanges::from_value(wrapped.unwrap_or(&body));
        Ok(Self { labels: labels.map_err(de::Error::custom)? })
    }
}

/// A daemon's answer to a health check.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Health {
    pub ok: bool,
}
