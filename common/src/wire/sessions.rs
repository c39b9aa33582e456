//! Reaching into a running container: a command, a port, or its stdin.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::text::problem::Problem;
use crate::text::{ParseError, quoted, text_value};

/// In one frame, after its header.
pub const MAX_FRAME_BYTES: usize = 64 << 10;
/// In one call.
pub const MAX_STDIN_BYTES: usize = 1 << 20;

/// The columns and rows of a terminal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WindowSize {
    pub columns: u16,
    pub rows: u16,
}

impl FromStr for WindowSize {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let read = |(columns, rows): (&str, &str)| {
            Some(Self { columns: columns.parse().ok()?, rows: rows.parse().ok()? })
        };
        let size = text.split_once('x').and_then(read);
        size.ok_or_else(|| ParseError(format!("{} is not a size such as 80x24", quoted(text))))
    }
}

impl fmt::Display for WindowSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.columns, self.rows)
    }
}

text_value!(WindowSize, "A terminal's columns and rows.", "80x24");

/// A command to run in a container.
#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ExecQuery {
    /// The program and its arguments, as a JSON array. By default `bash`, or else `sh`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// Gives it a terminal of this size. Without one it has pipes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub terminal: Option<WindowSize>,
    /// Its `TERM`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub term: Option<String>,
}

impl ExecQuery {
    /// The words of `command`, or `None` for a shell.
    pub fn words(&self) -> Result<Option<Vec<String>>, Problem> {
        if self.term.as_ref().is_some_and(|term| term.contains('\0')) {
            return Err(Problem::invalid_parameter("term", "term cannot hold NUL"));
        }
        let read = |json: &String| {
            let words = serde_json::from_str::<Vec<String>>(json).ok().filter(|words| {
                words.first().is_some_and(|program| !program.is_empty())
                    && !words.iter().any(|word| word.contains('\0'))
            });
            let detail = r#"command is a JSON array of words with no NUL, such as ["ls","-l"]"#;
            words.ok_or_else(|| Problem::invalid_parameter("command", detail))
        };
        self.command.as_ref().map(read).transpose()
    }
}

/// A port that one of the container's processes listens on.
#[derive(Debug, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ForwardQuery {
    pub port: u16,
}

/// Where the body belongs in a container's stdin. What it has had already is skipped.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StdinQuery {
    pub offset: u64,
    /// Its stdin ends after the body.
    pub end: bool,
}

/// How much of its stdin a container has taken. Send the rest again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct StdinTaken {
    pub offset: u64,
    /// It takes no more, since the end has been sent or nothing reads it.
    pub closed: bool,
}

/// What a stream of `exec` or `forward` carries: a byte for its kind, its size in four bytes
/// with the highest first, and that many bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Frame {
    /// To the container. An empty one ends the input.
    Input(Vec<u8>),
    /// An empty one ends the output.
    Output(Vec<u8>),
    Errors(Vec<u8>),
    /// The last, with the command's exit code as text.
    Exit(u8),
    Resize(WindowSize),
    /// Sent while all is quiet. A kind from a newer release reads as this too.
    Alive,
}

impl Frame {
    pub const HEADER_BYTES: usize = 5;

    pub fn encode(&self) -> Vec<u8> {
        let framed = |kind: u8, body: &[u8]| {
            [&[kind][..], &(body.len() as u32).to_be_bytes(), body].concat()
        };
        match self {
            Self::Input(bytes) => framed(0, bytes),
            Self::Output(bytes) => framed(1, bytes),
            Self::Errors(bytes) => framed(2, bytes),
            Self::Exit(code) => framed(3, code.to_string().as_bytes()),
            Self::Resize(size) => framed(4, size.to_string().as_bytes()),
            Self::Alive => framed(5, &[]),
        }
    }

    /// `None` if the body does not suit the kind.
    pub fn decode(kind: u8, body: Vec<u8>) -> Option<Self> {
        Some(match kind {
            0 => Self::Input(body),
            1 => Self::Output(body),
            2 => Self::Errors(body),
            3 => Self::Exit(str::from_utf8(&body).ok()?.parse().ok()?),
            4 => Self::Resize(str::from_utf8(&body).ok()?.parse().ok()?),
            _ => Self::Alive,
        })
    }
}
