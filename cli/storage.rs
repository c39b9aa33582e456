//! `creel storage`

use anyhow::Result;
use creel_common::content::show_bytes;
use creel_common::names::UserName;
use creel_common::wire::{Freed, Storage, UserQuery};

use crate::app_name::AppName;
use crate::connection::Connection;
use crate::output::{self, row};

/// Show how much of your quota your files, results and logs take, or free some
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Whose storage, for an admin or a gateway [default: your own]
    #[arg(long, global = true)]
    user: Option<UserName>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Remove for good the outputs, logs and files of applications that have ended
    Remove {
        /// Each application's ID, the number that ends it, or the name of one of your own
        #[arg(required = true, value_name = "APP")]
        apps: Vec<AppName>,
    },
    /// Remove what was sent and no application keeps, such as an upload that was given up
    Prune,
}

pub async fn run(Args { action, user, connection }: Args) -> Result<()> {
    let (client, query) = (connection.client()?, UserQuery { user });
    let freed = match action {
        None if connection.json => return output::json(&client.storage(&query).await?),
        None => return show(client.storage(&query).await?),
        Some(Action::Prune) => client.prune_storage(&query).await?,
        Some(Action::Remove { apps }) => {
            let (mut ids, mut bytes) = (Vec::new(), 0);
            for app in &apps {
                ids.push(app.find_to_change(&client).await?);
            }
            for id in ids {
                bytes += client.remove_results(id).await?.bytes;
            }
            Freed { bytes }
        }
    };
    if connection.json {
        output::json(&freed)
    } else {
        output::line(format_args!("freed {}", show_bytes(freed.bytes)))
    }
}

fn show(Storage { user, bytes, quota_bytes, retention, apps }: Storage) -> Result<()> {
    output::fields([
        row!["User", user],
        row!["Stored", format!("{} of {}", show_bytes(bytes), show_bytes(quota_bytes))],
        row!["Kept for", format!("{retention} after each application ends")],
    ])?;
    output::section(
        ["APPLICATION", "NAME", "KEEPS"],
        apps.iter().map(|it| row![it.id, it.name, show_bytes(it.bytes)]),
    )
}
