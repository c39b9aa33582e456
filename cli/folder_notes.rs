//! What this machine remembers about a folder or a file, in the user's cache. Any of it may be lost.

use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use creel_common::content::ContentHash;
use serde::Serialize;
use serde::de::DeserializeOwned;

const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);

pub struct FolderNotes(Option<PathBuf>);

impl FolderNotes {
    pub fn of(kind: &str, path: &Path) -> Self {
        let cache =
            std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
        let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let name =
            path.canonicalize().ok().map(|it| ContentHash::of(it.as_os_str().as_encoded_bytes()));
        Self(cache.zip(name).map(|(cache, name)| cache.join(format!("creel/{kind}/{name}"))))
    }

    pub fn read<T: DeserializeOwned + Default>(&self) -> T {
        let read = |file| serde_json::from_slice(&fs::read(file).ok()?).ok();
        self.0.as_ref().and_then(read).unwrap_or_default()
    }

    pub fn write(&self, notes: &impl Serialize) {
        let write = |file: &PathBuf| {
            let folder = file.parent().unwrap_or(file);
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            for other in fs::read_dir(folder)?.flatten() {
                if other.metadata()?.modified()?.elapsed().is_ok_and(|age| age > KEPT_FOR) {
                    fs::remove_file(other.path())?;
                }
            }
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.write_all(&serde_json::to_vec(notes)?)?;
            anyhow::Ok(draft.persist(file)?)
        };
        let _ = self.0.as_ref().map(write);
    }
}
