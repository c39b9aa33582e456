//! Reservations and displacements that take too long to plan in a slice. Errands plan them one at a
//! time, for each user in turn, and the requests stay on their wait lists meanwhile.

use std::collections::BTreeSet;

use creel_common::time::Timestamp;

use super::Scheduler;
use super::user_turns::UserTurns;
use crate::decide::errand::Task;
use crate::decide::placement::Basis;
use crate::keys::RequestRef;
use crate::records::{AsOf, Help, PlannedHelp, Plans, Wanted};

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
        errands.turns.push(user, (holder, help));
        errands.all.insert((holder, help));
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
        if wanted.is_empty()
            || *wanted != self.wanted(holder)
            || self.pause(&self.state.apps[&holder.app]).is_some()
            || self.state.reservations.get(holder).is_some()
        {
            return;
        }
        match help {
            PlannedHelp::Reservation(plans) => {
                match plans.and_then(|plans| self.still_to_reserve(holder, &plans, as_of, now)) {
                    Some(plans) => self.hold_for_starved(holder, plans, None, now),
                    None => self.back_off(holder, now),
                }
            }
            PlannedHelp::Displacement(None) => {}
            PlannedHelp::Displacement(Some((_, due, _))) if due > now => {
                self.scan_for_masters_at(due)
            }
            PlannedHelp::Displacement(Some((displacement, _, masters))) => {
                let planned = displacement.plans.iter().map(|(_, plan)| plan.node);
                let mut nodes = planned.chain(displacement.masters.values().flatten().copied());
                if nodes.all(|node| self.state.nodes.is_unchanged_since(node, as_of.edition))
                    && masters.len() == displacement.masters.len()
                    && masters == self.masters_to_restart(&displacement, holder)
                {
                    self.displace(holder, displacement, now);
                }
            }
        }
    }

    /// Masters and other reservations may have come meanwhile, on its nodes or under its limits.
    fn still_to_reserve(
        &self,
        holder: RequestRef,
        plans: &Plans,
        as_of: AsOf,
        now: Timestamp,
    ) -> Option<Plans> {
        let app = &self.state.apps[&holder.app];
        let may_reserve = !plans.is_empty()
            && self.state.reservations.of_app(holder.app).all(|(_, held)| held.is_preempting())
            && self.could_get_under_limits(app, holder)
            && self.block_if(app, holder, true).is_none();
        let basis = Basis::Lasting { avoided: &BTreeSet::new(), now };
        may_reserve.then(|| self.renew_if_quick(holder, basis, plans, as_of))?
    }
}
