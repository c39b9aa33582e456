//! Tokens, reloading, backups, the recording, the audit log, and the consistency check.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use creel_common::problem::Problem;
use creel_common::server::{Body, Query, acquire_all_permits};
use creel_common::wire::{
    AuditEntry, AuditQuery, Check, ConfirmCall, Confirmed, IssuedToken, Page, PageQuery,
    RecordingQuery, ReloadPreview, ReloadQuery, Reloaded, RevokedToken, TokenCall, TokenInfo,
};
use futures_util::stream;
use tokio::io::AsyncReadExt;

use super::extract::{As, TokenInPath};
use super::route::routes;
use super::{Reply, Route, State};
use crate::service::access::Admin;

pub fn routes() -> Vec<Route> {
    routes![
        issue_token,
        list_tokens,
        revoke_token,
        confirm_tokens,
        reload,
        preview_reload,
        check,
        backup,
        recording,
        audit
    ]
}

/// Issue a token
#[utoipa::path(post, path = "/v1/admin/tokens", tag = "admin", request_body = TokenCall,
    responses((status = 201, description = "The token, which is shown only this once.", body = IssuedToken)))]
async fn issue_token(
    service: State,
    As(admin): As<Admin>,
    Body(call): Body<TokenCall>,
) -> Result<(StatusCode, Json<IssuedToken>), Problem> {
    Ok((StatusCode::CREATED, Json(service.tokens.issue(admin, call).await?)))
}

/// List tokens
#[utoipa::path(get, path = "/v1/admin/tokens", tag = "admin", params(PageQuery),
    responses((status = 200, description = "A page of tokens, oldest first, without their secrets.", body = Page<TokenInfo>)))]
async fn list_tokens(
    service: State,
    As(admin): As<Admin>,
    Query(query): Query<PageQuery>,
) -> Reply<Page<TokenInfo>> {
    service.tokens.list(admin, query).map(Json)
}

/// Revoke a token
///
/// If it is its user's last, the applications that they own or have submitted are killed.
#[utoipa::path(delete, path = "/v1/admin/tokens/{id}", tag = "admin", params(("id" = String, Path)),
    responses((status = 200, description = "The token, which no longer works.", body = RevokedToken)))]
async fn revoke_token(
    service: State,
    As(admin): As<Admin>,
    TokenInPath(id): TokenInPath,
) -> Reply<RevokedToken> {
    service.revoke_token(admin, id).await.map(Json)
}

/// Confirm tokens that a restore has suspended
#[utoipa::path(post, path = "/v1/admin/tokens/confirm", tag = "admin", request_body = ConfirmCall,
    responses((status = 200, description = "Those that work again, and those that do not.", body = Confirmed)))]
async fn confirm_tokens(
    service: State,
    As(admin): As<Admin>,
    Body(call): Body<ConfirmCall>,
) -> Reply<Confirmed> {
    service.confirm_tokens(admin, call).await.map(Json)
}

/// Read the configuration file again
///
/// A file that `creel config check` would refuse is refused, and changes nothing. Without `force`,
/// so is one that drops an access list, a limit or every queue.
#[utoipa::path(post, path = "/v1/admin/reload", tag = "admin", params(ReloadQuery),
    responses((status = 200, description = "It is in force.", body = Reloaded)))]
async fn reload(
    service: State,
    As(admin): As<Admin>,
    Query(query): Query<ReloadQuery>,
) -> Reply<Reloaded> {
    service.reload(admin, query).await.map(Json)
}

/// Show what a reload would change
///
/// It reads the configuration file again, and changes nothing.
#[utoipa::path(post, path = "/v1/admin/reload/dry-run", tag = "admin",
    responses((status = 200, description = "The file is valid.", body = ReloadPreview)))]
async fn preview_reload(service: State, As(admin): As<Admin>) -> Reply<ReloadPreview> {
    acquire_all_permits().await?;
    service.preview_reload(admin).await.map(Json)
}

/// Read the audit log
#[utoipa::path(get, path = "/v1/admin/audit", tag = "admin", params(AuditQuery),
    responses((status = 200, description = "A page of changes, by default oldest first.", body = Page<AuditEntry>)))]
async fn audit(
    service: State,
    As(admin): As<Admin>,
    Query(query): Query<AuditQuery>,
) -> Reply<Page<AuditEntry>> {
    acquire_all_permits().await?;
    service.audit(admin, query).await.map(Json)
}

/// Recount every total from the containers
#[utoipa::path(get, path = "/v1/admin/check", tag = "admin",
    responses((status = 200, description = "What does not add up, if anything.", body = Check)))]
async fn check(service: State, As(admin): As<Admin>) -> Reply<Check> {
    service.check(admin).await.map(Json)
}

/// Copy the database, while scheduling goes on
///
/// The copy has the key that signs every token.
#[utoipa::path(post, path = "/v1/admin/backup", tag = "admin",
    responses((status = 200, description = "An SQLite file, for `creel admin restore`.", content_type = "application/vnd.sqlite3", body = Vec<u8>)))]
async fn backup(service: State, As(admin): As<Admin>) -> Result<Response, Problem> {
    let file = service.backup(admin).await?;
    let length = file.metadata().map_err(Problem::internal)?.len();
    let pieces = stream::try_unfold(tokio::fs::File::from_std(file), async |mut file| {
        let mut piece = Vec::with_capacity(1 << 20);
        Ok::<_, std::io::Error>((file.read_buf(&mut piece).await? > 0).then_some((piece, file)))
    });
    let headers = [
        (CONTENT_TYPE, "application/vnd.sqlite3".to_owned()),
        (CONTENT_LENGTH, length.to_string()),
    ];
    Ok((headers, axum::body::Body::from_stream(pieces)).into_response())
}

/// Read what was asked and granted lately
///
/// It has no commands, environments, files or diagnostics. Only `creel replay` of the same release is sure to read it.
#[utoipa::path(get, path = "/v1/admin/recording", tag = "admin", params(RecordingQuery),
    responses((status = 200, description = "A line of JSON for each entry.", content_type = "application/jsonl", body = String)))]
async fn recording(
    service: State,
    As(admin): As<Admin>,
    Query(query): Query<RecordingQuery>,
) -> Result<Response, Problem> {
    let lines = axum::body::Body::from_stream(service.recording(admin, query).await?);
    Ok(([(CONTENT_TYPE, "application/jsonl")], lines).into_response())
}
