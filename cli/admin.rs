//! `creel admin`

use anyhow::{Result, ensure};
use clap::Subcommand;
use creel_client::{Client, all_pages};
use creel_common::credentials::Role;
use creel_common::names::{HostName, UserName};
use creel_common::time::Span;
use creel_common::wire::{MAX_PAGE_ITEMS, PageQuery, TokenCall, TokenInfo};

use crate::connection::Connection;
use crate::output::{self, or_none, row};

/// Manage tokens and nodes, and check the cluster; it takes an admin's token
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Issue, list and revoke tokens
    #[command(subcommand, alias = "tokens")]
    Token(TokenCommand),
    /// Recount every total from the containers; exits 1 if anything is off
    Check,
    /// Forget a lost node, so that another data directory can take its name
    RemoveNode {
        /// The node's name
        name: HostName,
    },
}

#[derive(Subcommand)]
enum TokenCommand {
    /// Issue a token, and print it; it cannot be shown again
    Create {
        /// What it may do: admin, user, viewer or node
        #[arg(long, default_value = "user")]
        role: Role,
        /// Whom it speaks for; the role user needs this
        #[arg(long, required_unless_present = "role", required_if_eq("role", "user"))]
        user: Option<UserName>,
        /// How long it works, such as 30d [default: until it is revoked]
        #[arg(long, value_name = "DURATION")]
        ttl: Option<Span>,
    },
    /// List tokens, without their secrets
    List,
    /// Make a token stop working, at once; applications submitted with it go on until killed
    Revoke {
        /// The token's ID, as `list` shows it
        id: String,
    },
}

pub async fn run(Args { command, connection }: Args) -> Result<()> {
    let (client, json) = (connection.client()?, connection.json);
    match command {
        Command::Token(command) => token(&client, command, json).await,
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
                output::json(&serde_json::json!({"removed": name}))
            } else {
                output::line(format_args!("node {name} is removed"))
            }
        }
    }
}

async fn token(client: &Client, command: TokenCommand, json: bool) -> Result<()> {
    match command {
        TokenCommand::Create { role, user, ttl } => {
            let issued = client.issue_token(&TokenCall { role, user, ttl }).await?;
            if json { output::json(&issued) } else { output::line(issued.token.expose()) }
        }
        TokenCommand::List => {
            let query = PageQuery { limit: Some(MAX_PAGE_ITEMS), after: None };
            let tokens = all_pages(query, async |query| client.tokens(query).await).await?;
            if json {
                return output::json_list(tokens);
            }
            let time = |time: Option<_>| or_none(time.map(output::time));
            let row = |it: TokenInfo| {
                row![
                    it.id,
                    it.role,
                    or_none(it.user),
                    output::time(it.created_at),
                    time(it.expires_at),
                    time(it.revoked_at)
                ]
            };
            output::table(
                ["ID", "ROLE", "USER", "CREATED", "EXPIRES", "REVOKED"],
                tokens.into_iter().map(row),
            )
        }
        TokenCommand::Revoke { id } => {
            let token = client.revoke_token(&id).await?;
            if json {
                output::json(&token)
            } else {
                output::line(format_args!("token {} is revoked", token.id))
            }
        }
    }
}
