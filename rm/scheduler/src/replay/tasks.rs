//! Finds the ask behind each container, and joins containers into tasks.
//!
//! A container that the cluster cut short says little of how long its task takes, and the ask that
//! replaced it would not have come otherwise. So the two are joined, as tries of one task.

use std::collections::{BTreeMap, VecDeque};

use creel_common::lifecycle::CompletionReason;
use creel_common::time::{Span, Timestamp};
use smallvec::SmallVec;

use super::history::{Revision, Run};
use super::tally::Period;
use crate::keys::RequestKey;
use crate::records::PastApp;

/// A container that is told to stop, or whose gang has lost a member, ends within this.
pub const TIME_TO_STOP: Span = Span::from_secs(60);

#[derive(Clone)]
pub struct Task {
    /// In reverse order, so the next to run is at the end.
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
pub struct Asked {
    pub run: Run,
    pub revision: usize,
    pub at: Timestamp,
    /// Within the period.
    pub held: (Timestamp, Timestamp),
}

/// Finds the revision that asked for each run: the first after which its request's count never fell
/// below it. They are in order of that. Also gives what each revision wanted beyond those.
pub fn match_asks(
    revisions: &mut [Revision],
    runs: impl Iterator<Item = Run>,
    period: Period,
) -> (Vec<Asked>, Vec<u64>) {
    let mut by_key: BTreeMap<RequestKey, (Vec<usize>, Vec<Run>)> = BTreeMap::new();
    revisions.iter().enumerate().for_each(|(at, it)| by_key.entry(it.key).or_default().0.push(at));
    runs.for_each(|run| by_key.entry(run.key).or_default().1.push(run));
    let (mut asked, mut unserved) = (Vec::new(), vec![0; revisions.len()]);
    for (places, mut runs) in by_key.into_values() {
        date(revisions, &places, &runs);
        let granted_by = |runs: &[Run], time| runs.partition_point(|run| run.granted_at <= time);
        for (nth, &revision) in places.iter().enumerate().rev() {
            let Revision { at, count, .. } = revisions[revision];
            unserved[revision] = count.saturating_sub(runs.len() as u64);
            let kept = places[..nth].last().map_or(0, |before| {
                let Revision { at, count, .. } = revisions[*before];
                granted_by(&runs, at).max(count.min(runs.len() as u64) as usize)
            });
            asked.extend(runs.drain(kept..).map(|run| {
                let end = run.end.map_or(period.to, |(end, _)| end);
                Asked { held: (run.granted_at.max(period.from), end), run, revision, at }
            }));
        }
    }
    asked.sort_by_key(|it| (it.at, it.revision));
    (asked, unserved)
}

/// Puts one request's revisions in order of time, even if a clock went back. The first release stored
/// no time with one that left nothing waiting, so that is taken to follow the grants before the next.
fn date(revisions: &mut [Revision], places: &[usize], runs: &[Run]) {
    let mut next = Timestamp(u64::MAX);
    for at in places.iter().rev() {
        let time = &mut revisions[*at].at;
        if *time == Timestamp::default() {
            let before = &runs[..runs.partition_point(|run| run.granted_at < next)];
            *time = before.last().map_or(*time, |run| run.granted_at);
        } else {
            next = *time;
        }
    }
    for pair in places.windows(2) {
        revisions[pair[1]].at = revisions[pair[1]].at.max(revisions[pair[0]].at);
    }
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
/// with its first run.
pub fn join_tries<'a>(asked: &'a [Asked], app: &PastApp, period: Period) -> Vec<(&'a Asked, Task)> {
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
        (&asked[first], Task { tries, is_carried: asked[first].run.granted_at <= period.from })
    };
    (0..asked.len()).filter(|at| is_first[*at]).map(task).collect()
}
