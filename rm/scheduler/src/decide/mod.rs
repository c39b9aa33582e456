//! The rules. Each reads a `State` and gives a plan, a verdict or an explanation, and changes nothing.
//!
//! The costly searches, for victims and for starved requests, rest in proportion to the work that
//! they did. That bounds their share of the time without a clock.

pub mod allocation;
pub mod attempt;
pub mod backfill;
pub mod call_memory;
pub mod charging;
mod check_settings;
pub mod errand;
pub mod explain;
pub mod forecast;
pub mod gangs;
mod headroom;
pub mod order;
mod past_use;
pub mod pieces;
pub mod placement;
pub mod preemption;
pub mod quota;
pub mod reconcile;
mod resize;
mod starvation;
pub mod submission;
