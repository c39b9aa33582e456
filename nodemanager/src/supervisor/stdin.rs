//! A container's stdin. The supervisor holds the pipe, so no daemon's restart can pass for its end.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use creel_common::wire::{StdinQuery, StdinTaken};

use super::TaskSpec;
use super::control::Reply;
use super::task::{TaskPipe, pipe_for};

/// As much as an account may ask for by default.
const PIPE_BYTES: i32 = 1 << 20;

pub struct Stdin {
    /// It does not block. `None` once it is closed.
    pipe: Option<PipeWriter>,
    pub inode: u64,
    offset: u64,
}

impl Stdin {
    pub fn open(task: &TaskSpec) -> io::Result<(Self, PipeReader)> {
        let TaskPipe { reader, writer } = pipe_for(task)?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        let _ = nix::fcntl::fcntl(&writer, nix::fcntl::FcntlArg::F_SETPIPE_SZ(PIPE_BYTES));
        let inode = rustix::fs::fstat(&writer)?.st_ino;
        Ok((Self { pipe: Some(writer), inode, offset: 0 }, reader))
    }

    /// Takes as much as there is room for, and skips what it has had.
    pub fn write(&mut self, at: StdinQuery, base64: &str) -> Reply {
        let Ok(bytes) = BASE64.decode(base64) else {
            return Reply::Refused("that is not Base64".to_owned());
        };
        if let (Some(pipe), Some(had)) = (&mut self.pipe, self.offset.checked_sub(at.offset)) {
            let new = bytes.get(had as usize..).unwrap_or_default();
            let written = if new.is_empty() { Ok(0) } else { pipe.write(new) };
            self.offset += *written.as_ref().unwrap_or(&0) as u64;
            let is_unread = written.is_err_and(|error| error.kind() == ErrorKind::BrokenPipe);
            if is_unread || at.end && self.offset >= at.offset + bytes.len() as u64 {
                self.pipe = None;
            }
        }
        Reply::Taken(StdinTaken { offset: self.offset, closed: self.pipe.is_none() })
    }
}
