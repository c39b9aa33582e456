//! The `@scope.name@` tokens of a launch spec.

use std::collections::BTreeMap;

use super::gang::GangToken;
use crate::model::ids::{ContainerId, RequestId};
use crate::model::labels::LabelKey;
use crate::model::node::NodeDescription;
use crate::text::{ParseError, quoted, refuse, suggestion};

/// Only these open a token, so that addresses and decorators stay ordinary text.
const SCOPES: [&str; 7] = ["node", "container", "app", "request", "gang", "task", "param"];

#[derive(Debug, PartialEq)]
pub(super) enum Token<'a> {
    Label { key: LabelKey, default: Option<&'a str> },
    NodeName,
    NodeRack,
    NodeAddress,
    ContainerId,
    Index,
    Port(usize),
    Gpus,
    WorkDir,
    LogDir,
    AppId,
    AppDir,
    RequestId,
    Gang(GangToken),
    Param(&'a str),
}

enum Piece<'a> {
    Text(&'a str),
    /// A token after a second `@`, without that `@`.
    Escaped(&'a str),
    Token(TokenText<'a>),
}

/// Text with the form of a token: `@scope.name@` or `@scope.name:-default@`.
struct TokenText<'a> {
    whole: &'a str,
    scope: &'static str,
    name: &'a str,
    default: Option<&'a str>,
}

impl<'a> TokenText<'a> {
    fn at_start_of(text: &'a str) -> Option<Self> {
        let (body, _) = text.strip_prefix('@')?.split_once('@')?;
        let (scope, rest) = body.split_once('.')?;
        let scope = SCOPES.into_iter().find(|known| known.eq_ignore_ascii_case(scope))?;
        let (name, default) = match rest.split_once(":-") {
            Some((name, default)) => (name, Some(default)),
            None => (rest, None),
        };
        // `@node.zone:x@` is a slip for `:-`, and is refused. `me@node.lan:/a b@host` is text.
        let is_slip = name
            .split_once(':')
            .is_some_and(|(key, rest)| !key.contains('.') && !rest.contains([' ', '/']));
        let is_name = is_slip || name.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
        is_name.then_some(Self { whole: &text[..body.len() + 2], scope, name, default })
    }

    fn token(&self) -> Result<Token<'a>, ParseError> {
        let (whole, name) = (quoted(self.whole), self.name.to_ascii_lowercase());
        if name.contains(':') {
            refuse!("{whole} is not a token; a default follows `:-`, as in @node.zone:-none@");
        }
        if self.default.is_some() && self.scope != "node" {
            refuse!("{whole} has a default, which only @node.KEY@ tokens take");
        }
        let unknown = |names: &[&str]| {
            ParseError(format!("{whole} is not a token; {}", suggestion(&name, names)))
        };
        Ok(match (self.scope, name.as_str()) {
            ("node", "name") => Token::NodeName,
            ("node", "rack") => Token::NodeRack,
            ("node", "address") => Token::NodeAddress,
            ("node", key) => Token::Label { key: key.parse()?, default: self.default },
            ("container", "id") => Token::ContainerId,
            ("container", "index") => Token::Index,
            ("container", "gpus") => Token::Gpus,
            ("container", "work_dir") => Token::WorkDir,
            ("container", "log_dir") => Token::LogDir,
            ("container", other) => match other.strip_prefix("ports.").map(str::parse) {
                Some(Ok(position)) => Token::Port(position),
                _ => {
                    return Err(unknown(&[
                        "id", "index", "ports.0", "gpus", "work_dir", "log_dir",
                    ]));
                }
            },
            ("app", "id") => Token::AppId,
            ("app", "dir") => Token::AppDir,
            ("app", _) => return Err(unknown(&["id", "dir"])),
            ("request", "id") => Token::RequestId,
            ("request", _) => return Err(unknown(&["id"])),
            ("param", _) => Token::Param(self.name),
            ("gang", name) => {
                Token::Gang(GangToken::named(name).ok_or_else(|| unknown(GangToken::EXAMPLES))?)
            }
            (_, "index") => {
                refuse!("{whole} is filled in only for jobs; a grant's number is @container.index@")
            }
            (_, "input") => refuse!("{whole} is filled in only for a job that has `each`"),
            _ => return Err(unknown(&["index", "input"])),
        })
    }
}

fn pieces(mut rest: &str) -> impl Iterator<Item = Piece<'_>> {
    std::iter::from_fn(move || {
        let escaped = rest.strip_prefix('@').and_then(TokenText::at_start_of);
        let (piece, length) = if let Some(written) = escaped {
            (Piece::Escaped(written.whole), written.whole.len() + 1)
        } else if let Some(written) = TokenText::at_start_of(rest) {
            let length = written.whole.len();
            (Piece::Token(written), length)
        } else {
            let first = rest.chars().next()?.len_utf8();
            let length = rest[first..].find('@').map_or(rest.len(), |at| first + at);
            (Piece::Text(&rest[..length]), length)
        };
        rest = &rest[length..];
        Some(piece)
    })
}

pub(super) fn tokens(text: &str) -> impl Iterator<Item = Result<Token<'_>, ParseError>> {
    pieces(text).filter_map(|piece| match piece {
        Piece::Text(_) | Piece::Escaped(_) => None,
        Piece::Token(written) => Some(written.token()),
    })
}

/// Replaces the tokens of `scope` that `value` knows, and leaves all else as it is written, for the node.
pub(super) fn fill(
    text: &str,
    scope: &str,
    mut value: impl FnMut(&str) -> Option<String>,
) -> String {
    let written = |piece| match piece {
        Piece::Text(text) => text.to_owned(),
        Piece::Escaped(token) => format!("@{token}"),
        Piece::Token(token) => (token.scope == scope && token.default.is_none())
            .then(|| value(&token.name.to_ascii_lowercase()))
            .flatten()
            .unwrap_or_else(|| token.whole.to_owned()),
    };
    pieces(text).map(written).collect()
}

/// Its name may be in either case.
pub(super) fn param<'a>(
    params: &'a BTreeMap<String, String>,
    name: &str,
) -> Result<&'a str, ParseError> {
    match params.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
        Some((_, value)) => Ok(value),
        None if params.is_empty() => {
            refuse!("@param.{name}@ needs a parameter of that name, and there are none")
        }
        None => {
            let names = Vec::from_iter(params.keys().map(String::as_str));
            refuse!("there is no parameter {name}; {}", suggestion(name, &names))
        }
    }
}

/// The values of the tokens, for one container.
pub struct LaunchContext<'a> {
    pub node: &'a NodeDescription,
    pub container: ContainerId,
    pub request: &'a RequestId,
    pub index: u64,
    pub ports: &'a [u32],
    /// The indexes of its GPUs, with commas between.
    pub gpus: &'a str,
    pub work_dir: &'a str,
    pub log_dir: &'a str,
    pub app_dir: &'a str,
}

impl LaunchContext<'_> {
    /// Replaces the tokens in one pass, so a value is never expanded again.
    pub(super) fn expand(
        &self,
        text: &str,
        params: &BTreeMap<String, String>,
        room: &mut usize,
    ) -> Result<String, ParseError> {
        let mut expanded = String::with_capacity(text.len());
        for piece in pieces(text) {
            match piece {
                Piece::Text(text) | Piece::Escaped(text) => expanded.push_str(text),
                Piece::Token(written) => expanded.push_str(&self.value(&written, params)?),
            }
            if expanded.len() > *room {
                refuse!("the spec expands to more than {} bytes", super::MAX_SPEC_BYTES);
            }
        }
        *room -= expanded.len();
        Ok(expanded)
    }

    fn value(
        &self,
        written: &TokenText<'_>,
        params: &BTreeMap<String, String>,
    ) -> Result<String, ParseError> {
        let (Self { node, container, .. }, whole) = (self, written.whole);
        Ok(match written.token()? {
            Token::Label { key, default } => match node.labels.get(&key).or(default) {
                Some(value) => value.to_owned(),
                None => refuse!("{whole} needs the label {key}, which node {} lacks", node.name),
            },
            Token::NodeName => node.name.to_string(),
            Token::NodeRack => node.rack.to_string(),
            Token::NodeAddress => node.address.to_string(),
            Token::ContainerId => container.to_string(),
            Token::Index => self.index.to_string(),
            Token::Port(position) => match self.ports.get(position) {
                Some(port) => port.to_string(),
                None => refuse!("{whole} needs more than the {} ports granted", self.ports.len()),
            },
            Token::Gpus => self.gpus.to_owned(),
            Token::WorkDir => self.work_dir.to_owned(),
            Token::LogDir => self.log_dir.to_owned(),
            Token::AppId => container.app.to_string(),
            Token::AppDir => self.app_dir.to_owned(),
            Token::RequestId => self.request.to_string(),
            Token::Param(name) => param(params, name)?.to_owned(),
            // The resource manager has filled in those that it could.
            Token::Gang(_) => refuse!("{whole} has no value in this container's gang"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(text: &str) -> Result<String, String> {
        let node = serde_json::json!({
            "name": "n1", "rack": "r1", "address": "n1.example.com", "port": 1, "offer": {},
            "labels": {"rack_id": "DC131R57", "trap": "@node.name@"},
        });
        let context = LaunchContext {
            node: &serde_json::from_value(node).unwrap(),
            container: "container_e01_5_0007_01_000002".parse().unwrap(),
            request: &"maps".parse().unwrap(),
            index: 3,
            ports: &[31000, 31001],
            gpus: "0,2",
            work_dir: "/work",
            log_dir: "/logs",
            app_dir: "/app",
        };
        let params = [("LR".to_owned(), "me@@node.name@".to_owned())].into();
        context.expand(text, &params, &mut 100).map_err(|error| error.0)
    }

    #[test]
    fn tokens_are_replaced() {
        for (text, expanded) in [
            ("RACK_@node.RACK_ID@", "RACK_DC131R57"),
            ("@node.name@@node.rack@", "n1/r1"),
            ("@node.address@:@container.ports.1@", "n1.example.com:31001"),
            ("@node.zone:-no zone@ @node.rack_id:-x@ [@node.zone:-@]", "no zone DC131R57 []"),
            ("@app.id@ @request.id@ @container.index@", "application_5_0007 maps 3"),
            ("@container.work_dir@ @container.log_dir@ @app.dir@", "/work /logs /app"),
            ("é@host and @container.id@", "é@host and container_e01_5_0007_01_000002"),
        ] {
            assert_eq!(expand(text).unwrap(), expanded);
        }
    }

    #[test]
    fn filling_in_a_task_leaves_the_rest_for_the_node() {
        assert_eq!(
            fill("@task.index@ @@task.index@ @node.a@ a@b", "task", |_| Some("7".to_owned())),
            "7 @@task.index@ @node.a@ a@b"
        );
    }

    #[test]
    fn a_value_is_never_expanded_again() {
        assert_eq!(expand("@node.trap@").unwrap(), "@node.name@");
        assert_eq!(expand("@param.lr@@node.name@").unwrap(), "me@@node.name@n1");
    }

    #[test]
    fn other_at_signs_are_ordinary_text() {
        assert_eq!(expand("@@node.x@").unwrap(), "@node.x@");
        for text in [
            "@",
            "@@",
            "a@b.c@d",
            "scp me@node.lan:/a you@host:",
            "me@node.example.com",
            "me@node.example.com, you@host",
            "\"$@\" \"$@\"",
        ] {
            assert_eq!(expand(text).unwrap(), text);
        }
    }

    #[test]
    fn a_token_that_cannot_resolve_is_an_error() {
        assert!(expand("@node.zone@").unwrap_err().contains("which node n1 lacks"));
        assert!(expand(&"@container.id@".repeat(4)).unwrap_err().contains("expands to more than"));
        assert!(expand("@container.idx@").unwrap_err().contains("did you mean"));
        for text in [
            "@container.ports.2@",
            "@app.name@",
            "@param.seed@",
            "@gang.size@",
            "@task.index@",
            "@app.id:-x@",
            "@node.@",
            "@node.zone:x@",
        ] {
            assert!(expand(text).is_err(), "{text}");
        }
    }
}
