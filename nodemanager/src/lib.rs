//! The node manager: it offers a machine to the resource manager, and runs what it is told to.
//!
//! `agent` talks to the resource manager, `state` decides, and `launch` carries decisions out.
//! Each container's parent is a process of `supervisor`, not this one.
//!
//! The modules are layers. Each imports only those before it in this order: `isolation`, `storage`,
//! `sandbox`, `supervisor`, `hardware`, `description`, `files`, `images`, `launch`, `state`, `agent`.

mod agent;
mod description;
mod files;
mod hardware;
mod images;
mod isolation;
mod launch;
mod sandbox;
pub mod state;
mod storage;
pub mod supervisor;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use creel_client::{Client, Trust};
use creel_common::credentials::Secret;
use creel_common::server::{DataDir, Listener, USUAL_UMASK, raise_open_file_limit, set_umask};
use creel_common::time::Span;
use creel_hadoop::{Security, Site};
use futures_util::future::OptionFuture;

pub use agent::certificate::TlsOptions;
pub use agent::services::AuxService;
pub use description::{DescriptionOptions, HealthChecks};
pub use files::FetchProxy;
pub use files::hdfs::{READER_ARGUMENT, run_reader};
pub use isolation::IsolationOptions;
pub use storage::cleanup::FreeSpace;

use agent::heartbeat::RmConnection;
use agent::identity::Identity;
use agent::services::Services;
use agent::{Agent, api, shuffle, tags, yarn};
use description::{Describer, Withhold};
use files::{Cache, StoreAccess};
use images::Images;
use isolation::{Accounts, Cgroups, Tenancy};
use launch::{ClaimedContainers, Launcher, NodeContext};
use sandbox::Sandboxes;
use storage::allowance::UnreservedRoom;
use storage::archive::Archive;
use storage::cleanup::{Cleaner, Disk};
use storage::layout::Layout;

pub struct Options {
    /// Every resource manager, with commas between.
    pub rm_urls: String,
    /// For their certificates.
    pub trust: Trust,
    pub transport: TlsOptions,
    pub join_token: Secret,
    pub data_dir: PathBuf,
    /// `HOST:PORT`.
    pub listen: String,
    /// `HOST:PORT` for YARN's RPC, which is otherwise off.
    pub yarn_listen: Option<String>,
    pub aux_services: Vec<AuxService>,
    pub profile: DescriptionOptions,
    pub health: HealthChecks,
    pub isolation: IsolationOptions,
    pub storage: StorageOptions,
    /// By default an outage of any length stops nothing.
    pub stop_when_cut_off: Option<Span>,
    /// By default containers go on running, for the next node manager to adopt.
    pub stop_containers_on_exit: bool,
}

/// What is kept on the disk.
pub struct StorageOptions {
    /// The most that a launch's file may be, or that an archive may unpack to.
    pub max_file_bytes: u64,
    pub max_cache_bytes: u64,
    /// For the files of a container that names no proxy of its own.
    pub fetch_proxy: Option<FetchProxy>,
    pub log_retention: Span,
    pub log_archive: Option<PathBuf>,
}

/// Runs until `shutdown`, or until the resource manager refuses the node for good.
///
/// `on_ready` is given its URL once the first try at joining is over, unless it ended in a refusal.
pub async fn run(
    options: Options,
    on_ready: impl FnOnce(&str),
    shutdown: impl Future<Output = ()>,
) -> Result<()> {
    raise_open_file_limit();
    // Every private thing has a mode of its own, and a stricter mask would shut containers out of their folders.
    set_umask(USUAL_UMASK);
    let has_own_authority = options.join_token.authority().is_some();
    let connect = || Client::trusting(&options.rm_urls, options.join_token.clone(), &options.trust);
    let (client, store) = (connect()?, StoreAccess::new(connect()?));
    let data_dir = DataDir::open(&options.data_dir)?;
    let accounts = Accounts::choose(&options.isolation, data_dir.path())?;
    let allowed = &options.isolation.allow_users;
    let layout = Layout::create(data_dir.path())?;
    let sandboxes = Sandboxes::choose(&options.isolation, &layout)?;
    let mixes_users = accounts.is_shared() || sandboxes.is_none();
    let tenancy = Arc::new(Tenancy::load(allowed, mixes_users, data_dir.path())?);
    let mut listener = Listener::bind(&options.listen, None).await?;
    let (yarn_listen, transport) = (options.yarn_listen.as_deref(), options.transport);
    let yarn_listener = Listener::bind_for_yarn(yarn_listen).await?;
    let is_yarn_private =
        yarn_listener.as_ref().is_some_and(|it| !it.is_loopback() && !transport.plain_http);
    let services = yarn_listener.as_ref().map(|it| {
        Services::start(options.aux_services, !is_yarn_private, it.address().port(), layout.clone())
    });
    let certificates =
        transport.secure(&mut listener, &client, has_own_authority, layout.clone())?;
    let url = listener.url();
    if yarn_listener.is_some() && sandboxes.is_none() && matches!(accounts, Accounts::PerUser(_)) {
        tracing::warn!(
            "Hadoop's clients cannot run under UIDs that have no account; for Spark, give --run-as"
        );
    }
    let identity = Identity::load(data_dir.path())?;
    let cgroups = options.isolation.use_cgroups.then(|| Cgroups::detect(&identity.tag()));
    if let Some(Err(error)) = &cgroups {
        tracing::info!(
            "without cgroups, memory is watched by polling, and CPU and processes are not limited: {error:#}"
        );
    }
    let cgroups = cgroups.and_then(Result::ok);
    accounts.warn_if_cannot_enter(data_dir.path());
    if accounts.is_single_tenant() {
        tracing::info!(
            "this node is single-tenant: containers run as the node manager's own account, and can read its credentials and each other's files"
        );
    }
    if mixes_users && allowed.is_empty() {
        let user = tenancy.sole_user().map_or("its first user", |user| user.as_str());
        tracing::info!("this node serves only {user}; --allow-users names who may share it");
    }

    let disk =
        Disk { data_dir: data_dir.path().to_owned(), min_free: options.health.min_free_disk };
    let (occupants, disk_stops) = ClaimedContainers::new(layout.clone(), identity.boot_id.clone());
    let retention = options.storage.log_retention.duration();
    let reserved_bytes = occupants.reserved_bytes.clone();
    let cleaner = Cleaner::start(layout.clone(), disk, retention, Box::new(occupants))?;
    let room = UnreservedRoom { bytes: cleaner.room.bytes, reserved_bytes };
    let isolation = isolation::describe(cgroups.as_ref(), sandboxes.is_some(), &accounts, &tenancy);
    let of_services = services.iter().flat_map(Services::capabilities);
    let capabilities =
        sandboxes.iter().flat_map(Sandboxes::capabilities).chain(of_services).collect();
    let withhold: Withhold = if sandboxes.is_some() { launch::offer_only_fenced } else { |_| () };
    let description = Describer::start(
        options.profile,
        options.health,
        cleaner.clone(),
        (&listener, yarn_listener.as_ref().map(Listener::address)),
        (isolation, capabilities, withhold),
    )
    .await?;
    let node = description.borrow().clone();
    tracing::info!(node = %node.name, isolation = %node.isolation.kind, accounts = %node.isolation.accounts, "offering {}", node.offer.capacity());

    let (cache, archive) = open_storage(options.storage, &layout, store.clone()).await?;
    let (images, tag_calls) = Images::start(cache.clone(), room);
    let launcher = Launcher::start(NodeContext {
        node: description.clone(),
        layout: layout.clone(),
        boot_id: identity.boot_id.as_str().into(),
        isolation: options.isolation,
        accounts,
        tenancy: tenancy.clone(),
        cgroups,
        sandboxes,
        cache,
        images,
        cleaner,
        archive,
    })?;
    let agent = Agent::start(launcher, &layout, store).await?;
    tokio::spawn(agent.clone().kill_those_that_fill_the_disk(disk_stops));
    let rm = Arc::new(RmConnection::new(
        client,
        certificates,
        description,
        identity,
        tenancy,
        agent.clone(),
        options.stop_when_cut_off,
    ));
    tokio::spawn(tags::answer(rm.clone(), tag_calls));
    tokio::spawn(rm.clone().stop_containers_when_cut_off());

    let leave = async {
        shutdown.await;
        if options.stop_containers_on_exit {
            agent.stop_everything().await;
        }
    };
    let mut protocols = Vec::new();
    if let Some(services) = services {
        let site = Site::load(Site::folder_in_environment().as_deref())?;
        let security = Security { least: site.least_protection(is_yarn_private)?, kerberos: None };
        protocols.extend(
            services.has(creel_hadoop::shuffle::SERVICE).then(|| shuffle::serve(layout.clone())),
        );
        protocols.push(creel_hadoop::serve(yarn::Rpc { rm: rm.clone(), services }, security));
    }
    tokio::select! {
        Some(result) = OptionFuture::from(yarn_listener.map(|it| it.serve_with(Default::default(), protocols))) => result,
        result = listener.serve(api::router(rm.clone(), agent.clone(), layout)) => result,
        refusal = rm.maintain(|| on_ready(&url)) => {
            if options.stop_containers_on_exit {
                agent.stop_everything().await;
            }
            Err(refusal)
        }
        () = leave => Ok(()),
    }
}

/// Also starts to archive the logs that are due.
async fn open_storage(
    storage: StorageOptions,
    layout: &Layout,
    store: StoreAccess,
) -> Result<(Arc<Cache>, Option<Arc<Archive>>)> {
    let StorageOptions { max_file_bytes, max_cache_bytes, fetch_proxy, log_archive, .. } = storage;
    let cache = Cache::new(layout.clone(), max_cache_bytes, max_file_bytes, fetch_proxy, store);
    let Some(root) = log_archive else {
        // These would keep their logs for ever.
        for id in layout.unarchived()? {
            std::fs::remove_file(layout.unarchived_mark(id))?;
        }
        return Ok((Arc::new(cache), None));
    };
    let archive = Archive::open(root, layout.clone()).await?;
    tokio::spawn(archive.clone().retry_unarchived());
    Ok((Arc::new(cache), Some(archive)))
}
