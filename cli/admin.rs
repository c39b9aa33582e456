//! `creel admin`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Subcommand;
use creel_common::names::HostName;
use creel_common::sharing::Weight;
use creel_common::wire::AppChange;

use crate::app_name::AppName;
use crate::connection::Connection;
use crate::output;
use crate::{audit, backup, drain, label, reload, token};

/// Manage tokens, applications' shares, nodes and labels; reload, check and back up the cluster
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Issue, list, revoke and confirm tokens
    #[command(subcommand, alias = "tokens")]
    Token(token::Command),
    /// Set an application's weight within its queue; for an admin of the queue or the cluster
    Weight {
        /// The application's ID, the number that ends it, or the name of one of your own
        app: AppName,
        /// From 0.001 up; max_app_weight does not bind it
        weight: Weight,
    },
    /// Set an application's priority within its queue; its owner may too
    Priority {
        /// The application's ID, the number that ends it, or the name of one of your own
        app: AppName,
        /// Higher goes first
        #[arg(allow_negative_numbers = true)]
        priority: i32,
    },
    /// Move an application to another queue, with its containers; its owner may too
    Move {
        /// The application's ID, the number that ends it, or the name of one of your own
        app: AppName,
        /// The queue to move it to
        queue: String,
    },
    /// Set labels on a node, which win over its own and outlast its restarts
    #[command(alias = "labels")]
    Label(label::Args),
    /// Read the configuration file again; one that is faulty, or drops an access list or a limit, changes nothing
    Reload(reload::Args),
    /// Recount every total from the containers; exits 1 if anything is off
    Check,
    /// Show who changed what, with the newest last
    Audit(audit::Args),
    /// Take a node out of service: it gets no more work until it is undrained
    Drain(drain::Args),
    /// Put a drained or draining node back in service
    Undrain {
        /// The node's name
        name: HostName,
    },
    /// Save a copy of the database, while the cluster runs
    Backup {
        /// Where to save it, on this machine; it holds the key that signs every token
        file: PathBuf,
    },
    /// Put a backup in place, for a resource manager that is stopped
    Restore(backup::RestoreArgs),
    /// Move the state of a resource manager that is stopped from SQLite to PostgreSQL
    MoveDatabase(backup::MoveArgs),
    /// Forget a lost or drained node, so that another data directory can take its name
    RemoveNode {
        /// The node's name
        name: HostName,
    },
}

pub async fn run(Args { command, connection }: Args) -> Result<()> {
    let json = connection.json;
    match &command {
        Command::Restore(args) => return backup::restore(args, json).await,
        Command::MoveDatabase(args) => return backup::move_database(args, json).await,
        _ => {}
    }
    let client = connection.client()?;
    let change = async |app: AppName, change: AppChange| {
        let app = client.change(app.find_to_change(&client).await?, &change).await?;
        if json {
            return output::json(&app);
        }
        output::line(format_args!(
            "{} is in queue {}, with weight {} and priority {}",
            app.id, app.queue, app.weight, app.priority
        ))
    };
    match command {
        Command::Token(command) => token::run(command, &client, json).await,
        Command::Weight { app, weight } => {
            change(app, AppChange { weight: Some(weight), ..AppChange::default() }).await
        }
        Command::Priority { app, priority } => {
            change(app, AppChange { priority: Some(priority), ..AppChange::default() }).await
        }
        Command::Move { app, queue } => {
            change(app, AppChange { queue: Some(queue), ..AppChange::default() }).await
        }
        Command::Label(args) => label::run(args, &client, json).await,
        Command::Drain(args) => drain::run(args, &client, json).await,
        Command::Undrain { name } => drain::show(&client.undrain_node(&name).await?, json),
        Command::Backup { file } => backup::save(&file, &client, json).await,
        Command::Audit(args) => audit::run(args, &client, json).await,
        Command::Restore(_) | Command::MoveDatabase(_) => {
            unreachable!("it needs no cluster, and is done above")
        }
        Command::Reload(args) => reload::run(args, &client, json).await,
        Command::Check => {
            let check = client.check().await?;
            match &check.problems[..] {
                _ if json => output::json(&check)?,
                [] => output::line("ok: every total matches a recount")?,
                problems => problems.iter().try_for_each(output::line)?,
            }
            ensure!(check.ok, "the check found {} problems", check.problems.len());
            Ok(())
        }
        Command::RemoveNode { name } => {
            client.remove_node(&name).await?;
            if json {
                return output::json(&serde_json::json!({"removed": name}));
            }
            output::line(format_args!("node {name} is removed"))
        }
    }
}
