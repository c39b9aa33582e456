//! Hadoop's file of tokens, and the kinds of token that Creel issues.

use std::collections::BTreeSet;
use std::net::IpAddr;

use creel_common::credentials::{Secret, Signer};
use creel_common::ids::{AttemptId, ContainerId};
use creel_common::launch::{FileSpec, Source};
use creel_common::problem::Problem;
use creel_common::server::Allowance;
use creel_common::yarn::TOKENS_FILE;
use prost::Message;
use ring::hmac;

use crate::decode::within_allowance;
use crate::messages::{ClientOfMaster, Credential, Credentials, Token};
use crate::writable::{count, counted, write_count, write_counted};

const MAGIC: &[u8] = b"HDTS";

/// A user's, for the client protocol.
pub const USER_KIND: &str = "RM_DELEGATION_TOKEN";
/// Begins the identifier of such a token that was asked for in order to be passed on.
pub const DELEGATED_SCOPE: &str = "yarn.dt-";
pub const HDFS_KIND: &str = "HDFS_DELEGATION_TOKEN";
/// An attempt's, for the application-master protocol.
pub const MASTER_KIND: &str = "YARN_AM_RM_TOKEN";
/// Begins the identifier of an attempt's token for one node.
pub const NODE_SCOPE: &str = "nm.";
/// Begins the identifier of the token that lets one container be started.
pub const CONTAINER_SCOPE: &str = "container.";

impl Token {
    /// `service` is the address that a client picks it by.
    pub fn new(kind: &str, identifier: &str, password: &Secret, service: &str) -> Self {
        Self {
            identifier: identifier.into(),
            password: password.expose().into(),
            kind: kind.to_owned(),
            service: service.to_owned(),
        }
    }

    /// `key` is the node's, so it works nowhere else.
    pub fn for_node(key: &Signer, attempt: AttemptId, service: &str) -> Self {
        let identifier = format!("{NODE_SCOPE}{attempt}");
        Self::new("NMToken", &identifier, &key.sign(&identifier), service)
    }

    /// The master checks it by itself, with `key`. Its client fills in the service.
    pub fn for_client_of_master(key: &Secret, attempt: AttemptId, user: String) -> Self {
        let identifier = ClientOfMaster { attempt: attempt.into(), user }.encode_to_vec();
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key.expose().as_bytes());
        let password = hmac::sign(&key, &identifier).as_ref().to_vec();
        Self { identifier, password, kind: "YARN_CLIENT_TOKEN".to_owned(), service: String::new() }
    }

    pub fn for_container(key: &Signer, id: ContainerId, service: &str) -> Self {
        let identifier = format!("{CONTAINER_SCOPE}{id}");
        Self::new("ContainerToken", &identifier, &key.sign(&identifier), service)
    }
}

/// Whom a file system's delegation token is for.
#[derive(Debug, PartialEq, Eq)]
pub struct Delegation {
    pub owner: String,
    /// Empty if nobody may renew it.
    pub renewer: String,
    /// The proxy user that asked for it, or else empty.
    pub real_user: String,
}

impl Token {
    pub fn read(input: &mut &[u8]) -> Option<Self> {
        let (identifier, password) = (counted(input)?, counted(input)?);
        Some(Self { identifier, password, kind: text(input)?, service: text(input)? })
    }

    /// `None` unless it is HDFS's.
    pub fn delegation(&self) -> Option<Delegation> {
        let input = &mut self.identifier.strip_prefix(&[0]).filter(|_| self.kind == HDFS_KIND)?;
        Some(Delegation { owner: text(input)?, renewer: text(input)?, real_user: text(input)? })
    }

    pub fn is_delegated(&self) -> bool {
        self.kind == USER_KIND && self.identifier.starts_with(DELEGATED_SCOPE.as_bytes())
    }
}

/// A client picks a token whose service has the `HOST:PORT` that it calls, by name or by number.
pub async fn service_of(addresses: &[String]) -> String {
    let mut all = BTreeSet::from_iter(addresses.iter().cloned());
    for address in addresses {
        let found = tokio::net::lookup_host(address).await.into_iter().flatten();
        all.extend(found.map(|it| match it.ip() {
            IpAddr::V4(_) => it.to_string(),
            // Java leaves out no zeros.
            IpAddr::V6(ip) => {
                format!("{}:{}", ip.segments().map(|it| format!("{it:x}")).join(":"), it.port())
            }
        }));
    }
    Vec::from_iter(all).join(",")
}

fn text(input: &mut &[u8]) -> Option<String> {
    String::from_utf8(counted(input)?).ok()
}

impl Credentials {
    /// No bytes are no credentials. Padding after the end is passed over.
    pub fn read(bytes: &[u8]) -> Result<Self, Problem> {
        let read = match bytes.strip_prefix(MAGIC) {
            Some([0, rest @ ..]) => {
                let allowance = Allowance::for_call_of(rest.len());
                let mut all = Self::default();
                let read = read_writable(rest, &mut all, &allowance);
                if allowance.is_spent() {
                    return Err(allowance.refusal().at("tokens"));
                }
                read.map(|()| all)
            }
            Some([1, rest @ ..]) => within_allowance(rest).map_err(|it| it.at("tokens"))?.ok(),
            _ => bytes.is_empty().then(Self::default),
        };
        read.ok_or_else(|| Problem::invalid("tokens", "these are not Hadoop's credentials"))
    }

    /// In format 0, which is all that Hadoop 2 reads, and which Hadoop 3 reads too.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = [MAGIC, &[0]].concat();
        let tokens = self.tokens.iter().filter_map(|it| Some((&it.alias, it.token.as_ref()?)));
        write_count(&mut bytes, tokens.clone().count());
        for (alias, Token { identifier, password, kind, service }) in tokens {
            let fields =
                [alias.as_bytes(), identifier, password, kind.as_bytes(), service.as_bytes()];
            fields.iter().for_each(|field| write_counted(&mut bytes, field));
        }
        write_count(&mut bytes, self.secrets.len());
        for Credential { alias, secret, .. } in &self.secrets {
            write_counted(&mut bytes, alias.as_bytes());
            write_counted(&mut bytes, secret.as_deref().unwrap_or_default());
        }
        bytes
    }

    /// Those that a launch carries in its file of tokens, if it has one.
    pub fn in_files(files: &[FileSpec]) -> Option<Self> {
        match files.iter().find(|it| it.path.as_deref() == Some(TOKENS_FILE))?.source() {
            Ok(Source::Inline(bytes)) => Self::read(&bytes).ok(),
            _ => None,
        }
    }

    pub fn each_token(&self) -> impl Iterator<Item = &Token> {
        self.tokens.iter().flat_map(|it| &it.token)
    }

    pub fn secret(&self, alias: &str) -> Option<&str> {
        let found = self.secrets.iter().find(|it| it.alias == alias)?;
        str::from_utf8(found.secret.as_deref()?).ok()
    }

    pub fn without(mut self, is_unwanted: impl Fn(&Token) -> bool) -> Self {
        self.tokens.retain(|it| it.token.as_ref().is_some_and(|token| !is_unwanted(token)));
        self
    }

    /// In place of any other of its kind.
    pub fn with(self, token: Token) -> Self {
        let mut rest = self.without(|other| other.kind == token.kind);
        let alias = token.kind.clone();
        rest.tokens.push(Credential { alias, token: Some(token), secret: None });
        rest
    }
}

/// Format 0. It stops early once `allowance` is spent.
fn read_writable(mut bytes: &[u8], all: &mut Credentials, allowance: &Allowance) -> Option<()> {
    let input = &mut bytes;
    for _ in (0..count(input)?).take_while(|_| !allowance.is_spent()) {
        let (alias, token) = (text(input)?, Token::read(input)?);
        all.tokens.push(Credential { alias, token: Some(token), secret: None });
    }
    for _ in (0..count(input)?).take_while(|_| !allowance.is_spent()) {
        let (alias, secret) = (text(input)?, counted(input)?);
        all.secrets.push(Credential { alias, token: None, secret: Some(secret) });
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_are_read_and_a_cut_one_is_refused() {
        let long = [7; 300];
        let old =
            [b"HDTS\0\x01\x01a\x02id\x8e\x01\x2c", &long[..], b"\x01K\x01s\x01\x01b\x01z\0\0"]
                .concat();
        let read = Credentials::read(&old).unwrap();
        let token = read.tokens[0].token.as_ref().unwrap();
        assert_eq!((&token.password[..], &*token.kind), (&long[..], "K"));
        assert_eq!(read.secrets[0].secret.as_deref(), Some(&b"z"[..]));
        assert_eq!(read.to_bytes(), old[..old.len() - 2]);
        let new = [b"HDTS\x01", &*read.encode_length_delimited_to_vec()].concat();
        assert_eq!(Credentials::read(&new).unwrap(), read);
        assert!((1..old.len() - 2).all(|end| Credentials::read(&old[..end]).is_err()));
    }
}
