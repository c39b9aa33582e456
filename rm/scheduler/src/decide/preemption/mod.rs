//! Decides which containers must go so that guarantees are kept, and who gets their room.
//!
//! Each pass plans from nothing, and takes containers that already have notice to be the cheapest.
//! So a container is stopped only if, at its deadline, a request that still waits would run for it.
//!
//! It comes to rest because a request preempts only within its queue's guarantee, and only
//! containers that are beyond theirs: what was preempted cannot preempt its way back.

mod ledger;
mod ranking;
mod search;
mod victims;

use std::collections::{BTreeMap, BTreeSet};

use creel_common::ids::AppId;
use creel_common::names::UserName;
use creel_common::resources::Resources;
use creel_common::sharing::Partition;
use creel_common::time::Timestamp;

use crate::keys::work::{Meter, STEPS_PER_ATTEMPT, within};
use crate::keys::{RequestKey, RequestRef};
use crate::records::{Eviction, PreemptionPlan};
use crate::state::State;
use crate::state::apps::App;
use crate::state::requests::Occupancy;
use crate::state::shares::{AppShare, ShareTree};
use ledger::PreemptionLedger;
use ranking::{Ranking, Within};
use search::Search;

/// A unit of a pass's work is a look at one container.
const STEPS_PER_WORK: usize = 4;
/// A pass stops after so much work, or so many containers placed. The rest wait for the next.
const MOST_WORK: usize = 8_000_000;
const MOST_PLACEMENTS: usize = 10_000;
/// In plain attempts: the most that fitting one user's requests to nodes may take of a pass.
const MOST_WORK_PER_USER: usize = 1_000_000;
/// An application's further requests are not tried after this many have found no victims.
const MOST_FAILURES: usize = 256;

impl PreemptionPlan {
    /// Whom each grant is for.
    fn served(&self) -> impl Iterator<Item = RequestRef> {
        self.evictions.iter().map(|eviction| eviction.holder)
    }
}

/// An application that may be owed room, and how far the pass has got with it.
struct StarvedApp<'a> {
    app: &'a App,
    requests: Box<dyn Iterator<Item = RequestKey> + 'a>,
    /// With how many more grants it wants.
    current: Option<(RequestKey, u64)>,
    occupancies: BTreeMap<RequestKey, Occupancy>,
    allocated: Resources,
    failures: usize,
}

impl State {
    pub(crate) fn plan_preemption(&self, now: Timestamp) -> PreemptionPlan {
        let mut plan = PreemptionPlan {
            made_at: now,
            edition: self.nodes.edition(),
            ..PreemptionPlan::default()
        };
        let meter = Meter::start();
        for partition in self.shares.keys() {
            let mut best = self.plan_partition(partition, None, now);
            plan.work += best.work;
            if best.too_costly.is_some() {
                (plan.too_costly, plan.evictions) = (best.too_costly, Vec::new());
                break;
            }
            for scope in [Within::Queue, Within::User] {
                let mut victims = best.evictions.iter().flat_map(|it| &it.victims).peekable();
                if victims.peek().is_none() {
                    break;
                }
                plan.work += self.apps.len();
                let Some(ranking) = Ranking::new(self, scope, victims.copied()) else { continue };
                let ranked = self.plan_partition(partition, Some(ranking), now);
                plan.work += ranked.work;
                if ranked.too_costly.is_none() && ranked.served().eq(best.served()) {
                    best = ranked;
                }
            }
            plan.evictions.append(&mut best.evictions);
        }
        plan.work = plan.work.max(meter.steps() / STEPS_PER_WORK);
        plan
    }

    /// Serves the starved applications in fair order, on a copy of the share tree.
    fn plan_partition<'a>(
        &'a self,
        partition: &'a Partition,
        ranking: Option<Ranking<'a>>,
        now: Timestamp,
    ) -> PreemptionPlan {
        let mut plan = PreemptionPlan { work: self.apps.len(), ..PreemptionPlan::default() };
        let ledger = PreemptionLedger::new(self, partition, ranking);
        let mut starved_apps: BTreeMap<AppId, StarvedApp<'_>> = self
            .apps
            .values()
            .filter_map(|app| Some((app.record.id, self.starved(app, &ledger)?)))
            .collect();
        if starved_apps.is_empty() {
            return plan;
        }
        let (mut line, mut search) = (self.shares[partition].clone(), Search::new(ledger, now));
        let enter = |line: &mut ShareTree, id: AppId, starved: Option<&mut StarvedApp<'_>>| {
            let Some((key, app_share)) = self.app_share(&self.apps[&id], partition) else { return };
            let Some(starved) = starved else { return line.update(key, &app_share, None) };
            let need = starved.next(self).map(|key| self.requests[id].need(key));
            line.update(
                key,
                &AppShare { allocated: &starved.allocated, turn: None, ..app_share },
                need,
            );
        };
        // Whoever happens to be in line must not bend the order, or passes would undo each other.
        while let Some(id) = line.next_app() {
            enter(&mut line, id, None);
        }
        starved_apps.iter_mut().for_each(|(id, starved)| enter(&mut line, *id, Some(starved)));
        let mut steps_by_user = BTreeMap::<&UserName, usize>::new();
        while let Some(id) = line.next_app()
            && search.work < MOST_WORK
            && search.placed < MOST_PLACEMENTS
        {
            if let Some(starved) = starved_apps.get_mut(&id) {
                let (user, meter) = (&self.apps[&id].record.user, Meter::start());
                let steps = steps_by_user.entry(user).or_default();
                // Looking over the cluster's containers falls to whoever is first, and is not their doing.
                let (looked, most) = (search.work, MOST_WORK * STEPS_PER_WORK / STEPS_PER_ATTEMPT);
                let served = within(MOST_WORK_PER_USER + most, || {
                    plan.evictions.extend(starved.serve(self, &mut search))
                });
                *steps += meter.steps() - (search.work - looked) * STEPS_PER_WORK;
                if served.is_none() || *steps / STEPS_PER_ATTEMPT > MOST_WORK_PER_USER {
                    return PreemptionPlan { too_costly: Some(user.clone()), ..plan };
                }
            }
            enter(&mut line, id, starved_apps.get_mut(&id));
        }
        plan.work += search.work;
        plan
    }

    fn starved<'a>(
        &'a self,
        app: &'a App,
        ledger: &PreemptionLedger<'_>,
    ) -> Option<StarvedApp<'a>> {
        let requests = &self.requests[app.record.id];
        let demand =
            requests.demands().get(ledger.partition).filter(|demand| !demand.parked.is_empty())?;
        let may_be_owed = ledger.has_borrowers
            || demand.sizes.keys().any(|size| !ledger.entitled(app.queue, size).is_empty());
        if !may_be_owed
            || self.pause(app).is_some()
            || self.preemption.passed_over.contains_key(&app.record.user)
            || self.queues[app.queue].settings.preempt == Some(false)
        {
            return None;
        }
        let mut gangs = BTreeSet::new();
        let leaders = demand.parked.iter().map(|urgency| requests.leader(urgency.key));
        Some(StarvedApp {
            app,
            requests: Box::new(
                leaders.filter(move |key| !requests[*key].is_in_gang() || gangs.insert(*key)),
            ),
            current: None,
            occupancies: BTreeMap::new(),
            allocated: app.partitions.get(ledger.partition)?.allocated.clone(),
            failures: 0,
        })
    }
}

impl<'a> StarvedApp<'a> {
    fn next(&mut self, state: &State) -> Option<RequestKey> {
        let requests = &state.requests[self.app.record.id];
        if self.current.is_none() && self.failures < MOST_FAILURES {
            let grants = |key: RequestKey| {
                if requests[key].is_in_gang() { 1 } else { requests[key].outstanding() }
            };
            self.current = self.requests.next().map(|key| (key, grants(key)));
            self.occupancies.clear();
        }
        self.current.map(|(key, _)| key)
    }

    /// Finds room for the next grant of its current request, or gives that request up.
    fn serve(&mut self, state: &'a State, search: &mut Search<'a>) -> Option<Eviction> {
        let (key, wanted) = self.current.take()?;
        let holder = RequestRef { app: self.app.record.id, request: key };
        let Some(eviction) = search.make_room(self.app, holder, &mut self.occupancies) else {
            self.failures += 1;
            return None;
        };
        self.allocated.add(&state.requests[holder.app].need(key));
        self.current = (wanted > 1).then_some((key, wanted - 1));
        Some(eviction)
    }
}
