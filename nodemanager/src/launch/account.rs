//! The Unix account that containers run as.

use std::ffi::CString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::unistd::{Uid, User, getgrouplist};

use crate::supervisor::Ids;

/// A root node manager runs nobody's commands as root unless told to.
const UNPRIVILEGED_ACCOUNT: &str = "nobody";

pub struct Account {
    pub name: String,
    /// `None` where it is the node manager's own.
    pub ids: Option<Ids>,
}

impl Account {
    pub fn choose(run_as: Option<&str>) -> Result<Self> {
        let own = Uid::effective();
        let Some(name) = run_as.or(own.is_root().then_some(UNPRIVILEGED_ACCOUNT)) else {
            let name = User::from_uid(own)
                .ok()
                .flatten()
                .map_or_else(|| own.to_string(), |user| user.name);
            return Ok(Self { name, ids: None });
        };
        let user = User::from_name(name)?.with_context(|| {
            format!("there is no account {name:?} to run containers as; name one with --run-as")
        })?;
        if user.uid == own {
            return Ok(Self { name: user.name, ids: None });
        }
        if !own.is_root() {
            bail!(
                "only a node manager that runs as root can run containers as {name}; leave out --run-as"
            );
        }
        let groups = getgrouplist(&CString::new(name)?, user.gid)?
            .into_iter()
            .map(|group| group.as_raw())
            .collect();
        Ok(Self {
            ids: Some(Ids { uid: user.uid.as_raw(), gid: user.gid.as_raw(), groups }),
            name: user.name,
        })
    }

    /// Containers start in their directories regardless, but could not use the paths to them.
    pub fn warn_if_shut_out_of(&self, data_dir: &Path) {
        let Some(ids) = &self.ids else { return };
        let is_shut = |directory: &&Path| {
            directory.metadata().is_ok_and(|metadata| {
                let search = if metadata.uid() == ids.uid {
                    0o100
                } else if ids.groups.contains(&metadata.gid()) {
                    0o010
                } else {
                    0o001
                };
                metadata.mode() & search == 0
            })
        };
        if let Some(directory) = data_dir.ancestors().find(is_shut) {
            tracing::warn!(
                "{} cannot enter {}, so containers cannot use paths such as @app.dir@; allow it with chmod o+x",
                self.name,
                directory.display()
            );
        }
    }
}
