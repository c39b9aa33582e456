//! Reads the parts of an HTTP call. Whatever is wrong with one becomes a problem document.

use std::borrow::Cow;
use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use axum::RequestPartsExt;
use axum::extract::{FromRequest, FromRequestParts, RawPathParams, Request};
use axum::http::HeaderMap;
use axum::http::header::{AUTHORIZATION, CONTENT_LENGTH};
use axum::http::request::Parts;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;

use super::Allowance;
use super::token_share::{Buffered, acquire_permit};
use crate::text::input::{explain, parse_json, parse_json_until};
use crate::text::problem::{Code, Problem};

pub const MAX_BODY_BYTES: usize = 16 << 20;
const TIME_FOR_BODY: Duration = Duration::from_secs(60);
/// Parsing more than this would keep other connections waiting, and could pass its [`Allowance`].
const MOST_BYTES_PARSED_IN_PLACE: usize = 128 << 10;
/// A caller that has sent this much is believed about the rest.
const BYTES_BEFORE_RESERVING: usize = 1 << 20;

/// A JSON body, whatever its `Content-Type` says.
pub struct Body<T>(pub T);

impl<S: Sync, T: DeserializeOwned + Send + 'static> FromRequest<S> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self, Problem> {
        MeteredBody::from_request(request, state).await.map(|body| Self(body.value))
    }
}

/// The same, for a call that builds much from it.
pub struct MeteredBody<T> {
    pub value: T,
    /// See [`Allowance::room_to_act`].
    pub room: usize,
}

impl<S: Sync, T: DeserializeOwned + Send + 'static> FromRequest<S> for MeteredBody<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let too_large = || {
            let detail =
                format!("a body must arrive whole, and be at most {} MiB", MAX_BODY_BYTES >> 20);
            Problem::new(Code::BodyTooLarge, detail)
        };
        let header = request.headers().get(CONTENT_LENGTH);
        let declared = header.and_then(|length| length.to_str().ok()?.parse().ok());
        if declared.is_some_and(|bytes: usize| bytes > MAX_BODY_BYTES) {
            return Err(too_large());
        }
        let (mut pieces, mut buffered) = (request.into_body().into_data_stream(), Buffered::new());
        let read = async {
            let mut bytes = Vec::new();
            while let Some(piece) = pieces.next().await {
                let piece = piece.ok().filter(|piece| bytes.len() + piece.len() <= MAX_BODY_BYTES);
                let piece = piece.ok_or_else(too_large)?;
                buffered.add(piece.len())?;
                if bytes.len() >= BYTES_BEFORE_RESERVING {
                    bytes.reserve_exact(
                        declared.unwrap_or(MAX_BODY_BYTES).saturating_sub(bytes.len()),
                    );
                }
                bytes.extend_from_slice(&piece);
            }
            Ok::<_, Problem>(bytes)
        };
        let too_slow = |_| {
            let detail = format!("a body must arrive within {}s", TIME_FOR_BODY.as_secs());
            Problem::new(Code::BodyTooSlow, detail)
        };
        let bytes = tokio::time::timeout(TIME_FOR_BODY, read).await.map_err(too_slow)??;
        acquire_permit(bytes.len()).await;
        if bytes.len() <= MOST_BYTES_PARSED_IN_PLACE {
            let allowance = Allowance::for_call_of(bytes.len());
            return parse_json(&bytes).map(|value| Self { value, room: allowance.room_to_act() });
        }
        let parsed = tokio::task::spawn_blocking(move || {
            let allowance = Allowance::for_call_of(bytes.len());
            parse_json_until(&bytes, &|| allowance.is_spent().then(|| allowance.refusal()))
                .map(|value| Self { value, room: allowance.room_to_act() })
        });
        parsed.await.map_err(Problem::internal)?
    }
}

/// A body of bytes, up to `MOST`, which has yet to be read.
pub struct RawBody<const MOST: usize> {
    body: axum::body::Body,
    /// What it says that it has, or else `MOST`.
    pub bytes: usize,
}

impl<S: Sync, const MOST: usize> FromRequest<S> for RawBody<MOST> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let body = request.into_body();
        let declared = axum::body::HttpBody::size_hint(&body).exact();
        let bytes = declared.map_or(MOST, |bytes| bytes as usize);
        if bytes > MOST { Err(Self::too_large()) } else { Ok(Self { body, bytes }) }
    }
}

static NEXT_PIECE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

impl<const MOST: usize> RawBody<MOST> {
    fn too_large() -> Problem {
        Problem::new(
            Code::BodyTooLarge,
            format!("this body must arrive whole, and be at most {MOST} bytes"),
        )
    }

    /// It may come slowly, as over a poor link, so long as it does not stop.
    pub async fn read(self) -> Result<axum::body::Bytes, Problem> {
        let (mut pieces, mut buffered) = (self.body.into_data_stream(), Buffered::new());
        buffered.add(self.bytes)?;
        let mut bytes = Vec::with_capacity(self.bytes);
        let too_slow = |_| {
            let detail = format!("no more of the body came for {}s", TIME_FOR_BODY.as_secs());
            Problem::new(Code::BodyTooSlow, detail)
        };
        while let Some(piece) =
            tokio::time::timeout(TIME_FOR_BODY, pieces.next()).await.map_err(too_slow)?
        {
            let piece = piece.ok().filter(|piece| bytes.len() + piece.len() <= MOST);
            bytes.extend_from_slice(&piece.ok_or_else(Self::too_large)?);
            // However many send at once, other tasks run between any two of their pieces.
            let _turn = NEXT_PIECE.lock().await;
            tokio::task::yield_now().await;
        }
        Ok(bytes.into())
    }
}

/// A query string.
pub struct Query<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        serde_path_to_error::deserialize(serde_urlencoded::Deserializer::new(pairs))
            .map(Self)
            .map_err(|error| {
                let problem = explain(&error.path().to_string(), &error.inner().to_string());
                Problem { code: Code::InvalidParameter, ..problem }
            })
    }
}

/// The part of the path that the route calls `name`.
pub async fn path_parameter<T: FromStr<Err: Display>>(
    parts: &mut Parts,
    name: &str,
) -> Result<T, Problem> {
    let invalid = |detail: String| Problem::invalid_parameter(name, detail);
    let values: RawPathParams =
        parts.extract().await.map_err(|error| invalid(format!("{error}")))?;
    let text = values.iter().find(|(key, _)| *key == name).map_or("", |(_, value)| value);
    text.parse().map_err(|error: T::Err| invalid(error.to_string()))
}

/// The token in `Authorization: Bearer TOKEN`.
pub fn bearer_token(headers: &HeaderMap) -> Result<&str, Problem> {
    let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    match header.and_then(|header| header.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(token.trim()),
        _ => Err(Problem::new(
            Code::Unauthenticated,
            "this route needs a token: send `Authorization: Bearer TOKEN`",
        )),
    }
}

/// A bearer token, or else the password of `Authorization: Basic`, whose user name means nothing.
pub fn presented_token(headers: &HeaderMap) -> Option<Cow<'_, str>> {
    let (scheme, value) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("basic") {
        let pair = String::from_utf8(BASE64.decode(value.trim()).ok()?).ok()?;
        return Some(pair.split_once(':')?.1.trim().to_owned().into());
    }
    bearer_token(headers).ok().map(Cow::from)
}
