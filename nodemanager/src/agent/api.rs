//! The node manager's own API. Only the resource manager may call it about containers; users go through that.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use axum::response::{Redirect, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use creel_common::ids::ContainerId;
use creel_common::problem::{Code, Problem};
use creel_common::server::{
    Body, Query, RawBody, Upgrade, bearer_token, log_file, log_reply, path_parameter,
    release_permit,
};
use creel_common::wire::{
    ExecQuery, ForwardQuery, Health, LogFile, LogState, LogsQuery, MAX_STDIN_BYTES, SignalCall,
    StdinQuery, StdinTaken, StreamLogQuery,
};

use super::heartbeat::RmConnection;
use super::{Agent, sessions};
use crate::storage::layout::Layout;
use crate::supervisor::Markers;
use crate::supervisor::control::{Command, Exec, Reply, Stream, Unsupported};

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
        .route("/v1/containers/{id}/logs/files", get(log_files))
        .route("/v1/containers/{id}/logs/stream", get(stream_log))
        .route("/v1/containers/{id}/exec", get(exec))
        .route("/v1/containers/{id}/forward", get(forward))
        .route("/v1/containers/{id}/stdin", post(write_stdin))
        .route("/v1/containers/{id}/signal", post(signal))
        .route("/ws/v1/node/containers/{*rest}", get(send_on))
        .route("/ws/v1/node/containerlogs/{*rest}", get(send_on))
        .route("/node/containerlogs/{*rest}", get(log_page))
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

async fn log_files(
    State(node): State<Node>,
    Authorised(id): Authorised,
) -> Result<Json<Vec<LogFile>>, Problem> {
    let listed =
        tokio::task::spawn_blocking(move || log_file::list(&node.layout.log_dir(id))).await;
    let gone = |_| Problem::not_found(format_args!("logs of {id} on this node"));
    listed.map_err(Problem::internal)?.map(Json).map_err(gone)
}

/// YARN's routes for a node's logs. Only the resource manager knows who may read them.
async fn send_on(State(node): State<Node>, uri: Uri) -> Redirect {
    Redirect::temporary(&format!("{}{uri}", node.rm.origin()))
}

/// What Spark and MapReduce link to: `CONTAINER/USER`, and perhaps a file.
async fn log_page(State(node): State<Node>, uri: Uri) -> Result<Redirect, Problem> {
    let mut parts = uri.path().splitn(6, '/').skip(3);
    let id: Option<ContainerId> = parts.next().and_then(|it| it.parse().ok());
    let id = id.ok_or_else(|| Problem::not_found("such container"))?;
    let file = parts
        .nth(1)
        .map(|it| it.trim_end_matches('/'))
        .filter(|it| !it.is_empty())
        .unwrap_or("stdout");
    Ok(Redirect::temporary(&format!(
        "{}/#/apps/{}?logs={id}&stream={file}",
        node.rm.origin(),
        id.app
    )))
}

async fn stream_log(
    State(node): State<Node>,
    Authorised(id): Authorised,
    Query(query): Query<StreamLogQuery>,
    upgrade: Upgrade,
) -> Result<Response, Problem> {
    let (_, stream) = call_supervisor(&node, id, Command::StreamLog(query)).await?;
    // The resource manager checks the user's token.
    Ok(upgrade.relay(stream.socket, || true))
}

async fn exec(
    State(node): State<Node>,
    Authorised(id): Authorised,
    Query(query): Query<ExecQuery>,
    upgrade: Upgrade,
) -> Result<Response, Problem> {
    let exec = Exec { command: query.words()?, terminal: query.terminal, term: query.term };
    let session = match call_supervisor(&node, id, Command::Exec(exec)).await? {
        (Reply::NotStarted { code, why }, _) => sessions::not_started(code, why),
        (_, stream) => sessions::exec(stream).map_err(Problem::internal)?,
    };
    Ok(upgrade.relay(session, || true))
}

async fn forward(
    State(node): State<Node>,
    Authorised(id): Authorised,
    Query(ForwardQuery { port }): Query<ForwardQuery>,
    upgrade: Upgrade,
) -> Result<Response, Problem> {
    const PORTS_SHOWN: usize = 20;
    release_permit();
    let all = node
        .agent
        .listeners(id)
        .await
        .map_err(Problem::internal)?
        .ok_or_else(|| not_running(id))?;
    let Some(address) = all.iter().find(|address| address.port() == port) else {
        let ports = BTreeSet::from_iter(all.iter().map(|address| address.port()));
        let others = Vec::from_iter(ports.iter().take(PORTS_SHOWN).map(u16::to_string)).join(", ");
        let hint = if others.is_empty() {
            "any port yet".to_owned()
        } else {
            format!("{port}, only on {others}")
        };
        return Err(Problem::invalid_parameter("port", format!("{id} does not listen on {hint}")));
    };
    let connection = tokio::net::TcpStream::connect(address).await;
    let refused = |error| {
        Problem::new(Code::Unavailable, format!("cannot connect to port {port} of {id}: {error}"))
    };
    Ok(upgrade.relay(sessions::forward(connection.map_err(refused)?), || true))
}

/// It waits a moment for the container to read, and then says how far that has got.
async fn write_stdin(
    State(node): State<Node>,
    Authorised(id): Authorised,
    Query(query): Query<StdinQuery>,
    body: RawBody<MAX_STDIN_BYTES>,
) -> Result<Json<StdinTaken>, Problem> {
    const PIECE_BYTES: usize = 128 << 10;
    const TIME_TO_READ: Duration = Duration::from_secs(5);
    let (bytes, began) = (body.read().await?, Instant::now());
    let (mut sent, mut pause) = (0, Duration::from_millis(1));
    loop {
        let piece = &bytes[sent..bytes.len().min(sent + PIECE_BYTES)];
        let at = StdinQuery {
            offset: query.offset.saturating_add(sent as u64),
            end: query.end && sent + piece.len() == bytes.len(),
        };
        let command = Command::Stdin { at, base64: BASE64.encode(piece) };
        let (Reply::Taken(taken), _) = call_supervisor(&node, id, command).await? else {
            return Err(not_running(id));
        };
        let Some(had) = taken.offset.checked_sub(query.offset) else { return Ok(Json(taken)) };
        let is_full = had < (sent + piece.len()) as u64;
        if taken.closed
            || had >= bytes.len() as u64 && (at.end || !query.end)
            || began.elapsed() > TIME_TO_READ
        {
            return Ok(Json(taken));
        }
        sent = had.min(bytes.len() as u64) as usize;
        if is_full {
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(50));
        }
    }
}

async fn call_supervisor(
    node: &Node,
    id: ContainerId,
    command: Command,
) -> Result<(Reply, Stream), Problem> {
    // A supervisor that is slow to answer must not hold up calls about other containers.
    release_permit();
    let answer = node.agent.call(id, command).await.map_err(|error| {
        let code = if error.is::<Unsupported>() { Code::Unsupported } else { Code::Unavailable };
        Problem::new(code, format!("cannot open a stream to {id}: {error:#}"))
    })?;
    answer.filter(|(reply, _)| *reply != Reply::NotRunning).ok_or_else(|| not_running(id))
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
