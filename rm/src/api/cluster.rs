//! The cluster as a whole: its totals, its queues and its health.

use axum::Json;
use axum::http::HeaderMap;
use creel_common::server::{Query, acquire_all_permits, bearer_token};
use creel_common::wire::{Cluster, Health, Page, PageQuery, Queue, UserQuery, Whoami, YarnAccess};

use super::extract::{As, QueueInPath};
use super::route::routes;
use super::{Reply, Route, State};
use crate::service::access::{Caller, Reader};

pub fn routes() -> Vec<Route> {
    routes![get_cluster, list_queues, get_queue, whoami, yarn_access, healthz, readyz]
}

/// Read the cluster's totals
#[utoipa::path(get, path = "/v1/cluster", tag = "cluster",
    responses((status = 200, description = "The totals.", body = Cluster)))]
async fn get_cluster(service: State, As(reader): As<Reader>) -> Reply<Cluster> {
    service.cluster(reader).await.map(Json)
}

/// Get a token for YARN's RPC
#[utoipa::path(post, path = "/v1/yarn/access", tag = "cluster", params(UserQuery),
    responses((status = 200, description = "The port, and a Hadoop token that stands for this one.", body = YarnAccess)))]
async fn yarn_access(
    service: State,
    caller: Caller,
    headers: HeaderMap,
    Query(query): Query<UserQuery>,
) -> Reply<YarnAccess> {
    service.yarn_access(caller, bearer_token(&headers)?, query.user).await.map(Json)
}

/// List queues
#[utoipa::path(get, path = "/v1/queues", tag = "cluster", params(PageQuery),
    responses((status = 200, description = "A page of queues, by path.", body = Page<Queue>)))]
async fn list_queues(
    service: State,
    As(reader): As<Reader>,
    Query(query): Query<PageQuery>,
) -> Reply<Page<Queue>> {
    acquire_all_permits().await?;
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

/// See whom the token speaks for
#[utoipa::path(get, path = "/v1/whoami", tag = "cluster",
    responses((status = 200, description = "Its role and its user.", body = Whoami)))]
async fn whoami(As(caller): As<Whoami>) -> Json<Whoami> {
    Json(caller)
}

/// See whether the process is up
#[utoipa::path(get, path = "/healthz", tag = "cluster", security(()),
    responses((status = 200, description = "It is.", body = Health)))]
async fn healthz() -> Json<Health> {
    Json(Health { ok: true })
}

/// See whether it is scheduling
///
/// It answers 503 while it is a standby, or recovers from a failed commit.
#[utoipa::path(get, path = "/readyz", tag = "cluster", security(()),
    responses((status = 200, description = "It is.", body = Health)))]
async fn readyz(service: State) -> Reply<Health> {
    service.check_ready().map(|()| Json(Health { ok: true }))
}
