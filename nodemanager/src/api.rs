//! The node manager's own API. Only the resource manager may call it; users go through that.

use std::sync::Arc;

use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use creel_common::ids::ContainerId;
use creel_common::problem::{Code, Problem};
use creel_common::server::{Query, bearer_token, path_parameter, plain_text};
use creel_common::wire::{Health, LogsQuery};

use crate::agent::Agent;
use crate::heartbeat::Link;
use crate::layout::Layout;
use crate::logs;

#[derive(Clone)]
struct Node {
    link: Arc<Link>,
    agent: Arc<Agent>,
    layout: Layout,
}

pub fn router(link: Arc<Link>, agent: Arc<Agent>, layout: Layout) -> Router {
    Router::new()
        .route("/healthz", get(async || Json(Health { ok: true })))
        .route("/readyz", get(readyz))
        .route("/v1/containers/{id}/logs", get(container_logs))
        .with_state(Node { link, agent, layout })
}

/// The container in the path of a call that came from the resource manager.
struct Authorised(ContainerId);

impl FromRequestParts<Node> for Authorised {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, node: &Node) -> Result<Self, Problem> {
        if !node.link.is_rm_token(bearer_token(&parts.headers)?) {
            return Err(Problem::new(
                Code::Unauthenticated,
                "a node answers only the resource manager; send this call there",
            ));
        }
        path_parameter(parts, "id").await.map(Self)
    }
}

async fn readyz(State(node): State<Node>) -> Result<Json<Health>, Problem> {
    let not_joined =
        || Problem::new(Code::Unavailable, "this node has not yet joined a resource manager");
    node.link.has_joined().then_some(Json(Health { ok: true })).ok_or_else(not_joined)
}

async fn container_logs(
    State(node): State<Node>,
    Authorised(id): Authorised,
    Query(query): Query<LogsQuery>,
) -> Result<Response, Problem> {
    let log_dir = node.layout.log_dir(id);
    let pieces =
        logs::read(&log_dir, &query, move || node.agent.is_running(id)).await.map_err(|error| {
            match error.kind() {
                std::io::ErrorKind::NotFound => {
                    Problem::not_found(format_args!("log of {id} on this node"))
                }
                _ => Problem::new(Code::Internal, format!("cannot read the log of {id}: {error}")),
            }
        })?;
    Ok(plain_text(axum::body::Body::from_stream(pieces)))
}
