//! Errors, as the Java exceptions that a client is to throw.

use creel_common::problem::{Code, Problem};

/// The class steers the client: it retries some, and gives up at others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Yarn,
    AccessControl,
    InvalidToken,
    Retriable,
    Standby,
    FeatureNotEnabled,
    BadFrame,
    VersionMismatch,
    NoSuchProtocol,
    ApplicationNotFound,
    AttemptNotFound,
    ContainerNotFound,
    NotRegistered,
    InvalidMasterRequest,
    InvalidResourceRequest,
    InvalidBlacklist,
    InvalidRelease,
    InvalidAuxService,
}

impl Class {
    pub fn name(self) -> String {
        const YARN: &str = "yarn.exceptions";
        let (package, class) = match self {
            Self::Yarn => (YARN, "YarnException"),
            Self::AccessControl => ("security", "AccessControlException"),
            Self::InvalidToken => ("security.token", "SecretManager$InvalidToken"),
            Self::Retriable => ("ipc", "RetriableException"),
            Self::Standby => ("ipc", "StandbyException"),
            Self::FeatureNotEnabled => (YARN, "YARNFeatureNotEnabledException"),
            Self::BadFrame => ("ipc", "RpcServerException"),
            Self::VersionMismatch => ("ipc", "RPC$VersionMismatch"),
            Self::NoSuchProtocol => ("ipc", "RpcNoSuchProtocolException"),
            Self::ApplicationNotFound => (YARN, "ApplicationNotFoundException"),
            Self::AttemptNotFound => (YARN, "ApplicationAttemptNotFoundException"),
            Self::ContainerNotFound => (YARN, "ContainerNotFoundException"),
            Self::NotRegistered => (YARN, "ApplicationMasterNotRegisteredException"),
            Self::InvalidMasterRequest => (YARN, "InvalidApplicationMasterRequestException"),
            Self::InvalidResourceRequest => (YARN, "InvalidResourceRequestException"),
            Self::InvalidBlacklist => (YARN, "InvalidResourceBlacklistRequestException"),
            Self::InvalidRelease => (YARN, "InvalidContainerReleaseException"),
            Self::InvalidAuxService => (YARN, "InvalidAuxServiceException"),
        };
        format!("org.apache.hadoop.{package}.{class}")
    }

    pub fn saying(self, message: impl ToString) -> Exception {
        Exception { class: self, message: message.to_string() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Exception {
    pub class: Class,
    pub message: String,
}

impl Exception {
    /// With `missing` as the class for what is not found.
    pub fn of(problem: Problem, missing: Class) -> Self {
        let class = match problem.code {
            Code::Unavailable | Code::NotLeader => Class::Retriable,
            Code::Unauthenticated => Class::InvalidToken,
            Code::Forbidden => Class::AccessControl,
            Code::NotFound => missing,
            _ => Class::Yarn,
        };
        class.saying(problem)
    }
}

impl From<Problem> for Exception {
    fn from(problem: Problem) -> Self {
        Self::of(problem, Class::ApplicationNotFound)
    }
}
