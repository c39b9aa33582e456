//! Stored files: what users send, and what their containers leave.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::{
    CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::{IntoResponse, Response};
use creel_common::content::{Entry, MAX_PACK_BYTES};
use creel_common::ids::{AppId, ContainerId};
use creel_common::problem::Problem;
use creel_common::server::{Body, Query, RawBody};
use creel_common::wire::{
    ChunkList, ContentQuery, Freed, HoldCall, OutputQuery, Outputs, Page, PageQuery, ResultsCall,
    Storage, UserQuery,
};

use super::extract::{AppInPath, As, ContainerInPath, ForContent, Token};
use super::route::routes;
use super::{Reply, Route, State};
use crate::service::Pieces;
use crate::service::access::{ActingFor, AppOwner, JoinedNode};

pub fn routes() -> Vec<Route> {
    routes![
        get_storage,
        prune,
        find_missing,
        add_pack,
        read_chunks,
        hold,
        get_job,
        add_results,
        remove_results,
        list_outputs,
        list_output_files,
        get_output
    ]
}

/// A user's bytes, which no browser may take for a page.
fn download(token: Token, pieces: Pieces) -> Response {
    let headers = [
        (CONTENT_TYPE, "application/octet-stream"),
        (CONTENT_DISPOSITION, "attachment"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, token.guarding(pieces)).into_response()
}

fn file(token: Token, (bytes, pieces): (u64, Pieces)) -> Response {
    ([(CONTENT_LENGTH, bytes)], download(token, pieces)).into_response()
}

/// Read what a user has stored, and their quota
#[utoipa::path(get, path = "/v1/storage", tag = "storage", params(UserQuery),
    responses((status = 200, description = "Their storage.", body = Storage)))]
async fn get_storage(service: State, acting: ActingFor) -> Reply<Storage> {
    service.storage(acting.into()).await.map(Json)
}

/// Remove what a user has sent and no application keeps
#[utoipa::path(post, path = "/v1/storage/prune", tag = "storage", params(UserQuery),
    responses((status = 200, description = "It is gone.", body = Freed)))]
async fn prune(service: State, acting: ActingFor) -> Reply<Freed> {
    service.prune(acting).await.map(Json)
}

/// Ask which chunks have yet to be sent
#[utoipa::path(post, path = "/v1/storage/missing", tag = "storage", params(ContentQuery), request_body = ChunkList,
    responses((status = 200, description = "Those that this user has not stored.", body = ChunkList)))]
async fn find_missing(
    service: State,
    ForContent(owner, _): ForContent<false>,
    Body(list): Body<ChunkList>,
) -> Reply<ChunkList> {
    service.missing_chunks(owner, list).await.map(Json)
}

/// Send a pack of chunks
///
/// Each chunk comes after its SHA-256 in 32 bytes, and its size in 4 with the highest first. A pack has up to 512 chunks, in 8 MiB and 72 bytes.
#[utoipa::path(post, path = "/v1/storage/packs", tag = "storage", params(ContentQuery),
    request_body(content = [u8], content_type = "application/octet-stream"),
    responses((status = 204, description = "All of them are stored.")))]
async fn add_pack(
    service: State,
    ForContent(owner, query): ForContent<false>,
    body: RawBody<MAX_PACK_BYTES>,
) -> Result<StatusCode, Problem> {
    let turn = service.turn_to_send(&owner, body.bytes).await?;
    service.add_pack(owner, turn, body.read().await?, query.logs).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Read chunks
#[utoipa::path(post, path = "/v1/storage/read", tag = "storage", params(ContentQuery), request_body = ChunkList,
    responses((status = 200, description = "Each in turn, after its hash and its size as in a pack.", content_type = "application/octet-stream", body = [u8])))]
async fn read_chunks(
    service: State,
    ForContent(owner, _): ForContent<true>,
    token: Token,
    Body(list): Body<ChunkList>,
) -> Result<Response, Problem> {
    Ok(download(token, service.read_chunks(owner, list).await?))
}

/// Keep stored trees for an application
///
/// They then stay for as long as its results. What nothing keeps goes a day after its last use.
#[utoipa::path(post, path = "/v1/apps/{id}/trees", tag = "storage", params(("id" = AppId, Path)), request_body = HoldCall,
    responses((status = 204, description = "They are whole, and are kept.")))]
async fn hold(
    service: State,
    owner: AppOwner,
    Body(call): Body<HoldCall>,
) -> Result<StatusCode, Problem> {
    service.hold(owner, call).await.map(|()| StatusCode::NO_CONTENT)
}

/// Read the job that an application was submitted with
#[utoipa::path(get, path = "/v1/apps/{id}/job", tag = "storage", params(("id" = AppId, Path)),
    responses((status = 200, description = "The file in its submission's `job`.", content_type = "application/octet-stream", body = [u8])))]
async fn get_job(service: State, owner: AppOwner, token: Token) -> Result<Response, Problem> {
    Ok(file(token, service.job(owner).await?))
}

/// Record containers' outputs or logs
#[utoipa::path(post, path = "/v1/apps/{id}/results", tag = "node protocol", params(("id" = AppId, Path)), request_body = ResultsCall,
    responses((status = 204, description = "They are whole, and are kept.")))]
async fn add_results(
    service: State,
    As(node): As<JoinedNode>,
    AppInPath(app): AppInPath,
    Body(call): Body<ResultsCall>,
) -> Result<StatusCode, Problem> {
    service.add_results(node, app, call).await.map(|()| StatusCode::NO_CONTENT)
}

/// Remove all that is stored for an application that has ended
///
/// That is its outputs, its logs, its job, and the files that were sent with it and that no other keeps.
#[utoipa::path(delete, path = "/v1/apps/{id}/results", tag = "storage", params(("id" = AppId, Path)),
    responses((status = 200, description = "They are gone.", body = Freed)))]
async fn remove_results(service: State, owner: AppOwner) -> Reply<Freed> {
    service.remove_results(owner.unless_master()?).await.map(Json)
}

/// List an application's outputs
#[utoipa::path(get, path = "/v1/apps/{id}/outputs", tag = "storage", params(("id" = AppId, Path), PageQuery),
    responses((status = 200, description = "An item for each container that has stored them, in the order granted.", body = Page<Outputs>)))]
async fn list_outputs(
    service: State,
    owner: AppOwner,
    Query(query): Query<PageQuery>,
) -> Reply<Page<Outputs>> {
    service.outputs(owner, query).await.map(Json)
}

/// List the files of a container's outputs
#[utoipa::path(get, path = "/v1/containers/{id}/outputs", tag = "storage", params(("id" = ContainerId, Path), PageQuery),
    responses((status = 200, description = "A page of entries, without their chunks.", body = Page<Entry>)))]
async fn list_output_files(
    service: State,
    owner: AppOwner,
    ContainerInPath(id): ContainerInPath,
    Query(query): Query<PageQuery>,
) -> Reply<Page<Entry>> {
    service.output_entries(owner, id, query).await.map(Json)
}

/// Read one file of a container's outputs
#[utoipa::path(get, path = "/v1/containers/{id}/outputs/file", tag = "storage", params(("id" = ContainerId, Path), OutputQuery),
    responses((status = 200, description = "Its bytes.", content_type = "application/octet-stream", body = [u8])))]
async fn get_output(
    service: State,
    owner: AppOwner,
    ContainerInPath(id): ContainerInPath,
    token: Token,
    Query(query): Query<OutputQuery>,
) -> Result<Response, Problem> {
    Ok(file(token, service.output(owner, id, &query.path).await?))
}
