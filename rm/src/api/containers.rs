//! Containers and their logs.

use axum::Json;
use axum::response::Response;
use creel_common::ids::{AppId, ContainerId};
use creel_common::problem::Problem;
use creel_common::server::{Body, Query, log_reply, take_all_turns};
use creel_common::wire::{Container, ContainersQuery, LogsQuery, Page, SignalCall};

use super::extract::ContainerInPath;
use super::route::routes;
use super::{Reply, Route, State};
use crate::service::access::{AppManager, AppReader};

pub fn routes() -> Vec<Route> {
    routes![list_containers, get_container, get_logs, signal]
}

/// List an application's containers
#[utoipa::path(get, path = "/v1/apps/{id}/containers", tag = "containers", params(("id" = AppId, Path), ContainersQuery),
    responses((status = 200, description = "A page of containers, live and completed, in the order granted.", body = Page<Container>)))]
async fn list_containers(
    service: State,
    reader: AppReader,
    Query(query): Query<ContainersQuery>,
) -> Reply<Page<Container>> {
    take_all_turns().await?;
    service.containers(reader, query).await.map(Json)
}

/// Read a container
#[utoipa::path(get, path = "/v1/containers/{id}", tag = "containers", params(("id" = ContainerId, Path)),
    responses((status = 200, description = "The container.", body = Container)))]
async fn get_container(
    service: State,
    reader: AppReader,
    ContainerInPath(id): ContainerInPath,
) -> Reply<Container> {
    service.container(reader, id).await.map(Json)
}

/// Read a container's output
///
/// The resource manager reads it from the archive, or else from the container's node.
#[utoipa::path(get, path = "/v1/containers/{id}/logs", tag = "containers", params(("id" = ContainerId, Path), LogsQuery),
    responses((status = 200, description = "The bytes that it wrote.", content_type = "text/plain", body = String,
        headers(("x-creel-log" = String, description = "`running`, `complete` or `truncated`.")))))]
async fn get_logs(
    service: State,
    manager: AppManager,
    ContainerInPath(id): ContainerInPath,
    Query(query): Query<LogsQuery>,
) -> Result<Response, Problem> {
    service.logs(manager, id, query).await.map(|(state, body)| log_reply(state, body))
}

/// Signal a running container
#[utoipa::path(post, path = "/v1/containers/{id}/signal", tag = "containers", params(("id" = ContainerId, Path)), request_body = SignalCall,
    responses((status = 200, description = "It has been sent. The container, as it was just before.", body = Container)))]
async fn signal(
    service: State,
    manager: AppManager,
    ContainerInPath(id): ContainerInPath,
    Body(call): Body<SignalCall>,
) -> Reply<Container> {
    service.signal(manager, id, call).await.map(Json)
}
