//! SPNEGO. A ticket is exchanged for its user's token before any route sees the call.

use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use axum::{Extension, Json};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use creel_common::problem::{Code, Problem};
use creel_common::wire::IssuedToken;

use super::route::routes;
use super::{Reply, Route, State};

const SCHEME: &str = "Negotiate";

pub fn routes() -> Vec<Route> {
    routes![log_in]
}

/// Exchange a Kerberos ticket for a token
///
/// Send `Authorization: Negotiate`, as `curl --negotiate -u :` does. Every other route takes that too.
#[utoipa::path(post, path = "/v1/login", tag = "cluster",
    responses((status = 200, description = "A token of the ticket's user, which has between 3.5 and 7 days left.", body = IssuedToken)))]
async fn log_in(service: State, token: Option<Extension<IssuedToken>>) -> Reply<IssuedToken> {
    service.realm()?;
    let detail = "this route needs a Kerberos ticket: send `Authorization: Negotiate`";
    token.map(|it| Json(it.0)).ok_or_else(|| Problem::new(Code::Unauthenticated, detail))
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

pub async fn negotiate(
    service: State,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let headers = request.headers();
    let given = text(headers, AUTHORIZATION).and_then(|it| it.split_once(' '));
    let Some((_, ticket)) = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(SCHEME)) else {
        let is_anonymous = !headers.contains_key(AUTHORIZATION);
        let mut response = next.run(request).await;
        if is_anonymous && response.status() == StatusCode::UNAUTHORIZED {
            response.headers_mut().append(WWW_AUTHENTICATE, HeaderValue::from_static(SCHEME));
        }
        return Ok(response);
    };
    // A browser signs in by itself, for whichever site's page makes the call.
    let is_own = |origin: &str| origin.split_once("://").map(|it| it.1) == text(headers, HOST);
    if headers.contains_key(ORIGIN) && !text(headers, ORIGIN).is_some_and(is_own) {
        return Err(Problem::new(
            Code::Forbidden,
            "another site's page cannot sign in by Kerberos",
        ));
    }
    let ticket = BASE64.decode(ticket.trim());
    let ticket =
        ticket.map_err(|_| Problem::new(Code::Unauthenticated, "the ticket is not base64"))?;
    let (issued, proof) = service.negotiate(&ticket).await?;
    let header = |text: String| HeaderValue::try_from(text).map_err(Problem::internal);
    request
        .headers_mut()
        .insert(AUTHORIZATION, header(format!("Bearer {}", issued.token.expose()))?);
    request.extensions_mut().insert(issued);
    let mut response = next.run(request).await;
    if !proof.is_empty() {
        response
            .headers_mut()
            .insert(WWW_AUTHENTICATE, header(format!("{SCHEME} {}", BASE64.encode(proof)))?);
    }
    Ok(response)
}
