//! Works out, from what an application asked and was granted, the work that it wanted done.
//!
//! A container that the cluster cut short says little of how long its task takes, and the ask that
//! replaced it would not have come otherwise. So the two are joined, as tries of one task.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use creel_common::lifecycle::CompletionReason;
use creel_common::time::{Span, Timestamp};
use smallvec::SmallVec;

use super::history::{AppHistory, Revision, Run, Wish};
use super::tally::{Period, Tally};
use crate::keys::RequestKey;
use crate::records::PastApp;

/// A container that is told to stop, or whose gang has lost a member, ends within this.
pub const TIME_TO_STOP: Span = Span::from_secs(60);
/// What waited at the period's start is asked this much later than what ran, and so takes no room from it.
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
}

#[derive(Clone)]
pub struct Task {
    /// The next is the last.
    pub tries: SmallVec<[Try; 1]>,
    /// It had started before the period, so its wait does not count.
    pub is_carried: bool,
}

#[derive(Clone, Copy)]
pub struct Try {
    /// If it is left alone.
    pub length: Span,
    /// How long it really ran, if it was cut short.
    pub cut_after: Option<Span>,
    /// It was still running at the period's end, so it lasts at least until then.
    pub is_open: bool,
}

pub fn is_interruption(reason: CompletionReason) -> bool {
    use CompletionReason::{Drained, NodeLost, Preempted};
    matches!(reason, Drained | NodeLost | Preempted)
}

/// A run, with the place in the revisions of the one that asked for it.
struct Asked {
    run: Run,
    revision: usize,
    at: Timestamp,
    /// Within the period.
    held: (Timestamp, Timestamp),
}

impl Workload {
    /// It also adds what happened to `tally`. `None` for an application that asked for nothing.
    pub fn of(history: AppHistory, period: Period, tally: &mut Tally) -> Option<Self> {
        let AppHistory { app, revisions, runs } = history;
        let mut revisions = Vec::from_iter(revisions.into_values());
        // A clock may have gone back, and older releases stored no time with some.
        revisions.iter_mut().fold(app.submitted_at, |latest, it| {
            it.at = it.at.max(latest);
            it.at
        });
        let master = revisions.first()?.wish.clone().filter(|wish| wish.is_master);
        let master_key = master.as_ref().map(|_| revisions[0].key);
        let began_at = match master {
            Some(_) => runs.values().find(|run| run.wish.is_master).map(|run| run.granted_at),
            None => Some(app.submitted_at),
        };
        let (mut asked, unserved) = match_asks(&revisions, runs.into_values(), period);
        asked.retain(|it| it.run.end.is_none_or(|(end, _)| end > period.from));
        for Asked { run, at, held, .. } in &asked {
            tally.held(&app.queue, &run.wish.size, *held);
            if run.granted_at > period.from {
                tally.granted(&app.queue, &run.wish, run.locality, (*at, run.granted_at));
            }
            if run.end.is_some_and(|(_, reason)| reason == CompletionReason::Preempted) {
                tally.preempted(&app.queue);
            }
        }
        let is_running = asked.iter().any(|it| it.run.granted_at <= period.from);
        let start = if is_running { period.from } else { period.from + MOMENT };
        asked.retain(|it| !it.run.wish.is_master);

        let mut tasks = vec![Vec::new(); revisions.len()];
        for (revision, task) in join_tries(&asked, &app, period) {
            tasks[revision].push(task);
        }
        let mut steps = Vec::new();
        for ((Revision { key, at, wish, .. }, tasks), unserved) in
            revisions.into_iter().zip(tasks).zip(unserved)
        {
            let (carried, tasks): (Vec<_>, _) = tasks.into_iter().partition(|it| it.is_carried);
            if !carried.is_empty() || at <= period.from && wish.is_some() {
                let wish = wish.clone();
                steps.push(Step { at: period.from, key, wish, tasks: carried, unserved: 0 });
            }
            let wish = wish.filter(|_| at > period.from);
            steps.push(Step { at: at.max(period.from + MOMENT), key, wish, tasks, unserved });
        }
        steps.retain(|step| Some(step.key) != master_key);
        steps.sort_by_key(|step| step.at);

        let submit_at = app.submitted_at.max(start);
        let began_at = began_at.map(|time| time.max(submit_at));
        let ends = asked.iter().map(|it| it.held.1);
        let last = ends.chain(steps.last().map(|it| it.at)).chain(began_at).max();
        let tail = app.finished_at.map(|end| end.since(last.unwrap_or(end)));
        let ended = asked.iter().filter_map(|it| Some(it.run.end?.0.since(it.run.granted_at)));
        let (count, sum) = ended.fold((0, 0), |(count, sum), it| (count + 1, sum + it.millis()));
        let mean_run = sum.checked_div(count).map(Span::from_millis);
        Some(Self { app, submit_at, master, began_at, steps: steps.into(), tail, mean_run })
    }
}

/// Finds the revision that asked for each run: the first after which its request's count never fell
/// below it. Also gives what each revision wanted beyond those.
fn match_asks(
    revisions: &[Revision],
    runs: impl Iterator<Item = Run>,
    period: Period,
) -> (Vec<Asked>, Vec<u64>) {
    let mut by_key: BTreeMap<RequestKey, (Vec<Run>, usize)> = BTreeMap::new();
    runs.for_each(|run| by_key.entry(run.key).or_default().0.push(run));
    by_key.values_mut().for_each(|(runs, kept)| *kept = runs.len());
    let mut kept_after = vec![0; revisions.len()];
    for (at, revision) in revisions.iter().enumerate().rev() {
        if let Some((runs, kept)) = by_key.get_mut(&revision.key) {
            let granted = runs.partition_point(|run| run.granted_at <= revision.at);
            *kept = (*kept).min(granted.max(revision.count.try_into().unwrap_or(usize::MAX)));
            kept_after[at] = *kept;
        }
    }
    by_key.values_mut().for_each(|(_, taken)| *taken = 0);
    let mut asked = Vec::new();
    for (revision, (Revision { key, at, .. }, kept)) in
        revisions.iter().zip(&kept_after).enumerate()
    {
        let Some((runs, taken)) = by_key.get_mut(key) else { continue };
        asked.extend(runs[std::mem::replace(taken, *kept)..*kept].iter().map(|run| {
            let end = run.end.map_or(period.to, |(end, _)| end);
            let held = (run.granted_at.max(period.from), end);
            Asked { run: run.clone(), revision, at: *at, held }
        }));
    }
    let beyond = |(it, kept): (&Revision, usize)| it.count.saturating_sub(kept as u64);
    (asked, revisions.iter().zip(kept_after).map(beyond).collect())
}

/// When each run was cut short, if it was: by the cluster, with its attempt, or with its gang.
fn cuts(asked: &[Asked], app: &PastApp) -> Vec<Option<Timestamp>> {
    let own = |run: &Run| {
        let is_restart =
            |reason| reason == CompletionReason::Killed && run.attempt < app.last_attempt;
        let is_cut =
            |reason| is_interruption(reason) || is_restart(reason) && !app.keeps_containers;
        run.end.filter(|(_, reason)| is_cut(*reason)).map(|(end, _)| end)
    };
    let gang = |run: &Run| Some((run.wish.gang.clone()?, run.granted_at));
    let broken = BTreeMap::from_iter(asked.iter().filter_map(|it| gang(&it.run).zip(own(&it.run))));
    let with_gang = |run: &Run| {
        let (broken_at, (end, _)) = (broken.get(&gang(run)?)?, run.end?);
        (end.0.abs_diff(broken_at.0) <= TIME_TO_STOP.millis()).then_some(end)
    };
    asked.iter().map(|it| own(&it.run).or_else(|| with_gang(&it.run))).collect()
}

/// A run that was cut short is replaced by the next of its size that was asked for. Each task comes
/// with the revision that asked for its first try.
fn join_tries(asked: &[Asked], app: &PastApp, period: Period) -> Vec<(usize, Task)> {
    let cuts = cuts(asked, app);
    let kind = |at: usize| (&asked[at].run.wish.size, asked[at].run.wish.gang.is_some());
    let mut cut = Vec::from_iter((0..asked.len()).filter_map(|at| Some((cuts[at]?, at))));
    cut.sort_unstable();
    let (mut cut, mut next) = (cut.into_iter().peekable(), vec![None; asked.len()]);
    let mut unreplaced: BTreeMap<_, VecDeque<usize>> = BTreeMap::new();
    let mut is_first = vec![true; asked.len()];
    for at in 0..asked.len() {
        while let Some((_, ended)) = cut.next_if(|(end, it)| *end <= asked[at].at && *it < at) {
            unreplaced.entry(kind(ended)).or_default().push_back(ended);
        }
        if let Some(replaced) = unreplaced.get_mut(&kind(at)).and_then(VecDeque::pop_front) {
            (next[replaced], is_first[at]) = (Some(at), false);
        }
    }
    let task = |first: usize| {
        let chain = Vec::from_iter(std::iter::successors(Some(first), |at| next[*at]));
        let mut tries = SmallVec::<[Try; 1]>::new();
        for at in chain.into_iter().rev() {
            let (start, end) = asked[at].held;
            let (ran, later) = (end.since(start), tries.last());
            let length = match later {
                None if cuts[at].is_none() => ran,
                None => app.finished_at.unwrap_or(period.to).max(end + TIME_TO_STOP).since(start),
                // A next try that took longer is taken to have begun afresh, and any other to have resumed.
                Some(later) if later.length > ran => later.length,
                Some(later) => Span::from_millis(ran.millis() + later.length.millis()),
            };
            let is_open = later.map_or(asked[at].run.end.is_none(), |it| it.is_open);
            tries.push(Try { length, cut_after: cuts[at].map(|_| ran), is_open });
        }
        (
            asked[first].revision,
            Task { tries, is_carried: asked[first].run.granted_at <= period.from },
        )
    };
    (0..asked.len()).filter(|at| is_first[*at]).map(task).collect()
}
