//! What is stored about a container.

use std::sync::Arc;

use creel_common::ids::ContainerId;
use creel_common::launch::{GangMember, LaunchSpec};
use creel_common::lifecycle::CompletionReason;
use creel_common::node::{Discovery, Exit};
use creel_common::resource_request::LocalityLevel;
use creel_common::resources::Assignment;
use creel_common::time::Timestamp;

use crate::keys::{ContainerKey, NodeKey};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GrantRecord {
    pub id: ContainerId,
    pub event: u64,
    /// The revision that defined its request at the time, and so its size and launch spec.
    pub revision: u64,
    pub index: u64,
    pub node: NodeKey,
    pub locality: LocalityLevel,
    pub assignment: Option<Arc<Assignment>>,
    pub at: Timestamp,
}

/// A launch spec that came after the grant.
#[derive(Debug, Clone, PartialEq)]
pub struct LaunchRecord {
    pub container: ContainerKey,
    pub spec: Arc<LaunchSpec>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StartRecord {
    pub container: ContainerKey,
    pub event: u64,
    pub discovery: Discovery,
    pub at: Timestamp,
}

/// A decision to stop a launched container, which must outlast a restart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StopRecord {
    pub container: ContainerKey,
    pub reason: CompletionReason,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CompletionRecord {
    pub container: ContainerKey,
    pub event: u64,
    pub exit: Exit,
    pub at: Timestamp,
    /// Its start, if that was reported along with its exit. That then has no record of its own.
    pub start: Option<Box<StartRecord>>,
}

/// Containers that were granted together. It outlasts each of them, for the others' tokens.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GangRecord {
    /// The other members have the numbers after it.
    pub first: ContainerKey,
    pub members: Arc<[GangMember]>,
}
