//! Containers' records and logs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::ids::{AppId, ContainerId, RequestId};
use crate::launch::LaunchSpec;
use crate::lifecycle::{CompletionReason, ContainerState};
use crate::names::{Address, HostName, Rack};
use crate::resource_request::LocalityLevel;
use crate::resources::{Assignment, Member, Resource, Resources};
use crate::text::named_enum;
use crate::time::Timestamp;

/// A container's record.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Container {
    pub id: ContainerId,
    pub app_id: AppId,
    pub request_id: RequestId,
    pub index: u64,
    pub state: ContainerState,
    pub node: HostName,
    pub address: Address,
    pub rack: Rack,
    pub locality: LocalityLevel,
    pub resources: Resources,
    pub assigned: Assigned,
    /// Filled in once it has started.
    pub discovery: BTreeMap<String, String>,
    /// Why it ended. Null until then.
    pub reason: Option<CompletionReason>,
    pub exit_code: Option<i32>,
    pub diagnostics: String,
    pub granted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub completed_at: Option<Timestamp>,
    /// Not shown to viewers.
    #[serde(
        default,
        deserialize_with = "LaunchSpec::deserialize_tolerantly",
        skip_serializing_if = "Option::is_none"
    )]
    pub launch: Option<LaunchSpec>,
}

/// The particular things that a container holds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Assigned {
    /// Empty: containers share their node's CPUs.
    pub cpus: Vec<u32>,
    /// Empty: containers are not bound to memory.
    pub numa_nodes: Vec<u32>,
    pub gpus: Vec<Member>,
    pub ports: Vec<u32>,
    /// The numbers held of other range resources.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub ranges: BTreeMap<Resource, Vec<u32>>,
    /// The members held of other set resources.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sets: BTreeMap<Resource, Vec<Member>>,
}

impl From<Option<&Assignment>> for Assigned {
    fn from(assignment: Option<&Assignment>) -> Self {
        let Some(Assignment { numbers: mut ranges, members: mut sets }) = assignment.cloned()
        else {
            return Self::default();
        };
        Self {
            gpus: sets.remove(&Resource::Gpu).unwrap_or_default(),
            ports: ranges.remove(&Resource::Ports).unwrap_or_default(),
            ranges,
            sets,
            ..Self::default()
        }
    }
}

named_enum! {
    /// One of a container's two logs.
    LogStream {
        "stdout" => Stdout,
        "stderr" => Stderr,
    }
}

/// Selects part of a container's output.
#[derive(Debug, Clone, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LogsQuery {
    pub stream: LogStream,
    /// The number of bytes to skip.
    pub offset: u64,
    /// Keeps sending until the container ends.
    pub follow: bool,
}

impl Default for LogsQuery {
    fn default() -> Self {
        Self { stream: LogStream::Stdout, offset: 0, follow: false }
    }
}
