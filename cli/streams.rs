//! Follows the output of many containers at once, whole line by whole line.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use creel_client::{Backoff, Client, Error, Log, retrying};
use creel_common::ids::{AppId, ContainerId};
use creel_common::lifecycle::CompletionReason;
use creel_common::problem::Code;
use creel_common::usage::{LogBytes, Usage};
use creel_common::wire::{App, ContainersQuery, LogStream, LogsQuery, MAX_PAGE_ITEMS};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::{AbortHandle, JoinSet};

use crate::console::Console;

/// Each takes two connections. The output of others follows as these end.
const CONTAINERS_AT_ONCE: usize = 400;
/// A longer line is passed on in pieces, so that memory stays bounded.
const LONGEST_WHOLE_LINE: usize = 1 << 20;
/// About 20 seconds' worth, which outlasts a node manager's restart.
const TRIES_AT_A_NODE: u32 = 36;
const LIST_INTERVAL: Duration = Duration::from_millis(200);
/// Following a log costs more than running a short task. One that ends within this says which logs are empty.
const HEAD_START: Duration = Duration::from_millis(100);

struct Follower {
    task: AbortHandle,
    final_sizes: Option<oneshot::Sender<LogBytes>>,
}

pub struct Streams {
    client: Client,
    console: Console,
    /// Only this stream, shown on stdout.
    only: Option<LogStream>,
    room: Arc<Semaphore>,
    followers: JoinSet<(ContainerId, bool)>,
    by_container: HashMap<ContainerId, Follower>,
    unread: HashSet<ContainerId>,
}

impl Streams {
    pub fn new(client: Client, console: Console, only: Option<LogStream>) -> Self {
        creel_common::server::raise_open_file_limit();
        let room = Arc::new(Semaphore::new(CONTAINERS_AT_ONCE));
        Self {
            client,
            console,
            only,
            room,
            followers: JoinSet::new(),
            by_container: HashMap::new(),
            unread: HashSet::new(),
        }
    }

    pub fn follow(&mut self, id: ContainerId) {
        self.collect_ended();
        let (client, console, room, only) =
            (self.client.clone(), self.console.clone(), self.room.clone(), self.only);
        let (final_sizes, mut sizes) = oneshot::channel::<LogBytes>();
        let task = self.followers.spawn(async move {
            let early =
                tokio::time::timeout(HEAD_START, &mut sizes).await.ok().and_then(Result::ok);
            let _room = room.acquire().await;
            let sizes = early.or_else(|| sizes.try_recv().ok());
            let copy = async |stream, shown_on| match sizes.map(|sizes| sizes.of(stream)) {
                Some(0) => Ok(()),
                _ => copy_lines(&client, id, stream, &console, shown_on).await,
            };
            let result = match only {
                Some(stream) => copy(stream, LogStream::Stdout).await,
                None => tokio::try_join!(
                    copy(LogStream::Stdout, LogStream::Stdout),
                    copy(LogStream::Stderr, LogStream::Stderr)
                )
                .map(drop),
            };
            (
                id,
                result
                    .inspect_err(|error| {
                        console.note(format_args!("the output of {id} is cut short: {error}"))
                    })
                    .is_ok(),
            )
        });
        self.by_container.insert(id, Follower { task, final_sizes: Some(final_sizes) });
    }

    /// Spares reading the logs that `usage` shows to have ended empty.
    pub fn note_usage(&mut self, id: ContainerId, usage: Option<&Usage>) {
        let listener = self.by_container.get_mut(&id).and_then(|it| it.final_sizes.take());
        if let Some((listener, sizes)) = listener.zip(usage.and_then(|usage| usage.log_bytes)) {
            // It may have begun to follow already.
            let _ = listener.send(sizes);
        }
    }

    /// Stops waiting for a container whose node is lost, and may never close the connection.
    pub fn abandon(&mut self, id: ContainerId) {
        if let Some(follower) = self.by_container.remove(&id).filter(|it| !it.task.is_finished()) {
            follower.task.abort();
            self.console.note(format_args!(
                "the rest of the output of {id} is unreachable: its node is lost"
            ));
        }
        self.unread.remove(&id);
    }

    /// Waits for the end of all the output. It is an error if any was cut short.
    pub async fn drain(&mut self) -> Result<()> {
        while let Some(ended) = self.followers.join_next().await {
            self.count(ended.ok());
        }
        ensure!(
            self.unread.is_empty(),
            "the output of {} containers could not all be read",
            self.unread.len()
        );
        Ok(())
    }

    fn count(&mut self, ended: Option<(ContainerId, bool)>) {
        if let Some((id, is_whole)) = ended.filter(|(id, _)| self.by_container.remove(id).is_some())
        {
            self.unread.extend((!is_whole).then_some(id));
        }
    }

    /// Follows each of an application's containers as it appears. Returns once the last is gone.
    pub async fn follow_app(&mut self, id: AppId) -> Result<App, Error> {
        let (client, console) = (self.client.clone(), self.console.clone());
        let on_outage = |error: &Error| console.note(format_args!("{error}; trying again"));
        let mut query =
            ContainersQuery { limit: Some(MAX_PAGE_ITEMS), ..ContainersQuery::default() };
        let mut last_warning = None;
        loop {
            // Read first, so that the list has every container of an application that has ended.
            let app = retrying(|| client.app(id), on_outage).await?;
            let page = retrying(|| client.containers(id, &query), on_outage).await?;
            for container in page.items {
                query.after = Some(container.id.number.to_string());
                if container.reason.is_none()
                    || container.started_at.is_some()
                        && container.reason != Some(CompletionReason::NodeLost)
                {
                    self.follow(container.id);
                    self.note_usage(container.id, container.usage.as_ref());
                } else if container.started_at.is_some() {
                    console.note(format_args!(
                        "{0} was lost with its node; `creel logs {0}` tries for its output",
                        container.id
                    ));
                }
            }
            let warning = app.warnings.first();
            if warning.map(|warning| &warning.code) != last_warning.as_ref() {
                last_warning = warning
                    .inspect(|warning| console.note(&warning.detail))
                    .map(|warning| warning.code.clone());
            }
            match page.next {
                Some(_) => {}
                None if app.state.has_ended() && app.live_containers == 0 => {
                    return self.abandon_lost().await.map(|()| app);
                }
                None => tokio::time::sleep(LIST_INTERVAL).await,
            }
        }
    }

    async fn abandon_lost(&mut self) -> Result<(), Error> {
        self.collect_ended();
        for id in self.by_container.keys().chain(&self.unread).copied().collect::<Vec<_>>() {
            if retrying(|| self.client.container(id), |_| ()).await?.reason
                == Some(CompletionReason::NodeLost)
            {
                self.abandon(id);
            }
        }
        Ok(())
    }

    fn collect_ended(&mut self) {
        while let Some(ended) = self.followers.try_join_next() {
            self.count(ended.ok());
        }
    }
}

/// Opens a log through any outage of the resource manager, and a short one of its node.
pub async fn reopen(client: &Client, id: ContainerId, query: &LogsQuery) -> Result<Log, Error> {
    let (mut backoff, mut tries_at_node) = (Backoff::default(), 0);
    loop {
        match client.logs(id, query).await {
            Err(error) if error.is_transient() && tries_at_node < TRIES_AT_A_NODE => {
                tries_at_node += u32::from(error.code() == Some(Code::NodeUnreachable));
                backoff.pause().await;
            }
            result => return result,
        }
    }
}

/// Copies one stream to its end, picking up where it was if the connection breaks.
async fn copy_lines(
    client: &Client,
    id: ContainerId,
    stream: LogStream,
    console: &Console,
    shown_on: LogStream,
) -> Result<(), Error> {
    let mut query = LogsQuery { stream, offset: 0, follow: true, tail: None };
    let mut partial = Vec::new();
    let result = loop {
        let mut log = match reopen(client, id, &query).await {
            Ok(log) => log,
            Err(error) => break Err(error),
        };
        let copy = async {
            while let Some(piece) = log.next_piece().await? {
                query.offset += piece.len() as u64;
                let line_end =
                    piece.iter().rposition(|byte| *byte == b'\n').map(|at| partial.len() + at + 1);
                partial.extend_from_slice(&piece);
                if let Some(end) =
                    line_end.or((partial.len() >= LONGEST_WHOLE_LINE).then_some(partial.len()))
                {
                    let rest = partial.split_off(end);
                    console.lines(shown_on, std::mem::replace(&mut partial, rest)).await;
                }
            }
            Ok::<(), Error>(())
        };
        if copy.await.is_ok() {
            break Ok(());
        }
        Backoff::default().pause().await;
    };
    if !partial.is_empty() {
        // Ended here, or the next task's line would be joined to it.
        partial.push(b'\n');
        console.lines(shown_on, partial).await;
    }
    result
}
