//! What has been held: in all by user, queue or application, on each day, and by the cluster over time.

use std::collections::BTreeMap;

use creel_common::problem::Problem;
use creel_common::resources::Resources;
use creel_common::time::Span;
use creel_common::wire::{
    DailyUsage, DailyUsageQuery, History, HistoryQuery, MAX_PAGE_ITEMS, Page, Sample, UsageBy,
    UsageQuery, UsageTotal,
};
use creel_scheduler::{Account, AppView, Totals, is_within};
use tokio::time::MissedTickBehavior;

use super::access::Reader;
use super::apps::with_live_usage;
use super::paging::Paging;
use super::usage_history;
use super::{Service, store_failed};
use crate::store::{AppFilter, day_key};

/// The queue itself, and each one above it.
pub(super) fn queue_and_ancestors(path: &str) -> impl Iterator<Item = &str> {
    let own = Some(path).filter(|path| !path.is_empty());
    std::iter::successors(own, |path| Some(path.rsplit_once('.')?.0))
}

impl Service {
    /// A user is told only of their own usage, and of that in the queues which they administer.
    pub async fn usage(
        &self,
        reader: Reader,
        query: UsageQuery,
    ) -> Result<Page<UsageTotal>, Problem> {
        let queue = self.queue_in_history(query.queue.clone()).await?;
        let by = query.by.unwrap_or(UsageBy::User);
        if by == UsageBy::App {
            return self.usage_by_app(reader, UsageQuery { queue, ..query }).await;
        }
        let paging = Paging::<String>::new(query.limit, query.after)?;
        let scope = self.scope(&reader).await;
        let mut accounts = self.accounts().await?;
        accounts.retain(|(user, path), _| {
            scope.as_ref().is_none_or(|scope| scope.covers(user, None, path))
                && query.user.as_ref().is_none_or(|wanted| wanted == user)
                && queue.as_ref().is_none_or(|wanted| is_within(path, wanted))
        });
        let mut sums: BTreeMap<&str, Totals> = BTreeMap::new();
        for ((user, path), totals) in &accounts {
            let is_wanted =
                |path: &&str| queue.as_ref().is_none_or(|wanted| is_within(path, wanted));
            let keys = match by {
                UsageBy::Queue => queue_and_ancestors(path).filter(is_wanted).collect(),
                _ => vec![user.as_str()],
            };
            keys.into_iter().for_each(|key| sums.entry(key).or_default().add(totals));
        }
        let found = sums.into_iter().filter(|(key, _)| **key > *paging.after).take(paging.wanted());
        let total = |(key, totals): (&str, Totals)| UsageTotal {
            app_id: None,
            user: key.parse().ok().filter(|_| by == UsageBy::User),
            queue: (by == UsageBy::Queue).then(|| key.to_owned()),
            apps: totals.apps(),
            resource_seconds: totals.held,
        };
        Ok(paging.page(found.collect(), |(key, _)| (*key).to_owned(), total))
    }

    async fn usage_by_app(
        &self,
        reader: Reader,
        query: UsageQuery,
    ) -> Result<Page<UsageTotal>, Problem> {
        let paging = Paging::<u32>::new(query.limit, query.after)?;
        let scope = self.scope(&reader).await;
        let filter =
            AppFilter { scope, user: query.user, queue: query.queue, ..AppFilter::default() };
        let stored =
            self.store.apps(&filter, paging.after, paging.wanted()).await.map_err(store_failed)?;
        let views = self
            .ask(move |it, now| stored.iter().map(|app| with_live_usage(it, app, now)).collect());
        let total = |AppView { record, tally, .. }| UsageTotal {
            app_id: Some(record.id),
            user: Some(record.user),
            queue: Some(record.queue),
            apps: 1,
            resource_seconds: tally.held,
        };
        Ok(paging.page(views.await?, |view: &AppView| view.record.id.number, total))
    }

    /// The same accounts are hidden as in [`Self::usage`].
    pub async fn daily_usage(
        &self,
        reader: Reader,
        query: DailyUsageQuery,
    ) -> Result<Page<DailyUsage>, Problem> {
        if let Some((from, to)) = query.from.zip(query.to).filter(|(from, to)| to < from) {
            return Err(Problem::invalid_parameter(
                "to",
                format!("to, {to}, is before from, {from}"),
            ));
        }
        let (queue, scope) = (self.queue_in_history(query.queue).await?, self.scope(&reader).await);
        let is_wanted = |(user, path): &Account| {
            scope.as_ref().is_none_or(|scope| scope.covers(user, None, path))
                && query.user.as_ref().is_none_or(|wanted| wanted == user)
                && queue.as_ref().is_none_or(|wanted| is_within(path, wanted))
        };
        let paging = Paging::<String>::new(query.limit, query.after)?;
        if paging.after.contains('\0') {
            return Err(Problem::invalid_parameter("after", "after must be the `next` of a page"));
        }
        // A tilde sorts after any date, and after the space that follows one.
        let first = paging.after.clone().max(query.from.unwrap_or_default().to_string());
        let end = query.to.map_or("~".to_owned(), |day| format!("{day}~"));
        let unread = self.ask(|scheduler, now| scheduler.readings_until(now)).await?;
        let (mut found, mut after) = (BTreeMap::new(), Some(first.clone()));
        while let Some(key) = after.take().filter(|_| found.len() < paging.wanted()) {
            let rows = self.store.daily_usage((&key, &end), MAX_PAGE_ITEMS).await;
            for (day, account, held) in rows.map_err(store_failed)? {
                let key = after.insert(day_key(day, &account));
                found.extend(is_wanted(&account).then(|| (key.clone(), (day, account, held))));
            }
        }
        for (account, reading) in unread.into_iter().filter(|(account, _)| is_wanted(account)) {
            let key = Some(day_key(reading.day(), &account)).filter(|it| first < *it && *it < end);
            found.extend(key.map(|key| (key, (reading.day(), account, reading.that_day))));
        }
        let item = |(_, (day, (user, queue), resource_seconds))| DailyUsage {
            day,
            user,
            queue,
            resource_seconds,
        };
        Ok(paging.page(Vec::from_iter(found), |(key, _)| key.clone(), item))
    }

    pub(super) async fn accounts(&self) -> Result<BTreeMap<Account, Totals>, Problem> {
        self.ask(|scheduler, now| scheduler.totals(now)).await
    }

    /// Of every application that the cluster has had.
    pub async fn grand_total(&self, _: &Reader) -> Result<Totals, Problem> {
        let mut sum = Totals::default();
        self.accounts().await?.values().for_each(|totals| sum.add(totals));
        Ok(sum)
    }

    pub fn history(&self, _: Reader, query: HistoryQuery) -> Result<History, Problem> {
        self.history.lock().last(query.span.unwrap_or(Span::from_secs(600))).ok_or_else(|| {
            let detail = format!("span must be at most {}", usage_history::LONGEST);
            Problem::invalid_parameter("span", detail)
        })
    }

    pub async fn record_history(&self) -> ! {
        let mut ticks = tokio::time::interval(usage_history::STEP.duration());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            // While it recovers, or is overloaded, there is a gap.
            if let Ok((at, view)) = self.ask(|scheduler, now| (now, scheduler.cluster())).await {
                // Any name may be asked for, so only those that nodes offer are kept.
                let mut pending = Resources::task_default();
                for (resource, _) in pending.plus(&view.capacity).iter() {
                    pending.set(&resource, view.usage.pending.get(&resource));
                }
                self.history.lock().record(&Sample {
                    at,
                    capacity: view.capacity,
                    allocated: view.usage.allocated,
                    pending,
                    live_containers: view.usage.live_containers,
                });
            }
        }
    }
}
