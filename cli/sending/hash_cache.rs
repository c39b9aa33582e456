//! Remembers files' hashes on this machine, so that one which has not changed is not read again.
//!
//! It is only ever a saving: if it is lost or damaged, the files are read.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, Metadata};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use creel_common::content::{ContentHash, Entry};

const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
/// A file that was changed this lately could change again and keep its times: on a disk that keeps
/// fractions of a second, and on one that does not.
const TICKS: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];

/// Its inode, its size, and its two times. No program can set the last.
type Stamp = (u64, u64, [i64; 2], [i64; 2]);

pub struct HashCache {
    file: Option<PathBuf>,
    known: HashMap<String, (Stamp, Vec<ContentHash>)>,
    /// Of the files that have been listed, and can be trusted to show a change.
    seen: HashMap<String, Stamp>,
}

fn folder() -> Option<PathBuf> {
    let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    Some(cache.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("creel/hashes"))
}

impl HashCache {
    /// That of one folder, or one file.
    pub fn of(path: &Path) -> Self {
        let name =
            path.canonicalize().ok().map(|it| ContentHash::of(it.as_os_str().as_encoded_bytes()));
        let file = folder().zip(name).map(|(folder, name)| folder.join(name.to_string()));
        let known =
            file.as_ref().and_then(|file| serde_json::from_slice(&fs::read(file).ok()?).ok());
        Self { file, known: known.unwrap_or_default(), seen: HashMap::new() }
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
        let all = HashMap::<_, _>::from_iter(records);
        let write = |file: &PathBuf| {
            let folder = file.parent().unwrap_or(file);
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            for other in fs::read_dir(folder)?.flatten() {
                if other.metadata()?.modified()?.elapsed().is_ok_and(|age| age > KEPT_FOR) {
                    fs::remove_file(other.path())?;
                }
            }
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.write_all(&serde_json::to_vec(&all)?)?;
            anyhow::Ok(draft.persist(file)?)
        };
        let _ = self.file.as_ref().map(write);
    }
}
