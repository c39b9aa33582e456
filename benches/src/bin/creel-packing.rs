//! The GPU-packing experiment of Weng and others (USENIX ATC 2023), through the real scheduler.
//!
//! Tasks are offered one at a time, and none ends. One that does not fit at once is dropped.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use creel_common::labels::Labels;
use creel_common::node::NodeDescription;
use creel_common::resource_request::Ask;
use creel_common::resources::{Offer, Resource, UNIT};
use creel_common::sharing::PlacementPolicy;
use creel_common::time::{Span, Timestamp};
use creel_scheduler::{
    Allocation, Epoch, Journal, NewApp, RegisteringNode, Scheduler, Settings, input,
};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

const DEMAND_PERCENT: u64 = 130;
const NOW: Timestamp = Timestamp(1);

/// Measures how much GPU capacity each placement policy allocates.
#[derive(Parser)]
struct Args {
    /// The folder with openb_node_list_gpu_node.csv and openb_pod_list_default.csv
    traces: PathBuf,
    /// Shuffles of the trace
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    seeds: u64,
    /// Between arrivals. Within a burst, the scheduler ranks the nodes less exactly
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(..=60_000))]
    interval_ms: u64,
}

#[derive(Deserialize)]
struct Node {
    sn: String,
    cpu_milli: u64,
    memory_mib: u64,
    gpu: u64,
    model: String,
}

#[derive(Deserialize)]
struct Task {
    cpu_milli: u64,
    memory_mib: u64,
    num_gpu: u64,
    gpu_milli: u64,
    /// The models that will do, with `|` between. Empty for any.
    gpu_spec: String,
}

impl Node {
    fn joining(&self) -> Result<RegisteringNode> {
        let mut offer = Offer::machine(0, self.memory_mib);
        offer.override_with(&format!("cpu:{};gpu:{}", self.cpu_milli as f64 / 1000.0, self.gpu))?;
        offer.labels.insert(Resource::Gpu, Labels::new([("name", &self.model)])?);
        Ok(RegisteringNode::first(NodeDescription::new(
            self.sn.parse()?,
            self.sn.parse()?,
            1,
            offer,
        )))
    }
}

impl Task {
    fn gpu(&self) -> u64 {
        self.num_gpu * self.gpu_milli
    }

    fn ask(&self, number: usize) -> Result<Ask> {
        let [cpu, gpu] =
            [self.cpu_milli, self.gpu()].map(|thousandths| thousandths as f64 / 1000.0);
        let mut ask = json!({"id": number.to_string(), "resources": {"cpu": cpu, "memory": self.memory_mib, "gpu": gpu}});
        if !self.gpu_spec.is_empty() {
            ask["constraint"] =
                format!("gpu.name in [{}]", self.gpu_spec.replace('|', ", ")).into();
        }
        Ok(serde_json::from_value(ask)?)
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let nodes: Vec<Node> = read(&args.traces.join("openb_node_list_gpu_node.csv"))?;
    let tasks: Vec<Task> = read(&args.traces.join("openb_pod_list_default.csv"))?;
    ensure!(tasks.iter().any(|task| task.gpu() > 0), "no task asks for a GPU");
    let capacity = nodes.iter().map(|node| node.gpu * UNIT).sum::<u64>();
    let (gpus, seeds) = (capacity / UNIT, args.seeds);
    println!("{} nodes, {gpus} GPUs; GPU capacity allocated over {seeds} seeds", nodes.len());
    println!("{:<10}{:>8}{:>8}{:>8}", "placement", "mean", "least", "most");
    for placement in [PlacementPolicy::Spread, PlacementPolicy::Auto, PlacementPolicy::Pack] {
        let mut shares = Vec::new();
        for seed in 0..args.seeds {
            let allocated =
                allocate(&nodes, &arrivals(&tasks, capacity, seed), placement, args.interval_ms)?;
            shares.push(100.0 * allocated as f64 / capacity as f64);
        }
        shares.sort_by(f64::total_cmp);
        let mean = shares.iter().sum::<f64>() / shares.len() as f64;
        let (least, most) = (shares[0], shares[shares.len() - 1]);
        println!("{placement:<10}{mean:>7.2}%{least:>7.2}%{most:>7.2}%");
    }
    Ok(())
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let rows = csv::Reader::from_path(path).and_then(|mut file| file.deserialize().collect());
    rows.with_context(|| format!("cannot read {}", path.display()))
}

/// The trace shuffled, and then drawn from again for as long as demand stays within its limit.
fn arrivals(tasks: &[Task], capacity: u64, seed: u64) -> Vec<&Task> {
    let (mut random, mut arrivals) = (fastrand::Rng::with_seed(seed), Vec::from_iter(tasks));
    random.shuffle(&mut arrivals);
    let mut demand = tasks.iter().map(Task::gpu).sum::<u64>();
    arrivals.extend(std::iter::from_fn(|| random.choice(tasks)).take_while(|task| {
        demand += task.gpu();
        demand * 100 <= capacity * DEMAND_PERCENT
    }));
    arrivals
}

/// The thousandths of a GPU that are held at the end.
fn allocate(
    nodes: &[Node],
    arrivals: &[&Task],
    placement: PlacementPolicy,
    interval: u64,
) -> Result<u64> {
    let settings =
        Settings { placement, unlaunched_timeout: Span::from_secs(1 << 30), ..Settings::default() };
    let mut scheduler =
        Scheduler::recover(settings, Epoch { number: 1, started_at: NOW }, 0, Journal::default())?;
    for node in nodes {
        scheduler.at(NOW).apply(input::RegisterNode { joining: node.joining()? })?;
    }
    let new = NewApp::new("packing".to_owned(), "bench".parse()?);
    let app = scheduler.at(NOW).apply(input::Submit { new })?.id;
    let (mut cancel, mut ack, mut granted) = (Vec::new(), None, 0);
    for (number, task) in arrivals.iter().enumerate() {
        let ask = vec![task.ask(number)?];
        let call = Allocation { ack, cancel, ask, ..Allocation::default() };
        let now = NOW + Span::from_millis(number as u64 * interval);
        scheduler.at(now).apply(input::Allocate { app, call })?;
        while scheduler.next_deadline().is_some_and(|deadline| deadline <= now) {
            scheduler.at(now).apply(input::Schedule { budget: 100 })?;
        }
        let grant = scheduler.take_output().messages.events.pop();
        granted += grant.as_ref().map_or(0, |_| task.gpu());
        ack = grant.map(|event| event.number());
        cancel = vec![number.to_string().parse()?];
    }
    let problems = scheduler.check();
    ensure!(problems.is_empty(), "the scheduler's check failed: {problems:?}");
    let held = scheduler.cluster().usage.allocated.get(&Resource::Gpu);
    ensure!(held == granted, "its total differs from its grants");
    Ok(granted)
}
