//! Runs the passes of preemption, one at a time. A long one is planned by an errand, and a large plan
//! is carried out over several slices.

use std::collections::VecDeque;

use creel_common::time::{Span, Timestamp};

use super::Scheduler;
use crate::decide::errand::{Errand, Task};
use crate::keys::work::within;
use crate::records::{Eviction, PreemptionPlan};
use crate::state::timers::Timer;

/// A unit of a pass's work takes a fraction of a microsecond, so passes take a tenth of the time or so.
const WORK_PER_MILLISECOND_OF_REST: usize = 500;
const VICTIMS_PER_SLICE: usize = 512;
const TIME_PASSED_OVER: Span = Span::from_secs(600);

#[derive(Default)]
pub struct PreemptionPass {
    stage: Stage,
    /// Something has changed that its plan does not know of.
    is_outdated: bool,
}

#[derive(Default)]
enum Stage {
    #[default]
    Over,
    NeedsErrand,
    Planning {
        is_abandoned: bool,
    },
    Evicting {
        planned_at: Timestamp,
        evictions: VecDeque<Eviction>,
    },
}

impl PreemptionPass {
    pub fn needs_errand(&self) -> bool {
        matches!(self.stage, Stage::NeedsErrand)
    }

    pub fn has_more_to_evict(&self) -> bool {
        matches!(self.stage, Stage::Evicting { .. })
    }

    /// The settings have changed, so nothing more is done by a plan that was made under the old.
    pub fn abandon(&mut self) {
        self.stage = match self.stage {
            Stage::Planning { .. } => Stage::Planning { is_abandoned: true },
            _ => Stage::Over,
        };
    }
}

impl Scheduler {
    pub(super) fn preempt(&mut self, has_changed: bool, now: Timestamp) {
        self.timers.set(Timer::PreemptionPass, None);
        self.preemption_pass.is_outdated |= has_changed;
        if matches!(self.preemption_pass.stage, Stage::Over) {
            self.plan_if_due(now);
        }
        self.evict_some(now);
    }

    fn plan_if_due(&mut self, now: Timestamp) {
        let preemption = &mut self.state.preemption;
        if !preemption.is_possible && preemption.notices.is_empty() {
            return;
        }
        if now < preemption.rests_until {
            return self.timers.set(Timer::PreemptionPass, Some(preemption.rests_until));
        }
        preemption.passed_over.retain(|_, until| *until > now);
        self.preemption_pass.is_outdated = false;
        match within(self.longest_search, || self.plan_preemption(now)) {
            Some(plan) => self.adopt_plan(plan, now),
            None => self.preemption_pass.stage = Stage::NeedsErrand,
        }
    }

    pub(super) fn begin_preemption_pass(&mut self, now: Timestamp) -> Errand {
        let stage = Stage::Planning { is_abandoned: false };
        self.preemption_pass = PreemptionPass { stage, is_outdated: false };
        let mut state = Box::new(self.snapshot());
        state.shares = self.state.shares.clone();
        Errand { task: Task::PlanPreemption, state, now }
    }

    pub(super) fn end_preemption_pass(&mut self, plan: PreemptionPlan, now: Timestamp) {
        if let Stage::Planning { is_abandoned: false } =
            std::mem::take(&mut self.preemption_pass.stage)
        {
            self.adopt_plan(plan, now);
        }
    }

    fn adopt_plan(&mut self, plan: PreemptionPlan, now: Timestamp) {
        let PreemptionPlan { made_at, edition, evictions, work, too_costly } = plan;
        let rests_until = made_at + Span::from_millis((work / WORK_PER_MILLISECOND_OF_REST) as u64);
        self.state.preemption.rests_until = rests_until;
        if let Some(user) = too_costly {
            self.state.preemption.passed_over.insert(user, now + TIME_PASSED_OVER);
            return self.timers.set(Timer::PreemptionPass, Some(rests_until));
        }
        self.spare_others(&evictions, made_at);
        let evictions = self.still_wanted(evictions, edition);
        // First, so that nothing else takes the room of the first victims to go.
        self.hold_room_for(&evictions, now);
        self.preemption_pass.stage =
            Stage::Evicting { planned_at: made_at, evictions: evictions.into() };
    }

    fn evict_some(&mut self, now: Timestamp) {
        let Stage::Evicting { planned_at, evictions } = &mut self.preemption_pass.stage else {
            return;
        };
        let (planned_at, mut evictions, mut victims) = (*planned_at, std::mem::take(evictions), 0);
        while (victims < VICTIMS_PER_SLICE || !self.is_delegating())
            && let Some(eviction) = evictions.pop_front()
        {
            victims += eviction.victims.len();
            self.evict(eviction, planned_at, now);
        }
        if !evictions.is_empty() {
            self.preemption_pass.stage = Stage::Evicting { planned_at, evictions };
            return;
        }
        self.preemption_pass.stage = Stage::Over;
        let preemption = &self.state.preemption;
        let deadlines = preemption.notices.values().map(|notice| notice.deadline);
        let deadlines = deadlines.chain(preemption.passed_over.values().copied());
        let again = self.preemption_pass.is_outdated.then_some(preemption.rests_until);
        let next = deadlines.filter(|it| *it > planned_at).chain(again).min();
        self.timers.set(Timer::PreemptionPass, next);
    }
}
