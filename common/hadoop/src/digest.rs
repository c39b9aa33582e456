//! SASL's DIGEST-MD5 (RFC 2831), as Hadoop uses it: a token's identifier and password, in base64.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use creel_common::credentials::Secret;
use md5::{Digest, Md5};

pub const REALM: &str = "default";
const URI: &str = "/default";

/// What both sides know of one exchange.
pub struct Exchange<'a> {
    pub identifier: &'a str,
    pub password: &'a str,
    pub nonce: &'a str,
    pub client_nonce: &'a str,
}

fn hex_md5(bytes: impl AsRef<[u8]>) -> String {
    Md5::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Exchange<'_> {
    fn proof(&self, method: &str) -> String {
        let Self { identifier, password, nonce, client_nonce } = self;
        let account = format!("{}:{REALM}:{}", BASE64.encode(identifier), BASE64.encode(password));
        let nonces = format!("{nonce}:{client_nonce}");
        let key = hex_md5([&Md5::digest(account)[..], b":", nonces.as_bytes()].concat());
        let subject = hex_md5(format!("{method}:{URI}"));
        hex_md5(format!("{key}:{nonce}:00000001:{client_nonce}:auth:{subject}"))
    }

    /// What a client that has the password sends.
    pub fn response(&self) -> String {
        format!(
            "username=\"{}\",cnonce=\"{}\",response={}",
            BASE64.encode(self.identifier),
            self.client_nonce,
            self.proof("AUTHENTICATE")
        )
    }
}

pub fn challenge(nonce: &str) -> String {
    format!("realm=\"{REALM}\",nonce=\"{nonce}\",qop=\"auth\",charset=utf-8,algorithm=md5-sess")
}

/// A client's answer to the challenge. Its other fields have one right value each, which the proof covers.
pub struct Response<'a> {
    pub identifier: String,
    client_nonce: &'a str,
    proof: &'a str,
}

impl<'a> Response<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        // No value that a Hadoop client sends has a comma or an escape.
        let pairs = str::from_utf8(bytes).ok()?.split(',').filter_map(|it| it.split_once('='));
        let fields =
            BTreeMap::from_iter(pairs.map(|(name, it)| (name.trim(), it.trim_matches('"'))));
        Some(Self {
            identifier: String::from_utf8(BASE64.decode(fields.get("username")?).ok()?).ok()?,
            client_nonce: fields.get("cnonce")?,
            proof: fields.get("response")?,
        })
    }

    /// The server's own proof, if the client's is right.
    pub fn verify(&self, password: &Secret, nonce: &str) -> Option<String> {
        let Self { identifier, client_nonce, proof } = self;
        let exchange = Exchange { identifier, password: password.expose(), nonce, client_nonce };
        let expected: Secret = exchange.proof("AUTHENTICATE").parse().ok()?;
        expected.matches(proof).then(|| format!("rspauth={}", exchange.proof("")))
    }
}
