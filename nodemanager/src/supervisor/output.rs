//! Copies one of a container's streams to its log, up to a limit. Past that, only the very end is kept.
//!
//! The container may also write to the log by its name, and is held to the same limit.

use std::collections::VecDeque;
use std::fs::{File, Permissions};
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use creel_common::resources::Resource;
use creel_common::server::log_file::{TRUNCATION_BIT, truncation_mark};
use creel_common::wire::LogStream;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rustix::buffer::spare_capacity;
use rustix::fs::CWD;
use rustix::io::Errno;

use super::{TaskSpec, log_folder};
use crate::storage::tree;

const PIECE_BYTES: usize = 64 << 10;
const TAIL_BYTES: usize = 64 << 10;
/// The largest that a pipe can be made holds this many. A stranger that was handed it could write for ever.
const MOST_PIECES_AT_THE_END: usize = 32;

pub struct Output {
    /// `None` once every writer has closed it.
    pipe: Option<PipeReader>,
    log: Arc<File>,
    log_dir: PathBuf,
    stream: LogStream,
    limit_bytes: u64,
    /// All that has come from the pipe.
    bytes: u64,
    tail: VecDeque<u8>,
    /// Since the last note in the log.
    dropped: u64,
    is_truncated: bool,
    /// What this has put in the log. One that is shorter has been written over.
    written: u64,
    /// The end of what was written by name, if that had to be cut.
    cut_tail: Option<Vec<u8>>,
    next_check: Instant,
}

impl Output {
    /// Returns the end that the container writes to.
    pub fn open(
        task: &TaskSpec,
        stream: LogStream,
        log: Arc<File>,
    ) -> io::Result<(Self, PipeWriter)> {
        let (pipe, writer) = io::pipe()?;
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        if let Some(ids) = &task.run_as {
            // A process that opens /dev/stdout opens the pipe again, as its own account.
            fchown(&writer, Some(ids.uid), Some(ids.gid))?;
        }
        let output = Self {
            pipe: Some(pipe),
            log,
            log_dir: task.log_dir.clone(),
            stream,
            limit_bytes: task.limits.log_bytes,
            bytes: 0,
            tail: VecDeque::new(),
            dropped: 0,
            is_truncated: false,
            written: 0,
            cut_tail: None,
            next_check: Instant::now() + log_folder::INTERVAL,
        };
        Ok((output, writer))
    }

    pub fn pipe(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().map(AsFd::as_fd)
    }

    /// Copies what is waiting, or a piece of it. False if nothing was.
    pub fn pump(&mut self) -> bool {
        if self.next_check <= Instant::now() {
            self.check_log_file();
            self.next_check = Instant::now() + log_folder::INTERVAL;
        }
        // Not zeroed, so that only what is written costs memory.
        let mut piece = Vec::with_capacity(PIECE_BYTES);
        match self.pipe.as_ref().map(|pipe| rustix::io::read(pipe, spare_capacity(&mut piece))) {
            Some(Ok(1..)) => self.keep(&piece),
            Some(Err(Errno::AGAIN | Errno::INTR)) => return false,
            _ => self.pipe = None,
        }
        self.pipe.is_some()
    }

    fn keep(&mut self, piece: &[u8]) {
        let room = self.limit_bytes.saturating_sub(self.bytes).min(piece.len() as u64);
        let (within, beyond) = piece.split_at(room as usize);
        self.bytes += piece.len() as u64;
        self.write(within);
        self.tail.extend(beyond);
        let excess = self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES)).len() as u64;
        if excess > 0 && self.bytes - excess <= self.limit_bytes + TAIL_BYTES as u64 {
            let limit = Resource::Memory.show(self.limit_bytes >> 20);
            let _ = write!(
                self.log,
                "\n[creel: this log has reached the node's --max-log-size of {limit}; its end will follow]"
            );
            self.mark_truncated();
        }
        self.dropped += excess;
    }

    /// A full disk costs the container its output, and not its life.
    fn write(&mut self, mut bytes: &[u8]) {
        if !bytes.is_empty() && self.dropped > 0 {
            let note = format!("\n[creel: {} bytes are dropped here]\n", self.dropped);
            if self.log.write_all(note.as_bytes()).is_ok() {
                self.dropped = 0;
            }
        }
        while !bytes.is_empty()
            && self.dropped == 0
            && let Ok(written @ 1..) = self.log.write(bytes)
        {
            bytes = &bytes[written..];
            self.written += written as u64;
        }
        if !bytes.is_empty() {
            self.dropped += bytes.len() as u64;
            self.mark_truncated();
        }
    }

    /// Notices what the container has done to the log by its name.
    fn check_log_file(&mut self) {
        let Ok(own) = self.log.metadata() else { return };
        let most_bytes = self.limit_bytes + TAIL_BYTES as u64;
        if own.len() > most_bytes {
            self.cut(own.len());
        }
        let name = Path::new(self.stream.as_str());
        let named = self.log_dir.join(name).symlink_metadata().ok();
        let is_replaced = named.as_ref().is_none_or(|named| named.ino() != own.ino());
        if own.len() < self.written || is_replaced && own.len() > 0 {
            self.mark_truncated();
        }
        if is_replaced && named.is_some_and(|named| named.len() > most_bytes) {
            self.mark_truncated();
            let folder = tree::open_folder(CWD, self.log_dir.as_os_str());
            let _ = folder.and_then(|it| log_folder::cut(&it, name, self.limit_bytes));
        }
    }

    /// Cuts a log of `length` back to the limit, and remembers its end.
    fn cut(&mut self, length: u64) {
        self.mark_truncated();
        let start = length.saturating_sub(TAIL_BYTES as u64).max(self.limit_bytes);
        let mut end = vec![0; length.saturating_sub(start) as usize];
        let _ = self.log.read_exact_at(&mut end, start);
        // A writer that does not append carries on where it was, and so leaves a hole.
        let tail = self.cut_tail.get_or_insert_default();
        tail.extend(end.into_iter().skip_while(|byte| *byte == 0));
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        let _ = self.log.set_len(self.limit_bytes.min(length));
    }

    fn mark_truncated(&mut self) {
        self.is_truncated = true;
        // It follows no link that the container may have put there.
        let marked = File::create_new(truncation_mark(&self.log_dir, self.stream));
        if marked.is_err_and(|error| error.kind() != io::ErrorKind::AlreadyExists) {
            let _ = self.log.set_permissions(Permissions::from_mode(0o600 | TRUNCATION_BIT));
        }
    }

    /// Once the container's processes are gone. False if any of it was dropped.
    pub fn finish(mut self) -> bool {
        (0..MOST_PIECES_AT_THE_END).take_while(|_| self.pump()).for_each(drop);
        self.check_log_file();
        if self.cut_tail.is_some() {
            self.cut(self.log.metadata().map_or(self.limit_bytes, |it| it.len()));
            let limit = Resource::Memory.show(self.limit_bytes >> 20);
            let note = format!(
                "\n[creel: output past the node's --max-log-size of {limit} is dropped here]\n"
            );
            let tail = self.cut_tail.take().unwrap_or_default();
            let _ = self.log.write_all(&[note.as_bytes(), &tail].concat());
        }
        let tail = Vec::from(std::mem::take(&mut self.tail));
        self.write(&tail);
        // The container may have removed the mark.
        if self.is_truncated {
            self.mark_truncated();
        }
        !self.is_truncated
    }
}
