//! Sending and reading stored content, and containers' results.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::model::content::ContentHash;
use crate::model::ids::{AppId, ContainerId, RequestId};
use crate::model::names::UserName;
use crate::model::task::TaskAttempt;
use crate::model::time::Span;
use crate::text::named_enum;

/// Whose content a call means. By default it is the caller's, or for an application's token, its owner's.
#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ContentQuery {
    /// For an admin, or a gateway that may act for this user.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<UserName>,
    /// For a node: one of its containers, whose owner is meant.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<ContainerId>,
    /// The pack is of logs, which may not use the last quarter of the quota.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub logs: bool,
}

/// Up to 4,096 chunks.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ChunkList {
    pub chunks: Vec<ContentHash>,
}

/// Up to 4,096 trees, which are to be kept for as long as an application's results.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct HoldCall {
    pub trees: Vec<ContentHash>,
}

/// What one user has stored.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Storage {
    pub user: UserName,
    /// Each chunk counts as at least 4 KiB.
    pub bytes: u64,
    pub quota_bytes: u64,
    /// How long an application's files are kept once it has ended.
    pub retention: Span,
    /// The 20 applications that keep the most. What several keep counts for each.
    pub apps: Vec<AppStorage>,
}

/// What is kept for one application.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct AppStorage {
    pub id: AppId,
    pub name: String,
    pub bytes: u64,
}

/// What a removal has taken off its user's total.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Freed {
    pub bytes: u64,
}

named_enum! {
    /// What a node stores of a container that has ended.
    ResultKind {
        "outputs" => Outputs,
        /// The files `stdout` and `stderr`, each with an empty `NAME.truncated` if some was dropped.
        "logs" => Logs,
    }
}

/// A node has sent these trees, for up to 256 of one application's containers. The first for each stands.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ResultsCall {
    pub kind: ResultKind,
    pub results: Vec<ContainerResult>,
}

impl ResultsCall {
    pub const MAX_RESULTS: usize = 256;
}

/// One item of a `ResultsCall`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct ContainerResult {
    pub container: ContainerId,
    pub tree: ContentHash,
}

/// The files that were kept of one container.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Outputs {
    pub container: ContainerId,
    pub request_id: RequestId,
    pub index: u64,
    /// Null where its master numbers no tasks.
    pub task: Option<TaskAttempt>,
    pub tree: ContentHash,
    pub files: u64,
    pub bytes: u64,
}

/// Names one of a container's outputs.
#[derive(Debug, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct OutputQuery {
    pub path: String,
}
