//! The ways that a call fails.

use creel_common::problem::{Code, Problem};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{url} is not a resource manager's URL, such as http://127.0.0.1:8088: {cause}")]
    BadUrl { url: String, cause: String },
    #[error("{0} is missing or invalid; it is set for a master that Creel starts")]
    Environment(&'static str),
    #[error("cannot trust the authorities in {file}: {cause}")]
    BadCaFile { file: String, cause: String },
    /// The resource manager said no.
    #[error("{problem}")]
    Refused { status: u16, problem: Problem },
    /// No whole reply came, so the call may or may not have taken effect.
    #[error("no reply from {url}: {cause}")]
    NoReply { url: String, cause: String },
    #[error("{url} answered {status}, but not as a Creel resource manager does: {cause}")]
    BadReply { url: String, status: u16, cause: String },
}

impl Error {
    /// The code of a refusal.
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Refused { problem, .. } => Some(problem.code),
            _ => None,
        }
    }

    /// Whether the same call may succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::NoReply { .. } => true,
            Self::Refused { status, .. } | Self::BadReply { status, .. } => {
                *status >= 500 || *status == 408 || self.code() == Some(Code::NotLeader)
            }
            Self::BadUrl { .. } | Self::BadCaFile { .. } | Self::Environment(_) => false,
        }
    }
}

/// The innermost error, since reqwest's own says only that a request failed.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}
