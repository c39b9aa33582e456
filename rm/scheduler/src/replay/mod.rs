//! Plays work through a scheduler in virtual time: a cluster's own history, or a batch system's log.
//!
//! `history` gathers the stored records, and `tasks` and `workload` work out from them what each application
//! wanted. `player` then stands in for the nodes, and has a `master` for each application.

mod batch;
mod history;
mod master;
mod nodes;
mod player;
mod tally;
mod tasks;
mod workload;

use creel_common::ids::ContainerId;
use creel_common::lifecycle::CompletionReason;
use creel_common::node::{ContainerReport, Exit};
use creel_common::problem::Problem;

pub use batch::{BatchJob, replay_batch};
pub use history::History;
pub use nodes::NodeChanges;
pub use player::{Comparison, replay_history};
pub use tally::{Outcome, QueueOutcome, USED_RESOURCES};

fn report(id: ContainerId, end: Option<CompletionReason>) -> ContainerReport {
    let exit = end.map(|reason| Exit::new(reason, ""));
    ContainerReport { id, started: Some(Default::default()), exit }
}

fn named<T: std::str::FromStr<Err: std::fmt::Display>>(name: &str) -> Result<T, Problem> {
    name.parse().map_err(Problem::internal)
}
