//! Listening for HTTP.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::{HeaderName, Method, Request, Uri};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::resource::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tower::{ServiceBuilder, ServiceExt};
use tower_http::request_id::{
    MakeRequestId, MakeRequestUuid, PropagateRequestIdLayer, RequestId, SetRequestIdLayer,
};

use super::bearer_token;
use super::connections::{Busy, Connection, Connections};
use super::turns::{Buffered, Shares, take_turn};
use crate::problem::{Code, Problem};
use crate::text::quoted;

/// Thousands of nodes reconnect at once after a restart, which the default of 128 would drop.
const BACKLOG: u32 = 4096;
const DEFAULT_MAX_CONNECTIONS: u64 = 65_536;
const MAX_HEAD_BYTES: usize = 64 << 10;
const LARGE_REPLY_BYTES: u64 = 256 << 10;
const TIME_FOR_FIRST_CALL: Duration = Duration::from_secs(30);
const TIME_FOR_NEXT_CALL: Duration = Duration::from_secs(600);
const TIME_TO_BE_REFUSED: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(20);

/// A bound socket, not yet serving.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    max_connections: usize,
}

impl Listener {
    /// Binds `HOST:PORT`. Port 0 picks a free one.
    pub async fn bind(host_and_port: &str, max_connections: Option<u64>) -> Result<Self> {
        // The rest are for files, and for the calls that it makes itself.
        let most = getrlimit(Resource::RLIMIT_NOFILE)?.0 / 4 * 3;
        let wanted = max_connections.unwrap_or(most.min(DEFAULT_MAX_CONNECTIONS));
        ensure!(
            wanted <= most,
            "the limit on open files allows {most} connections; raise it, or lower --max-connections"
        );
        let bind = async {
            let addresses = tokio::net::lookup_host(host_and_port).await?;
            let address =
                addresses.min_by_key(SocketAddr::is_ipv6).context("the name has no address")?;
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = socket.listen(BACKLOG)?;
            anyhow::Ok(Self {
                address: socket.local_addr()?,
                socket,
                max_connections: wanted as usize,
            })
        };
        bind.await.with_context(|| {
            format!("cannot listen on {host_and_port}; choose another HOST:PORT with --listen")
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves `routes` for ever. Every reply has an `x-request-id`, and every error is a problem.
    pub async fn serve(self, routes: Router) -> Result<()> {
        let request_ids = ServiceBuilder::new()
            .layer(SetRequestIdLayer::x_request_id(MakeRequestUuid))
            .layer(PropagateRequestIdLayer::x_request_id());
        let routes = routes
            .fallback(async |uri: Uri| {
                Problem::not_found(format_args!("route {}", quoted(uri.path())))
            })
            .method_not_allowed_fallback(async |method: Method| {
                Problem::new(Code::MethodNotAllowed, format!("this route does not take {method}"))
            })
            .layer(request_ids)
            .with_state(());
        let server = Arc::new(Server {
            routes,
            connections: Connections::new(self.max_connections),
            shares: Shares::default(),
        });
        loop {
            // An error is a peer that has gone, or a lack of descriptors, and both pass.
            let Ok((socket, _)) = self.socket.accept().await else {
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                continue;
            };
            let _ = socket.set_nodelay(true);
            match server.connections.admit() {
                Some(connection) => tokio::spawn(server.clone().converse(socket, connection)),
                None => tokio::spawn(refuse(socket, self.max_connections)),
            };
        }
    }
}

struct Server {
    routes: Router,
    connections: Arc<Connections>,
    shares: Shares,
}

impl Server {
    async fn converse(self: Arc<Self>, socket: TcpStream, connection: Connection) {
        let has_called = AtomicBool::new(false);
        let service = service_fn(|request| {
            has_called.store(true, Relaxed);
            // Boxed, so that a connection with no call costs little.
            Box::pin(self.clone().answer(request, connection.begin_call()))
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(TIME_FOR_NEXT_CALL)
            .max_header_size(MAX_HEAD_BYTES);
        let never_calls = async {
            tokio::time::sleep(TIME_FOR_FIRST_CALL).await;
            if has_called.load(Relaxed) {
                std::future::pending().await
            }
        };
        tokio::select! {
            _ = http.serve_connection(TokioIo::new(socket), service) => {}
            () = never_calls => {}
            () = connection.evicted() => {}
        }
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        busy: Busy,
    ) -> Result<Response, Infallible> {
        let token = bearer_token(request.headers()).ok();
        let place =
            match token.map(|token| self.shares.enter(token, self.connections.limit)).transpose() {
                Ok(place) => place,
                Err(problem) => return Ok(early_refusal(&request, problem)),
            };
        // Pinned here, or each future that it passed through would keep room for a copy.
        let call = pin!(async {
            // One with a body takes its turn when that has arrived.
            if request.body().is_end_stream() {
                take_turn(0).await;
            }
            Ok::<_, Infallible>(
                counted_until_sent(self.routes.clone().oneshot(request).await?).await,
            )
        });
        let response = match &place {
            Some(place) => place.run(call).await?,
            None => call.await?,
        };
        if response.body().size_hint().exact().is_some() {
            return Ok(response);
        }
        // A call whose reply is a stream is in progress until that ends.
        let held = (busy, place);
        Ok(response.map(|body| Body::new(body.map_frame(move |frame| (frame, &held).0))))
    }
}

/// A large reply counts against its token for as long as the caller has not read it.
async fn counted_until_sent(response: Response) -> Response {
    struct Unsent(Bytes, #[expect(dead_code, reason = "it counts until it is dropped")] Buffered);
    impl AsRef<[u8]> for Unsent {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    if response.body().size_hint().exact().is_none_or(|bytes| bytes < LARGE_REPLY_BYTES) {
        return response;
    }
    let (parts, body) = response.into_parts();
    let (bytes, mut buffered) =
        (body.collect().await.unwrap_or_default().to_bytes(), Buffered::new());
    // The work is done, so it is the token's next call that is refused.
    let _ = buffered.add(bytes.len());
    Response::from_parts(parts, Bytes::from_owner(Unsent(bytes, buffered)).into())
}

/// A call that never reaches the routes gets its request ID here.
fn early_refusal(request: &Request<Incoming>, problem: Problem) -> Response {
    let name = HeaderName::from_static("x-request-id");
    let new_id = || MakeRequestUuid.make_request_id(request).map(RequestId::into_header_value);
    let id = request.headers().get(&name).cloned().or_else(new_id);
    (id.map(|id| [(name, id)]), problem).into_response()
}

async fn refuse(socket: TcpStream, limit: usize) {
    let service = service_fn(async |request| {
        let detail = format!(
            "the limit is {limit} connections (--max-connections), and all are in use; try again shortly"
        );
        Ok::<_, Infallible>(early_refusal(&request, Problem::new(Code::Unavailable, detail)))
    });
    let refusal =
        http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
    let _ = tokio::time::timeout(TIME_TO_BE_REFUSED, refusal).await;
}
