//! Gets a launch's files, and places them in its working directory.

mod cache;
mod unpack;

use std::fs::{self, DirBuilder, File};
use std::io::{self, Cursor, ErrorKind, Read, Seek};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, lchown};
use std::path::Path;

use anyhow::{Context, Result};
use creel_common::ids::AppId;
use creel_common::launch::{Placement, Source};
use sha2::{Digest, Sha256};

pub use cache::Cache;

use crate::supervisor::Ids;

/// A file whose bytes are on this node, and are what its checksum says.
pub struct Fetched {
    placement: Placement,
    /// Unless they came inline. Held open, since the cache may drop them.
    cached: Option<File>,
}

impl Cache {
    /// It can be dropped at any point, and leaves nothing half done.
    pub async fn fetch_all(
        &self,
        placements: Vec<Placement>,
        app: AppId,
        reader: Option<&Ids>,
    ) -> Result<Vec<Fetched>> {
        let mut fetched = Vec::new();
        for placement in placements {
            let expected = placement.sha256.as_deref();
            let cached = match &placement.source {
                Source::Url(url) => Some(self.fetch(url, &placement, app, reader).await?),
                Source::Inline(bytes) => {
                    let checked = check_sum(Sha256::new_with_prefix(bytes), expected);
                    checked
                        .map(|()| None)
                        .with_context(|| format!("cannot place {}", placement.path.display()))?
                }
            };
            fetched.push(Fetched { placement, cached });
        }
        Ok(fetched)
    }
}

fn hex(hasher: Sha256) -> String {
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn check_sum(hasher: Sha256, expected: Option<&str>) -> Result<()> {
    let actual = hex(hasher);
    match expected {
        Some(expected) if expected != actual => {
            anyhow::bail!("checksum mismatch: its sha256 is {actual}, and not {expected}")
        }
        _ => Ok(()),
    }
}

/// Each container gets copies, so that what one does to its files reaches no other.
pub fn place_all(
    files: Vec<Fetched>,
    work_dir: &Path,
    owner: Option<&Ids>,
    limit_bytes: u64,
) -> Result<()> {
    // A node manager that was killed here may have left part of them.
    fs::remove_dir_all(work_dir)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
    // It stays the node's own until the supervisor hands it over, so nobody can plant a link in it.
    DirBuilder::new()
        .recursive(true)
        .mode(0o711)
        .create(work_dir)
        .context("cannot create the working directory")?;
    for Fetched { placement, cached } in files {
        let placed = match (&placement.source, cached) {
            (_, Some(file)) => place(file, &placement, work_dir, limit_bytes),
            (Source::Inline(bytes), None) => {
                place(Cursor::new(bytes), &placement, work_dir, limit_bytes)
            }
            (Source::Url(_), None) => unreachable!("a URL is always fetched"),
        };
        placed.with_context(|| format!("cannot place {}", placement.path.display()))?;
    }
    owner
        .map_or(Ok(()), |owner| give_contents(work_dir, owner))
        .context("cannot give the files to the container's account")
}

fn place(
    mut source: impl Read + Seek,
    placement: &Placement,
    work_dir: &Path,
    limit_bytes: u64,
) -> Result<()> {
    let path = work_dir.join(&placement.path);
    if placement.unpack {
        fs::create_dir_all(&path)?;
        return unpack::unpack(source, &path, limit_bytes);
    }
    fs::create_dir_all(path.parent().unwrap_or(work_dir))?;
    io::copy(&mut source, &mut create_file(&path, placement.executable)?)?;
    Ok(())
}

fn create_file(path: &Path, is_executable: bool) -> io::Result<File> {
    File::options()
        .write(true)
        .create_new(true)
        .mode(if is_executable { 0o700 } else { 0o600 })
        .open(path)
}

/// Contents before their folder, so that the account can change nothing that is still being walked.
fn give_contents(directory: &Path, owner: &Ids) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            give_contents(&entry.path(), owner)?;
        }
        lchown(entry.path(), Some(owner.uid), Some(owner.gid))?;
    }
    Ok(())
}
