//! Sends a call, and reads its reply or its problem.

use std::time::Duration;

use bytes::Bytes;
use creel_common::credentials::Secret;
use creel_common::wire::{LogState, Page, Paged, ProblemDocument};
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;

use crate::error::{Error, root_cause};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a reply may take, beyond any time that the call asks to wait.
pub(crate) const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

/// One resource manager, and one token. Clones share their connections.
#[derive(Debug, Clone)]
pub struct Client {
    http: reqwest::Client,
    base: Url,
    token: Secret,
}

impl Client {
    /// `url` is `http://HOST:PORT`, or just `HOST:PORT`.
    pub fn new(url: &str, token: Secret) -> Result<Self, Error> {
        let bad_url = |cause: String| Error::BadUrl { url: format!("{url:?}"), cause };
        let whole = if url.contains("://") {
            url.trim().to_owned()
        } else {
            format!("http://{}", url.trim())
        };
        let base = Url::parse(&whole).map_err(|error| bad_url(error.to_string()))?;
        if base.scheme() != "http" {
            return Err(bad_url("this version speaks only http".to_owned()));
        }
        let http = crate::http::plain().connect_timeout(CONNECT_TIMEOUT).build();
        Ok(Self { http: http.map_err(|error| bad_url(root_cause(&error)))?, base, token })
    }

    /// The same resource manager and connections, as someone else.
    pub fn with_token(&self, token: Secret) -> Self {
        Self { token, ..self.clone() }
    }

    /// `SCHEME://HOST:PORT`.
    pub fn origin(&self) -> String {
        self.base.origin().ascii_serialization()
    }

    /// A call to `/v1/` and `segments`, each of which is escaped.
    pub(crate) fn request(&self, method: Method, segments: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().push("v1").extend(segments);
        }
        self.http.request(method, url).bearer_auth(self.token.expose())
    }

    pub(crate) async fn reply<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
    ) -> Result<T, Error> {
        self.reply_within(REPLY_TIMEOUT, request).await
    }

    pub(crate) async fn reply_within<T: DeserializeOwned>(
        &self,
        timeout: Duration,
        request: RequestBuilder,
    ) -> Result<T, Error> {
        self.parse(self.send(request.timeout(timeout)).await?).await
    }

    /// The response, if it is a success.
    pub(crate) async fn send(&self, request: RequestBuilder) -> Result<Response, Error> {
        let response = request.send().await.map_err(|error| self.no_reply(&error))?;
        if response.status().is_success() {
            return Ok(response);
        }
        let document: ProblemDocument = self.parse(response).await?;
        Err(Error::Refused { status: document.status, problem: document.into() })
    }

    async fn parse<T: DeserializeOwned>(&self, response: Response) -> Result<T, Error> {
        let status = response.status().as_u16();
        let body = response.bytes().await.map_err(|error| self.no_reply(&error))?;
        serde_json::from_slice(&body).map_err(|error| Error::BadReply {
            url: self.origin(),
            status,
            cause: error.to_string(),
        })
    }

    fn no_reply(&self, error: &reqwest::Error) -> Error {
        Error::NoReply { url: self.origin(), cause: root_cause(error) }
    }
}

/// A container's output, as it arrives.
pub struct Log {
    pub(crate) client: Client,
    pub(crate) response: Response,
}

impl Log {
    /// As it was when the reply began.
    pub fn state(&self) -> LogState {
        let header = self.response.headers().get(LogState::HEADER);
        header.and_then(|state| state.to_str().ok()?.parse().ok()).unwrap_or(LogState::Unknown)
    }

    /// `None` at the end.
    pub async fn next_piece(&mut self) -> Result<Option<Bytes>, Error> {
        self.response.chunk().await.map_err(|error| self.client.no_reply(&error))
    }

    /// All of it, in memory.
    pub async fn bytes(self) -> Result<Bytes, Error> {
        self.response.bytes().await.map_err(|error| self.client.no_reply(&error))
    }
}

/// A copy of the database, as it arrives.
pub struct Backup(pub(crate) Log);

impl Backup {
    /// `None` at the end. One that is cut short gives an error.
    pub async fn next_piece(&mut self) -> Result<Option<Bytes>, Error> {
        self.0.next_piece().await
    }
}

/// Every item of a list, from as many pages as it has.
pub async fn all_pages<Q: Paged, T>(
    mut query: Q,
    fetch: impl AsyncFn(&Q) -> Result<Page<T>, Error>,
) -> Result<Vec<T>, Error> {
    let mut items = Vec::new();
    loop {
        let page = fetch(&query).await?;
        items.extend(page.items);
        match page.next {
            Some(next) => query.set_after(next),
            None => return Ok(items),
        }
    }
}
