//! The node manager's own API. Only the resource manager may call it about containers; users go through that.

use std::sync::Arc;

use axum::extract::{FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use creel_common::ids::ContainerId;
use creel_common::problem::{Code, Problem};
use creel_common::server::{
    Body, Query, Upgrade, bearer_token, log_file, log_reply, path_parameter, release_permit,
};
use creel_common::wire::{Health, LogState, LogsQuery, SignalCall, StreamLogQuery};

use super::Agent;
use super::heartbeat::RmConnection;
use crate::storage::layout::Layout;
use crate::supervisor::Markers;
use crate::supervisor::control::{Command, Unsupported};

#[derive(Clone)]
struct Node {
    rm: Arc<RmConnection>,
    agent: Arc<Agent>,
    layout: Layout,
}

pub fn router(rm: Arc<RmConnection>, agent: Arc<Agent>, layout: Layout) -> Router {
    Router::new()
        .route("/healthz", get(async || Json(Health { ok: true })))
        .route("/readyz", get(readyz))
        .route("/metrics", get(async |State(node): State<Node>| node.rm.scrape().await))
        .route("/v1/containers/{id}/logs", get(container_logs))
        .route("/v1/containers/{id}/logs/stream", get(stream_log))
        .route("/v1/containers/{id}/signal", post(signal))
        .with_state(Node { rm, agent, layout })
}

/// The container in the path of a call that came from the resource manager.
struct Authorised(ContainerId);

impl FromRequestParts<Node> for Authorised {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, node: &Node) -> Result<Self, Problem> {
        if !node.rm.is_rm_token(bearer_token(&parts.headers)?) {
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
    node.rm.has_joined().then_some(Json(Health { ok: true })).ok_or_else(not_joined)
}

async fn container_logs(
    State(node): State<Node>,
    Authorised(id): Authorised,
    Query(query): Query<LogsQuery>,
) -> Result<Response, Problem> {
    let log_dir = node.layout.log_dir(id);
    let was_silent = || {
        let markers = Markers::of(&node.layout, id).read();
        markers.is_ok_and(|it| it.exit.is_some_and(|exit| exit.was_silent()))
    };
    match log_file::read(log_dir, &query, move || node.agent.is_running(id)).await {
        Ok((state, pieces)) => Ok(log_reply(state, axum::body::Body::from_stream(pieces))),
        Err(_) if was_silent() => Ok(log_reply(LogState::Complete, axum::body::Body::empty())),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            Err(Problem::not_found(format_args!("log of {id} on this node")))
        }
        Err(error) => {
            Err(Problem::new(Code::Internal, format!("cannot read the log of {id}: {error}")))
        }
    }
}

async fn stream_log(
    State(node): State<Node>,
    Authorised(id): Authorised,
    Query(query): Query<StreamLogQuery>,
    upgrade: Upgrade,
) -> Result<Response, Problem> {
    relay_to_supervisor(&node, id, Command::StreamLog(query), upgrade).await
}

async fn relay_to_supervisor(
    node: &Node,
    id: ContainerId,
    command: Command,
    upgrade: Upgrade,
) -> Result<Response, Problem> {
    // A supervisor that is slow to answer must not hold up calls about other containers.
    release_permit();
    let stream = node.agent.open_stream(id, command).await.map_err(|error| {
        let code = if error.is::<Unsupported>() { Code::Unsupported } else { Code::Unavailable };
        Problem::new(code, format!("cannot open a stream to {id}: {error:#}"))
    })?;
    // The resource manager checks the user's token.
    Ok(upgrade.relay(stream.ok_or_else(|| not_running(id))?, || true))
}

async fn signal(
    State(node): State<Node>,
    Authorised(id): Authorised,
    Body(call): Body<SignalCall>,
) -> Result<StatusCode, Problem> {
    let is_sent = node.agent.signal(id, call).await;
    is_sent
        .map_err(|error| Problem::new(Code::Unavailable, format!("cannot signal {id}: {error:#}")))?
        .then_some(StatusCode::NO_CONTENT)
        .ok_or_else(|| not_running(id))
}

fn not_running(id: ContainerId) -> Problem {
    Problem::new(Code::NotRunning, format!("{id} has no process on its node"))
}
