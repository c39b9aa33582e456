//! `creel logs`

use std::io::{self, Write};
use std::str::FromStr;

use anyhow::{Result, ensure};
use creel_client::{Client, Error, Log, all_pages};
use creel_common::ids::{AppId, ContainerId};
use creel_common::problem::Code;
use creel_common::text::ParseError;
use creel_common::wire::{
    App, Container, ContainersQuery, LogState, LogStream, LogsQuery, MAX_PAGE_ITEMS,
};
use serde_json::{Value, json};

use crate::connection::Connection;
use crate::console::Console;
use crate::output;
use crate::streams::{Streams, reopen};

/// Print what a container wrote, or what each of an application's containers did
///
/// A container's stdout goes to stdout, and its stderr to stderr, as do the headings between
/// containers. Each says whether the logs are running, complete, truncated, expired or unreachable.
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
        Subject::Container(id) if args.follow => return follow_container(&client, id, &args).await,
        Subject::Container(id) => {
            let logs = Logs::open(&client, id, &args).await?;
            if args.connection.json {
                return output::json(&logs.into_json(&client.container(id).await?).await?);
            }
            return logs.print(id, &args).await;
        }
        Subject::App(app) if args.follow => {
            return follow_app(&client, app, args.stream, false).await.map(drop);
        }
        Subject::App(app) => app,
    };
    let query = ContainersQuery { limit: Some(MAX_PAGE_ITEMS), ..ContainersQuery::default() };
    let containers = all_pages(query, async |query| client.containers(app, query).await).await?;
    let (mut items, mut unread) = (Vec::new(), 0);
    for container in containers.iter().filter(|container| container.started_at.is_some()) {
        let opened = Logs::open(&client, container.id, &args).await;
        let state = opened.as_ref().map_or_else(state_after, Logs::state);
        if !args.connection.json {
            let Container { id, request_id, index, node, .. } = container;
            output::note(format_args!("==> {id}: {request_id} #{index} on {node} ({state}) <=="));
        }
        let result = match opened {
            Ok(logs) if args.connection.json => {
                logs.into_json(container).await.map(|item| items.push(item))
            }
            Ok(logs) => logs.print(container.id, &args).await,
            Err(error) => Err(error.into()),
        };
        // One node that is down must not hide the logs on the others.
        match result.map_err(anyhow::Error::downcast::<Error>) {
            Err(Ok(error)) => {
                output::note(format_args!("creel: {}: {error}", container.id));
                items.push(heading(container, state_after(&error)));
                unread += 1;
            }
            Err(Err(other)) => return Err(other),
            Ok(()) => {}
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

async fn follow_container(client: &Client, id: ContainerId, args: &Args) -> Result<()> {
    let copy = async |stream| {
        let mut query = LogsQuery { stream, offset: 0, follow: true, tail: None };
        let mut log = client.logs(id, &query).await?;
        // It picks up where it was if a daemon restarts.
        while let Err(error) = copy(&mut log, destination(stream, args), &mut query.offset).await {
            error.downcast::<Error>()?;
            log = reopen(client, id, &query).await?;
        }
        anyhow::Ok(())
    };
    match args.stream {
        Some(stream) => copy(stream).await,
        None => tokio::try_join!(copy(LogStream::Stdout), copy(LogStream::Stderr)).map(drop),
    }
}

/// One container's streams, none of which has been read yet.
struct Logs(Vec<(LogStream, Log)>);

impl Logs {
    async fn open(client: &Client, id: ContainerId, args: &Args) -> Result<Self, Error> {
        let mut logs = Vec::new();
        for stream in
            args.stream.map_or(vec![LogStream::Stdout, LogStream::Stderr], |only| vec![only])
        {
            logs.push((
                stream,
                client.logs(id, &LogsQuery { stream, ..LogsQuery::default() }).await?,
            ));
        }
        Ok(Self(logs))
    }

    fn state(&self) -> LogState {
        let states = || self.0.iter().map(|(_, log)| log.state());
        states()
            .find(|state| *state == LogState::Truncated)
            .or(states().min())
            .unwrap_or(LogState::Unknown)
    }

    async fn print(self, id: ContainerId, args: &Args) -> Result<()> {
        for (stream, mut log) in self.0 {
            copy(&mut log, destination(stream, args), &mut 0).await?;
            if log.state() == LogState::Truncated {
                output::note(format_args!("creel: the {stream} of {id} is truncated"));
            }
        }
        Ok(())
    }

    async fn into_json(self, container: &Container) -> Result<Value> {
        let mut item = heading(container, self.state());
        for (stream, log) in self.0 {
            item[stream.as_str()] = String::from_utf8_lossy(&log.bytes().await?).into();
        }
        Ok(item)
    }
}

fn heading(container: &Container, state: LogState) -> Value {
    json!({"id": container.id, "request_id": container.request_id, "index": container.index, "node": container.node, "state": state})
}

fn state_after(error: &Error) -> LogState {
    if error.code() == Some(Code::NotFound) { LogState::Expired } else { LogState::Unreachable }
}

fn destination(stream: LogStream, args: &Args) -> Box<dyn Write> {
    if stream == LogStream::Stderr && args.stream.is_none() {
        Box::new(io::stderr())
    } else {
        Box::new(io::stdout())
    }
}

async fn copy(log: &mut Log, mut destination: impl Write, copied: &mut u64) -> Result<()> {
    while let Some(piece) = log.next_piece().await? {
        destination.write_all(&piece)?;
        destination.flush()?;
        *copied += piece.len() as u64;
    }
    Ok(())
}
