//! What has been held: by whom in all, and by the cluster over time.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::model::ids::AppId;
use crate::model::names::UserName;
use crate::model::resources::{ResourceSeconds, Resources};
use crate::model::time::{Day, Span, Timestamp};
use crate::text::named_enum;

named_enum! {
    /// What usage is added up by.
    UsageBy {
        "user" => User,
        "queue" => Queue,
        "app" => App,
    }
}

/// The usage of one user, one queue or one application, up to now.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UsageTotal {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub app_id: Option<AppId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<UserName>,
    /// A queue's total has those of the queues below it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    /// Applications, active or ended.
    pub apps: u64,
    pub resource_seconds: ResourceSeconds,
}

/// What one user held in one queue on one day.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct DailyUsage {
    pub day: Day,
    pub user: UserName,
    pub queue: String,
    pub resource_seconds: ResourceSeconds,
}

/// The cluster's use over time. It is kept in memory, so a restart begins it afresh.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct History {
    /// The time between samples. Each is a mean over that time.
    pub step: Span,
    /// Oldest first.
    pub samples: Vec<Sample>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Sample {
    pub at: Timestamp,
    pub capacity: Resources,
    pub allocated: Resources,
    pub pending: Resources,
    pub live_containers: u64,
}

/// Selects a stretch of the history.
#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct HistoryQuery {
    /// How far back: 10 minutes by default, and two days at most.
    pub span: Option<Span>,
}
