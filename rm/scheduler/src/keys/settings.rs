//! What an operator configures.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;

use creel_common::access::{Identity, Principal};
use creel_common::labels::LabelKey;
use creel_common::sharing::{Partition, PlacementPolicy};
use creel_common::time::Span;
use serde::{Deserialize, Serialize};

use super::queue_settings::QueueSettings;

pub const DEFAULT_QUEUE: &str = "default";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub locality_wait: Span,
    pub placement: PlacementPolicy,
    /// A grant that has no launch spec after this long expires.
    pub unlaunched_timeout: Span,
    /// A request that has waited this long may hold space against smaller ones.
    pub reserve_after: Span,
    /// How long room is held for the end of work of which nothing is known. It doubles each time.
    pub reserve_for: Span,
    pub preemption_grace: Span,
    /// These two bind all queues taken together.
    pub max_running_apps: Option<NonZeroU32>,
    pub max_running_apps_per_user: Option<NonZeroU32>,
    pub usage_half_life: Option<Span>,
    /// Label keys, or `rack`, from the smallest level to the largest.
    pub network_levels: Vec<LabelKey>,
    /// In MiB: the memory that one user's applications and requests may take here.
    pub max_state_per_user: u64,
    /// By path, such as `prod.etl`. Parents are implied.
    pub queues: BTreeMap<String, QueueSettings>,
    /// A partition that is not here is exclusive.
    pub partitions: BTreeMap<Partition, PartitionSettings>,
    pub queue_rules: Vec<QueueRule>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PartitionSettings {
    /// Its idle room is lent to requests that name no partition.
    pub shared: bool,
}

/// Where the applications of some users go when they name no queue.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QueueRule {
    pub users: Vec<Principal>,
    /// It may hold `{user}` or `{group}`.
    pub queue: String,
}

impl QueueRule {
    /// The names that it gives for `identity`, to be tried in order.
    pub(crate) fn targets(&self, identity: &Identity) -> Vec<String> {
        // A dot in a name must not lead into another queue, and no queue's name has other marks.
        let is_mark = |c: char| c.is_ascii() && !c.is_ascii_alphanumeric() && c != '-';
        let fill =
            |queue: &str, token, name: &str| queue.replace(token, &name.replace(is_mark, "_"));
        let queue = fill(&self.queue, "{user}", identity.user.as_str());
        match (identity.is_in(&self.users), queue.contains("{group}")) {
            (false, _) => Vec::new(),
            (true, false) => vec![queue],
            (true, true) => identity
                .groups
                .iter()
                .map(|group| fill(&queue, "{group}", group.as_str()))
                .collect(),
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            locality_wait: Span::from_secs(3),
            placement: PlacementPolicy::Auto,
            unlaunched_timeout: Span::from_secs(300),
            reserve_after: Span::from_secs(10),
            reserve_for: Span::from_secs(300),
            preemption_grace: Span::from_secs(15),
            max_running_apps: None,
            max_running_apps_per_user: None,
            usage_half_life: None,
            network_levels: Vec::new(),
            max_state_per_user: 2048,
            queues: [(DEFAULT_QUEUE.to_owned(), QueueSettings::default())].into(),
            partitions: BTreeMap::new(),
            queue_rules: Vec::new(),
        }
    }
}

impl Settings {
    /// The queues in which `identity` manages every application. That reaches the queues below them.
    pub fn administered_by(&self, identity: &Identity) -> Vec<String> {
        let queues = self.queues.iter().filter(|(_, queue)| identity.is_in(&queue.admins));
        queues.map(|(path, _)| path.clone()).collect()
    }

    pub(crate) fn shared_partitions(&self) -> BTreeSet<Partition> {
        let shared = self.partitions.iter().filter(|(_, settings)| settings.shared);
        shared.map(|(name, _)| name.clone()).collect()
    }

    /// Whether anything could ever be taken back.
    pub(crate) fn may_preempt(&self) -> bool {
        let mut shares = self.queues.values().flat_map(QueueSettings::shares);
        self.partitions.values().any(|partition| partition.shared)
            || shares.any(|(_, share)| share.guaranteed.is_some())
    }
}

/// Whether the queue at `path` is `ancestor`, or below it.
pub fn is_within(path: &str, ancestor: &str) -> bool {
    path.strip_prefix(ancestor).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// A queue's setting as a path in the file, such as `queues."prod.etl".max`.
pub fn queue_field(path: &str, setting: &str) -> String {
    if path.contains('.') {
        format!("queues.\"{path}\".{setting}")
    } else {
        format!("queues.{path}.{setting}")
    }
}
