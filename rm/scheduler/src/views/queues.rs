//! Each queue's figures, and its fair share.
//!
//! The scheduler only takes a copy. Working out fair shares takes longer, and is left to the caller.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use creel_common::ids::AppId;
use creel_common::lifecycle::Warning;
use creel_common::names::UserName;
use creel_common::resources::{Limit, Quota, Resource, Resources};
use creel_common::sharing::{Partition, QueueOrder, QueueState, Weight};

use super::apps::Usage;
use super::holdings::Holdings;
use crate::keys::{QueueKey, QueueSettings, Shape};
use crate::state::State;
use crate::state::nodes::Measure;
use crate::state::queues::{Entitlement, QueueTree, Requester};
use crate::state::shares::{AppShare, Priority, ShareTree};

/// Fair shares are handed out in steps of at most this much of a partition, or one container.
const STEP: f64 = 0.0005;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Figures {
    pub weight: Weight,
    pub allocated: Resources,
    pub pending: Resources,
    pub guaranteed: Resources,
    pub max: Resources,
    pub fair_share: Resources,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AppUsage {
    pub id: AppId,
    pub user: UserName,
    pub usage: Usage,
    pub holdings: Arc<Holdings>,
    /// It has been granted a container, or its master has called.
    pub has_begun: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct QueueView {
    pub path: String,
    pub parent: Option<String>,
    pub state: QueueState,
    pub accepts_apps: bool,
    pub order: QueueOrder,
    /// With those that it inherits.
    pub settings: QueueSettings,
    pub max_per_user: Option<Limit>,
    pub max_for_masters: Limit,
    pub usage: Usage,
    pub queued_apps: u64,
    pub total: Figures,
    /// Its own and its users', each only where it counts.
    pub past_share: Option<f64>,
    pub users_past_shares: Option<Arc<BTreeMap<UserName, f64>>>,
    /// Empty in a cluster with no partitions.
    pub partitions: Vec<(Partition, Figures)>,
    /// Here and below, oldest first.
    pub apps: Vec<AppUsage>,
    pub warnings: Vec<Warning>,
    /// Each names its application, so it is only for those who may see that one.
    pub app_warnings: Vec<(AppId, Warning)>,
}

impl QueueView {
    /// `None` for a partition that it may not use.
    pub fn in_partition(&self, partition: &Partition) -> Option<&Figures> {
        let found = self.partitions.iter().find(|(it, _)| it == partition).map(|(_, it)| it);
        found.or((self.partitions.is_empty() && partition.is_default()).then_some(&self.total))
    }
}

struct AppSnapshot {
    summary: AppUsage,
    queue: QueueKey,
    weight: Weight,
    priority: Priority,
    is_queued: bool,
    orphan_warning: Option<Warning>,
    by_partition: BTreeMap<Partition, PartitionDemand>,
}

#[derive(Default)]
struct PartitionDemand {
    pending: Resources,
    /// By size: what it holds, and then what it could be granted.
    containers: VecDeque<(Resources, u64)>,
}

struct PartitionRoom {
    partition: Partition,
    within_reach: Resources,
    is_shared: bool,
}

pub struct QueueSnapshot {
    queues: QueueTree,
    capacity: Resources,
    /// The default partition first.
    partition_rooms: Vec<PartitionRoom>,
    apps: Vec<AppSnapshot>,
}

impl State {
    /// With no applications, so that its cost does not grow with them.
    pub fn snapshot_entitlements(&self) -> QueueSnapshot {
        let room_of = |partition| PartitionRoom {
            within_reach: self.nodes.within_reach_of(&partition),
            is_shared: self.nodes.is_shared(&partition),
            partition,
        };
        QueueSnapshot {
            queues: self.queues.clone(),
            capacity: self.nodes.capacity().clone(),
            partition_rooms: self.nodes.partitions().into_iter().map(room_of).collect(),
            apps: Vec::new(),
        }
    }

    pub fn snapshot_queues(&self) -> QueueSnapshot {
        let apps = self.apps.values().map(|app| {
            let mut by_partition: BTreeMap<Partition, PartitionDemand> = BTreeMap::new();
            for (partition, usage) in &app.partitions {
                let demand_here = by_partition.entry(partition.clone()).or_default();
                demand_here.containers.extend(usage.sizes.clone());
            }
            for (partition, demand) in self.requests[app.record.id].demands() {
                let demand_here = by_partition.entry(partition.clone()).or_default();
                for (size, count) in &demand.sizes {
                    demand_here.pending.add_times(size, *count);
                    let shape = Shape {
                        resources: size.clone(),
                        partition: partition.clone(),
                        ..Shape::default()
                    };
                    let demand = (&shape, self.requests[app.record.id].owner.as_ref());
                    if self.pause(app).is_none()
                        && self.nodes.best(None, demand, Measure::Capacity, |_| true).is_some()
                    {
                        demand_here.containers.push_back((shape.resources, *count));
                    }
                }
            }
            AppSnapshot {
                summary: AppUsage {
                    id: app.record.id,
                    user: app.record.user.clone(),
                    usage: self.usage(app),
                    holdings: Arc::new(self.holdings_of(app)),
                    has_begun: app.last_container > 0 || app.record.started_at.is_some(),
                },
                queue: app.queue,
                weight: app.weight(&self.queues),
                priority: app.priority(&self.queues),
                is_queued: app.record.is_queued && !app.record.state.has_ended(),
                orphan_warning: self.orphan_warning(app),
                by_partition,
            }
        });
        QueueSnapshot { apps: apps.collect(), ..self.snapshot_entitlements() }
    }
}

impl QueueSnapshot {
    /// Every queue, in order of path.
    pub fn views(mut self) -> Vec<QueueView> {
        self.apps.sort_by_key(|app| app.summary.id);
        let fair = self.fair_accounts();
        let mut below: BTreeMap<QueueKey, Vec<&AppSnapshot>> = BTreeMap::new();
        for app in &self.apps {
            self.queues.lineage(app.queue).for_each(|key| below.entry(key).or_default().push(app));
        }
        self.queues
            .keys()
            .map(|key| self.view(key, &below.remove(&key).unwrap_or_default(), &fair))
            .collect()
    }

    fn view(&self, key: QueueKey, apps: &[&AppSnapshot], fair: &QueueTree) -> QueueView {
        let queue = &self.queues[key];
        let mut usage = Usage::default();
        apps.iter().for_each(|app| usage.add(&app.summary.usage));
        let figures = |(partition, part): (&Partition, &Entitlement)| {
            let demands = apps.iter().filter_map(|app| app.by_partition.get(partition));
            let figures = Figures {
                weight: part.weight,
                allocated: queue.accounts.in_partition(partition).allocated.clone(),
                pending: demands.fold(Resources::NONE, |pending, demand_here| {
                    pending.plus(&demand_here.pending)
                }),
                guaranteed: part.guaranteed.promised.amounts(),
                max: part.ceiling.amounts(),
                fair_share: fair[key].accounts.in_partition(partition).allocated.clone(),
            };
            (partition.clone(), figures)
        };
        let partitions: Vec<(Partition, Figures)> =
            queue.entitlements.by_partition.iter().map(figures).collect();
        // A maximum above what the cluster has is shown as it is written.
        let (ceiling, written) =
            (&queue.entitlements.ceiling, queue.settings.max.as_ref().and_then(Quota::amounts));
        let is_beyond = |(resource, _): &(&Resource, u64)| {
            ceiling.get(resource).unwrap_or(0) >= self.capacity.get(resource)
        };
        let beyond = written.into_iter().flat_map(Limit::iter).filter(is_beyond);
        let beyond: Limit = beyond.map(|(resource, most)| (resource.clone(), most)).collect();
        let total = Figures {
            weight: queue.settings.weight.unwrap_or_default(),
            allocated: usage.allocated.clone(),
            pending: usage.pending.clone(),
            guaranteed: partitions
                .iter()
                .fold(Resources::NONE, |sum, (_, part)| sum.plus(&part.guaranteed)),
            max: beyond.or(ceiling).amounts(),
            fair_share: fair[key].accounts.total.allocated.clone(),
        };
        let stranded = apps
            .iter()
            .filter(|app| app.queue == key)
            .filter_map(|app| Some((app.summary.id, app.orphan_warning.clone()?)));
        QueueView {
            path: queue.path.clone(),
            parent: queue
                .parent
                .filter(|parent| *parent != QueueTree::ROOT)
                .map(|parent| self.queues[parent].path.clone()),
            state: queue.state(),
            accepts_apps: queue.accepts_apps(),
            order: queue.settings.order.unwrap_or(QueueOrder::Fair),
            settings: queue.settings.clone(),
            max_per_user: queue.entitlements.max_per_user.clone(),
            max_for_masters: queue.entitlements.max_for_masters.clone(),
            usage,
            queued_apps: apps.iter().filter(|app| app.is_queued).count() as u64,
            total,
            past_share: (queue.parent.and_then(|it| self.queues[it].settings.usage_half_life))
                .map(|_| queue.past_shares.own),
            users_past_shares: (queue.settings.usage_half_life.filter(|_| !queue.is_parent))
                .map(|_| queue.past_shares.users.clone()),
            partitions: if self.partition_rooms.len() > 1 { partitions } else { Vec::new() },
            apps: apps.iter().map(|app| app.summary.clone()).collect(),
            warnings: queue.entitlements.warnings.clone(),
            app_warnings: stranded.take(100).collect(),
        }
    }

    /// The accounts as they would be if each partition were one empty node, and were shared out by
    /// the scheduler's own order and limits.
    fn fair_accounts(&self) -> QueueTree {
        let mut fair = self.queues.clone();
        fair.clear_accounts();
        let mut not_lent = Resources::NONE;
        for PartitionRoom { partition, within_reach, is_shared } in
            self.partition_rooms.iter().rev()
        {
            let free = if partition.is_default() {
                within_reach.minus(&not_lent)
            } else {
                within_reach.clone()
            };
            self.share_out(&mut fair, partition, within_reach, free);
            not_lent.add_times(
                &fair[QueueTree::ROOT].accounts.in_partition(partition).allocated,
                (*is_shared).into(),
            );
        }
        fair
    }

    fn share_out(
        &self,
        fair: &mut QueueTree,
        partition: &Partition,
        capacity: &Resources,
        mut free: Resources,
    ) {
        let mut tree = ShareTree::new(partition.clone(), capacity.clone());
        let mut progress = BTreeMap::new();
        let enter = |tree: &mut ShareTree,
                     share_key,
                     app: &AppSnapshot,
                     held: &Resources,
                     wanted: &VecDeque<(Resources, u64)>| {
            let is_fifo = self.queues[app.queue].settings.order == Some(QueueOrder::Fifo);
            let app_share = AppShare {
                app: app.summary.id,
                weight: app.weight,
                priority: app.priority,
                is_fifo,
                allocated: held,
                has_demand: !wanted.is_empty(),
                turn: None,
            };
            tree.update(share_key, &app_share, wanted.front().map(|(size, _)| size.clone()));
        };
        for (app, demand_here) in
            self.apps.iter().filter_map(|app| Some((app, app.by_partition.get(partition)?)))
        {
            let share_key = tree.insert(&self.queues, app.queue, &app.summary.user, app.summary.id);
            enter(&mut tree, share_key, app, const { &Resources::NONE }, &demand_here.containers);
            progress.insert(
                app.summary.id,
                (share_key, app, Resources::NONE, demand_here.containers.clone()),
            );
        }
        while let Some((share_key, app, held, wanted)) =
            tree.next_app().and_then(|id| progress.get_mut(&id))
        {
            let Some((size, count)) = wanted.pop_front() else { break };
            let user = &app.summary.user;
            let who = Requester { queue: app.queue, user, partition, is_master: false };
            let mut room = free.clone();
            fair.restrict(who, &mut room, |_| true);
            let fitting = size.beside(&room).map(|(each, room)| room / each).min().unwrap_or(0);
            let step =
                ((STEP / size.dominant_share(capacity)) as u64).max(1).min(count).min(fitting);
            let given = size.times(step);
            fair.book(who, |balance| balance.allocated.add(&given));
            free.subtract(&given);
            held.add(&given);
            if (1..count).contains(&step) {
                wanted.push_front((size, count - step));
            }
            enter(&mut tree, *share_key, app, held, wanted);
        }
    }
}
