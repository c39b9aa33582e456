//! The user who asks for one plain container at a steady pace.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use creel_common::time::Span;
use creel_common::wire::AllocateCall;
use creel_load::{Fleet, GrantChecker};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::caller::App;

const PACE: Duration = Duration::from_millis(5);
/// How long after the last ask the measurement ends, whatever still waits.
const PATIENCE: Duration = Duration::from_secs(1);
/// It keeps its containers, and must leave the other user room.
const MOST_PER_NODE: usize = 16;

pub struct Waits {
    /// For each ask, from when it was due.
    pub millis: Vec<f64>,
    /// Those that still waited at the end. They count with their wait until then.
    pub cut_short: usize,
}

/// It has a thread to itself, so that the work of making heavy calls is not taken for a stall.
pub async fn ask_steadily(app: App, fleet: Arc<Fleet>, window: Duration) -> Result<Waits> {
    let asks = window.div_duration_f64(PACE) as usize;
    ensure!(asks <= fleet.names.len() * MOST_PER_NODE, "give more --nodes or fewer --seconds");
    let (sender, waits) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        // Nobody listens if the trial has failed meanwhile.
        drop(sender.send(runtime.map(|runtime| runtime.block_on(ask(app, fleet, asks)))));
    });
    waits.await??
}

async fn ask(app: App, fleet: Arc<Fleet>, asks: usize) -> Result<Waits> {
    let (mut checker, start) = (GrantChecker::new(fleet, false), Instant::now());
    let due = |ask: usize| start + PACE * ask as u32;
    let waited = |ask| due(ask).elapsed().as_secs_f64() * 1e3;
    let (mut millis, mut asked) = (Vec::new(), 0);
    let asking = async {
        let mut connection = app.connect("allocate").await?;
        while millis.len() < asks {
            if due(millis.len()) > Instant::now() {
                sleep_until(due(millis.len())).await;
            }
            // All that fell due during the last call go in this one.
            let more = (asked..asks).take_while(|ask| due(*ask) <= Instant::now()).count();
            asked += more;
            let call = AllocateCall {
                ack: Some(checker.cursor()),
                wait: Some(Span::from_secs(1)),
                ask: vec![checker.ask_anywhere(more)?],
                ..AllocateCall::default()
            };
            let grants = checker.read(&connection.post(&call).await?)?.grants.len();
            millis.extend((millis.len()..millis.len() + grants).map(waited));
        }
        anyhow::Ok(())
    };
    if let Ok(result) = timeout_at(due(asks) + PATIENCE, asking).await {
        result?;
    }
    let cut_short = asks - millis.len();
    millis.extend((millis.len()..asks).map(waited));
    Ok(Waits { millis, cut_short })
}
