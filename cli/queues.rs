//! `creel queues`

use anyhow::Result;
use creel_client::all_pages;
use creel_common::wire::{MAX_PAGE_ITEMS, PageQuery, Queue};

use crate::connection::Connection;
use crate::output::{self, amounts, row};

/// List queues, with what each holds and what it waits for
///
/// A queue's figures include those of the queues below it.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(Args { connection }: Args) -> Result<()> {
    let client = connection.client()?;
    let queues = all_pages(PageQuery { limit: Some(MAX_PAGE_ITEMS), after: None }, async |query| {
        client.queues(query).await
    })
    .await?;
    if connection.json {
        return output::json_list(queues);
    }
    let row = |queue: Queue| {
        row![
            queue.path,
            queue.active_apps,
            queue.live_containers,
            queue.outstanding,
            amounts(&queue.allocated),
            amounts(&queue.pending)
        ]
    };
    output::table(
        ["QUEUE", "APPS", "CONTAINERS", "WAITING", "ALLOCATED", "PENDING"],
        queues.into_iter().map(row),
    )
}
