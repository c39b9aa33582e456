//! Runs the state machine: feeds it what happens, and carries out its effects.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use creel_common::ids::ContainerId;
use creel_common::node::ContainerReport;
use creel_common::usage::Usage;
use creel_common::wire::SignalCall;
use tokio::sync::{mpsc, watch};

use crate::cleanup::remove_tree;
use crate::launch::Launcher;
use crate::layout::Layout;
use crate::metrics::Metrics;
use crate::state::{Effect, NodeState};

pub struct Agent {
    pub metrics: Metrics,
    state: watch::Sender<NodeState>,
    launcher: Launcher,
    layout: Layout,
    observations: mpsc::UnboundedSender<ContainerReport>,
}

impl Agent {
    /// Adopts the containers that an earlier node manager left.
    pub fn start(launcher: Launcher, layout: Layout) -> Result<Arc<Self>> {
        let (observations, mut observed) = mpsc::unbounded_channel();
        let adopted = launcher.adopt(&observations)?;
        let state = watch::Sender::new(NodeState::adopting(adopted, layout.apps()?));
        let agent =
            Arc::new(Self { metrics: Metrics::default(), state, launcher, layout, observations });
        let observer = agent.clone();
        tokio::spawn(async move {
            while let Some(report) = observed.recv().await {
                observer.metrics.on_observed(&report);
                observer.apply(|state| state.on_observed(report));
            }
        });
        Ok(agent)
    }

    /// Changes the state, and carries out the effects in order before anything else can change it.
    pub fn apply<T: Default>(&self, change: impl FnOnce(&mut NodeState) -> T) -> T {
        let mut result = T::default();
        self.state.send_modify(|state| {
            result = change(state);
            state.take_effects().into_iter().for_each(|effect| self.carry_out(effect));
        });
        result
    }

    fn carry_out(&self, effect: Effect) {
        match effect {
            Effect::Launch(order) => {
                self.metrics.on_launch(order.id);
                self.launcher.launch(*order, self.observations.clone());
            }
            Effect::Stop(id) => self.launcher.stop(id),
            Effect::Forget(id) => match self.layout.markers(id).remove() {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    tracing::warn!(%error, "cannot remove the markers of {id}")
                }
                _ => {}
            },
            Effect::Clean(app) => {
                let directory = self.layout.app_root(app);
                tokio::task::spawn_blocking(move || remove_tree(directory.as_ref()));
            }
        }
    }

    /// False if the container has no process.
    pub async fn signal(&self, id: ContainerId, call: SignalCall) -> bool {
        self.is_running(id) && self.launcher.signal(id, call).await
    }

    /// Of the running containers that have been measured.
    pub fn usage(&self) -> BTreeMap<ContainerId, Usage> {
        self.state
            .borrow()
            .running()
            .filter_map(|id| Some((id, self.layout.markers(id).usage()?)))
            .collect()
    }

    /// Whether a running container that is not in `known` has been measured.
    pub fn has_usage_beyond(&self, known: &BTreeMap<ContainerId, Usage>) -> bool {
        let is_new = |id| !known.contains_key(&id) && self.layout.markers(id).usage().is_some();
        self.state.borrow().running().any(is_new)
    }

    pub fn running(&self) -> usize {
        self.state.borrow().running().count()
    }

    pub fn is_running(&self, id: ContainerId) -> bool {
        self.state.borrow().is_running(id)
    }

    /// Waits until there is something to report.
    pub async fn unreported(&self) -> Vec<ContainerReport> {
        // Each report is a commit, so the start of a very short task goes with its exit.
        const WAIT_FOR_EXIT: Duration = Duration::from_millis(20);
        self.until(NodeState::has_unreported).await;
        let _ =
            tokio::time::timeout(WAIT_FOR_EXIT, self.until(NodeState::has_unreported_exit)).await;
        self.state.borrow().unreported()
    }

    /// Stops every container, and gives the resource manager a moment to hear of it.
    pub async fn stop_everything(&self) {
        const TIME_TO_REPORT: Duration = Duration::from_secs(1);
        self.apply(NodeState::on_leaving);
        self.until(|state| state.running().next().is_none()).await;
        let _ =
            tokio::time::timeout(TIME_TO_REPORT, self.until(|state| !state.has_unreported())).await;
    }

    async fn until(&self, condition: impl FnMut(&NodeState) -> bool) {
        drop(self.state.subscribe().wait_for(condition).await);
    }
}
