//! Searches that would hold up everyone else, made on a snapshot by another thread.

use creel_common::names::UserName;
use creel_common::time::Timestamp;
use foldhash::HashSet;

use crate::decide::attempt::{Attempt, Shortlists};
use crate::decide::placement::{Basis, GrantGroup, Member, Placer, Shortlist};
use crate::keys::RequestRef;
use crate::keys::work::{Meter, within};
use crate::records::input::{self, ErrandResult};
use crate::records::{AsOf, Finding, Help, PlannedHelp, Plans, Verdict, Wanted};
use crate::state::State;

/// In plain attempts. It goes on to no further request after this, so that its snapshot stays fresh.
const WORK_PER_ERRAND: usize = 100_000;
/// A request does without a reservation or a displacement that takes more to plan.
const WORK_FOR_HELP: usize = 1_000_000;

pub struct Errand {
    pub(crate) task: Task,
    pub(crate) state: Box<State>,
    pub(crate) now: Timestamp,
}

pub(crate) enum Task {
    Search { user: UserName, holders: Vec<RequestRef> },
    PlanHelp { user: UserName, holder: RequestRef, help: Help },
    PlanPreemption,
}

impl Errand {
    /// Whose it is, unless it is for everyone.
    pub fn user(&self) -> Option<&UserName> {
        match &self.task {
            Task::Search { user, .. } | Task::PlanHelp { user, .. } => Some(user),
            Task::PlanPreemption => None,
        }
    }

    /// It may take long. Its result is to be applied to the scheduler that it came from.
    pub fn run(self) -> ErrandResult {
        let Self { task, state, now } = self;
        match task {
            Task::Search { user, holders } => {
                let findings = state.search_in_turn(holders, now);
                ErrandResult::Searches(input::EndErrand { user, as_of: state.as_of(), findings })
            }
            Task::PlanHelp { holder, help, .. } => {
                let (wanted, help) = (state.wanted(holder), state.plan_help(holder, help, now));
                ErrandResult::Help(input::EndHelpErrand {
                    holder,
                    wanted,
                    as_of: state.as_of(),
                    help,
                })
            }
            Task::PlanPreemption => ErrandResult::Preemption(input::EndPreemptionPass {
                plan: state.plan_preemption(now),
            }),
        }
    }
}

impl State {
    fn plan_help(&self, holder: RequestRef, help: Help, now: Timestamp) -> PlannedHelp {
        let waits = !self.wanted(holder).is_empty();
        match help {
            Help::Reservation => {
                let room = || waits.then(|| self.room_to_reserve(holder, now))?;
                PlannedHelp::Reservation(within(WORK_FOR_HELP, room).flatten())
            }
            Help::Displacement => {
                let found = || waits.then(|| self.displacement_for(holder, now))?;
                PlannedHelp::Displacement(within(WORK_FOR_HELP, found).flatten().map(
                    |(it, due)| {
                        let masters = self.masters_to_restart(&it, holder);
                        (it, due, masters)
                    },
                ))
            }
        }
    }

    fn search_in_turn(&self, holders: Vec<RequestRef>, now: Timestamp) -> Vec<Finding> {
        let (meter, mut findings) = (Meter::start(), Vec::new());
        for holder in holders {
            // The next would only find the same room.
            let has_placed = |last: &Finding| matches!(last.verdict, Verdict::Fits(_));
            if meter.attempts() > WORK_PER_ERRAND || findings.last().is_some_and(has_placed) {
                break;
            }
            findings.push(self.search_at_length(holder, now));
        }
        findings
    }

    pub(crate) fn as_of(&self) -> AsOf {
        AsOf { changes: self.nodes.changes.count(), edition: self.nodes.edition() }
    }

    /// Empty if it does not wait.
    pub(crate) fn wanted(&self, holder: RequestRef) -> Wanted {
        if !self.apps.contains_key(&holder.app) || self.requests[holder].waiting.is_none() {
            return Wanted::new();
        }
        let together = self.requests[holder.app].together_with(holder.request);
        together.map(|entry| (entry.key, entry.defined_in, entry.at_once())).collect()
    }

    fn search_at_length(&self, holder: RequestRef, now: Timestamp) -> Finding {
        let wanted = self.wanted(holder);
        if wanted.first().is_none_or(|(leader, ..)| *leader != holder.request) {
            return Finding { holder, wanted, rewakes: 0, verdict: Verdict::Untried, pool: None };
        }
        let app = &self.apps[&holder.app];
        let verdict = match self.attempt(app, holder, Shortlists::new(), now) {
            Attempt::One(plan) => Verdict::Fits(vec![(holder.request, plan)]),
            Attempt::Gang(plans) => Verdict::Fits(plans),
            Attempt::NoRoom(parkings) => {
                let reach = |key| {
                    Some((key, self.placer(app, &self.requests[holder.app][key])?.reach(now)))
                };
                Verdict::NoRoom(parkings.into_iter().filter_map(|(key, _)| reach(key)).collect())
            }
        };
        let constraint = self.requests[holder].terms().hardware.constraint.as_ref();
        let pool = (constraint.filter(|it| !self.nodes.has_pool_for(it)))
            .map(|it| (it.clone(), self.nodes.meeting(it)));
        Finding { holder, wanted, rewakes: self.requests[holder.app].rewakes, verdict, pool }
    }

    /// What an errand's `plans` come to now, on the same `basis`. `None` if the room has gone.
    pub(crate) fn renew(
        &self,
        holder: RequestRef,
        basis: Basis<'_>,
        plans: &Plans,
        as_of: AsOf,
    ) -> Option<Plans> {
        let changed = self.nodes.changes.since(as_of.changes).map(HashSet::from_iter);
        // A loan may have run out with no change to the node.
        let is_lent = |node| self.nodes[node].claims.iter().any(|claim| claim.holder != holder);
        let has_changed =
            |node| changed.as_ref().is_none_or(|changed| changed.contains(&node)) || is_lent(node);
        let app = &self.apps[&holder.app];
        let can_keep_off =
            |_: &Placer<'_>| plans.iter().all(|(_, it)| !self.nodes[it.node].is_in(&app.avoided));
        // It reaches as far as it did. Working that out again is a search too.
        let members = self.requests[holder.app].together_with(holder.request).filter_map(|entry| {
            let own = plans.iter().skip(plans.partition_point(|(key, _)| *key < entry.key));
            let levels = own.take_while(|(key, _)| *key == entry.key).map(|(_, it)| it.locality);
            let (placer, count) = (self.placer_if(app, entry, can_keep_off)?, entry.at_once());
            let (widest, shortlist) = (levels.max()?, Shortlist::new());
            Some(Member { key: entry.key, placer, count, widest, widens_at: None, shortlist })
        });
        GrantGroup::new(self, members.collect()).renew(basis, plans, has_changed)
    }
}
