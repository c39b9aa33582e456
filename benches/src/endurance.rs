//! Memory as a cluster fills and then churns, and the time to restart from all that history.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use creel_load::{Churn, Daemon, Layout, LoadTest, Plan, Workload};

use crate::baseline::BareSqlite;
use crate::report::Section;
use crate::report::Target::AtMost;
use crate::{Args, processes};

const NODES: usize = 10_000;
const MASTERS: usize = 100;
const LIVE: usize = 500_000;
/// Memory is read after each of these many have finished.
const FINISHED: [u64; 2] = [1_000_000, 5_000_000];
const TIME_TO_SETTLE: Duration = Duration::from_secs(2);
/// Every node has then had a poll answered.
const POLL_ROUND: Duration = Duration::from_secs(11);
const MIB: f64 = (1 << 20) as f64;

/// Sizes are resident bytes.
struct Sample {
    idle_rm: f64,
    idle_nm: f64,
    with_nodes: f64,
    with_containers: f64,
    after_finished: Vec<f64>,
    bare_read_millis: f64,
    restart_millis: f64,
}

pub async fn run(args: &Args) -> Result<()> {
    let title = "Memory and restart: 10,000 nodes, 500,000 live containers";
    let rows = Section::new(title, args.repeat(sample).await?);
    rows.judge("idle RM, MiB", AtMost(22.0), |it| it.idle_rm / MIB);
    rows.judge("idle NM with its spawner, MiB", AtMost(22.0), |it| it.idle_nm / MIB);
    rows.judge("a node, KiB", AtMost(30.0), |it| {
        (it.with_nodes - it.idle_rm) / NODES as f64 / 1024.0
    });
    rows.judge("a live container after all the churn, bytes", AtMost(1024.0), |it| {
        (it.after_finished[FINISHED.len() - 1] - it.with_nodes) / LIVE as f64
    });
    rows.figure("with none finished, MiB", |it| it.with_containers / MIB);
    for (at, finished) in FINISHED.into_iter().enumerate() {
        let name = format!("with {} million finished, MiB", finished / 1_000_000);
        rows.figure(&name, |it| it.after_finished[at] / MIB);
    }
    rows.judge("  growth between those, %", AtMost(5.0), |it| {
        100.0 * (it.after_finished[1] / it.after_finished[0] - 1.0)
    });
    rows.figure("bare SQLite reads 500,000 rows, ms", |it| it.bare_read_millis);
    rows.figure("from exec to serving, after kill -9, ms", |it| it.restart_millis);
    rows.judge("  over bare SQLite", AtMost(10.0), |it| it.restart_millis / it.bare_read_millis);
    Ok(())
}

fn resident(daemon: Option<&Daemon>) -> Result<f64> {
    Ok(daemon.and_then(Daemon::resident_bytes).context("cannot read a daemon's memory")? as f64)
}

/// The resource manager, and a real node manager that has joined it.
async fn idle_sizes(args: &Args) -> Result<(f64, f64)> {
    let manager = args.start_manager().await?;
    let node = processes::start_node(args, &manager, &[]).await?;
    tokio::time::sleep(TIME_TO_SETTLE).await;
    let spawner = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", node.pid))?;
    let spawner =
        creel_load::resident_bytes(spawner.trim().parse()?).context("the spawner is gone")?;
    Ok((resident(manager.daemon())?, resident(Some(&node))? + spawner as f64))
}

async fn sample(args: &Args) -> Result<Sample> {
    let (idle_rm, idle_nm) = idle_sizes(args).await?;
    let mut manager = args.start_manager().await?;
    let mut test = LoadTest::new(&manager, Layout::of(NODES))?;
    test.join_nodes().await?;
    test.pause(POLL_ROUND).await?;
    let with_nodes = resident(manager.daemon())?;
    let plans = vec![Plan::new(Workload::Grants, LIVE / MASTERS); MASTERS];
    let churn = Churn::start(&mut test, &plans, None).await?;
    test.pause(TIME_TO_SETTLE).await?;
    let with_containers = resident(manager.daemon())?;
    let mut after_finished = Vec::new();
    for finished in FINISHED {
        churn.is_resting.store(false, Relaxed);
        test.until(|| churn.completions.load(Relaxed) >= finished).await?;
        churn.is_resting.store(true, Relaxed);
        test.pause(TIME_TO_SETTLE).await?;
        after_finished.push(resident(manager.daemon())?);
    }
    test.check().await?;
    test.stop().await;
    manager.kill().await?;

    let bare = BareSqlite::create(&args.scratch)?;
    bare.containers_per_second()?;
    let bare_read_millis =
        creel_load::median([bare.read_millis()?, bare.read_millis()?, bare.read_millis()?]);
    let start = Instant::now();
    manager.start_again().await?;
    let live = manager.admin.cluster().await?.live_containers;
    let restart_millis = start.elapsed().as_secs_f64() * 1e3;
    ensure!(live == LIVE as u64, "{live} containers are live after the restart");
    let check = manager.admin.check().await?;
    ensure!(check.ok, "the check after the restart failed: {:?}", check.problems);
    manager.kill().await?;
    Ok(Sample {
        idle_rm,
        idle_nm,
        with_nodes,
        with_containers,
        after_finished,
        bare_read_millis,
        restart_millis,
    })
}
