//! Works out, from what an application asked and was granted, the steps that its master takes in a replay.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use creel_common::lifecycle::CompletionReason;
use creel_common::names::HostName;
use creel_common::time::{Span, Timestamp};

use super::history::{AppHistory, Revision, Wish};
use super::tally::{Period, Tally};
use super::tasks::{Asked, Task, join_tries, match_asks};
use crate::keys::RequestKey;
use crate::records::PastApp;

/// What ran at the period's start is put back in its place, and all else begins this much later.
pub const MOMENT: Span = Span::from_millis(1);

pub struct Workload {
    pub app: PastApp,
    pub submit_at: Timestamp,
    /// Present where the resource manager starts the master.
    pub master: Option<Arc<Wish>>,
    /// When the master really started. Its steps keep their distance from that.
    pub began_at: Option<Timestamp>,
    /// In order of time.
    pub steps: VecDeque<Step>,
    /// From its last step or task until its end. `None` for one that outlasted the period.
    pub tail: Option<Span>,
    pub mean_run: Option<Span>,
}

/// A change to one request.
pub struct Step {
    pub at: Timestamp,
    pub key: RequestKey,
    pub wish: Option<Arc<Wish>>,
    pub tasks: Vec<Task>,
    /// How many more it wants from now on, which it was never granted.
    pub unserved: u64,
    /// With the application's end, or the period's: how many it then still wanted.
    pub gives_up: u64,
    /// It is served before the next step is taken.
    pub is_alone: bool,
}

impl Step {
    fn new(at: Timestamp, key: RequestKey) -> Self {
        Self { at, key, wish: None, tasks: Vec::new(), unserved: 0, gives_up: 0, is_alone: false }
    }
}

impl Workload {
    /// It also adds what happened to `tally`. `None` for an application that asked for nothing.
    pub fn of(history: AppHistory, period: Period, tally: &mut Tally) -> Option<Self> {
        let AppHistory { app, revisions, runs } = history;
        let mut revisions = Vec::from_iter(revisions.into_values());
        let mut master = revisions.first()?.wish.clone().filter(|wish| wish.is_master);
        let master_key = master.as_ref().map(|_| revisions[0].key);
        let began_at = match master {
            Some(_) => runs.values().find(|run| run.wish.is_master).map(|run| run.granted_at),
            None => Some(app.submitted_at),
        };
        let (mut asked, unserved) = match_asks(&mut revisions, runs.into_values(), period);
        asked.retain(|it| it.run.end.is_none_or(|(end, _)| end > period.from));
        asked.iter().for_each(|it| count_run(it, &app, period, tally));
        let mut carried = asked.iter().map(|it| &it.run).filter(|it| it.granted_at <= period.from);
        let start =
            period.from + if carried.clone().next().is_some() { Span::ZERO } else { MOMENT };
        if let Some(run) = carried.find(|run| run.wish.is_master) {
            master = Some(run.wish.preferring([run.node.clone()]));
        }
        asked.retain(|it| !it.run.wish.is_master);

        let submit_at = app.submitted_at.max(start);
        let step = |(Revision { key, at, wish, .. }, unserved)| Step {
            wish,
            unserved,
            ..Step::new(at.max(submit_at).max(period.from + MOMENT), key)
        };
        let mut steps = Vec::from_iter(revisions.into_iter().zip(unserved).map(step));
        let (carried, later): (Vec<_>, _) =
            join_tries(&asked, &app, period).into_iter().partition(|(_, task)| task.is_carried);
        later.into_iter().for_each(|(first, task)| steps[first.revision].tasks.push(task));
        steps.sort_by_key(|step| step.at);
        let retires = master_key.filter(|_| !app.keeps_containers);
        let steps = withdraw_the_rest(steps, retires, &app, period, tally);
        let steps = put_back(carried, period).into_iter().chain(steps);
        let steps = VecDeque::from_iter(steps.filter(|step| Some(step.key) != master_key));

        let began_at = began_at.map(|time| time.max(submit_at));
        let ends = asked.iter().map(|it| it.held.1);
        let last = ends.chain(steps.back().map(|it| it.at)).chain(began_at).max();
        let tail = app.finished_at.map(|end| end.since(last.unwrap_or(end)));
        let ended = asked.iter().filter_map(|it| Some(it.run.end?.0.since(it.run.granted_at)));
        let (count, sum) = ended.fold((0, 0), |(count, sum), it| (count + 1, sum + it.millis()));
        let mean_run = sum.checked_div(count).map(Span::from_millis);
        Some(Self { app, submit_at, master, began_at, steps, tail, mean_run })
    }
}

fn count_run(
    Asked { run, at, held, .. }: &Asked,
    app: &PastApp,
    period: Period,
    tally: &mut Tally,
) {
    tally.held(&app.queue, &run.wish.size, *held);
    if run.granted_at > period.from {
        let wait = ((*at).max(app.submitted_at), run.granted_at);
        tally.granted(&app.queue, &run.wish, run.locality, wait);
        tally.waited(&app.queue, 1, wait);
    }
    if run.end.is_some_and(|(_, reason)| reason == CompletionReason::Preempted) {
        tally.preempted(&app.queue);
    }
}

/// Adds the steps that end what was never granted, and counts that. It ends with the application, and
/// with each step of the request that `retires` the others.
fn withdraw_the_rest(
    steps: Vec<Step>,
    retires: Option<RequestKey>,
    app: &PastApp,
    period: Period,
    tally: &mut Tally,
) -> Vec<Step> {
    let (mut all, mut wanted) = (Vec::new(), BTreeMap::<RequestKey, (Timestamp, u64)>::new());
    for step in steps {
        let others = wanted.keys().filter(|key| **key != step.key);
        let withdrawn = match Some(step.key) == retires {
            true => Vec::from_iter(others.map(|key| Step::new(step.at, *key))),
            false => Vec::new(),
        };
        for step in withdrawn.into_iter().chain([step]) {
            if let Some((since, count)) = wanted.remove(&step.key) {
                tally.waited(&app.queue, count, (since, step.at));
            }
            wanted.extend((step.unserved > 0).then_some((step.key, (step.at, step.unserved))));
            all.push(step);
        }
    }
    let end = app.finished_at.unwrap_or(period.to).max(all.last().map_or(period.from, |it| it.at));
    for (key, (since, count)) in wanted {
        tally.waited(&app.queue, count, (since, end));
        tally.unserved(&app.queue, count);
        all.push(Step { gives_up: count, ..Step::new(end, key) });
    }
    all
}

/// Steps that ask for each task on the node where it was running. Gangs must be asked for whole.
fn put_back(carried: Vec<(&Asked, Task)>, period: Period) -> Vec<Step> {
    let mut groups = BTreeMap::<_, (Arc<Wish>, BTreeSet<HostName>, Vec<Task>)>::new();
    for (Asked { run, .. }, task) in carried {
        let place = (run.wish.gang.is_none().then_some(&run.node), run.key);
        let new = || (run.wish.clone(), BTreeSet::new(), Vec::new());
        let (_, nodes, tasks) = groups.entry(place).or_insert_with(new);
        nodes.insert(run.node.clone());
        tasks.push(task);
    }
    let gangs = groups.keys().take_while(|(node, _)| node.is_none()).count();
    let step = |(at, ((_, key), (wish, nodes, tasks))): (usize, (_, (Arc<Wish>, _, _)))| Step {
        wish: Some(wish.preferring(nodes)),
        tasks,
        is_alone: at + 1 >= gangs,
        ..Step::new(period.from, key)
    };
    groups.into_iter().enumerate().map(step).collect()
}
