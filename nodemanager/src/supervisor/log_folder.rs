//! Keeps the other files in a container's log folder within the node's limit.
//!
//! Together they may hold as much as one stream may, and the folder as much as two.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use creel_common::server::log_file::{TRUNCATION_BIT, truncation_mark};
use creel_common::wire::LogStream;
use rustix::fs::{CWD, FileType, Mode, OFlags, fchmod, fstat, ftruncate};

use super::TaskSpec;
use crate::storage::tree;

/// How often a running container's files are looked at, at most.
pub const INTERVAL: Duration = Duration::from_millis(200);
/// There may be one entry for each of these in the limit, so that empty ones are not free.
const BYTES_PER_ENTRY: u64 = 4096;
const MAX_DEPTH: usize = 64;

pub struct LogFolder {
    path: PathBuf,
    limit_bytes: u64,
    next_check: Instant,
    was_cut: bool,
}

#[derive(Default)]
struct Scan {
    /// Sizes and paths.
    files: Vec<(u64, PathBuf)>,
    entries: u64,
    stream_bytes: u64,
}

impl LogFolder {
    pub fn of(task: &TaskSpec) -> Self {
        let (path, limit_bytes) = (task.log_dir.clone(), task.limits.log_bytes);
        Self { path, limit_bytes, next_check: Instant::now() + INTERVAL, was_cut: false }
    }

    pub fn trim_if_due(&mut self) {
        let start = Instant::now();
        if self.next_check <= start {
            // The container has removed the folder, or will be looked at again.
            let _ = self.trim();
            self.next_check = Instant::now() + INTERVAL.max(start.elapsed() * 20);
        }
    }

    /// Once the container's processes are gone. False if anything was cut.
    pub fn finish(mut self) -> bool {
        let _ = self.trim();
        !self.was_cut
    }

    /// The room is shared evenly, so small files stay whole and large ones keep their starts.
    fn trim(&mut self) -> io::Result<()> {
        let (top, mut scan) = (tree::open_folder(CWD, self.path.as_os_str())?, Scan::default());
        self.scan(&top, Path::new(""), &mut scan)?;
        let Scan { mut files, stream_bytes, .. } = scan;
        let mut room = (self.limit_bytes * 2).saturating_sub(stream_bytes).min(self.limit_bytes);
        files.sort_unstable();
        for (at, (bytes, path)) in files.iter().enumerate() {
            let share = room / (files.len() - at) as u64;
            if *bytes > share {
                self.was_cut = true;
                let _ = cut(&top, path, share);
            }
            room -= share.min(*bytes);
        }
        Ok(())
    }

    fn scan(&mut self, folder: &OwnedFd, path: &Path, scan: &mut Scan) -> io::Result<()> {
        let depth = path.iter().count();
        for name in tree::names(folder)? {
            let Ok(stat) = tree::stat(folder, &name) else { continue };
            let (kind, bytes) = (tree::kind(&stat), stat.st_size.unsigned_abs());
            if depth == 0 && kind == FileType::RegularFile && is_of_a_stream(&name, bytes) {
                scan.stream_bytes += bytes.min(self.limit_bytes);
                continue;
            }
            scan.entries += 1;
            if scan.entries > self.limit_bytes / BYTES_PER_ENTRY || depth >= MAX_DEPTH {
                self.was_cut = true;
                let _ = tree::remove_in(folder, &name);
            } else if kind == FileType::RegularFile {
                scan.files.push((bytes, path.join(name)));
            } else if let Ok(inner) = tree::open_folder_to_change(folder, &name) {
                self.scan(&inner, &path.join(name), scan)?;
            }
        }
        Ok(())
    }
}

/// `Output` looks after those.
fn is_of_a_stream(name: &OsString, bytes: u64) -> bool {
    [LogStream::Stdout, LogStream::Stderr].into_iter().any(|stream| {
        name == stream.as_str() || bytes == 0 && truncation_mark(Path::new(""), stream) == *name
    })
}

/// A file that has another name, or another owner, is not the folder's to change, and is only unlinked.
pub fn cut(top: &OwnedFd, path: &Path, bytes: u64) -> io::Result<()> {
    let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    let parent = folder.iter().try_fold(top.try_clone()?, tree::open_folder)?;
    let owner = fstat(top)?.st_uid;
    let is_own =
        |file: &OwnedFd| fstat(file).is_ok_and(|it| it.st_nlink == 1 && it.st_uid == owner);
    match tree::open(&parent, name, OFlags::WRONLY).ok().filter(is_own) {
        Some(file) => {
            let _ = fchmod(&file, Mode::from_raw_mode(fstat(&file)?.st_mode | TRUNCATION_BIT));
            Ok(ftruncate(file, bytes)?)
        }
        None => tree::remove_in(parent, name).map(drop),
    }
}
