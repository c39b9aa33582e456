//! How long a quiet user waits for a grant, while another user sends heavy calls in a loop.

mod heavy;
mod kinds;
mod quiet;

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::builder::{PossibleValue, PossibleValuesParser};
use creel_load::{Fleet, Layout, LoadTest, ResourceManager, percentile};

use crate::Args;
use crate::caller::{App, Caller};
use crate::report::Section;
use crate::report::Target::AtMost;
use heavy::HeavyUser;
use kinds::{KINDS, Kind};
use quiet::Waits;

struct Trial {
    waits: Waits,
    heavy_calls: usize,
}

impl Trial {
    fn millis(&self, percent: usize) -> f64 {
        percentile(self.waits.millis.iter().copied(), percent)
    }
}

struct Sample {
    alone: Trial,
    beside: Vec<Trial>,
}

pub fn names() -> PossibleValuesParser {
    PossibleValuesParser::new(KINDS.iter().map(|it| PossibleValue::new(it.name).help(it.title)))
}

pub async fn run(args: &Args) -> Result<()> {
    let is_chosen =
        |kind: &&Kind| args.heavy.is_empty() || args.heavy.iter().any(|name| name == kind.name);
    let kinds = Vec::from_iter(KINDS.iter().filter(is_chosen));
    let sample = async |args: &Args| {
        let (alone, mut beside) = (alone(args).await?, Vec::new());
        for kind in &kinds {
            beside.push(trial(args, Some(kind)).await.context(kind.title)?);
        }
        Ok(Sample { alone, beside })
    };
    let title = format!("A quiet user's ask to grant: {} GPU nodes", args.size.nodes);
    let rows = Section::new(&title, args.repeat(sample).await?);
    rows.figure("alone, p99 ms", |it| it.alone.millis(99));
    rows.figure("  longest, ms", |it| it.alone.millis(100));
    rows.figure("  asks not granted in time", |it| it.alone.waits.cut_short as f64);
    for (at, kind) in kinds.iter().enumerate() {
        rows.figure(&format!("{}, p99 ms", kind.title), |it| it.beside[at].millis(99));
        rows.judge("  more than alone, ms", AtMost(20.0), |it| {
            it.beside[at].millis(99) - it.alone.millis(99)
        });
        rows.figure("  longest, ms", |it| it.beside[at].millis(100));
        rows.figure("  asks not granted in time", |it| it.beside[at].waits.cut_short as f64);
        rows.figure("  heavy calls completed", |it| it.beside[at].heavy_calls as f64);
    }
    Ok(())
}

/// The middle of three, since one slow baseline would let every kind pass.
async fn alone(args: &Args) -> Result<Trial> {
    let mut trials = [trial(args, None).await?, trial(args, None).await?, trial(args, None).await?];
    trials.sort_by(|a, b| a.millis(99).total_cmp(&b.millis(99)));
    let [_, middle, _] = trials;
    Ok(middle)
}

/// Each has a new resource manager, since the last may be busy with a heavy call for minutes.
async fn trial(args: &Args, kind: Option<&Kind>) -> Result<Trial> {
    let mut heavy_calls = 0;
    let waits = on_new_cluster(args, async |manager, fleet, app| {
        let Some(kind) = kind else {
            return ask_beside(args, fleet, app, std::future::pending()).await;
        };
        let heavy = HeavyUser::prepare(manager, fleet, kind).await?;
        ask_beside(args, fleet, app, heavy.call_for_ever(&mut heavy_calls)).await
    });
    Ok(Trial { waits: waits.await?, heavy_calls })
}

/// The quiet user's 99th percentile in milliseconds, while `work` goes on.
pub async fn wait_beside(
    args: &Args,
    work: impl AsyncFnOnce(&ResourceManager) -> Result<Infallible>,
) -> Result<f64> {
    let waits = on_new_cluster(args, async |manager, fleet, app| {
        ask_beside(args, fleet, app, work(manager)).await
    });
    Ok(percentile(waits.await?.millis, 99))
}

async fn ask_beside(
    args: &Args,
    fleet: &Arc<Fleet>,
    app: App,
    work: impl Future<Output = Result<Infallible>>,
) -> Result<Waits> {
    tokio::select! {
        biased;
        waits = quiet::ask_steadily(app, fleet.clone(), args.short_window()) => waits,
        failed = work => match failed? {},
    }
}

/// `measure` is given the quiet user's application.
async fn on_new_cluster(
    args: &Args,
    measure: impl AsyncFnOnce(&ResourceManager, &Arc<Fleet>, App) -> Result<Waits>,
) -> Result<Waits> {
    let mut manager = args.start_manager().await?;
    let mut test = LoadTest::new(&manager, Layout::with_gpus(args.size.nodes as usize))?;
    test.join_nodes().await?;
    let fleet = test.fleet.clone();
    let measured = async {
        let app = Caller::user(&manager, "quiet").await?.submit().await?;
        measure(&manager, &fleet, app).await
    };
    let waits = test.during(measured).await?;
    test.stop().await;
    manager.kill().await?;
    Ok(waits)
}
