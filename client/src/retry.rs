//! Repeats calls through an outage.

use std::time::Duration;

use crate::Error;

/// The pauses between tries of one call.
#[derive(Debug, Default)]
pub struct Backoff {
    pauses: u32,
}

impl Backoff {
    /// Whether there has been no pause yet, so that an outage is news.
    pub fn is_fresh(&self) -> bool {
        self.pauses == 0
    }

    /// It doubles from 25 ms to 800 ms, less a random part, so that callers do not return all at once.
    pub async fn pause(&mut self) {
        let longest = Duration::from_millis(25 << self.pauses.min(5));
        self.pauses = self.pauses.saturating_add(1);
        tokio::time::sleep(longest.mul_f64(1.0 - fastrand::f64() / 2.0)).await;
    }
}

/// Repeats `call`, which must be safe to repeat, for as long as it fails in a way that may
/// pass: no outage is too long. `on_outage` gets the first such failure.
pub async fn retrying<T, Call: Future<Output = Result<T, Error>>>(
    mut call: impl FnMut() -> Call,
    on_outage: impl Fn(&Error),
) -> Result<T, Error> {
    let mut backoff = Backoff::default();
    loop {
        match call().await {
            Err(error) if error.is_transient() => {
                if backoff.is_fresh() {
                    on_outage(&error);
                }
                backoff.pause().await;
            }
            result => return result,
        }
    }
}
