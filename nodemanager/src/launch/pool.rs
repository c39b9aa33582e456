//! Each application's supervisors on this node, and the namespaces that they share.
//!
//! A supervisor whose container has ended waits a moment for the application's next. It never gets
//! another application's, nor one that needs other limits, threads or files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use creel_common::ids::{AppId, ContainerId};
use parking_lot::Mutex;
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use super::spawner::{Channel, Spawner};
use crate::sandbox::AppNamespaces;
use crate::storage::layout::Layout;
use crate::supervisor::channel::Order;
use crate::supervisor::{Claim, ProcessIdentity, TaskSpec};

/// Long enough for a master to hear of an exit and ask again.
const IDLE_TIME: Duration = Duration::from_secs(2);
/// For each application. One whose containers all differ would otherwise gather them by the thousand.
const MOST_IDLE: usize = 128;

/// A supervisor that this node manager started.
pub struct Supervisor {
    pub channel: Channel,
    /// Its first container, after which its cgroup and its `/tmp` are named.
    first: Arc<TaskSpec>,
    /// Known once it has claimed a container.
    pub process: Option<ProcessIdentity>,
}

impl Supervisor {
    pub fn began_with(&self, task: &TaskSpec) -> bool {
        self.first.id == task.id
    }

    /// Lets it exit, and removes what it leaves if it has been killed.
    pub async fn close(self) {
        self.process.inspect(|process| _ = process.resume());
        self.channel.close().await;
        let _ = tokio::task::spawn_blocking(move || self.first.remove_enclosure()).await;
    }

    /// Closes it in the background.
    pub fn retire(self) {
        tokio::spawn(self.close());
    }
}

#[derive(Default)]
struct App {
    /// From when each is given a supervisor until it has ended.
    containers: BTreeSet<ContainerId>,
    /// Each with when its last container ended. The newest is last.
    idle: Vec<(Instant, Supervisor)>,
    namespaces: Option<Arc<AppNamespaces>>,
}

pub struct Pool {
    spawner: Spawner,
    layout: Layout,
    apps: Mutex<BTreeMap<AppId, App>>,
}

impl Pool {
    pub fn start(layout: Layout) -> Result<Self> {
        Ok(Self { spawner: Spawner::start()?, layout, apps: Mutex::default() })
    }

    /// Sends `task` to a supervisor. [`Self::release`] must follow.
    pub async fn hand_over(&self, task: &Arc<TaskSpec>) -> Result<Supervisor> {
        let mut supervisor = self.take(task).await?;
        supervisor.channel.order(Order::Run(task)).await;
        Ok(supervisor)
    }

    async fn take(&self, task: &Arc<TaskSpec>) -> Result<Supervisor> {
        let namespaces = {
            let mut apps = self.apps.lock();
            let app = apps.entry(task.id.app).or_default();
            app.containers.insert(task.id);
            if let Some(at) = app.idle.iter().rposition(|(_, it)| task.can_follow(&it.first)) {
                return Ok(app.idle.remove(at).1);
            }
            if task.sandbox.is_some() && app.namespaces.is_none() {
                app.namespaces = Some(Arc::new(AppNamespaces::create(self.layout.root())?));
            }
            app.namespaces.clone().filter(|_| task.sandbox.is_some())
        };
        let channel = self.spawner.fork(namespaces.as_deref()).await?;
        Ok(Supervisor { channel, first: task.clone(), process: None })
    }

    /// Counts in a container of an earlier node manager, so that its application's next ones share its `/dev/shm`.
    pub fn adopt(&self, id: ContainerId, claim: &Claim) -> Result<()> {
        let Some(sandbox) = &claim.sandbox else { return Ok(()) };
        let Some(supervisor) = claim.supervisor.open()? else { return Ok(()) };
        let mut apps = self.apps.lock();
        let app = apps.entry(id.app).or_default();
        app.containers.insert(id);
        if app.namespaces.is_none() {
            let take = |number| pidfd_getfd(&supervisor, number, PidfdGetfdFlags::empty());
            let [ipc, mount] = sandbox.namespaces.map(take);
            let held =
                ipc.and_then(|ipc| Ok([ipc, mount?])).context("cannot take its namespaces")?;
            app.namespaces = Some(Arc::new(AppNamespaces::adopt(held, self.layout.root())?));
        }
        Ok(())
    }

    /// The container has ended, and has left `warm` ready for another.
    pub fn release(&self, id: ContainerId, warm: Option<Supervisor>) {
        let mut apps = self.apps.lock();
        let Some(app) = apps.get_mut(&id.app) else { return };
        app.containers.remove(&id);
        app.idle.extend(warm.map(|warm| (Instant::now(), warm)));
        // What is in `/dev/shm` goes with the application's last container.
        let must_go =
            app.containers.is_empty() && app.namespaces.as_ref().is_some_and(|it| !it.is_empty());
        let surplus = app.idle.len().saturating_sub(if must_go { 0 } else { MOST_IDLE });
        app.idle.drain(..surplus).for_each(|(_, it)| it.retire());
        if app.containers.is_empty() && app.idle.is_empty() {
            apps.remove(&id.app);
        }
    }

    /// Lets go of those that have waited long enough, and all of an application that has `ended`.
    pub fn retire_idle(&self, ended: Option<AppId>) {
        self.apps.lock().retain(|id, app| {
            let is_due = |since: &Instant| Some(*id) == ended || since.elapsed() >= IDLE_TIME;
            app.idle.extract_if(.., |(since, _)| is_due(since)).for_each(|(_, it)| it.retire());
            !app.containers.is_empty() || !app.idle.is_empty()
        });
    }

    /// The namespaces of each application that has containers in sandboxes, and those containers.
    pub fn sandboxed(&self) -> Vec<(Arc<AppNamespaces>, Vec<ContainerId>)> {
        let of =
            |app: &App| Some((app.namespaces.clone()?, app.containers.iter().copied().collect()));
        self.apps.lock().values().filter_map(of).collect()
    }
}
