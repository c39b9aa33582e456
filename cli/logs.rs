//! `creel logs`

use std::io::{self, Write};
use std::str::FromStr;

use anyhow::{Result, ensure};
use creel_client::{Client, all_pages};
use creel_common::ids::{AppId, ContainerId};
use creel_common::text::ParseError;
use creel_common::wire::{App, Container, ContainersQuery, LogStream, LogsQuery, MAX_PAGE_ITEMS};
use serde_json::json;

use crate::connection::Connection;
use crate::console::Console;
use crate::output;
use crate::streams::Streams;

/// Print what a container wrote, or what each of an application's containers did
///
/// A container's stdout goes to stdout, and its stderr to stderr, as do the headings between
/// containers.
#[derive(clap::Args)]
pub struct Args {
    /// A container's ID, or an application's
    id: Subject,
    /// Keep printing until the container, or the application, ends
    #[arg(short, long, conflicts_with = "json")]
    follow: bool,
    /// Print only stdout, or only stderr, on stdout
    #[arg(long)]
    stream: Option<LogStream>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy)]
enum Subject {
    App(AppId),
    Container(ContainerId),
}

impl FromStr for Subject {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.starts_with("app") {
            text.parse().map(Self::App)
        } else {
            text.parse().map(Self::Container)
        }
    }
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.connection.client()?;
    let app = match args.id {
        Subject::Container(id) if args.connection.json => {
            return output::json(&as_json(&client, &client.container(id).await?, &args).await?);
        }
        Subject::Container(id) => return print(&client, id, &args).await,
        Subject::App(app) if args.follow => {
            return follow_app(&client, app, args.stream, false).await.map(drop);
        }
        Subject::App(app) => app,
    };
    let query = ContainersQuery { limit: Some(MAX_PAGE_ITEMS), ..ContainersQuery::default() };
    let containers = all_pages(query, async |query| client.containers(app, query).await).await?;
    let (mut items, mut unread) = (Vec::new(), 0);
    for container in containers.iter().filter(|container| container.started_at.is_some()) {
        let result = if args.connection.json {
            as_json(&client, container, &args).await.map(|item| items.push(item))
        } else {
            output::note(format_args!(
                "==> {}: {} #{} on {} <==",
                container.id, container.request_id, container.index, container.node
            ));
            print(&client, container.id, &args).await
        };
        // One node that is down must not hide the logs on the others.
        match result {
            Err(error) if error.is::<creel_client::Error>() => {
                output::note(format_args!("creel: {}: {error}", container.id));
                unread += 1;
            }
            result => result?,
        }
    }
    if args.connection.json {
        output::json_list(items)?;
    }
    ensure!(unread == 0, "the logs of {unread} containers could not be read");
    Ok(())
}

/// Streams all of an application's output until it has ended, and returns how it did.
pub async fn follow_app(
    client: &Client,
    id: AppId,
    only: Option<LogStream>,
    stdout_is_taken: bool,
) -> Result<App> {
    // Asked once without retries, so that a wrong URL is an error and not an outage.
    client.app(id).await?;
    let (console, closed) = Console::open(stdout_is_taken)?;
    let mut streams = Streams::new(client.clone(), console.clone(), only);
    let follow = async {
        let app = streams.follow_app(id).await?;
        let drained = streams.drain().await;
        console.close();
        anyhow::Ok(drained.map(|()| app))
    };
    let (app, ()) = tokio::try_join!(follow, async { Ok(closed.await??) })?;
    app
}

async fn print(client: &Client, id: ContainerId, args: &Args) -> Result<()> {
    let query = |stream| LogsQuery { stream, offset: 0, follow: args.follow };
    if let Some(stream) = args.stream {
        return copy(client, id, query(stream), io::stdout()).await;
    }
    let (stdout, stderr) = (
        copy(client, id, query(LogStream::Stdout), io::stdout()),
        copy(client, id, query(LogStream::Stderr), io::stderr()),
    );
    if args.follow {
        tokio::try_join!(stdout, stderr).map(drop)
    } else {
        stdout.await?;
        stderr.await
    }
}

async fn copy(
    client: &Client,
    id: ContainerId,
    query: LogsQuery,
    mut destination: impl Write,
) -> Result<()> {
    let mut log = client.logs(id, &query).await?;
    while let Some(piece) = log.next_piece().await? {
        destination.write_all(&piece)?;
        destination.flush()?;
    }
    Ok(())
}

async fn as_json(client: &Client, container: &Container, args: &Args) -> Result<serde_json::Value> {
    let mut item = json!({"id": container.id, "request_id": container.request_id, "index": container.index, "node": container.node});
    for stream in
        args.stream.map_or(vec![LogStream::Stdout, LogStream::Stderr], |stream| vec![stream])
    {
        let bytes = client
            .logs(container.id, &LogsQuery { stream, ..LogsQuery::default() })
            .await?
            .bytes()
            .await?;
        item[stream.as_str()] = String::from_utf8_lossy(&bytes).into();
    }
    Ok(item)
}
