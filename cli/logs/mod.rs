//! `creel logs`

mod files;

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use creel_client::{Client, Error, Log, all_pages};
use creel_common::ids::{AppId, ContainerId};
use creel_common::problem::Code;
use creel_common::task::task_name;
use creel_common::wire::{
    App, Container, ContainersQuery, LogState, LogStream, LogsQuery, MAX_PAGE_ITEMS,
};
use serde_json::{Value, json};

use crate::app_name::Subject;
use crate::connection::Connection;
use crate::console::{self, Console, Origin};
use crate::streams::{Streams, View, follow, tail};
use crate::{UsageError, outcome, output};

/// Print what a container wrote, or what each of an application's containers did
///
/// A container's stdout goes to stdout, and its stderr to stderr, as do the headings between
/// containers and any other files in its log folder. A pipe or a file gets each task's stdout once, from its last attempt. It exits 1 if
/// any log is truncated, expired or unreachable, and not for how the application ended.
#[derive(clap::Args)]
pub struct Args {
    /// A container's ID, or an application's ID, number or name
    id: Subject,
    /// Keep printing until the container, or the application, ends
    #[arg(short, long, conflicts_with = "json")]
    follow: bool,
    /// Print only stdout, or only stderr, on stdout
    #[arg(long)]
    stream: Option<LogStream>,
    /// List the files in each container's log folder
    #[arg(long, conflicts_with_all = ["follow", "stream", "file", "tail", "prefix"])]
    list: bool,
    /// Print only this file of the log folder, on stdout
    #[arg(long, value_name = "NAME", conflicts_with_all = ["stream", "prefix", "json"])]
    file: Option<String>,
    /// Begin with the last so many lines of each log
    #[arg(short = 'n', long, value_name = "LINES")]
    tail: Option<usize>,
    /// Put its task's name before each line, even in a pipe, which then gets all tasks' lines as they come
    #[arg(long, conflicts_with = "json")]
    prefix: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.connection.client()?;
    let view = View {
        only: args.stream,
        is_prefixed: args.prefix,
        has_headings: true,
        tail: args.tail,
        ..View::default()
    };
    let app = match &args.id {
        Subject::App(name) => name.find(&client).await?,
        Subject::Container(id) => {
            let container = client.container(*id).await?;
            if !args.follow || args.file.is_some() {
                return print(&client, &[container], &args).await;
            }
            let (console, mut closed) = Console::open()?;
            let mut streams = Streams::new(client, None, console, view);
            tokio::select! {
                followed = follow::container(&mut streams, *id) => followed?,
                unwritable = &mut closed => return Err(console::fault(unwritable)),
            }
            return streams.finish(closed).await;
        }
    };
    if args.follow {
        ensure!(
            args.file.is_none(),
            UsageError("to follow a file, give one container's ID".to_owned())
        );
        let (app, written) = follow_app(&client, app, view).await?;
        output::note(format_args!("creel: {}", outcome::ending(&client, &app).await));
        return written;
    }
    let query = ContainersQuery { limit: Some(MAX_PAGE_ITEMS), ..ContainersQuery::default() };
    let mut containers =
        all_pages(query, async |query| client.containers(app, query).await).await?;
    containers.retain(|container| container.started_at.is_some());
    print(&client, &containers, &args).await
}

/// Streams all of an application's output until it has ended. Returns how it did, and whether the output is right.
pub async fn follow_app(client: &Client, id: AppId, view: View) -> Result<(App, Result<()>)> {
    // Asked once without retries, so that a wrong URL is an error and not an outage.
    client.app(id).await?;
    let (console, mut closed) = Console::open()?;
    let mut streams = Streams::new(client.clone(), None, console, view);
    let app = tokio::select! {
        app = follow::app(&mut streams, id) => app?,
        unwritable = &mut closed => return Err(console::fault(unwritable)),
    };
    Ok((app, streams.finish(closed).await))
}

/// Prints what the containers have written so far.
async fn print(client: &Client, containers: &[Container], args: &Args) -> Result<()> {
    if args.list {
        return files::list(client, containers, args.connection.json).await;
    }
    let (console, closed) = Console::open()?;
    let read = async {
        let printer = Printer { client, console: &console, args };
        let printed = match &args.file {
            Some(name) => printer.print_file(containers, name).await.map(|()| Default::default()),
            None => Ok(printer.print_all(containers).await),
        };
        console.close();
        anyhow::Ok(printed)
    };
    let (printed, ()) = tokio::try_join!(read, async { closed.await? })?;
    let (items, faults) = printed?;
    match (&args.id, &items[..]) {
        _ if !args.connection.json => {}
        (Subject::Container(_), [only]) => output::json(only)?,
        _ => output::json_list(items)?,
    }
    ensure!(faults == 0, "the logs of {} are not whole", output::counted(faults, "container"));
    Ok(())
}

struct Printer<'a> {
    client: &'a Client,
    console: &'a Console,
    args: &'a Args,
}

/// One of a container's streams, from `offset` on.
struct Opened {
    stream: LogStream,
    offset: u64,
    log: Log,
}

impl Printer<'_> {
    /// Returns the items for `--json`, and how many containers' logs are not whole.
    async fn print_all(&self, containers: &[Container]) -> (Vec<Value>, u64) {
        let Args { id: subject, connection, stream: only, prefix, .. } = self.args;
        let replaced = replaced(containers);
        let is_exact = console::is_stdout_kept() && !connection.json && !prefix;
        let (mut items, mut faults) = (Vec::new(), 0);
        for container in containers {
            let Container { id, request_id, index, task, node, .. } = container;
            let mut streams =
                only.map_or(vec![LogStream::Stdout, LogStream::Stderr], |it| vec![it]);
            let is_left_out = is_exact && replaced.contains(id);
            streams.retain(|stream| !is_left_out || *stream == LogStream::Stderr);
            let opened = self.open(*id, streams).await;
            let state = opened.as_ref().map_or_else(state_after, |logs| state_of(logs));
            if matches!(subject, Subject::App(_)) && !connection.json {
                self.console.heading(&format!("{id}: {} on {node} ({state})", name(container)));
            }
            if is_left_out && *only != Some(LogStream::Stderr) {
                self.console.note(format_args!(
                    "the task ran again, so this attempt's stdout is left out; `creel logs {id}` has it"
                ));
            }
            let mut item = json!({
                "id": id, "request_id": request_id, "index": index, "task": task, "node": node, "state": state,
            });
            // One node that is down must not hide the logs on the others.
            let copied = async {
                let copied = self.copy(container, opened?, &mut item).await;
                copied.and(self.copy_other_files(container, &mut item).await)
            };
            if let Err(error) = copied.await {
                self.console.note(format_args!("{id}: {error}"));
                let is_aside = replaced.contains(id)
                    || matches!(subject, Subject::App(_)) && follow::is_built_in_master(container);
                faults += u64::from(!is_aside);
            }
            items.extend(connection.json.then_some(item));
        }
        (items, faults)
    }

    async fn open(&self, id: ContainerId, streams: Vec<LogStream>) -> Result<Vec<Opened>, Error> {
        let mut logs = Vec::new();
        for stream in streams {
            logs.push(self.open_one(id, LogsQuery { stream, ..LogsQuery::default() }).await?);
        }
        Ok(logs)
    }

    async fn open_one(&self, id: ContainerId, mut query: LogsQuery) -> Result<Opened, Error> {
        if let Some(lines) = self.args.tail {
            query.offset = tail::offset(self.client, id, &query, lines).await?;
        }
        Ok(Opened {
            stream: query.stream,
            offset: query.offset,
            log: self.client.logs(id, &query).await?,
        })
    }

    /// To the console or, for `--json`, into `item`.
    async fn copy(&self, container: &Container, logs: Vec<Opened>, item: &mut Value) -> Result<()> {
        let end = follow::end_of(container);
        let mut gaps = Vec::new();
        for Opened { stream, mut offset, mut log } in logs {
            let origin = Origin {
                id: container.id,
                prefix: self.args.prefix.then(|| name(container).into()),
                is_on_stdout: stream == self.args.stream.unwrap_or(LogStream::Stdout),
            };
            let mut whole = Vec::new();
            while let Some(piece) = log.next_piece().await? {
                offset += piece.len() as u64;
                if self.args.connection.json {
                    whole.extend_from_slice(&piece);
                } else if origin.is_on_stdout && origin.prefix.is_none() {
                    self.console.exact(piece.into()).await;
                } else {
                    self.console.live(origin.clone(), piece.into()).await;
                }
            }
            item[stream.as_str()] = String::from_utf8_lossy(&whole).into();
            if str::from_utf8(&whole).is_err() {
                item[format!("{stream}_base64")] = BASE64_STANDARD.encode(&whole).into();
            }
            let gap = end.unwrap_or_default().check(stream, log.state(), offset).err();
            gaps.extend(gap.map(|gap| format!("its {stream} is not whole: {gap}")));
        }
        ensure!(gaps.is_empty(), gaps.join("; "));
        Ok(())
    }
}

fn name(Container { request_id, index, task, .. }: &Container) -> String {
    match task {
        Some(task) => task_name(request_id, task.number, task.attempt),
        None => format!("{request_id} #{index}"),
    }
}

/// Those whose tasks have since run again. Each run of a service stands by itself.
fn replaced(containers: &[Container]) -> HashSet<ContainerId> {
    let mut latest = HashMap::new();
    let earlier = containers.iter().filter_map(|container| {
        let task = container.task.filter(|task| !task.is_service)?;
        let key = (&container.request_id, task.number);
        let (id, attempt) = latest.insert(key, (container.id, task.attempt))?;
        (attempt < task.attempt).then_some(id)
    });
    earlier.collect()
}

fn state_of(logs: &[Opened]) -> LogState {
    let states = || logs.iter().map(|opened| opened.log.state());
    states().find(|it| *it == LogState::Truncated).or(states().min()).unwrap_or(LogState::Complete)
}

fn state_after(error: &Error) -> LogState {
    if error.code() == Some(Code::NotFound) { LogState::Expired } else { LogState::Unreachable }
}
