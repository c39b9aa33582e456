//! Reports of queues.

use std::collections::{BTreeMap, BTreeSet};

use creel_common::resources::Resources;
use creel_common::sharing::{Partition, QueueState};
use creel_hadoop::messages::{
    Empty, QueueInfo, QueueRequest, QueueResponse, QueueRights, QueueStatistics, RightsInQueue,
    YarnResource,
};
use creel_hadoop::{Class, Exception};
use creel_scheduler::{Holding, QueueView, Totals};

use super::Answer;
use super::client::Client;
use crate::shares::{Share, ratio, shares_of};

pub async fn rights(client: &Client<'_>, _: Empty) -> Answer<QueueRights> {
    let in_queue = |(path, submits, administers): (String, bool, bool)| RightsInQueue {
        queue: format!("root.{path}"),
        rights: submits.then_some(1).into_iter().chain(administers.then_some(2)).collect(),
    };
    let all = client.service.queue_rights(client.caller.clone()).await?;
    Ok(QueueRights { items: all.into_iter().map(in_queue).collect() })
}

pub async fn queue(client: &Client<'_>, request: QueueRequest) -> Answer<QueueResponse> {
    let (service, reader) = (client.service, client.reader()?);
    let path = match request.name {
        name if name == "root" => None,
        name => Some(
            service.queue_path(reader, name).await.map_err(|it| Exception::of(it, Class::Yarn))?,
        ),
    };
    let (queues, _) = service.snapshot_queues(reader).await?;
    let mut capacities = service.partition_capacities(reader).await?;
    let all = capacities.remove(&Partition::DEFAULT).unwrap_or_default();
    let (shares, totals) =
        (shares_of(&queues, &Partition::DEFAULT, &all), service.queue_totals(reader).await?);
    let tree = Tree {
        taken: held_in(queues.iter().filter(|it| it.parent.is_none())),
        all,
        shares,
        totals,
        queues,
    };
    let depth =
        if request.is_recursive { usize::MAX } else { 1 } * usize::from(request.with_children);
    let queue = tree.queues.iter().find(|it| Some(&it.path) == path.as_ref());
    Ok(QueueResponse { queue: tree.info(queue, depth) })
}

struct Tree {
    queues: Vec<QueueView>,
    shares: BTreeMap<String, Share>,
    totals: BTreeMap<String, Totals>,
    /// The default partition, and what is held of it.
    all: Resources,
    taken: Holding,
}

fn held_in<'a>(queues: impl Iterator<Item = &'a QueueView>) -> Holding {
    Holding::sum(
        queues.flat_map(|it| &it.apps).filter_map(|app| app.holdings.get(&Partition::DEFAULT)),
    )
}

impl Tree {
    /// Of the applications in `queues`, which are those below `path`. `yarn top` adds up what is
    /// available to each, so that is its `share` of what is free.
    fn statistics(
        &self,
        path: Option<&String>,
        queues: Vec<&QueueView>,
        share: f64,
    ) -> QueueStatistics {
        let is_below = |other: &String| {
            path.is_none_or(|path| {
                other
                    .strip_prefix(path)
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            })
        };
        let mut totals = Totals::default();
        self.totals.iter().filter(|it| is_below(it.0)).for_each(|it| totals.add(it.1));
        let apps = || queues.iter().flat_map(|it| &it.apps).filter(|it| it.usage.active_apps > 0);
        let Holding { allocated, pending, reserved, .. } = held_in(queues.iter().copied());
        let taken = self.taken.allocated.resources.plus(&self.taken.reserved.resources);
        let [all, taken, used, asked, kept] =
            [&self.all, &taken, &allocated.resources, &pending.resources, &reserved.resources]
                .map(YarnResource::from);
        let part = |free: i64| (free.max(0) as f64 * share).round() as i64;
        QueueStatistics {
            apps_submitted: totals.apps() as i64,
            apps_running: apps().filter(|it| it.has_begun).count() as i64,
            apps_pending: apps().filter(|it| !it.has_begun).count() as i64,
            apps_completed: (totals.finished + totals.gave_up) as i64,
            apps_killed: totals.killed as i64,
            apps_failed: (totals.failed - totals.gave_up) as i64,
            active_users: BTreeSet::from_iter(apps().map(|it| &it.user)).len() as i64,
            available_mb: part(all.memory - taken.memory),
            allocated_mb: used.memory,
            pending_mb: asked.memory,
            reserved_mb: kept.memory,
            available_vcores: part((all.vcores - taken.vcores).into()),
            allocated_vcores: used.vcores.into(),
            pending_vcores: asked.vcores.into(),
            reserved_vcores: kept.vcores.into(),
            allocated_containers: allocated.containers as i64,
            pending_containers: pending.containers as i64,
            reserved_containers: reserved.containers as i64,
        }
    }

    /// `None` is the root. Its fractions are of its parent's.
    fn info(&self, queue: Option<&QueueView>, depth: usize) -> QueueInfo {
        let share = |path: Option<&String>| {
            path.map_or(Share::WHOLE, |it| self.shares.get(it).copied().unwrap_or_default())
        };
        let path = queue.map(|it| &it.path);
        let (own, above) = (share(path), share(queue.and_then(|it| it.parent.as_ref())));
        let children = self.queues.iter().filter(|it| it.parent.as_ref() == path);
        let used = if queue.is_some() {
            own.used
        } else {
            children.clone().map(|it| share(Some(&it.path)).used).sum()
        };
        let whole_path = path.map_or("root".to_owned(), |path| format!("root.{path}"));
        let labels = queue.iter().flat_map(|it| &it.partitions).filter(|(it, _)| !it.is_default());
        let shown = children.clone().take_while(|_| depth > 0);
        let counted = queue.map_or_else(|| children.clone().collect(), |it| vec![it]);
        QueueInfo {
            statistics: self.statistics(path, counted, own.capacity),
            name: whole_path.rsplit('.').next().unwrap_or_default().to_owned(),
            path: whole_path,
            capacity: ratio(own.capacity, above.capacity) as f32,
            max_capacity: ratio(own.max, above.max) as f32,
            current_capacity: ratio(used, own.capacity) as f32,
            state: match queue.map(|it| it.state) {
                Some(QueueState::Stopped) => 1,
                Some(QueueState::Draining) => 3,
                _ => 2,
            },
            children: shown.map(|it| self.info(Some(it), depth - 1)).collect(),
            labels: labels.map(|(it, _)| it.to_string()).collect(),
        }
    }
}
