//! One epoch's worth of scheduling: from reading the store until a commit fails.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use parking_lot::RwLock;
use tokio::sync::{mpsc, oneshot};

use crate::clock::Clock;
use crate::config::{Config, Timeouts};
use crate::engine::Engine;
use crate::mailboxes::Mailboxes;
use crate::store::Store;
use crate::{liveness, pacing};

pub struct Term {
    pub engine: Engine,
    pub mailboxes: Arc<Mailboxes>,
    /// A reload changes them.
    pub timeouts: RwLock<Timeouts>,
}

/// Tells why a term ended.
pub struct Failure(oneshot::Receiver<anyhow::Error>);

impl Failure {
    pub async fn cause(self) -> anyhow::Error {
        self.0.await.unwrap_or_else(|_| anyhow!("the engine panicked"))
    }
}

impl Term {
    /// Takes a new epoch and carries on from the store. Every timeout starts afresh.
    pub async fn begin(
        store: &Store,
        config: &Config,
        clock: Clock,
    ) -> Result<(Arc<Self>, Failure)> {
        let backup = store.begin_restore(clock.now()).await.context("cannot begin an epoch")?;
        let epoch = store.begin_epoch(clock.now()).await.context("cannot begin an epoch")?;
        let recovered = store.recover(config.settings.clone(), epoch).await;
        let mut scheduler = recovered.context("cannot read the stored state")?;
        if let Some(made) = backup {
            tracing::warn!(
                "carrying on from a backup of {made}: what happened since is forgotten, and nothing is launched again"
            );
            scheduler.on_restore(clock.now());
        }
        config
            .warnings
            .iter()
            .chain(&scheduler.configuration_warnings())
            .for_each(|warning| tracing::warn!("{}", warning.detail));
        let cluster = scheduler.cluster();
        tracing::info!(
            epoch = epoch.number,
            nodes = cluster.running_nodes,
            apps = cluster.usage.active_apps,
            containers = cluster.usage.live_containers,
            "scheduling"
        );

        let (due_to_wake, due) = mpsc::unbounded_channel();
        let mailboxes = Arc::new(Mailboxes::new(due_to_wake));
        let (engine, failure) = Engine::start(scheduler, store.clone(), mailboxes.clone(), clock)?;
        // The first batch fills the mailboxes, which must happen before any caller looks in one.
        engine.call(|_, _| ()).await?;
        if backup.is_some() {
            store.end_restore().await?;
        }
        let term = Arc::new(Self { engine, mailboxes, timeouts: config.timeouts.into() });
        tokio::spawn(liveness::watch(Arc::downgrade(&term)));
        tokio::spawn(pacing::wake_nodes(due, Arc::downgrade(&term)));
        Ok((term, Failure(failure)))
    }
}
