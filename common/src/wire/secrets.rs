//! Users' secrets. Only a node is ever sent a value.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::model::credentials::Secret;
use crate::model::names::UserName;
use crate::model::secrets::SecretName;
use crate::model::time::Timestamp;

/// Whose secrets, or storage, a call means.
#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct UserQuery {
    /// By default the caller. Another takes an admin, or a gateway that may act for them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<UserName>,
}

/// Sets a secret, or replaces it.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretCall {
    /// Up to 64 KiB. For a registry it is `USER:PASSWORD`.
    pub value: Secret,
}

/// A secret, without its value.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SecretInfo {
    pub name: SecretName,
    pub set_at: Timestamp,
    /// False if this resource manager lacks the key that encrypted it.
    pub is_readable: bool,
}
