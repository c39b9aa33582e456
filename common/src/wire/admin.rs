//! Tokens, reloading, and the consistency check.

use crate::model::access::Principal;
use crate::model::lifecycle::Warning;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::model::credentials::{Role, Secret};
use crate::model::ids::AppId;
use crate::model::names::UserName;
use crate::model::resources::Resources;
use crate::model::time::{Span, Timestamp};

/// Asks for a token.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenCall {
    pub role: Role,
    /// Whom it speaks for. The role `user` needs one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<UserName>,
    /// How long it works. By default, until it is revoked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Span>,
    /// For a gateway: the users and groups that it may name in `on_behalf_of`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub may_act_for: Vec<Principal>,
}

/// An issued token, without its secret.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TokenInfo {
    pub id: String,
    pub role: Role,
    pub user: Option<UserName>,
    #[serde(default)]
    pub may_act_for: Vec<Principal>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    pub revoked_at: Option<Timestamp>,
    /// Since a restore that could not tell whether it had been revoked. It works once it is confirmed.
    #[serde(default)]
    pub suspended_at: Option<Timestamp>,
}

/// A token that no longer works.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct RevokedToken {
    #[serde(flatten)]
    pub info: TokenInfo,
    /// If it was its user's last: the applications that they own, or submitted for others.
    #[serde(default)]
    pub killed_apps: Vec<KilledApp>,
}

/// An application that a revocation has ended.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct KilledApp {
    pub id: AppId,
    pub name: String,
    pub user: UserName,
}

/// Names suspended tokens that are to work again.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ConfirmCall {
    pub ids: Vec<String>,
    /// Every token of these.
    pub users: Vec<UserName>,
    /// Every token of the roles `user` and `viewer`.
    pub all: bool,
}

/// The tokens that were suspended, oldest first.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Confirmed {
    /// These work again.
    pub confirmed: Vec<TokenInfo>,
    /// These still do not.
    pub suspended: Vec<TokenInfo>,
}

/// A new token. Its secret is shown only here.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct IssuedToken {
    pub token: Secret,
    #[serde(flatten)]
    pub info: TokenInfo,
}

/// Whom the caller's token speaks for.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Whoami {
    pub role: Role,
    /// Null for a viewer.
    pub user: Option<UserName>,
}

/// The result of recounting every total from the containers.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Check {
    pub ok: bool,
    pub problems: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ReloadQuery {
    /// Confirms that the access lists, limits and queues which the file drops are meant to go.
    pub force: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RecordingQuery {
    /// How far back it goes, such as `7d`. By default, and at most, as far as retention has removed nothing.
    pub since: Option<Span>,
}

/// The configuration file has been read again, and is in force.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Reloaded {
    /// Among them, each application whose queue is gone or has become a parent.
    pub warnings: Vec<Warning>,
}

/// What reloading the configuration file would change now.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ReloadPreview {
    pub settings: Vec<SettingChange>,
    /// The safeguards that it drops, so that a reload would need `force`.
    pub drops: Vec<String>,
    /// Those whose shares would change, or that would come or go.
    pub queues: Vec<QueueChange>,
    pub warnings: Vec<Warning>,
}

/// A setting whose value differs, as JSON. Null where the file leaves it out.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SettingChange {
    /// Such as `queues.prod.max`.
    pub setting: String,
    pub before: Option<serde_json::Value>,
    pub after: Option<serde_json::Value>,
}

/// A queue's shares, which are null where it does not exist.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct QueueChange {
    pub path: String,
    pub allocated: Resources,
    pub before: Option<QueueShares>,
    pub after: Option<QueueShares>,
}

/// As a queue has them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct QueueShares {
    pub guaranteed: Resources,
    pub max: Resources,
    pub fair_share: Resources,
}

/// What a Hadoop client needs to call the resource manager as this token's holder.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct YarnAccess {
    /// That of `--yarn-listen`.
    pub port: u16,
    pub identifier: String,
    /// It works only for YARN's client protocol, and only as long as this token does.
    pub password: Secret,
    /// Its port takes only calls that are encrypted.
    #[serde(default)]
    pub needs_privacy: bool,
    /// The resource manager's Kerberos principal, if users sign in by Kerberos.
    #[serde(default)]
    pub principal: Option<String>,
    /// Where there may be standbys: each resource manager that has been heard of in the last week.
    #[serde(default)]
    pub managers: Vec<YarnManager>,
}

/// A resource manager that speaks YARN's RPC.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct YarnManager {
    pub url: String,
    /// That of its `--yarn-listen`.
    pub port: u16,
}
