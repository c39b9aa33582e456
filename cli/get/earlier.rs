//! Takes away what an earlier fetch left in a task's folder, so that two runs' files are never mixed.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use creel_client::content::{Content, Folder, entry_of};
use creel_common::content::{ContentHash, Entry, EntryKind};
use rustix::fs::{AtFlags, readlinkat, unlinkat};

use crate::folder_notes::FolderNotes;

const TREES_AT_ONCE: usize = 64;

/// One task's outputs, which are about to be fetched.
pub struct Fetch {
    /// Within the folder of the whole job.
    pub task: PathBuf,
    pub tree: ContentHash,
    pub entries: Vec<Entry>,
}

/// The trees whose files each task's folder may have: one, unless a fetch was cut short.
pub struct Earlier {
    dir: PathBuf,
    trees: BTreeMap<PathBuf, BTreeSet<ContentHash>>,
}

fn notes_of(dir: &Path) -> FolderNotes {
    FolderNotes::of("fetched", dir)
}

impl Earlier {
    pub fn of(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), trees: notes_of(dir).read() }
    }

    /// Only what is as it was fetched goes, and only while the store still has it.
    pub async fn make_way(&mut self, content: &Content, batch: &[Fetch]) -> Result<()> {
        let mut old = Vec::new();
        for fetch in batch {
            let trees = self.trees.entry(fetch.task.clone()).or_default();
            trees.insert(fetch.tree);
            old.extend(trees.iter().filter(|it| **it != fetch.tree).map(|it| (*it, fetch)));
        }
        // The notes are found by the folder's true path.
        if batch.iter().any(|it| !it.entries.is_empty()) {
            std::fs::create_dir_all(&self.dir)
                .with_context(|| format!("cannot write in {}", self.dir.display()))?;
        }
        self.save();
        let expired = content.missing(old.iter().map(|it| it.0).collect()).await?;
        old.retain(|(tree, _)| !expired.contains(tree));
        for some in old.chunks(TREES_AT_ONCE) {
            // A tree can have lost a part and kept its root.
            let trees = content.trees(&Vec::from_iter(some.iter().map(|it| it.0))).await;
            for ((_, fetch), entries) in some.iter().zip(trees.unwrap_or_default()) {
                self.remove_others(fetch, entries);
            }
        }
        Ok(())
    }

    fn remove_others(&self, fetch: &Fetch, mut old: Vec<Entry>) {
        let Ok(mut folder) = Folder::open(&self.dir.join(&fetch.task), None) else { return };
        let new = HashSet::<_>::from_iter(
            fetch.entries.iter().map(|it| (it.path.as_str(), it.kind == EntryKind::Folder)),
        );
        old.retain(|it| !new.contains(&(it.path.as_str(), it.kind == EntryKind::Folder)));
        old.sort_unstable_by(|a, b| b.path.cmp(&a.path));
        old.iter().for_each(|entry| _ = remove_if_unchanged(&mut folder, entry));
    }

    /// This folder now has the whole of `tree`, and nothing of any other.
    pub fn note_whole(&mut self, task: PathBuf, tree: ContentHash) {
        self.trees.insert(task, BTreeSet::from([tree]));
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
