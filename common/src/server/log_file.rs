//! Reads a container's log, on its node or in the archive. It goes in pieces, so that its size costs no memory.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::stream::{self, Stream};
use nix::dir::Dir;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::{Mode, SFlag, fstatat};
use tokio::io::{AsyncReadExt, AsyncSeekExt};

use crate::model::ids::ContainerId;
use crate::model::usage::LogBytes;
use crate::wire::{LogFile, LogState, LogStream, LogsQuery};

const PIECE_BYTES: usize = 64 << 10;
const MARK: &str = ".truncated";
/// Of the path to a folder in which logs are looked for.
const MAX_FOLDER_BYTES: usize = 512;
const SAFELY: OFlag =
    OFlag::O_NOFOLLOW.union(OFlag::O_NONBLOCK).union(OFlag::O_NOCTTY).union(OFlag::O_CLOEXEC);
const FOLLOW_INTERVAL: Duration = Duration::from_millis(50);

/// A container's folder, under a node's `logs` or the archive.
pub fn folder(root: &Path, id: ContainerId) -> PathBuf {
    root.join(id.app.to_string()).join(id.to_string())
}

/// An empty file, which says that some of the log was dropped.
pub fn truncation_mark(log_dir: &Path, name: impl Display) -> PathBuf {
    log_dir.join(format!("{name}{MARK}"))
}

/// Set in a log's mode, it says the same as that mark, and needs no room on a disk that is full.
pub const TRUNCATION_BIT: u32 = 0o1000;

pub fn state(log_dir: &Path, name: impl Display, is_running: bool) -> LogState {
    let log = log_dir.join(name.to_string()).symlink_metadata();
    match truncation_mark(log_dir, name).symlink_metadata() {
        Ok(_) => LogState::Truncated,
        Err(_) if log.is_ok_and(|it| it.mode() & TRUNCATION_BIT != 0) => LogState::Truncated,
        Err(_) if is_running => LogState::Running,
        Err(_) => LogState::Complete,
    }
}

/// Read from the files, which a container may also write to by name. Sizes of 0 always mean that
/// nothing was written, so there are none where all of a stream was lost, or only other files were.
pub fn sizes(log_dir: &Path) -> Option<LogBytes> {
    let size = |stream: LogStream| {
        let bytes = log_dir.join(stream.as_str()).symlink_metadata().ok()?.len();
        (bytes > 0 || state(log_dir, stream, false) == LogState::Complete).then_some(bytes)
    };
    let sizes = LogBytes { stdout: size(LogStream::Stdout)?, stderr: size(LogStream::Stderr)? };
    let has_other_files = || log_dir.read_dir().is_ok_and(|all| all.take(3).count() > 2);
    (sizes != LogBytes::NONE || !has_other_files()).then_some(sizes)
}

/// Opens a file below a folder that a container can write in. The container must not steer the
/// read to a file that is not its own.
pub fn open(folder: &Path, name: impl Display) -> io::Result<File> {
    let (name, mut file) = (name.to_string(), File::open(folder)?);
    let owner = file.metadata()?.uid();
    for part in name.split('/') {
        if ["", ".", ".."].contains(&part) || part.contains('\0') {
            return Err(io::ErrorKind::NotFound.into());
        }
        file = openat(&file, part, SAFELY, Mode::empty())?.into();
    }
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.uid() != owner {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "it has been replaced by something else",
        ));
    }
    Ok(file)
}

/// Every log in the folder and below it, in order of their names.
pub fn list(log_dir: &Path) -> io::Result<Vec<LogFile>> {
    let (top, mut files) = (File::open(log_dir)?, Vec::new());
    let owner = top.metadata()?.uid();
    add_files(top.into(), "", owner, &mut files)?;
    Ok(without_marks(files))
}

fn add_files(folder: OwnedFd, path: &str, owner: u32, files: &mut Vec<LogFile>) -> io::Result<()> {
    for entry in Dir::from_fd(folder.try_clone()?)?.iter().flatten() {
        let name = entry.file_name().to_str().ok().filter(|it| ![".", ".."].contains(it));
        let found = fstatat(&folder, entry.file_name(), AtFlags::AT_SYMLINK_NOFOLLOW).ok();
        let Some((name, found)) = name.zip(found).filter(|it| it.1.st_uid == owner) else {
            continue;
        };
        let kind = SFlag::from_bits_truncate(found.st_mode) & SFlag::S_IFMT;
        if kind == SFlag::S_IFREG {
            let bytes = found.st_size.unsigned_abs();
            files.push(LogFile { name: format!("{path}{name}"), bytes });
        } else if kind == SFlag::S_IFDIR
            && path.len() + name.len() < MAX_FOLDER_BYTES
            && let Ok(inner) = openat(&folder, name, SAFELY | OFlag::O_DIRECTORY, Mode::empty())
        {
            add_files(inner, &format!("{path}{name}/"), owner, files)?;
        }
    }
    Ok(())
}

/// In order, and with none of the files that only say that another was cut.
pub fn without_marks(mut files: Vec<LogFile>) -> Vec<LogFile> {
    files.sort_unstable();
    let has = |name: &str| files.binary_search_by(|it| it.name.as_str().cmp(name)).is_ok();
    let is_mark = |it: &LogFile| it.bytes == 0 && it.name.strip_suffix(MARK).is_some_and(has);
    files.iter().filter(|it| !is_mark(it)).cloned().collect()
}

/// What is in the log now or, when following, all that is written while `is_running`.
pub async fn read<F: Fn() -> bool>(
    log_dir: PathBuf,
    query: &LogsQuery,
    is_running: F,
) -> io::Result<(LogState, impl Stream<Item = io::Result<Vec<u8>>> + use<F>)> {
    let (name, runs) = (query.name().to_owned(), is_running());
    let opened = tokio::task::spawn_blocking(move || {
        open(&log_dir, &name).map(|file| (state(&log_dir, &name, runs), file))
    });
    let (state, file) = opened.await??;
    let mut file = tokio::fs::File::from_std(file);
    let (length, follow) = (file.metadata().await?.len(), query.follow);
    let offset = query.tail.map_or(0, |tail| length.saturating_sub(tail)).max(query.offset);
    // Following from beyond the end must wait for the log to get there, so the rest is skipped later.
    let start = file.seek(SeekFrom::Start(offset.min(length))).await?;
    let skipped = offset - start;
    let file = file.take(if follow { u64::MAX } else { length - start });

    let pieces = stream::try_unfold(
        (file, skipped, is_running),
        move |(mut file, mut skipped, is_running)| async move {
            loop {
                // Asked before the read, so that nothing written in between is missed.
                let may_grow = follow && is_running();
                let mut piece = Vec::with_capacity(PIECE_BYTES);
                let bytes = file.read_buf(&mut piece).await? as u64;
                piece.drain(..skipped.min(bytes) as usize);
                skipped = skipped.saturating_sub(bytes);
                match (piece.is_empty(), bytes, may_grow) {
                    (false, ..) => return Ok(Some((piece, (file, skipped, is_running)))),
                    (true, 0, false) => return Ok(None),
                    (true, 0, true) => tokio::time::sleep(FOLLOW_INTERVAL).await,
                    (true, ..) => {}
                }
            }
        },
    );
    Ok((state, pieces))
}
