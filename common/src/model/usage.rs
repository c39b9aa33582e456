//! What a container has been seen to use, as against what it was granted.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::text::named_enum;

/// A container's use of CPU, memory, disk and logs, as its node last measured it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Usage {
    /// Zero once it has ended.
    pub current: Level,
    pub peak: Level,
    /// Its CPU time so far.
    #[serde(rename = "cpu_seconds", with = "thousandths")]
    #[schema(value_type = f64)]
    pub cpu_millis: u64,
    /// Present once it has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_bytes: Option<LogBytes>,
}

named_enum! {
    /// One of a container's two logs.
    LogStream {
        "stdout" => Stdout,
        "stderr" => Stderr,
    }
}

/// The sizes of a container's logs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct LogBytes {
    pub stdout: u64,
    pub stderr: u64,
}

impl LogBytes {
    pub const NONE: Self = Self { stdout: 0, stderr: 0 };

    pub fn of(self, stream: LogStream) -> u64 {
        match stream {
            LogStream::Stdout => self.stdout,
            LogStream::Stderr => self.stderr,
        }
    }
}

/// Use at one time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[schema(as = UsageLevel)]
pub struct Level {
    /// Hardware threads kept busy, over about a second.
    #[serde(with = "thousandths")]
    #[schema(value_type = f64)]
    pub cpu: u64,
    /// MiB, without files that the kernel caches.
    pub memory: u64,
    /// MiB in its working directory, `/tmp` and `/var/tmp`.
    pub disk_mib: u64,
}

mod thousandths {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(amount: &u64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(*amount as f64 / 1000.0)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
        f64::deserialize(deserializer).map(|amount| (amount * 1000.0).round() as u64)
    }
}
