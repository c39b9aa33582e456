//! Reading queues: their shares, and who is asking in them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use creel_common::names::UserName;
use creel_common::problem::Problem;
use creel_common::wire::{AppDemand, Page, PageQuery, Queue, QueueInPartition, UserDemand};
use creel_scheduler::{AppUsage, Figures, QueueView, Totals, Usage};

use super::Service;
use super::access::{Caller, Reader, Right, Submitter};
use super::paging::Paging;
use crate::store::Scope;

const USERS_SHOWN: usize = 100;
const APPS_SHOWN: usize = 20;

impl Service {
    pub async fn queue(&self, reader: Reader, name: String) -> Result<Queue, Problem> {
        let path = self.queue_path(&reader, name).await?;
        let queue = self.queue_views(reader).await?.into_iter().find(|queue| queue.path == path);
        queue.map(present).ok_or_else(|| Problem::not_found(format_args!("queue {path}")))
    }

    pub async fn queues(&self, reader: Reader, query: PageQuery) -> Result<Page<Queue>, Problem> {
        let paging = Paging::<String>::new(query.limit, query.after)?;
        let mut queues = self.queue_views(reader).await?;
        queues.retain(|queue| queue.path > paging.after);
        Ok(paging.page(queues, |queue: &QueueView| queue.path.clone(), present))
    }

    /// The full path of a queue that is there now.
    pub async fn queue_path(&self, _: &Reader, name: String) -> Result<String, Problem> {
        self.read(move |scheduler, _| scheduler.queue_path(&name)).await?
    }

    /// With only the applications that the reader could list.
    async fn queue_views(&self, reader: Reader) -> Result<Vec<QueueView>, Problem> {
        let (mut views, scope) = self.snapshot_queues(&reader).await?;
        if let Some(scope) = scope {
            for view in views.iter_mut().filter(|view| !scope.administers(&view.path)) {
                view.apps.retain(|app| app.user == scope.user);
                view.app_warnings.retain(|(id, _)| view.apps.iter().any(|app| app.id == *id));
            }
        }
        Ok(views)
    }

    /// Each queue's path, whether the caller may submit to it, and whether they administer it.
    pub async fn queue_rights(&self, caller: Caller) -> Result<Vec<(String, bool, bool)>, Problem> {
        let (reader, Submitter { user, is_admin, .. }) =
            (Reader::of(caller.clone())?, Submitter::of(caller)?);
        let (identity, scope) =
            (self.actor(user, is_admin).await.identity, self.scope(&reader).await);
        let rights = |QueueView { path, settings, .. }| {
            let submits = is_admin || settings.submit.is_none_or(|list| identity.is_in(&list));
            let administers = scope.as_ref().is_none_or(|it| it.administers(&path));
            (path, submits, administers)
        };
        Ok(self.entitlements(&reader).await?.into_iter().map(rights).collect())
    }

    /// Of all the applications that each queue has had itself.
    pub async fn queue_totals(&self, _: &Reader) -> Result<BTreeMap<String, Totals>, Problem> {
        let mut queues = BTreeMap::<_, Totals>::new();
        for ((_, queue), totals) in self.accounts().await? {
            queues.entry(queue).or_default().add(&totals);
        }
        Ok(queues)
    }

    /// The queues' guarantees and maxima, with no applications. It is cheap enough to poll.
    pub async fn entitlements(&self, _: &Reader) -> Result<Vec<QueueView>, Problem> {
        Ok(self.read(|scheduler, _| scheduler.snapshot_entitlements()).await?.views())
    }

    /// With every application, for a caller that names only those within the scope.
    pub async fn snapshot_queues(
        &self,
        reader: &Reader,
    ) -> Result<(Vec<QueueView>, Option<Scope>), Problem> {
        let survey = self.read(|scheduler, _| scheduler.snapshot_queues()).await?;
        let views =
            tokio::task::spawn_blocking(|| survey.views()).await.map_err(Problem::internal)?;
        Ok((views, self.scope(reader).await))
    }
}

fn present(view: QueueView) -> Queue {
    let Figures { weight, allocated, pending, guaranteed, max, fair_share } = view.total;
    let in_partition =
        |(partition, Figures { weight, allocated, pending, guaranteed, max, fair_share })| {
            QueueInPartition { partition, weight, allocated, pending, guaranteed, max, fair_share }
        };
    let app_warnings = view.app_warnings.into_iter().map(|(_, warning)| warning);
    Queue {
        path: view.path,
        parent: view.parent,
        state: view.state,
        accepts_apps: view.accepts_apps,
        order: view.order,
        weight,
        allocated,
        pending,
        guaranteed,
        max,
        fair_share,
        past_share: view.past_share,
        active_apps: view.usage.active_apps,
        queued_apps: view.queued_apps,
        live_containers: view.usage.live_containers,
        outstanding: view.usage.outstanding,
        partitions: view.partitions.into_iter().map(in_partition).collect(),
        users: users(&view.apps, view.users_past_shares.as_deref()),
        asking: demand_by_app(view.apps),
        warnings: view.warnings.into_iter().chain(app_warnings).collect(),
    }
}

fn users(apps: &[AppUsage], past_shares: Option<&BTreeMap<UserName, f64>>) -> Vec<UserDemand> {
    let mut by_user: BTreeMap<&UserName, Usage> = BTreeMap::new();
    apps.iter().for_each(|app| by_user.entry(&app.user).or_default().add(&app.usage));
    let demand =
        |(user, Usage { allocated, pending, active_apps, outstanding, .. }): (&UserName, Usage)| {
            let past_share = past_shares.map(|shares| shares.get(user).copied().unwrap_or(0.0));
            UserDemand {
                user: user.clone(),
                past_share,
                active_apps,
                allocated,
                pending,
                outstanding,
            }
        };
    let mut users: Vec<UserDemand> = by_user.into_iter().map(demand).collect();
    users.sort_by_key(|user| Reverse(user.outstanding));
    users.truncate(USERS_SHOWN);
    users
}

fn demand_by_app(mut apps: Vec<AppUsage>) -> Vec<AppDemand> {
    apps.retain(|app| app.usage.outstanding > 0);
    apps.sort_by_key(|app| Reverse(app.usage.outstanding));
    let demand =
        |AppUsage { id, user, usage: Usage { allocated, pending, outstanding, .. }, .. }| {
            AppDemand { id, user, allocated, pending, outstanding }
        };
    apps.into_iter().take(APPS_SHOWN).map(demand).collect()
}
