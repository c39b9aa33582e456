//! A sweep of 100,000 tasks, beside one of 1,000.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::creel;
use crate::Args;
use crate::processes::{output_of, start_node};
use crate::report::Section;

/// How many tasks' ends are waited for.
const TIMED: u64 = 1000;

struct Trial {
    submit_ms: f64,
    tasks_per_second: f64,
    status_ms: f64,
}

pub async fn run(args: &Args) -> Result<()> {
    let sample = async |args: &Args| Ok([trial(args, 10).await?, trial(args, 1000).await?]);
    let rows = Section::new("A sweep of 100,000 tasks", args.repeat(sample).await?);
    rows.figure("creel submit, ms", |[_, large]| large.submit_ms);
    rows.figure("creel status, ms", |[_, large]| large.status_ms);
    rows.figure("its first 1,000, tasks/s", |[_, large]| large.tasks_per_second);
    rows.figure("  over a sweep of 1,000", |[small, large]| {
        large.tasks_per_second / small.tasks_per_second
    });
    Ok(())
}

async fn trial(args: &Args, hundreds: u32) -> Result<Trial> {
    let mut manager = args.start_manager().await?;
    let mut node = start_node(args, &manager, &[]).await?;
    let mut submit = creel(args, &manager, &["submit", "--queue=q0", "--param=a=1..100"])?;
    submit.arg(format!("--param=b=1..{hundreds}")).args(["--", "/bin/true", "@param.b@"]);
    let start = Instant::now();
    let id = output_of(&mut submit).await?;
    let submit_ms = start.elapsed().as_secs_f64() * 1e3;
    loop {
        let app = manager.admin.app(id.trim().parse()?).await?;
        if app.tasks.is_some_and(|tasks| tasks.succeeded >= TIMED) {
            break;
        }
        ensure!(!app.state.has_ended(), "the sweep is {}", app.state);
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let tasks_per_second = TIMED as f64 / start.elapsed().as_secs_f64();
    let start = Instant::now();
    output_of(&mut creel(args, &manager, &["status", id.trim()])?).await?;
    let status_ms = start.elapsed().as_secs_f64() * 1e3;
    if !manager.admin.app(id.trim().parse()?).await?.state.has_ended() {
        output_of(&mut creel(args, &manager, &["kill", id.trim()])?).await?;
    }
    while manager.admin.app(id.trim().parse()?).await?.live_containers > 0 {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    node.kill().await?;
    manager.kill().await?;
    Ok(Trial { submit_ms, tasks_per_second, status_ms })
}
