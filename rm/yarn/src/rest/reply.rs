//! Replies and refusals in YARN's envelopes, as JSON or as XML.

use std::fmt::Write;

use axum::body::Body;
use axum::http::header::{ACCEPT, CONTENT_TYPE, LOCATION, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use creel_common::problem::{Code, Problem};
use creel_common::server::Streamed;
use creel_common::wire::ProblemDocument;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde_json::{Value, json};

const XML_HEAD: &str = r#"<?xml version="1.0" encoding="UTF-8"?>"#;

pub type Outcome = Result<Reply, Fault>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    Xml,
}

impl Format {
    pub fn wanted_by(headers: &HeaderMap) -> Self {
        let accept = headers.get(ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let is_xml = accept.contains("application/xml") && !accept.contains("json");
        if is_xml { Self::Xml } else { Self::Json }
    }

    fn respond(self, status: StatusCode, body: impl Into<Body>) -> Response {
        let kind = match self {
            Self::Xml => "application/xml;charset=utf-8",
            Self::Json => "application/json;charset=utf-8",
        };
        (status, [(CONTENT_TYPE, kind)], body.into()).into_response()
    }

    /// XML always has the element `root`. JSON has that key only if `is_wrapped`.
    fn document(self, root: &str, is_wrapped: bool, value: Value) -> String {
        match self {
            Self::Xml => {
                let mut text = XML_HEAD.to_owned();
                write_xml(&mut text, root, &value);
                text
            }
            Self::Json if is_wrapped => json!({root: value}).to_string(),
            Self::Json => value.to_string(),
        }
    }
}

/// An array is its element, repeated.
fn write_xml(text: &mut String, name: &str, value: &Value) {
    if let Value::Array(items) = value {
        return items.iter().for_each(|item| write_xml(text, name, item));
    }
    text.extend(["<", name, ">"]);
    match value {
        Value::Object(fields) => fields.iter().for_each(|(name, it)| write_xml(text, name, it)),
        Value::String(string) => string.chars().for_each(|c| match c {
            '&' => text.push_str("&amp;"),
            '<' => text.push_str("&lt;"),
            '>' => text.push_str("&gt;"),
            // XML has no way to write these.
            '\0'..='\x08' | '\x0b' | '\x0c' | '\x0e'..='\x1f' | '\u{fffe}' | '\u{ffff}' => {
                text.push(char::REPLACEMENT_CHARACTER);
            }
            c => text.push(c),
        }),
        other => _ = write!(text, "{other}"),
    }
    text.extend(["</", name, ">"]);
}

enum Content {
    Nothing,
    Document {
        root: &'static str,
        is_wrapped: bool,
        value: Value,
    },
    Items {
        envelope: Envelope,
        items: Box<dyn ExactSizeIterator<Item = Value> + Send>,
    },
    List {
        root: &'static str,
        item: &'static str,
        chunks: BoxStream<'static, Result<Vec<Value>, Problem>>,
    },
}

/// What surrounds the items of a list.
pub struct Envelope {
    /// XML's elements, from the root inwards.
    pub path: &'static [&'static str],
    /// Whether JSON has the root too.
    pub is_wrapped: bool,
    pub item: &'static str,
}

impl Envelope {
    fn keys(&self) -> &[&str] {
        &self.path[usize::from(!self.is_wrapped)..]
    }

    /// The text before the items and after them. In JSON, an empty list loses its key.
    fn ends(&self, format: Format, is_empty: bool) -> (String, String) {
        let (mut head, mut tail) = match format {
            Format::Json if is_empty => ("{".to_owned(), "}".to_owned()),
            Format::Json => (format!(r#"{{"{}":["#, self.item), "]}".to_owned()),
            Format::Xml => Default::default(),
        };
        if format == Format::Json {
            for key in self.keys().iter().rev() {
                (head, tail) = (format!(r#"{{"{key}":{head}"#), tail + "}");
            }
            return (head, tail);
        }
        for name in self.path.iter().rev() {
            (head, tail) = (format!("<{name}>{head}"), format!("{tail}</{name}>"));
        }
        (format!("{XML_HEAD}{head}"), tail)
    }

    fn around(
        self,
        format: Format,
        items: impl ExactSizeIterator<Item = Value> + Send + 'static,
    ) -> Result<Body, Problem> {
        let (head, tail) = self.ends(format, items.len() == 0);
        let body = Streamed::default().text(head);
        let body = match format {
            Format::Json => body.json_items(items),
            Format::Xml => body.each(items, move |piece, value| {
                let mut text = String::new();
                write_xml(&mut text, self.item, &value);
                piece.extend_from_slice(text.as_bytes());
                Ok(())
            }),
        };
        body.text(tail).into_body()
    }
}

pub struct Reply {
    content: Content,
    /// With it, the status is 202.
    location: Option<String>,
}

impl Reply {
    pub const EMPTY: Self = Self { content: Content::Nothing, location: None };

    pub fn wrapped(root: &'static str, value: Value) -> Self {
        Self { content: Content::Document { root, is_wrapped: true, value }, location: None }
    }

    /// For a value that has no envelope in JSON.
    pub fn bare(root: &'static str, value: Value) -> Self {
        Self { content: Content::Document { root, is_wrapped: false, value }, location: None }
    }

    /// A list whose items are made as they are sent.
    pub fn items(
        envelope: Envelope,
        items: impl ExactSizeIterator<Item = Value> + Send + 'static,
    ) -> Self {
        Self { content: Content::Items { envelope, items: Box::new(items) }, location: None }
    }

    /// A list that is sent as it is read from the store. A refusal of its first chunk is the reply's.
    pub async fn list(
        root: &'static str,
        item: &'static str,
        chunks: impl Stream<Item = Result<Vec<Value>, Problem>> + Send + 'static,
    ) -> Outcome {
        let mut rest = chunks.try_filter(|chunk| std::future::ready(!chunk.is_empty())).boxed();
        let Some(first) = rest.try_next().await? else { return Ok(Self::wrapped(root, json!({}))) };
        let chunks = stream::iter([Ok(first)]).chain(rest).boxed();
        Ok(Self { content: Content::List { root, item, chunks }, location: None })
    }

    pub fn accepted_at(self, location: String) -> Self {
        Self { location: Some(location), ..self }
    }

    pub fn into_response(self, format: Format) -> Response {
        let status = if self.location.is_some() { StatusCode::ACCEPTED } else { StatusCode::OK };
        let response = match self.content {
            Content::Nothing => status.into_response(),
            Content::Document { root, is_wrapped, value } => {
                format.respond(status, format.document(root, is_wrapped, value))
            }
            Content::Items { envelope, items } => match envelope.around(format, items) {
                Ok(body) => format.respond(status, body),
                Err(problem) => Fault::from(problem).into_response(format),
            },
            Content::List { root, item, chunks } => {
                format.respond(status, streamed(format, root, item, chunks))
            }
        };
        (self.location.map(|location| [(LOCATION, location)]), response).into_response()
    }
}

fn streamed(
    format: Format,
    root: &str,
    item: &'static str,
    chunks: BoxStream<'static, Result<Vec<Value>, Problem>>,
) -> Body {
    let (head, tail) = match format {
        Format::Json => (format!(r#"{{"{root}":{{"{item}":["#), "]}}".to_owned()),
        Format::Xml => (format!("{XML_HEAD}<{root}>"), format!("</{root}>")),
    };
    let mut joint = "";
    let items = chunks.map_ok(move |chunk| {
        let mut text = String::new();
        for value in chunk {
            match format {
                Format::Json => _ = write!(text, "{}{value}", std::mem::replace(&mut joint, ",")),
                Format::Xml => write_xml(&mut text, item, &value),
            }
        }
        text
    });
    Body::from_stream(stream::iter([Ok(head)]).chain(items).chain(stream::iter([Ok(tail)])))
}

/// A refusal, with the Java class that YARN's clients know it by.
pub struct Fault {
    status: StatusCode,
    class: &'static str,
    message: String,
}

impl Fault {
    pub fn bad(message: impl Into<String>) -> Self {
        Problem::new(Code::InvalidParameter, message).into()
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Problem::new(Code::NotFound, message).into()
    }

    pub fn wrong_method(method: &str) -> Self {
        Problem::new(Code::MethodNotAllowed, format!("this route does not take {method}")).into()
    }

    pub fn illegal_argument(message: impl Into<String>) -> Self {
        Self { class: "java.lang.IllegalArgumentException", ..Self::bad(message) }
    }

    /// YARN answers 401, and not 403, to a caller that is no admin.
    pub fn not_admin(problem: Problem) -> Self {
        Problem { code: Code::Unauthenticated, ..problem }.into()
    }

    pub fn into_response(self, format: Format) -> Response {
        let exception = self.class.rsplit('.').next();
        let body =
            json!({"exception": exception, "message": self.message, "javaClassName": self.class});
        let header = match self.status {
            StatusCode::UNAUTHORIZED => {
                Some([(WWW_AUTHENTICATE, r#"Basic realm="Creel", Bearer"#)])
            }
            StatusCode::SERVICE_UNAVAILABLE => Some([(RETRY_AFTER, "1")]),
            _ => None,
        };
        (header, format.respond(self.status, format.document("RemoteException", true, body)))
            .into_response()
    }
}

impl From<Problem> for Fault {
    fn from(problem: Problem) -> Self {
        let (message, is_malformed) = (problem.to_string(), problem.code == Code::MalformedJson);
        let (status, class) = match ProblemDocument::from(problem).status {
            _ if is_malformed => (400, "javax.ws.rs.WebApplicationException"),
            401 => (401, "org.apache.hadoop.security.authorize.AuthorizationException"),
            403 => (403, "org.apache.hadoop.yarn.webapp.ForbiddenException"),
            404 => (404, "org.apache.hadoop.yarn.webapp.NotFoundException"),
            405 => (405, "javax.ws.rs.NotAllowedException"),
            400 | 409 | 422 => (400, "org.apache.hadoop.yarn.webapp.BadRequestException"),
            status => (status, "org.apache.hadoop.yarn.exceptions.YarnException"),
        };
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_REQUEST);
        Self { status, class, message }
    }
}
