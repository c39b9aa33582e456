//! Empty files and folders that are kept to be used again.
//!
//! ext4 searches past every inode that was freed lately before it hands one out. So making and removing
//! one for each short task costs more than the task does, while a rename costs little.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{CWD, RenameFlags, Stat, flistxattr, fstat, renameat_with};

use super::tree;

const MOST_FILES: usize = 256;

pub fn rename_unless_taken(from: &Path, to: &Path) -> bool {
    renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE).is_ok()
}

/// Files that only the node manager and its supervisors have ever been able to open.
pub struct SpareFiles {
    folder: PathBuf,
    count: Mutex<usize>,
}

impl SpareFiles {
    pub fn in_folder(folder: PathBuf) -> Self {
        Self { folder, count: Mutex::default() }
    }

    fn path(&self, number: usize) -> PathBuf {
        self.folder.join(format!("spare-{number}"))
    }

    /// Takes the file away. False if it is still there.
    pub fn keep(&self, file: &Path) -> io::Result<bool> {
        let mut count = self.count.lock();
        if *count >= MOST_FILES || !rename_unless_taken(file, &self.path(*count)) {
            return Ok(false);
        }
        // If this fails, the name stays taken, and nothing more is kept under it.
        File::options().write(true).truncate(true).open(self.path(*count))?;
        *count += 1;
        Ok(true)
    }

    /// Puts one at `path`, if there is one and nothing is there.
    pub fn place(&self, path: &Path) {
        let mut count = self.count.lock();
        if *count > 0 && rename_unless_taken(&self.path(*count - 1), path) {
            *count -= 1;
        }
    }
}

/// A working directory, for the next container of the same application.
pub struct SpareFolder {
    path: PathBuf,
    is_there: bool,
    /// That of the folder in use, when it was new.
    outline: Option<Outline>,
}

impl SpareFolder {
    pub fn at(path: PathBuf) -> Self {
        Self { path, is_there: false, outline: None }
    }

    /// Puts it at `path`, if there is one and nothing is there.
    pub fn place(&mut self, path: &Path) -> bool {
        let is_placed = self.is_there && rename_unless_taken(&self.path, path);
        self.is_there &= !is_placed;
        is_placed
    }

    /// `folder` has just been made.
    pub fn note_new(&mut self, folder: &Path) {
        self.outline = outline_if_empty(folder);
    }

    /// Takes the folder away, if its container has left it as it found it.
    pub fn keep(&mut self, folder: &Path) -> bool {
        let is_kept = !self.is_there
            && self.outline.is_some()
            && outline_if_empty(folder) == self.outline
            && rename_unless_taken(folder, &self.path);
        self.is_there |= is_kept;
        is_kept
    }
}

fn outline_if_empty(folder: &Path) -> Option<Outline> {
    let folder = tree::open_folder(CWD, folder.as_os_str()).ok()?;
    Outline::of(&folder).filter(|outline| outline.entries.is_empty())
}

/// What a container could change of a folder that is empty, or has a few empty files.
#[derive(PartialEq)]
pub struct Outline {
    own: Inode,
    /// The length of its attributes' names.
    attributes: usize,
    entries: Vec<(OsString, Inode)>,
}

/// Its number, size, blocks and links, and its group and mode.
type Inode = ([i128; 4], [u32; 2]);

impl Outline {
    /// `None` for one with more in it than that.
    pub fn of(folder: &OwnedFd) -> Option<Self> {
        const MOST_ENTRIES: usize = 2;
        let inode = |it: Stat| -> Inode {
            let sizes =
                [it.st_ino.into(), it.st_size.into(), it.st_blocks.into(), it.st_nlink.into()];
            (sizes, [it.st_gid, it.st_mode])
        };
        let entry = |name: OsString| tree::stat(folder, &name).ok().map(|it| (name, inode(it)));
        let names = tree::names(folder).ok()?.take(MOST_ENTRIES + 1);
        let entries: Vec<_> = names.map(entry).collect::<Option<_>>()?;
        let attributes = flistxattr(folder, &mut [0_u8; 0]).ok()?;
        let own = inode(fstat(folder).ok()?);
        (entries.len() <= MOST_ENTRIES).then_some(Self { own, attributes, entries })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_file_comes_back_empty_and_replaces_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let [old, taken, new] = ["old", "taken", "new"].map(|name| directory.path().join(name));
        let spares = SpareFiles::in_folder(directory.path().to_owned());
        [&old, &taken].into_iter().for_each(|path| fs::write(path, "text").unwrap());
        assert!(spares.keep(&old).unwrap() && !old.exists());
        [&taken, &new, &old].into_iter().for_each(|path| spares.place(path));
        let texts = [taken, new, old].map(|path| fs::read_to_string(path).ok());
        assert_eq!(texts, [Some("text".to_owned()), Some(String::new()), None]);
    }

    #[test]
    fn a_folder_is_kept_only_as_it_was_made() {
        let changes: [fn(&Path); 3] = [
            |_| {},
            |folder| fs::write(folder.join("result"), "").unwrap(),
            |folder| fs::set_permissions(folder, PermissionsExt::from_mode(0o1707)).unwrap(),
        ];
        let is_reused = changes.map(|change| {
            let directory = tempfile::tempdir().unwrap();
            let [spare, first, next] = ["spare", "1", "2"].map(|name| directory.path().join(name));
            let mut spare = SpareFolder::at(spare);
            fs::create_dir(&first).unwrap();
            spare.note_new(&first);
            change(&first);
            spare.keep(&first);
            (spare.place(&next), first.exists())
        });
        assert_eq!(is_reused, [(true, false), (false, true), (false, true)]);
    }
}
