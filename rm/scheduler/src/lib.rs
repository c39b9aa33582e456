//! Every scheduling decision, with no I/O and no clock.
//!
//! The owner of a [`Scheduler`] applies an [`input`] for each thing that happens, then
//! [`input::Schedule`], and then calls [`Scheduler::take_output`]. It stores the output's journal, and
//! only then passes on the messages. The same inputs at the same times give the same output.
//!
//! No input need take long. What does not fit one `Schedule` goes on in the next, and an owner that
//! has applied [`input::Delegate`] makes the costliest searches on other threads, as [`Errand`]s.
//!
//! The layers are `keys`, `records`, `state` and `decide`, and on top of them `views` and
//! `reactor`, and last `replay`. Each imports only those before it.

mod decide;
mod keys;
mod reactor;
mod records;
mod replay;
mod state;
mod views;

pub use decide::errand::Errand;
pub use decide::explain::{
    Cause, DryRun, DryRunPlacement, Explained, NodeCounts, RoomHolder, RoomHolders, Wait,
};
pub use decide::order::MAX_UNACKNOWLEDGED_EVENTS;
pub use decide::pieces::{LargeCall, MOST_ASKS_AT_ONCE, Piece};
pub use keys::work::{Meter, STEPS_PER_ATTEMPT, charge, within};
pub use keys::{
    Actor, ContainerKey, Epoch, Exclusion, GuaranteeBase, NodeKey, PartitionSettings, QueueKey,
    QueueRule, QueueSettings, RequestKey, Settings, is_within, queue_field,
};
pub use reactor::{Apply, Recovery, Scheduler, Writer};
pub use records::*;
pub use replay::{
    BatchJob, Comparison, History, NodeChanges, Outcome, QueueOutcome, USED_RESOURCES,
    replay_batch, replay_history,
};
pub use state::State;
pub use state::apps::{Container, ContainerHistory};
pub use state::requests::MAX_REQUEST_IDS;
pub use views::*;
