//! A request whose ranking would take more than a slice to bring up to date steps out of line. The
//! work is then done a little in each slice, for each user in turn, while other requests are served.

use creel_common::time::Timestamp;

use super::Scheduler;
use super::user_turns::UserTurns;
use crate::keys::RequestRef;
use crate::state::State;
use crate::state::requests::{Parking, Place};

pub const USERS_AT_ONCE: usize = 8;

#[derive(Default)]
pub struct RankingTurns {
    /// The requests that are out of line.
    aside: UserTurns<RequestRef>,
    slices: usize,
}

impl RankingTurns {
    pub fn is_empty(&self) -> bool {
        self.aside.order.is_empty()
    }
}

impl Scheduler {
    /// `member` is the one of `holder`'s gang, or `holder` itself, whose ranking it waits for.
    pub(super) fn await_ranking(&mut self, holder: RequestRef, member: RequestRef) {
        self.stand_aside(holder);
        let State { requests, nodes, apps, .. } = &mut self.state;
        let parking = Parking { places: vec![Place::Aside], ..Parking::default() };
        requests.repark(member.app, member.request, parking, nodes);
        self.ranking_turns.aside.push(&apps[&holder.app].record.user, member);
    }

    /// Spends up to `budget` on one user's requests that are out of line, and wakes those that are done.
    /// Returns what it spent.
    pub(super) fn rank_for_those_aside(&mut self, now: Timestamp, budget: usize) -> usize {
        let Self { state, rankings, ranking_turns: turns, .. } = self;
        let served = turns.aside.order.len().min(USERS_AT_ONCE);
        let Some(turn) = turns.slices.checked_rem(served) else { return 0 };
        let (user, mut finished, mut spent) = (turns.aside.order[turn].clone(), 0, 0);
        while spent < budget
            && let Some(holder) = turns.aside.of(&user).nth(finished).copied()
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
                finished += 1;
            }
        }
        turns.slices += 1;
        if finished > 0 {
            turns.aside.order.remove(turn);
            turns.aside.end_turn(&user, finished);
        }
        spent
    }
}
