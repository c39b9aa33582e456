//! Who this node manager is: what it keeps across restarts, and what is new at each.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use creel_common::credentials::{Secret, fingerprint};
use creel_common::server::{read_own_secret, write_private};
use uuid::Uuid;

use crate::supervisor::boot_id;

pub struct Identity {
    /// The resource manager binds the node's name to this.
    pub secret: Secret,
    pub incarnation: Uuid,
    pub boot_id: String,
    /// Empty unless the directory is a copy, whose markers may lack what the original went on to start.
    copy: String,
    /// How many times a node manager has started in this directory.
    starts: u64,
    credential_file: PathBuf,
}

impl Identity {
    pub fn load(data_dir: &Path) -> Result<Self> {
        let secret_file = data_dir.join("identity");
        if !secret_file.exists() {
            write_private(&secret_file, Secret::generate()?.expose())?;
        }
        Ok(Self {
            secret: read_own_secret(&secret_file)?,
            incarnation: Uuid::new_v4(),
            boot_id: boot_id().context("cannot read the boot ID")?,
            copy: which_copy(data_dir)?,
            starts: count_start(&data_dir.join("starts"))?,
            credential_file: data_dir.join("credential"),
        })
    }

    /// It changes whenever the markers may have missed a launch: at a reboot, and in a copy.
    pub fn life_of_markers(&self) -> String {
        format!("{}{}", self.boot_id, self.copy)
    }

    /// A short name for this data directory, which gives away nothing of its secret.
    pub fn tag(&self) -> String {
        let digest = fingerprint(self.secret.fingerprint().as_bytes());
        digest.chars().filter(char::is_ascii_alphanumeric).take(8).collect()
    }

    /// A number above that of every earlier try at registering, with no write for each.
    pub fn generation(&self, tries: u32) -> u64 {
        self.starts << 32 | u64::from(tries)
    }

    /// The node's own credential, if it has joined before.
    pub fn credential(&self) -> Option<Secret> {
        read_own_secret(&self.credential_file).ok()
    }

    pub fn keep_credential(&self, credential: &Secret) -> Result<()> {
        if self.credential().is_some_and(|kept| kept.matches(credential.expose())) {
            return Ok(());
        }
        write_private(&self.credential_file, credential.expose())
    }
}

fn count_start(path: &Path) -> Result<u64> {
    if !path.exists() {
        return write_private(path, "1").map(|()| 1);
    }
    let count = || -> Result<u64> {
        let starts = fs::read_to_string(path)?.trim().parse::<u64>()? + 1;
        // In place, which needs no room on a disk that is full.
        let file = File::options().write(true).open(path)?;
        file.write_all_at(format!("{starts}\n").as_bytes(), 0)?;
        Ok(file.sync_data().map(|()| starts)?)
    };
    count().with_context(|| format!("cannot raise the number in {}", path.display()))
}

/// The directory notes its own inode, which a copy does not share.
fn which_copy(data_dir: &Path) -> Result<String> {
    let (metadata, note) = (data_dir.metadata()?, data_dir.join("inode"));
    let made = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let own = format!("/{}.{}", metadata.ino(), made.unwrap_or_default().as_nanos());
    let Ok(noted) = fs::read_to_string(&note) else {
        // On a full disk, a later start does it.
        let _ = write_private(&note, &own);
        return Ok(String::new());
    };
    Ok(if noted.trim() == own { String::new() } else { own })
}
