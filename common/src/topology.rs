//! A node's hardware, as hwloc reports it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The processors and memory of one node. CPU and NUMA numbers are the operating system's.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Topology {
    /// The number of processor packages (sockets).
    pub packages: u32,
    /// The number of physical cores.
    pub cores: u32,
    /// The number of hardware threads.
    pub pus: u32,
    pub numa_nodes: Vec<NumaNode>,
    /// Every core, in hwloc's order.
    pub core_list: Vec<Core>,
}

/// Memory, and the hardware threads nearest to it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct NumaNode {
    pub os_index: u32,
    /// Zero where the size is unknown.
    pub memory_bytes: u64,
    pub cpus: Vec<u32>,
}

/// One physical core.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Core {
    /// The position of its package, from 0.
    pub package: u32,
    /// Its hardware threads.
    pub cpus: Vec<u32>,
}
