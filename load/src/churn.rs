//! Masters that each keep a number of containers, and replace them as fast as they can or at a pace.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use anyhow::Result;
use creel_common::ids::ContainerId;
use creel_common::launch::LaunchSpec;
use creel_common::resource_request::Ask;
use creel_common::time::Span;
use creel_common::wire::AllocateCall;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::checker::Granted;
use crate::{Fleet, GrantChecker, LoadTest, RouteConnection};

/// The most that one call asks for while a master fills up.
const MOST_OUTSTANDING: usize = 500;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// Each call releases a random 100 containers, and asks for 100 more under one ID
    Grants,
    /// The same with an ID for each container, which prefers three hosts
    Hosts,
    /// Nodes launch each container and report its exit
    LifeCycle,
}

/// What one master is to do.
#[derive(Clone)]
pub struct Plan {
    pub workload: Workload,
    pub held: usize,
    /// Released, and asked for again, in each call.
    pub swapped: usize,
    /// Fields that each of its asks has, in place of a plain one's.
    pub terms: Option<Ask>,
    /// It asks and releases in gangs of this size, which must divide `held` and `swapped`.
    pub gang: Option<usize>,
}

impl Plan {
    pub fn new(workload: Workload, held: usize) -> Self {
        Self { workload, held, swapped: 100, terms: None, gang: None }
    }
}

/// What the masters have got.
pub struct Churn {
    /// The time between one master's swaps.
    pace: Option<Duration>,
    /// While it is set, they only fill up.
    pub is_resting: AtomicBool,
    pub grants: AtomicU64,
    pub node_local: AtomicU64,
    pub completions: AtomicU64,
    /// For each paced swap: from when it was due until its last grant.
    waits: Mutex<Vec<Duration>>,
}

impl Churn {
    /// Starts a master for each plan, at rest. `rate` limits their grants a second, all together.
    pub async fn start(
        test: &mut LoadTest<'_>,
        plans: &[Plan],
        rate: Option<f64>,
    ) -> Result<Arc<Self>> {
        let swapped: usize = plans.iter().map(|plan| plan.swapped).sum();
        let churn = Arc::new(Self {
            pace: rate.map(|rate| Duration::from_secs_f64(swapped as f64 / rate)),
            is_resting: true.into(),
            grants: 0.into(),
            node_local: 0.into(),
            completions: 0.into(),
            waits: Mutex::default(),
        });
        for (number, plan) in plans.iter().enumerate() {
            let [connection] = test.submit().await?;
            let master = Master {
                churn: churn.clone(),
                plan: plan.clone(),
                checker: GrantChecker::new(
                    test.fleet.clone(),
                    plan.workload == Workload::LifeCycle,
                ),
                fleet: test.fleet.clone(),
                random: fastrand::Rng::with_seed(number as u64),
                held: Vec::new(),
                asked: 0,
                in_flight: 0,
            };
            test.spawn(master.run(connection));
        }
        let all = plans.iter().map(|plan| plan.held as u64).sum();
        test.until(|| churn.grants.load(Relaxed) >= all).await?;
        Ok(churn)
    }

    /// Since this was last called.
    pub fn take_waits(&self) -> Vec<Duration> {
        std::mem::take(&mut self.waits.lock())
    }
}

struct Master {
    churn: Arc<Churn>,
    plan: Plan,
    fleet: Arc<Fleet>,
    checker: GrantChecker,
    random: fastrand::Rng,
    held: Vec<Granted>,
    asked: u64,
    /// Asked for, and not yet held or, in a life cycle, not yet ended.
    in_flight: usize,
}

impl Master {
    async fn run(mut self, mut connection: RouteConnection) -> Result<Infallible> {
        let (mut seq, mut due) = (0, None);
        loop {
            let is_resting = self.churn.is_resting.load(Relaxed);
            if let Some(pace) = self.churn.pace.filter(|_| !is_resting && self.in_flight == 0) {
                due = Some(self.keep_pace(due, pace).await);
            }
            seq += 1;
            let mut call = AllocateCall {
                ack: Some(self.checker.cursor()),
                seq: Some(seq),
                wait: Some(Span::from_millis(if is_resting { 100 } else { 1000 })),
                ..AllocateCall::default()
            };
            if !is_resting && self.in_flight == 0 {
                call.release = self.release_some();
            }
            call.ask = self.ask_for(self.shortfall(is_resting))?;
            if let Some(terms) = &self.plan.terms {
                let on_terms =
                    |ask: Ask| Ask { id: ask.id.clone(), ..ask.followed_by(terms.clone()) };
                call.ask = call.ask.into_iter().map(on_terms).collect();
            }
            let events = self.checker.read(&connection.post(&call).await?)?;

            let node_local = events.grants.iter().filter(|grant| grant.is_node_local).count();
            self.churn.grants.fetch_add(events.grants.len() as u64, Relaxed);
            self.churn.node_local.fetch_add(node_local as u64, Relaxed);
            self.churn.completions.fetch_add(events.completions as u64, Relaxed);
            if self.plan.workload == Workload::LifeCycle {
                self.in_flight -= events.completions;
            } else {
                self.in_flight -= events.grants.len();
                self.held.extend(events.grants);
            }
        }
    }

    /// Times the swap that was `due`, and waits for the next. A late one does not move those after it.
    async fn keep_pace(&mut self, due: Option<Instant>, pace: Duration) -> Instant {
        self.churn.waits.lock().extend(due.map(|due| due.elapsed()));
        let next =
            due.map_or_else(|| Instant::now() + pace.mul_f64(self.random.f64()), |due| due + pace);
        tokio::time::sleep_until(next).await;
        next
    }

    /// A gang is granted at once, so its members are neighbours in `held`, and this keeps them so.
    fn release_some(&mut self) -> Vec<ContainerId> {
        let (size, mut released) = (self.plan.gang.unwrap_or(1), Vec::new());
        for _ in 0..self.plan.swapped.min(self.held.len()) / size {
            let first = self.random.usize(..self.held.len() / size) * size;
            for at in (first..first + size).rev() {
                released.push(self.checker.release(&self.held.swap_remove(at)));
            }
        }
        released
    }

    fn shortfall(&self, is_resting: bool) -> usize {
        let lacking = self.plan.held - self.held.len() - self.in_flight;
        match self.plan.workload {
            Workload::LifeCycle if is_resting && self.asked > 0 => 0,
            Workload::LifeCycle => lacking,
            // To raise the count of a gang that still waits would make it larger.
            _ if self.plan.gang.is_some() && self.in_flight > 0 => 0,
            _ if self.plan.gang.is_some() => lacking.min(self.plan.swapped),
            _ => lacking.min(MOST_OUTSTANDING.saturating_sub(self.in_flight)),
        }
    }

    fn ask_for(&mut self, containers: usize) -> Result<Vec<Ask>> {
        let first = self.asked + 1;
        self.asked += containers as u64;
        self.in_flight += containers;
        if let Some(size) = self.plan.gang {
            let ask = |number| {
                let gang = Some(format!("gang-{number}").parse()?);
                Ok(Ask { gang, ..self.checker.ask_more(number as u64, size)? })
            };
            return (0..containers / size).map(ask).collect();
        }
        let mut host = || self.random.usize(..self.fleet.names.len());
        match self.plan.workload {
            _ if containers == 0 => Ok(Vec::new()),
            Workload::Hosts => (first..=self.asked)
                .map(|request| self.checker.ask_near(request, [host(), host(), host()]))
                .collect(),
            Workload::LifeCycle if first == 1 => {
                let launch = Some(LaunchSpec::command(["/bin/true"]).into());
                Ok(vec![Ask { launch, ..self.checker.ask_anywhere(containers)? }])
            }
            _ => Ok(vec![self.checker.ask_anywhere(containers)?]),
        }
    }
}
