//! One queue's settings, as they are written.

use std::collections::BTreeMap;

use creel_common::access::Principal;
use creel_common::names::UserName;
use creel_common::resources::{Limit, Quota};
use creel_common::sharing::{Partition, QueueOrder, QueueState, Weight};
use creel_common::text::deserialize_parsed;
use creel_common::time::Span;
use serde::{Deserialize, Deserializer, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QueueSettings {
    pub weight: Option<Weight>,
    pub guaranteed: Option<Quota>,
    pub max: Option<Quota>,
    /// Where those three differ in one partition.
    pub in_partition: BTreeMap<Partition, ShareSettings>,
    pub guaranteed_of: GuaranteeBase,

    // These bind the queue and all below it, taken together.
    #[serde(deserialize_with = "known_state", skip_serializing_if = "Option::is_none")]
    pub state: Option<QueueState>,
    pub admins: Vec<Principal>,
    pub max_container: Option<Limit>,
    pub max_lifetime: Option<Span>,
    pub max_per_user: Option<Quota>,
    pub max_for_user: BTreeMap<UserName, Quota>,
    pub max_running_apps: Option<u32>,
    pub max_running_apps_per_user: Option<u32>,

    // A queue that leaves out one of these takes its parent's.
    pub order: Option<QueueOrder>,
    pub user_weights: Option<BTreeMap<UserName, Weight>>,
    pub usage_half_life: Option<Span>,
    pub max_app_weight: Option<Weight>,
    pub max_app_priority: Option<i32>,
    pub max_am_share: Option<Quota>,
    pub preempt: Option<bool>,
    pub preemptible: Option<bool>,
    pub submit: Option<Vec<Principal>>,
    pub partitions: Option<Vec<Partition>>,
}

/// What a guarantee that is a percentage is a percentage of.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuaranteeBase {
    #[default]
    Parent,
    /// The parent's guarantee, less the amounts that are guaranteed to its siblings.
    Remainder,
}

/// A queue's part in sharing one partition.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ShareSettings {
    pub weight: Option<Weight>,
    pub guaranteed: Option<Quota>,
    pub max: Option<Quota>,
}

fn known_state<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<QueueState>, D::Error> {
    deserialize_parsed(deserializer).map(Some)
}

impl QueueSettings {
    pub(crate) fn inheriting(self, parent: &Self) -> Self {
        let usage_half_life = self.usage_half_life.or(parent.usage_half_life);
        let user_weights = self.user_weights.or_else(|| parent.user_weights.clone());
        Self {
            order: self.order.or(parent.order),
            // To weigh its users it must share among them.
            user_weights: user_weights.or(usage_half_life.map(|_| BTreeMap::new())),
            usage_half_life,
            max_app_weight: self.max_app_weight.or(parent.max_app_weight),
            max_app_priority: self.max_app_priority.or(parent.max_app_priority),
            max_am_share: self.max_am_share.or_else(|| parent.max_am_share.clone()),
            preempt: self.preempt.or(parent.preempt),
            preemptible: self.preemptible.or(parent.preemptible),
            submit: self.submit.or_else(|| parent.submit.clone()),
            partitions: self.partitions.or_else(|| parent.partitions.clone()),
            ..self
        }
    }

    fn plain_share(&self) -> ShareSettings {
        ShareSettings {
            weight: self.weight,
            guaranteed: self.guaranteed.clone(),
            max: self.max.clone(),
        }
    }

    pub fn share_in(&self, partition: &Partition) -> ShareSettings {
        let (own, plain) =
            (self.in_partition.get(partition).cloned().unwrap_or_default(), self.plain_share());
        ShareSettings {
            weight: own.weight.or(plain.weight),
            guaranteed: own.guaranteed.or(plain.guaranteed),
            max: own.max.or(plain.max),
        }
    }

    /// The plain share, and then what each partition has in its place.
    pub(crate) fn shares(&self) -> impl Iterator<Item = (Option<&Partition>, ShareSettings)> {
        let overrides =
            self.in_partition.iter().map(|(partition, share)| (Some(partition), share.clone()));
        std::iter::once((None, self.plain_share())).chain(overrides)
    }

    pub(crate) fn limits_users(&self) -> bool {
        self.max_per_user.is_some() || !self.max_for_user.is_empty()
    }

    /// Half, which leaves room for the tasks without which no master would end.
    pub fn am_share(&self) -> Quota {
        self.max_am_share.clone().unwrap_or(Quota::Fraction(Quota::WHOLE / 2))
    }
}
