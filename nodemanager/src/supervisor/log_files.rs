//! A container's log folder, with the files of its two streams.
//!
//! Making those three costs a short task more than all else does. So where nothing was written, they
//! go to the supervisor's next container. The exit's `log_bytes` then tells readers that there was nothing.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use creel_common::wire::LogStream;
use nix::libc;
use rustix::fs::CWD;

use crate::isolation::AccountIds;
use crate::storage::spares::{Outline, rename_unless_taken};
use crate::storage::tree;

const STREAMS: [LogStream; 2] = [LogStream::Stdout, LogStream::Stderr];

pub struct LogFiles {
    folder: OwnedFd,
    pub streams: [Arc<File>; 2],
    when_new: Option<Outline>,
}

impl LogFiles {
    /// `path` is a new folder.
    pub fn create_in(path: &Path, owner: Option<&AccountIds>) -> Result<Self> {
        let [stdout, stderr] = STREAMS.map(|stream| {
            let path = path.join(stream.as_str());
            create(&path, owner).with_context(|| format!("cannot create {}", path.display()))
        });
        let folder = tree::open_folder(CWD, path.as_os_str())?;
        Ok(Self { streams: [stdout?, stderr?], when_new: Outline::of(&folder), folder })
    }

    pub fn are_untouched(&self) -> bool {
        self.when_new.is_some() && Outline::of(&self.folder) == self.when_new
    }

    /// Moves the folder to `spare`, out of every reader's reach. False if they cannot be used again.
    pub fn put_away(&self, path: &Path, spare: &Path) -> bool {
        if !rename_unless_taken(path, spare) {
            return false;
        }
        // Whoever has one open would take the next container's output for this one's.
        let is_reusable = self.streams.iter().all(|file| is_open_only_here(file));
        if !is_reusable {
            let _ = tree::remove(spare);
        }
        is_reusable
    }
}

fn create(path: &Path, owner: Option<&AccountIds>) -> io::Result<Arc<File>> {
    let file = File::options().read(true).append(true).create_new(true).mode(0o600).open(path)?;
    owner.map_or(Ok(()), |ids| fchown(&file, Some(ids.uid), Some(ids.gid)))?;
    Ok(Arc::new(file))
}

/// The kernel grants a lease for writing only then.
fn is_open_only_here(file: &File) -> bool {
    // SAFETY: the descriptor is open, and the call takes no pointer. A supervisor blocks the lease's SIGIO.
    let lease = |kind: i32| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, kind) == 0 };
    lease(libc::F_WRLCK) && lease(libc::F_UNLCK)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn they_are_used_again_only_as_they_were_made_and_if_nobody_has_them_open() {
        let changes: [fn(&Path, &LogFiles) -> Option<File>; 7] = [
            |_, _| None,
            |_, logs| (&*logs.streams[1]).write_all(b"x").err().and(None),
            |path, _| fs::write(path.join("stdout"), "x").err().and(None),
            |path, _| fs::write(path.join("other"), "").err().and(None),
            |path, _| fs::rename(path.join("stdout"), path.join("stderr")).err().and(None),
            |path, _| {
                let mode = PermissionsExt::from_mode(0o1600);
                fs::set_permissions(path.join("stdout"), mode).err().and(None)
            },
            |path, _| File::open(path.join("stderr")).ok(),
        ];
        let outcomes = changes.map(|change| {
            let directory = tempfile::tempdir().unwrap();
            let [path, spare] = ["logs", "spare"].map(|name| directory.path().join(name));
            fs::create_dir(&path).unwrap();
            let logs = LogFiles::create_in(&path, None).unwrap();
            let _reader = change(&path, &logs);
            (logs.are_untouched() && logs.put_away(&path, &spare), path.exists(), spare.exists())
        });
        let (reused, kept, dropped) =
            ((true, false, true), (false, true, false), (false, false, false));
        assert_eq!(outcomes, [reused, kept, kept, kept, kept, kept, dropped]);
    }
}
