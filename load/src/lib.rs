//! A load generator. It uses only the public API, with tokens on, and checks every grant.
//!
//! `creel bench` and `make bench` both run it, in another process than the resource manager's.

mod checker;
mod churn;
mod connection;
mod gpus;
mod load_test;
mod manager;
mod measure;
mod nodes;
mod stats;

pub use checker::{GrantChecker, Granted, task_ask};
pub use churn::{Churn, Plan, Workload};
pub use connection::RouteConnection;
pub use load_test::LoadTest;
pub use manager::{Daemon, ResourceManager, resident_bytes};
pub use measure::{LoadSize, Throughput};
pub use nodes::{Fleet, Layout};
pub use stats::{median, percentile};
