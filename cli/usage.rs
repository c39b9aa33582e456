//! `creel usage`

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use creel_client::all_pages;
use creel_common::names::UserName;
use creel_common::resources::{Resource, ResourceSeconds};
use creel_common::time::Day;
use creel_common::wire::{
    DailyUsage, DailyUsageQuery, MAX_PAGE_ITEMS, UsageBy, UsageQuery, UsageTotal,
};
use serde::Serialize;

use crate::connection::Connection;
use crate::output::{self, or_empty, row};

/// Show what has been held, times how long: since the cluster began, or on some days
///
/// A container counts from its grant to its end, for what it was granted. A queue's total has
/// those of the queues below it. --json gives seconds, with memory in MiB.
#[derive(clap::Args)]
pub struct Args {
    /// What to add it up by [default: user; with dates, a row for each day, user and queue]
    #[arg(long, ignore_case = true)]
    by: Option<By>,
    /// The first day, in UTC, such as 2026-01-01
    #[arg(long, value_name = "DATE")]
    from: Option<Day>,
    /// The last day, which is included
    #[arg(long, value_name = "DATE")]
    to: Option<Day>,
    /// Count only this user's applications
    #[arg(long)]
    user: Option<UserName>,
    /// Count only this queue, and those below it
    #[arg(long)]
    queue: Option<String>,
    /// Print CSV
    #[arg(long)]
    csv: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum By {
    User,
    Queue,
    App,
    Day,
}

/// What one row is the sum for.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Heading {
    #[serde(skip_serializing_if = "Option::is_none")]
    day: Option<Day>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<UserName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queue: Option<String>,
}

#[derive(Serialize)]
struct Sum {
    #[serde(flatten)]
    heading: Heading,
    resource_seconds: ResourceSeconds,
}

pub async fn run(args: Args) -> Result<()> {
    if args.csv && args.connection.json {
        bail!("give --csv or --json, and not both");
    }
    match (args.by, args.from.or(args.to)) {
        (None | Some(By::User), None) => args.show_totals(UsageBy::User).await,
        (Some(By::Queue), None) => args.show_totals(UsageBy::Queue).await,
        (Some(By::App), None) => args.show_totals(UsageBy::App).await,
        (Some(By::App), Some(_)) => bail!("days are kept for users and queues, and not --by app"),
        _ => args.show_days().await,
    }
}

impl Args {
    async fn show_totals(&self, by: UsageBy) -> Result<()> {
        let (client, user, queue) =
            (self.connection.client()?, self.user.clone(), self.queue.clone());
        let query =
            UsageQuery { by: Some(by), user, queue, limit: Some(MAX_PAGE_ITEMS), after: None };
        let totals = all_pages(query, async |query| client.usage(query).await).await?;
        if self.connection.json {
            return output::json_list(totals);
        }
        let row = |total: UsageTotal| {
            let name = match by {
                UsageBy::User => or_empty(total.user),
                UsageBy::Queue => or_empty(total.queue),
                UsageBy::App => or_empty(total.app_id),
            };
            let [cpu, memory, gpu] = hours(&total.resource_seconds);
            row![name, total.apps, cpu, memory, gpu]
        };
        let first = by.as_str().to_uppercase();
        self.print(
            [&first, "APPS", "CPU-HOURS", "GiB-HOURS", "GPU-HOURS"],
            totals.into_iter().map(row),
        )
    }

    async fn show_days(&self) -> Result<()> {
        let (client, user) = (self.connection.client()?, self.user.clone());
        // One that has been removed goes by its whole path.
        let mut top = self.queue.clone();
        if let Some(name) = &top
            && let Ok(found) = client.queue(name).await
        {
            top = Some(found.path);
        }
        let (from, to, limit) = (self.from, self.to, Some(MAX_PAGE_ITEMS));
        let query = DailyUsageQuery { from, to, user, queue: top.clone(), limit, after: None };
        let mut sums = BTreeMap::<Heading, ResourceSeconds>::new();
        for item in all_pages(query, async |query| client.daily_usage(query).await).await? {
            for heading in self.headings(&item, top.as_deref()) {
                sums.entry(heading).or_default().add(&item.resource_seconds);
            }
        }
        let sums =
            sums.into_iter().map(|(heading, resource_seconds)| Sum { heading, resource_seconds });
        if self.connection.json {
            return output::json_list(sums.collect());
        }
        let row = |Sum { heading: Heading { day, user, queue }, resource_seconds }| {
            let [cpu, memory, gpu] = hours(&resource_seconds);
            [or_empty(day), or_empty(user), or_empty(queue), cpu, memory, gpu]
        };
        let [day, user, queue] = [(By::Day, "DAY"), (By::User, "USER"), (By::Queue, "QUEUE")]
            .map(|(column, title)| if self.by.is_none_or(|by| by == column) { title } else { "" });
        self.print([day, user, queue, "CPU-HOURS", "GiB-HOURS", "GPU-HOURS"], sums.map(row))
    }

    fn headings(&self, item: &DailyUsage, top: Option<&str>) -> Vec<Heading> {
        let DailyUsage { day, user, queue, .. } = item;
        let (day, user, none) = (Some(*day), Some(user.clone()), Heading::default);
        match self.by {
            Some(By::Day) => vec![Heading { day, ..none() }],
            Some(By::User) => vec![Heading { user, ..none() }],
            Some(By::Queue) => {
                let lineage =
                    std::iter::successors(Some(&**queue), |it| Some(it.rsplit_once('.')?.0));
                // Those above `top` would be incomplete.
                let within = lineage.filter(|it| top.is_none_or(|top| it.len() >= top.len()));
                within.map(|it| Heading { queue: Some(it.to_owned()), ..none() }).collect()
            }
            _ => vec![Heading { day, user, queue: Some(queue.clone()) }],
        }
    }

    fn print<const N: usize>(
        &self,
        header: [&str; N],
        rows: impl Iterator<Item = [String; N]>,
    ) -> Result<()> {
        if self.csv { output::csv(header, rows) } else { output::table(header, rows) }
    }
}

fn hours(held: &ResourceSeconds) -> [String; 3] {
    [(Resource::Cpu, 1.0), (Resource::Memory, 1024.0), (Resource::Gpu, 1.0)]
        .map(|(resource, unit)| format!("{:.3}", held.seconds(&resource) / unit / 3600.0))
}
