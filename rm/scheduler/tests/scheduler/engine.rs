//! Drives a scheduler as the resource manager does, and counts the work on the thread that all share.

use std::collections::{BTreeMap, VecDeque};

use creel_common::ids::{AppId, ContainerId};
use creel_common::lifecycle::{WaitReason, Warning};
use creel_common::problem::Problem;
use creel_scheduler::*;
use serde_json::Value;

use crate::cluster::{Cluster, ask, new_app, user};

/// In plain attempts.
pub const BUDGET: usize = 2048;

pub struct Engine {
    pub cluster: Cluster,
    pub errands: VecDeque<Errand>,
    pub live: BTreeMap<ContainerId, ContainerEvent>,
    /// Of any one input.
    pub most_work: usize,
    /// Of any one slice.
    pub most_changes: usize,
    pub errands_begun: usize,
}

impl Engine {
    pub fn new(settings: Settings, nodes: impl Iterator<Item = RegisteringNode>) -> Self {
        let (cluster, (errands, live)) = (Cluster::with(settings), Default::default());
        let mut engine =
            Self { cluster, errands, live, most_work: 0, most_changes: 0, errands_begun: 0 };
        nodes.for_each(|joining| _ = engine.apply(input::RegisterNode { joining }).unwrap());
        engine.apply(input::Delegate { above: BUDGET }).unwrap();
        engine.settle();
        engine.most_work = 0;
        engine
    }

    pub fn apply<I: Apply>(&mut self, input: I) -> Result<I::Outcome, Problem> {
        let meter = Meter::start();
        let outcome = self.cluster.apply(input);
        self.most_work = self.most_work.max(meter.attempts());
        outcome
    }

    /// In the queue of that name, if there is one.
    pub fn app_of(&mut self, name: &str) -> AppId {
        let queue = self.cluster.settings.queues.contains_key(name).then(|| name.to_owned());
        let new = NewApp { owner: user(name, &[]), queue, ..new_app() };
        self.apply(input::Submit { new }).unwrap().id
    }

    pub fn ask(&mut self, app: AppId, asks: Vec<Value>) -> Result<Vec<Warning>, Problem> {
        self.call(
            app,
            Allocation { ask: asks.into_iter().map(ask).collect(), ..Default::default() },
        )
    }

    /// No slice follows its last piece.
    pub fn call(&mut self, app: AppId, call: Allocation) -> Result<Vec<Warning>, Problem> {
        let mut all = Allocated::default();
        if self.cluster.scheduler.is_large_call(app, &call) {
            self.apply(input::HoldGrants { app, is_held: true })?;
            let pieces = self.cluster.scheduler.snapshot().cut_into_pieces(app, call.into());
            for piece in pieces.clone().unwrap_or_default() {
                let piece = self.apply(input::Allocate { app, call: piece.into() });
                let piece = piece.expect("a call that was checked whole is refused in part");
                all.warnings.extend(piece.warnings);
                all.unjudged.extend(piece.unjudged);
                self.slice();
            }
            self.apply(input::HoldGrants { app, is_held: false })?;
            pieces?;
        } else {
            all = self.apply(input::Allocate { app, call })?;
        }
        // A few are enough to show that they can be judged on a snapshot.
        all.unjudged.truncate(3);
        let snapshot = self.cluster.scheduler.snapshot();
        Ok(snapshot.warnings_about(app, &all.unjudged, &all.warnings, self.cluster.now))
    }

    pub fn slice(&mut self) {
        self.apply(input::Schedule { budget: BUDGET }).unwrap();
        if let Some(errand) = self.apply(input::BeginErrand {}).unwrap() {
            self.errands.push_back(errand);
            self.errands_begun += 1;
        }
        let changes = self.cluster.scheduler.changes_in_output();
        let Output { journal, messages, .. } = self.cluster.scheduler.take_output();
        self.most_changes = self.most_changes.max(changes + journal.stops.len());
        self.cluster.journal.append(journal);
        for event in messages.events.iter().filter_map(AppEvent::of_container) {
            match event.kind {
                EventKind::Granted { .. } => _ = self.live.insert(event.container, event.clone()),
                EventKind::Completed(_) => _ = self.live.remove(&event.container),
                _ => {}
            }
        }
    }

    /// False if none was under way.
    pub fn end_errand(&mut self) -> bool {
        self.errands.pop_front().map(|errand| self.apply(errand.run()).unwrap()).is_some()
    }

    pub fn settle(&mut self) {
        for round in 0.. {
            assert!(round < 20_000, "the scheduler never comes to rest");
            self.slice();
            let has_ended_one = self.end_errand();
            let (scheduler, now) = (&self.cluster.scheduler, self.cluster.now);
            let is_due = scheduler.next_deadline().is_some_and(|it| it <= now);
            if !has_ended_one && !is_due && !scheduler.has_errand() {
                break;
            }
        }
        assert_eq!(self.cluster.scheduler.check(), Vec::<String>::new());
    }

    pub fn of(&self, app: AppId) -> impl Iterator<Item = &ContainerEvent> {
        self.live.values().filter(move |it| it.container.app == app)
    }

    /// Why the first few of its requests that wait do.
    pub fn reasons(&self, app: AppId, most: usize) -> Vec<WaitReason> {
        let (snapshot, now) = (self.cluster.scheduler.snapshot(), self.cluster.now);
        let waiting = snapshot.requests(app, RequestKey(0), Some(true), now).into_iter().flatten();
        waiting.take(most).map(|it| it.wait.unwrap().cause.reason).collect()
    }
}
