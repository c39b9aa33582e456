//! The two measurements that size a resource manager: its peak rate, and the time from an ask to its grant.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use creel_common::time::Span;
use creel_common::wire::AllocateCall;
use serde::Serialize;

use crate::{Churn, Daemon, GrantChecker, Layout, LoadTest, Plan, Workload, percentile};

const HELD: usize = 500;

#[derive(Clone, Copy, clap::Args, Serialize)]
pub struct LoadSize {
    /// Simulated nodes of 64 slots, each with a parked long poll
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub nodes: u32,
    /// Application masters, each holding 500 containers
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub masters: u32,
    /// The length of a measurement, which follows a warm-up of 2/5 of that
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    pub seconds: u64,
}

impl LoadSize {
    pub fn layout(&self) -> Result<Layout> {
        let layout = Layout::of(self.nodes as usize);
        let needed = (self.masters as usize * HELD).div_ceil(layout.slots as usize);
        ensure!(
            needed <= layout.nodes,
            "{} masters need {needed} nodes; give more --nodes or fewer --masters",
            self.masters
        );
        Ok(layout)
    }
}

#[derive(Serialize)]
pub struct Throughput {
    /// In a life cycle, containers that have ended.
    pub grants_per_second: f64,
    /// `None` unless the resource manager is a process of this one's.
    pub cpu_micros_per_grant: Option<f64>,
    pub node_local_share: Option<f64>,
    /// At a set rate: from when a call was due until its last grant.
    #[serde(skip)]
    pub p99_wait_millis: f64,
}

impl LoadTest<'_> {
    /// At `rate` grants a second, or else as many as it can.
    pub async fn throughput(
        &mut self,
        size: LoadSize,
        workload: Workload,
        rate: Option<f64>,
    ) -> Result<Throughput> {
        let plans = vec![Plan::new(workload, HELD); size.masters as usize];
        self.throughput_of(&plans, Duration::from_secs(size.seconds), rate).await
    }

    /// The same with a master for each plan.
    pub async fn throughput_of(
        &mut self,
        plans: &[Plan],
        window: Duration,
        rate: Option<f64>,
    ) -> Result<Throughput> {
        let (churn, daemon) = (Churn::start(self, plans, rate).await?, self.manager.daemon());
        let all_do = |workload| plans.iter().all(|plan| plan.workload == workload);
        let done = if all_do(Workload::LifeCycle) { &churn.completions } else { &churn.grants };
        let read = || {
            let counts = [done, &churn.node_local].map(|count| count.load(Relaxed) as f64);
            (Instant::now(), daemon.and_then(Daemon::cpu_time), counts, churn.take_waits())
        };
        churn.is_resting.store(false, Relaxed);
        self.pause(window * 2 / 5).await?;
        let (start, cpu_before, [done_before, local_before], _) = read();
        self.pause(window).await?;
        let (end, cpu, [done, local], waits) = read();
        churn.is_resting.store(true, Relaxed);

        let grants = done - done_before;
        ensure!(grants > 0.0, "nothing was granted in {window:?}");
        Ok(Throughput {
            grants_per_second: grants / (end - start).as_secs_f64(),
            cpu_micros_per_grant: (cpu.zip(cpu_before))
                .map(|(cpu, before)| (cpu - before).as_micros() as f64 / grants),
            node_local_share: all_do(Workload::Hosts).then(|| (local - local_before) / grants),
            p99_wait_millis: percentile(waits.iter().map(|wait| wait.as_secs_f64() * 1e3), 99),
        })
    }

    /// The milliseconds that single asks take to be granted, one after the other.
    pub async fn ask_to_grant(&mut self, asks: usize) -> Result<Vec<f64>> {
        let [mut connection] = self.submit().await?;
        let mut checker = GrantChecker::new(self.fleet.clone(), false);
        self.during(async {
            let mut waits = Vec::new();
            for _ in 0..asks {
                let call = AllocateCall {
                    ack: Some(checker.cursor()),
                    wait: Some(Span::from_secs(10)),
                    ask: vec![checker.ask_anywhere(1)?],
                    ..AllocateCall::default()
                };
                let start = Instant::now();
                let grants = checker.read(&connection.post(&call).await?)?.grants;
                waits.push(start.elapsed().as_secs_f64() * 1e3);
                ensure!(grants.len() == 1, "an ask was not granted within 10 s");

                let (ack, release) = (Some(checker.cursor()), vec![checker.release(&grants[0])]);
                let call = AllocateCall { ack, release, ..AllocateCall::default() };
                checker.read(&connection.post(&call).await?)?;
            }
            Ok(waits)
        })
        .await
    }
}
