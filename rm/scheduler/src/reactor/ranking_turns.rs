//! A request whose ranking would take more than a slice to bring up to date steps out of line. The
//! work is then done a little in each slice, for each user in turn, while other requests are served.

use std::collections::{BTreeMap, VecDeque};

use creel_common::names::UserName;
use creel_common::time::Timestamp;

use super::Scheduler;
use crate::keys::RequestRef;
use crate::state::State;
use crate::state::requests::{Parking, Place};

pub const USERS_AT_ONCE: usize = 8;

#[derive(Default)]
pub struct RankingTurns {
    /// The requests that are out of line, by user.
    aside: BTreeMap<UserName, VecDeque<RequestRef>>,
    /// Those users, in the order in which they are served.
    users: VecDeque<UserName>,
    slices: usize,
}

impl RankingTurns {
    pub fn is_empty(&self) -> bool {
        self.users.is_empty()
    }
}

impl Scheduler {
    /// `member` is the one of `holder`'s gang, or `holder` itself, whose ranking it waits for.
    pub(super) fn await_ranking(&mut self, holder: RequestRef, member: RequestRef) {
        self.stand_aside(holder);
        let State { requests, nodes, apps, .. } = &mut self.state;
        let parking = Parking { places: vec![Place::Aside], ..Parking::default() };
        requests.repark(member.app, member.request, parking, nodes);
        let (user, turns) = (&apps[&holder.app].record.user, &mut self.ranking_turns);
        if !turns.aside.contains_key(user) {
            turns.users.push_back(user.clone());
        }
        turns.aside.entry(user.clone()).or_default().push_back(member);
    }

    /// Spends up to `budget` on one user's requests that are out of line, and wakes those that are done.
    /// Returns what it spent.
    pub(super) fn rank_for_those_aside(&mut self, now: Timestamp, budget: usize) -> usize {
        let Self { state, rankings, ranking_turns: turns, .. } = self;
        let served = turns.users.len().min(USERS_AT_ONCE);
        let Some(turn) = turns.slices.checked_rem(served) else { return 0 };
        let (user, mut has_finished_one, mut spent) = (turns.users[turn].clone(), false, 0);
        let mut requests = turns.aside.remove(&user).unwrap_or_default();
        while spent < budget
            && let Some(holder) = requests.front().copied()
        {
            // It may have been changed, or have ended, since.
            let placer = (state.apps.get(&holder.app))
                .and_then(|app| state.placer(app, &state.requests[holder]))
                .filter(|placer| placer.waiting.parking.places.contains(&Place::Aside));
            let (work, is_over) =
                placer.map_or((1, true), |it| rankings.go_on(holder, &it, budget - spent, now));
            spent += work;
            if is_over {
                if placer.is_some() {
                    state.requests.wake_if_waiting(holder.app, holder.request);
                }
                requests.pop_front();
                has_finished_one = true;
            }
        }
        turns.slices += 1;
        if has_finished_one {
            turns.users.remove(turn);
            turns.users.extend((!requests.is_empty()).then(|| user.clone()));
        }
        turns.aside.extend((!requests.is_empty()).then_some((user, requests)));
        spent
    }
}
