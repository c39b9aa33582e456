//! Listening for HTTP.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::{Method, Uri};
use axum::serve::ListenerExt;
use tokio::net::{TcpListener, TcpSocket};
use tower::ServiceBuilder;
use tower_http::request_id::{MakeRequestUuid, PropagateRequestIdLayer, SetRequestIdLayer};

use crate::problem::{Code, Problem};
use crate::text::quoted;

/// Thousands of nodes reconnect at once after a restart, which the default of 128 would drop.
const BACKLOG: u32 = 4096;

/// A bound socket, not yet serving.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
}

impl Listener {
    /// Binds `HOST:PORT`. Port 0 picks a free one.
    pub async fn bind(host_and_port: &str) -> Result<Self> {
        let bind = async {
            let addresses = tokio::net::lookup_host(host_and_port).await?;
            let address =
                addresses.min_by_key(SocketAddr::is_ipv6).context("the name has no address")?;
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = socket.listen(BACKLOG)?;
            anyhow::Ok(Self { address: socket.local_addr()?, socket })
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
            .layer(request_ids);
        let socket = self.socket.tap_io(|connection| {
            // Failure means that the peer has gone, which the first read will show.
            let _ = connection.set_nodelay(true);
        });
        axum::serve(socket, routes.into_make_service()).await.context("the HTTP server stopped")
    }
}
