//! What each account has held on each day, and how much its recent use counts against it.

use std::collections::BTreeMap;

use creel_common::names::UserName;
use creel_common::resources::ResourceSeconds;
use creel_common::time::{Day, Span, Timestamp};

use crate::keys::QueueKey;
use crate::keys::work::charge;
use crate::records::{Account, Totals, UsageReading};
use crate::state::State;
use crate::state::queues::PastShares;

/// Recent use is kept for every queue, so that it is known as soon as one begins to weigh it.
const UNUSED_HALF_LIFE: Span = Span::from_secs(7 * 24 * 3600);
const READINGS_PER_HALF_LIFE: u64 = 64;
const SHORTEST_PERIOD: Span = Span::from_secs(1);
const LONGEST_PERIOD_IF_WEIGHED: Span = Span::from_secs(3600);
/// After a longer outage, the first of these days has all that was held before it.
const MOST_DAYS_AT_ONCE: u64 = 31;

impl State {
    /// Of every application that there has ever been, up to `now`.
    pub fn totals(&self, now: Timestamp) -> BTreeMap<Account, Totals> {
        charge(8 * (self.totals.len() + 2 * self.apps.len()));
        let mut totals = BTreeMap::clone(&self.totals);
        let live = self.apps.values().flat_map(|app| app.record.entries(&app.tally_at(now)));
        live.for_each(|(account, more)| totals.entry(account).or_default().add(&more));
        totals
    }

    pub(crate) fn reading_period(&self) -> Span {
        self.queues.half_lives().min().map_or(Day::LENGTH, |half_life| {
            let period = Span::from_millis(half_life.millis() / READINGS_PER_HALF_LIFE);
            period.clamp(SHORTEST_PERIOD, LONGEST_PERIOD_IF_WEIGHED)
        })
    }

    fn half_life_in(&self, queue: Option<QueueKey>) -> Span {
        queue.and_then(|key| self.queues[key].settings.usage_half_life).unwrap_or(UNUSED_HALF_LIFE)
    }

    /// In order, those at each midnight since the last reading, and at `end`. Nothing may have been
    /// granted, or have ended, since the first of those times.
    pub fn readings_until(&self, end: Timestamp) -> Vec<(Account, UsageReading)> {
        let Some(mut last) = self.usage_readings.read_at else { return Vec::new() };
        let (mut readings, mut latest) = (Vec::new(), BTreeMap::new());
        let first_day = Day(Day::of(end).0.saturating_sub(MOST_DAYS_AT_ONCE));
        while last < end {
            let at = Day::of(last).max(first_day).next().start().min(end);
            for (account, Totals { held, .. }) in self.totals(at) {
                let old = latest.get(&account).or(self.usage_readings.latest.get(&account));
                let old: UsageReading = old.cloned().unwrap_or_default();
                if held != old.ever {
                    let half_life = self.half_life_in(self.queues.find(&account.1));
                    let reading = old.next(held, (at.since(last), at), half_life);
                    latest.insert(account.clone(), reading.clone());
                    readings.push((account, reading));
                }
            }
            last = at;
        }
        readings
    }

    /// For the queues that are weighed by them, and those that weigh their users.
    pub(crate) fn past_shares(&self) -> BTreeMap<QueueKey, PastShares> {
        let is_weighing = |key: &QueueKey| self.queues[*key].settings.usage_half_life.is_some();
        let is_used = self.queues.half_lives().next().is_some();
        let Some(now) = self.usage_readings.read_at.filter(|_| is_used) else {
            return BTreeMap::new();
        };
        let share = |lately: &ResourceSeconds| {
            lately.dominant_share(self.nodes.capacity(), Day::LENGTH.millis()).min(1.0)
        };
        let mut sums = BTreeMap::<QueueKey, (ResourceSeconds, BTreeMap<UserName, f64>)>::new();
        for ((user, path), reading) in &self.usage_readings.latest {
            charge(8);
            let Some(queue) = self.queues.find(path).filter(is_weighing) else { continue };
            let lately = reading.lately_at(now, self.half_life_in(Some(queue)));
            sums.entry(queue).or_default().1.insert(user.clone(), share(&lately));
            self.queues.lineage(queue).for_each(|key| sums.entry(key).or_default().0.add(&lately));
        }
        let shares = |(key, (lately, users)): (QueueKey, (_, BTreeMap<_, _>))| {
            let is_weighed = self.queues[key].parent.as_ref().is_some_and(is_weighing);
            let own = if is_weighed { share(&lately) } else { 0.0 };
            (key, PastShares { own, users: users.into() })
        };
        sums.into_iter().map(shares).collect()
    }
}
