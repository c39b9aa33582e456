//! Reads a container's log in pieces, so that its size costs no memory.

use std::io::{self, SeekFrom};
use std::path::Path;
use std::time::Duration;

use creel_common::wire::LogsQuery;
use futures_util::stream::{self, Stream};
use nix::fcntl::OFlag;
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt};

const PIECE_BYTES: usize = 64 << 10;
const FOLLOW_INTERVAL: Duration = Duration::from_millis(50);

/// What is in the log now or, when following, all that is written while `is_running`.
pub async fn read<F: Fn() -> bool>(
    log_dir: &str,
    query: &LogsQuery,
    is_running: F,
) -> io::Result<impl Stream<Item = io::Result<Vec<u8>>> + use<F>> {
    // The container can write in this directory, and must not steer the read to another file.
    let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    let mut file = File::options()
        .read(true)
        .custom_flags(flags.bits())
        .open(Path::new(log_dir).join(query.stream.as_str()))
        .await?;
    let (length, follow) = (file.metadata().await?.len(), query.follow);
    // Following from beyond the end must wait for the log to get there, so the rest is skipped later.
    let start = file.seek(SeekFrom::Start(query.offset.min(length))).await?;
    let skipped = query.offset - start;
    let file = file.take(if follow { u64::MAX } else { length - start });

    Ok(stream::try_unfold(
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
    ))
}
