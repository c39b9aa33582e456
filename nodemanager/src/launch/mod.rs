//! Starts containers through supervisors, and follows each until it is gone.

mod account;
mod gpus;
mod job;
mod pinning;
mod spawner;
mod watch;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use creel_common::ids::ContainerId;
use creel_common::lifecycle::CompletionReason;
use creel_common::node::{ContainerReport, Exit};
use creel_common::wire::LaunchOrder;
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedSender};

pub use account::Account;

use crate::description::Description;
use crate::files::Cache;
use crate::layout::Layout;
use crate::supervisor::Notice;
use pinning::{Binding, Pinning};
use spawner::Spawner;
use watch::{Launch, Message, Watch};

/// The way to each container's [`Watch`].
#[derive(Clone, Default)]
struct Watches(Arc<Mutex<HashMap<ContainerId, UnboundedSender<Message>>>>);

impl Watches {
    fn tell(&self, id: ContainerId, message: Message) {
        // A container that has just ended has no more use for it.
        let _ = self.0.lock().get(&id).map(|watch| watch.send(message));
    }
}

pub struct Launcher {
    node: Description,
    account: Account,
    layout: Layout,
    boot_id: Arc<str>,
    spawner: Spawner,
    watches: Watches,
    cache: Arc<Cache>,
    pinning: Arc<Pinning>,
}

impl Launcher {
    pub fn start(
        node: Description,
        account: Account,
        layout: Layout,
        boot_id: String,
        max_file_bytes: u64,
    ) -> Result<Self> {
        job::warn_of_hidden_labels(&node.borrow().labels);
        let watches = Watches::default();
        let told = watches.clone();
        let spawner = Spawner::start(move |Notice { id, failure }| {
            told.tell(id, failure.map_or(Message::Look, Message::Failed))
        })?;
        let cache = Arc::new(Cache::new(layout.clone(), account.ids.clone(), max_file_bytes));
        let boot_id: Arc<str> = boot_id.into();
        let pinning = Arc::new(Pinning::new(layout.clone(), boot_id.clone())?);
        Ok(Self { node, account, layout, boot_id, spawner, watches, cache, pinning })
    }

    /// Sends `observations` the container's start, if it gets that far, and then its end.
    pub fn launch(&self, order: LaunchOrder, observations: UnboundedSender<ContainerReport>) {
        let id = order.id;
        match self.prepare(&order) {
            Ok(launch) => self.watch(id, Some(launch), observations),
            Err(cause) => {
                let exit = Exit::new(CompletionReason::LaunchFailed, format!("{cause:#}"));
                let _ = observations.send(ContainerReport { id, started: None, exit: Some(exit) });
            }
        }
    }

    fn prepare(&self, order: &LaunchOrder) -> Result<Launch> {
        let node = self.node.borrow().clone();
        let mut job = job::prepare(order, &node, &self.account, &self.layout)?;
        let files = order.spec.placements()?;
        job.markers.create().context("cannot record the launch")?;
        job.affinity.cpus =
            self.pinning.admit(order.id, Binding::of(&order.assigned, &node.topology))?;
        Ok(Launch {
            job: Arc::new(job),
            files,
            cache: self.cache.clone(),
            spawner: self.spawner.clone(),
        })
    }

    /// Takes over the containers of an earlier node manager, but for those that never began and now never will.
    pub fn adopt(
        &self,
        observations: &UnboundedSender<ContainerReport>,
    ) -> Result<Vec<ContainerReport>> {
        let mut ids = self.layout.containers()?;
        ids.retain(|id| !self.layout.markers(*id).withdraw());
        // All exclusive threads must be known before any container is moved.
        ids.iter().for_each(|id| self.pinning.adopt(*id));
        let adopt = |id| {
            self.watch(id, None, observations.clone());
            ContainerReport { id, started: self.layout.markers(id).started(), exit: None }
        };
        Ok(ids.into_iter().map(adopt).collect())
    }

    pub fn stop(&self, id: ContainerId) {
        self.watches.tell(id, Message::Stop);
    }

    fn watch(
        &self,
        id: ContainerId,
        launch: Option<Launch>,
        observations: UnboundedSender<ContainerReport>,
    ) {
        let (sender, messages) = mpsc::unbounded_channel();
        self.watches.0.lock().insert(id, sender);
        let watch = Watch {
            id,
            markers: self.layout.markers(id),
            boot_id: self.boot_id.clone(),
            pinning: self.pinning.clone(),
            messages,
            observations,
        };
        let watches = self.watches.clone();
        tokio::spawn(async move {
            watch.run(launch).await;
            watches.0.lock().remove(&id);
        });
    }
}
