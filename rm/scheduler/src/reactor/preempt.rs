//! Carries out a plan of preemption: room is held, notice is given, and containers are stopped.

use std::collections::{BTreeMap, BTreeSet};

use creel_common::lifecycle::CompletionReason;
use creel_common::time::{Span, Timestamp};

use super::Scheduler;
use crate::decide::preemption::{Eviction, PreemptionPlan};
use crate::keys::work::Meter;
use crate::keys::{ContainerKey, RequestRef};
use crate::records::{EventBody, EventKind};
use crate::state::Notice;
use crate::state::reservations::Purpose;
use crate::state::timers::Timer;

/// A unit of a pass's work takes a fraction of a microsecond, so passes take a tenth of the time or so.
const WORK_PER_MILLISECOND_OF_REST: usize = 500;
const STEPS_PER_WORK: usize = 4;
const TIME_PASSED_OVER: Span = Span::from_secs(600);

impl Scheduler {
    pub(super) fn preempt(&mut self, now: Timestamp) {
        self.timers.set(Timer::PreemptionPass, None);
        if !self.state.preemption.is_possible && self.state.preemption.notices.is_empty() {
            return;
        }
        if now < self.state.preemption.rests_until {
            self.timers.set(Timer::PreemptionPass, Some(self.state.preemption.rests_until));
            return;
        }
        self.state.preemption.passed_over.retain(|_, until| *until > now);
        let meter = Meter::start();
        let PreemptionPlan { mut claims, evictions, work, too_costly } = self.plan_preemption(now);
        let work = work.max(meter.steps() / STEPS_PER_WORK);
        self.state.preemption.rests_until =
            now + Span::from_millis((work / WORK_PER_MILLISECOND_OF_REST) as u64);
        if let Some(user) = too_costly {
            self.state.preemption.passed_over.insert(user, now + TIME_PASSED_OVER);
            self.timers.set(Timer::PreemptionPass, Some(self.state.preemption.rests_until));
            return;
        }
        let progress = self.evict(evictions, now);
        let purpose = |holder| {
            let (victims, deadline) = progress.get(&holder).copied().unwrap_or_default();
            Purpose::Preempting { victims, deadline }
        };
        // What has not changed is left alone, since holding room wakes its request.
        for holder in self.state.reservations.iter().map(|(holder, _)| holder).collect::<Vec<_>>() {
            match (self.state.reservations.get_mut(holder), claims.get(&holder)) {
                (Some(held), Some(wanted)) if held.is_preempting() && held.claims == *wanted => {
                    held.purpose = purpose(holder);
                    claims.remove(&holder);
                }
                (Some(held), None) if !held.is_preempting() => {}
                _ => drop(self.drop_reservation(holder)),
            }
        }
        for (holder, claims) in claims {
            // Stopping a container can end an attempt, and its requests with it.
            if self.state.requests[holder].waiting.is_some() {
                self.hold_room(holder, purpose(holder), claims, None);
            }
        }
        let deadlines = self.state.preemption.notices.values().map(|notice| notice.deadline);
        let deadlines = deadlines.chain(self.state.preemption.passed_over.values().copied());
        self.timers.set(Timer::PreemptionPass, deadlines.filter(|it| *it > now).min());
    }

    /// Returns how many victims each request has, and the last of their deadlines.
    fn evict(
        &mut self,
        evictions: Vec<Eviction>,
        now: Timestamp,
    ) -> BTreeMap<RequestRef, (usize, Option<Timestamp>)> {
        let (mut progress, mut chosen) =
            (BTreeMap::<RequestRef, (usize, Option<Timestamp>)>::new(), BTreeSet::new());
        for Eviction { holder, victims } in evictions {
            let deadline =
                victims.iter().filter_map(|victim| self.give_notice(*victim, holder, now)).max();
            // Until all can go, stopping some would let nothing run.
            if deadline.is_some_and(|deadline| deadline <= now) {
                victims
                    .iter()
                    .for_each(|victim| self.stop(*victim, CompletionReason::Preempted, now));
            }
            let (count, last) = progress.entry(holder).or_default();
            (*count, *last) = (*count + victims.len(), deadline.max(*last));
            chosen.extend(victims);
        }
        // One whose time has come and that nobody needs is spared, and would get a new notice.
        let apps = &self.state.apps;
        let is_stopping =
            |key: &ContainerKey| apps[&key.app].containers[&key.number].stop.is_some();
        self.state.preemption.notices.retain(|key, notice| {
            notice.deadline > now || chosen.contains(key) || is_stopping(key)
        });
        progress
    }

    /// Returns the deadline, which an earlier notice keeps.
    fn give_notice(
        &mut self,
        key: ContainerKey,
        holder: RequestRef,
        now: Timestamp,
    ) -> Option<Timestamp> {
        if let Some(notice) = self.state.preemption.notices.get(&key) {
            return Some(notice.deadline);
        }
        let claimant = &self.state.queues[self.state.apps[&holder.app].queue].path;
        let request = &self.state.requests[key.app][self.live_container(key)?.request].request;
        let partition = &self.state.requests[holder].terms().partition;
        let detail = if request.terms.partition == *partition {
            format!("its queue is above its guarantee, and queue {claimant} is owed the room")
        } else {
            format!("partition {partition} lent it room, which queue {claimant} needs")
        };
        let deadline = now + self.state.settings.preemption_grace;
        let notice = Notice { deadline, detail: detail.into() };
        self.send_notice(key, CompletionReason::Preempted, &notice);
        self.state.preemption.notices.insert(key, notice);
        Some(deadline)
    }

    pub(super) fn send_notice(
        &mut self,
        key: ContainerKey,
        reason: CompletionReason,
        notice: &Notice,
    ) {
        let (deadline, detail) = (notice.deadline, notice.detail.clone());
        let kind = EventKind::Preempting { reason, deadline, detail };
        self.record_event(key.app, EventBody::Container(key.number, kind));
    }
}
