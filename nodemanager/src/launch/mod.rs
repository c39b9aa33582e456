//! Starts containers through supervisors, and follows each until it is gone.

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
use creel_common::wire::{LaunchOrder, SignalCall};
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::sync::mpsc::{self, UnboundedSender};

use crate::archive::Archive;
use crate::description::Description;
use crate::files::Cache;
use crate::isolation::{Accounts, Cgroups, Confinement};
use crate::layout::Layout;
use crate::supervisor::{Notice, signal_task};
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

/// How this node runs containers.
pub struct Ground {
    pub node: Description,
    pub layout: Layout,
    pub boot_id: Arc<str>,
    pub confinement: Confinement,
    pub accounts: Accounts,
    pub cgroups: Option<Cgroups>,
    pub cache: Arc<Cache>,
    pub archive: Option<Arc<Archive>>,
}

pub struct Launcher {
    ground: Ground,
    spawner: Spawner,
    watches: Watches,
    pinning: Arc<Pinning>,
}

impl Launcher {
    pub fn start(ground: Ground) -> Result<Self> {
        job::warn_of_hidden_labels(&ground.node.borrow().labels);
        let watches = Watches::default();
        let told = watches.clone();
        let spawner = Spawner::start(move |Notice { id, failure }| {
            told.tell(id, failure.map_or(Message::Look, Message::Failed))
        })?;
        let pinning = Arc::new(Pinning::new(ground.layout.clone(), ground.boot_id.clone())?);
        Ok(Self { ground, spawner, watches, pinning })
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
        let Ground { node, layout, confinement, accounts, cgroups, .. } = &self.ground;
        let node = node.borrow().clone();
        let limits = confinement.limits(order, &node.offer.scalars);
        let mut job = job::prepare(order, &node, &accounts.of(&order.user)?, limits, layout)?;
        let files = order.spec.placements()?;
        job.markers.create().context("cannot record the launch")?;
        job.affinity.cpus =
            self.pinning.admit(order.id, Binding::of(&order.assigned, &node.topology))?;
        job.cgroup =
            cgroups.as_ref().map(|it| it.for_container(order.id, !job.affinity.cpus.is_empty()));
        Ok(Launch {
            job: Arc::new(job),
            files,
            cache: self.ground.cache.clone(),
            spawner: self.spawner.clone(),
        })
    }

    /// Takes over the containers of an earlier node manager, but for those that never began and now never will.
    pub fn adopt(
        &self,
        observations: &UnboundedSender<ContainerReport>,
    ) -> Result<Vec<ContainerReport>> {
        let mut adopted = Vec::new();
        for id in self.ground.layout.containers()? {
            let markers = self.ground.layout.markers(id);
            let unreadable = || {
                format!(
                    "cannot read containers/{id} in the data directory; mend it, or remove it to give that container up"
                )
            };
            if !markers.withdraw().with_context(unreadable)? {
                let started = markers.read().with_context(unreadable)?.started;
                adopted.push(ContainerReport { id, started, exit: None });
            }
        }
        // All exclusive threads must be known before any container is moved.
        adopted.iter().for_each(|report| self.pinning.adopt(report.id));
        adopted.iter().for_each(|report| self.watch(report.id, None, observations.clone()));
        Ok(adopted)
    }

    pub fn stop(&self, id: ContainerId) {
        self.watches.tell(id, Message::Stop);
    }

    /// False if the container has no process.
    pub async fn signal(&self, id: ContainerId, SignalCall { signal, all }: SignalCall) -> bool {
        let claim = self
            .ground
            .layout
            .markers(id)
            .claim()
            .filter(|claim| claim.boot_id == *self.ground.boot_id);
        let number = format!("SIG{signal}")
            .parse::<nix::sys::signal::Signal>()
            .ok()
            .and_then(|it| Signal::from_named_raw(it as i32));
        let Some((claim, signal)) = claim.zip(number) else { return false };
        tokio::task::spawn_blocking(move || signal_task(claim.supervisor, signal, all))
            .await
            .unwrap_or(false)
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
            markers: self.ground.layout.markers(id),
            boot_id: self.ground.boot_id.clone(),
            archive: self.ground.archive.clone(),
            log_dir: self.ground.layout.log_dir(id),
            pinning: self.pinning.clone(),
            messages,
            started: None,
            observations,
        };
        let watches = self.watches.clone();
        tokio::spawn(async move {
            watch.run(launch).await;
            watches.0.lock().remove(&id);
        });
    }
}
