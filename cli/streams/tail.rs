//! Finds where the last lines of a log begin, without reading all of a long one.

use std::collections::VecDeque;

use creel_client::{Client, Error};
use creel_common::ids::ContainerId;
use creel_common::wire::LogsQuery;

const STEP_BYTES: u64 = 1 << 20;

/// The offset of the last `lines` lines. An unfinished line counts as one.
pub async fn offset(
    client: &Client,
    id: ContainerId,
    log: &LogsQuery,
    lines: usize,
) -> Result<u64, Error> {
    let from = |offset| LogsQuery { offset, follow: false, ..log.clone() };
    // The API gives no size, but a search for the end takes few calls, of a byte each.
    let (mut within, mut beyond) = (0, None);
    while beyond.is_none_or(|beyond| beyond - within > STEP_BYTES) {
        let guess = beyond.map_or(within * 2 + STEP_BYTES, |beyond| within.midpoint(beyond));
        let last_byte = LogsQuery { tail: Some(1), ..from(guess) };
        if client.logs(id, &last_byte).await?.bytes().await?.is_empty() {
            beyond = Some(guess);
        } else {
            within = guess;
        }
    }
    let mut reach = STEP_BYTES;
    loop {
        let start = within.saturating_sub(reach);
        let mut log = client.logs(id, &from(start)).await?;
        // Where lines begin, and at last where the log ends.
        let (mut bounds, mut end) = (VecDeque::from_iter((start == 0).then_some(0)), start);
        while let Some(piece) = log.next_piece().await? {
            let newlines = piece.iter().zip(end + 1..).filter(|(byte, _)| **byte == b'\n');
            bounds.extend(newlines.map(|(_, after)| after));
            bounds.drain(..bounds.len().saturating_sub(lines.saturating_add(1)));
            end += piece.len() as u64;
        }
        if bounds.back() != Some(&end) {
            bounds.push_back(end);
        }
        match bounds.iter().rev().nth(lines) {
            Some(offset) => return Ok(*offset),
            None if start == 0 => return Ok(0),
            None => reach = reach.saturating_mul(4),
        }
    }
}
