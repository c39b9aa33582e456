//! A typed client for Creel's REST API, the allocate loop, and the built-in application master.
//!
//! [`Client`] has a method for each route. [`Master`] adds what makes a master exact: it
//! acknowledges events, numbers its calls, retries through a restart of the resource manager, and
//! hands each event over once. This is `client/examples/greet.rs`:
//!
#![doc = concat!("```no_run\n", include_str!("../examples/greet.rs"), "```")]

pub mod content;
mod download;
mod error;
pub mod http;
pub mod job;
mod managers;
mod master;
mod pin;
mod resync;
mod retry;
mod routes;
pub mod session;
mod transport;

/// The values and bodies that the calls take and return.
pub use creel_common as model;
pub use download::{Download, Log};
pub use error::Error;
pub use http::Trust;
pub use master::{Event, Master, Update};
pub use retry::{Backoff, retrying};
pub use transport::{Client, all_pages};
