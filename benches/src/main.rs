//! Measures grants a second over HTTP, with authentication and commits on, beside bare SQLite.

mod baseline;
mod master;
mod nodes;
mod server;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tokio::task::JoinSet;

use master::{HELD, Master, Workload};
use nodes::{Fleet, SLOTS_PER_NODE};
use server::Server;

const WARM_UP: Duration = Duration::from_secs(2);

/// Starts a resource manager on loopback, and loads it through its public API.
#[derive(Parser)]
struct Args {
    /// The `creel` binary to measure
    #[arg(long)]
    creel: PathBuf,
    /// Simulated nodes, each long-polling
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    /// Application masters, each holding 500 containers
    #[arg(long, default_value_t = 100)]
    masters: usize,
    /// The length of each measurement
    #[arg(long, default_value_t = 5)]
    seconds: u64,
    /// Measurements of each workload, each on a new database
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Only this workload
    #[arg(long)]
    only: Option<Workload>,
}

struct Sample {
    grants_per_second: f64,
    baseline_per_second: f64,
    cpu_micros_per_grant: f64,
    node_local_share: f64,
}

/// What all the masters have been granted so far.
#[derive(Default)]
struct Tally {
    grants: AtomicU64,
    node_local: AtomicU64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(
        args.masters * HELD <= args.nodes * SLOTS_PER_NODE,
        "{} nodes cannot hold what {} masters ask for",
        args.nodes,
        args.masters
    );
    creel_common::server::raise_open_file_limit();
    println!(
        "{} nodes, {} masters; medians of {} runs of {} s",
        args.nodes, args.masters, args.runs, args.seconds
    );
    println!(
        "{:<22}{:>10}{:>15}{:>8}{:>16}{:>12}",
        "workload", "grants/s", "bare SQLite/s", "ratio", "RM CPU/grant", "node-local"
    );
    for workload in
        args.only.map_or(vec![Workload::OneId, Workload::IdPerContainer], |only| vec![only])
    {
        let mut samples = Vec::new();
        for _ in 0..args.runs {
            samples.push(measure(&args, workload).await?);
        }
        let median = |figure: fn(&Sample) -> f64| {
            let mut figures: Vec<f64> = samples.iter().map(figure).collect();
            figures.sort_by(f64::total_cmp);
            figures[figures.len() / 2]
        };
        let node_local = match workload {
            Workload::OneId => "-".to_owned(),
            Workload::IdPerContainer => {
                format!("{:.1}%", 100.0 * median(|sample| sample.node_local_share))
            }
        };
        println!(
            "{:<22}{:>10.0}{:>15.0}{:>7.1}%{:>13.1} µs{node_local:>12}",
            workload.title(),
            median(|sample| sample.grants_per_second),
            median(|sample| sample.baseline_per_second),
            100.0 * median(|sample| sample.grants_per_second / sample.baseline_per_second),
            median(|sample| sample.cpu_micros_per_grant),
        );
    }
    Ok(())
}

async fn measure(args: &Args, workload: Workload) -> Result<Sample> {
    let directory = tempfile::tempdir()?;
    let baseline_per_second =
        baseline::containers_per_second(&directory.path().join("baseline.db"))?;
    let server = Server::start(&args.creel, directory.path()).await?;

    // Each of these runs until it is dropped, or finds a fault.
    let mut load = JoinSet::new();
    let fleet = Arc::new(Fleet::join(&server.joiner, args.nodes, &mut load).await?);
    let tally = Arc::new(Tally::default());
    for number in 0..args.masters {
        load.spawn(
            Master::submit(&server.admin, number, workload, fleet.clone(), tally.clone())
                .await?
                .run(),
        );
    }
    let window = async {
        let read = || {
            anyhow::Ok((
                Instant::now(),
                server.cpu_time()?,
                tally.grants.load(Relaxed),
                tally.node_local.load(Relaxed),
            ))
        };
        tokio::time::sleep(WARM_UP).await;
        let (start, cpu_before, grants_before, local_before) = read()?;
        tokio::time::sleep(Duration::from_secs(args.seconds)).await;
        let (end, cpu, grants, local) = read()?;
        let grants = (grants - grants_before) as f64;
        ensure!(grants > 0.0, "nothing was granted");

        let check = server.admin.check().await?;
        ensure!(check.ok, "the resource manager's check failed: {:?}", check.problems);
        ensure!(
            server.admin.cluster().await?.running_nodes == args.nodes as u64,
            "some nodes were lost"
        );
        Ok(Sample {
            grants_per_second: grants / (end - start).as_secs_f64(),
            baseline_per_second,
            cpu_micros_per_grant: (cpu - cpu_before).as_micros() as f64 / grants,
            node_local_share: (local - local_before) as f64 / grants,
        })
    };
    let sample = tokio::select! {
        sample = window => sample?,
        Some(ended) = load.join_next() => match ended?.context("the load generator found a fault")? {},
    };
    load.shutdown().await;
    server.stop().await?;
    Ok(sample)
}
