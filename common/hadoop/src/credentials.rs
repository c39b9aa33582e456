//! Hadoop's file of tokens, and the kinds of token that Creel issues.

use creel_common::credentials::{Secret, Signer};
use creel_common::ids::{AttemptId, ContainerId};
use creel_common::problem::Problem;
use prost::Message;

use crate::messages::{Credential, Credentials, Token};

const MAGIC: &[u8] = b"HDTS";

/// A user's, for the client protocol.
pub const USER_KIND: &str = "RM_DELEGATION_TOKEN";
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

    pub fn for_container(key: &Signer, id: ContainerId, service: &str) -> Self {
        let identifier = format!("{CONTAINER_SCOPE}{id}");
        Self::new("ContainerToken", &identifier, &key.sign(&identifier), service)
    }
}

impl Credentials {
    /// No bytes are no credentials. Padding after the end is passed over.
    pub fn read(bytes: &[u8]) -> Result<Self, Problem> {
        let read = match bytes.strip_prefix(MAGIC) {
            Some([0, rest @ ..]) => read_writable(rest),
            Some([1, rest @ ..]) => Self::decode_length_delimited(rest).ok(),
            _ => bytes.is_empty().then(Self::default),
        };
        read.ok_or_else(|| Problem::invalid("tokens", "these are not Hadoop's credentials"))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [MAGIC, &[1], &self.encode_length_delimited_to_vec()].concat()
    }

    pub fn without(mut self, kind: &str) -> Self {
        self.tokens.retain(|it| it.token.as_ref().is_some_and(|token| token.kind != kind));
        self
    }

    /// In place of any other of its kind.
    pub fn with(self, token: Token) -> Self {
        let mut rest = self.without(&token.kind);
        rest.tokens.push(Credential {
            alias: token.kind.clone(),
            token: Some(token),
            secret: None,
        });
        rest
    }
}

/// The older form, which Spark sends.
fn read_writable(mut bytes: &[u8]) -> Option<Credentials> {
    let (input, mut all) = (&mut bytes, Credentials::default());
    let text = |input: &mut &[u8]| String::from_utf8(counted(input)?).ok();
    for _ in 0..count(input)? {
        let (alias, identifier, password) = (text(input)?, counted(input)?, counted(input)?);
        let token = Token { identifier, password, kind: text(input)?, service: text(input)? };
        all.tokens.push(Credential { alias, token: Some(token), secret: None });
    }
    for _ in 0..count(input)? {
        all.secrets.push(Credential {
            alias: text(input)?,
            token: None,
            secret: Some(counted(input)?),
        });
    }
    Some(all)
}

/// Hadoop's own varint, where it is not negative: a small number, or how many bytes follow.
fn count(input: &mut &[u8]) -> Option<usize> {
    match input.split_off_first()?.cast_signed() {
        small @ 0.. => Some(small as usize),
        mark @ -116..=-113 => {
            let digits = input.split_off(..(-112 - mark) as usize)?;
            Some(digits.iter().fold(0, |number, digit| number << 8 | usize::from(*digit)))
        }
        _ => None,
    }
}

fn counted(input: &mut &[u8]) -> Option<Vec<u8>> {
    let length = count(input)?;
    input.split_off(..length).map(Vec::from)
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
        assert_eq!(Credentials::read(&read.to_bytes()).unwrap(), read);
        assert!((1..old.len() - 2).all(|end| Credentials::read(&old[..end]).is_err()));
    }
}
