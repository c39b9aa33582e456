//! Credentials: an identifier plus an HMAC of it, so that a verifier can recompute the secret.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use crate::text::{ParseError, named_enum, refuse};

const TOKEN_PREFIX: &str = "creel.";

named_enum! {
    /// What the holder of an issued token may do.
    Role {
        /// Everything but the node protocol.
        "admin" => Admin,
        /// Submit applications, manage its own, and read the cluster.
        "user" => User,
        /// Read everything but launch specs and logs.
        "viewer" => Viewer,
        /// Join a node to the cluster.
        "node" => Node,
    }
}

/// Text that must stay out of logs. It has no `Display`, and its `Debug` hides it.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    /// 256 fresh random bits.
    pub fn generate() -> std::io::Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string()))?;
        Ok(Self(BASE64.encode(bytes)))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// A one-way digest, safe to store.
    pub fn fingerprint(&self) -> String {
        fingerprint(self.0.as_bytes())
    }

    /// Compares digests, so that the time taken tells nothing about the secret.
    pub fn matches(&self, other: &str) -> bool {
        Sha256::digest(&self.0) == Sha256::digest(other)
    }
}

/// The SHA-256 of `bytes`, as text.
pub fn fingerprint(bytes: &[u8]) -> String {
    BASE64.encode(Sha256::digest(bytes))
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.matches(&other.0)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

impl FromStr for Secret {
    type Err = ParseError;

    /// Reads a token as it was saved or pasted. The error never repeats it.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let token = text.trim_start_matches('\u{feff}').trim();
        if token.is_empty() {
            refuse!("the token is empty");
        }
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            refuse!("a token is one word of printable ASCII, and this is not");
        }
        Ok(Self(token.to_owned()))
    }
}

/// Makes and checks tokens with the cluster's key.
#[derive(Clone)]
pub struct Signer(Hmac<Sha256>);

impl Signer {
    pub fn new(key: &Secret) -> Self {
        Self(Hmac::new_from_slice(key.0.as_bytes()).expect("HMAC takes a key of any length"))
    }

    /// The token for `identifier`, which is the same every time.
    pub fn sign(&self, identifier: &str) -> Secret {
        let mac = self.0.clone().chain_update(identifier).finalize().into_bytes();
        Secret(format!("{TOKEN_PREFIX}{identifier}.{}", BASE64.encode(mac)))
    }

    /// The identifier in `token`, if this key signed it.
    pub fn verify<'a>(&self, token: &'a str) -> Option<&'a str> {
        let (identifier, mac) = token.strip_prefix(TOKEN_PREFIX)?.rsplit_once('.')?;
        let mac = BASE64.decode(mac).ok()?;
        self.0.clone().chain_update(identifier).verify_slice(&mac).ok()?;
        Some(identifier)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_untouched_token_of_the_same_key_verifies() {
        let signer = Signer::new(&Secret::generate().unwrap());
        let token = signer.sign("issued.1");
        assert_eq!(signer.verify(token.expose()), Some("issued.1"));
        assert_eq!(signer.verify(&token.expose().replace("issued.1", "issued.2")), None);
        assert_eq!(signer.verify("creel.issued.1."), None);
        assert_eq!(Signer::new(&Secret::generate().unwrap()).verify(token.expose()), None);
    }

    #[test]
    fn a_saved_token_reads_as_a_clean_one_and_never_prints() {
        let secret: Secret = "\u{feff}abc\r\n".parse().unwrap();
        assert_eq!(secret.expose(), "abc");
        assert!(!format!("{secret:?}").contains("abc"));
    }
}
