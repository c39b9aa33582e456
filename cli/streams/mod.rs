//! Brings the output of many containers here: live to a terminal, and exactly to a pipe or a file.

mod exact;
pub mod follow;
mod live;
pub mod reader;
pub mod tail;
mod written;

use std::collections::{HashMap, HashSet};
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use creel_client::Client;
use creel_common::ids::{ContainerId, RequestId};
use creel_common::task::{TaskAttempt, task_name};
use creel_common::wire::LogStream;
use tokio::sync::{Mutex, Semaphore, mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};

use crate::console::{self, Closed, Console, Origin};
use exact::{Event, Writer};
use live::{Destination, HEAD_START};
use reader::{End, EndWatch, Gap, Reader};

/// Each takes a connection. The others follow as these end.
const LOGS_FOLLOWED_AT_ONCE: usize = 800;
const ENDED_LOGS_READ_AT_ONCE: usize = 32;
/// How long a task's stdout is kept from a pipe, in case the task fails and runs again.
const HOLD_ALONE: Duration = Duration::from_secs(1);
const HOLD_AMONG_OTHERS: Duration = Duration::from_secs(5);

/// How the output is to be shown.
#[derive(Clone, Copy, Default)]
pub struct View {
    /// Only this stream, shown on stdout.
    pub only: Option<LogStream>,
    /// All that tasks write goes to stderr.
    pub is_stdout_taken: bool,
    /// Even a pipe gets lines as they come, each after its task's name.
    pub is_prefixed: bool,
    /// Stderr says whose output is whose, even if it is no terminal.
    pub has_headings: bool,
    /// Only so many of the last lines of what has been written already.
    pub tail: Option<usize>,
}

/// A container that has started.
pub struct Start<'a> {
    pub id: ContainerId,
    pub request: &'a RequestId,
    /// Its task or, where its master numbers none, its index in its request.
    pub task: Result<TaskAttempt, u64>,
    pub other_output: OtherOutput,
    /// It was there before the following began.
    pub is_old: bool,
}

/// What other output may come with a container's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OtherOutput {
    /// None, unless the cluster interrupts it.
    None,
    /// That of its own task's retries.
    Retries,
    Others,
    /// It is the built-in master, whose notes are no part of the job's output.
    Master,
}

/// A container whose logs are wanted.
#[derive(Clone)]
struct Source {
    id: ContainerId,
    name: Arc<str>,
    ending: EndWatch,
    is_alone: bool,
    /// It was there before the following began.
    is_old: bool,
    hold: Duration,
    heading: Option<String>,
    tail: Option<usize>,
}

impl Source {
    fn missing(&self, stream: LogStream, gap: &Gap) -> String {
        format!("the {stream} of {} ({}) is not whole: {gap}", self.name, self.id)
    }
}

#[derive(Clone)]
struct Shared {
    client: Client,
    spare: Option<Client>,
    console: Console,
    room_to_follow: Arc<Semaphore>,
    room_to_read: Arc<Semaphore>,
    /// Held while stdout has a part of a task's output.
    turn: Arc<Mutex<()>>,
}

impl Shared {
    fn reader(&self, source: &Source, stream: LogStream) -> Reader {
        Reader::new(
            self.client.clone(),
            self.spare.clone(),
            source.id,
            stream,
            source.ending.clone(),
        )
    }

    fn exact_reader(&self, source: &Source, stream: LogStream) -> Reader {
        self.reader(source, stream).stopping_at_cut()
    }
}

type TaskKey = (RequestId, u64);

pub struct Streams {
    shared: Shared,
    view: View,
    /// Whether stdout, and stderr, are terminals.
    terminals: [bool; 2],
    /// `None` where stdout is live.
    writer: Option<(mpsc::UnboundedSender<Event>, JoinHandle<Vec<String>>)>,
    copies: JoinSet<Option<(ContainerId, String)>>,
    running: HashMap<ContainerId, (watch::Sender<Option<End>>, Option<TaskKey>)>,
    /// The container, and the number, of the latest attempt at each task that may yet run again.
    latest: HashMap<TaskKey, (ContainerId, u32)>,
    /// What is missing of their output does not matter.
    dispensable: HashSet<ContainerId>,
    gaps: Vec<(ContainerId, String)>,
}

impl Streams {
    /// `spare` has the application's own token, for when the user's has expired or is suspended.
    pub fn new(client: Client, spare: Option<Client>, console: Console, view: View) -> Self {
        creel_common::server::raise_open_file_limit();
        let shared = Shared {
            client,
            spare,
            console,
            room_to_follow: Arc::new(Semaphore::new(LOGS_FOLLOWED_AT_ONCE)),
            room_to_read: Arc::new(Semaphore::new(ENDED_LOGS_READ_AT_ONCE)),
            turn: Arc::default(),
        };
        let is_live = view.is_stdout_taken || view.is_prefixed || view.tail.is_some();
        let writer = (!is_live && console::is_stdout_kept()).then(|| {
            let (events, received) = mpsc::unbounded_channel();
            let writer = Writer::new(shared.clone(), view.only.unwrap_or(LogStream::Stdout));
            (events, tokio::spawn(writer.run(received)))
        });
        let terminals = [io::stdout().is_terminal(), io::stderr().is_terminal()];
        let (copies, running, latest, dispensable, gaps) = Default::default();
        Self { shared, view, terminals, writer, copies, running, latest, dispensable, gaps }
    }

    pub fn on_start(&mut self, start: Start<'_>) {
        while let Some(copied) = self.copies.try_join_next() {
            self.gaps.extend(copied.ok().flatten());
        }
        let Start { id, request, other_output, .. } = start;
        let task = start.task.ok();
        let is_service = task.is_some_and(|task| task.is_service);
        let key = task.filter(|_| !is_service).map(|task| (request.group(), task.number));
        let replaced = key.clone().zip(task).and_then(|(key, task)| {
            let (earlier, attempt) = self.latest.insert(key, (id, task.attempt))?;
            (attempt < task.attempt).then_some(earlier)
        });
        self.dispensable.extend(
            replaced.into_iter().chain((other_output == OtherOutput::Master).then_some(id)),
        );

        let (end, ending) = watch::channel(None);
        self.running.insert(id, (end, key));
        let name: Arc<str> = match start.task {
            Ok(task) => task_name(request, task.number, task.attempt).into(),
            Err(index) => format!("{request} #{index}").into(),
        };
        let is_one_of_several = other_output == OtherOutput::Others
            || other_output == OtherOutput::Retries && task.is_some_and(|task| task.attempt > 1);
        let source = Source {
            id,
            ending: EndWatch(ending),
            is_alone: matches!(other_output, OtherOutput::None | OtherOutput::Retries),
            is_old: start.is_old,
            hold: match other_output {
                OtherOutput::None => HEAD_START,
                OtherOutput::Retries => HOLD_ALONE,
                OtherOutput::Others | OtherOutput::Master => HOLD_AMONG_OTHERS,
            },
            heading: (self.view.has_headings && is_one_of_several).then(|| format!("{id}: {name}")),
            tail: self.view.tail.filter(|_| start.is_old),
            name,
        };
        for stream in [LogStream::Stdout, LogStream::Stderr] {
            let is_for_stdout = stream == self.view.only.unwrap_or(LogStream::Stdout);
            let destination = match &self.writer {
                _ if !is_for_stdout && self.view.only.is_some() => continue,
                _ if other_output == OtherOutput::Master && stream == LogStream::Stdout => continue,
                Some(_) if is_for_stdout && (is_service || other_output == OtherOutput::Master) => {
                    Destination::BetweenTasks
                }
                Some((events, _)) if is_for_stdout => {
                    // It ends only once this sender is dropped.
                    let _ = events.send(Event::Started(source.clone(), replaced));
                    continue;
                }
                _ => {
                    let is_on_stdout = is_for_stdout && !self.view.is_stdout_taken;
                    let is_read =
                        self.terminals[usize::from(!is_on_stdout)] || self.view.has_headings;
                    let is_named = self.view.is_prefixed && other_output != OtherOutput::Master
                        || is_one_of_several && is_read;
                    let prefix = is_named.then(|| source.name.clone());
                    Destination::Screen(Origin { id, prefix, is_on_stdout })
                }
            };
            let (shared, source) = (self.shared.clone(), source.clone());
            self.copies.spawn(async move {
                let gap = live::copy(&shared, &source, stream, destination).await.err()?;
                let fault = source.missing(stream, &gap);
                shared.console.note(&fault);
                Some((id, fault))
            });
        }
    }

    /// `is_last` if its task is known not to run again.
    pub fn on_end(&mut self, id: ContainerId, end: End, is_last: bool) {
        let Some((listeners, key)) = self.running.remove(&id) else { return };
        listeners.send_replace(Some(end));
        if is_last {
            key.and_then(|key| self.latest.remove(&key));
            self.on_settled(id);
        }
    }

    /// The task of a container that has ended turns out not to run again.
    pub fn on_settled(&mut self, id: ContainerId) {
        self.writer.iter().for_each(|(events, _)| _ = events.send(Event::Settled(id)));
    }

    /// The containers whose end it has not been told of.
    pub fn running(&self) -> Vec<ContainerId> {
        self.running.keys().copied().collect()
    }

    /// Once nothing more will run, writes the rest. It is an error unless all of it is right.
    pub async fn finish(mut self, closed: Closed) -> Result<()> {
        self.running.clear();
        let writer = self.writer.take().map(|(_, writer)| writer);
        let read = async {
            let mut faults = match writer {
                Some(writer) => writer.await?,
                None => Vec::new(),
            };
            while let Some(copied) = self.copies.join_next().await {
                self.gaps.extend(copied?);
            }
            self.shared.console.close();
            let gaps = self.gaps.drain(..).filter(|(id, _)| !self.dispensable.contains(id));
            faults.extend(gaps.map(|(_, fault)| fault));
            anyhow::Ok(faults)
        };
        let (faults, ()) = tokio::try_join!(read, async { closed.await? })?;
        match &faults[..] {
            [] => Ok(()),
            [only] => bail!("the output is not right: {only}"),
            [first, rest @ ..] => {
                bail!("the output is not right: {first}; and {} more", rest.len())
            }
        }
    }
}
