//! The files by which a supervisor tells any node manager, now or later, what happened.
//!
//! They are not synced. A killed process loses none of them, and after a reboot the resource
//! manager takes whatever is unaccounted for as lost.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use creel_common::node::{Discovery, Exit};
use creel_common::usage::Usage;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::processes::ProcessIdentity;
use crate::isolation::Cgroup;

const BINDING: &str = "binding";
const CLAIM: &str = "claim";
const STARTED: &str = "started";
const USAGE: &str = "usage";
const EXIT: &str = "exit";

/// The one supervisor that may run a container.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub supervisor: ProcessIdentity,
    pub boot_id: String,
    /// Named before it is made, so that nothing can be left unaccounted for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<Cgroup>,
}

/// One container's directory of markers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Markers(PathBuf);

impl Markers {
    pub fn at(directory: PathBuf) -> Self {
        Self(directory)
    }

    pub fn exist(&self) -> bool {
        self.0.exists()
    }

    /// Lets a supervisor claim the container.
    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).create(&self.0)
    }

    /// Ends the chance to claim it. False if a supervisor already has.
    pub fn withdraw(&self) -> bool {
        let is_gone = fs::remove_dir(&self.0)
            .map_or_else(|error| error.kind() == ErrorKind::NotFound, |()| true);
        if is_gone {
            self.forget_binding();
        }
        is_gone
    }

    /// It lies beside the directory, which only a claim may keep from being withdrawn.
    pub fn record_binding(&self, binding: &impl Serialize) -> io::Result<()> {
        fs::write(self.0.with_extension(BINDING), serde_json::to_vec(binding)?)
    }

    pub fn binding<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&fs::read(self.0.with_extension(BINDING)).ok()?).ok()
    }

    fn forget_binding(&self) {
        // Most containers have none.
        let _ = fs::remove_file(self.0.with_extension(BINDING));
    }

    /// Renames it first, since a directory that had lost its claim could be claimed again.
    pub fn remove(&self) -> io::Result<()> {
        self.forget_binding();
        let spent = self.0.with_extension("spent");
        fs::rename(&self.0, &spent)?;
        fs::remove_dir_all(spent)
    }

    /// False if the container is claimed already, or withdrawn.
    pub fn try_claim(&self, claim: &Claim) -> io::Result<bool> {
        // A symbolic link is made, with its content, in one step that fails if it exists.
        match std::os::unix::fs::symlink(serde_json::to_string(claim)?, self.0.join(CLAIM)) {
            Err(error)
                if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) =>
            {
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    pub fn claim(&self) -> Option<Claim> {
        serde_json::from_str(fs::read_link(self.0.join(CLAIM)).ok()?.to_str()?).ok()
    }

    pub fn record_start(&self, discovery: &Discovery) -> io::Result<()> {
        self.write(STARTED, discovery)
    }

    pub fn started(&self) -> Option<Discovery> {
        self.read(STARTED)
    }

    pub fn record_usage(&self, usage: &Usage) -> io::Result<()> {
        self.write(USAGE, usage)
    }

    pub fn usage(&self) -> Option<Usage> {
        self.read(USAGE)
    }

    pub fn record_exit(&self, exit: &Exit) -> io::Result<()> {
        self.write(EXIT, exit)
    }

    pub fn exit(&self) -> Option<Exit> {
        self.read(EXIT)
    }

    fn write(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        let draft = self.0.join("draft");
        fs::write(&draft, serde_json::to_vec(value)?)?;
        fs::rename(draft, self.0.join(name))
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.0.join(name)).ok()?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_claimed_once_and_never_after_it_is_withdrawn_or_removed() {
        let directory = tempfile::tempdir().unwrap();
        let markers = Markers::at(directory.path().join("container"));
        let claim = Claim {
            supervisor: ProcessIdentity::own().unwrap(),
            boot_id: "boot".to_owned(),
            cgroup: None,
        };

        markers.create().unwrap();
        assert!(markers.withdraw());
        assert!(!markers.try_claim(&claim).unwrap());

        markers.create().unwrap();
        assert!(markers.try_claim(&claim).unwrap());
        assert!(!markers.try_claim(&claim).unwrap());
        assert!(!markers.withdraw());
        assert_eq!(markers.claim().as_ref(), Some(&claim));

        markers.remove().unwrap();
        assert!(!markers.try_claim(&claim).unwrap());
    }
}
