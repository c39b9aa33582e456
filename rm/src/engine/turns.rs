//! Shares the engine's time between callers, so that one whose commands are slow waits for itself.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use creel_common::server::CallerName;

struct Lane<T> {
    waiting: VecDeque<T>,
    /// What its commands have taken. Time in which it sent none earns it nothing.
    used: Duration,
}

/// Each caller's commands go in order, and the caller that has had least goes next.
pub struct Turns<T> {
    lanes: HashMap<CallerName, Lane<T>>,
    /// Those with a command waiting.
    order: BTreeSet<(Duration, CallerName)>,
    /// What the caller that went last had used by then.
    level: Duration,
    waiting: usize,
}

impl<T> Turns<T> {
    pub fn new() -> Self {
        Self { lanes: HashMap::new(), order: BTreeSet::new(), level: Duration::ZERO, waiting: 0 }
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn push(&mut self, caller: CallerName, command: T) {
        if self.lanes.len() == self.lanes.capacity() {
            self.lanes.retain(|_, lane| !lane.waiting.is_empty() || lane.used > self.level);
            self.lanes.reserve(self.lanes.len() + 1);
        }
        let idle = || Lane { waiting: VecDeque::new(), used: Duration::ZERO };
        let lane = self.lanes.entry(caller.clone()).or_insert_with(idle);
        if lane.waiting.is_empty() {
            lane.used = lane.used.max(self.level);
            self.order.insert((lane.used, caller));
        }
        lane.waiting.push_back(command);
        self.waiting += 1;
    }

    /// Has `run` carry out the next command, and say how long that took. False if there is none.
    pub fn serve(&mut self, run: impl FnOnce(T) -> Duration) -> bool {
        let Some((used, caller)) = self.order.pop_first() else { return false };
        let Some(lane) = self.lanes.get_mut(&caller) else { return false };
        self.level = used;
        self.waiting -= 1;
        lane.used += lane.waiting.pop_front().map_or(Duration::ZERO, run);
        if !lane.waiting.is_empty() {
            self.order.insert((lane.used, caller));
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_caller_waits_for_itself_and_idleness_earns_nothing() {
        let mut turns = Turns::new();
        let mut order_after = |commands: &[(&'static str, u64, usize)]| {
            for (name, millis, count) in commands {
                (0..*count).for_each(|_| turns.push((*name).into(), (*name, *millis)));
            }
            let mut order = String::new();
            while turns.serve(|(name, millis)| {
                order += name;
                Duration::from_millis(millis)
            }) {}
            order
        };
        assert_eq!(order_after(&[("S", 3, 3), ("q", 1, 7)]), "SqqqSqqqSq");
        assert_eq!(order_after(&[("S", 100, 3)]), "SSS");
        assert_eq!(order_after(&[("S", 100, 2), ("q", 40, 5)]), "qqqSqqS");
    }
}
