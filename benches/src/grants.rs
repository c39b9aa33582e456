//! Grants a second, and the time from an ask to its grant. Each workload has a new resource manager.

use std::time::Instant;

use anyhow::Result;
use creel_common::credentials::Secret;
use creel_load::{LoadTest, ResourceManager, RouteConnection, Throughput, Workload, median};

use crate::Args;
use crate::baseline::BareSqlite;
use crate::report::Section;
use crate::report::Target::{AtLeast, AtMost};

pub const TIMED_CALLS: usize = 1000;

struct Sample {
    bare_per_second: f64,
    grants: Throughput,
    hosts: Throughput,
    life_cycle: Throughput,
    at_half: Throughput,
    commit_millis: f64,
    call_millis: f64,
    quiet_millis: f64,
}

pub async fn run(args: &Args) -> Result<()> {
    let title = format!("Grants: {} nodes, {} masters", args.size.nodes, args.size.masters);
    let rows = Section::new(&title, args.repeat(sample).await?);
    let rate = |it: &Throughput| it.grants_per_second;
    let cpu = |it: &Throughput| it.cpu_micros_per_grant.unwrap_or(f64::NAN);
    rows.figure("bare SQLite, containers/s", |it| it.bare_per_second);
    rows.figure("one ID, grants/s", |it| rate(&it.grants));
    rows.judge("  % of bare SQLite", AtLeast(35.0), |it| {
        100.0 * rate(&it.grants) / it.bare_per_second
    });
    rows.figure("  RM CPU a grant, µs", |it| cpu(&it.grants));
    rows.figure("an ID and three hosts each, grants/s", |it| rate(&it.hosts));
    rows.judge("  % of one ID", AtLeast(50.0), |it| 100.0 * rate(&it.hosts) / rate(&it.grants));
    rows.judge("  % node-local", AtLeast(95.0), |it| {
        100.0 * it.hosts.node_local_share.unwrap_or(f64::NAN)
    });
    rows.figure("  RM CPU a grant, µs", |it| cpu(&it.hosts));
    rows.figure("whole life cycles/s", |it| rate(&it.life_cycle));
    rows.judge("  % of one ID", AtLeast(20.0), |it| {
        100.0 * rate(&it.life_cycle) / rate(&it.grants)
    });
    rows.figure("  RM CPU a life cycle, µs", |it| cpu(&it.life_cycle));
    rows.figure("one bare commit, ms", |it| it.commit_millis);
    rows.figure("one empty HTTP call, ms", |it| it.call_millis);
    rows.figure("ask to grant when quiet, median ms", |it| it.quiet_millis);
    rows.judge("  over 3 x (commit + call) + 0.5 ms", AtMost(1.0), |it| {
        it.quiet_millis / (3.0 * (it.commit_millis + it.call_millis) + 0.5)
    });
    rows.figure("half the peak load, grants/s", |it| rate(&it.at_half));
    rows.judge("  ask to last grant, p99 ms", AtMost(50.0), |it| it.at_half.p99_wait_millis);
    Ok(())
}

async fn sample(args: &Args) -> Result<Sample> {
    let throughput = async |workload| {
        let manager = args.start_manager().await?;
        load_test_of(manager, args, async |test| test.throughput(args.size, workload, None).await)
            .await
    };
    // The baseline takes under a second, in which a shared machine may be unusually fast or slow.
    let bare = || [(); 3].map(|()| BareSqlite::create(&args.scratch)?.containers_per_second());
    let before = bare();
    let grants = throughput(Workload::Grants).await?;
    let bare_per_second = median(before.into_iter().chain(bare()).collect::<Result<Vec<_>>>()?);
    let hosts = throughput(Workload::Hosts).await?;
    let life_cycle = throughput(Workload::LifeCycle).await?;
    let commit_millis = BareSqlite::create(&args.scratch)?.commit_millis()?;
    let half = Some(grants.grants_per_second / 2.0);
    let manager = args.start_manager().await?;
    let (call_millis, quiet_millis, at_half) = load_test_of(manager, args, async |test| {
        let call = empty_call_millis(test.manager).await?;
        let quiet = median(test.ask_to_grant(TIMED_CALLS).await?);
        Ok((call, quiet, test.throughput(args.size, Workload::Grants, half).await?))
    })
    .await?;
    Ok(Sample {
        bare_per_second,
        grants,
        hosts,
        life_cycle,
        at_half,
        commit_millis,
        call_millis,
        quiet_millis,
    })
}

pub async fn load_test_of<T>(
    mut manager: ResourceManager,
    args: &Args,
    measure: impl AsyncFnOnce(&mut LoadTest<'_>) -> Result<T>,
) -> Result<T> {
    let mut test = LoadTest::new(&manager, args.size.layout()?)?;
    test.join_nodes().await?;
    let measured = measure(&mut test).await?;
    test.check().await?;
    test.stop().await;
    manager.kill().await?;
    Ok(measured)
}

async fn empty_call_millis(manager: &ResourceManager) -> Result<f64> {
    let mut connection =
        RouteConnection::open(&manager.admin, "/healthz", &Secret::generate()?).await?;
    let mut times = Vec::new();
    for _ in 0..TIMED_CALLS {
        let start = Instant::now();
        connection.get().await?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    Ok(median(times))
}
