//! Fills a working directory from stored trees: its `dir`, and its task's earlier outputs.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use creel_client::content::{Folder, set_metadata};
use creel_common::content::{ContentHash, Entry, EntryKind};
use creel_common::text::quoted;
use rustix::fs::{
    AtFlags, CWD, Gid, Mode, OFlags, Uid, chownat, fchmod, fchown, openat, renameat, symlinkat,
};

use super::packs::LocalTree;
use crate::storage::cancel::Cancellation;
use crate::storage::copies::Claimed;
use crate::storage::manifest::Appender;
use crate::storage::tree;

const PIECE_BYTES: usize = 256 << 10;
static ZEROS: [u8; PIECE_BYTES] = [0; PIECE_BYTES];

pub(super) struct Checkout<'a> {
    folder: Folder,
    owner: Option<(Uid, Gid)>,
    copies: Option<OwnedFd>,
    manifest: Appender<'a>,
    folders: BTreeSet<&'a str>,
    cancellation: &'a Cancellation,
    buffer: Vec<u8>,
    /// Hard links and repeats cost a store nothing, so a small tree could fill the disk.
    bytes_allowed: u64,
}

/// Two files with one key are alike in all but their paths.
fn key_of(file: &Entry) -> String {
    let mut traits = [u64::from(file.mode), file.modified_ms].map(u64::to_be_bytes).concat();
    traits.extend(file.chunks.iter().flat_map(|hash| hash.0));
    ContentHash::of(&traits).to_string()
}

impl<'a> Checkout<'a> {
    /// No user can reach `draft` yet.
    pub fn new(
        draft: &Path,
        owner: Option<(Uid, Gid)>,
        copies: Option<&Claimed>,
        manifest: Appender<'a>,
        cancellation: &'a Cancellation,
        limit_bytes: u64,
    ) -> io::Result<Self> {
        let disk = rustix::fs::statvfs(draft)?;
        Ok(Self {
            bytes_allowed: limit_bytes.max(disk.f_bavail.saturating_mul(disk.f_frsize) / 2),
            folder: Folder::open(draft, owner)?,
            owner,
            copies: copies.and_then(|set| tree::open_folder(CWD, set.path.as_os_str()).ok()),
            manifest,
            folders: BTreeSet::new(),
            cancellation,
            buffer: vec![0; PIECE_BYTES],
        })
    }

    /// Places the entries that are `wanted`, each in place of whatever is at its path.
    pub fn place(&mut self, tree: &'a LocalTree, wanted: impl Fn(&Entry) -> bool) -> Result<()> {
        for entry in tree.entries.iter().filter(|entry| wanted(entry)) {
            self.cancellation.check()?;
            self.place_entry(tree, entry)
                .with_context(|| format!("cannot place {}", quoted(&entry.path)))?;
            let above = entry.path.rmatch_indices('/').map(|(at, _)| &entry.path[..at]);
            let own = (entry.kind == EntryKind::Folder).then_some(entry.path.as_str());
            let _ = own.into_iter().chain(above).all(|folder| self.folders.insert(folder));
        }
        Ok(())
    }

    pub fn place_earlier_outputs(&mut self, tree: &'a LocalTree) -> Result<()> {
        self.manifest.begin_earlier_outputs()?;
        self.place(tree, |_| true)
    }

    pub fn finish(self) -> io::Result<()> {
        self.manifest.finish(self.folders.into_iter().rev())
    }

    fn place_entry(&mut self, tree: &LocalTree, entry: &Entry) -> io::Result<()> {
        if entry.kind == EntryKind::Folder {
            return Ok(fchmod(
                self.folder.make_folder(&entry.path)?,
                Mode::from_raw_mode(entry.mode | 0o700),
            )?);
        }
        let (parent, name) = self.folder.make_way(&entry.path)?;
        tree::remove_in(parent, name.as_ref())?;
        let (uid, gid) = self.owner.unzip();
        if entry.kind == EntryKind::Link {
            symlinkat(&entry.target, parent, name)?;
            chownat(parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
            return self.manifest.add_copy(&entry.path, "", &tree::stat(parent, name.as_ref())?);
        }
        let key = key_of(entry);
        if let Some(stat) =
            self.copies.as_ref().and_then(|set| take_copy(set, &key, (parent, name), entry))
        {
            return self.manifest.add_copy(&entry.path, &key, &stat);
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(openat(parent, name, flags, Mode::RUSR)?);
        let (mut source, mut offset, mut has_holes) = (tree.read(entry), 0, false);
        while let bytes @ 1.. = source.read(&mut self.buffer)? {
            self.cancellation.check()?;
            let piece = &self.buffer[..bytes];
            // A sparse file stays so.
            if piece == &ZEROS[..bytes] {
                has_holes = true;
            } else {
                self.bytes_allowed =
                    self.bytes_allowed.checked_sub(bytes as u64).ok_or_else(|| {
                        io::Error::other(
                            "its files pass both --max-file-size and half of the node's free disk",
                        )
                    })?;
                file.write_all_at(piece, offset)?;
            }
            offset += bytes as u64;
        }
        if has_holes {
            file.set_len(offset)?;
        }
        fchown(&file, uid, gid)?;
        set_metadata(&file, entry)?;
        self.manifest.add_copy(&entry.path, &key, &rustix::fs::fstat(&file)?)
    }
}

/// Another of its owner's containers could have had it open, and written to it since.
fn take_copy(
    set: &OwnedFd,
    key: &str,
    (parent, name): (BorrowedFd<'_>, &str),
    entry: &Entry,
) -> Option<rustix::fs::Stat> {
    renameat(set, key, parent, name).ok()?;
    let is_same = |stat: &rustix::fs::Stat| {
        let millis = i128::from(stat.st_mtime) * 1000 + i128::from(stat.st_mtime_nsec) / 1_000_000;
        tree::kind(stat).is_file()
            && (i128::from(stat.st_size), millis) == (entry.bytes.into(), entry.modified_ms.into())
            && (stat.st_mode & 0o7777, stat.st_nlink) == (entry.mode, 1)
    };
    let stat = tree::stat(parent, name.as_ref()).ok().filter(is_same);
    if stat.is_none() {
        let _ = tree::remove_in(parent, name.as_ref());
    }
    stat
}
