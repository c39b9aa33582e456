//! Applications and their requests.

use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use axum::{Extension, Json};
use creel_common::ids::{AppId, RequestId};
use creel_common::problem::Problem;
use creel_common::server::{
    Body, MeteredBody, Query, SocketAddrs, StreamedJson, acquire_all_permits, bearer_token,
    page_reply, written_json,
};
use creel_common::wire::{
    AllocateCall, AllocateReply, App, AppChange, AppsQuery, DryRun, DryRunResult, Explanation,
    FinishCall, Page, PageQuery, RegisterCall, Registered, RequestStatus, RequestsQuery,
    Submission, Submitted,
};

use super::extract::{As, IdempotencyKey, RequestInPath};
use super::route::routes;
use super::{Reply, Route, State};
use crate::service::ReceivedCall;
use crate::service::access::{AppManager, AppMaster, AppReader, Caller, Reader, Submitter};

pub fn routes() -> Vec<Route> {
    routes![
        submit_app,
        list_apps,
        get_app,
        change_app,
        kill_app,
        register,
        allocate,
        finish,
        list_requests,
        get_request,
        explain,
        dry_run
    ]
}

/// Submit an application
///
/// Without `am`, the caller is its master, and must call `register` or `allocate` within the AM timeout.
#[utoipa::path(post, path = "/v1/apps", tag = "apps", request_body = Submission,
    params(("Idempotency-Key" = Option<String>, Header, description = "The same user, key and body get the first reply again.")),
    responses((status = 201, description = "It is accepted, and stored.", body = Submitted)))]
async fn submit_app(
    service: State,
    As(submitter): As<Submitter>,
    IdempotencyKey(key): IdempotencyKey,
    Body(submission): Body<Submission>,
) -> Result<(StatusCode, Json<Submitted>), Problem> {
    Ok((StatusCode::CREATED, Json(service.submit(submitter, submission, key).await?)))
}

/// List applications
///
/// A user sees their own, those that they submitted for others, and those in the queues that they administer.
#[utoipa::path(get, path = "/v1/apps", tag = "apps", params(AppsQuery),
    responses((status = 200, description = "A page of applications, by default oldest first.", body = Page<App>)))]
async fn list_apps(
    service: State,
    As(reader): As<Reader>,
    Query(query): Query<AppsQuery>,
) -> Result<Response, Problem> {
    acquire_all_permits().await?;
    page_reply(service.apps(reader, query).await?)
}

/// Read an application
#[utoipa::path(get, path = "/v1/apps/{id}", tag = "apps", params(("id" = AppId, Path)),
    responses((status = 200, description = "The application.", body = App)))]
async fn get_app(service: State, reader: AppReader) -> Reply<App> {
    service.app(reader).await.map(Json)
}

/// Change an application's weight, priority, queue or lifetime
#[utoipa::path(patch, path = "/v1/apps/{id}", tag = "apps", params(("id" = AppId, Path)), request_body = AppChange,
    responses((status = 200, description = "The application, as changed.", body = App)))]
async fn change_app(
    service: State,
    manager: AppManager,
    Body(change): Body<AppChange>,
) -> Reply<App> {
    service.change(manager, change).await.map(Json)
}

/// Kill an application
///
/// Its containers are stopped. One that has already ended stays as it is.
#[utoipa::path(delete, path = "/v1/apps/{id}", tag = "apps", params(("id" = AppId, Path)),
    responses((status = 200, description = "The application, which has ended.", body = App)))]
async fn kill_app(service: State, manager: AppManager) -> Reply<App> {
    service.kill(manager, "").await.map(Json)
}

/// Announce the master
///
/// It may be repeated, and a first `allocate` implies it.
#[utoipa::path(post, path = "/v1/apps/{id}/register", tag = "masters", params(("id" = AppId, Path)), request_body = RegisterCall,
    responses((status = 200, description = "Where the application stands.", body = Registered)))]
async fn register(
    service: State,
    master: AppMaster,
    Extension(ends): Extension<SocketAddrs>,
    Body(call): Body<RegisterCall>,
) -> Result<Response, Problem> {
    acquire_all_permits().await?;
    if call.tracking_url.is_some() {
        (service.master_hooks.on_tracking_url)(&service, master, ends).await?;
    }
    service.register(master, call).await?.into_reply()
}

/// Ask for containers, and collect events
///
/// This is also the master's heartbeat. The reply comes as soon as there is an event after
/// `ack`, or when `wait` ends.
#[utoipa::path(post, path = "/v1/apps/{id}/allocate", tag = "masters", params(("id" = AppId, Path)), request_body = AllocateCall,
    responses((status = 200, description = "The unacknowledged events.", body = AllocateReply)))]
async fn allocate(
    service: State,
    master: AppMaster,
    headers: HeaderMap,
    call: MeteredBody<ReceivedCall>,
) -> Result<Response, Problem> {
    let reply = service.allocate(master, call).await?;
    // The token may have stopped working during the wait.
    service.tokens.authenticate(bearer_token(&headers)?)?;
    Ok(written_json(reply))
}

/// Finish the application
#[utoipa::path(post, path = "/v1/apps/{id}/finish", tag = "masters", params(("id" = AppId, Path)), request_body = FinishCall,
    responses((status = 200, description = "The application, which has ended.", body = App)))]
async fn finish(service: State, master: AppMaster, Body(call): Body<FinishCall>) -> Reply<App> {
    service.finish(master, call).await.map(Json)
}

/// List an application's requests
///
/// This is its part of `PendingRequests`, the map from (`AppId`, `RequestId`) to `ResourceRequest`.
#[utoipa::path(get, path = "/v1/apps/{id}/requests", tag = "apps", params(("id" = AppId, Path), RequestsQuery),
    responses((status = 200, description = "A page of requests, in the order first asked.", body = Page<RequestStatus>)))]
async fn list_requests(
    service: State,
    reader: AppReader,
    Query(query): Query<RequestsQuery>,
) -> Result<Response, Problem> {
    acquire_all_permits().await?;
    page_reply(service.requests(reader, query).await?)
}

/// Read a request
#[utoipa::path(get, path = "/v1/apps/{id}/requests/{request_id}", tag = "apps",
    params(("id" = AppId, Path), ("request_id" = RequestId, Path)),
    responses((status = 200, description = "The request, with why it waits.", body = RequestStatus)))]
async fn get_request(
    service: State,
    reader: AppReader,
    RequestInPath(id): RequestInPath,
) -> Reply<RequestStatus> {
    service.request(reader, id).await.map(Json)
}

/// Explain why an application's requests wait
#[utoipa::path(get, path = "/v1/apps/{id}/explain", tag = "apps", params(("id" = AppId, Path), PageQuery),
    responses((status = 200, description = "A page of the requests that wait, in the order first asked.", body = Explanation)))]
async fn explain(
    service: State,
    reader: AppReader,
    caller: Caller,
    Query(query): Query<PageQuery>,
) -> Reply<Explanation> {
    acquire_all_permits().await?;
    service.explain(reader, caller, query).await.map(Json)
}

/// See where a request would land now
///
/// It changes nothing. It is refused wherever a submission or the ask itself would be.
#[utoipa::path(post, path = "/v1/explain", tag = "apps", request_body = DryRun,
    responses((status = 200, description = "The placements, and why any container would wait.", body = DryRunResult)))]
async fn dry_run(
    service: State,
    As(reader): As<Reader>,
    Body(call): Body<DryRun>,
) -> Result<Response, Problem> {
    acquire_all_permits().await?;
    let mut result = service.dry_run(reader, call).await?;
    let placements = std::mem::take(&mut result.placements).into_iter();
    StreamedJson::new(&result)?.list("placements", placements)?.into_reply()
}
