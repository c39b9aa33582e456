//! The cluster as a whole: its totals, its queues and its health.

use axum::Json;
use creel_common::server::{Query, take_all_turns};
use creel_common::wire::{Cluster, Health, Page, PageQuery, Queue};

use super::extract::{As, QueueInPath};
use super::route::routes;
use super::{Reply, Route, State};
use crate::service::access::Reader;

pub fn routes() -> Vec<Route> {
    routes![get_cluster, list_queues, get_queue, healthz, readyz]
}

/// Read the cluster's totals
#[utoipa::path(get, path = "/v1/cluster", tag = "cluster",
    responses((status = 200, description = "The totals.", body = Cluster)))]
async fn get_cluster(service: State, As(reader): As<Reader>) -> Reply<Cluster> {
    service.cluster(reader).await.map(Json)
}

/// List queues
#[utoipa::path(get, path = "/v1/queues", tag = "cluster", params(PageQuery),
    responses((status = 200, description = "A page of queues, by path.", body = Page<Queue>)))]
async fn list_queues(
    service: State,
    As(reader): As<Reader>,
    Query(query): Query<PageQuery>,
) -> Reply<Page<Queue>> {
    take_all_turns().await?;
    service.queues(reader, query).await.map(Json)
}

/// Read a queue
#[utoipa::path(get, path = "/v1/queues/{path}", tag = "cluster",
    params(("path" = String, Path, description = "`prod.etl`, `root.prod.etl`, or `etl` where that is unambiguous.")),
    responses((status = 200, description = "The queue.", body = Queue)))]
async fn get_queue(
    service: State,
    As(reader): As<Reader>,
    QueueInPath(name): QueueInPath,
) -> Reply<Queue> {
    service.queue(reader, name).await.map(Json)
}

/// See whether the process is up
#[utoipa::path(get, path = "/healthz", tag = "cluster", security(()),
    responses((status = 200, description = "It is.", body = Health)))]
async fn healthz() -> Json<Health> {
    Json(Health { ok: true })
}

/// See whether it is scheduling
///
/// It answers 503 while it recovers from a failed commit.
#[utoipa::path(get, path = "/readyz", tag = "cluster", security(()),
    responses((status = 200, description = "It is.", body = Health)))]
async fn readyz(service: State) -> Reply<Health> {
    service.term().map(|_| Json(Health { ok: true }))
}
