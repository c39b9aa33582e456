//! `creel replay --swf`

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use creel_common::resource_request::MAX_GANG_CONTAINERS;
use creel_common::time::Span;
use creel_rm::Config;
use creel_scheduler::{BatchJob, replay_batch};
use serde::Serialize;

use super::swf;
use crate::output::{self, counted};

const MAX_NODES: u64 = 100_000;
/// A shorter job counts as this long in the slowdown, which it would otherwise swamp.
const SHORTEST_SECONDS: f64 = 10.0;

#[derive(clap::Args)]
#[group(id = "batch")]
#[command(next_help_heading = "A batch log")]
pub struct Args {
    /// The log, in the Standard Workload Format. Each job is a gang, with a whole node for each processor
    #[arg(long, value_name = "FILE", requires = "nodes")]
    swf: Option<PathBuf>,
    /// How many nodes the cluster has. Larger jobs are left out
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..=MAX_NODES))]
    nodes: Option<u64>,
    /// Make jobs arrive this many times as fast
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = load)]
    load: f64,
    /// Hide the jobs' time limits from the scheduler
    #[arg(long)]
    hide_limits: bool,
}

fn load(text: &str) -> Result<f64, &'static str> {
    let factor = text.parse().ok().filter(|factor| (0.001..=1000.0).contains(factor));
    factor.ok_or("give a number from 0.001 to 1000, such as 1.25")
}

#[derive(Serialize)]
struct Report {
    jobs: usize,
    mean_wait_s: f64,
    max_wait_s: f64,
    bounded_slowdown: f64,
    #[serde(rename = "use")]
    share_used: f64,
}

pub fn run(
    Args { swf, nodes, load, hide_limits }: Args,
    config: &Config,
    json: bool,
) -> Result<()> {
    let (swf, nodes) = swf.zip(nodes).context("give --swf and --nodes")?;
    let swf::Log { mut jobs, skipped } = swf::read(&swf, load)?;
    let (all, most) = (jobs.len(), nodes.min(MAX_GANG_CONTAINERS));
    jobs.retain(|job| job.nodes <= most);
    left_out(skipped as usize, "with no run time or no size");
    left_out(all - jobs.len(), &format!("of more than {}", counted(most, "node")));
    jobs.iter_mut().filter(|_| hide_limits).for_each(|job| job.limit = None);

    let waits = replay_batch(config.settings().clone(), nodes, &jobs)?;
    let played = Vec::from_iter(jobs.iter().zip(waits).filter_map(|(job, it)| Some((job, it?))));
    left_out(jobs.len() - played.len(), "that these settings never let start");
    ensure!(!played.is_empty(), "{} has no job to play", swf.display());
    let report = Report::of(&played, nodes);
    if json { output::json(&report) } else { report.show() }
}

fn left_out(jobs: usize, which: &str) {
    if jobs > 0 {
        output::note(format_args!("creel: left out {} {which}", counted(jobs as u64, "job")));
    }
}

impl Report {
    fn of(played: &[(&BatchJob, Span)], nodes: u64) -> Self {
        let seconds = |span: Span| span.duration().as_secs_f64();
        let each = |figure: fn(&BatchJob, f64, f64) -> f64| {
            played.iter().map(move |(job, wait)| figure(job, seconds(*wait), seconds(job.run)))
        };
        let slowdowns = each(|_, wait, run| ((wait + run) / run.max(SHORTEST_SECONDS)).max(1.0));
        let ends = each(|job, wait, run| job.submitted.duration().as_secs_f64() + wait + run);
        let node_seconds: f64 = each(|job, _, run| job.nodes as f64 * run).sum();
        Self {
            jobs: played.len(),
            mean_wait_s: each(|_, wait, _| wait).sum::<f64>() / played.len() as f64,
            max_wait_s: each(|_, wait, _| wait).fold(0.0, f64::max),
            bounded_slowdown: slowdowns.sum::<f64>() / played.len() as f64,
            share_used: node_seconds / (ends.fold(0.0, f64::max) * nodes as f64),
        }
    }

    fn show(&self) -> Result<()> {
        let span = |seconds: f64| Span::from_secs(seconds.round() as u64).to_string();
        let figures = [
            ("Jobs", self.jobs.to_string()),
            ("Mean wait", span(self.mean_wait_s)),
            ("Longest wait", span(self.max_wait_s)),
            ("Bounded slowdown", format!("{:.1}", self.bounded_slowdown)),
            ("Use", output::percent(self.share_used)),
        ];
        output::fields(figures.map(|(name, figure)| [name.to_owned(), figure]))
    }
}
