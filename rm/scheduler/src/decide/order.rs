//! Who goes next: what an application's weight and priority count for, and when its grants pause.
//!
//! A priority never moves anything between queues, and beyond its queue's cap it moves nothing between users.

use creel_common::ids::AppId;
use creel_common::lifecycle::Warning;
use creel_common::sharing::{Partition, QueueOrder, QueueState, Weight};
use creel_common::time::Timestamp;
use smallvec::SmallVec;

use crate::keys::RequestRef;
use crate::state::State;
use crate::state::apps::{App, PartitionUsage};
use crate::state::queues::QueueTree;
use crate::state::requests::AppRequests;
use crate::state::shares::{AppShare, Priority, ShareKey, ShareRank, ShareTree};

/// An application's grants pause while this many of its events are unacknowledged.
pub const MAX_UNACKNOWLEDGED_EVENTS: u64 = 20_000;

/// Why an application is granted nothing at all.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    QueueStopped,
    Queued,
    Unacknowledged,
    /// What it or its last attempt had is still being closed or stopped.
    WindingDown,
}

impl App {
    /// Its own, unless a reload or a move has put that above what its queue allows.
    pub fn weight(&self, queues: &QueueTree) -> Weight {
        let own = self.record.weight;
        if self.record.is_weight_pinned { own } else { own.min(queues.max_app_weight(self.queue)) }
    }

    pub fn app_share<'a>(
        &self,
        usage: &'a PartitionUsage,
        has_demand: bool,
        queues: &QueueTree,
    ) -> AppShare<'a> {
        AppShare {
            app: self.record.id,
            weight: self.weight(queues),
            priority: self.priority(queues),
            is_fifo: queues[self.queue].settings.order == Some(QueueOrder::Fifo),
            allocated: &usage.allocated,
            has_demand,
            turn: usage.turn,
        }
    }

    pub fn priority(&self, queues: &QueueTree) -> Priority {
        let own = self.record.priority;
        let most = queues[self.queue].settings.max_app_priority.unwrap_or(0);
        let in_queue = if self.record.is_priority_pinned { own } else { own.min(most) };
        Priority { in_queue, excess: own.abs_diff(in_queue) }
    }
}

pub fn wants_more(requests: &AppRequests, partition: &Partition) -> bool {
    requests.demands().get(partition).is_some_and(|demand| !demand.sizes.is_empty())
}

impl State {
    pub(crate) fn pause(&self, app: &App) -> Option<Pause> {
        // Only a master can acknowledge, so its own container is never held up for that.
        let lacks_master = app.record.master.is_some() && app.master_container.is_none();
        match self.queues[app.queue].state() {
            _ if app.winding_down.is_some() => Some(Pause::WindingDown),
            QueueState::Stopped => Some(Pause::QueueStopped),
            _ if app.record.is_queued => Some(Pause::Queued),
            _ if app.unacknowledged() >= MAX_UNACKNOWLEDGED_EVENTS && !lacks_master => {
                Some(Pause::Unacknowledged)
            }
            _ => None,
        }
    }

    pub(crate) fn app_share<'a>(
        &self,
        app: &'a App,
        partition: &Partition,
    ) -> Option<(ShareKey, AppShare<'a>)> {
        let usage = app.partitions.get(partition)?;
        let has_demand =
            self.pause(app).is_none() && wants_more(&self.requests[app.record.id], partition);
        Some((usage.share_key?, app.app_share(usage, has_demand, &self.queues)))
    }

    /// For each partition where the application waits and has no task, that of its most urgent request.
    pub(crate) fn turns(&self, app: &App) -> SmallVec<[(Partition, Timestamp); 1]> {
        let has_tasks = |partition| {
            app.containers.len() as u64 > app.live_masters
                && app.partitions.get(partition).is_some_and(|it| !it.allocated.is_zero())
        };
        let demands = self.requests[app.record.id].demands().iter();
        let firsts = demands.filter(|(partition, _)| !has_tasks(*partition));
        firsts
            .filter_map(|(it, demand)| Some((it.clone(), self.turn_of(app, demand.most_urgent()?))))
            .collect()
    }

    /// Where an application stands among those of its queue. The least is first.
    pub(crate) fn place_in_queue(&self, holder: RequestRef) -> Option<ShareRank> {
        let partition = &self.requests[holder].terms().partition;
        let (_, app_share) = self.app_share(self.apps.get(&holder.app)?, partition)?;
        Some(self.shares.get(partition)?.rank_of(&app_share))
    }

    /// Named partitions are served first, so that only what they leave is borrowed.
    pub(crate) fn next_in_line(&self) -> Option<(AppId, &Partition)> {
        self.shares.iter().rev().find_map(|(partition, tree)| Some((tree.next_app()?, partition)))
    }

    pub(crate) fn priority_warning(&self, app: &App) -> Option<Warning> {
        let (record, Priority { in_queue, excess }) = (&app.record, app.priority(&self.queues));
        (excess > 0 && !record.state.has_ended()).then(|| {
            let detail = format!(
                "priority {} orders only {}'s own applications; beside other users' it counts as {in_queue} ({})",
                record.priority,
                record.user,
                self.queues.origin(app.queue, "max_app_priority", |it| &it.max_app_priority)
            );
            Warning::new("priority_capped", detail)
        })
    }

    pub(crate) fn is_alone_in_line(&self, app: AppId) -> bool {
        let mut bidding = self.shares.values().filter(|tree| tree.next_app().is_some());
        bidding.next().is_some_and(ShareTree::is_uncontested)
            && bidding.next().is_none()
            && self.requests[app].demands().len() == 1
    }
}
