//! Copies one of a container's streams to its log, up to a limit. Past that, only the very end is kept.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::PathBuf;

use creel_common::resources::Resource;
use creel_common::server::log_file::truncation_mark;
use creel_common::wire::LogStream;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;

use super::Job;

const PIECE_BYTES: usize = 64 << 10;
const TAIL_BYTES: usize = 64 << 10;
/// The largest that a pipe can be made holds this many. A stranger that was handed it could write for ever.
const MOST_PIECES_AT_THE_END: usize = 32;

pub struct Output {
    /// `None` once every writer has closed it.
    pipe: Option<PipeReader>,
    log: File,
    mark: PathBuf,
    limit_bytes: u64,
    /// All that has come from the pipe.
    bytes: u64,
    tail: VecDeque<u8>,
    /// Since the last note in the log.
    dropped: u64,
    is_truncated: bool,
}

impl Output {
    /// Returns the end that the container writes to.
    pub fn open(job: &Job, stream: LogStream) -> io::Result<(Self, PipeWriter)> {
        let log = File::options()
            .append(true)
            .create_new(true)
            .mode(0o600)
            .open(job.log_dir.join(stream.as_str()))?;
        let (pipe, writer) = io::pipe()?;
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        if let Some(ids) = &job.run_as {
            // A process that opens /dev/stdout opens the pipe again, as its own account.
            [log.as_fd(), writer.as_fd()]
                .into_iter()
                .try_for_each(|file| fchown(file, Some(ids.uid), Some(ids.gid)))?;
        }
        let (mark, limit_bytes) = (truncation_mark(&job.log_dir, stream), job.limits.log_bytes);
        Ok((
            Self {
                pipe: Some(pipe),
                log,
                mark,
                limit_bytes,
                bytes: 0,
                tail: VecDeque::new(),
                dropped: 0,
                is_truncated: false,
            },
            writer,
        ))
    }

    pub fn pipe(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().map(AsFd::as_fd)
    }

    /// Copies what is waiting, or a piece of it. False if nothing was.
    pub fn pump(&mut self) -> bool {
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
        if !bytes.is_empty()
            && self.dropped > 0
            && self
                .log
                .write_all(
                    format!("\n[creel: {} bytes are dropped here]\n", self.dropped).as_bytes(),
                )
                .is_ok()
        {
            self.dropped = 0;
        }
        while !bytes.is_empty()
            && self.dropped == 0
            && let Ok(written @ 1..) = self.log.write(bytes)
        {
            bytes = &bytes[written..];
        }
        if !bytes.is_empty() {
            self.dropped += bytes.len() as u64;
            self.mark_truncated();
        }
    }

    fn mark_truncated(&mut self) {
        self.is_truncated = true;
        // It follows no link that the container may have put there.
        let _ = File::create_new(&self.mark);
    }

    /// Once the container's processes are gone. False if any of it was dropped.
    pub fn finish(mut self) -> bool {
        (0..MOST_PIECES_AT_THE_END).take_while(|_| self.pump()).for_each(drop);
        let tail = Vec::from(std::mem::take(&mut self.tail));
        self.write(&tail);
        // There may have been no room for the mark either.
        if self.is_truncated {
            self.mark_truncated();
        }
        !self.is_truncated
    }
}
