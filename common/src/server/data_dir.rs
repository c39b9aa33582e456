//! A daemon's own directory, and the secrets in it.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::credentials::Secret;

/// A directory that no other daemon uses while this value lives.
pub struct DataDir {
    path: PathBuf,
    _lock: File,
}

impl DataDir {
    /// Creates the directory if need be, and locks it.
    pub fn open(path: &Path) -> Result<Self> {
        let cannot_use = || format!("cannot use {} as the data directory", path.display());
        DirBuilder::new().recursive(true).mode(0o755).create(path).with_context(cannot_use)?;
        let path = path.canonicalize().with_context(cannot_use)?;
        let lock = private_file(&path.join("lock")).with_context(cannot_use)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                bail!("another Creel daemon is using {}", path.display())
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(cannot_use),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

fn private_file(path: &Path) -> std::io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// Writes one line to a file that only its owner can read. After a crash it is whole or unchanged.
pub fn write_private(path: &Path, line: &str) -> Result<()> {
    write_private_bytes(path, format!("{line}\n").as_bytes())
}

pub fn write_private_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let draft = path.with_added_extension("new");
        let mut file = private_file(&draft)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(path.parent().unwrap_or(Path::new(".")))?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Reads a file that holds one token.
pub fn read_secret(path: &Path) -> Result<Secret> {
    let read = || -> Result<Secret> { Ok(fs::read_to_string(path)?.parse()?) };
    read().with_context(|| format!("cannot read a token from {}", path.display()))
}
