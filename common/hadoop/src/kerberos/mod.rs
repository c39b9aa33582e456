//! Signing in by Kerberos: SASL's GSSAPI (RFC 4752) for RPC, and SPNEGO for HTTP.

mod gssapi;

use anyhow::{Context as _, Result, ensure};
use creel_common::text::quoted;
use hadoop_native::security::gssapi::SpnegoSession;

pub use gssapi::{Accepted, Keytab};

use crate::protection::{Protection, Wrapper};

/// The most that a client is to wrap at once.
const WRAPPED_BYTES: u32 = 64 << 10;

/// A service's principal, `SERVICE/HOST@REALM`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Principal {
    pub service: String,
    pub host: String,
    pub realm: String,
}

impl Principal {
    /// `own_host` takes the place of `_HOST`.
    pub fn parse(text: &str, own_host: &str) -> Result<Self> {
        let parts =
            text.split_once('@').and_then(|(name, realm)| Some((name.split_once('/')?, realm)));
        let form = || format!("{} is not like rm/_HOST@EXAMPLE.ORG", quoted(text));
        let ((service, host), realm) = parts.with_context(form)?;
        ensure!([service, host, realm].iter().all(|it| !it.is_empty()), form());
        let host = if host == "_HOST" { own_host.to_lowercase() } else { host.to_owned() };
        Ok(Self { service: service.to_owned(), host, realm: realm.to_owned() })
    }
}

impl std::fmt::Display for Principal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}@{}", self.service, self.host, self.realm)
    }
}

/// Who an RPC server is.
pub struct Server {
    pub principal: Principal,
    pub keytab: Keytab,
}

impl Accepted {
    /// The layers that the client may choose from.
    pub(crate) fn offer(&mut self, least: Protection) -> Option<Vec<u8>> {
        let mut offer = WRAPPED_BYTES.to_be_bytes();
        offer[0] = least.and_stronger().map(Protection::bit).sum();
        self.context.wrap(&offer, false)
    }

    /// Its principal, and the layer that it chose, if it needs one.
    pub(crate) fn finish(
        mut self,
        choice: &[u8],
        least: Protection,
    ) -> Option<(String, Option<Box<dyn Wrapper>>)> {
        let choice = self.context.unwrap(choice, false)?;
        let ([bit, ..], name) = choice.split_first_chunk::<4>()?;
        let chosen = least.and_stronger().find(|it| it.bit() == *bit)?;
        // Hadoop's proxy users are named later, and in another way.
        (name.is_empty() || name == self.principal.as_bytes()).then_some(())?;
        let layer = Layer { context: self.context, encrypts: chosen == Protection::Privacy };
        let has_layer = chosen > Protection::Authentication;
        Some((self.principal, has_layer.then(|| Box::new(layer) as _)))
    }
}

struct Layer {
    context: gssapi::Context,
    encrypts: bool,
}

impl Wrapper for Layer {
    fn wrap(&mut self, plain: &[u8]) -> Option<Vec<u8>> {
        self.context.wrap(plain, self.encrypts)
    }

    fn unwrap(&mut self, wrapped: &[u8]) -> Option<Vec<u8>> {
        self.context.unwrap(wrapped, self.encrypts)
    }
}

/// What `Authorization: Negotiate` takes, from this user's ticket, for the web server at `host`.
pub fn ticket_for(host: &str) -> Result<Vec<u8>> {
    let ticket = SpnegoSession::new("HTTP", host).and_then(|mut session| session.step(None));
    ticket.map_err(crate::hdfs::cause_of)
}

pub fn has_ticket() -> bool {
    hadoop_native::security::user::User::get_user_info(None, true).real_user.is_some()
}
