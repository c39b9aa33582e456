//! Passes the files that one container left unchanged on to its owner's next.
//!
//! Each container has its own copy of its `dir`. Moving a file costs a fraction of copying it, and
//! nothing for its size. A set of copies is a folder of files, each named for its content.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::layout::{Layout, entries};
use super::tree;

/// Long enough to read a result, edit, and run again.
const KEPT_FOR: Duration = Duration::from_secs(3600);
/// Begins the name of a set from which all that was wanted has been taken.
const SPENT: &str = "spent";

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Every set, after when it was made.
pub fn all(layout: &Layout) -> impl Iterator<Item = (SystemTime, PathBuf)> + use<> {
    entries(&layout.copies_dir())
        .filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path)))
}

pub fn expired(layout: &Layout) -> impl Iterator<Item = PathBuf> + use<> {
    let is_old = |time: &SystemTime| time.elapsed().is_ok_and(|age| age > KEPT_FOR);
    all(layout)
        .filter(move |(time, path)| is_old(time) || name_of(path).starts_with(SPENT))
        .map(|it| it.1)
}

/// A set that nothing else can take.
pub struct Claimed {
    pub path: PathBuf,
    layout: Layout,
}

/// The owner's newest set from this tree, or else from any.
pub fn claim(layout: &Layout, owner: &str, tree: &str) -> Option<Claimed> {
    let (own, same) = (format!("{owner}."), format!("{owner}.{tree}."));
    let mut sets = Vec::from_iter(all(layout).filter(|(_, path)| name_of(path).starts_with(&own)));
    sets.sort_by_key(|(time, path)| (name_of(path).starts_with(&same), *time));
    sets.into_iter().rev().find_map(|(_, set)| {
        let path = layout.incoming_dir().join(name_of(&set));
        fs::rename(set, &path).ok().map(|()| Claimed { path, layout: layout.clone() })
    })
}

impl Drop for Claimed {
    /// What is left may be much, and the container does not wait for its removal.
    fn drop(&mut self) {
        let spent = self.layout.copies_dir().join(format!("{SPENT}.{}", name_of(&self.path)));
        if fs::remove_dir(&self.path).or_else(|_| fs::rename(&self.path, spent)).is_err() {
            let _ = tree::remove(&self.path);
        }
    }
}
