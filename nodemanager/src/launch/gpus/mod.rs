//! Gives a container its own GPUs: their device files, their driver, and the variables that name them.

mod driver;
mod fence;
#[cfg(test)]
mod tests;
mod variables;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use creel_common::node::NodeDescription;
use creel_common::wire::AssignedGpu;

pub use fence::offer_only_fenced;
pub use variables::{CUDA, indices, set_variables};

use crate::hardware::{DeviceFiles, DriverFiles};
use crate::sandbox::SandboxSpec;

/// What a sandbox has of the node's GPUs.
pub struct Access {
    devices: Vec<PathBuf>,
    withheld: Vec<PathBuf>,
    driver: Option<DriverFiles>,
}

impl Access {
    pub fn to_none(node: &NodeDescription) -> Self {
        Self { devices: Vec::new(), withheld: fence::labelled_files(&node.offer), driver: None }
    }

    /// Also returns the GPUs as the container will know them. It may block.
    pub fn to(
        granted: &[AssignedGpu],
        node: &NodeDescription,
        is_in_image: bool,
    ) -> Result<(Self, Vec<AssignedGpu>)> {
        let machine = DeviceFiles::read(Path::new("/"), &node.topology);
        let fenced = fence::fence(&machine, granted, &node.offer)?;
        let driver = (is_in_image && fenced.has_nvidia).then(DriverFiles::find);
        Ok((Self { devices: fenced.device_files, driver, ..Self::to_none(node) }, fenced.gpus))
    }

    /// `env` must already have what the image sets.
    pub fn put_in(self, sandbox: &mut SandboxSpec, env: &mut BTreeMap<String, String>) {
        (sandbox.devices, sandbox.withheld_devices) = (self.devices, self.withheld);
        if let Some(files) = &self.driver {
            sandbox.node_mounts.extend(driver::mounts(files));
            driver::extend_search_path(files, env);
        }
    }
}
