//! Starts containers through supervisors, and follows each until it is gone.

mod account;
mod job;
mod spawner;
mod watch;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use creel_common::ids::ContainerId;
use creel_common::lifecycle::CompletionReason;
use creel_common::node::{ContainerReport, Exit, NodeDescription};
use creel_common::wire::LaunchOrder;
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedSender};

pub use account::Account;

use crate::files::Cache;
use crate::layout::Layout;
use crate::supervisor::Notice;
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
    node: Arc<NodeDescription>,
    account: Account,
    layout: Layout,
    boot_id: Arc<str>,
    spawner: Spawner,
    watches: Watches,
    cache: Arc<Cache>,
}

impl Launcher {
    pub fn start(
        node: Arc<NodeDescription>,
        account: Account,
        layout: Layout,
        boot_id: String,
        max_file_bytes: u64,
    ) -> Result<Self> {
        job::warn_of_hidden_labels(&node.labels);
        let watches = Watches::default();
        let told = watches.clone();
        let spawner = Spawner::start(move |Notice { id, failure }| {
            told.tell(id, failure.map_or(Message::Look, Message::Failed))
        })?;
        let cache = Arc::new(Cache::new(layout.clone(), account.ids.clone(), max_file_bytes));
        Ok(Self { node, account, layout, boot_id: boot_id.into(), spawner, watches, cache })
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
        let job = job::prepare(order, &self.node, &self.account, &self.layout)?;
        let files = order.spec.placements()?;
        job.markers.create().context("cannot record the launch")?;
        Ok(Launch {
            job: Arc::new(job),
            files,
            cache: self.cache.clone(),
            spawner: self.spawner.clone(),
        })
    }

    /// Takes over a container of an earlier node manager. `None` if it never began, and now never will.
    pub fn adopt(
        &self,
        id: ContainerId,
        observations: UnboundedSender<ContainerReport>,
    ) -> Option<ContainerReport> {
        let markers = self.layout.markers(id);
        if markers.withdraw() {
            return None;
        }
        self.watch(id, None, observations);
        Some(ContainerReport { id, started: markers.started(), exit: None })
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
