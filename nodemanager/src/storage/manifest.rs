//! Lists what was placed in a working directory, so that the unchanged copies can go afterwards.
//!
//! Each record is a fingerprint, a space, a path and a NUL. A folder comes after its contents.
//! Files from the cluster's store come after a record that names their set of [`copies`](super::copies).

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use creel_common::ids::ContainerId;
use flate2::CrcReader;
use rustix::fs::{
    AtFlags, CWD, FileType, Gid, OFlags, Uid, chownat, readlinkat, renameat, unlinkat,
};

use super::cancel::Cancellation;
use super::layout::Layout;
use super::tree;
use crate::isolation::AccountIds;

const FOLDER: &str = "folder";
const COPIES: &str = "copies";
const COPY: &str = "copy:";
/// The records after this one are of a task's earlier outputs.
const OUTPUTS: &str = "outputs";

/// Remembers the checksums of hard links, so that each file is read once.
#[derive(Default)]
struct Fingerprints(HashMap<u64, u32>);

impl Fingerprints {
    /// Modes are left out, since a copy that was only made executable is still a copy. Times
    /// alone would miss a write in the same tick, or one that was backdated.
    fn of(&mut self, parent: &OwnedFd, name: &OsStr) -> io::Result<String> {
        let stat = tree::stat(parent, name)?;
        let checksum = match (tree::kind(&stat), self.0.get(&stat.st_ino)) {
            (FileType::Directory, _) => return Ok(FOLDER.to_owned()),
            (FileType::RegularFile, Some(known)) => *known,
            (FileType::RegularFile, None) => match tree::open(parent, name, OFlags::RDONLY) {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => 0,
                file => checksum(File::from(file?))?,
            },
            (FileType::Symlink, _) => checksum(readlinkat(parent, name, Vec::new())?.as_bytes())?,
            _ => 0,
        };
        if stat.st_nlink > 1 {
            self.0.insert(stat.st_ino, checksum);
        }
        Ok(format!("{}{checksum:x}", Self::outline(&stat)))
    }

    /// The part that costs no reading.
    fn outline(stat: &rustix::fs::Stat) -> String {
        let kind = tree::kind(stat).as_raw_mode();
        format!("{kind:o}:{}:{}.{}:", stat.st_size, stat.st_mtime, stat.st_mtime_nsec)
    }

    fn matches(&mut self, fingerprint: &str, parent: &OwnedFd, name: &OsStr) -> io::Result<bool> {
        let stat = tree::stat(parent, name)?;
        Ok(match key_and_signature(fingerprint) {
            Some((_, known)) => signature(&stat) == known,
            None => {
                fingerprint.starts_with(&Self::outline(&stat))
                    && self.of(parent, name)? == fingerprint
            }
        })
    }
}

/// Of a file from the cluster's store.
fn key_and_signature(fingerprint: &str) -> Option<(&str, &str)> {
    fingerprint.strip_prefix(COPY)?.split_once(':')
}

fn checksum(content: impl io::Read) -> io::Result<u32> {
    let mut content = BufReader::with_capacity(64 << 10, CrcReader::new(content));
    io::copy(&mut content, &mut io::sink())?;
    Ok(content.get_ref().crc().sum())
}

/// Lists all that is in `folder`, which no user can reach yet, and gives it to `owner`.
pub fn record(
    folder: &Path,
    manifest: &File,
    owner: Option<&AccountIds>,
    cancellation: &Cancellation,
) -> io::Result<()> {
    let (mut manifest, mut fingerprints) = (BufWriter::new(manifest), Fingerprints::default());
    let top = tree::open_folder(CWD, folder.as_os_str())?;
    walk(&top, Path::new(""), &mut |parent, name, path| {
        cancellation.check()?;
        let fingerprint = fingerprints.of(parent, name)?;
        let record = [fingerprint.as_bytes(), b" ", path.as_os_str().as_bytes(), b"\0"];
        manifest.write_all(&record.concat())?;
        if let Some(AccountIds { uid, gid, .. }) = owner {
            let (uid, gid) = (Some(Uid::from_raw(*uid)), Some(Gid::from_raw(*gid)));
            chownat(parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        Ok(())
    })?;
    manifest.flush()
}

/// Adds to a manifest what is placed from the cluster's store, which may be too much to read again.
pub struct Appender<'a>(BufWriter<&'a File>);

/// Every write changes the last time, which no user can set.
fn signature(stat: &rustix::fs::Stat) -> String {
    let (inode, links) = (stat.st_ino, stat.st_nlink);
    format!(
        "{}{inode}:{links}:{}.{}",
        Fingerprints::outline(stat),
        stat.st_ctime,
        stat.st_ctime_nsec
    )
}

impl<'a> Appender<'a> {
    /// The files that stay unchanged are to be kept as the set of copies with this name.
    pub fn new(manifest: &'a File, set: &str) -> io::Result<Self> {
        let mut appender = Self(BufWriter::new(manifest));
        appender.add(COPIES, set).map(|()| appender)
    }

    fn add(&mut self, fingerprint: &str, path: &str) -> io::Result<()> {
        write!(self.0, "{fingerprint} {path}\0")
    }

    pub fn begin_earlier_outputs(&mut self) -> io::Result<()> {
        self.add(OUTPUTS, "")
    }

    /// `key` is its name among the copies. A link has none.
    pub fn add_copy(&mut self, path: &str, key: &str, stat: &rustix::fs::Stat) -> io::Result<()> {
        self.add(&format!("{COPY}{key}:{}", signature(stat)), path)
    }

    /// Each of `folders` comes after those that are in it.
    pub fn finish<'b>(mut self, mut folders: impl Iterator<Item = &'b str>) -> io::Result<()> {
        folders.try_for_each(|path| self.add(FOLDER, path))?;
        self.0.flush()
    }
}

fn walk(
    folder: &OwnedFd,
    path: &Path,
    visit: &mut impl FnMut(&OwnedFd, &OsStr, &Path) -> io::Result<()>,
) -> io::Result<()> {
    for name in Vec::from_iter(tree::names(folder)?) {
        let path = path.join(&name);
        if tree::kind(&tree::stat(folder, &name)?) == FileType::Directory {
            walk(&tree::open_folder(folder, &name)?, &path, visit)?;
        }
        visit(folder, &name, &path)?;
    }
    Ok(())
}

/// A record's fingerprint, and its path.
fn parse(record: &[u8]) -> Option<(&str, &Path)> {
    let (fingerprint, path) = record.split_at(record.iter().position(|it| *it == b' ')?);
    Some((str::from_utf8(fingerprint).ok()?, Path::new(OsStr::from_bytes(&path[1..]))))
}

/// The files that a container was sent, which are none of its results unless it changes them.
#[derive(Default)]
pub struct Inputs {
    placed: HashMap<PathBuf, String>,
    fingerprints: Fingerprints,
}

impl Inputs {
    pub fn of(layout: &Layout, id: ContainerId) -> io::Result<Self> {
        let (mut inputs, mut are_outputs) = (Self::default(), false);
        let records = match File::open(layout.manifest(id)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(inputs),
            file => BufReader::new(file?).split(0),
        };
        for record in records {
            match parse(&record?) {
                None | Some((FOLDER | COPIES, _)) => {}
                Some((OUTPUTS, _)) => are_outputs = true,
                Some((_, path)) if are_outputs => _ = inputs.placed.remove(path),
                Some((known, path)) => _ = inputs.placed.insert(path.into(), known.into()),
            }
        }
        Ok(inputs)
    }

    /// `name` in `parent` is the file at `path`.
    pub fn has_unchanged(
        &mut self,
        path: &str,
        parent: &OwnedFd,
        name: &OsStr,
    ) -> io::Result<bool> {
        let known = self.placed.get(Path::new(path));
        known.map_or(Ok(false), |known| self.fingerprints.matches(known, parent, name))
    }
}

/// Held while a container that may yet be launched is tidied.
pub fn lock(manifest: &Path) -> io::Result<File> {
    let file = File::open(manifest)?;
    file.lock().map(|()| file)
}

/// Takes away each copy that is as it was placed, each folder that this empties, and the manifest.
pub fn remove_unchanged(layout: &Layout, id: ContainerId) -> io::Result<()> {
    let (manifest, work_dir) = (&layout.manifest(id), PathBuf::from(layout.work_dir(id)));
    let mut copies: Option<(PathBuf, tempfile::TempDir, OwnedFd)> = None;
    let records = match File::open(manifest) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        file => BufReader::new(file?).split(0),
    };
    let mut fingerprints = Fingerprints::default();
    let mut last: Option<(PathBuf, OwnedFd)> = None;
    let mut remove = |record: &[u8]| -> Option<()> {
        let (fingerprint, path) = parse(record)?;
        if fingerprint == COPIES {
            let draft = tempfile::tempdir_in(layout.incoming_dir()).ok()?;
            let opened = tree::open_folder(CWD, draft.path().as_os_str()).ok()?;
            copies =
                Some((layout.copies_dir().join(format!("{}.{id}", path.display())), draft, opened));
            return Some(());
        }
        let (folder, name) = (path.parent()?, path.file_name()?);
        if last.as_ref().is_none_or(|(open, _)| open != folder) {
            let top = tree::open_folder_to_change(CWD, work_dir.as_os_str()).ok()?;
            let inner = folder.iter().try_fold(top, tree::open_folder_to_change).ok()?;
            last = Some((folder.to_owned(), inner));
        }
        let parent = &last.as_ref()?.1;
        if fingerprint == FOLDER {
            return unlinkat(parent, name, AtFlags::REMOVEDIR).ok();
        }
        fingerprints.matches(fingerprint, parent, name).ok()?.then_some(())?;
        if let Some((key, _)) = key_and_signature(fingerprint) {
            let set = copies.as_ref().filter(|_| !key.is_empty());
            if set.is_some_and(|(.., set)| renameat(parent, name, set, key).is_ok()) {
                return Some(());
            }
        }
        unlinkat(parent, name, AtFlags::empty()).ok()
    };
    // What the task has moved, removed or filled is passed over.
    records.map_while(Result::ok).for_each(|record| _ = remove(&record));
    if let Some((set, draft, _)) = copies {
        let _ = fs::rename(draft.path(), set);
    }
    fs::remove_file(manifest)
}
