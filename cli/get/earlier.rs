//! Takes away what an earlier fetch left in a task's folder, so that two runs' files are never mixed.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use creel_client::content::{Content, Folder, entry_of};
use creel_common::content::{ContentHash, Entry, EntryKind};
use rustix::fs::{AtFlags, readlinkat, unlinkat};

use crate::folder_notes::FolderNotes;

/// The tree that each task's folder was last filled from.
pub struct Earlier {
    dir: PathBuf,
    trees: BTreeMap<PathBuf, ContentHash>,
}

fn notes_of(dir: &Path) -> FolderNotes {
    FolderNotes::of("fetched", dir)
}

impl Earlier {
    pub fn of(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), trees: notes_of(dir).read() }
    }

    /// Only what is as it was fetched goes, and only while the store still has it.
    pub async fn make_way(
        &mut self,
        content: &Content,
        task: &Path,
        tree: ContentHash,
        new: &[Entry],
    ) {
        if let Some(last) = self.trees.insert(task.to_owned(), tree).filter(|last| *last != tree)
            && let Ok(mut folder) = Folder::open(&self.dir.join(task), None)
            && let Ok(old) = content.trees(&[last]).await
        {
            let new = HashSet::<_>::from_iter(
                new.iter().map(|it| (&it.path, it.kind == EntryKind::Folder)),
            );
            let is_gone = |it: &&Entry| !new.contains(&(&it.path, it.kind == EntryKind::Folder));
            let mut gone = Vec::from_iter(old.iter().flatten().filter(is_gone));
            gone.sort_unstable_by(|a, b| b.path.cmp(&a.path));
            gone.into_iter().for_each(|entry| _ = remove_if_unchanged(&mut folder, entry));
        }
    }

    pub fn save(&self) {
        notes_of(&self.dir).write(&self.trees);
    }
}

fn remove_if_unchanged(folder: &mut Folder, entry: &Entry) -> Option<()> {
    if entry.kind == EntryKind::File {
        let now = entry_of(String::new(), &folder.open_file(&entry.path).ok()?.metadata().ok()?)?;
        ((now.bytes, now.modified_ms) == (entry.bytes, entry.modified_ms)).then_some(())?;
    }
    let (parent, name) = folder.find(&entry.path).ok()?;
    if entry.kind == EntryKind::Link {
        (readlinkat(parent, name, Vec::new()).ok()?.as_bytes() == entry.target.as_bytes())
            .then_some(())?;
    }
    let flags = if entry.kind == EntryKind::Folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    unlinkat(parent, name, flags).ok()
}
