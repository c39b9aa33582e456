//! The pulling side of OCI's distribution protocol, for one repository and one login.
//!
//! It follows redirects itself, so that each hop is checked and no credential goes to another host.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use creel_common::credentials::Secret;
use creel_common::launch::{Digest, ImageRef, RegistryLogin};
use creel_common::text::quoted;
use parking_lot::Mutex;
use reqwest::header::{ACCEPT, CONTENT_TYPE, LOCATION, RANGE, USER_AGENT, WWW_AUTHENTICATE};
use reqwest::redirect::Policy;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;
use sha2::{Digest as _, Sha256};
use tokio::sync::{OnceCell, mpsc};
use url::Host;

use super::challenge::Challenge;
use super::manifest::{Contents, Descriptor, Manifest};
use crate::files::fetcher::{Fetcher, cause_alone, with_timeouts};

const DOCKER_HUB_HOST: &str = "registry-1.docker.io";
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const MAX_DOCUMENT_BYTES: usize = 4 << 20;
const MAX_NESTED_INDEXES: usize = 4;
const MAX_REDIRECTS: usize = 10;
/// Before each further try, when the registry is busy or a download breaks off.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(4)];

pub struct Registry {
    pub fetcher: Fetcher,
    image: ImageRef,
    login: Option<RegistryLogin>,
    /// For plain HTTP, for HTTPS on loopback, and for the rest. Loading authorities takes milliseconds.
    clients: [OnceCell<Client>; 3],
    /// Once it has answered.
    base: OnceCell<Url>,
    credential: Mutex<Credential>,
}

#[derive(Clone)]
enum Credential {
    None,
    Login,
    Token(Secret),
}

impl Registry {
    pub fn new(image: ImageRef, login: Option<RegistryLogin>, fetcher: Fetcher) -> Self {
        let (clients, base) = Default::default();
        Self { fetcher, image, login, clients, base, credential: Mutex::new(Credential::None) }
    }

    /// Whether the node's own authorities have vouched for who answers, so that no user can pose as it.
    pub fn is_authentic(&self) -> bool {
        self.base.get().is_some_and(|url| url.scheme() == "https")
            && !self.fetcher.has_own_authorities()
    }

    /// Whether its user has chosen the way there, and so how slow that is.
    pub fn has_own_proxy(&self) -> bool {
        self.fetcher.has_own_proxy()
    }

    /// What its tag stands for now.
    pub async fn resolve_tag(self: Arc<Self>) -> Result<Digest> {
        let path = format!("manifests/{}", self.image.tag().unwrap_or_default());
        // Docker Hub does not count this against its limit on pulls.
        let head = self.request(Method::HEAD, &path, 0).await?;
        let said =
            head.headers().get("docker-content-digest").filter(|_| head.status().is_success());
        match said.and_then(|digest| digest.to_str().ok()?.parse().ok()) {
            Some(digest) => Ok(digest),
            None => Ok(digest_of(&read_small(self.get(&path, 0).await?).await?)),
        }
    }

    pub async fn contents(self: Arc<Self>, digest: Digest) -> Result<Contents> {
        let mut next = digest.clone();
        for _ in 0..=MAX_NESTED_INDEXES {
            match Manifest::parse(&self.document("manifests", &next).await?)? {
                Manifest::Index(entry) => next = entry.digest,
                Manifest::Image { config, layers } => {
                    let config = self.document("blobs", &config.digest).await;
                    return Contents::new(digest, layers, &config.context("its configuration")?);
                }
            }
        }
        bail!("its indexes are nested more than {MAX_NESTED_INDEXES} deep")
    }

    /// Whether it would hand this login that blob, from this repository.
    pub async fn offers(self: Arc<Self>, blob: Digest) -> Result<bool> {
        Ok(self.request(Method::HEAD, &format!("blobs/{blob}"), 0).await?.status().is_success())
    }

    /// Sends the blob's pieces, and then `None` if they were the right ones.
    ///
    /// It goes on when nobody reads them, since a wrong digest is the better explanation of a bad tar.
    pub async fn download(
        self: Arc<Self>,
        blob: Descriptor,
        pieces: mpsc::Sender<Option<Bytes>>,
        received: Arc<AtomicU64>,
    ) -> Result<()> {
        let (path, size) = (format!("blobs/{}", blob.digest), blob.size);
        let (mut hasher, mut count, mut pauses) = (Sha256::new(), 0, PAUSES.into_iter());
        let mut response = self.get(&path, 0).await?;
        loop {
            match response.chunk().await {
                Ok(None) => break,
                Ok(Some(piece)) => {
                    count += piece.len() as u64;
                    ensure!(
                        count <= size,
                        "it is longer than the {size} bytes that its manifest says"
                    );
                    hasher.update(&piece);
                    received.store(count, Relaxed);
                    let _ = pieces.send(Some(piece)).await;
                }
                Err(error) => {
                    let broke = cause_alone(error).context("its download broke off");
                    let Some(pause) = pauses.next() else { return Err(broke) };
                    tokio::time::sleep(pause).await;
                    response = self.get(&path, count).await?;
                    if count > 0 && response.status() != StatusCode::PARTIAL_CONTENT {
                        return Err(broke);
                    }
                }
            }
        }
        check(&Digest::from_sha256(hasher.finalize().into()), &blob.digest)?;
        ensure!(count == size, "it has {count} bytes, and its manifest says {size}");
        let _ = pieces.send(None).await;
        Ok(())
    }

    async fn document(&self, kind: &str, digest: &Digest) -> Result<Vec<u8>> {
        let bytes = read_small(self.get(&format!("{kind}/{digest}"), 0).await?).await?;
        check(&digest_of(&bytes), digest).map(|()| bytes)
    }

    async fn get(&self, path: &str, offset: u64) -> Result<Response> {
        let response = self.request(Method::GET, path, offset).await?;
        if response.status().is_success() {
            Ok(response)
        } else {
            Err(self.refusal(response).await)
        }
    }

    /// It signs in if it is asked to, which happens again when a token expires.
    async fn request(&self, method: Method, path: &str, offset: u64) -> Result<Response> {
        let base = self.base.get_or_try_init(|| self.find_base()).await?;
        let url = base.join(&format!("{}/{path}", self.image.repository()))?;
        let (mut has_signed_in, mut pauses) = (false, PAUSES.into_iter());
        loop {
            let credential = self.credential.lock().clone();
            let prepare = |mut request: RequestBuilder, is_same_host| {
                if path.starts_with("manifests/") {
                    request = request.header(ACCEPT, MANIFEST_TYPES);
                }
                if offset > 0 {
                    request = request.header(RANGE, format!("bytes={offset}-"));
                }
                match &credential {
                    Credential::Login if is_same_host => self.with_login(request),
                    Credential::Token(token) if is_same_host => request.bearer_auth(token.expose()),
                    _ => request,
                }
            };
            let response = self.follow(method.clone(), &url, prepare).await?;
            let (status, is_own) = (response.status(), response.url().origin() == url.origin());
            if status == StatusCode::UNAUTHORIZED && is_own && !has_signed_in {
                self.sign_in(&response).await?;
                has_signed_in = true;
            } else if matches!(status.as_u16(), 429 | 502..=504)
                && let Some(pause) = pauses.next()
            {
                tokio::time::sleep(pause).await;
            } else {
                return Ok(response);
            }
        }
    }

    /// A registry on loopback may speak plain HTTP or HTTPS, and any other only HTTPS.
    async fn find_base(&self) -> Result<Url> {
        let host = match self.image.registry() {
            ImageRef::DOCKER_HUB => DOCKER_HUB_HOST,
            other => other,
        };
        let [plain, secure] = ["http", "https"].map(|it| Url::parse(&format!("{it}://{host}/v2/")));
        let (plain, secure) = (plain?, secure?);
        if !is_loopback(&plain) {
            return Ok(secure);
        }
        let answer = self.client(&plain).await?.get(plain.clone()).send().await;
        // That is how a server tells a plain call that it speaks TLS.
        let is_plain = answer.is_ok_and(|it| it.status() != StatusCode::BAD_REQUEST);
        Ok(if is_plain { plain } else { secure })
    }

    async fn sign_in(&self, refusal: &Response) -> Result<()> {
        let headers = refusal.headers().get_all(WWW_AUTHENTICATE).into_iter();
        let credential = match Challenge::choose(headers.filter_map(|it| it.to_str().ok())) {
            Some(Challenge::Bearer { realm, service }) => {
                Credential::Token(self.token(&realm, service.as_deref()).await?)
            }
            Some(Challenge::Basic) => Credential::Login,
            None => Credential::None,
        };
        *self.credential.lock() = credential;
        Ok(())
    }

    async fn token(&self, realm: &str, service: Option<&str>) -> Result<Secret> {
        let mut url = Url::parse(realm).context("the registry names no URL for its tokens")?;
        let scope = format!("repository:{}:pull", self.image.repository());
        let fields = [("scope", &*scope)].into_iter().chain(service.map(|it| ("service", it)));
        let refresh = self.login.as_ref().filter(|it| it.username == RegistryLogin::REFRESH_TOKEN);
        let response = if let Some(RegistryLogin { password, .. }) = refresh {
            let grant = [("grant_type", "refresh_token"), ("client_id", "creel")];
            let fields = fields.chain(grant).chain([("refresh_token", password.expose())]);
            let form =
                url::form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
            let prepare = |request: RequestBuilder, is_same_host| {
                let request = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded");
                if is_same_host { request.body(form.clone()) } else { request }
            };
            self.follow(Method::POST, &url, prepare).await?
        } else {
            url.query_pairs_mut().extend_pairs(fields);
            let prepare = |request, is_same_host| {
                if is_same_host { self.with_login(request) } else { request }
            };
            self.follow(Method::GET, &url, prepare).await?
        };
        if !response.status().is_success() {
            return Err(self.refusal(response).await);
        }
        let reply: Value = serde_json::from_slice(&read_small(response).await?).unwrap_or_default();
        let mut tokens = ["token", "access_token"].into_iter().filter_map(|it| reply[it].as_str());
        tokens.find_map(|it| it.parse().ok()).context("the registry's token service gave no token")
    }

    fn with_login(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.login {
            Some(login) => request.basic_auth(&login.username, Some(login.password.expose())),
            None => request,
        }
    }

    /// `prepare` is told whether a hop has the scheme, the host and the port of the first.
    async fn follow(
        &self,
        method: Method,
        first: &Url,
        prepare: impl Fn(RequestBuilder, bool) -> RequestBuilder,
    ) -> Result<Response> {
        const AGENT: &str = concat!("creel/", env!("CARGO_PKG_VERSION"));
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            check_scheme(&url, self.base.get().is_some_and(is_loopback))?;
            let request = self.client(&url).await?.request(method.clone(), url.clone());
            let request =
                prepare(request.header(USER_AGENT, AGENT), url.origin() == first.origin());
            let response = request.send().await.map_err(cause_alone);
            let response = response.with_context(|| format!("cannot reach {}", origin(&url)))?;
            let location = response.headers().get(LOCATION).and_then(|it| it.to_str().ok());
            match location.filter(|_| response.status().is_redirection()) {
                Some(next) => url = url.join(next).context("it was redirected to no URL")?,
                None => return Ok(response),
            }
        }
        bail!("it was redirected more than {MAX_REDIRECTS} times")
    }

    /// A proxy would see what is sent in the clear, and has a loopback of its own.
    async fn client(&self, url: &Url) -> Result<&Client> {
        let [plain, direct, any] = &self.clients;
        if url.scheme() == "http" {
            let builder = || with_timeouts(creel_client::http::plain()).redirect(Policy::none());
            plain.get_or_try_init(async || builder().build().map_err(cause_alone)).await
        } else if is_loopback(url) {
            direct.get_or_try_init(async || self.fetcher.direct_client(Policy::none)).await
        } else {
            any.get_or_try_init(async || self.fetcher.client(Policy::none)).await
        }
    }

    async fn refusal(&self, response: Response) -> anyhow::Error {
        let (status, host) = (response.status(), origin(response.url()));
        let body = read_small(response).await.unwrap_or_default();
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        // Diagnostics are shown to viewers, and a server may repeat what it was sent.
        let is_secret =
            |text: &&str| self.login.as_ref().is_some_and(|it| text.contains(it.password.expose()));
        let said = body["errors"][0]["message"].as_str().filter(|text| !is_secret(text));
        let said = said.map(|text| format!(", {}", quoted(text))).unwrap_or_default();
        let advice = match (status.as_u16(), &self.login) {
            (401 | 403, None) => {
                "; check the name, and for a private image run `docker login` first"
            }
            (401 | 403, Some(_)) => {
                "; check the name, and that your login may pull it; `creel secret list` shows the logins that are kept"
            }
            (404, _) => "; it has no such image, so check the name and the tag",
            _ => "",
        };
        anyhow!("{host} answered {status}{said}{advice}")
    }
}

pub fn digest_of(bytes: &[u8]) -> Digest {
    Digest::from_sha256(Sha256::digest(bytes).into())
}

fn check(actual: &Digest, expected: &Digest) -> Result<()> {
    ensure!(actual == expected, "digest mismatch: the registry sent {actual} for {expected}");
    Ok(())
}

async fn read_small(mut response: Response) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(piece) = response.chunk().await.map_err(cause_alone)? {
        bytes.extend_from_slice(&piece);
        let limit = MAX_DOCUMENT_BYTES >> 20;
        ensure!(
            bytes.len() <= MAX_DOCUMENT_BYTES,
            "the registry sent a document of over {limit} MiB"
        );
    }
    Ok(bytes)
}

/// A registry elsewhere may not send the node to its own plain services either.
fn check_scheme(url: &Url, is_registry_local: bool) -> Result<()> {
    let is_plain_allowed = url.scheme() == "http" && is_registry_local && is_loopback(url);
    ensure!(
        url.scheme() == "https" || is_plain_allowed,
        "the registry points to {}, and plain HTTP is only for a registry on loopback",
        origin(url)
    );
    Ok(())
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// The rest of a URL may be a secret.
fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_only_from_loopback_to_loopback() {
        for (url, is_registry_local, is_allowed) in [
            ("https://storage.example.org/a", false, true),
            ("http://localhost:5000/a", true, true),
            ("http://127.0.0.2/a", true, true),
            ("http://[::1]:5000/a", true, true),
            ("http://127.0.0.1/a", false, false),
            ("http://storage.example.org/a", true, false),
            ("http://localhost.example.org/a", true, false),
            ("file:///etc/passwd", true, false),
        ] {
            let checked = check_scheme(&url.parse().unwrap(), is_registry_local);
            assert_eq!(checked.is_ok(), is_allowed, "{url}");
        }
    }
}
