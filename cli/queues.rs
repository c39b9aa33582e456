//! `creel queues`

use std::collections::BTreeSet;

use anyhow::Result;
use creel_client::all_pages;
use creel_common::resources::{Resource, Resources};
use creel_common::wire::{MAX_PAGE_ITEMS, PageQuery, Queue, QueueInPartition};

use crate::connection::Connection;
use crate::output::{self, NONE, amounts, row};

/// Show the queue tree, each queue's share of each resource, and who is asking
///
/// A queue's figures include those of the queues below it. FAIR SHARE is what it would hold if
/// the cluster were shared out afresh among today's demands.
#[derive(clap::Args)]
pub struct Args {
    /// Show only this queue and those below it, with its users
    queue: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(Args { queue, connection }: Args) -> Result<()> {
    let client = connection.client()?;
    let top = match queue {
        Some(name) => Some(client.queue(&name).await?),
        None => None,
    };
    if let Some(top) = top.as_ref().filter(|_| connection.json) {
        return output::json(top);
    }
    let query = PageQuery { limit: Some(MAX_PAGE_ITEMS), after: None };
    let mut queues = all_pages(query, async |query| client.queues(query).await).await?;
    if connection.json {
        return output::json_list(queues);
    }
    let branch = top.as_ref().map_or(String::new(), |top| format!("{}.", top.path));
    queues.retain(|queue| format!("{}.", queue.path).starts_with(&branch));
    queues.sort_by(|a, b| a.path.split('.').cmp(b.path.split('.')));
    let header = [
        "QUEUE",
        "STATE",
        "APPS",
        "WEIGHT",
        "RESOURCE",
        "USED",
        "PENDING",
        "GUARANTEED",
        "FAIR SHARE",
        "MAX",
        if queues.iter().any(|queue| queue.past_share.is_some()) { "PAST SHARE" } else { "" },
    ];
    output::table(header, queues.iter().flat_map(rows))?;

    let users = top.iter().flat_map(|top| &top.users).map(|it| {
        let [used, pending] = [&it.allocated, &it.pending].map(amounts);
        row![it.user, it.active_apps, used, it.outstanding, pending, percent(it.past_share)]
    });
    let has_past = top.iter().flat_map(|top| &top.users).any(|it| it.past_share.is_some());
    let past = if has_past { "PAST SHARE" } else { "" };
    output::section(["USER", "APPS", "USED", "WAITING", "PENDING", past], users)?;
    // Children come last, so each application is shown in its own queue.
    let mut seen = BTreeSet::new();
    let all = queues.iter().rev().flat_map(|it| it.asking.iter().map(move |app| (it, app)));
    let mut asking = Vec::from_iter(all.filter(|(_, app)| seen.insert(app.id)));
    asking.sort_by_key(|(queue, _)| &queue.path);
    let asking = asking.into_iter().map(|(queue, app)| {
        row![app.id, queue.path, app.user, app.outstanding, amounts(&app.pending)]
    });
    output::section(["ASKING", "QUEUE", "USER", "WAITING", "PENDING"], asking)?;
    let mut said = BTreeSet::new();
    let warnings = queues.iter().flat_map(|queue| &queue.warnings);
    output::warnings(warnings.filter(|warning| said.insert(&warning.detail)));
    Ok(())
}

/// A row for each resource of the queue, and then of its part of each partition.
fn rows(queue: &Queue) -> Vec<[String; 11]> {
    let indent = "  ".repeat(queue.path.matches('.').count());
    let apps = match queue.queued_apps {
        0 => queue.active_apps.to_string(),
        queued => format!("{} ({queued} queued)", queue.active_apps),
    };
    let Queue { allocated, pending, guaranteed, fair_share, max, .. } = queue;
    let heading = row![
        format!("{indent}{}", queue.path),
        queue.state,
        apps,
        queue.weight,
        percent(queue.past_share)
    ];
    let mut rows = block(heading, [allocated, pending, guaranteed, fair_share, max]);
    for QueueInPartition { partition, weight, allocated, pending, guaranteed, max, fair_share } in
        queue.partitions.iter().filter(|_| queue.partitions.len() > 1)
    {
        let heading = row![format!("{indent}  in {partition}"), "", "", weight, ""];
        rows.extend(block(heading, [allocated, pending, guaranteed, fair_share, max]));
    }
    rows
}

fn block(
    mut heading: [String; 5],
    figures @ [used, pending, .., max]: [&Resources; 5],
) -> Vec<[String; 11]> {
    // Every node offers ports and disk, and few applications want them.
    let offered =
        max.iter().filter(|(resource, _)| !matches!(resource, Resource::Ports | Resource::Disk));
    let named = used.iter().chain(pending.iter()).chain(offered).map(|(resource, _)| resource);
    let resources: BTreeSet<Resource> = named.chain([Resource::Cpu, Resource::Memory]).collect();
    let row = |resource: Resource| {
        let [queue, state, apps, weight, past] = std::mem::take(&mut heading);
        let [used, pending, guaranteed, fair_share, max] =
            figures.map(|amounts| match amounts.get(&resource) {
                0 => NONE.to_owned(),
                amount => roughly(&resource, amount),
            });
        row![queue, state, apps, weight, resource, used, pending, guaranteed, fair_share, max, past]
    };
    resources.into_iter().map(row).collect()
}

fn percent(share: Option<f64>) -> String {
    output::or_empty(share.map(output::percent))
}

/// A percentage of memory is seldom a round amount, and is easier to read in GiB.
fn roughly(resource: &Resource, amount: u64) -> String {
    match resource.show(amount) {
        exact if exact.ends_with("MiB") && amount > 1024 => {
            format!("{:.1}GiB", amount as f64 / 1024.0)
        }
        exact => exact,
    }
}
