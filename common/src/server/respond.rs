//! Replies: JSON, problems and logs.

use axum::body::Body;
use axum::http::header::{
    CONTENT_TYPE, RETRY_AFTER, UPGRADE, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::text::problem::{Code, Problem};
use crate::wire::{LogState, ProblemDocument, STREAM_PROTOCOL};

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        ProblemDocument::from(self).into_response()
    }
}

impl IntoResponse for ProblemDocument {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
        match self.code {
            Code::Unauthenticated | Code::NodeRemoved => {
                headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
            }
            Code::Unavailable | Code::NotLeader => {
                headers.insert(RETRY_AFTER, HeaderValue::from_static("1"))
            }
            Code::UpgradeRequired => {
                headers.insert(UPGRADE, HeaderValue::from_static(STREAM_PROTOCOL))
            }
            _ => None,
        };
        (status, headers, axum::Json(self)).into_response()
    }
}

/// For replies that are many or large. It writes to a `Vec` of about `bytes`, which is quicker than `axum::Json`.
pub fn json_reply(body: &impl Serialize, bytes: usize) -> Result<Response, Problem> {
    let mut json = Vec::with_capacity(bytes);
    serde_json::to_writer(&mut json, body).map_err(Problem::internal)?;
    Ok(written_json(json))
}

pub fn written_json(json: impl Into<Body>) -> Response {
    let mut response = Response::new(json.into());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// A container's output, which no browser may take for a page.
pub fn log_reply(state: LogState, body: Body) -> Response {
    let headers =
        [(CONTENT_TYPE, "text/plain; charset=utf-8"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (headers, [(LogState::HEADER, state.as_str())], body).into_response()
}
