//! Finds what ended containers and applications have left, and how old it is.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use creel_common::ids::{AppId, ContainerId};
use rustix::fs::{AtFlags, CWD, unlinkat};

use crate::storage::layout::{Layout, entries};
use crate::storage::tree;

/// A path, after the time from which it has been left.
pub type Leftover = (SystemTime, PathBuf);

fn id_of<Id: FromStr>(path: &Path) -> Option<Id> {
    path.file_stem()?.to_str()?.parse().ok()
}

/// Its owner can put the time of modification in the future, but not that of the last change.
fn modified(path: &Path) -> Option<SystemTime> {
    let metadata = path.symlink_metadata().ok()?;
    let changed = Duration::from_secs(metadata.ctime().try_into().unwrap_or(0) + 1);
    Some(metadata.modified().ok()?.min(SystemTime::UNIX_EPOCH + changed))
}

/// Whether it is what tasks wrote, which cannot be fetched again.
pub fn is_result(path: &Path) -> bool {
    id_of::<ContainerId>(path).is_some() || id_of::<AppId>(path).is_some()
}

pub fn is_in_use(layout: &Layout, path: &Path) -> bool {
    id_of(path).is_some_and(|id| layout.marker_file(id).exists())
}

/// Working directories, and the shared directories of applications that have ended.
pub fn work_dirs(layout: &Layout) -> impl Iterator<Item = Leftover> {
    let nested = entries(&layout.apps_dir()).flat_map(|app| entries(&app));
    let nested = nested.filter(|path| id_of::<ContainerId>(path).is_some());
    let all = entries(&layout.work_root()).chain(nested);
    all.filter(|path| !is_in_use(layout, path)).filter_map(|path| {
        let time = match id_of(&path) {
            // The folder of logs has the time of the container's end.
            Some(id) => modified(&layout.log_dir(id)).or_else(|| modified(&path)),
            None => id_of::<AppId>(&path).and_then(|_| modified(&path)),
        };
        Some((time?, path))
    })
}

/// Those that neither the archive nor the store is waiting for.
pub fn log_dirs(layout: &Layout) -> impl Iterator<Item = Leftover> {
    let all = entries(&layout.logs_dir()).flat_map(|path| match id_of::<AppId>(&path) {
        // The removal fails unless it is empty.
        Some(_) => fs::remove_dir(&path).map_or_else(|_| entries(&path).collect(), |()| Vec::new()),
        None => vec![path],
    });
    let is_done_with = |id| {
        let marks = [layout.marker_file(id), layout.unarchived_mark(id), layout.unstored_mark(id)];
        !marks.iter().any(|mark| mark.exists())
    };
    all.filter(move |path| id_of(path).is_some_and(is_done_with))
        .filter_map(|path| Some((modified(&path)?, path)))
}

/// Removes a folder that holds at most empty folders, such as an unused `tmp`. False if it stays.
pub fn remove_if_empty(path: &Path) -> io::Result<bool> {
    match fs::remove_dir(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => {}
        _ => return Ok(true),
    }
    let folder = tree::open_folder_to_change(CWD, path.as_os_str())?;
    let is_empty = |name: std::ffi::OsString| {
        let inner = tree::open_folder(&folder, &name).and_then(|it| tree::names(&it));
        inner.is_ok_and(|mut names| names.next().is_none())
    };
    if !tree::names(&folder)?.all(is_empty) {
        return Ok(false);
    }
    tree::names(&folder)?.try_for_each(|name| unlinkat(&folder, &name, AtFlags::REMOVEDIR))?;
    fs::remove_dir(path).map(|()| true)
}

/// Moves what an ended application's tasks wrote among the leftovers, and removes the rest.
pub fn remove_app_dir(layout: &Layout, app: AppId) -> io::Result<()> {
    let root = PathBuf::from(layout.app_root(app));
    tree::remove(&layout.downloads_dir(app))?;
    tree::remove(&layout.services_dir(app))?;
    for path in Vec::from_iter(entries(&root)) {
        let name = id_of::<ContainerId>(&path).map_or(app.to_string(), |id| id.to_string());
        if remove_if_empty(&path)? {
            continue;
        }
        // A restore can bring an application back, to end a second time.
        let kept = layout.work_root().join(name);
        let others = (2..).map(|number: u32| kept.with_extension(number.to_string()));
        let free = std::iter::once(kept.clone()).chain(others).find(|it| !it.exists());
        File::open(&path)?.set_modified(SystemTime::now())?;
        fs::rename(&path, free.unwrap_or(kept))?;
    }
    tree::remove(&root).map(drop)
}
