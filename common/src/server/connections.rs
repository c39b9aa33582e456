//! Keeps the number of connections within a limit. Those with no call in progress give way to new ones.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::token_share::{Buffered, LastShare, Shares, acquire_permit};
use crate::text::problem::Problem;

/// One that has just been accepted, or answered, may have a call on its way.
const LEAST_IDLE_TIME: Duration = Duration::from_millis(100);

struct State {
    /// `None` during a call.
    idle_since: Mutex<Option<Instant>>,
    evicted: Notify,
}

pub struct Connections {
    pub limit: usize,
    open: Mutex<Open>,
    /// For the protocol that is not HTTP, whose tokens are its own.
    shares: Shares,
}

/// The two addresses of the connection that a call came on.
#[derive(Debug, Clone, Copy)]
pub struct SocketAddrs {
    pub peer: SocketAddr,
    pub local: SocketAddr,
}

#[derive(Default)]
struct Open {
    states: HashMap<u64, Arc<State>>,
    last_number: u64,
    /// A search that found nobody idle is not repeated for every newcomer.
    next_search: Option<Instant>,
}

pub struct Connection {
    all: Arc<Connections>,
    number: u64,
    state: Arc<State>,
    pub ends: SocketAddrs,
    pub(super) last_share: LastShare,
}

/// A call in progress.
pub struct ActiveCall(Arc<State>);

impl Connections {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, open: Mutex::default(), shares: Shares::default() })
    }

    /// `None` if all that there is room for are busy.
    pub fn admit(self: &Arc<Self>, ends: SocketAddrs) -> Option<Connection> {
        let (mut open, now) = (self.open.lock(), Instant::now());
        if open.states.len() >= self.limit && open.next_search.is_none_or(|time| time <= now) {
            let states = open.states.iter();
            let idle =
                states.filter_map(|(number, state)| Some(((*state.idle_since.lock())?, *number)));
            let mut idle =
                Vec::from_iter(idle.filter(|(since, _)| *since + LEAST_IDLE_TIME <= now));
            idle.sort_unstable();
            open.next_search = idle.is_empty().then(|| now + LEAST_IDLE_TIME / 10);
            // Many at once, which spares the next newcomers this search.
            for (_, number) in idle.into_iter().take(self.limit.div_ceil(16)) {
                open.states.remove(&number).inspect(|state| state.evicted.notify_one());
            }
        }
        (open.states.len() < self.limit).then(|| {
            open.last_number += 1;
            let number = open.last_number;
            let state = Arc::new(State { idle_since: Some(now).into(), evicted: Notify::new() });
            open.states.insert(number, state.clone());
            Connection { all: self.clone(), number, state, ends, last_share: LastShare::default() }
        })
    }
}

impl Connection {
    pub fn begin_call(&self) -> ActiveCall {
        *self.state.idle_since.lock() = None;
        ActiveCall(self.state.clone())
    }

    /// Works on a call of `bytes` within the share of `token`, as HTTP's calls are.
    pub async fn within_share<T>(
        &self,
        token: &str,
        bytes: usize,
        call: impl Future<Output = T>,
    ) -> Result<T, Problem> {
        let slot = self.all.shares.enter(token, &self.last_share, self.all.limit)?;
        let within_share = async {
            let mut buffered = Buffered::new();
            buffered.add(bytes)?;
            acquire_permit(bytes).await;
            Ok(call.await)
        };
        slot.run(within_share).await
    }

    pub async fn evicted(&self) {
        self.state.evicted.notified().await;
    }
}

impl Drop for ActiveCall {
    fn drop(&mut self) {
        *self.0.idle_since.lock() = Some(Instant::now());
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.all.open.lock().states.remove(&self.number);
    }
}
