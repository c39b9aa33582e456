//! `creel secret`

use std::io::{self, IsTerminal, Read};

use anyhow::{Context, Result, ensure};
use creel_common::credentials::Secret;
use creel_common::names::UserName;
use creel_common::secrets::{MAX_SECRET_BYTES, SecretName};
use creel_common::wire::{SecretCall, SecretInfo, UserQuery};

use crate::UsageError;
use crate::connection::Connection;
use crate::output::{self, row};

/// Keep tokens and passwords for your tasks, which get them with --secret NAME
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Whose secrets, for an admin or a gateway [default: your own]
    #[arg(long, global = true)]
    user: Option<UserName>,
    #[command(flatten)]
    connection: Connection,
}

// Names are plain text here, since clap would repeat a value that was given by mistake.
#[derive(clap::Subcommand)]
enum Action {
    /// Set a secret to what stdin has, or to what you type
    ///
    /// A single line loses its ending, and several are kept as they are. The secret registry:HOST is the login for a registry of images, as USER:PASSWORD.
    Set {
        /// The variable that tasks get it as, such as HF_TOKEN
        name: String,
        #[arg(hide = true)]
        value: Vec<String>,
    },
    /// List the names of your secrets; nothing shows their values
    List,
    /// Remove a secret
    Remove { name: String },
}

fn parse(name: &str) -> Result<SecretName, UsageError> {
    name.parse().map_err(|error| UsageError(format!("{error}")))
}

pub async fn run(Args { action, user, connection }: Args) -> Result<()> {
    let query = UserQuery { user };
    match action {
        Action::Set { name, value } => {
            let why = "a secret's value is read from stdin, so that no history or list of processes has it";
            ensure!(value.is_empty(), UsageError(why.to_owned()));
            let (name, client) = (parse(&name)?, connection.client()?);
            let set =
                client.set_secret(&name, &query, &SecretCall { value: read_value(&name)? }).await?;
            if connection.json {
                output::json(&set)
            } else {
                output::line(format_args!("{name} is set"))
            }
        }
        Action::Remove { name } => {
            let name = parse(&name)?;
            connection.client()?.remove_secret(&name, &query).await?;
            if connection.json { Ok(()) } else { output::line(format_args!("{name} is removed")) }
        }
        Action::List => {
            let all = connection.client()?.secrets(&query).await?.items;
            if connection.json {
                return output::json_list(all);
            }
            let note = if all.iter().all(|it| it.is_readable) { "" } else { "NOTE" };
            let row = |SecretInfo { name, set_at, is_readable }| {
                row![
                    name,
                    output::time(set_at),
                    if is_readable { "" } else { "its key is missing; set it again" }
                ]
            };
            output::table(["NAME", "SET", note], all.into_iter().map(row))
        }
    }
}

fn read_value(name: &SecretName) -> Result<Secret> {
    if io::stdin().is_terminal() {
        let terminal = console::Term::stderr();
        terminal.write_str(&format!("{name}: "))?;
        return Ok(Secret::new(terminal.read_secure_line()?));
    }
    let mut bytes = Vec::new();
    io::stdin()
        .take(2 * MAX_SECRET_BYTES as u64 + 8)
        .read_to_end(&mut bytes)
        .context("cannot read stdin")?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(
        text.len() <= MAX_SECRET_BYTES + 2,
        "the limit is {} KiB for a secret",
        MAX_SECRET_BYTES >> 10
    );
    ensure!(!is_malformed, "a secret is text, and this is not UTF-8; encode it, as with base64");
    // A key of several lines may need its last ending.
    let line =
        text.strip_suffix("\r\n").or(text.strip_suffix('\n')).filter(|line| !line.contains('\n'));
    Ok(Secret::new(line.unwrap_or(&text)))
}
