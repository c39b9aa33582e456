//! Writes a tree's entries into a folder. No step follows a link, so no entry can lead another outside.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use creel_common::content::Entry;
use rustix::fs::{AtFlags, Gid, Mode, OFlags, Uid, fchown, mkdirat, openat, unlinkat};
use rustix::io::Errno;

pub struct Folder {
    root: OwnedFd,
    /// Of the folders that it makes.
    owner: Option<(Uid, Gid)>,
    /// Entries come in order, so the next is mostly in the same folder.
    last: Option<(String, OwnedFd)>,
}

fn open_folder(parent: impl AsFd, name: &str) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(parent, name, flags, Mode::empty())
}

/// Gives a file that has been written its entry's mode and time.
pub fn set_metadata(file: &File, entry: &Entry) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(entry.mode))?;
    let time = SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(entry.modified_ms));
    time.map_or(Ok(()), |time| file.set_modified(time))
}

impl Folder {
    pub fn open(path: &Path, owner: Option<(Uid, Gid)>) -> io::Result<Self> {
        let root = rustix::fs::open(
            path,
            OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        Ok(Self { root, owner, last: None })
    }

    /// The folder that `path` is in, and its name there.
    pub fn find<'a>(&mut self, path: &'a str) -> io::Result<(BorrowedFd<'_>, &'a str)> {
        self.parent(path, false)
    }

    /// The same, with any missing folder made. A file or a link that is in a folder's place is removed.
    pub fn make_way<'a>(&mut self, path: &'a str) -> io::Result<(BorrowedFd<'_>, &'a str)> {
        self.parent(path, true)
    }

    /// Makes the folder at `path`, unless it is there, and opens it.
    pub fn make_folder(&mut self, path: &str) -> io::Result<BorrowedFd<'_>> {
        self.enter(path, true)
    }

    /// Opens a file to read. It does not wait for the other end of a pipe.
    pub fn open_file(&mut self, path: &str) -> io::Result<File> {
        let (parent, name) = self.find(path)?;
        let flags =
            OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        Ok(openat(parent, name, flags, Mode::empty())?.into())
    }

    fn parent<'a>(&mut self, path: &'a str, makes: bool) -> io::Result<(BorrowedFd<'_>, &'a str)> {
        match path.rsplit_once('/') {
            Some((above, name)) => Ok((self.enter(above, makes)?, name)),
            None => Ok((self.root.as_fd(), path)),
        }
    }

    fn enter(&mut self, path: &str, makes: bool) -> io::Result<BorrowedFd<'_>> {
        let last = match self.last.take().filter(|(last, _)| last == path) {
            Some(last) => last,
            None => {
                let step = |parent: OwnedFd, name| self.step(parent, name, makes);
                (path.to_owned(), path.split('/').try_fold(self.root.try_clone()?, step)?)
            }
        };
        Ok(self.last.insert(last).1.as_fd())
    }

    fn step(&self, parent: OwnedFd, name: &str, makes: bool) -> io::Result<OwnedFd> {
        if name == ".." {
            return Err(io::Error::other("its path has `..`"));
        }
        match open_folder(&parent, name) {
            Err(Errno::NOTDIR | Errno::LOOP) if makes => unlinkat(&parent, name, AtFlags::empty())?,
            Err(Errno::NOENT) if makes => {}
            opened => return Ok(opened?),
        }
        mkdirat(&parent, name, Mode::from_raw_mode(0o777))?;
        let folder = open_folder(&parent, name)?;
        self.owner.map_or(Ok(()), |(uid, gid)| fchown(&folder, Some(uid), Some(gid)))?;
        Ok(folder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leads_through_a_link() {
        let [inside, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        std::fs::write(outside.path().join("key"), "").unwrap();
        std::os::unix::fs::symlink(outside.path(), inside.path().join("link")).unwrap();
        let mut folder = Folder::open(inside.path(), None).unwrap();
        assert!(folder.open_file("link/key").is_err());
        assert!(folder.make_way("../key").is_err());
        folder.make_folder("link/below").unwrap();
        assert!(
            !inside.path().join("link").is_symlink() && inside.path().join("link/below").is_dir()
        );
        assert!(!outside.path().join("below").exists());
    }
}
