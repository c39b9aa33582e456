//! What a request needs of a node.

use std::collections::BTreeSet;

use creel_common::capabilities::Capabilities;
use creel_common::labels::LabelKey;
use creel_common::resource_request::HardwareNeeds;
use creel_common::resources::Resources;
use creel_common::sharing::Partition;
use creel_common::sparse::Sparse;

use super::exclusions::Exclusions;

/// What a request needs of a node. Requests of one shape share a verdict on it.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    /// First, so that shapes sort by CPU.
    pub resources: Resources,
    pub labels: Sparse<BTreeSet<LabelKey>>,
    pub capabilities: Sparse<Capabilities>,
    pub avoided: Sparse<Exclusions>,
    pub partition: Partition,
    pub hardware: HardwareNeeds,
}
