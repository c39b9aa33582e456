//! Adds up waits, use, locality and preemptions, alike for what happened and for a replay.

use std::collections::BTreeMap;

use creel_common::resource_request::LocalityLevel;
use creel_common::resources::{Resource, Resources};
use creel_common::time::{Span, Timestamp};

use super::history::Wish;

/// Those whose use is told.
pub const USED_RESOURCES: [Resource; 3] = [Resource::Cpu, Resource::Memory, Resource::Gpu];
/// A plot has this many points.
const INTERVALS: usize = 120;

/// The mean of something over each interval of the period.
type Series = Vec<f64>;

#[derive(Debug, Clone, PartialEq)]
pub struct Outcome {
    /// By the queue that each application was really in.
    pub queues: BTreeMap<String, QueueOutcome>,
    pub all: QueueOutcome,
    /// For each of [`USED_RESOURCES`].
    pub capacity: [Series; 3],
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct QueueOutcome {
    /// Of each container that was granted. They ascend.
    pub waits: Vec<Span>,
    /// Containers that were still wanted when their applications ended, or the period did.
    pub unserved: u64,
    pub preempted: u64,
    /// Grants whose requests named a place, and those of them that were as close as they asked.
    pub located: u64,
    pub local: u64,
    /// How many containers were waiting.
    pub waiting: Series,
    /// For each of [`USED_RESOURCES`].
    pub used: [Series; 3],
}

impl Outcome {
    /// The part of the cluster's time that `queue` held, of each resource that the cluster had.
    pub fn use_of(&self, queue: &QueueOutcome) -> [Option<f64>; 3] {
        std::array::from_fn(|at| {
            let [used, all] =
                [&queue.used[at], &self.capacity[at]].map(|it| it.iter().sum::<f64>());
            (all > 0.0).then(|| used / all)
        })
    }
}

impl QueueOutcome {
    fn new() -> Self {
        let zeros = || vec![0.0; INTERVALS];
        Self { waiting: zeros(), used: std::array::from_fn(|_| zeros()), ..Self::default() }
    }

    pub fn mean_wait(&self) -> Option<Span> {
        let sum: u64 = self.waits.iter().map(|wait| wait.millis()).sum();
        sum.checked_div(self.waits.len() as u64).map(Span::from_millis)
    }

    /// The wait that `percent` of its containers did not exceed.
    pub fn wait_of(&self, percent: usize) -> Option<Span> {
        self.waits.get((self.waits.len() * percent).div_ceil(100).checked_sub(1)?).copied()
    }
}

#[derive(Clone, Copy)]
pub struct Period {
    pub from: Timestamp,
    pub to: Timestamp,
}

impl Period {
    /// Adds `amount` to the mean for that time, as far as it lies in the period.
    fn spread(self, series: &mut Series, amount: f64, (start, end): (Timestamp, Timestamp)) {
        let length = self.to.since(self.from).millis().max(1) as f64 / INTERVALS as f64;
        let [start, end] =
            [start, end].map(|time| time.min(self.to).since(self.from).millis() as f64 / length);
        for (at, mean) in
            series.iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize)
        {
            *mean += amount * (end.min(at as f64 + 1.0) - start.max(at as f64)).max(0.0);
        }
    }

    fn spread_size(self, each: &mut [Series; 3], size: &Resources, time: (Timestamp, Timestamp)) {
        for (series, resource) in each.iter_mut().zip(&USED_RESOURCES) {
            self.spread(series, size.get(resource) as f64, time);
        }
    }
}

pub struct Tally {
    period: Period,
    outcome: Outcome,
}

impl Tally {
    pub fn new<'a>(period: Period, queues: impl Iterator<Item = &'a String>) -> Self {
        let queues = queues.map(|path| (path.clone(), QueueOutcome::new())).collect();
        let all = QueueOutcome::new();
        Self { period, outcome: Outcome { queues, capacity: all.used.clone(), all } }
    }

    fn count(&mut self, queue: &str, change: impl Fn(&mut QueueOutcome, Period)) {
        let Outcome { queues, all, .. } = &mut self.outcome;
        queues.get_mut(queue).into_iter().chain([all]).for_each(|it| change(it, self.period));
    }

    pub fn offered(&mut self, capacity: &Resources, time: (Timestamp, Timestamp)) {
        self.period.spread_size(&mut self.outcome.capacity, capacity, time);
    }

    /// `wait` is from the ask until the grant.
    pub fn granted(
        &mut self,
        queue: &str,
        wish: &Wish,
        locality: LocalityLevel,
        wait: (Timestamp, Timestamp),
    ) {
        self.count(queue, |it, period| {
            it.waits.push(wait.1.since(wait.0.max(period.from)));
            if let Some(named) = wish.named {
                it.located += 1;
                it.local += u64::from([named, LocalityLevel::Node].contains(&locality));
            }
        });
    }

    pub fn waited(&mut self, queue: &str, containers: u64, time: (Timestamp, Timestamp)) {
        self.count(queue, |it, period| period.spread(&mut it.waiting, containers as f64, time));
    }

    pub fn held(&mut self, queue: &str, size: &Resources, time: (Timestamp, Timestamp)) {
        self.count(queue, |it, period| period.spread_size(&mut it.used, size, time));
    }

    pub fn preempted(&mut self, queue: &str) {
        self.count(queue, |it, _| it.preempted += 1);
    }

    pub fn unserved(&mut self, queue: &str, containers: u64) {
        self.count(queue, |it, _| it.unserved = it.unserved.saturating_add(containers));
    }

    pub fn finish(mut self) -> Outcome {
        let Outcome { queues, all, .. } = &mut self.outcome;
        queues.values_mut().chain([all]).for_each(|it| it.waits.sort_unstable());
        self.outcome
    }
}
