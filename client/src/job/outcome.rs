//! How tasks, and a whole job, turned out.

use std::fmt;

use creel_common::ids::{ContainerId, RequestId};
use creel_common::lifecycle::CompletionReason;
use creel_common::names::HostName;
use creel_common::node::Exit;
use serde::Serialize;

const FAILURES_SHOWN: usize = 20;

/// What becomes of a task whose container has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Next {
    Succeeded,
    RunAgain,
    Failed,
}

/// The end of one run of a task.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct TaskEnd {
    pub group: RequestId,
    pub task: u64,
    pub container: ContainerId,
    pub node: HostName,
    #[serde(flatten)]
    pub exit: Exit,
}

impl TaskEnd {
    pub(super) fn is_success(&self) -> bool {
        self.exit.reason == CompletionReason::Exited && self.exit.exit_code == Some(0)
    }
}

impl fmt::Display for TaskEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}] on {}: {}", self.group, self.task, self.node, self.exit)
    }
}

/// Counts of tasks. A service's are only ever running or waiting.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Progress {
    pub total: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub running: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub tasks: Progress,
    /// The last run of each task that failed.
    pub failures: Vec<TaskEnd>,
    /// Groups that never ran, because one before them failed.
    pub skipped: Vec<RequestId>,
}

impl Summary {
    pub fn is_success(&self) -> bool {
        self.failures.is_empty()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Progress { total, succeeded, failed, .. } = self.tasks;
        write!(
            f,
            "{succeeded} of {total} {} succeeded",
            if total == 1 { "task" } else { "tasks" }
        )?;
        if failed > 0 {
            write!(f, ", and {failed} failed:")?;
        }
        for failure in self.failures.iter().take(FAILURES_SHOWN) {
            write!(f, "\n  {failure} ({})", failure.container)?;
        }
        if self.failures.len() > FAILURES_SHOWN {
            write!(f, "\n  and {} more", self.failures.len() - FAILURES_SHOWN)?;
        }
        self.skipped.iter().try_for_each(|group| {
            write!(f, "\n  {group} did not run, because a group before it failed")
        })
    }
}
