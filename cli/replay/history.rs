//! `creel replay --since`

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use creel_client::Client;
use creel_common::names::HostName;
use creel_common::time::{Span, Timestamp};
use creel_common::wire::RecordingQuery;
use creel_rm::Config;
use creel_scheduler::{
    Comparison, History, NodeChanges, Outcome, QueueOutcome, USED_RESOURCES, replay_history,
};
use serde::Serialize;
use serde_json::json;

use super::plots;
use crate::connection::Connection;
use crate::output::{self, counted, or_none, row};

const MAX_ADDED_NODES: u32 = 100_000;
pub const UNKNOWN: &str = "A replay cannot know how masters and users would have reacted. Each asks what it really \
asked, and each task runs for as long as it really did, wherever it is placed.";

#[derive(clap::Args)]
#[group(id = "history", conflicts_with = "batch")]
#[command(next_help_heading = "The cluster's past")]
pub struct Args {
    /// How far back to start, such as 7d
    #[arg(long, value_name = "TIME")]
    pub since: Option<Span>,
    /// Add nodes that are each like this one. Repeat it for more kinds
    #[arg(long, value_name = "NODE=COUNT", value_parser = copies)]
    add_nodes: Vec<(HostName, u32)>,
    /// Leave out these nodes
    #[arg(long, value_name = "NODE,...", value_delimiter = ',')]
    remove_nodes: Vec<HostName>,
    /// Where to write the page of plots
    #[arg(long, value_name = "FILE", default_value = "creel-replay.html")]
    plots: PathBuf,
}

fn copies(text: &str) -> Result<(HostName, u32), String> {
    let wanted = || format!("give a node and a count up to {MAX_ADDED_NODES}, as in gpu-01=4");
    let (name, count) = text.split_once('=').ok_or_else(wanted)?;
    let count = count.parse().ok().filter(|it| *it <= MAX_ADDED_NODES).ok_or_else(wanted)?;
    Ok((name.parse().map_err(|error| format!("{error}"))?, count))
}

pub async fn run(
    since: Span,
    Args { add_nodes, remove_nodes, plots, .. }: Args,
    config: Option<Config>,
    connection: &Connection,
) -> Result<()> {
    let history = fetch(&connection.client()?, since).await?;
    ensure!(history.has_work(), "no application has asked for anything in the last {since}");
    let current = history.settings();
    // Partitions that were declared by a command are in no file.
    let declared = || current.partitions.clone();
    let settings = config.map_or_else(|| current.clone(), |it| it.settings_with(declared()));
    let changes = NodeChanges { added: add_nodes, removed: remove_nodes.into_iter().collect() };
    let comparison = replay_history(history, settings, &changes)?;
    if let Some((count, first)) = &comparison.refused {
        let calls = counted(*count, "call");
        output::note(format_args!("creel: the replay refused {calls}, the first because {first}"));
    }
    match connection.json {
        true => output::json(&as_json(&comparison))?,
        false => show(&comparison)?,
    }
    let written = fs::write(&plots, plots::page(&comparison));
    written.with_context(|| format!("cannot write the plots to {}", plots.display()))?;
    output::note(format_args!("\n{UNKNOWN}\nThe plots are in {}", plots.display()));
    Ok(())
}

async fn fetch(client: &Client, since: Span) -> Result<History> {
    let mut download = client.recording(&RecordingQuery { since: Some(since) }).await?;
    let (mut history, mut line) = (History::default(), Vec::new());
    while let Some(piece) = download.next_piece().await? {
        for part in piece.split_inclusive(|byte| *byte == b'\n') {
            line.extend_from_slice(part);
            if line.ends_with(b"\n") {
                let entry = serde_json::from_slice(&std::mem::take(&mut line));
                history.add(entry.context(
                    "cannot read the recording; use the release of creel that the resource manager runs",
                )?)?;
            }
        }
    }
    ensure!(history.is_whole(), "the recording was cut short; try again");
    Ok(history)
}

/// Each queue's outcome as it happened and as it was replayed, and last that of them all.
pub fn by_queue(
    Comparison { happened, replayed, .. }: &Comparison,
) -> impl Iterator<Item = (Option<&str>, [&QueueOutcome; 2])> {
    let queues = happened.queues.iter().zip(replayed.queues.values());
    let queues = queues.map(|((path, real), again)| (Some(path.as_str()), [real, again]));
    queues.chain([(None, [&happened.all, &replayed.all])])
}

#[derive(Serialize)]
struct Figures {
    containers: usize,
    unserved: u64,
    mean_wait_s: Option<f64>,
    p95_wait_s: Option<f64>,
    max_wait_s: Option<f64>,
    #[serde(rename = "use")]
    used: serde_json::Map<String, serde_json::Value>,
    locality: Option<f64>,
    preempted: u64,
}

fn locality(queue: &QueueOutcome) -> Option<f64> {
    (queue.located > 0).then(|| queue.local as f64 / queue.located as f64)
}

fn as_json(comparison: &Comparison) -> serde_json::Value {
    let figures = |outcome: &Outcome, queue: &QueueOutcome| {
        let seconds = |wait: Option<Span>| Some(wait?.duration().as_secs_f64());
        let used = USED_RESOURCES.iter().zip(outcome.use_of(queue));
        Figures {
            containers: queue.waits.len(),
            unserved: queue.unserved,
            mean_wait_s: seconds(queue.mean_wait()),
            p95_wait_s: seconds(queue.wait_of(95)),
            max_wait_s: seconds(queue.wait_of(100)),
            used: used.filter_map(|(it, share)| Some((it.to_string(), share?.into()))).collect(),
            locality: locality(queue),
            preempted: queue.preempted,
        }
    };
    let Comparison { from, to, happened, replayed, .. } = comparison;
    let mut queues = Vec::from_iter(by_queue(comparison).map(|(queue, [real, again])| {
        json!({"queue": queue, "happened": figures(happened, real), "replayed": figures(replayed, again)})
    }));
    let all = queues.pop();
    json!({"from": from, "to": to, "queues": queues, "all": all})
}

fn show(comparison: &Comparison) -> Result<()> {
    let Comparison { from, to, happened, replayed, .. } = comparison;
    output::line(heading(*from, *to))?;
    let has_gpus = [happened, replayed].iter().any(|it| it.use_of(&it.all)[2].is_some());
    let header = [
        "QUEUE",
        " ",
        "CONTAINERS",
        "UNSERVED",
        "MEAN WAIT",
        "95% WAIT",
        "MAX WAIT",
        "CPU",
        "MEMORY",
        if has_gpus { "GPU" } else { "" },
        "LOCAL",
        "PREEMPTED",
    ];
    let row = |name: &str, side: &str, outcome: &Outcome, it: &QueueOutcome| {
        let percent = |share: Option<f64>| or_none(share.map(output::percent));
        let [cpu, memory, gpu] = outcome.use_of(it).map(percent);
        let waits = [it.mean_wait(), it.wait_of(95), it.wait_of(100)];
        let [mean, most, max] = waits.map(|wait| or_none(wait.map(roughly)));
        let (granted, unserved, local) = (it.waits.len(), it.unserved, percent(locality(it)));
        row![name, side, granted, unserved, mean, most, max, cpu, memory, gpu, local, it.preempted]
    };
    let is_shown = |queue: Option<&str>| queue.is_some() || happened.queues.len() > 1;
    let shown = by_queue(comparison).filter(|(queue, _)| is_shown(*queue));
    output::section(
        header,
        shown.flat_map(|(queue, [real, again])| {
            let name = queue.unwrap_or("(all)");
            [row(name, "happened", happened, real), row("", "replayed", replayed, again)]
        }),
    )
}

pub fn heading(from: Timestamp, to: Timestamp) -> String {
    format!("From {} to {}", output::time(from), output::time(to))
}

/// To about two figures.
fn roughly(wait: Span) -> Span {
    let units = [(36_000_000, 3_600_000), (600_000, 60_000), (10_000, 1000), (1000, 100)];
    let unit = units.iter().find(|(from, _)| wait.millis() >= *from).map_or(1, |(_, unit)| *unit);
    Span::from_millis((wait.millis() + unit / 2) / unit * unit)
}
