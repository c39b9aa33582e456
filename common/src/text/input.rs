//! Reads callers' input, and turns a parser's complaint into a problem that names the field.

use std::io::{self, BufReader, Read};

use serde::de::DeserializeOwned;

use crate::text::problem::{Code, Problem};
use crate::text::{quoted, suggestion};

/// Little can be allocated for this much input.
const BYTES_BETWEEN_CHECKS: usize = 2 << 10;

/// Parses a JSON object. An empty body is the empty object.
pub fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Result<T, Problem> {
    // Tracking the path slows parsing, so it is done only to explain a failure.
    serde_json::from_slice(object_in(body)?).or_else(|_| parse_json_until(body, &|| None))
}

/// The same but slower, and it gives up as soon as there is an `objection`.
pub fn parse_json_until<T: DeserializeOwned>(
    body: &[u8],
    objection: &dyn Fn() -> Option<Problem>,
) -> Result<T, Problem> {
    let mut input = Watched { rest: object_in(body)?, objection, raised: None };
    let reader = BufReader::with_capacity(BYTES_BETWEEN_CHECKS, &mut input);
    let mut json = serde_json::Deserializer::from_reader(reader);
    let parsed = match serde_path_to_error::deserialize(&mut json) {
        Ok(value) => json.end().map(|()| value).map_err(|error| (String::new(), error)),
        Err(error) => Err((error.path().to_string(), error.into_inner())),
    };
    parsed.map_err(|(path, error)| match input.raised.filter(|_| error.is_io()) {
        Some(problem) => match path.trim_end_matches(['.', '?']) {
            "" => problem,
            path => problem.at(clipped(path)),
        },
        None => complaint(&path, &error),
    })
}

fn object_in(body: &[u8]) -> Result<&[u8], Problem> {
    match body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii_end() {
        [] => Ok(b"{}"),
        body if body.trim_ascii_start().starts_with(b"{") => Ok(body),
        // serde would fill a struct from an array, by position.
        _ => Err(Problem::new(
            Code::MalformedJson,
            "this must be a JSON object, with nothing before its `{`, not even a comment",
        )),
    }
}

struct Watched<'a> {
    rest: &'a [u8],
    objection: &'a dyn Fn() -> Option<Problem>,
    raised: Option<Problem>,
}

impl Read for Watched<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.raised = self.raised.take().or_else(self.objection);
        if self.raised.is_some() {
            Err(io::ErrorKind::Other.into())
        } else {
            self.rest.read(buffer)
        }
    }
}

fn complaint(path: &str, error: &serde_json::Error) -> Problem {
    let message = error.to_string();
    if message.starts_with("recursion limit exceeded") {
        let detail = "the limit is 127 levels of nested objects and lists";
        return Problem::new(Code::MalformedJson, detail);
    }
    if !error.is_data() {
        return Problem::new(Code::MalformedJson, format!("this is not valid JSON: {error}"));
    }
    let position = format!(" at line {} column {}", error.line(), error.column());
    explain(path, message.strip_suffix(&position).unwrap_or(&message))
}

/// The problem for serde's `message` about the value at `path`.
pub fn explain(path: &str, message: &str) -> Problem {
    let path = clipped(if path == "." { "" } else { path });
    let named = |prefix: &str| message.strip_prefix(prefix).and_then(|rest| rest.strip_suffix('`'));
    let problem = if let Some(rest) = message.strip_prefix("unknown field `") {
        let (name, expected) =
            rest.rsplit_once("`, expected ").or(rest.rsplit_once("`, ")).unwrap_or((rest, ""));
        unknown_field(name, expected)
    } else if let Some((value, expected)) =
        message.strip_prefix("unknown variant `").and_then(|rest| rest.rsplit_once("`, expected "))
    {
        let detail =
            format!("{} is not a known value; {}", quoted(value), nearest_of(value, expected));
        Problem::new(Code::InvalidField, detail)
    } else if let Some(name) = named("missing field `") {
        inside(&path, Problem::invalid(name, format!("`{name}` is required")))
    } else if let Some(name) = named("duplicate field `") {
        inside(&path, Problem::invalid(name, format!("`{name}` is given twice")))
    } else if message.starts_with("the limit is ") && message.contains(", and this has ") {
        // From `Problem::check_limit`, whose code serde cannot carry.
        Problem::new(Code::LimitExceeded, clipped(message))
    } else {
        Problem::new(Code::InvalidField, in_plain_words(message))
    };
    if problem.field.is_some() || path.is_empty() { problem } else { problem.at(path) }
}

fn inside(path: &str, problem: Problem) -> Problem {
    if path.is_empty() { problem } else { problem.within(path) }
}

fn unknown_field(name: &str, expected: &str) -> Problem {
    let detail = format!("{} is not a known field; {}", quoted(name), nearest_of(name, expected));
    Problem::new(Code::UnknownField, detail)
}

/// Suggests one of the names in backquotes in `expected`.
fn nearest_of(typed: &str, expected: &str) -> String {
    suggestion(typed, &expected.split('`').skip(1).step_by(2).collect::<Vec<_>>())
}

/// Replaces the Rust types in serde's message with what they mean to a caller.
fn in_plain_words(message: &str) -> String {
    let Some((found, expected)) = message.rsplit_once(", expected ") else {
        return clipped(message);
    };
    let expected = match expected {
        "u64" | "usize" => "a whole number, 0 or more",
        "u32" => "a whole number from 0 to 4294967295",
        "u16" => "a whole number from 0 to 65535",
        "i32" => "a whole number from -2147483648 to 2147483647",
        "f64" => "a number",
        "a sequence" => "a list",
        _ if expected == "a map" || expected.starts_with("struct ") => "an object",
        other => other,
    };
    format!("{}, expected {expected}", clipped(found))
}

/// Keeps a message short although it repeats the caller's text.
fn clipped(text: &str) -> String {
    text[..text.floor_char_boundary(500)].to_owned()
}
