//! Keeps users' files from filling the disk that the database needs.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use creel_common::content::show_bytes;

/// Or a quarter of a small disk.
const SPARE_BYTES: u64 = 2 << 30;

pub struct Disks {
    folder: Option<PathBuf>,
    database: PathBuf,
    /// What has been let in, and may not be on the disk yet.
    incoming_bytes: AtomicU64,
}

/// Counts as used until it is dropped.
pub struct Room<'a>(&'a AtomicU64, u64);

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

/// Its size, and what is free.
fn measure(path: &Path) -> Option<(u64, u64)> {
    let disk = rustix::fs::statvfs(path).ok()?;
    Some((disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize))
}

impl Disks {
    pub(super) fn new(folder: Option<PathBuf>, database: PathBuf) -> Self {
        Self { folder, database, incoming_bytes: AtomicU64::new(0) }
    }

    /// `None` for a bucket.
    pub fn size_of_store(&self) -> Option<u64> {
        Some(measure(self.folder.as_ref()?)?.0)
    }

    /// The error says why there is no room. A pack in a bucket still adds rows to the database.
    pub fn take(&self, bytes: u64) -> Result<Room<'_>, String> {
        let incoming = self.incoming_bytes.fetch_add(bytes, Relaxed) + bytes;
        let room = Room(&self.incoming_bytes, bytes);
        // To grow, and to be copied for a backup.
        let for_database = 2 * self.database.metadata().map_or(0, |it| it.len());
        for (size, free) in self.folder.iter().chain([&self.database]).filter_map(|it| measure(it))
        {
            let spare = SPARE_BYTES.min(size / 4) + for_database;
            if size > 0 && free < spare + incoming {
                return Err(format!(
                    "the resource manager's disk has {} free, and keeps {} for its database",
                    show_bytes(free),
                    show_bytes(spare)
                ));
            }
        }
        Ok(room)
    }
}
