//! How a job ended, in words and as an exit code.

use std::time::Duration;

use creel_client::Client;
use creel_common::ids::ContainerId;
use creel_common::lifecycle::AppState;
use creel_common::task::TaskCounts;
use creel_common::wire::{App, LogStream, LogsQuery};

const STDERR_LINES: usize = 10;
const STDERR_BYTES: u64 = 4096;
const TIME_TO_READ: Duration = Duration::from_secs(3);

/// A job did not succeed, and the command exits with `code`.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct JobFailure {
    pub code: u8,
    message: String,
}

impl JobFailure {
    /// With no message, nothing is printed.
    pub fn with_code(code: u8, message: String) -> Self {
        Self { code, message }
    }

    /// The exit code of a job's only task is passed on.
    pub fn new(message: String, tasks: TaskCounts, exit_code: Option<i32>) -> Self {
        let own = exit_code.and_then(|code| u8::try_from(code).ok()).filter(|_| tasks.total == 1);
        Self { code: own.unwrap_or(1).max(1), message }
    }
}

/// `None` for an application that has finished.
pub async fn failure(client: &Client, app: &App, ending: &str) -> Option<JobFailure> {
    let tasks = (app.state != AppState::Finished).then(|| app.tasks.unwrap_or_default())?;
    let exit_code = async { client.container(tasks.first_failure?).await.ok()?.exit_code };
    Some(JobFailure::new(ending.to_owned(), tasks, exit_code.await))
}

/// `ID failed: …`, for an application whose output has been shown.
pub async fn ending(client: &Client, app: &App) -> String {
    ending_with_stderr(client, app, first_unseen_failure(app.tasks)).await
}

pub async fn ending_with_stderr(
    client: &Client,
    app: &App,
    failure: Option<ContainerId>,
) -> String {
    let verb = match app.state {
        AppState::Finished => "finished",
        AppState::Killed => "was killed",
        _ => "failed",
    };
    let summary = with_stderr(client, &app.diagnostics, failure).await;
    format!("{} {verb}{}{summary}", app.id, if summary.is_empty() { "" } else { ": " })
}

/// The first failure, unless its stderr is the only one, and so has just been seen.
pub fn first_unseen_failure(tasks: Option<TaskCounts>) -> Option<ContainerId> {
    tasks.filter(|tasks| tasks.total > 1)?.first_failure
}

/// A job's summary, with the end of its first failure's stderr under that failure. The master leaves
/// this out, since a viewer may read a summary and not a log.
pub async fn with_stderr(client: &Client, summary: &str, failure: Option<ContainerId>) -> String {
    const LINES_UP_TO_FIRST_FAILURE: usize = 2;
    let query =
        LogsQuery { stream: LogStream::Stderr, tail: Some(STDERR_BYTES), ..LogsQuery::default() };
    let read = async { client.logs(failure?, &query).await.ok()?.bytes().await.ok() };
    let bytes = tokio::time::timeout(TIME_TO_READ, read).await.ok().flatten().unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    // As a terminal would leave each line.
    let shown = text.lines().filter_map(|line| line.rsplit('\r').find(|part| !part.is_empty()));
    let stderr = Vec::from_iter(shown.map(|line| format!("    | {}", line.replace('\t', "    "))));
    let mut lines = Vec::from_iter(summary.lines());
    let at = lines.len().min(LINES_UP_TO_FIRST_FAILURE);
    let last = &stderr[stderr.len().saturating_sub(STDERR_LINES)..];
    lines.splice(at..at, last.iter().map(String::as_str));
    lines.join("\n")
}
