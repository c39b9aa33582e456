//! Remembers files' hashes on this machine, so that one which has not changed is not read again.
//!
//! It is only ever a saving: if it is lost or damaged, the files are read.

use std::collections::HashMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use creel_common::content::{ContentHash, Entry};

use crate::folder_notes::FolderNotes;

/// A file that was changed this lately could change again and keep its times: on a disk that keeps
/// fractions of a second, and on one that does not.
const TICKS: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];

/// Its inode, its size, and its two times. No program can set the last.
type Stamp = (u64, u64, [i64; 2], [i64; 2]);

pub struct HashCache {
    notes: FolderNotes,
    known: HashMap<String, (Stamp, Vec<ContentHash>)>,
    /// Of the files that have been listed, and can be trusted to show a change.
    seen: HashMap<String, Stamp>,
}

impl HashCache {
    /// That of one folder, or one file.
    pub fn of(path: &Path) -> Self {
        let notes = FolderNotes::of("hashes", path);
        Self { known: notes.read(), notes, seen: HashMap::new() }
    }

    pub fn fill_in(&mut self, entry: &mut Entry, found: &Metadata) {
        let stamp = (
            found.ino(),
            found.len(),
            [found.mtime(), found.mtime_nsec()],
            [found.ctime(), found.ctime_nsec()],
        );
        let is_same = |(known, chunks): &(Stamp, Vec<_>)| {
            *known == stamp && chunks.len() == entry.chunk_count()
        };
        entry.chunks =
            self.known.remove(&entry.path).filter(is_same).map(|it| it.1).unwrap_or_default();
        let changed = Duration::new(found.ctime().unsigned_abs(), found.ctime_nsec() as u32);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        if entry.bytes > 0
            && now.saturating_sub(changed) > TICKS[usize::from(found.ctime_nsec() == 0)]
        {
            self.seen.insert(entry.path.clone(), stamp);
        }
    }

    pub fn save(&self, entries: &[Entry]) {
        let records = entries
            .iter()
            .filter_map(|it| Some((&it.path, (self.seen.get(&it.path)?, &it.chunks))));
        self.notes.write(&HashMap::<_, _>::from_iter(records));
    }
}
