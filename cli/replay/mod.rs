//! `creel replay`

mod batch;
mod history;
mod plots;
mod swf;

use std::path::PathBuf;

use anyhow::Result;
use creel_rm::Config;

use crate::connection::Connection;
use crate::output;

/// Play the cluster's own past, or a batch system's log, through the scheduler
///
/// It runs on this machine, in virtual time, and changes nothing in the cluster. With --since it shows
/// what happened beside what would have happened under other settings or on other nodes, and takes an
/// admin's token. With --swf it needs no cluster.
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("source").args(["since", "swf"]).required(true),
    after_help = "Examples:
  creel replay --since 7d --config new.toml
  creel replay --since 7d --add-nodes gpu-01=4 --remove-nodes old-01,old-02
  creel replay --swf KTH-SP2.swf --nodes 100 --load 1.25"
)]
pub struct Args {
    /// A resource manager's configuration file [default: the cluster's settings, or with --swf the defaults]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    history: history::Args,
    #[command(flatten)]
    batch: batch::Args,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(Args { config, history, batch, connection }: Args) -> Result<()> {
    let config = config.as_deref().map(Config::load).transpose()?;
    output::warnings(config.iter().flat_map(|config| &config.warnings));
    match history.since {
        Some(since) => history::run(since, history, config, &connection).await,
        None => batch::run(batch, &config.unwrap_or_default(), connection.json),
    }
}
