//! Counts the work that a thread does, and cuts short what is given only so much.
//!
//! Whatever costs more with a larger cluster or a larger ask calls [`charge`] where the cost arises,
//! so no caller has to guess. A step is about what it takes to look at one node.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// Budgets are in attempts to place a plain container, which take about a microsecond each.
pub const STEPS_PER_ATTEMPT: usize = 16;

thread_local! {
    static SPENT: Cell<usize> = const { Cell::new(0) };
    static LIMIT: Cell<usize> = const { Cell::new(usize::MAX) };
}

struct OverLimit;

#[inline]
pub fn charge(steps: usize) {
    SPENT.set(SPENT.get() + steps);
    if SPENT.get() > LIMIT.get() {
        give_up();
    }
}

#[cold]
fn give_up() -> ! {
    resume_unwind(Box::new(OverLimit))
}

/// Tells how much this thread has done since it was started.
#[derive(Clone, Copy)]
pub struct Meter(usize);

impl Meter {
    pub fn start() -> Self {
        Self(SPENT.get())
    }

    pub fn steps(self) -> usize {
        SPENT.get() - self.0
    }

    pub fn attempts(self) -> usize {
        self.steps() / STEPS_PER_ATTEMPT
    }
}

/// `None` if `look` takes more than so many `attempts`. It is then dropped at whatever point it has
/// reached, so it must change nothing that outlives it.
pub fn within<T>(attempts: usize, look: impl FnOnce() -> T) -> Option<T> {
    let own = SPENT.get().saturating_add(attempts.saturating_mul(STEPS_PER_ATTEMPT));
    let outer = LIMIT.replace(own.min(LIMIT.get()));
    let outcome = catch_unwind(AssertUnwindSafe(look));
    LIMIT.set(outer);
    match outcome {
        Ok(seen) => Some(seen),
        Err(cause) if cause.is::<OverLimit>() && SPENT.get() <= outer => None,
        Err(cause) => resume_unwind(cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_ends_the_work() {
        let spend = |attempts| (0..attempts).for_each(|_| charge(STEPS_PER_ATTEMPT));
        let meter = Meter::start();
        assert_eq!(within(10, || spend(10)), Some(()));
        assert_eq!(within(10, || spend(1000)), None);
        assert_eq!(meter.attempts(), 21);
        assert_eq!(within(10, || within(2, || spend(5))), Some(None));
        assert_eq!(within(2, || within(10, || spend(5))), None);
        spend(1000);
    }
}
