//! What the resource manager writes when it loses a tenth of its nodes, and when large asks change.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use creel_common::lifecycle::{CompletionReason, NodeState};
use creel_common::names::HostName;
use creel_common::wire::AllocateReply;
use creel_load::{Daemon, Layout, LoadTest, ResourceManager, RouteConnection};
use rusqlite::{Connection, OpenFlags};
use serde_json::json;

use crate::Args;
use crate::caller::{Asks, Caller};
use crate::report::Section;

/// One node in this many is lost, and there are as many applications as lost nodes.
const ONE_IN: usize = 10;
const HELD: usize = 5;
const SETTINGS: &str = "[timeouts]\nnode = \"10s\"\n";
const TIME_TO_SETTLE: Duration = Duration::from_secs(1);
const LARGE_ASKS: usize = 50;
const SPEC_BYTES: usize = 100_000;
const CHANGES: usize = 10;
const MIB: f64 = (1 << 20) as f64;

struct Loss {
    containers: f64,
    rows: f64,
    bytes: f64,
}

/// What all the masters have heard.
#[derive(Default)]
struct Heard {
    grants: AtomicUsize,
    grants_on_lost_nodes: AtomicUsize,
    lost_containers: AtomicUsize,
    /// Each node counts once for each master.
    lost_nodes: AtomicUsize,
}

pub async fn run(args: &Args) -> Result<()> {
    let (nodes, apps) = (args.size.nodes, (args.size.nodes as usize).div_ceil(ONE_IN));
    let sample =
        async |args: &Args| Ok([loss(args, 1, apps * HELD).await?, loss(args, apps, HELD).await?]);
    let title = format!("Writes: {apps} of {nodes} nodes are lost");
    let rows = Section::new(&title, args.repeat(sample).await?);
    for (at, name) in
        ["1 application".to_owned(), format!("{apps} applications")].iter().enumerate()
    {
        rows.figure(&format!("under {name}, containers lost"), |it| it[at].containers);
        rows.figure("  rows added", |it| it[at].rows);
        rows.figure("  rows for each container lost", |it| it[at].rows / it[at].containers);
        rows.figure("  written, MiB", |it| it[at].bytes / MIB);
    }

    let sample =
        async |args: &Args| Ok([change(args, "count").await?, change(args, "priority").await?]);
    let title = "Writes: ten calls change 50 asks that have 100 KB of launch spec each";
    let rows = Section::new(title, args.repeat(sample).await?);
    rows.figure("of count, MiB", |[count, _]| count / MIB);
    rows.figure("of priority, MiB", |[_, priority]| priority / MIB);
    rows.figure("  over count", |[count, priority]| priority / count);
    Ok(())
}

async fn loss(args: &Args, apps: usize, held: usize) -> Result<Loss> {
    let mut manager = ResourceManager::start_with(&args.creel, &args.scratch, "", SETTINGS).await?;
    let mut test = LoadTest::new(&manager, Layout::of(args.size.nodes as usize))?;
    test.join_nodes().await?;
    let doomed = Arc::new(HashSet::from_iter(test.fleet.names.iter().step_by(ONE_IN).cloned()));
    let heard = Arc::new(Heard::default());
    for _ in 0..apps {
        let [connection] = test.submit().await?;
        test.spawn(master(connection, held, doomed.clone(), heard.clone()));
    }
    test.until(|| heard.grants.load(Relaxed) == apps * held).await?;
    let containers = heard.grants_on_lost_nodes.load(Relaxed);
    ensure!(containers > 0, "no container is on a node that is to be lost; give more --nodes");
    test.pause(TIME_TO_SETTLE).await?;

    let (rows_before, bytes_before) = (count_rows(&manager)?, written(&manager)?);
    for number in (0..test.fleet.names.len()).step_by(ONE_IN) {
        test.silence_node(number)?;
    }
    let has_heard_all = || {
        heard.lost_nodes.load(Relaxed) == apps * doomed.len()
            && heard.lost_containers.load(Relaxed) == containers
    };
    test.until(has_heard_all).await.context("the masters did not hear of every loss")?;
    test.pause(TIME_TO_SETTLE).await?;
    let (rows, bytes) = (count_rows(&manager)? - rows_before, written(&manager)? - bytes_before);
    test.check().await?;
    test.stop().await;
    manager.kill().await?;
    Ok(Loss { containers: containers as f64, rows, bytes })
}

/// It asks once, and then only listens.
async fn master(
    mut connection: RouteConnection,
    held: usize,
    doomed: Arc<HashSet<HostName>>,
    heard: Arc<Heard>,
) -> Result<Infallible> {
    let mut call = json!({"wait": "30s", "ask": Asks::one(held, json!({})).asks});
    let mut lost = HashSet::new();
    loop {
        let reply: AllocateReply = serde_json::from_slice(&connection.post(&call).await?)?;
        call = json!({"wait": "30s", "ack": reply.cursor});
        let at_risk = reply.allocated.iter().filter(|grant| doomed.contains(&grant.node));
        heard.grants_on_lost_nodes.fetch_add(at_risk.count(), Relaxed);
        heard.grants.fetch_add(reply.allocated.len(), Relaxed);
        for ended in reply.completed {
            let is_lost =
                ended.reason == CompletionReason::NodeLost && doomed.contains(&ended.node);
            ensure!(is_lost, "{} ended as {}, which nobody here caused", ended.id, ended.reason);
            heard.lost_containers.fetch_add(1, Relaxed);
        }
        for node in reply.updated_nodes.into_iter().filter(|node| node.state == NodeState::Lost) {
            ensure!(doomed.contains(&node.name), "{} was lost, although it calls", node.name);
            heard.lost_nodes.fetch_add(lost.insert(node.name).into(), Relaxed);
        }
    }
}

/// The bytes written for the changes of `field`. There are no nodes, so the asks wait.
async fn change(args: &Args, field: &str) -> Result<f64> {
    let mut manager = args.start_manager().await?;
    let large = |_| {
        let content = String::from_iter((0..SPEC_BYTES).map(|_| fastrand::alphanumeric()));
        json!({"launch": {"command": ["/bin/true"], "files": [{"path": "input", "content": content}]}})
    };
    let app = Caller::user(&manager, "user").await?.start(Asks::waiting(LARGE_ASKS, large)).await?;
    let mut connection = app.connect("allocate").await?;
    tokio::time::sleep(TIME_TO_SETTLE).await;
    let before = written(&manager)?;
    for value in 2..2 + CHANGES {
        let asks = Asks::waiting(LARGE_ASKS, |_| json!({field: value})).asks;
        connection.post(&json!({"ask": asks})).await?;
    }
    tokio::time::sleep(TIME_TO_SETTLE).await;
    let bytes = written(&manager)? - before;
    manager.kill().await?;
    Ok(bytes)
}

fn written(manager: &ResourceManager) -> Result<f64> {
    let bytes = manager.daemon().and_then(Daemon::written_bytes).filter(|bytes| *bytes > 0);
    Ok(bytes.context("the system counts no writes; give a --scratch that is on a disk")? as f64)
}

/// In all the tables.
fn count_rows(manager: &ResourceManager) -> Result<f64> {
    let file = manager.directory().context("it has no data directory")?.join("creel.db");
    let database = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let mut tables = database.prepare("SELECT name FROM sqlite_schema WHERE type = 'table'")?;
    let mut rows = 0.0;
    for table in tables.query_map([], |row| row.get::<_, String>(0))? {
        let query = format!("SELECT count(*) FROM \"{}\"", table?);
        rows += database.query_row(&query, [], |row| row.get::<_, f64>(0))?;
    }
    Ok(rows)
}
