//! `creel rm`

use std::path::PathBuf;

use anyhow::Result;
use creel_common::server::termination;
use creel_rm::{Config, Options, ResourceManager};
use tokio::signal::unix::{SignalKind, signal};

use crate::daemon::{Logging, announce, host_and_port};

/// Run the resource manager
///
/// The first start writes admin.token and node.token to the data directory. A later start
/// carries on from the database there, while containers go on running.
#[derive(clap::Args)]
pub struct Args {
    /// Where the database and the first tokens are kept
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    #[arg(long, hide = true, value_parser = crate::unsupported)]
    database_url: Option<String>,
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    logging: Logging,
}

/// The resource manager's flags that `creel dev` takes too.
#[derive(clap::Args)]
pub struct Server {
    /// The resource manager's address; port 0 picks a free port
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8088", value_parser = host_and_port)]
    listen: String,
    /// A TOML file with queues, groups and timeouts; `creel admin reload` reads it again
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The shared folder that nodes archive logs to, which is looked in first
    #[arg(long, value_name = "DIR")]
    pub log_archive: Option<PathBuf>,
    /// The most open connections; a node takes up to three [default: 65536, or 3/4 of the limit on open files]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(8..))]
    max_connections: Option<u64>,
}

impl Server {
    pub async fn start(self, data_dir: PathBuf) -> Result<ResourceManager> {
        let config = self.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
        ResourceManager::start(Options {
            data_dir,
            listen: self.listen,
            config,
            log_archive: self.log_archive,
            max_connections: self.max_connections,
        })
        .await
    }
}

pub async fn run(args: Args) -> Result<()> {
    args.logging.start();
    let terminated = termination()?;
    // Caught, so that a limit on file size is an error like a full disk, and not the end.
    let _file_too_large = signal(SignalKind::from_raw(nix::libc::SIGXFSZ))?;
    let manager = args.server.start(args.data_dir).await?;
    announce(manager.address());
    tokio::select! {
        result = manager.serve() => result,
        () = terminated => Ok(()),
    }
}
