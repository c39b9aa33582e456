//! Hadoop's file of tokens, and the kinds of token that Creel issues.

use creel_common::credentials::{Secret, Signer};
use creel_common::ids::{AttemptId, ContainerId};
use creel_common::problem::Problem;
use creel_common::server::Allowance;

use crate::decode::within_allowance;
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

    pub fn without(mut self, kind: &str) -> Self {
        self.tokens.retain(|it| it.token.as_ref().is_some_and(|token| token.kind != kind));
        self
    }

    /// In place of any other of its kind.
    pub fn with(self, token: Token) -> Self {
        let mut rest = self.without(&token.kind);
        let alias = token.kind.clone();
        rest.tokens.push(Credential { alias, token: Some(token), secret: None });
        rest
    }
}

/// Format 0. It stops early once `allowance` is spent.
fn read_writable(mut bytes: &[u8], all: &mut Credentials, allowance: &Allowance) -> Option<()> {
    let input = &mut bytes;
    let text = |input: &mut &[u8]| String::from_utf8(counted(input)?).ok();
    for _ in (0..count(input)?).take_while(|_| !allowance.is_spent()) {
        let (alias, identifier, password) = (text(input)?, counted(input)?, counted(input)?);
        let token = Token { identifier, password, kind: text(input)?, service: text(input)? };
        all.tokens.push(Credential { alias, token: Some(token), secret: None });
    }
    for _ in (0..count(input)?).take_while(|_| !allowance.is_spent()) {
        let (alias, secret) = (text(input)?, counted(input)?);
        all.secrets.push(Credential { alias, token: None, secret: Some(secret) });
    }
    Some(())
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

fn write_count(output: &mut Vec<u8>, count: usize) {
    let digits = count.to_be_bytes();
    let digits = &digits[(count | 1).leading_zeros() as usize / 8..];
    if count > i8::MAX as usize {
        output.push((-112 - digits.len() as i8).cast_unsigned());
    }
    output.extend(digits);
}

fn write_counted(output: &mut Vec<u8>, bytes: &[u8]) {
    write_count(output, bytes.len());
    output.extend(bytes);
}

#[cfg(test)]
mod tests {
    use prost::Message;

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

    #[test]
    fn counts_are_written_as_hadoop_writes_them() {
        let cases: [(usize, &[u8]); 5] = [
            (0, b"\0"),
            (127, b"\x7f"),
            (128, b"\x8f\x80"),
            (256, b"\x8e\x01\0"),
            (1 << 16, b"\x8d\x01\0\0"),
        ];
        for (count, expected) in cases {
            let mut written = Vec::new();
            write_count(&mut written, count);
            assert_eq!(written, expected);
        }
    }
}
