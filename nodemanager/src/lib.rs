//! The node manager: it offers a machine to the resource manager, and runs what it is told to.
//!
//! `heartbeat` talks to the resource manager, `state` decides, and `agent` carries decisions out
//! through `launch`. Each container's parent is a process of `supervisor`, not this one.

mod agent;
mod api;
mod files;
mod hardware;
mod heartbeat;
mod identity;
mod launch;
mod layout;
mod logs;
mod state;
pub mod supervisor;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use creel_client::Client;
use creel_common::credentials::Secret;
use creel_common::labels::Labels;
use creel_common::names::{Address, HostName, Rack};
use creel_common::node::NodeDescription;
use creel_common::server::{DataDir, Listener, raise_open_file_limit};

use agent::Agent;
use heartbeat::Link;
use identity::Identity;
use launch::{Account, Launcher};
use layout::Layout;

pub struct Options {
    /// Tried in turn until one answers.
    pub rm_urls: Vec<String>,
    pub join_token: Secret,
    pub data_dir: PathBuf,
    /// `HOST:PORT`.
    pub listen: String,
    pub name: Option<HostName>,
    pub advertise: Option<Address>,
    pub rack: Rack,
    pub labels: Labels,
    /// Overrides what is detected, as in `cpu:8;memory:16GiB`.
    pub resources: String,
    /// Nested labels on those resources, or on their members.
    pub resources_info: String,
    /// An hwloc XML export to use in place of this machine's hardware.
    pub topology_file: Option<PathBuf>,
    pub run_as: Option<String>,
    /// The most that a launch's file may be, or that an archive may unpack to.
    pub max_file_bytes: u64,
    /// By default containers go on running, for the next node manager to adopt.
    pub stop_containers_on_exit: bool,
}

/// Runs until `shutdown`, or until the resource manager refuses the node for good.
///
/// `on_ready` is called once the first try at joining is over, unless it ended in a refusal.
pub async fn run(
    options: Options,
    on_ready: impl FnOnce(SocketAddr),
    shutdown: impl Future<Output = ()>,
) -> Result<()> {
    raise_open_file_limit();
    let clients = options.rm_urls.iter().map(|url| Client::new(url, options.join_token.clone()));
    let clients = clients.collect::<Result<Vec<_>, _>>()?;
    let account = Account::choose(options.run_as.as_deref())?;
    let data_dir = DataDir::open(&options.data_dir)?;
    let listener = Listener::bind(&options.listen).await?;
    let address = listener.address();
    let description = Arc::new(describe(&options, address)?);
    tracing::info!(node = %description.name, "offering {}; containers run as {}", description.offer.capacity(), account.name);

    let identity = Identity::load(data_dir.path())?;
    let layout = Layout::create(data_dir.path())?;
    account.warn_if_shut_out_of(data_dir.path());
    let launcher = Launcher::start(
        description.clone(),
        account,
        layout.clone(),
        identity.boot_id.clone(),
        options.max_file_bytes,
    )?;
    let agent = Agent::start(launcher, layout.clone())?;
    let link = Arc::new(Link::new(clients, description, identity, agent.clone())?);

    let leave = async {
        shutdown.await;
        if options.stop_containers_on_exit {
            agent.stop_everything().await;
        }
    };
    tokio::select! {
        result = listener.serve(api::router(link.clone(), agent.clone(), layout)) => result,
        refusal = link.maintain(|| on_ready(address)) => {
            if options.stop_containers_on_exit {
                agent.stop_everything().await;
            }
            Err(refusal)
        }
        () = leave => Ok(()),
    }
}

fn describe(options: &Options, listening: SocketAddr) -> Result<NodeDescription> {
    let topology = hardware::discover(options.topology_file.as_deref())?;
    let mut offer = hardware::offer_of(&topology)?;
    offer.override_with(&options.resources).context("cannot use --resources")?;
    offer.describe_with(&options.resources_info).context("cannot use --resources-info")?;
    let host_name = || -> Result<HostName> {
        let name = nix::unistd::gethostname().context("cannot read the host name")?;
        name.to_string_lossy()
            .parse()
            .context("cannot use this machine's host name; give --name and --advertise")
    };
    let address = match &options.advertise {
        Some(address) => address.clone(),
        None if listening.ip().is_unspecified() => host_name()?.as_str().parse()?,
        None => listening.ip().to_string().parse()?,
    };
    Ok(NodeDescription {
        name: options.name.clone().map_or_else(host_name, Ok)?,
        rack: options.rack.clone(),
        address,
        port: listening.port(),
        labels: options.labels.clone(),
        offer,
        topology,
    })
}
