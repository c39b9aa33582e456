//! The resource manager: the scheduler, its store, and the REST API around them.
//!
//! A call goes from `api` (parse) through `service` (authorise) to `engine` (decide). Its reply,
//! and anything for `mailboxes`, leaves only once `store` has committed what it observed.

mod api;
mod clock;
mod config;
mod engine;
mod groups;
mod liveness;
mod mailboxes;
mod pacing;
mod service;
mod store;
mod term;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use creel_common::credentials::Role;
use creel_common::server::{DataDir, Listener, raise_open_file_limit};

pub use api::openapi_json;
pub use config::Config;

use clock::Clock;
use service::Service;
use store::Store;
use term::{Failure, Term};

pub const ADMIN_TOKEN_FILE: &str = "admin.token";
pub const NODE_TOKEN_FILE: &str = "node.token";
const DATABASE_FILE: &str = "creel.db";

pub struct Options {
    pub data_dir: PathBuf,
    /// `HOST:PORT`.
    pub listen: String,
    pub config: Config,
    /// The folder that nodes archive logs to.
    pub log_archive: Option<PathBuf>,
    pub max_connections: Option<u64>,
}

/// A resource manager that has recovered its state and bound its port.
pub struct ResourceManager {
    listener: Listener,
    service: Arc<Service>,
    failure: Failure,
    _data_dir: DataDir,
}

impl ResourceManager {
    pub async fn start(
        Options { data_dir, listen, config, log_archive, max_connections }: Options,
    ) -> Result<Self> {
        raise_open_file_limit();
        let data_dir = DataDir::open(&data_dir)?;
        let listener = Listener::bind(&listen, max_connections).await?;
        let store = Store::open(&data_dir.path().join(DATABASE_FILE)).await?;
        let service = Arc::new(Service::new(store, Clock::start(), config, log_archive).await?);
        for (file, role) in [(ADMIN_TOKEN_FILE, Role::Admin), (NODE_TOKEN_FILE, Role::Node)] {
            service.tokens.keep_in_file(&data_dir.path().join(file), role).await?;
        }
        let failure = begin_term(&service).await?;
        Ok(Self { listener, service, failure, _data_dir: data_dir })
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.address()
    }

    /// Serves until dropped. Everything told to anyone is on disk, so it needs no orderly end.
    pub async fn serve(self) -> Result<()> {
        tokio::select! {
            result = self.listener.serve(api::router(self.service.clone())) => result,
            never = replace_failed_terms(&self.service, self.failure) => never,
            never = self.service.enforce_retention() => never,
        }
    }
}

/// Makes `backup` the database of a resource manager that is not running. Returns where its old one was moved to.
pub async fn restore(backup: &Path, data_dir: &Path, may_replace: bool) -> Result<Option<PathBuf>> {
    let data_dir = DataDir::open(data_dir)?;
    let database = data_dir.path().join(DATABASE_FILE);
    ensure!(
        may_replace || !database.exists(),
        "{} exists; --force moves it aside",
        database.display()
    );
    let restored = store::restore(backup, &database, Clock::start().now()).await;
    restored.with_context(|| format!("cannot restore {}", backup.display()))
}

async fn begin_term(service: &Service) -> Result<Failure> {
    let (term, failure) = Term::begin(&service.store, &service.config(), service.clock).await?;
    service.set_term(Some(term));
    Ok(failure)
}

/// After a failed commit, memory is ahead of the disk. So it is dropped, and read again.
async fn replace_failed_terms(service: &Service, mut failure: Failure) -> ! {
    const RETRY_PAUSE: Duration = Duration::from_secs(1);
    loop {
        let mut cause = failure.cause().await;
        service.set_term(None);
        failure = loop {
            tracing::error!(
                "refusing calls until the state is read from the database again: {cause:#}"
            );
            tokio::time::sleep(RETRY_PAUSE).await;
            match begin_term(service).await {
                Ok(failure) => break failure,
                Err(error) => cause = error,
            }
        };
    }
}
