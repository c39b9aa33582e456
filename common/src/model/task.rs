//! What a master tells of its tasks. A task is one piece of work, which may take several containers in turn.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::ids::{ContainerId, RequestId};
use crate::model::launch::LaunchSpec;

const ATTEMPT_VARIABLE: &str = "CREEL_TASK_ATTEMPT";
const SERVICE_VARIABLE: &str = "CREEL_TASK_IS_SERVICE";

/// The task that a container runs, from `CREEL_TASK` and its like in the launch spec.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TaskAttempt {
    /// From 0, among the tasks of its request.
    pub number: u64,
    /// From 1.
    pub attempt: u32,
    /// It is started again whenever it ends.
    pub is_service: bool,
}

impl TaskAttempt {
    /// The variables that hold it.
    pub const VARIABLES: [&str; 3] = ["CREEL_TASK", ATTEMPT_VARIABLE, SERVICE_VARIABLE];

    pub fn of(spec: &LaunchSpec) -> Option<Self> {
        let attempt = spec.env.get(ATTEMPT_VARIABLE).and_then(|text| text.parse().ok());
        Some(Self {
            number: spec.task()?,
            attempt: attempt.unwrap_or(1),
            is_service: spec.env.contains_key(SERVICE_VARIABLE),
        })
    }

    /// The spec that runs it, from its group's.
    pub fn spec(self, group: &LaunchSpec) -> LaunchSpec {
        let mut spec = group.for_task(self.number);
        spec.env.insert(ATTEMPT_VARIABLE.to_owned(), self.attempt.to_string());
        spec.env.extend(self.is_service.then(|| (SERVICE_VARIABLE.to_owned(), "1".to_owned())));
        spec
    }
}

/// `train[3]`, or `train[3] attempt 2`: a task as every command names it.
pub fn task_name(request: &RequestId, number: u64, attempt: u32) -> String {
    let group = request.group();
    match attempt {
        0 | 1 => format!("{group}[{number}]"),
        _ => format!("{group}[{number}] attempt {attempt}"),
    }
}

/// How far a job's tasks have got, as its master reports. A service's only ever run or wait.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct TaskCounts {
    pub total: u64,
    pub running: u64,
    /// For a container, or for earlier tasks.
    pub waiting: u64,
    pub succeeded: u64,
    /// Those that will not be tried again.
    pub failed: u64,
    /// The last container of the task that failed first.
    pub first_failure: Option<ContainerId>,
}

impl TaskCounts {
    /// Once the job is over, nothing runs or waits.
    pub fn at_the_end(self) -> Self {
        Self { running: 0, waiting: 0, ..self }
    }
}

impl std::fmt::Display for TaskCounts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { total, running, waiting, succeeded, failed, .. } = *self;
        write!(f, "{running} running, {waiting} waiting, {succeeded} done, {failed} failed")?;
        match [running, waiting, succeeded, failed].into_iter().fold(total, u64::saturating_sub) {
            0 => Ok(()),
            rest => write!(f, ", {rest} unfinished"),
        }
    }
}
