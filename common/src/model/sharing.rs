//! The values in which a cluster is shared: partitions, weights, and queues' orders and states.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};

use crate::model::labels::Labels;
use crate::text::{ParseError, named_enum, quoted, refuse, text_value};

/// A pool of nodes: those with one value of the label `partition`. The default one sorts first.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Partition(Option<Arc<str>>);

impl Partition {
    /// The nodes that have no such label.
    pub const DEFAULT: Self = Self(None);
    const DEFAULT_NAME: &str = "default";
    const MAX_NAME_BYTES: usize = 255;

    /// The partition of a node with these labels.
    pub fn of(labels: &Labels) -> Self {
        Self::named(labels.named("partition").unwrap_or_default())
    }

    /// Refuses an empty `partition` label. It is what an unset variable or a failed command leaves,
    /// and would open the node to every queue.
    pub fn check_label(labels: &Labels) -> Result<(), ParseError> {
        if labels.named("partition").is_some_and(|name| name.trim().is_empty()) {
            refuse!("the label partition is empty; for a node in none, give partition=default");
        }
        Ok(())
    }

    fn named(name: &str) -> Self {
        let name = Some(name.trim()).filter(|name| !["", Self::DEFAULT_NAME].contains(name));
        Self(name.map(Arc::from))
    }

    pub fn is_default(&self) -> bool {
        self.0.is_none()
    }

    pub fn as_str(&self) -> &str {
        self.0.as_deref().unwrap_or(Self::DEFAULT_NAME)
    }
}

impl FromStr for Partition {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.len() > Self::MAX_NAME_BYTES || text.contains(char::is_control) {
            refuse!(
                "{} is not a partition: use at most {} bytes, and no control characters",
                quoted(text),
                Self::MAX_NAME_BYTES
            );
        }
        Ok(Self::named(text))
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

text_value!(
    Partition,
    "A value of the node label `partition`, or `default` for the nodes without it.",
    "gpu"
);

/// A claim on the cluster, relative to those of its siblings.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub struct Weight(f64);

// It is never NaN.
impl Eq for Weight {}

impl Weight {
    pub const ZERO: Self = Self(0.0);
    pub const ONE: Self = Self(1.0);

    pub fn new(number: f64) -> Result<Self, ParseError> {
        if number != 0.0 && !(0.001..=1e6).contains(&number) {
            refuse!("a weight is from 0.001 to 1000000, or 0 for a queue, and this is {number:?}");
        }
        Ok(Self(number.abs()))
    }

    pub fn get(self) -> f64 {
        self.0
    }

    pub fn min(self, other: Self) -> Self {
        Self(self.0.min(other.0))
    }
}

impl Default for Weight {
    fn default() -> Self {
        Self::ONE
    }
}

impl FromStr for Weight {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.trim().parse() {
            Ok(number) => Self::new(number),
            Err(_) => refuse!("{} is not a weight: give a number, such as 2 or 0.5", quoted(text)),
        }
    }
}

impl fmt::Display for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Serialize for Weight {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.fract() == 0.0 {
            serializer.serialize_u64(self.0 as u64)
        } else {
            serializer.serialize_f64(self.0)
        }
    }
}

impl<'de> Deserialize<'de> for Weight {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(f64::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

impl utoipa::PartialSchema for Weight {
    fn schema() -> RefOr<Schema> {
        ObjectBuilder::new()
            .schema_type(Type::Number)
            .description(Some("From 0.001 to 1,000,000. A queue's may also be 0."))
            .into()
    }
}

impl utoipa::ToSchema for Weight {}

named_enum! {
    /// Which of a queue's applications of one priority goes next.
    QueueOrder {
        /// The one with the least weighted dominant share.
        "fair" => Fair,
        /// The oldest.
        "fifo" => Fifo,
    }
}

named_enum! {
    /// Whether a queue takes applications, and grants them containers.
    QueueState {
        "running" => Running,
        /// It takes no applications, and those in it go on.
        "draining" => Draining,
        /// It takes no applications and grants nothing. Running containers go on.
        "stopped" => Stopped,
        _ => Unknown,
    }
}

named_enum! {
    /// Which of the nodes that have room is taken.
    PlacementPolicy {
        /// `pack` for a container that has GPUs or would strand some, and `spread` for any other.
        "auto" => Auto,
        /// The emptiest.
        "spread" => Spread,
        /// The one where it leaves least unusable, and then the fullest.
        "pack" => Pack,
    }
}
