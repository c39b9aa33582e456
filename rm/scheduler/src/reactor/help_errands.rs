//! Reservations and displacements that take too long to plan in a slice. Errands plan them one at a
//! time, for each user in turn, and the requests stay on their wait lists meanwhile.

use std::collections::BTreeSet;

use creel_common::time::Timestamp;

use super::Scheduler;
use super::backfill::REST_AFTER_ERRAND;
use super::displace::SCAN_DELAY;
use super::user_turns::UserTurns;
use crate::decide::errand::Task;
use crate::decide::placement::Basis;
use crate::keys::{ContainerKey, RequestRef};
use crate::records::{AsOf, Displacement, Help, PlannedHelp, RoomToReserve, Wanted};

#[derive(Default)]
pub struct HelpErrands {
    turns: UserTurns<(RequestRef, Help)>,
    /// Those that are queued, and the one under way.
    all: BTreeSet<(RequestRef, Help)>,
    under_way: Option<(RequestRef, Help)>,
}

impl HelpErrands {
    pub fn has(&self, holder: RequestRef, help: Help) -> bool {
        self.all.contains(&(holder, help))
    }

    pub fn has_one_to_begin(&self) -> bool {
        self.under_way.is_none() && !self.turns.order.is_empty()
    }

    pub(super) fn begin(&mut self) -> Option<Task> {
        let user = self.turns.order.pop_front_if(|_| self.under_way.is_none())?;
        self.under_way = self.turns.of(&user).next().copied();
        self.turns.end_turn(&user, 1);
        self.under_way.map(|(holder, help)| Task::PlanHelp { user, holder, help })
    }
}

impl Scheduler {
    pub(super) fn leave_help_to_errand(&mut self, holder: RequestRef, help: Help) {
        let (user, errands) = (&self.state.apps[&holder.app].record.user, &mut self.help_errands);
        if errands.all.insert((holder, help)) {
            errands.turns.push(user, (holder, help));
        }
    }

    pub(super) fn end_help(
        &mut self,
        holder: RequestRef,
        wanted: &Wanted,
        as_of: AsOf,
        help: PlannedHelp,
        now: Timestamp,
    ) {
        let errands = &mut self.help_errands;
        errands.under_way.take().inspect(|it| _ = errands.all.remove(it));
        let is_as_wanted = *wanted == self.wanted(holder);
        // The scan that such a change brought may have passed it over, and no other need follow.
        if matches!(help, PlannedHelp::Displacement(_)) && !(is_as_wanted && as_of == self.as_of())
        {
            self.scan_for_masters_at(now + SCAN_DELAY);
        }
        if wanted.is_empty()
            || !is_as_wanted
            || self.pause(&self.state.apps[&holder.app]).is_some()
            || self.state.reservations.is_bound(holder)
        {
            return;
        }
        match help {
            PlannedHelp::Reservation(room) => {
                match room.map(|room| self.still_to_reserve(holder, room, as_of, now)) {
                    Some(Some(room)) => self.hold_for_starved(holder, room, now),
                    // Only the new plan is stale. The next will tell if the old one is.
                    Some(None) if self.state.reservations.get(holder).is_some() => {}
                    _ => self.give_up_room(holder, now),
                }
                self.rest_promise(holder, REST_AFTER_ERRAND, now);
            }
            PlannedHelp::Displacement(None) => {}
            PlannedHelp::Displacement(Some((_, due, _))) if due > now => {
                self.scan_for_masters_at(due)
            }
            PlannedHelp::Displacement(Some((displacement, _, masters))) => {
                if self.can_still_displace(holder, &displacement, &masters, as_of) {
                    self.displace(holder, displacement, now);
                }
            }
        }
    }

    /// Nothing may have come or gone where the `masters` are, or are to go.
    fn can_still_displace(
        &self,
        holder: RequestRef,
        displacement: &Displacement,
        masters: &[ContainerKey],
        as_of: AsOf,
    ) -> bool {
        let nodes = &self.state.nodes;
        let left = masters.iter().filter_map(|key| Some(self.live_container(*key)?.grant.node));
        let moves =
            BTreeSet::from_iter(left.chain(displacement.masters.values().flatten().copied()));
        masters.len() == displacement.masters.len()
            && masters == self.masters_to_restart(displacement, holder)
            && nodes
                .changes
                .since(as_of.changes)
                .is_some_and(|mut it| !it.any(|it| moves.contains(&it)))
            && displacement
                .plans
                .iter()
                .all(|(_, it)| nodes.is_unchanged_since(it.node, as_of.edition))
    }

    /// Masters and other reservations may have come meanwhile, on its nodes or under its limits.
    fn still_to_reserve(
        &self,
        holder: RequestRef,
        room: RoomToReserve,
        as_of: AsOf,
        now: Timestamp,
    ) -> Option<RoomToReserve> {
        let app = &self.state.apps[&holder.app];
        let mut others = self.state.reservations.of_app(holder.app).filter(|(it, _)| *it != holder);
        let may_reserve = others.all(|(_, held)| held.is_preempting())
            && self.could_get_under_limits(app, holder)
            && match self.block_if(app, holder, true) {
                Some(block) => {
                    room.plans.is_empty() != self.state.reservations.holds_nodes(holder)
                        && block.cap_id().is_some()
                }
                None => !room.plans.is_empty(),
            };
        if !may_reserve || room.plans.is_empty() {
            return may_reserve.then_some(room);
        }
        let basis = Basis::Lasting { holder: Some(holder), by: None, now };
        Some(RoomToReserve {
            plans: self.renew_if_quick(holder, basis, &room.plans, as_of)?,
            ..room
        })
    }
}
