//! Applications that start after others.
//!
//! One that has ended is not settled until all that await it have been told, so a restart loses none of them.

use std::collections::BTreeSet;

use creel_common::ids::AppId;
use creel_common::lifecycle::AppState;
use creel_common::problem::{Code, Problem};
use creel_common::time::Timestamp;

use super::Scheduler;

/// In plain attempts.
const WORK_PER_DEPENDENT: usize = 16;

#[derive(Default)]
pub(super) struct Dependencies {
    /// Each application that is awaited, with one that awaits it.
    pairs: BTreeSet<(AppId, AppId)>,
    /// Those of the awaited that have ended.
    ended: BTreeSet<AppId>,
}

impl Dependencies {
    pub fn add(&mut self, dependent: AppId, awaited: &[AppId]) {
        self.pairs.extend(awaited.iter().map(|it| (*it, dependent)));
    }

    fn first_awaiting(&self, awaited: AppId) -> Option<AppId> {
        let least = AppId { number: 0, cluster_timestamp: 0 };
        self.pairs.range((awaited, least)..).next().filter(|it| it.0 == awaited).map(|it| it.1)
    }

    pub fn on_ended(&mut self, app: AppId) {
        self.ended.extend(self.first_awaiting(app).map(|_| app));
    }

    pub fn has_more_to_tell_of(&self, app: AppId) -> bool {
        self.ended.contains(&app)
    }

    pub fn has_more_to_tell(&self) -> bool {
        !self.ended.is_empty()
    }
}

/// What a new application's `after` comes to.
#[derive(Default)]
pub(super) struct Awaited {
    pub active: Vec<AppId>,
    /// Why it can never start.
    pub failure: Option<String>,
}

impl Scheduler {
    pub(super) fn awaited(&self, after: &[(AppId, AppState)]) -> Result<Awaited, Problem> {
        let mut awaited = Awaited::default();
        for &(id, stored) in after {
            match self.state.apps.get(&id).map(|app| app.record.state) {
                None if !stored.has_ended() => {
                    let detail = format!("{id} has just ended; try again");
                    return Err(Problem::new(Code::Unavailable, detail).at("after"));
                }
                Some(state) if !state.has_ended() => {
                    awaited.active.extend((!awaited.active.contains(&id)).then_some(id));
                }
                state => awaited.failure = awaited.failure.or(failure(id, state.unwrap_or(stored))),
            }
        }
        Ok(awaited)
    }

    /// Starts or ends those whose wait is over, until `budget` is spent. Returns the work done.
    pub(super) fn tell_dependents(&mut self, budget: usize, now: Timestamp) -> usize {
        let mut work = 0;
        while work < budget
            && let Some(&ended) = self.dependencies.ended.first()
        {
            let Some(id) = self.dependencies.first_awaiting(ended) else {
                self.dependencies.ended.remove(&ended);
                self.changed_apps.insert(ended);
                continue;
            };
            work += WORK_PER_DEPENDENT;
            self.dependencies.pairs.remove(&(ended, id));
            if let Some(cause) = failure(ended, self.state.apps[&ended].record.state) {
                self.end_app(id, AppState::Failed, None, cause, now);
                continue;
            }
            self.change_record(id, |record| record.after.retain(|it| *it != ended));
            if self.state.apps[&id].record.after.is_empty() {
                self.admit_queued_apps();
                self.admit(id);
            }
        }
        work
    }

    pub(super) fn stop_awaiting(&mut self, id: AppId) {
        let mut awaited = Vec::new();
        self.change_record(id, |record| awaited = std::mem::take(&mut record.after));
        awaited.into_iter().for_each(|it| _ = self.dependencies.pairs.remove(&(it, id)));
    }
}

fn failure(awaited: AppId, state: AppState) -> Option<String> {
    let how = match state {
        AppState::Finished => return None,
        AppState::Killed => "was killed",
        _ => "failed",
    };
    Some(format!("it was to start after {awaited}, which {how}"))
}
