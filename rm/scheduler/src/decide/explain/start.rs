//! When a waiting request is expected to start.
//!
//! One that holds a reservation has its promise. For any other, the nodes that it may use are taken
//! as one pool, from which those ahead of it in line are served first.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;

use creel_common::launch::LaunchSpec;
use creel_common::lifecycle::WaitReason;
use creel_common::resources::Resources;
use creel_common::sharing::QueueOrder;
use creel_common::time::Timestamp;

use crate::decide::placement::{GrantGroup, Placer};
use crate::keys::RequestRef;
use crate::keys::work::charge;
use crate::records::Forecast;
use crate::state::State;
use crate::state::apps::App;
use crate::state::queues::{QueueBlock, Requester};
use crate::state::reservations::Purpose;
use crate::state::shares::Priority;

/// With more containers on its nodes, the time that those ahead of it will take is left out.
const MOST_CONTAINERS_POOLED: usize = 20_000;
/// One ahead of it that could use none of so many of its nodes is taken to want others.
const NODES_SAMPLED: usize = 16;

/// A request in line, or one that a dry run tries.
pub(super) struct Waiter<'a> {
    pub who: Requester<'a>,
    pub holder: Option<RequestRef>,
    pub priority: Priority,
    /// `None` if its application has tasks already.
    pub turn: Option<Timestamp>,
}

impl State {
    /// `None` where the end of containers is not what it waits for.
    pub(super) fn expected_start(
        &self,
        waiter: &Waiter<'_>,
        group: GrantGroup<'_>,
        reason: WaitReason,
        now: Timestamp,
    ) -> Option<Forecast> {
        use WaitReason::*;
        let held = waiter.holder.and_then(|holder| self.reservations.get(holder));
        match (reason, held.map(|held| held.purpose)) {
            (Scheduling, _) => return Some(Forecast::certain(now)),
            (Reserving, Some(Purpose::Starved(promise))) if promise.start.at > now => {
                return Some(promise.start);
            }
            (Preempting, Some(Purpose::Preempting { deadline, .. })) => {
                let at = deadline.unwrap_or(now).max(now) + LaunchSpec::DEFAULT_STOP_GRACE;
                return Some(Forecast { at, is_guess: true });
            }
            (Busy | GangBusy | StrictLocality | LocalityWait, _) => {}
            (QueueMax | UserMax | Reserved | Reserving, _) => {}
            _ => return None,
        }
        let need = group.need();
        let mut start = Forecast::certain(now);
        for block in self.queues.cap_blocks(waiter.who, &need, true) {
            match block {
                QueueBlock::Cap { cap, .. } if !block.is_lasting() => {
                    start = start.and(self.expected_headroom(waiter.who, &need, &cap, now));
                }
                _ => return None,
            }
        }
        let widens_at = group.members.iter().filter_map(|member| member.widens_at).max();
        let group = group.widened();
        let room = self.soonest_room(&group, waiter.holder, now).map(|(_, room)| room);
        let in_line = self.start_in_line(waiter, &group.members.first()?.placer, &need, now);
        // Room may come sooner where it prefers to be.
        let widened = widens_at.map(|at| Forecast { at, is_guess: true });
        let room = room.into_iter().chain(in_line).reduce(Forecast::and)?;
        Some(widened.into_iter().fold(start.and(room), Forecast::and))
    }

    /// `None` if nobody is ahead of it.
    fn start_in_line(
        &self,
        waiter: &Waiter<'_>,
        placer: &Placer<'_>,
        need: &Resources,
        now: Timestamp,
    ) -> Option<Forecast> {
        let ahead = Some(self.ahead_of(waiter, placer)).filter(|ahead| !ahead.is_empty())?;
        let (mut free, mut ends) = (Resources::NONE, BinaryHeap::new());
        let mut capacity = Resources::NONE;
        for node in self.usable_nodes(placer) {
            if ends.len() > MOST_CONTAINERS_POOLED {
                return Some(Forecast { at: now, is_guess: true });
            }
            free.add(&node.ledger.unheld());
            capacity.add(&node.ledger.unheld());
            for held in self.containers_on(node).filter(|held| !held.is_lasting()) {
                let end = self.expected_end(held.app, held.container, now);
                capacity.add(held.size());
                ends.push(Reverse((end.at, held.size().clone())));
            }
        }
        let ahead = ahead.into_iter().map(|other| {
            let end = self.end_if_granted(&self.apps[&other.app], other.request, now);
            (self.need(other), end.at.since(now))
        });
        let mut at = now;
        let all = ahead.chain([(need.clone(), Default::default())]);
        for (need, run) in all.filter(|(need, _)| capacity.holds(need)) {
            while !free.holds(&need)
                && let Some(Reverse((end, size))) = ends.pop()
            {
                free.add(&size);
                at = at.max(end);
            }
            free.subtract(&need);
            ends.push(Reverse((at + run, need)));
        }
        Some(Forecast { at, is_guess: true })
    }

    /// In order, the next request of each application that goes first and could use its nodes.
    fn ahead_of(&self, waiter: &Waiter<'_>, placer: &Placer<'_>) -> Vec<RequestRef> {
        let sample = Vec::from_iter(self.usable_nodes(placer).take(NODES_SAMPLED));
        let own_app = waiter.holder.map(|holder| holder.app);
        let place = |app: &App| {
            charge(2);
            let (id, requests) = (app.record.id, &self.requests[app.record.id]);
            let reserving = self.reservations.of_app(id).next().map(|(holder, _)| holder.request);
            let urgent = || requests.demands().get(waiter.who.partition)?.most_urgent();
            let other =
                RequestRef { app: id, request: requests.leader(reserving.or_else(urgent)?) };
            let turn = app.partitions.get(waiter.who.partition).and_then(|usage| usage.turn);
            let goes_first = reserving.is_some()
                || Some(id) != own_app
                    && self.pause(app).is_none()
                    && self.goes_before(app, turn, waiter);
            let competes = || {
                let placer = self.placer(app, &self.requests[other]);
                placer.is_some_and(|placer| sample.iter().any(|node| placer.suits(node)))
            };
            (goes_first && Some(other) != waiter.holder && competes()).then_some((
                reserving.is_none(),
                turn,
                other,
            ))
        };
        let mut ahead = Vec::from_iter(self.apps.values().filter_map(place));
        ahead.sort_unstable();
        ahead.into_iter().map(|(.., other)| other).collect()
    }

    /// Between queues, and between applications that both have tasks, it cannot tell, and goes by turns.
    fn goes_before(&self, app: &App, turn: Option<Timestamp>, waiter: &Waiter<'_>) -> bool {
        let is_older = waiter.holder.is_none_or(|holder| app.record.id < holder.app);
        if app.queue == waiter.who.queue {
            match app.priority(&self.queues).in_queue.cmp(&waiter.priority.in_queue) {
                Ordering::Equal
                    if self.queues[app.queue].settings.order != Some(QueueOrder::Fifo) => {}
                Ordering::Equal => return is_older,
                order => return order.is_gt(),
            }
        }
        turn.is_some_and(|turn| waiter.turn.is_none_or(|own| turn < own || turn == own && is_older))
    }
}
