//! Makes a user whose requests are costly wait for their own work, and nobody else wait for it.
//!
//! The fair order is by what is held, so a user who holds nothing and asks for the impossible would
//! stay first in line. Once their searches have wasted part of a slice, they rest until others are served.

use std::collections::{BTreeMap, VecDeque};

use creel_common::ids::AppId;
use creel_common::names::UserName;
use creel_common::time::{Span, Timestamp};
use foldhash::HashMap;

use super::Scheduler;
use crate::keys::work::Meter;

/// Each takes a little work to bring back, and to send away again.
const APPS_WOKEN_AT_ONCE: usize = 64;
/// In plain attempts, as is the next: others have this much before those who rest are tried again.
const WORK_BETWEEN_TURNS: usize = 16_384;
const HARMLESS_PLAN: usize = 64;
/// For each millisecond of plans for reservations, their user goes this long without them, after the first few.
const REST_PER_MILLISECOND: u64 = 200;
const REST_FORGIVEN: Span = Span::from_secs(1);

#[derive(Default)]
pub struct Rests {
    /// In this slice or, for a user who rests, in the one that began it.
    waste: HashMap<UserName, usize>,
    resting: BTreeMap<UserName, VecDeque<AppId>>,
    work_since_turn: usize,
    no_plans_until: BTreeMap<UserName, Timestamp>,
}

impl Scheduler {
    /// Notes work for the application that brought no grant, or far more than a grant takes.
    pub(super) fn note_waste(&mut self, app: AppId, attempts: usize) {
        if attempts > 0 && self.is_delegating() {
            let user = &self.state.apps[&app].record.user;
            *self.rests.waste.entry(user.clone()).or_default() += attempts;
        }
    }

    pub(super) fn is_delegating(&self) -> bool {
        self.longest_search < usize::MAX
    }

    /// Takes the application out of line if its user has wasted too much of this slice.
    pub(super) fn rest_if_due(&mut self, id: AppId) -> bool {
        if self.rests.waste.is_empty() {
            return false;
        }
        let user = &self.state.apps[&id].record.user;
        let is_due = self.rests.waste.get(user).is_some_and(|it| *it > self.longest_search / 2);
        if is_due {
            self.rests.resting.entry(user.clone()).or_default().push_back(id);
            self.state.apps.get_mut(&id).into_iter().for_each(|app| app.is_resting = true);
        }
        is_due
    }

    /// At the end of a slice that has done so much `work`.
    pub(super) fn end_rests(&mut self, work: usize) {
        self.rests.waste.retain(|_, waste| *waste > self.longest_search / 2);
        self.rests.work_since_turn += work;
        if self.rests.resting.is_empty() {
            self.rests.work_since_turn = 0;
        } else if self.next_in_line().is_none() || self.rests.work_since_turn >= WORK_BETWEEN_TURNS
        {
            self.rests.work_since_turn = 0;
            self.rests.waste.clear();
            self.rests.resting.retain(|_, apps| {
                for id in apps.drain(..apps.len().min(APPS_WOKEN_AT_ONCE)) {
                    self.state.apps.get_mut(&id).into_iter().for_each(|app| app.is_resting = false);
                    self.state.requests.touch(id);
                }
                !apps.is_empty()
            });
        }
    }

    pub(super) fn is_anyone_resting(&self) -> bool {
        !self.rests.resting.is_empty()
    }

    /// Whether its user's plans for reservations have been cheap enough lately for another.
    pub(super) fn may_plan_for(&self, app: AppId, now: Timestamp) -> bool {
        let user = self.state.apps.get(&app).map(|app| &app.record.user);
        let until = user.and_then(|user| self.rests.no_plans_until.get(user));
        until.is_none_or(|until| *until <= now + REST_FORGIVEN)
    }

    /// Puts down to the application's user the plans that were made since `meter` was started.
    pub(super) fn note_plans(&mut self, app: AppId, meter: Meter, now: Timestamp) {
        if self.is_delegating() && meter.attempts() > HARMLESS_PLAN {
            let rest = Span::from_millis(meter.attempts() as u64 * REST_PER_MILLISECOND / 1000);
            let user = self.state.apps[&app].record.user.clone();
            self.rests.no_plans_until.retain(|_, until| *until > now);
            let until = self.rests.no_plans_until.entry(user).or_insert(now);
            *until = *until + rest;
        }
    }
}
