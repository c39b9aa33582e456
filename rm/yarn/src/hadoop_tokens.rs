//! The Hadoop tokens that the resource manager issues: a user's, and those of a master's attempt.

use std::net::SocketAddr;
use std::sync::Arc;

use creel_common::credentials::Secret;
use creel_common::ids::AttemptId;
use creel_common::launch::{FileSpec, LaunchSpec};
use creel_common::problem::Problem;
use creel_common::yarn::TOKENS_FILE;
use creel_hadoop::credentials::{MASTER_KIND, USER_KIND, service_of};
use creel_hadoop::messages::{Credentials, Token};
use creel_rm::service::{Service, Tokens, YARN_USER_SCOPE};

/// Begins the identifier of a master's token, which works for no other protocol.
pub const MASTER_SCOPE: &str = "amrm.";
/// Begins that of the token with which a master reads its own application, by the client protocol.
pub const READER_SCOPE: &str = "reader.";

/// The identifier of a user's token. No user's name has a comma.
pub struct UserToken<'a> {
    /// Of the issued token that it stands for.
    pub id: &'a str,
    /// The one user whose applications it is for.
    pub owner: Option<&'a str>,
    pub renewer: Option<&'a str>,
}

impl<'a> UserToken<'a> {
    /// `None` unless it has the right password.
    pub fn verified(token: &'a Token, issuer: &Tokens) -> Option<Self> {
        let text = String::from_utf8_lossy;
        let password = issuer.yarn_password(&text(&token.identifier));
        Self::of(token).filter(|_| password.matches(&text(&token.password)))
    }

    pub fn parse(identifier: &'a str) -> Option<Self> {
        let mut parts = identifier.strip_prefix(YARN_USER_SCOPE)?.split(',');
        Some(Self { id: parts.next()?, owner: parts.next(), renewer: parts.next() })
    }

    pub fn of(token: &'a Token) -> Option<Self> {
        Self::parse(str::from_utf8(&token.identifier).ok()?)
    }
}

pub fn signed(tokens: &Tokens, kind: &str, identifier: &str, service: &str) -> Token {
    Token::new(kind, identifier, &tokens.yarn_password(identifier), service)
}

/// Its client fills in the service.
pub fn of_master(tokens: &Tokens, attempt: AttemptId) -> Token {
    signed(tokens, MASTER_KIND, &format!("{MASTER_SCOPE}{attempt}"), "")
}

/// With it, a master checks its own clients' tokens, as MapReduce's does under Kerberos.
pub fn key_for_clients(tokens: &Tokens, attempt: AttemptId) -> Secret {
    tokens.yarn_password(&format!("clients.{attempt}"))
}

/// Every address at which a client may call the cluster, which one has `reached` at this.
pub async fn addresses(service: &Service, reached: SocketAddr) -> Result<String, Problem> {
    let managers = service.yarn_managers().await?.into_iter();
    let others = managers
        .filter_map(|it| Some(format!("{}:{}", url::Url::parse(&it.url).ok()?.host()?, it.port)));
    let reached = SocketAddr::new(reached.ip().to_canonical(), reached.port());
    Ok(service_of(&Vec::from_iter(others.chain([reached.to_string()]))).await)
}

/// It has no password, and is what a stored spec has in place of each attempt's reader's token.
pub fn stand_in(addresses: String) -> Token {
    Token {
        identifier: READER_SCOPE.into(),
        password: Vec::new(),
        kind: USER_KIND.to_owned(),
        service: addresses,
    }
}

/// Adds the attempt's tokens to a master's Hadoop credentials, if it has any.
pub fn give_to_master(spec: &mut LaunchSpec, tokens: &Tokens, attempt: AttemptId) {
    let at = spec.files.iter().position(|it| it.path.as_deref() == Some(TOKENS_FILE));
    let Some((at, mut credentials)) = at.zip(Credentials::in_files(&spec.files)) else { return };
    for token in credentials.tokens.iter_mut().flat_map(|it| &mut it.token) {
        if token.identifier == READER_SCOPE.as_bytes() {
            *token = signed(tokens, USER_KIND, &format!("{READER_SCOPE}{attempt}"), &token.service);
        }
    }
    let bytes = credentials.with(of_master(tokens, attempt)).to_bytes();
    Arc::make_mut(&mut spec.files)[at] = FileSpec::inline(TOKENS_FILE, &bytes);
}
