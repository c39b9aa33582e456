//! YARN's notions in Creel's terms, where more than one protocol or daemon needs them.

mod docker;
mod launch;
mod local_resource;
pub mod racks;

pub use launch::{LaunchContext, TOKENS_FILE, TOKENS_VARIABLE};
pub use local_resource::{LocalResource, LocalResourceType};

use crate::model::lifecycle::CompletionReason;
use crate::model::node::Exit;
use crate::model::resources::Resource;
use crate::text::ParseError;

/// A node that listens for Hadoop's RPC says where with these labels.
pub const HOST_LABEL: &str = "yarn.host";
/// Where that host is a name: the address that it has.
pub const IP_LABEL: &str = "yarn.ip";
pub const PORT_LABEL: &str = "yarn.port";
pub const HTTP_PORT_LABEL: &str = "yarn.http_port";

/// YARN's name for a resource.
pub fn resource_name(resource: &Resource) -> &str {
    match resource {
        Resource::Cpu => "vcores",
        Resource::Memory => "memory-mb",
        Resource::Gpu => "yarn.io/gpu",
        other => other.name(),
    }
}

/// Whether YARN is shown it, beside memory and CPU. Every node offers ports and disk, and Hadoop
/// warns of each kind that it was not configured with.
pub fn is_listed_beside(resource: &Resource) -> bool {
    matches!(resource, Resource::Gpu | Resource::Custom(_))
}

pub fn resource_named(name: &str) -> Result<Resource, ParseError> {
    match &*name.to_ascii_lowercase() {
        "vcores" => Ok(Resource::Cpu),
        "memory-mb" => Ok(Resource::Memory),
        "yarn.io/gpu" => Ok(Resource::Gpu),
        other => other.parse(),
    }
}

/// YARN's exit status: the process's own code, or a negative one that says why it was ended.
pub fn exit_status(exit: &Exit) -> i32 {
    match exit.reason {
        CompletionReason::Exited => exit.exit_code.unwrap_or(0),
        CompletionReason::Preempted => -102,
        CompletionReason::OutOfMemory => -104,
        CompletionReason::Stopped => -105,
        CompletionReason::Killed | CompletionReason::TimedOut => -106,
        // KILLED_FOR_EXCESS_LOGS. Masters take DISKS_FAILED for the node's fault, and try again without end.
        CompletionReason::OutOfDisk => -109,
        CompletionReason::LaunchFailed => -1000,
        _ => -100,
    }
}
