//! `creel apps`

use anyhow::Result;
use creel_client::all_pages;
use creel_common::lifecycle::AppState;
use creel_common::names::UserName;
use creel_common::wire::{App, AppsQuery, MAX_PAGE_ITEMS};

use crate::connection::Connection;
use crate::output::{self, row};

/// List applications, oldest first
///
/// WAITING is the number of containers asked for and not yet granted. A user's token lists the
/// applications that the user owns, submitted for another, or administers.
#[derive(clap::Args)]
pub struct Args {
    /// Only those that are accepted, running, finished, failed or killed
    #[arg(long)]
    state: Option<AppState>,
    /// Only this user's
    #[arg(long)]
    user: Option<UserName>,
    /// Only those in this queue, or below it
    #[arg(long)]
    queue: Option<String>,
    /// Only those with this tag
    #[arg(long)]
    tag: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(Args { state, user, queue, tag, connection }: Args) -> Result<()> {
    let client = connection.client()?;
    let query =
        AppsQuery { state, user, queue, tag, limit: Some(MAX_PAGE_ITEMS), ..AppsQuery::default() };
    let apps = all_pages(query, async |query| client.apps(query).await).await?;
    if connection.json {
        return output::json_list(apps);
    }
    let row = |app: App| {
        row![
            app.id,
            app.name,
            app.user,
            app.queue,
            app.state,
            app.live_containers,
            app.outstanding,
            output::time(app.submitted_at)
        ]
    };
    output::table(
        ["ID", "NAME", "USER", "QUEUE", "STATE", "CONTAINERS", "WAITING", "SUBMITTED"],
        apps.into_iter().map(row),
    )
}
