//! Plays a recording through a scheduler again: as it was, or under other settings.
//!
//! A recording is the `inputs` of every output since [`Scheduler::recover`]. Each scheduler given
//! here must have been recovered from the same records, in the same epoch, as the one recorded.

mod batch;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use creel_common::ids::{AppId, ContainerId, RequestId};
use creel_common::launch::LaunchSpec;
use creel_common::lifecycle::CompletionReason;
use creel_common::names::HostName;
use creel_common::node::{ContainerReport, Exit};
use creel_common::problem::Problem;
use creel_common::time::{Span, Timestamp};

pub use batch::{BatchJob, replay_batch};

use crate::reactor::{Apply, Scheduler};
use crate::records::input::{self, Input};
use crate::records::{
    Allocation, AppEvent, ContainerEvent, EventKind, NodeMessage, Order, Output, RecordedInputs,
};

/// After the recording's end, work that has made no progress for this long is taken to be stuck.
const LONGEST_IDLE: Span = Span::from_secs(3600);

/// Names a container whatever its ID: by its application, its request and its index.
pub type Task = (AppId, RequestId, u64);
/// How long each task held its room. Masters, and tasks that their applications' ends cut short, have none.
pub type RunTimes = BTreeMap<Task, Span>;

fn task_of(event: &ContainerEvent) -> Task {
    (event.container.app, event.request_id.clone(), event.index)
}

/// Under the recorded settings, `observe` sees the same decisions as were made.
pub fn replay(
    mut scheduler: Scheduler,
    recording: &[RecordedInputs],
    mut observe: impl FnMut(Timestamp, Output),
) -> Result<RunTimes, Problem> {
    let (mut now, mut granted_at) = (scheduler.epoch().started_at, BTreeMap::new());
    let mut run_times = RunTimes::new();
    for inputs in recording {
        for (time, input) in inputs {
            now = *time;
            scheduler.at(now).apply(input.clone())?;
        }
        let output = scheduler.take_output();
        granted_at.extend(output.journal.grants.iter().map(|grant| (grant.id, grant.at)));
        for event in output.messages.events.iter().filter_map(AppEvent::of_container) {
            if let EventKind::Completed(exit) = &event.kind
                && let Some(since) = granted_at.remove(&event.container)
                && exit.reason != CompletionReason::Killed
                && !event.request_id.is_master()
            {
                run_times.insert(task_of(event), now.since(since));
            }
        }
        observe(now, output);
    }
    Ok(run_times)
}

/// Plays a recording under `scheduler`'s own settings. Returns the tasks that never ran to an end.
///
/// Masters ask what they asked, when they asked it, and so do not react to what now goes otherwise.
/// Each task starts as it is granted and lasts for its run time, and a master's `finish` waits for
/// those. Containers of earlier epochs have the same IDs here, and do just as they did.
pub fn replay_with_run_times(
    scheduler: Scheduler,
    recording: &[RecordedInputs],
    run_times: RunTimes,
    observe: impl FnMut(Timestamp, Output),
) -> RunTimes {
    let now = scheduler.epoch().started_at;
    let (sessions, running, exits, finishes) = Default::default();
    let mut it = Rerun { scheduler, now, run_times, sessions, running, exits, finishes, observe };
    for (time, input) in recording.iter().flatten() {
        it.run_until(*time);
        it.adapt(input.clone());
    }
    loop {
        let left = it.run_times.len();
        it.run_until(it.exits.last().map_or(it.now, |(time, _)| *time) + LONGEST_IDLE);
        if it.exits.is_empty() && it.run_times.len() == left {
            break;
        }
    }
    std::mem::take(&mut it.finishes).into_iter().for_each(|finish| _ = it.apply(finish));
    it.run_until(it.now + LONGEST_IDLE);
    it.run_times
}

/// Stands in for the nodes, and for the masters where they speak of containers.
struct Rerun<F> {
    scheduler: Scheduler,
    now: Timestamp,
    /// Of the tasks that have yet to end.
    run_times: RunTimes,
    sessions: BTreeMap<HostName, u64>,
    /// This epoch's launched containers, with their nodes.
    running: BTreeMap<ContainerId, HostName>,
    exits: BTreeSet<(Timestamp, ContainerId)>,
    /// Those that wait for tasks.
    finishes: Vec<input::Finish>,
    observe: F,
}

impl<F: FnMut(Timestamp, Output)> Rerun<F> {
    /// Other settings may refuse what was accepted, and then all that follows from it.
    fn apply(&mut self, input: impl Apply) -> bool {
        self.scheduler.at(self.now).apply(input).is_ok()
    }

    /// Applies a recorded input, less what it says of this epoch's containers.
    fn adapt(&mut self, mut input: Input) {
        let epoch = self.scheduler.epoch().number;
        let is_inherited = |id: &ContainerId| id.epoch < epoch;
        match &mut input {
            Input::Schedule(_) | Input::Reload(_) => return,
            // Its searches are made at once, on its own nodes.
            Input::Delegate(_)
            | Input::BeginErrand(_)
            | Input::EndErrand(_)
            | Input::EndPreemptionPass(_)
            | Input::EndHelpErrand(_) => return,
            Input::Launch(it) if !is_inherited(&it.container) => return,
            Input::Resize(it) if !is_inherited(&it.container) => return,
            Input::Stop(it) if !is_inherited(&it.container) => return,
            Input::Finish(it) => return self.finishes.push((**it).clone()),
            Input::Allocate(it) => {
                it.call.ack = None;
                it.call.release.retain(is_inherited);
                it.call.launch.retain(|(id, _)| is_inherited(id));
            }
            Input::NodeReports(it) => it.reports.retain(|report| is_inherited(&report.id)),
            Input::RegisterNode(it) => {
                let (name, reports) = (&it.joining.description.name, &mut it.joining.containers);
                reports.retain(|report| is_inherited(&report.id));
                let here = self.running.iter().filter(|(_, node)| *node == name);
                reports.extend(here.map(|(id, _)| report(*id, None)));
            }
            _ => {}
        }
        let takes_an_id = matches!(&input, Input::Submit(it) if it.new.id.is_none());
        // Later applications must keep their IDs.
        if !self.apply(input) && takes_an_id {
            self.apply(input::ReserveAppId {});
        }
    }

    /// Does all that is due before `end`, and all that is due now.
    fn run_until(&mut self, end: Timestamp) {
        loop {
            while let Some(&(_, id)) = self.exits.first().filter(|(time, _)| *time <= self.now) {
                self.exits.pop_first();
                if let Some(node) = self.running.get(&id).cloned() {
                    self.tell(node, report(id, Some(CompletionReason::Exited)));
                }
            }
            self.apply(input::Schedule { budget: usize::MAX });
            let output = self.scheduler.take_output();
            let is_at_rest = output.journal.is_empty();
            self.react(&output);
            (self.observe)(self.now, output);
            let exit = self.exits.first().map(|(time, _)| *time);
            let due = [exit, self.scheduler.next_deadline(), (!is_at_rest).then_some(self.now)];
            match due.into_iter().flatten().min() {
                Some(time) if time <= end.max(self.now) => self.now = self.now.max(time),
                _ => return self.now = self.now.max(end),
            }
        }
    }

    fn react(&mut self, Output { messages, .. }: &Output) {
        let epoch = self.scheduler.epoch().number;
        for event in messages.events.iter().filter_map(AppEvent::of_container) {
            let ContainerEvent { container: id, number, .. } = *event;
            match event.kind {
                EventKind::Granted { .. } if id.epoch == epoch => {
                    // A request's own spec stands, and a master may not launch itself.
                    let launch = vec![(id, Arc::new(LaunchSpec::command(["task"])))];
                    let call = Allocation { ack: Some(number), launch, ..Allocation::default() };
                    self.apply(input::Allocate { app: id.app, call });
                }
                EventKind::Completed(_) => {
                    self.running.remove(&id);
                    self.run_times.remove(&task_of(event));
                }
                _ => {}
            }
        }
        for (node, message) in messages.for_nodes.iter().cloned() {
            match message {
                NodeMessage::Expected { session: Some(session), .. } => {
                    self.sessions.insert(node, session.number);
                }
                NodeMessage::Order(Order::Launch(it)) if it.id.epoch == epoch => {
                    let run_time =
                        self.run_times.get(&(it.id.app, it.request_id.clone(), it.index));
                    self.exits.extend(run_time.map(|span| (self.now + *span, it.id)));
                    self.running.insert(it.id, node.clone());
                    self.tell(node, report(it.id, None));
                }
                NodeMessage::Order(Order::Stop(id)) => {
                    self.tell(node, report(id, Some(CompletionReason::Killed)));
                }
                _ => {}
            }
        }
        for finish in std::mem::take(&mut self.finishes) {
            match self.awaits_tasks(finish.app) {
                true => self.finishes.push(finish),
                false => _ = self.apply(finish),
            }
        }
    }

    /// Whether a task with a run time is live, or is still asked for.
    fn awaits_tasks(&self, id: AppId) -> bool {
        let mut own = self.run_times.keys().filter(|(app, ..)| *app == id);
        self.scheduler.apps.contains_key(&id)
            && own.any(|(_, request, index)| {
                let entry = self.scheduler.requests[id].get(request);
                entry.is_some_and(|it| *index < it.granted + it.outstanding())
            })
    }

    fn tell(&mut self, node: HostName, report: ContainerReport) {
        if let Some(&session) = self.sessions.get(&node) {
            self.apply(input::NodeReports { node, session, reports: vec![report] });
        }
    }
}

fn report(id: ContainerId, end: Option<CompletionReason>) -> ContainerReport {
    let exit = end.map(|reason| Exit::new(reason, ""));
    ContainerReport { id, started: Some(Default::default()), exit }
}
