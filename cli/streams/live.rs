//! Passes a log on as it is written: to a terminal, or to stderr.

use std::time::Duration;

use creel_common::wire::LogStream;
use creel_common::wire::LogsQuery;
use tokio::time::{Instant, timeout, timeout_at};

use super::reader::Gap;
use super::{Shared, Source, tail};
use crate::console::Origin;

/// A longer line is passed on in pieces, so that memory stays bounded.
const LONGEST_WHOLE_LINE: usize = 1 << 20;
/// A prompt has no ending, so one is waited for only this long.
const TIME_TO_END_A_LINE: Duration = Duration::from_secs(1);
/// Following a log costs more than running a short task. One that ends within this says which logs are empty.
pub const HEAD_START: Duration = Duration::from_millis(100);

/// Where a log goes.
pub enum Destination {
    Screen(Origin),
    /// A service never ends, so in a pipe its lines go between the outputs of tasks.
    BetweenTasks,
}

impl Destination {
    async fn send(&self, shared: &Shared, bytes: Vec<u8>) {
        match self {
            _ if bytes.is_empty() => {}
            Self::Screen(origin) => shared.console.live(origin.clone(), bytes).await,
            Self::BetweenTasks => {
                let _turn = shared.turn.lock().await;
                shared.console.exact(bytes).await
            }
        }
    }
}

pub async fn copy(
    shared: &Shared,
    source: &Source,
    stream: LogStream,
    destination: Destination,
) -> Result<(), Gap> {
    let early = timeout(HEAD_START, source.ending.wait()).await.ok();
    if early.and_then(|end| end.size(stream)) == Some(0) {
        return Ok(());
    }
    // Those that run for long must not keep out those that have ended.
    let _room = tokio::select! {
        biased;
        room = shared.room_to_follow.acquire() => room,
        room = async { source.ending.wait().await; shared.room_to_read.acquire().await } => room,
    };
    let start = match source.tail {
        Some(lines) => tail::offset(
            &shared.client,
            source.id,
            &LogsQuery { stream, ..LogsQuery::default() },
            lines,
        )
        .await
        .map_err(|error| Gap::Unreadable(error.to_string()))?,
        None => 0,
    };
    let mut reader = shared.reader(source, stream).skipping(start).streaming_if(source.is_old);
    let (mut held, mut deadline) = (Vec::new(), None);
    loop {
        let read = match deadline {
            Some(deadline) => timeout_at(deadline, reader.next()).await.ok(),
            None => Some(reader.next().await),
        };
        let ready = match read {
            Some(Ok(Some(piece))) => {
                let ending = piece.iter().rposition(|byte| matches!(byte, b'\n' | b'\r'));
                let ending = ending.map(|at| held.len() + at + 1);
                held.extend(piece);
                match ending {
                    _ if source.is_alone => held.len(),
                    Some(ending) => ending,
                    None if held.len() >= LONGEST_WHOLE_LINE => held.len(),
                    None => 0,
                }
            }
            Some(outcome) => {
                destination.send(shared, held).await;
                return outcome.map(drop);
            }
            None => held.len(),
        };
        if ready > 0 {
            let rest = held.split_off(ready);
            destination.send(shared, std::mem::replace(&mut held, rest)).await;
            deadline = None;
        }
        if !held.is_empty() {
            deadline.get_or_insert_with(|| Instant::now() + TIME_TO_END_A_LINE);
        }
    }
}
