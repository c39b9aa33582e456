//! Runs a session over a socket, one call at a time.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use creel_common::credentials::Secret;
use creel_common::server::{Connection, OtherProtocol, SocketAddrs};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};

use crate::exception::Exception;
use crate::session::{Call, Identity, PREAMBLE_BYTES, Security, Session, Step};

const TIME_TO_SIGN_IN: Duration = Duration::from_secs(10);
/// To send a whole frame, or to read a reply. A client closes an idle connection much sooner.
const TIME_FOR_NEXT_FRAME: Duration = Duration::from_secs(60);
const TIME_TO_HEAR_REFUSAL: Duration = Duration::from_secs(2);

pub struct Peer {
    pub identity: Identity,
    pub address: SocketAddr,
    /// Where it reached this server.
    pub local_address: SocketAddr,
}

impl Peer {
    pub fn ends(&self) -> SocketAddrs {
        SocketAddrs { peer: self.address, local: self.local_address }
    }
}

/// What a daemon serves.
pub trait Protocols: Send + Sync + 'static {
    /// What the token with this identifier has as its password, if it was ever issued.
    fn password(&self, identifier: &str) -> Result<Secret, Exception>;
    fn admit(&self, peer: &Peer, protocol: &str) -> Result<(), Exception>;
    fn answer(
        &self,
        peer: &Peer,
        call: Call<'_>,
    ) -> impl Future<Output = Result<Vec<u8>, Exception>> + Send;
}

/// For a listener that also speaks HTTP, whose methods never begin in lower case.
pub fn serve(protocols: impl Protocols, security: Security) -> OtherProtocol {
    let protocols = Arc::new(protocols);
    let serve_connection =
        move |socket, connection| -> std::pin::Pin<Box<dyn Future<Output = ()> + Send>> {
            let (protocols, security) = (protocols.clone(), security.clone());
            Box::pin(async move {
                drop(serve_connection(socket, connection, &*protocols, security).await)
            })
        };
    OtherProtocol { first_byte: b'h', serve_connection: Box::new(serve_connection) }
}

enum End {
    Broken,
    Refused(Exception),
}

impl From<io::Error> for End {
    fn from(_: io::Error) -> Self {
        Self::Broken
    }
}

impl From<tokio::time::error::Elapsed> for End {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::Broken
    }
}

impl From<Exception> for End {
    fn from(exception: Exception) -> Self {
        Self::Refused(exception)
    }
}

async fn serve_connection(
    mut socket: TcpStream,
    connection: Connection,
    protocols: &impl Protocols,
    security: Security,
) -> io::Result<()> {
    let mut session = Session::new(Secret::generate()?.expose().to_owned(), security);
    let identity = Identity::Claimed(String::new());
    let mut peer =
        Peer { identity, address: socket.peer_addr()?, local_address: socket.local_addr()? };
    let end = tokio::select! {
        Err(end) = take_calls(&mut socket, &mut session, &mut peer, &connection, protocols) => end,
        () = connection.evicted() => End::Broken,
    };
    let End::Refused(exception) = end else { return Ok(()) };
    tracing::debug!(peer = %peer.address, cause = ?exception.message, "an RPC connection is refused");
    // Closing with input unread would reset the connection, and the client would retry and never see this.
    let fatal_reply = async {
        socket.write_all(&session.fatal_reply(exception)).await?;
        socket.shutdown().await?;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
    };
    timeout(TIME_TO_HEAR_REFUSAL, fatal_reply).await?.map(drop)
}

async fn take_calls(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    session: &mut Session,
    peer: &mut Peer,
    connection: &Connection,
    protocols: &impl Protocols,
) -> Result<std::convert::Infallible, End> {
    let (signed_in_by, mut preamble) = (Instant::now() + TIME_TO_SIGN_IN, [0; PREAMBLE_BYTES]);
    timeout_at(signed_in_by, socket.read_exact(&mut preamble)).await??;
    session.on_preamble(preamble)?;
    loop {
        let deadline =
            if session.is_open() { Instant::now() + TIME_FOR_NEXT_FRAME } else { signed_in_by };
        let frame = timeout_at(deadline, read_frame(socket, session)).await??;
        let (reply, _busy) = match session.on_frame(&frame, |it| protocols.password(it))? {
            Step::Nothing => continue,
            Step::Admit(identity, protocol) => {
                peer.identity = identity;
                protocols.admit(peer, &protocol)?;
                // `yarn rmadmin` can show no token, and what it sends here never leaves the machine.
                if peer.address.ip() != peer.local_address.ip() {
                    session.check_protection()?;
                }
                continue;
            }
            Step::Send(reply) => (reply, None),
            Step::Call(call) => {
                let busy = connection.begin_call();
                // Callers with no token have one share among them, whoever they claim to be.
                let token = match &peer.identity {
                    Identity::Token(it) | Identity::Kerberos { principal: it, .. } => it,
                    Identity::Claimed(_) => "",
                };
                // Boxed, since it has room for every method.
                let answer = Box::pin(protocols.answer(peer, call));
                let answered = connection.within_share(token, frame.len(), answer).await;
                (session.reply(answered.unwrap_or_else(|problem| Err(problem.into()))), Some(busy))
            }
        };
        timeout(TIME_FOR_NEXT_FRAME, socket.write_all(&reply)).await??;
    }
}

/// Its memory grows only as its bytes arrive.
async fn read_frame(
    socket: &mut (impl AsyncRead + Unpin),
    session: &mut Session,
) -> Result<Vec<u8>, End> {
    loop {
        if let Some(frame) = session.next_unwrapped()? {
            return Ok(frame);
        }
        let prefix = socket.read_u32().await?.to_be_bytes();
        let (length, mut frame) = (session.length(prefix)?, Vec::new());
        if (&mut *socket).take(length as u64).read_to_end(&mut frame).await? < length {
            return Err(End::Broken);
        }
        if let Some(frame) = session.on_received(frame)? {
            return Ok(frame);
        }
    }
}
