//! The node manager: it offers a machine to the resource manager, and runs what it is told to.
//!
//! `heartbeat` talks to the resource manager, `state` decides, and `agent` carries decisions out
//! through `launch`. Each container's parent is a process of `supervisor`, not this one.

mod agent;
mod api;
mod description;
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

use anyhow::Result;
use creel_client::Client;
use creel_common::credentials::Secret;
use creel_common::server::{DataDir, Listener, raise_open_file_limit};

pub use description::Profile;

use agent::Agent;
use description::Describer;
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
    pub profile: Profile,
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
    let describer = Describer::start(options.profile, address).await?;
    let description = describer.description();
    let node = description.borrow().clone();
    tracing::info!(node = %node.name, "offering {}; containers run as {}", node.offer.capacity(), account.name);
    tokio::spawn(describer.keep_current());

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
