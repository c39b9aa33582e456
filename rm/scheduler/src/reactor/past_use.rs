//! Reads each account's usage at midnight, and more often where queues weigh it.
//!
//! It needs no timer. Nothing is granted or ends between inputs, so a reading that is taken late,
//! before the next input, is still exact.

use creel_common::time::{Day, Timestamp};

use super::Scheduler;
use crate::records::UsageReading;

impl Scheduler {
    pub(super) fn read_usage(&mut self, now: Timestamp) {
        // On a clock that has been set back, the days begin afresh.
        let last = self.state.usage_readings.read_at.filter(|last| *last <= now + Day::LENGTH);
        let period = self.reading_period();
        let last = match last {
            Some(last) => self.read_usage_since(last, now >= last + period, now),
            None => self.begin_readings(now),
        };
        self.next_usage_reading = (last + period).min(Day::of(last).next().start());
    }

    /// What was held before the first reading belongs to no day.
    fn begin_readings(&mut self, now: Timestamp) -> Timestamp {
        let (totals, mut latest) = (self.totals(now), self.usage_readings.latest.clone());
        for (account, totals) in totals {
            latest
                .insert(account, UsageReading { at: now, ever: totals.held, ..Default::default() });
        }
        self.output.journal.usage_readings.extend(latest.clone());
        self.state.usage_readings.latest = latest;
        self.note_reading(now)
    }

    fn read_usage_since(&mut self, last: Timestamp, is_due: bool, now: Timestamp) -> Timestamp {
        let until = if is_due { now } else { Day::of(now).start() };
        if until <= last {
            return last;
        }
        for (account, reading) in self.readings_until(until) {
            let journal = &mut self.output.journal;
            journal.daily_usage.insert((reading.day(), account.clone()), reading.that_day.clone());
            journal.usage_readings.insert(account.clone(), reading.clone());
            self.state.usage_readings.latest.insert(account, reading);
        }
        self.capacity_changed |= self.state.queues.half_lives().next().is_some();
        self.note_reading(until)
    }

    fn note_reading(&mut self, at: Timestamp) -> Timestamp {
        self.state.usage_readings.read_at = Some(at);
        self.output.journal.usage_read_at = Some(at);
        at
    }
}
