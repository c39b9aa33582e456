//! The ways that a call fails.

use std::io;

use creel_common::problem::{Code, Problem};
use rustls::CertificateError;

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
    /// A file could not be read, written or sent, for a cause that is not the cluster's.
    #[error("{0}")]
    File(String),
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
            Self::BadUrl { .. } | Self::BadCaFile { .. } | Self::Environment(_) | Self::File(_) => {
                false
            }
        }
    }
}

type Cause = dyn std::error::Error + 'static;

/// An error and all that lies behind it. `source` would skip the error that an `io::Error` wraps.
fn causes(error: &Cause) -> impl Iterator<Item = &Cause> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as &Cause),
        None => error.source(),
    })
}

/// The innermost error, since reqwest's own says only that a request failed.
pub(crate) fn root_cause(error: &Cause) -> String {
    causes(error).last().map(ToString::to_string).unwrap_or_default()
}

/// The root cause, with the cure for the usual mistakes in setting up TLS.
pub(crate) fn why_no_reply(error: &Cause) -> String {
    use rustls::Error::{General, InvalidCertificate, InvalidMessage};

    let is_eof = |it: &io::Error| it.kind() == io::ErrorKind::UnexpectedEof;
    if causes(error).filter_map(Cause::downcast_ref).any(is_eof) {
        return "the connection was closed".to_owned();
    }
    let cure = match causes(error).find_map(Cause::downcast_ref) {
        // The pin's own refusal, which rustls would call unexpected.
        Some(General(refusal)) => return refusal.clone(),
        Some(InvalidCertificate(CertificateError::UnknownIssuer)) => {
            "; give its authority's certificate as --ca-file or CREEL_CA_FILE"
        }
        Some(InvalidCertificate(CertificateError::Other(other)))
            if other.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity) =>
        {
            "; the daemon needs a certificate that an authority has signed, not the authority's own"
        }
        Some(InvalidMessage(rustls::InvalidMessage::InvalidContentType)) => {
            "; it does not speak TLS"
        }
        _ => "",
    };
    root_cause(error) + cure
}
