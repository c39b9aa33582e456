//! Relays a master's own web pages, as YARN's proxy does. Spark shows them only to this machine.
//!
//! A page is its user's code. A browser is sent to the port of `--yarn-listen` for it, where it is
//! of another origin than the dashboard and its token.

use std::net::{IpAddr, SocketAddr, UdpSocket};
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
use creel_common::server::{check_room_to_stream, end_turn, presented_token};
use creel_common::wire::Whoami;
use creel_scheduler::AppRecord;
use futures_util::stream;
use reqwest::Url;

use super::notes;
use super::terms::master_of;
use crate::service::Service;
use crate::service::access::{Reader, Right};

const TIMEOUT: Duration = Duration::from_secs(30);
const PATHS: &str = "/proxy/{*rest}";

/// For the port of `--yarn-listen`.
pub fn router() -> Router<Arc<Service>> {
    Router::new().route(PATHS, get(page))
}

/// For the main port. A program that sends its token is answered there, with scripts turned off.
pub fn doorway() -> Router<Arc<Service>> {
    let enter = async |service: State<Arc<Service>>, uri: Uri, headers: HeaderMap| match service
        .ports
        .yarn
        .filter(|_| !headers.contains_key(AUTHORIZATION))
    {
        Some(port) => redirect(&format!("http://{}:{port}{uri}", host(&headers))),
        None => ([(CONTENT_SECURITY_POLICY, "sandbox")], page(service, uri, headers).await)
            .into_response(),
    };
    Router::new().route(PATHS, get(enter))
}

fn redirect(url: &str) -> Response {
    Redirect::temporary(url).into_response()
}

fn host(headers: &HeaderMap) -> String {
    let authority = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    authority.as_ref().map_or("localhost", Authority::host).to_owned()
}

async fn page(
    service: State<Arc<Service>>,
    uri: Uri,
    headers: HeaderMap,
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
    let app: AppId =
        app.parse().map_err(|error| Problem::new(Code::NotFound, format!("{error}")))?;
    match relay(&service, app, rest, uri.query(), &headers).await {
        // A realm for each, so that a page's scripts reach only those that the browser has signed in to.
        Err(problem) if problem.code == Code::Unauthenticated => {
            Ok(([(WWW_AUTHENTICATE, format!("Basic realm=\"{app}\""))], problem).into_response())
        }
        result => result,
    }
}

async fn relay(
    service: &Service,
    app: AppId,
    path: &str,
    query: Option<&str>,
    headers: &HeaderMap,
) -> Result<Response, Problem> {
    let token = presented_token(headers).ok_or_else(|| {
        Problem::new(Code::Unauthenticated, "give a Creel token as the password, with any name")
    })?;
    let caller = service.authenticate(&token).await?;
    // Such a page shows the environment, and can kill work.
    service.app_manager(caller.clone(), Ok(app)).await?;
    let (record, _) = service.app_record(&Reader::of(caller.clone())?, app).await?;
    let home = record.tracking_url.as_deref().and_then(|url| Url::parse(url).ok());
    let Some(home) = home.filter(|_| !record.state.has_ended()) else {
        let own = format!(
            "{}://{}:{}/cluster/app/{app}",
            service.ports.scheme,
            host(headers),
            service.ports.http
        );
        return Ok(redirect(record.notes.get(notes::HISTORY).unwrap_or(&own)));
    };
    let mut url = home.clone();
    if !path.is_empty() {
        url.set_path(&format!("{}/{path}", home.path().trim_end_matches('/')));
    }
    url.set_query(query.or(home.query()));

    check_room_to_stream()?;
    end_turn();
    let user = Whoami::of(caller)?.user.map(|user| user.to_string()).unwrap_or_default();
    let sent = send(&record, url, only(headers, &[ACCEPT, ACCEPT_LANGUAGE]), &user).await;
    let response = sent.map_err(|cause| {
        Problem::new(
            Code::NodeUnreachable,
            format!("the page of {app} cannot be had: {}", cause.root_cause()),
        )
    })?;
    let mut kept = only(response.headers(), &[CONTENT_TYPE, CONTENT_DISPOSITION, CACHE_CONTROL]);
    kept.extend(location(&response, &home, app).map(|value| (LOCATION, value)));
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
fn location(response: &reqwest::Response, home: &Url, app: AppId) -> Option<HeaderValue> {
    let target = response.url().join(response.headers().get(LOCATION)?.to_str().ok()?).ok()?;
    let base = home.origin().ascii_serialization() + home.path().trim_end_matches('/');
    let target = match target.as_str().strip_prefix(&base).filter(|rest| rest.starts_with('/')) {
        Some(rest) if rest.starts_with("/proxy/") => rest.to_owned(),
        Some(rest) => format!("/proxy/{app}{rest}"),
        None => target.into(),
    };
    target.try_into().ok()
}

async fn send(
    record: &AppRecord,
    url: Url,
    headers: HeaderMap,
    user: &str,
) -> anyhow::Result<reqwest::Response> {
    let address = address_of(record, &url).await?;
    let builder = match url.scheme() {
        "https" => creel_client::http::with_system_roots().no_proxy(),
        _ => creel_client::http::plain(),
    };
    // Pinned, so that a second look-up cannot lead elsewhere.
    let builder = builder.resolve(url.host_str().unwrap_or_default(), address);
    let builder = builder.redirect(reqwest::redirect::Policy::none());
    let client = builder.connect_timeout(TIMEOUT).read_timeout(TIMEOUT).build()?;
    Ok(client.get(url).headers(headers).header(COOKIE, format!("proxy-user={user}")).send().await?)
}

async fn look_up(host: &str, port: u16) -> std::io::Result<Vec<SocketAddr>> {
    Ok(tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await?.collect())
}

/// A user must not have this daemon fetch from a machine on which they run nothing.
async fn address_of(record: &AppRecord, url: &Url) -> anyhow::Result<SocketAddr> {
    let seen = [notes::SUBMITTED_FROM, notes::REGISTERED_FROM].map(|name| record.notes.get(name));
    let mut own =
        Vec::from_iter(seen.into_iter().flatten().filter_map(|it| it.parse::<IpAddr>().ok()));
    if let Some(master) = master_of(record) {
        own.extend(look_up(master.address.as_str(), 0).await.iter().flatten().map(SocketAddr::ip));
    }
    let is_here = |ip: &IpAddr| !ip.is_multicast() && UdpSocket::bind((*ip, 0)).is_ok();
    let runs_here = own.iter().any(is_here);
    let host = url.host_str().unwrap_or_default();
    let addresses = look_up(host, url.port_or_known_default().unwrap_or(80)).await?;
    let allowed =
        addresses.into_iter().filter(|it| own.contains(&it.ip()) || runs_here && is_here(&it.ip()));
    allowed.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| {
        anyhow::anyhow!(
            "it is on {host}, and neither its master nor its submitter is known to run there"
        )
    })
}
