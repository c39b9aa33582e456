//! Reads this process's stdin, and passes it to a job's only task.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use bytes::Bytes;
use creel_client::{Client, retrying};
use creel_common::ids::ContainerId;
use creel_common::problem::Code;
use creel_common::wire::{MAX_FRAME_BYTES, MAX_STDIN_BYTES, StdinQuery};
use nix::sys::signal::{SigSet, Signal};
use tokio::sync::{mpsc, watch};

/// For a task that has to run again.
const MOST_KEPT_BYTES: u64 = 256 << 20;
const PIECES_AT_ONCE: usize = MAX_STDIN_BYTES / MAX_FRAME_BYTES;
const PAUSE_UNTIL_READABLE: Duration = Duration::from_millis(20);

fn own() -> io::Result<File> {
    io::stdin().as_fd().try_clone_to_owned().map(File::from)
}

/// False if it is closed, or is `/dev/null`.
pub fn is_open() -> bool {
    let device = |it: std::fs::Metadata| it.file_type().is_char_device().then(|| it.rdev());
    let null = std::fs::metadata("/dev/null").ok().and_then(device);
    own()
        .and_then(|file| file.metadata())
        .is_ok_and(|found| null.is_none() || device(found) != null)
}

/// Its pieces, from a thread that is never waited for. The channel closes at its end.
pub fn read() -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, pieces) = mpsc::channel(PIECES_AT_ONCE);
    std::thread::spawn(move || {
        // In the background, a read of the terminal then fails, where it would have stopped the job.
        let _ = SigSet::from(Signal::SIGTTIN).thread_block();
        let (mut stdin, mut piece) = (io::stdin(), vec![0; MAX_FRAME_BYTES]);
        let may_pass = |error: &io::Error| {
            matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
                || error.raw_os_error() == Some(nix::libc::EIO) && io::stdin().is_terminal()
        };
        loop {
            let read = match stdin.read(&mut piece) {
                Ok(0) => return,
                Err(error) if may_pass(&error) => {
                    std::thread::sleep(PAUSE_UNTIL_READABLE);
                    continue;
                }
                read => read.map(|bytes| piece[..bytes].to_vec()),
            };
            let has_failed = read.is_err();
            if sender.blocking_send(read).is_err() || has_failed {
                return;
            }
        }
    });
    pieces
}

/// All that has been read, as far as it is kept.
#[derive(Default)]
struct Input {
    /// Nothing is read until a task has started.
    pieces: Option<mpsc::Receiver<io::Result<Vec<u8>>>>,
    /// The latest, and where it begins.
    last: (u64, Bytes),
    /// The first `kept_bytes` of what came before.
    earlier: Option<File>,
    kept_bytes: u64,
}

impl Input {
    /// Some of the bytes from `offset` on, or none at the end. It can be dropped, and loses nothing.
    async fn at(&mut self, offset: u64) -> Result<Bytes> {
        let (start, end) = (self.last.0, self.last.0 + self.last.1.len() as u64);
        if offset < start {
            let why =
                "the task is to run again, but its stdin was too long to keep; send it with --file";
            let earlier =
                self.earlier.as_ref().filter(|_| self.kept_bytes == start).context(why)?;
            let mut bytes = vec![0; MAX_STDIN_BYTES.min((start - offset) as usize)];
            earlier.read_exact_at(&mut bytes, offset)?;
            return Ok(bytes.into());
        }
        if offset < end {
            return Ok(self.last.1.slice((offset - start) as usize..));
        }
        ensure!(offset == end, "something else has written to the task's stdin");
        let mut pieces = Vec::new();
        self.pieces.get_or_insert_with(read).recv_many(&mut pieces, PIECES_AT_ONCE).await;
        let next = pieces
            .into_iter()
            .collect::<io::Result<Vec<_>>>()
            .context("cannot read stdin")?
            .concat();
        // Most tasks run once, so a full disk fails none yet.
        let _ = self.keep_last();
        self.last = (end, next.into());
        Ok(self.last.1.clone())
    }

    fn keep_last(&mut self) -> io::Result<()> {
        let (start, bytes) = &self.last;
        let end = start + bytes.len() as u64;
        if !bytes.is_empty() && self.kept_bytes == *start && end <= MOST_KEPT_BYTES {
            let file = self.earlier.take().map_or_else(tempfile::tempfile, Ok)?;
            self.earlier.insert(file).write_all_at(bytes, *start)?;
            self.kept_bytes = end;
        }
        Ok(())
    }

    /// Returns once the container takes no more.
    async fn send_to(&mut self, client: &Client, id: ContainerId) -> Result<()> {
        let mut offset = 0;
        loop {
            let bytes = self.at(offset).await?;
            let query = StdinQuery { offset, end: bytes.is_empty() };
            match retrying(|| client.write_stdin(id, query, bytes.clone()), |_| ()).await {
                Ok(taken) if !taken.closed => offset = taken.offset,
                Err(error) if error.code() != Some(Code::NotRunning) => {
                    return Err(Error::new(error).context("cannot pass on stdin"));
                }
                _ => return Ok(()),
            }
        }
    }
}

/// Gives each container that starts all of stdin, from its beginning. It returns only if it cannot.
pub async fn pass_on(client: &Client, mut starts: watch::Receiver<Option<ContainerId>>) -> Error {
    let mut input = Input::default();
    loop {
        let latest = *starts.borrow_and_update();
        let send = async {
            if let Some(id) = latest
                && let Err(error) = input.send_to(client, id).await
            {
                return error;
            }
            std::future::pending().await
        };
        tokio::select! {
            error = send => return error,
            Ok(()) = starts.changed() => {}
        }
    }
}
