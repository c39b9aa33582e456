//! The operations, and who may call them. Nothing here knows HTTP's routes or headers.
//!
//! Each operation takes a proof from [`access`] that its caller is allowed.

pub mod access;
mod allocate;
mod apps;
mod cluster;
mod containers;
mod explain;
mod logs;
mod node_calls;
mod node_protocol;
mod paging;
mod present;
mod queues;
mod reload;
mod requests;
mod tokens;
mod upkeep;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::time::Timestamp;
use creel_scheduler::{Actor, Scheduler};
use parking_lot::RwLock;

use crate::clock::Clock;
use crate::config::Config;
use crate::engine::recovering;
use crate::groups::Groups;
use crate::store::Store;
use crate::term::Term;
use node_calls::NodeClient;
use tokens::Tokens;

pub struct Service {
    pub store: Store,
    pub clock: Clock,
    pub tokens: Tokens,
    term: RwLock<Option<Arc<Term>>>,
    config: RwLock<Arc<Config>>,
    /// Held through a reload, so that the scheduler and `config` end with the same file.
    reloading: tokio::sync::Mutex<()>,
    groups: Groups,
    node_client: NodeClient,
    log_archive: Option<PathBuf>,
    backing_up: tokio::sync::Mutex<()>,
    /// Submissions whose idempotency keys hash alike go one at a time.
    submission_locks: [tokio::sync::Mutex<()>; 32],
}

impl Service {
    pub async fn new(
        store: Store,
        clock: Clock,
        config: Config,
        log_archive: Option<PathBuf>,
    ) -> Result<Self> {
        Ok(Self {
            tokens: Tokens::load(store.clone(), clock).await?,
            store,
            clock,
            term: RwLock::default(),
            config: Arc::new(config).into(),
            reloading: Default::default(),
            groups: Groups::default(),
            node_client: NodeClient::new(),
            log_archive,
            backing_up: Default::default(),
            submission_locks: Default::default(),
        })
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.read().clone()
    }

    async fn actor(&self, user: UserName, is_admin: bool) -> Actor {
        Actor { identity: self.groups.identify(user, &self.config()).await, is_admin }
    }

    pub fn set_term(&self, term: Option<Arc<Term>>) {
        *self.term.write() = term;
    }

    /// Fails while the resource manager is recovering.
    pub fn term(&self) -> Result<Arc<Term>, Problem> {
        self.term.read().clone().ok_or_else(recovering)
    }

    async fn call<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Scheduler, Timestamp) -> T + Send + 'static,
    ) -> Result<T, Problem> {
        self.term()?.engine.call(command).await
    }
}

/// The cause goes to the log, where it is of use, and the caller is told to try again.
fn store_failed(error: anyhow::Error) -> Problem {
    tracing::error!("the database failed: {error:#}");
    Problem::new(
        Code::Unavailable,
        "the resource manager's database failed, and its log has the cause; try again shortly",
    )
}

/// Runs `work` to its end even if the caller hangs up, so that it is never left half done.
async fn to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T, Problem>> + Send + 'static,
) -> Result<T, Problem> {
    tokio::spawn(work)
        .await
        .unwrap_or_else(|error| Err(Problem::new(Code::Internal, error.to_string())))
}
