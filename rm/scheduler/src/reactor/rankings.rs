//! Keeps the rankings of nodes, and says when one is worth using.
//!
//! A request whose ranking would take more than a slice to bring up to date steps out of line. The
//! work is then done a little in each slice, for each user in turn, while other requests are served.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use creel_common::names::UserName;
use creel_common::resource_request::LocalityLevel;
use creel_common::time::{Span, Timestamp};

use super::Scheduler;
use crate::decide::placement::{Placer, Ranking};
use crate::keys::{RequestRef, Shape};
use crate::state::State;
use crate::state::nodes::Rank;
use crate::state::requests::{Parking, Place};

/// In plain attempts: the most that a request spends on ranking while it keeps its turn.
const WORK_IN_TURN: usize = 2048;
/// Nodes change faster than a costly ranking can follow. After a whole pass, it is used for this long as it is.
const TIME_TRUSTED: Span = Span::from_millis(250);
/// Meanwhile each use looks at so many nodes again.
const NODES_PER_TRUSTED_USE: usize = 4;
/// A search passes over about this many nodes in the time that a ranking takes to place one.
const MISSES_PER_NODE_RANKED: usize = 4;
const HARMLESS_MISSES: usize = 32;
/// Those used longest ago make way. An entry takes up to 200 bytes.
const MOST_ENTRIES: usize = 1 << 18;
const MOST_RANKINGS: usize = 512;
const USERS_AT_ONCE: usize = 8;

/// Requests of one shape share a ranking, unless they have maxima.
type Key = (Option<(RequestRef, [Option<u32>; 2])>, Arc<Shape>);

#[derive(Default)]
struct Kept {
    ranking: Ranking,
    last_use: u64,
    trusted_until: Timestamp,
    /// Of a pass that has begun.
    nodes_left: Option<usize>,
    /// The nodes that searches have passed over since it was last up to date.
    misses: usize,
}

#[derive(Default)]
pub struct Rankings {
    kept: BTreeMap<Key, Kept>,
    uses: u64,
    /// The requests that are out of line, by user.
    aside: BTreeMap<UserName, VecDeque<RequestRef>>,
    /// Those users, in the order in which they are served.
    turns: VecDeque<UserName>,
    slices: usize,
}

/// How to find a request its best node anywhere.
pub enum Search {
    Afresh,
    Found(Option<Rank>),
    /// Not in this turn.
    Later,
}

impl Rankings {
    pub fn has_work(&self) -> bool {
        !self.turns.is_empty()
    }

    /// For a change that no node's own shows. Requests that are out of line stay so.
    pub fn forget(&mut self, is_affected: impl Fn(Option<RequestRef>) -> bool) {
        self.kept.retain(|(own, _), _| !is_affected(own.map(|(holder, _)| holder)));
    }

    fn get(&mut self, holder: RequestRef, placer: &Placer<'_>) -> &mut Kept {
        let terms = &placer.request.terms;
        let own = placer.occupancy.map(|_| (holder, [terms.max_per_node, terms.max_per_rack]));
        let key = (own, placer.waiting.shape.clone());
        if !self.kept.contains_key(&key) {
            self.make_way(placer.nodes.count());
        }
        self.uses += 1;
        let kept = self.kept.entry(key).or_default();
        kept.last_use = self.uses;
        kept
    }

    fn make_way(&mut self, nodes: usize) {
        let most = (MOST_ENTRIES / nodes.max(1)).clamp(2 * USERS_AT_ONCE, MOST_RANKINGS);
        if self.kept.len() >= most {
            // One that is being built would never be finished.
            let is_building = |kept: &Kept| kept.nodes_left.is_some() && self.has_work();
            let oldest = self.kept.iter().min_by_key(|(_, it)| (is_building(it), it.last_use));
            oldest.map(|(key, _)| key.clone()).and_then(|key| self.kept.remove(&key));
        }
    }

    /// Also returns the work that it took, or that searching afresh will.
    pub fn search(
        &mut self,
        holder: RequestRef,
        placer: &Placer<'_>,
        now: Timestamp,
    ) -> (Search, usize) {
        match placer.nodes_to_compare() {
            _ if placer.ranks_all() => self.search_by_grade(holder, placer, now),
            1 => self.search_past_maxima(holder, placer),
            _ => (Search::Afresh, placer.nodes_usually_graded() * placer.work_per_node()),
        }
    }

    fn search_by_grade(
        &mut self,
        holder: RequestRef,
        placer: &Placer<'_>,
        now: Timestamp,
    ) -> (Search, usize) {
        let (each, kept) = (placer.work_per_node(), self.get(holder, placer));
        let (ranking, most) = (&mut kept.ranking, (WORK_IN_TURN / each).max(1));
        let is_exact = ranking.backlog(placer) <= most;
        if is_exact || now < kept.trusted_until {
            ranking.take_note(placer);
            let allowed = if is_exact { usize::MAX } else { NODES_PER_TRUSTED_USE.min(most) };
            let (done, best) = (ranking.refresh(placer, allowed), ranking.best(placer));
            kept.nodes_left.take_if(|_| is_exact);
            if is_exact || best.is_some() {
                return (Search::Found(best), done * each);
            }
        }
        // In a full cluster, a request must not lose its turn at the little room that there is.
        match placer.nodes_with_room(most + 1) {
            few if few <= most => (Search::Afresh, few * each),
            _ if now < kept.trusted_until => (Search::Afresh, WORK_IN_TURN),
            _ => (Search::Later, most / MISSES_PER_NODE_RANKED),
        }
    }

    /// It is ranked only once searching afresh has cost as much as that will.
    fn search_past_maxima(&mut self, holder: RequestRef, placer: &Placer<'_>) -> (Search, usize) {
        let misses = placer.nodes_at_maxima();
        if misses <= HARMLESS_MISSES {
            return (Search::Afresh, 0);
        }
        let Kept { ranking, misses: so_far, .. } = self.get(holder, placer);
        *so_far += misses;
        if ranking.backlog(placer) * MISSES_PER_NODE_RANKED > *so_far {
            return (Search::Afresh, misses / HARMLESS_MISSES);
        }
        *so_far = 0;
        ranking.take_note(placer);
        let done = ranking.refresh(placer, usize::MAX);
        (Search::Found(ranking.best(placer)), done / MISSES_PER_NODE_RANKED)
    }

    /// Goes on with a pass. Returns the work done, and whether it is over.
    fn go_on(
        &mut self,
        holder: RequestRef,
        placer: &Placer<'_>,
        budget: usize,
        now: Timestamp,
    ) -> (usize, bool) {
        let (each, kept) = (placer.work_per_node(), self.get(holder, placer));
        if now < kept.trusted_until {
            return (1, true);
        }
        let left = *kept.nodes_left.get_or_insert_with(|| kept.ranking.take_note(placer));
        let wanted = left.min((budget / each).max(1));
        let done = kept.ranking.refresh(placer, wanted);
        kept.nodes_left = Some(left - done).filter(|left| *left > 0 && done == wanted);
        if kept.nodes_left.is_none() {
            kept.trusted_until = now + TIME_TRUSTED;
        }
        (1 + done * each, kept.nodes_left.is_none())
    }
}

impl Scheduler {
    /// For the request that is about to be tried. Also returns the work that it takes.
    pub(super) fn search_for(&mut self, holder: RequestRef, now: Timestamp) -> (Search, usize) {
        let (state, app, entry) =
            (&self.state, &self.state.apps[&holder.app], &self.state.requests[holder]);
        let is_costly = |it: &Placer<'_>| it.occupancy.is_some() || it.nodes_to_compare() > 1;
        let placer = state.placer(app, entry).filter(is_costly);
        let Some(placer) = placer.filter(|_| state.block(app, holder).is_none()) else {
            return (Search::Afresh, 0);
        };
        let is_anywhere =
            || !placer.request.has_locality() || placer.reach(now).widest == LocalityLevel::Any;
        if entry.is_in_gang() || !is_anywhere() {
            let graded = placer.nodes_usually_graded().min(state.nodes.running());
            return (Search::Afresh, graded * placer.work_per_node());
        }
        self.rankings.search(holder, &placer, now)
    }

    pub(super) fn step_aside(&mut self, holder: RequestRef) {
        let State { requests, nodes, apps, .. } = &mut self.state;
        let parking = Parking { places: vec![Place::Ranking], ..Parking::default() };
        requests.repark(holder.app, holder.request, parking, nodes);
        let (user, rankings) = (&apps[&holder.app].record.user, &mut self.rankings);
        if !rankings.aside.contains_key(user) {
            rankings.turns.push_back(user.clone());
        }
        rankings.aside.entry(user.clone()).or_default().push_back(holder);
    }

    /// Spends up to `budget` on one user's requests that are out of line, and wakes those that are done.
    /// Returns what it spent.
    pub(super) fn rank_for_those_aside(&mut self, now: Timestamp, budget: usize) -> usize {
        let Self { state, rankings, .. } = self;
        let served = rankings.turns.len().min(USERS_AT_ONCE);
        let Some(turn) = rankings.slices.checked_rem(served) else { return 0 };
        let (user, mut has_finished_one, mut spent) = (rankings.turns[turn].clone(), false, 0);
        let mut requests = rankings.aside.remove(&user).unwrap_or_default();
        while spent < budget
            && let Some(holder) = requests.front().copied()
        {
            // It may have been changed, or have ended, since.
            let placer = (state.apps.get(&holder.app))
                .and_then(|app| state.placer(app, &state.requests[holder]))
                .filter(|placer| placer.waiting.parking.places.contains(&Place::Ranking));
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
        rankings.slices += 1;
        if has_finished_one {
            rankings.turns.remove(turn);
            rankings.turns.extend((!requests.is_empty()).then(|| user.clone()));
        }
        rankings.aside.extend((!requests.is_empty()).then_some((user, requests)));
        spent
    }
}
