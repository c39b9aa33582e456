//! Everything that changes the scheduler's state: an `on_*` method for each thing that happens.
//!
//! A method that can refuse checks everything first, so a refusal changes nothing.

mod allocate;
mod apps;
mod attempts;
mod containers;
mod nodes;
mod output;
mod schedule;

pub use allocate::Allocation;
pub use apps::NewApp;
pub use attempts::attempt_is_over;
pub use nodes::{Joined, Joining};
pub use schedule::MAX_UNACKNOWLEDGED_EVENTS;
