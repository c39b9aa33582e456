//! What a container that has been launched is waiting for, before its process starts or after it ends.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::lifecycle::ContainerState;
use crate::model::resources::Resource;
use crate::text::named_enum;

named_enum! {
    /// What a node is moving for a container.
    PreparationStep {
        "pulling_image" => PullingImage,
        "fetching_files" => FetchingFiles,
        "storing_outputs" => StoringOutputs,
        _ => Unknown,
    }
}

/// How far a node has got with one step. It names no image or URL, since viewers are shown it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Preparation {
    pub step: PreparationStep,
    pub bytes: u64,
    /// Null until it is known.
    pub total_bytes: Option<u64>,
    /// The layers, or the files, that are done.
    pub parts: u64,
    /// Null until it is known.
    pub total_parts: Option<u64>,
}

impl Preparation {
    /// False for a report that is out of date, now that its container is in `state`.
    pub fn suits(&self, state: ContainerState) -> bool {
        state == ContainerState::Launching || self.step == PreparationStep::StoringOutputs
    }
}

impl fmt::Display for Preparation {
    /// `pulling its image: 120MiB of 450MiB, 2 of 5 layers`
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (doing, parts) = match self.step {
            PreparationStep::PullingImage => ("pulling its image", "layers"),
            PreparationStep::FetchingFiles => ("fetching its files", "files"),
            PreparationStep::StoringOutputs => ("storing its outputs", "files"),
            PreparationStep::Unknown => ("being prepared", "parts"),
        };
        f.write_str(doing)?;
        if self.total_parts.or(self.total_bytes).is_none() {
            return Ok(());
        }
        let size = |bytes: u64| Resource::Disk.show(bytes.div_ceil(1 << 20));
        let of = self.total_bytes.map(|total| format!(" of {}", size(total))).unwrap_or_default();
        write!(f, ": {}{of}", size(self.bytes))?;
        self.total_parts.map_or(Ok(()), |total| write!(f, ", {} of {total} {parts}", self.parts))
    }
}
