//! Relays a master's own web pages, as YARN's proxy does. Spark shows them only to this machine.
//!
//! A page is its user's code. A browser is sent to the port of `--yarn-listen` for it, away from
//! the dashboard and its token, and there each page is in a sandbox.

mod sandbox;
mod sockets;
mod target;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{
    ACCEPT, ACCEPT_LANGUAGE, AUTHORIZATION, CACHE_CONTROL, CONTENT_DISPOSITION,
    CONTENT_SECURITY_POLICY, CONTENT_TYPE, COOKIE, HOST, LOCATION, WWW_AUTHENTICATE,
};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use creel_common::ids::AppId;
use creel_common::problem::{Code, Problem};
use creel_common::server::{SocketAddrs, check_room_to_stream, presented_token, release_permit};
use creel_common::wire::Whoami;
use creel_rm::service::access::{AppMaster, Caller, Right};
use creel_rm::service::{Ports, Service};
use creel_scheduler::AppRecord;
use futures_util::stream;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Url;
pub use sockets::account_of;

use super::notes;

const TIMEOUT: Duration = Duration::from_secs(30);
const PATHS: &str = "/proxy/{*rest}";
const NOT_IN_COOKIE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// For the port of `--yarn-listen`.
pub fn router() -> Router<Arc<Service>> {
    let sandboxed = async |service: State<Arc<Service>>, uri: Uri, headers: HeaderMap| {
        ([(CONTENT_SECURITY_POLICY, sandbox::POLICY)], page(&service, uri, headers, true).await)
    };
    Router::new()
        .route(PATHS, get(sandboxed))
        .route(sandbox::PATHS, get(with_pass).options(async || sandbox::HEADERS))
}

/// For the main port. A program that sends its token is answered there, with scripts turned off.
pub fn main_port_router() -> Router<Arc<Service>> {
    let enter = async |service: State<Arc<Service>>, uri: Uri, headers: HeaderMap| {
        if let Some(port) = service.ports.yarn.filter(|_| !headers.contains_key(AUTHORIZATION)) {
            return redirect(&format!(
                "{}://{}:{port}{uri}",
                service.ports.yarn_scheme(),
                host(&headers)
            ));
        }
        let answer = page(&service, uri, headers, false).await;
        ([(CONTENT_SECURITY_POLICY, "sandbox")], answer).into_response()
    };
    Router::new().route(PATHS, get(enter))
}

/// For a master that names its page over HTTP.
pub async fn note_account(
    service: &Service,
    master: AppMaster,
    ends: SocketAddrs,
) -> Result<(), Problem> {
    let account = account_of(ends).await.unwrap_or_default();
    let session = service.master_session(master).await?;
    let app = session.attempt.app;
    session.write(move |it| notes::keep(it, app, notes::REGISTERED_AS, account)).await?
}

fn redirect(url: &str) -> Response {
    Redirect::temporary(url).into_response()
}

fn host(headers: &HeaderMap) -> String {
    let authority = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    authority.as_ref().map_or("localhost", Authority::host).to_owned()
}

async fn page(
    service: &Service,
    uri: Uri,
    headers: HeaderMap,
    has_scripts: bool,
) -> Result<Response, Problem> {
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    let path = uri.path().strip_prefix("/proxy/").unwrap_or_default();
    // This is where a master sends those who come to it directly.
    if let Some(rest) = path.strip_prefix("redirect/") {
        return Ok(redirect(&format!("/proxy/{rest}{query}")));
    }
    let Some((app, rest)) = path.split_once('/') else {
        return Ok(redirect(&format!("/proxy/{path}/{query}")));
    };
    let app = app_id(app)?;
    let signed_in = async {
        let token = presented_token(&headers).ok_or_else(|| {
            Problem::new(Code::Unauthenticated, "give a Creel token as the password, with any name")
        })?;
        Ok::<_, Problem>((service.authenticate(&token).await?, token))
    };
    let (caller, token) = match signed_in.await {
        Err(problem) if problem.code == Code::Unauthenticated => {
            let challenge = [(WWW_AUTHENTICATE, format!("Basic realm=\"{app}\""))];
            return Ok((challenge, problem).into_response());
        }
        result => result?,
    };
    let request =
        PageRequest { app, base: format!("/proxy/{app}"), path: rest, query: uri.query() };
    let response = relay(service, caller, request, &headers).await?;
    let needs_pass = has_scripts && sandbox::is_document(&headers, &response);
    match sandbox::pass(service, app, &token).filter(|_| needs_pass) {
        Some(pass) => sandbox::fit(response, uri.path(), app, &pass).await,
        None => Ok(response),
    }
}

/// What a page's own scripts ask for.
async fn with_pass(
    service: State<Arc<Service>>,
    uri: Uri,
    headers: HeaderMap,
) -> impl IntoResponse {
    let answer = async {
        let mut parts = uri.path().splitn(5, '/').skip(2);
        let [pass, app, path] = [(); 3].map(|()| parts.next().unwrap_or_default());
        let app = app_id(app)?;
        let caller = sandbox::holder_of(&service, app, pass)?;
        let request = PageRequest { app, base: sandbox::base(app, pass), path, query: uri.query() };
        relay(&service, caller, request, &headers).await
    };
    (sandbox::HEADERS, answer.await)
}

fn app_id(text: &str) -> Result<AppId, Problem> {
    text.parse().map_err(|error| Problem::new(Code::NotFound, format!("{error}")))
}

struct PageRequest<'a> {
    app: AppId,
    /// The path that stands for the master's home page.
    base: String,
    path: &'a str,
    query: Option<&'a str>,
}

async fn relay(
    service: &Service,
    caller: Caller,
    PageRequest { app, base, path, query }: PageRequest<'_>,
    headers: &HeaderMap,
) -> Result<Response, Problem> {
    // Such a page shows the environment, and can kill work.
    service.app_manager(caller.clone(), Ok(app)).await?;
    let user = Whoami::of(caller.clone())?.user.map(|user| user.to_string()).unwrap_or_default();
    let (record, _) = service.app_record(service.app_reader(caller, Ok(app)).await?).await?;
    let home = record.tracking_url.as_deref().and_then(|url| Url::parse(url).ok());
    let Some(home) = home.filter(|_| !record.state.has_ended()) else {
        let Ports { scheme, http, .. } = service.ports;
        let own = format!("{scheme}://{}:{http}/cluster/app/{app}", host(headers));
        return Ok(redirect(record.notes.get(notes::HISTORY).unwrap_or(&own)));
    };
    let mut url = home.clone();
    if !path.is_empty() {
        url.set_path(&format!("{}/{path}", home.path().trim_end_matches('/')));
    }
    url.set_query(query.or(home.query()));

    check_room_to_stream()?;
    release_permit();
    let sent = send(service, &record, url, only(headers, &[ACCEPT, ACCEPT_LANGUAGE]), &user).await;
    let response = sent.map_err(|cause| {
        let detail = format!("the page of {app} cannot be had: {}", cause.root_cause());
        Problem::new(Code::NodeUnreachable, detail)
    })?;
    let mut kept = only(response.headers(), &[CONTENT_TYPE, CONTENT_DISPOSITION, CACHE_CONTROL]);
    kept.extend(location(&response, &home, app, &base).map(|value| (LOCATION, value)));
    let status = response.status();
    let pieces = stream::try_unfold(response, async |mut response| {
        Ok::<_, reqwest::Error>(response.chunk().await?.map(|bytes| (bytes, response)))
    });
    Ok((status, kept, Body::from_stream(pieces)).into_response())
}

fn only(headers: &HeaderMap, names: &[HeaderName]) -> HeaderMap {
    names.iter().filter_map(|name| Some((name.clone(), headers.get(name)?.clone()))).collect()
}

/// A redirection to another of the master's pages stays behind the proxy.
fn location(
    response: &reqwest::Response,
    home: &Url,
    app: AppId,
    base: &str,
) -> Option<HeaderValue> {
    let target = response.url().join(response.headers().get(LOCATION)?.to_str().ok()?).ok()?;
    let own = home.origin().ascii_serialization() + home.path().trim_end_matches('/');
    let target = match target.as_str().strip_prefix(&own).filter(|rest| rest.starts_with('/')) {
        Some(rest) if rest.starts_with("/proxy/") => {
            rest.replacen(&format!("/proxy/{app}"), base, 1)
        }
        Some(rest) => format!("{base}{rest}"),
        None => target.into(),
    };
    target.try_into().ok()
}

async fn send(
    service: &Service,
    record: &AppRecord,
    url: Url,
    headers: HeaderMap,
    user: &str,
) -> anyhow::Result<reqwest::Response> {
    let address = target::address_of(service, record, &url).await?;
    let builder = match url.scheme() {
        "https" => creel_client::http::with_system_roots().no_proxy(),
        _ => creel_client::http::plain(),
    };
    // Pinned, so that a second look-up cannot lead elsewhere.
    let builder = builder.resolve(url.host_str().unwrap_or_default(), address);
    let builder = builder.redirect(reqwest::redirect::Policy::none());
    let client = builder.connect_timeout(TIMEOUT).read_timeout(TIMEOUT).build()?;
    let cookie = format!("proxy-user={}", utf8_percent_encode(user, NOT_IN_COOKIE));
    Ok(client.get(url).headers(headers).header(COOKIE, cookie).send().await?)
}
