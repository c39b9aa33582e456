//! One connection, for one route. The generator shares its cores with what it measures, so it does without the
//! client crate's pool and URLs, unless it needs that crate's TLS.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use creel_client::Client;
use creel_common::credentials::Secret;
use creel_common::wire::ProblemDocument;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, Connection, SendRequest};
use hyper::header::{AUTHORIZATION, HOST, HeaderValue};
use hyper::{Method, Request, Uri};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use tokio::net::TcpStream;

const TIME_TO_REPLY: Duration = Duration::from_secs(60);

pub struct RouteConnection {
    transport: Transport,
    path: Uri,
    authorization: HeaderValue,
}

enum Transport {
    Plain {
        sender: SendRequest<Full<Bytes>>,
        connection: Box<Connection<TokioIo<TcpStream>, Full<Bytes>>>,
        host: HeaderValue,
    },
    Tls(Client),
}

impl RouteConnection {
    /// Connects to the resource manager of `client`.
    pub async fn open(client: &Client, path: &str, token: &Secret) -> Result<Self> {
        let transport =
            if client.has_tls() { Transport::Tls(client.clone()) } else { connect(client).await? };
        let authorization = format!("Bearer {}", token.expose()).parse()?;
        Ok(Self { transport, path: path.parse()?, authorization })
    }

    pub async fn get(&mut self) -> Result<Bytes> {
        self.call(Method::GET, Bytes::new()).await
    }

    pub async fn post(&mut self, body: &impl Serialize) -> Result<Bytes> {
        self.call(Method::POST, serde_json::to_vec(body)?.into()).await
    }

    /// Returns the refusal, if there is one.
    pub async fn try_post(&mut self, json: Vec<u8>) -> Result<Option<ProblemDocument>> {
        Ok(self.try_call(Method::POST, json.into()).await?.err())
    }

    /// A refusal is an error.
    async fn call(&mut self, method: Method, body: Bytes) -> Result<Bytes> {
        let reply = self.try_call(method, body).await?;
        reply.map_err(|problem| anyhow!("{} was refused: {}", self.path, problem.detail))
    }

    async fn try_call(
        &mut self,
        method: Method,
        body: Bytes,
    ) -> Result<Result<Bytes, ProblemDocument>> {
        let Self { transport, path, authorization } = self;
        let (status, body) = match transport {
            Transport::Tls(client) => {
                let request = client.http().request(method, format!("{}{path}", client.origin()));
                let request = request.header(AUTHORIZATION, &*authorization).body(body);
                let response = request.timeout(TIME_TO_REPLY).send().await?;
                (response.status(), response.bytes().await?)
            }
            Transport::Plain { sender, connection, host } => {
                let request = Request::builder().method(method).uri(path.clone());
                let request = request.header(HOST, &*host).header(AUTHORIZATION, &*authorization);
                let reply = async {
                    sender.ready().await?;
                    let response = sender.send_request(request.body(Full::new(body))?).await?;
                    anyhow::Ok((response.status(), response.collect().await?.to_bytes()))
                };
                tokio::select! {
                    biased;
                    reply = reply => reply?,
                    _ = connection => bail!("the resource manager closed the connection of {path}"),
                    () = tokio::time::sleep(TIME_TO_REPLY) => bail!("{path} got no reply"),
                }
            }
        };
        Ok(if status.is_success() { Ok(body) } else { Err(serde_json::from_slice(&body)?) })
    }
}

async fn connect(client: &Client) -> Result<Transport> {
    let origin: Uri = client.origin().parse()?;
    let host = origin.host().context("the URL has no host")?;
    let address = format!("{host}:{}", origin.port_u16().unwrap_or(80));
    let socket = TcpStream::connect(&address).await;
    let socket = socket.with_context(|| format!("cannot connect to {address}"))?;
    socket.set_nodelay(true)?;
    let (sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
    Ok(Transport::Plain { sender, connection: connection.into(), host: address.parse()? })
}
