//! Starts clusters on free ports in temporary directories, and leaves no process behind.

mod api;
mod cluster;
mod command;
mod daemon;
mod files;
mod master;
mod postgres;
mod process;
pub mod rpc;
mod terminal;
pub mod yarn_master;

use std::time::{Duration, Instant};

use serde_json::Value;

pub use api::{Api, Reply};
pub use cluster::{Cluster, start_dev};
pub use command::{Running, assert_fails, json, lines, stdout};
pub use daemon::{Daemon, creel};
pub use files::{files_under, noise};
pub use master::Master;
pub use postgres::Postgres;
pub use process::{
    all_pids, can_sandbox, host_pid, is_alive, peak_kib, pids_of, signal, status_of,
};
pub use terminal::Terminal;

/// Long, because it is reached only by a test that is failing.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `condition` gives a value.
#[track_caller]
pub fn until_some<T>(what: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    until_some(what, || condition().then_some(()));
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

#[track_caller]
pub fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("{list} is not a list"))
}

/// One text field of each value.
pub fn each<'a>(values: &'a [Value], field: &str) -> Vec<&'a str> {
    values.iter().map(|value| text(&value[field])).collect()
}

/// Milliseconds since 1970, of an RFC 3339 time.
pub fn millis(time: &Value) -> u64 {
    text(time).parse::<creel_common::time::Timestamp>().unwrap().0
}

/// A list without the fields that change as time passes.
pub fn timeless(mut list: Value) -> Value {
    for item in list["items"].as_array_mut().unwrap() {
        let fields = item.as_object_mut().unwrap();
        fields.retain(|name, _| !["resource_seconds", "last_heartbeat_at"].contains(&&**name));
    }
    list
}
