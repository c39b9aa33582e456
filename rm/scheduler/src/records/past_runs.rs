//! How long a user's last few pieces of work ran, which is the guess at how long their next will.

use creel_common::resources::Resources;
use creel_common::time::Span;
use serde::{Deserialize, Serialize};

const RUNS_KEPT: usize = 16;
/// A guess is the mean of this many.
const RUNS_PER_GUESS: usize = 2;

/// What tells one sort of a user's work from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WorkKind<'a> {
    pub size: &'a Resources,
    /// Of its gang, or 1.
    pub members: u64,
    pub timeout: Option<Span>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct PastRun {
    size: Resources,
    members: u64,
    timeout: Option<Span>,
    took: Span,
}

impl PastRun {
    fn kind(&self) -> WorkKind<'_> {
        WorkKind { size: &self.size, members: self.members, timeout: self.timeout }
    }
}

/// The latest first. It keeps no more of one kind than a guess needs, so that a stream of like
/// tasks does not push out the rest. Its JSON is stored.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PastRuns(Vec<PastRun>);

impl PastRuns {
    pub fn learn(&mut self, kind: WorkKind<'_>, took: Span) {
        let mut alike = self.0.iter().enumerate().filter(|(_, run)| run.kind() == kind);
        if let Some((oldest, _)) = alike.nth(RUNS_PER_GUESS - 1) {
            self.0[oldest].took = took;
            return self.0[..=oldest].rotate_right(1);
        }
        let WorkKind { size, members, timeout } = kind;
        self.0.truncate(RUNS_KEPT - 1);
        self.0.insert(0, PastRun { size: size.clone(), members, timeout, took });
    }

    /// From runs of the same kind, or else with the same time limit, or else from any.
    pub fn guess(&self, kind: WorkKind<'_>) -> Option<Span> {
        let mean = |is_like: &dyn Fn(&PastRun) -> bool| {
            let runs = self.0.iter().filter(|run| is_like(run)).take(RUNS_PER_GUESS);
            let (count, sum) = runs.fold((0, 0_u64), |(count, sum), run| {
                (count + 1, sum.saturating_add(run.took.millis()))
            });
            sum.checked_div(count).map(Span::from_millis)
        };
        mean(&|run| run.kind() == kind)
            .or_else(|| mean(&|run| run.timeout == kind.timeout))
            .or_else(|| mean(&|_| true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guess_comes_from_the_last_two_runs_that_are_most_alike() {
        let size = Resources::task_default();
        let kind = |members, limit: Option<u64>| WorkKind {
            size: &size,
            members,
            timeout: limit.map(Span::from_secs),
        };
        let mut runs = PastRuns::default();
        assert_eq!(runs.guess(kind(1, None)), None);
        runs.learn(kind(8, Some(900)), Span::from_secs(600));
        runs.learn(kind(4, Some(900)), Span::from_secs(200));
        (1..=100).for_each(|took| runs.learn(kind(1, None), Span::from_secs(2 * took)));
        let guesses = [kind(8, Some(900)), kind(2, Some(900)), kind(1, None), kind(8, Some(5))];
        assert_eq!(
            guesses.map(|it| runs.guess(it)),
            [600, 400, 199, 199].map(Span::from_secs).map(Some)
        );
        (10..100).for_each(|members| runs.learn(kind(members, None), Span::ZERO));
        assert_eq!(runs.0.len(), RUNS_KEPT);
    }
}
