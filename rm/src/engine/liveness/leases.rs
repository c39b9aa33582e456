//! Each reply to a node promises not to give it up for a time, its lease, which is `timeouts.node`.
//!
//! Containers go on running on the strength of that, so a promise outlasts a reload that lowers
//! the timeout, and the term that made it. The store has the longest that may still be open.

use std::sync::Weak;
use std::time::{Duration, Instant};

use anyhow::Result;
use creel_common::time::Span;
use parking_lot::Mutex;

use crate::engine::Term;
use crate::store::Store;

const INTERVAL: Duration = Duration::from_millis(100);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

pub struct Leases(Mutex<LeaseLengths>);

struct LeaseLengths {
    /// What is promised now.
    length: Span,
    /// The longest that was promised earlier, and when the last of those ends.
    earlier: (Span, Instant),
}

impl LeaseLengths {
    fn longest(&self, now: Instant) -> Span {
        let (earlier, ends) = self.earlier;
        if now < ends { earlier.max(self.length) } else { self.length }
    }

    fn change(&mut self, length: Span, now: Instant) {
        self.earlier = (self.longest(now), self.earlier.1.max(now + self.length.duration()));
        self.length = length;
    }
}

impl Leases {
    /// For a term that has taken its epoch, so that any other soon makes no more promises.
    pub async fn begin(store: &Store, timeout: Span) -> Result<Self> {
        let (length, now) = (store.longest_node_lease().await?, Instant::now());
        if timeout > length {
            store.set_longest_node_lease(timeout).await?;
        }
        let overlap = Span::from_millis(store.overlap_of_leaders().as_millis() as u64);
        let length = if length == Span::ZERO {
            length
        } else {
            Span::from_millis(length.millis() + overlap.millis())
        };
        let mut promises = LeaseLengths { length, earlier: (length, now) };
        promises.change(timeout, now);
        Ok(Self(Mutex::new(promises)))
    }

    pub fn length(&self) -> Span {
        self.0.lock().length
    }

    /// No node is given up after less silence than this.
    pub fn longest(&self) -> Span {
        self.0.lock().longest(Instant::now())
    }
}

/// Keeps the leases in step with `timeouts.node`, until the term is over. `store` is of its epoch.
pub async fn follow_timeout(term: Weak<Term>, store: Store) {
    let mut stored = store.longest_node_lease().await.ok();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some(term) = term.upgrade() else { return };
        let timeout = term.timeouts.read().node;
        let needed = term.leases.longest().max(timeout);
        if stored != Some(needed) {
            stored = None;
            if let Err(error) = store.set_longest_node_lease(needed).await {
                tracing::warn!("cannot store the length of nodes' leases: {error:#}");
                drop(term);
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                continue;
            }
            stored = Some(needed);
        }
        let mut promises = term.leases.0.lock();
        if promises.length != timeout {
            promises.change(timeout, Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lower_timeout_waits_for_every_longer_promise() {
        let (start, seconds) = (Instant::now(), Span::from_secs);
        let at = |time| start + Duration::from_secs(time);
        let mut promises = LeaseLengths { length: seconds(30), earlier: (Span::ZERO, start) };
        promises.change(seconds(20), at(0));
        promises.change(seconds(2), at(5));
        assert_eq!([29, 30].map(|time| promises.longest(at(time))), [30, 2].map(seconds));
        promises.change(seconds(60), at(40));
        assert_eq!(promises.longest(at(40)), seconds(60));
    }
}
