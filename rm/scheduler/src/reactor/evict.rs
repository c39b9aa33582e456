//! Carries out a plan of preemption: room is held, notice is given, and containers are stopped.

use std::collections::{BTreeMap, BTreeSet};

use creel_common::lifecycle::CompletionReason;
use creel_common::time::Timestamp;

use super::Scheduler;
use crate::keys::{ContainerKey, RequestRef};
use crate::records::{EventBody, EventKind, Eviction};
use crate::state::Notice;
use crate::state::reservations::{Claims, Purpose};

impl Scheduler {
    /// Leaves out those whose request or whose nodes have changed since they were planned, and one for
    /// each container that its request has been granted meanwhile.
    pub(super) fn still_wanted(&self, mut evictions: Vec<Eviction>, edition: u64) -> Vec<Eviction> {
        let is_as_planned = |node| self.state.nodes.is_unchanged_since(node, edition);
        evictions
            .retain(|it| self.awaits(it) && it.placements.iter().all(|it| is_as_planned(it.0)));
        let (mut planned, mut kept) = (BTreeMap::<RequestRef, u64>::new(), BTreeMap::new());
        evictions.iter().for_each(|it| *planned.entry(it.holder).or_default() += 1);
        evictions.retain(|Eviction { holder, granted, .. }| {
            let (entry, kept) = (&self.state.requests[*holder], kept.entry(*holder).or_insert(0));
            let owed = planned[holder].saturating_sub(entry.granted.saturating_sub(*granted));
            *kept += 1;
            *kept <= owed.min(entry.outstanding())
        });
        evictions
    }

    fn awaits(&self, Eviction { holder, wanted, .. }: &Eviction) -> bool {
        *wanted == self.wanted(*holder) && self.pause(&self.state.apps[&holder.app]).is_none()
    }

    /// Holds the room that `evictions` will free, and no other room for preemption.
    pub(super) fn hold_room_for(&mut self, evictions: &[Eviction], now: Timestamp) {
        let mut planned = BTreeMap::<RequestRef, (Claims, usize, Option<Timestamp>)>::new();
        let (notices, grace) =
            (&self.state.preemption.notices, self.state.settings.preemption_grace);
        for Eviction { holder, placements, victims, .. } in evictions {
            let (claims, count, last) = planned.entry(*holder).or_default();
            for (node, request, parts) in placements {
                claims.entry((*node, *request)).or_default().push(parts.clone());
            }
            let deadline = |key| notices.get(key).map_or(now + grace, |notice| notice.deadline);
            *count += victims.len();
            *last = victims.iter().map(deadline).max().max(*last);
        }
        // What has not changed is left alone, since holding room wakes its request.
        for holder in self.state.reservations.iter().map(|(holder, _)| holder).collect::<Vec<_>>() {
            match (self.state.reservations.get_mut(holder), planned.get(&holder)) {
                (Some(held), Some(&(ref claims, victims, deadline)))
                    if held.is_preempting() && held.claims == *claims =>
                {
                    held.purpose = Purpose::Preempting { victims, deadline };
                    planned.remove(&holder);
                }
                (Some(held), None) if !held.is_preempting() => {}
                _ => drop(self.drop_reservation(holder)),
            }
        }
        for (holder, (claims, victims, deadline)) in planned {
            self.hold_room(holder, Purpose::Preempting { victims, deadline }, claims, None);
        }
    }

    /// One whose time had come and that nobody needs is spared, and would get a new notice.
    pub(super) fn spare_others(&mut self, evictions: &[Eviction], planned_at: Timestamp) {
        let chosen = BTreeSet::from_iter(evictions.iter().flat_map(|it| &it.victims));
        let apps = &self.state.apps;
        let is_stopping =
            |key: &ContainerKey| apps[&key.app].containers[&key.number].stop.is_some();
        self.state.preemption.notices.retain(|key, notice| {
            notice.deadline > planned_at || chosen.contains(key) || is_stopping(key)
        });
    }

    /// Its victims are stopped only if they were still needed once their time had come.
    pub(super) fn evict(&mut self, eviction: Eviction, planned_at: Timestamp, now: Timestamp) {
        if !self.awaits(&eviction) {
            return;
        }
        let Eviction { holder, mut victims, .. } = eviction;
        victims.retain(|key| self.live_container(*key).is_some_and(|it| it.stop.is_none()));
        let deadline = victims.iter().filter_map(|key| self.give_notice(*key, holder, now)).max();
        // Until all can go, stopping some would let nothing run.
        if deadline.is_some_and(|deadline| deadline <= planned_at) {
            victims.into_iter().for_each(|key| self.stop(key, CompletionReason::Preempted, now));
        }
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
