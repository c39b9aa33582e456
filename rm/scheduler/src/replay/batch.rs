//! Plays a batch system's log through a scheduler, with each job as a gang of whole nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use creel_common::ids::{AppId, ContainerId};
use creel_common::launch::LaunchSpec;
use creel_common::lifecycle::{CompletionReason, FinalStatus};
use creel_common::names::{HostName, UserName};
use creel_common::node::NodeDescription;
use creel_common::problem::Problem;
use creel_common::resource_request::Ask;
use creel_common::resources::{Offer, Resource, Resources};
use creel_common::time::{Span, Timestamp};

use super::{empty_scheduler, named, report};
use crate::keys::Settings;
use crate::reactor::{Apply, Scheduler};
use crate::records::{Allocation, AppEvent, EventKind, NewApp, RegisteringNode, input};

#[derive(Debug, Clone)]
pub struct BatchJob {
    /// From the start of the log.
    pub submitted: Span,
    pub user: UserName,
    pub nodes: u64,
    pub limit: Option<Span>,
    /// The scheduler learns this only as the job ends.
    pub run: Span,
}

/// How long each job waited, or `None` for one that never started. They are in order of submission.
pub fn replay_batch(
    settings: Settings,
    nodes: u64,
    jobs: &[BatchJob],
) -> Result<Vec<Option<Span>>, Problem> {
    let mut batch = Batch::new(settings, nodes)?;
    let (mut waits, mut submitted) = (vec![None; jobs.len()], 0);
    let next_arrival = |submitted: usize| Some(START + jobs.get(submitted)?.submitted);
    while let Some(event) = next_arrival(submitted).into_iter().chain(batch.next_end()).min() {
        let deadline = batch.scheduler.next_deadline().unwrap_or(event);
        batch.now = batch.now.max(event.min(deadline));
        batch.end_jobs()?;
        while next_arrival(submitted).is_some_and(|time| time <= batch.now) {
            batch.submit(submitted, &jobs[submitted])?;
            submitted += 1;
        }
        for (app, at) in batch.schedule()? {
            waits[at] = Some(batch.now.since(START + jobs[at].submitted));
            batch.ends.insert((batch.now + jobs[at].run, app));
        }
    }
    Ok(waits)
}

const START: Timestamp = Timestamp(0);

struct Batch {
    scheduler: Scheduler,
    now: Timestamp,
    node_size: Resources,
    sessions: BTreeMap<HostName, u64>,
    /// With their places in the log.
    waiting: BTreeMap<AppId, usize>,
    running: BTreeMap<AppId, Vec<(HostName, ContainerId)>>,
    ends: BTreeSet<(Timestamp, AppId)>,
}

impl Batch {
    fn new(settings: Settings, nodes: u64) -> Result<Self, Problem> {
        let scheduler = empty_scheduler(settings, START)?;
        let (offer, mut node_size) = (Offer::machine(1, 1024), Resources::NONE);
        for resource in [Resource::Cpu, Resource::Memory] {
            node_size.set(&resource, offer.capacity().get(&resource));
        }
        let (sessions, waiting, running, ends) = Default::default();
        let mut batch = Self { scheduler, now: START, node_size, sessions, waiting, running, ends };
        for number in 0..nodes {
            let name = format!("node{number}");
            let (name, address): (HostName, _) = (named(&name)?, named(&name)?);
            let description = NodeDescription::new(name.clone(), address, 1, offer.clone());
            let joining = RegisteringNode::first(description);
            let session = batch.apply(input::RegisterNode { joining })?.session;
            batch.sessions.insert(name, session);
        }
        Ok(batch)
    }

    fn apply<I: Apply>(&mut self, input: I) -> Result<I::Outcome, Problem> {
        self.scheduler.at(self.now).apply(input)
    }

    fn next_end(&self) -> Option<Timestamp> {
        self.ends.first().map(|(time, _)| *time)
    }

    fn submit(&mut self, at: usize, job: &BatchJob) -> Result<(), Problem> {
        let new = NewApp::new("job".to_owned(), job.user.clone());
        let app = self.apply(input::Submit { new })?.id;
        self.apply(input::Register { app, tracking_url: None })?;
        let ask = Ask {
            count: Some(job.nodes),
            resources: Some(self.node_size.clone()),
            gang: Some(named("job")?),
            launch: Some(Arc::new(LaunchSpec {
                timeout: job.limit,
                ..LaunchSpec::command(["job"])
            })),
            ..Ask::new(named("job")?)
        };
        self.apply(input::Allocate {
            app,
            call: Allocation { ask: vec![ask], ..Allocation::default() },
        })?;
        self.waiting.insert(app, at);
        Ok(())
    }

    /// Returns the jobs that have started.
    fn schedule(&mut self) -> Result<Vec<(AppId, usize)>, Problem> {
        self.apply(input::Schedule { budget: usize::MAX })?;
        let mut started = Vec::new();
        let events = self.scheduler.take_output().messages.events;
        for event in events.iter().filter_map(AppEvent::of_container) {
            if let EventKind::Granted { .. } = event.kind {
                let app = event.container.app;
                started.extend(self.waiting.remove_entry(&app));
                self.running
                    .entry(app)
                    .or_default()
                    .push((event.node.name.clone(), event.container));
            }
        }
        Ok(started)
    }

    fn end_jobs(&mut self) -> Result<(), Problem> {
        while let Some(&(_, app)) = self.ends.first().filter(|(time, _)| *time <= self.now) {
            self.ends.pop_first();
            for (node, id) in self.running.remove(&app).unwrap_or_default() {
                let reports = vec![report(id, Some(CompletionReason::Exited))];
                self.apply(input::NodeReports { session: self.sessions[&node], node, reports })?;
            }
            let status = FinalStatus::Succeeded;
            self.apply(input::Finish { app, status, diagnostics: String::new() })?;
        }
        Ok(())
    }
}
