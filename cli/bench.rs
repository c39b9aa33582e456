//! `creel bench`

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use creel_common::server::allow_huge_pages;
use creel_load::{LoadSize, LoadTest, ResourceManager, Throughput, Workload, percentile};
use serde::Serialize;

use crate::connection::Connection;
use crate::interruption::Interruption;
use crate::{UsageError, output};

const TIMED_ASKS: usize = 200;

/// Measure how much a resource manager can do
///
/// With no URL, it starts a temporary one on this machine. With --url and an admin's token, it
/// loads one that has no nodes and no applications, and afterwards removes its simulated nodes.
/// Every grant is checked, and the run ends with the recount of `creel admin check`.
#[derive(clap::Args)]
#[command(
    after_help = "Example: creel bench --nodes 2000 --workload hosts --data-dir /var/lib",
    mut_arg("url", |url| url.help("The resource manager [default: a temporary one]"))
)]
pub struct Args {
    /// What the masters do
    #[arg(long, value_enum, default_value_t = Workload::Grants)]
    workload: Workload,
    #[command(flatten)]
    size: LoadSize,
    /// Where a temporary resource manager keeps its folder; choose the disk that the real one will use [default: the system's temporary folder]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// With --url, a queue to submit to. Repeat it for more
    #[arg(long = "queue", value_name = "QUEUE")]
    queues: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Serialize)]
struct Report {
    workload: Workload,
    #[serde(flatten)]
    size: LoadSize,
    #[serde(flatten)]
    throughput: Throughput,
    quiet_median_millis: f64,
    quiet_p99_millis: f64,
    resident_bytes: Option<u64>,
}

pub async fn run(args: Args) -> Result<()> {
    let layout = args.size.layout().map_err(|error| UsageError(error.to_string()))?;
    allow_huge_pages(true);
    let mut interruption = Interruption::catch()?;
    let mut manager = args.manager().await?;
    let mut test = LoadTest::new(&manager, layout)?;
    let (url, LoadSize { nodes, masters, .. }) = (manager.admin.origin(), args.size);
    output::note(format_args!("creel: loading {url} with {nodes} nodes and {masters} masters"));
    let report = tokio::select! {
        biased;
        why = interruption.next() => Err(why),
        report = measure(&mut test, &args) => report,
    };
    let cleared = if manager.daemon().is_some() {
        drop(test);
        manager.kill().await
    } else {
        tokio::select! {
            cleared = test.clean_up() => cleared,
            why = interruption.next() => Err(why),
        }
        .context("some simulated nodes, named bench*, may be left")
    };
    if let (Err(_), Err(error)) = (&report, &cleared) {
        output::note(format_args!("creel: {error:#}"));
    }
    let report = report?;
    if args.connection.json { output::json(&report) } else { show(&report) }?;
    cleared
}

impl Args {
    async fn manager(&self) -> Result<ResourceManager> {
        if self.connection.url().is_none() {
            ensure!(self.queues.is_empty(), UsageError("--queue needs --url".to_owned()));
            let parent = self.data_dir.clone().unwrap_or_else(std::env::temp_dir);
            return ResourceManager::start(&std::env::current_exe()?, &parent).await;
        }
        let misuse =
            "--data-dir is for a temporary resource manager, so leave out --url and CREEL_URL";
        ensure!(self.data_dir.is_none(), UsageError(misuse.to_owned()));
        ResourceManager::attach(self.connection.client()?, self.queues.clone()).await
    }
}

async fn measure(test: &mut LoadTest<'_>, &Args { workload, size, .. }: &Args) -> Result<Report> {
    test.join_nodes().await?;
    let waits = test.ask_to_grant(TIMED_ASKS).await?;
    let throughput = test.throughput(size, workload, None).await?;
    let resident_bytes = test.manager.daemon().and_then(|daemon| daemon.resident_bytes());
    test.check().await?;
    let [quiet_median_millis, quiet_p99_millis] = [50, 99].map(|it| percentile(waits.clone(), it));
    Ok(Report { workload, size, throughput, quiet_median_millis, quiet_p99_millis, resident_bytes })
}

fn show(report: &Report) -> Result<()> {
    let Throughput { grants_per_second, cpu_micros_per_grant, node_local_share, .. } =
        report.throughput;
    let Report { quiet_median_millis: median, quiet_p99_millis: p99, .. } = report;
    let rate = match report.workload {
        Workload::LifeCycle => "Life cycles a second",
        _ => "Grants a second",
    };
    let figures = [
        (rate, Some(format!("{grants_per_second:.0}"))),
        ("Node-local", node_local_share.map(output::percent)),
        ("CPU time a grant", cpu_micros_per_grant.map(|micros| format!("{micros:.1} µs"))),
        ("Memory", report.resident_bytes.map(|bytes| format!("{} MiB", bytes >> 20))),
        ("Ask to grant, quiet", Some(format!("median {median:.2} ms, p99 {p99:.2} ms"))),
    ];
    output::fields(figures.map(|(name, figure)| [name.to_owned(), figure.unwrap_or_default()]))
}
