//! SASL's DIGEST-MD5 (RFC 2831), as Hadoop uses it: a token's identifier and password, in base64.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use creel_common::credentials::Secret;
use md5::{Digest, Md5};

use crate::protection::{DigestWrapper, Protection, Wrapper};

pub const REALM: &str = "default";
const URI: &str = "/default";

/// What both sides know of one exchange.
pub struct Exchange<'a> {
    pub identifier: &'a str,
    pub password: &'a str,
    pub nonce: &'a str,
    pub client_nonce: &'a str,
    pub protection: Protection,
}

fn hex_md5(bytes: impl AsRef<[u8]>) -> String {
    Md5::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Exchange<'_> {
    fn secret(&self) -> Vec<u8> {
        let Self { identifier, password, nonce, client_nonce, .. } = self;
        let account = format!("{}:{REALM}:{}", BASE64.encode(identifier), BASE64.encode(password));
        let nonces = format!("{nonce}:{client_nonce}");
        [&Md5::digest(account)[..], b":", nonces.as_bytes()].concat()
    }

    fn has_layer(&self) -> bool {
        self.protection > Protection::Authentication
    }

    fn proof(&self, method: &str) -> String {
        let (Self { nonce, client_nonce, .. }, qop) = (self, self.protection.qop());
        let body = if self.has_layer() { format!(":{:032}", 0) } else { String::new() };
        let (key, subject) = (hex_md5(self.secret()), hex_md5(format!("{method}:{URI}{body}")));
        hex_md5(format!("{key}:{nonce}:00000001:{client_nonce}:{qop}:{subject}"))
    }

    /// For all that follows, unless that goes as it is.
    pub fn wrapper(&self, is_server: bool) -> Option<Box<dyn Wrapper>> {
        let key = Some(Md5::digest(self.secret())).filter(|_| self.has_layer())?;
        Some(Box::new(DigestWrapper::new(&key, self.protection, is_server)?))
    }

    /// What a client that has the password sends.
    pub fn response(&self) -> String {
        format!(
            "username=\"{}\",cnonce=\"{}\",qop={},response={}",
            BASE64.encode(self.identifier),
            self.client_nonce,
            self.protection.qop(),
            self.proof("AUTHENTICATE")
        )
    }
}

pub fn challenge(nonce: &str, least: Protection) -> String {
    let qop = Vec::from_iter(least.and_stronger().map(Protection::qop)).join(",");
    format!(
        "realm=\"{REALM}\",nonce=\"{nonce}\",qop=\"{qop}\",charset=utf-8,cipher=\"3des\",algorithm=md5-sess"
    )
}

/// A client's answer to the challenge. Its other fields have one right value each, which the proof covers.
pub struct Response<'a> {
    pub identifier: String,
    pub protection: Protection,
    client_nonce: &'a str,
    proof: &'a str,
}

impl<'a> Response<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        // No value that a Hadoop client sends has a comma or an escape.
        let pairs = str::from_utf8(bytes).ok()?.split(',').filter_map(|it| it.split_once('='));
        let fields =
            BTreeMap::from_iter(pairs.map(|(name, it)| (name.trim(), it.trim_matches('"'))));
        let qop = fields.get("qop").copied().unwrap_or("auth");
        Some(Self {
            protection: Protection::ALL.into_iter().find(|it| it.qop() == qop)?,
            identifier: String::from_utf8(BASE64.decode(fields.get("username")?).ok()?).ok()?,
            client_nonce: fields.get("cnonce")?,
            proof: fields.get("response")?,
        })
    }

    /// The server's own proof, and its end of any layer, if the client's proof is right.
    pub fn verify(
        &self,
        password: &Secret,
        nonce: &str,
    ) -> Option<(String, Option<Box<dyn Wrapper>>)> {
        let Self { ref identifier, client_nonce, proof, protection } = *self;
        let password = password.expose();
        let exchange = Exchange { identifier, password, nonce, client_nonce, protection };
        let expected: Secret = exchange.proof("AUTHENTICATE").parse().ok()?;
        let wrapper = exchange.wrapper(true);
        (expected.matches(proof) && wrapper.is_some() == exchange.has_layer())
            .then(|| (format!("rspauth={}", exchange.proof("")), wrapper))
    }
}
