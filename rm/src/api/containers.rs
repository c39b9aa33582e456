//! Containers and their logs.

use axum::Json;
use axum::response::Response;
use creel_common::ids::{AppId, ContainerId};
use creel_common::problem::Problem;
use creel_common::server::{Query, plain_text};
use creel_common::wire::{Container, ContainersQuery, LogsQuery, Page};
use utoipa_axum::routes;

use super::extract::ContainerInPath;
use super::{Reply, Routes, State};
use crate::service::access::{AppManager, AppReader};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_containers))
        .routes(routes!(get_container))
        .routes(routes!(get_logs))
}

/// List an application's containers
#[utoipa::path(get, path = "/v1/apps/{id}/containers", tag = "containers", params(("id" = AppId, Path), ContainersQuery),
    responses((status = 200, description = "A page of containers, live and completed, in the order granted.", body = Page<Container>)))]
async fn list_containers(
    service: State,
    reader: AppReader,
    Query(query): Query<ContainersQuery>,
) -> Reply<Page<Container>> {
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
/// The resource manager reads it from the container's node.
#[utoipa::path(get, path = "/v1/containers/{id}/logs", tag = "containers", params(("id" = ContainerId, Path), LogsQuery),
    responses((status = 200, description = "The bytes that it wrote.", content_type = "text/plain", body = String)))]
async fn get_logs(
    service: State,
    manager: AppManager,
    ContainerInPath(id): ContainerInPath,
    Query(query): Query<LogsQuery>,
) -> Result<Response, Problem> {
    Ok(plain_text(axum::body::Body::from_stream(service.logs(manager, id, query).await?)))
}
