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
        Ok(fingerprint.starts_with(&Self::outline(&tree::stat(parent, name)?))
            && self.of(parent, name)? == fingerprint)
    }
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
        let (fingerprint, path) = record.split_at(record.iter().position(|it| *it == b' ')?);
        let (fingerprint, path) =
            (str::from_utf8(fingerprint).ok()?, Path::new(OsStr::from_bytes(&path[1..])));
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
        if let Some((key, known)) = fingerprint.strip_prefix(COPY).and_then(|it| it.split_once(':'))
        {
            (signature(&tree::stat(parent, name).ok()?) == known).then_some(())?;
            let set = copies.as_ref().filter(|_| !key.is_empty());
            if set.is_some_and(|(.., set)| renameat(parent, name, set, key).is_ok()) {
                return Some(());
            }
        } else {
            fingerprints.matches(fingerprint, parent, name).ok()?.then_some(())?;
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
