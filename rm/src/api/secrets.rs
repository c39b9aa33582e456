//! Users' secrets.

use axum::Json;
use axum::http::StatusCode;
use creel_common::problem::Problem;
use creel_common::secrets::SecretName;
use creel_common::server::Body;
use creel_common::wire::{Page, SecretCall, SecretInfo, UserQuery};

use super::extract::SecretInPath;
use super::route::routes;
use super::{Reply, Route, State};
use crate::service::access::ActingFor;

pub fn routes() -> Vec<Route> {
    routes![list_secrets, set_secret, remove_secret]
}

/// List a user's secrets
///
/// No route gives a user a value.
#[utoipa::path(get, path = "/v1/secrets", tag = "secrets", params(UserQuery),
    responses((status = 200, description = "All of them, by name.", body = Page<SecretInfo>)))]
async fn list_secrets(service: State, acting: ActingFor) -> Reply<Page<SecretInfo>> {
    service.secrets(acting).await.map(Json)
}

/// Set a secret
#[utoipa::path(put, path = "/v1/secrets/{name}", tag = "secrets", params(("name" = SecretName, Path), UserQuery), request_body = SecretCall,
    responses((status = 200, description = "It is stored. Containers that start from now on get it.", body = SecretInfo)))]
async fn set_secret(
    service: State,
    acting: ActingFor,
    SecretInPath(name): SecretInPath,
    Body(call): Body<SecretCall>,
) -> Reply<SecretInfo> {
    service.set_secret(acting, name, call).await.map(Json)
}

/// Remove a secret
#[utoipa::path(delete, path = "/v1/secrets/{name}", tag = "secrets", params(("name" = SecretName, Path), UserQuery),
    responses((status = 204, description = "It is gone.")))]
async fn remove_secret(
    service: State,
    acting: ActingFor,
    SecretInPath(name): SecretInPath,
) -> Result<StatusCode, Problem> {
    service.remove_secret(acting, name).await.map(|()| StatusCode::NO_CONTENT)
}
