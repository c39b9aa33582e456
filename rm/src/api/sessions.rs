//! Commands, ports and stdin of running containers.

use axum::Json;
use axum::response::Response;
use creel_common::ids::ContainerId;
use creel_common::problem::Problem;
use creel_common::server::{Query, RawBody, Upgrade};
use creel_common::wire::{ExecQuery, ForwardQuery, MAX_STDIN_BYTES, StdinQuery, StdinTaken};

use super::extract::{ContainerInPath, Token};
use super::route::routes;
use super::{Reply, Route, State};
use crate::service::access::{AppOwner, Operator};

pub fn routes() -> Vec<Route> {
    routes![exec, forward, write_stdin]
}

/// Run a command in a running container
///
/// Send `Connection: upgrade` and `Upgrade: creel-stream`. The connection then carries frames both ways, and the last has the exit code.
#[utoipa::path(get, path = "/v1/containers/{id}/exec", tag = "containers", params(("id" = ContainerId, Path), ExecQuery),
    responses((status = 101, description = "The stream is open.")))]
async fn exec(
    service: State,
    operator: Operator,
    ContainerInPath(id): ContainerInPath,
    token: Token,
    upgrade: Upgrade,
    Query(query): Query<ExecQuery>,
) -> Result<Response, Problem> {
    Ok(upgrade.relay(service.exec(operator, id, query).await?, token.still_works()))
}

/// Connect to a port that a running container listens on
///
/// Send `Connection: upgrade` and `Upgrade: creel-stream`. The connection then carries one TCP connection's bytes, in frames.
#[utoipa::path(get, path = "/v1/containers/{id}/forward", tag = "containers", params(("id" = ContainerId, Path), ForwardQuery),
    responses((status = 101, description = "The stream is open.")))]
async fn forward(
    service: State,
    operator: Operator,
    ContainerInPath(id): ContainerInPath,
    token: Token,
    upgrade: Upgrade,
    Query(query): Query<ForwardQuery>,
) -> Result<Response, Problem> {
    Ok(upgrade.relay(service.forward(operator, id, query).await?, token.still_works()))
}

/// Write to a running container's stdin
///
/// Its launch spec must have `stdin`. The body is up to 1 MiB, and the call is safe to repeat.
#[utoipa::path(post, path = "/v1/containers/{id}/stdin", tag = "containers", params(("id" = ContainerId, Path), StdinQuery),
    request_body(content = [u8], content_type = "application/octet-stream"),
    responses((status = 200, description = "How much it has taken, which may not be all.", body = StdinTaken)))]
async fn write_stdin(
    service: State,
    owner: AppOwner,
    ContainerInPath(id): ContainerInPath,
    Query(query): Query<StdinQuery>,
    body: RawBody<MAX_STDIN_BYTES>,
) -> Reply<StdinTaken> {
    service.write_stdin(owner.unless_master()?, id, query, body.read().await?).await.map(Json)
}
