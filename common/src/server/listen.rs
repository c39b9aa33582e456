//! Listening for HTTP, plain or in TLS.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::{HeaderName, HeaderValue, Method, Request, Uri};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tower::ServiceExt;
use uuid::Uuid;

use super::connections::{ActiveCall, Connection, Connections, SocketAddrs};
use super::token_share::{Buffered, Shares, acquire_permit};
use super::upgrade::OpenStream;
use super::{Tls, presented_token};
use crate::text::problem::{Code, Problem};
use crate::text::quoted;

/// Thousands of nodes reconnect at once after a restart, which the default of 128 would drop.
const BACKLOG: u32 = 4096;
const DEFAULT_MAX_CONNECTIONS: u64 = 65_536;
const MAX_YARN_CONNECTIONS: u64 = 16_384;
const MAX_HEAD_BYTES: usize = 64 << 10;
const LARGE_REPLY_BYTES: u64 = 256 << 10;
const TIME_FOR_FIRST_CALL: Duration = Duration::from_secs(30);
const TIME_FOR_NEXT_CALL: Duration = Duration::from_secs(600);
const TIME_TO_BE_REFUSED: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(20);
const TIME_BETWEEN_NOTES: Duration = Duration::from_secs(10);
const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const FIRST_BYTE_OF_TLS: u8 = 0x16;

/// A bound socket, not yet serving.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    max_connections: usize,
    tls: Option<Tls>,
}

type ConnectionTask = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Takes the connections that begin with a certain byte, before HTTP or TLS would.
pub struct OtherProtocol {
    pub first_byte: u8,
    pub serve_connection: Box<dyn Fn(TcpStream, Connection) -> ConnectionTask + Send + Sync>,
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
        Self::bind_for(host_and_port, wanted, "--listen").await
    }

    /// The port of `--yarn-listen`, if given, with half of the open files that the main one leaves.
    pub async fn bind_for_yarn(host_and_port: Option<&str>) -> Result<Option<Self>> {
        let Some(host_and_port) = host_and_port else { return Ok(None) };
        let most = (getrlimit(Resource::RLIMIT_NOFILE)?.0 / 8).min(MAX_YARN_CONNECTIONS);
        let listener = Self::bind_for(host_and_port, most, "--yarn-listen").await?;
        tracing::info!("listening for YARN's RPC on {}", listener.address);
        Ok(Some(listener))
    }

    async fn bind_for(host_and_port: &str, wanted: u64, flag: &str) -> Result<Self> {
        let bind = async {
            let addresses = tokio::net::lookup_host(host_and_port).await?;
            let address =
                addresses.min_by_key(SocketAddr::is_ipv6).context("the name has no address")?;
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = socket.listen(BACKLOG)?;
            let address = socket.local_addr()?;
            anyhow::Ok(Self { socket, address, max_connections: wanted as usize, tls: None })
        };
        bind.await.with_context(|| {
            format!("cannot listen on {host_and_port}; choose another HOST:PORT with {flag}")
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }

    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme(), self.address)
    }

    pub fn is_loopback(&self) -> bool {
        self.address.ip().to_canonical().is_loopback()
    }

    pub fn set_tls(&mut self, tls: Option<Tls>) {
        self.tls = tls;
    }

    /// Serves `routes` for ever. Every reply has an `x-request-id`, and every error is a problem.
    pub async fn serve(self, routes: Router) -> Result<()> {
        self.serve_with(routes, Vec::new()).await
    }

    pub async fn serve_with(self, routes: Router, others: Vec<OtherProtocol>) -> Result<()> {
        let others = Some(Arc::<[_]>::from(others)).filter(|all| !all.is_empty());
        let routes = routes
            .fallback(async |uri: Uri| {
                Problem::not_found(format_args!("route {}", quoted(uri.path())))
            })
            .method_not_allowed_fallback(async |method: Method| {
                Problem::new(Code::MethodNotAllowed, format!("this route does not take {method}"))
            })
            .with_state(());
        let server = Arc::new(Server {
            routes,
            connections: Connections::new(self.max_connections),
            shares: Shares::default(),
            noted_clear_text: Mutex::default(),
        });
        loop {
            // An error is a peer that has gone, or a lack of descriptors, and both pass.
            let Ok((socket, peer)) = self.socket.accept().await else {
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                continue;
            };
            let _ = socket.set_nodelay(true);
            let local = socket.local_addr().unwrap_or(self.address);
            let admitted = server.connections.admit(SocketAddrs { peer, local });
            match (admitted, others.clone(), self.tls.clone()) {
                (Some(it), None, Some(tls)) => {
                    tokio::spawn(server.clone().serve_tls(socket, it, tls))
                }
                (Some(it), None, None) => tokio::spawn(server.clone().serve_http(socket, it)),
                (Some(it), Some(others), tls) => {
                    tokio::spawn(server.clone().dispatch(socket, it, others, tls))
                }
                (None, None, None) => tokio::spawn(refuse(socket, full(self.max_connections))),
                // Its client would not understand a plain refusal, and tries again after a close.
                (None, ..) => continue,
            };
        }
    }
}

struct Server {
    routes: Router,
    connections: Arc<Connections>,
    shares: Shares,
    noted_clear_text: Mutex<Option<Instant>>,
}

impl Server {
    async fn dispatch(
        self: Arc<Self>,
        socket: TcpStream,
        connection: Connection,
        others: Arc<[OtherProtocol]>,
        tls: Option<Tls>,
    ) {
        let Some(first) = in_time(&connection, first_byte(&socket)).await else { return };
        match (others.iter().find(|it| it.first_byte == first), tls) {
            (Some(other), _) => (other.serve_connection)(socket, connection).await,
            (None, Some(tls)) => self.serve_tls(socket, connection, tls).await,
            (None, None) => self.serve_http(socket, connection).await,
        }
    }

    async fn serve_tls(self: Arc<Self>, socket: TcpStream, connection: Connection, tls: Tls) {
        let Some(first) = in_time(&connection, first_byte(&socket)).await else { return };
        if first != FIRST_BYTE_OF_TLS && tls.is_optional {
            self.note_clear_text(&socket);
            return self.serve_http(socket, connection).await;
        }
        if first != FIRST_BYTE_OF_TLS {
            let detail = "this port speaks TLS; begin its URL with https://";
            return refuse(socket, Problem::new(Code::TlsRequired, detail)).await;
        }
        match in_time(&connection, Box::pin(tls.accept(socket))).await {
            Some(Ok(stream)) => self.serve_http(Box::new(stream), connection).await,
            Some(Err(error)) => tracing::debug!("a TLS handshake failed: {error}"),
            None => {}
        }
    }

    /// Shows the operator who has yet to move to TLS.
    fn note_clear_text(&self, socket: &TcpStream) {
        let mut last = self.noted_clear_text.lock();
        if last.is_none_or(|last| last.elapsed() >= TIME_BETWEEN_NOTES)
            && let Ok(peer) = socket.peer_addr()
        {
            *last = Some(Instant::now());
            tracing::warn!("{} still connects in clear text", peer.ip());
        }
    }

    async fn serve_http(
        self: Arc<Self>,
        socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        connection: Connection,
    ) {
        let (connection, has_called) = (Arc::new(connection), AtomicBool::new(false));
        let service = service_fn(|mut request: Request<Incoming>| {
            request.extensions_mut().insert(connection.ends);
            has_called.store(true, Relaxed);
            // Boxed, so that a connection with no call costs little.
            Box::pin(self.clone().handle(request, connection.clone(), connection.begin_call()))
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
            _ = http.serve_connection(TokioIo::new(socket), service).with_upgrades() => {}
            () = never_calls => {}
            () = connection.evicted() => {}
        }
    }

    async fn handle(
        self: Arc<Self>,
        request: Request<Incoming>,
        connection: Arc<Connection>,
        active: ActiveCall,
    ) -> Result<Response, Infallible> {
        // Callers with no token have one share among them, which a probe of health does not wait for.
        let is_probe = || matches!(request.uri().path(), "/healthz" | "/readyz");
        let token =
            presented_token(request.headers()).or_else(|| (!is_probe()).then_some("".into()));
        let entered = token
            .map(|token| self.shares.enter(&token, &connection.last_share, self.connections.limit));
        let slot = match entered.transpose() {
            Ok(slot) => slot,
            Err(problem) => return Ok(early_refusal(&request, problem)),
        };
        // Pinned here, or each future that it passed through would keep room for a copy.
        let call = pin!(async {
            // One with a body takes its permit when that has arrived.
            if request.body().is_end_stream() {
                acquire_permit(0).await;
            }
            let id = request_id(&request);
            let mut response = self.routes.clone().oneshot(request).await?;
            response.headers_mut().insert(REQUEST_ID, id);
            Ok::<_, Infallible>(counted_until_sent(response).await)
        });
        let response = match &slot {
            Some(slot) => slot.run(call).await?,
            None => call.await?,
        };
        if let Some(OpenStream(counted)) = response.extensions().get() {
            let _ = counted.set((connection, active, slot));
            return Ok(response);
        }
        if response.body().size_hint().exact().is_some() {
            return Ok(response);
        }
        // A call whose reply comes in pieces is in progress until the last.
        let held = (active, slot);
        Ok(response.map(|body| Body::new(body.map_frame(move |frame| (frame, &held).0))))
    }
}

async fn first_byte(socket: &TcpStream) -> u8 {
    let mut first = [0];
    let _ = socket.peek(&mut first).await;
    first[0]
}

/// `None` if the peer is too slow over this step towards its first call, or its place is needed.
async fn in_time<T>(connection: &Connection, step: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        done = tokio::time::timeout(TIME_FOR_FIRST_CALL, step) => done.ok(),
        () = connection.evicted() => None,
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
    let bytes = body.collect().await.unwrap_or_default().to_bytes();
    let mut buffered = Buffered::new();
    // The work is done, so it is the token's next call that is refused.
    let _ = buffered.add(bytes.len());
    Response::from_parts(parts, Bytes::from_owner(Unsent(bytes, buffered)).into())
}

/// The caller's own, or a new one. That need not be hard to guess, so it does without a system call.
fn request_id(request: &Request<Incoming>) -> HeaderValue {
    request.headers().get(REQUEST_ID).cloned().unwrap_or_else(|| {
        let id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_ne_bytes()).into_uuid();
        let text = id.hyphenated().encode_lower(&mut Uuid::encode_buffer()).parse();
        text.expect("a UUID is ASCII")
    })
}

fn early_refusal(request: &Request<Incoming>, problem: Problem) -> Response {
    ([(REQUEST_ID, request_id(request))], problem).into_response()
}

fn full(limit: usize) -> Problem {
    let detail = format!(
        "the limit is {limit} connections (--max-connections), and all are in use; try again shortly"
    );
    Problem::new(Code::Unavailable, detail)
}

async fn refuse(socket: TcpStream, problem: Problem) {
    let service = service_fn(|request| {
        std::future::ready(Ok::<_, Infallible>(early_refusal(&request, problem.clone())))
    });
    let refusal =
        http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
    let _ = tokio::time::timeout(TIME_TO_BE_REFUSED, refusal).await;
}
