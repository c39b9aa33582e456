//! What an account had held when it was last read, from which its days and its recent use follow.

use std::f64::consts::LN_2;

use creel_common::resources::ResourceSeconds;
use creel_common::time::{Day, Span, Timestamp};

/// An account that has held nothing more keeps its old one.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct UsageReading {
    pub at: Timestamp,
    pub ever: ResourceSeconds,
    /// On [`Self::day`].
    pub that_day: ResourceSeconds,
    /// What it would hold in a day at its recent rate, a mean in which older use counts for less.
    pub lately: ResourceSeconds,
}

impl UsageReading {
    /// One at midnight belongs to the day that has just ended.
    pub fn day(&self) -> Day {
        Day::of(Timestamp(self.at.0.saturating_sub(1)))
    }

    pub(crate) fn lately_at(&self, now: Timestamp, half_life: Span) -> ResourceSeconds {
        self.lately.times((-decay(now.since(self.at), half_life)).exp())
    }

    /// The next, where all that is new in `ever` was held within `period` before `at`, on one day.
    pub(crate) fn next(
        &self,
        ever: ResourceSeconds,
        (period, at): (Span, Timestamp),
        half_life: Span,
    ) -> Self {
        let mut new = ever.clone();
        new.subtract(&self.ever);
        let weight = -(-decay(period, half_life)).exp_m1();
        let mut lately = self.lately_at(at, half_life);
        lately.add(&new.times(weight * Day::LENGTH.millis() as f64 / period.millis() as f64));
        let mut next = Self { at, ever, that_day: new, lately };
        if next.day() == self.day() {
            next.that_day.add(&self.that_day);
        }
        next
    }
}

fn decay(age: Span, half_life: Span) -> f64 {
    LN_2 * age.millis() as f64 / half_life.millis() as f64
}
