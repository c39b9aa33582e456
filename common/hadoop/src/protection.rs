//! SASL's security layers, which sign or encrypt all that follows signing in.

use cbc::cipher::{BlockModeDecrypt, BlockModeEncrypt, KeyIvInit};
use des::TdesEde2;
use hmac::{Hmac, KeyInit, Mac};
use md5::{Digest, Md5};

const BLOCK_BYTES: usize = 8;
const MAC_BYTES: usize = 10;
const MESSAGE_TYPE: [u8; 2] = [0, 1];

/// As `hadoop.rpc.protection` names them, weakest first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protection {
    #[default]
    Authentication,
    Integrity,
    Privacy,
}

impl Protection {
    pub const ALL: [Self; 3] = [Self::Authentication, Self::Integrity, Self::Privacy];

    pub fn name(self) -> &'static str {
        ["authentication", "integrity", "privacy"][self as usize]
    }

    /// DIGEST-MD5's name for it.
    pub fn qop(self) -> &'static str {
        ["auth", "auth-int", "auth-conf"][self as usize]
    }

    /// GSSAPI's flag for it.
    pub fn bit(self) -> u8 {
        1 << self as u8
    }

    pub fn and_stronger(self) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(move |it| *it >= self)
    }
}

/// `None` ends the connection.
pub trait Wrapper: Send {
    fn wrap(&mut self, plain: &[u8]) -> Option<Vec<u8>>;
    fn unwrap(&mut self, wrapped: &[u8]) -> Option<Vec<u8>>;
}

/// DIGEST-MD5's layer (RFC 2831, sections 2.3 and 2.4), with triple DES.
pub struct DigestWrapper {
    sent: Direction<cbc::Encryptor<TdesEde2>>,
    received: Direction<cbc::Decryptor<TdesEde2>>,
}

struct Direction<Cipher> {
    signing_key: [u8; 16],
    /// Its chaining goes on from one message to the next.
    cipher: Option<Cipher>,
    sequence: u32,
}

impl<Cipher: KeyIvInit> Direction<Cipher> {
    fn new(session_key: &[u8], way: &str, protection: Protection) -> Option<Self> {
        let derive = |text: String| Md5::digest([session_key, text.as_bytes()].concat());
        let signing = derive(format!("Digest session key to {way} signing key magic constant"));
        let sealing = derive(format!("Digest H(A1) to {way} sealing key magic constant"));
        // Each byte of a DES key has seven bits, and one of parity that nothing reads.
        let bits = u128::from_be_bytes(sealing.into());
        let key: [u8; 16] = std::array::from_fn(|at| (bits >> (120 - 7 * at)) as u8);
        let cipher = Cipher::new_from_slices(&key, &sealing[8..]).ok()?;
        let cipher = (protection == Protection::Privacy).then_some(cipher);
        Some(Self { signing_key: signing.into(), cipher, sequence: 0 })
    }

    /// The signer of the next message, and what ends that.
    fn next(&mut self, message: &[u8]) -> Option<(Hmac<Md5>, Vec<u8>)> {
        let sequence = self.sequence.to_be_bytes();
        self.sequence = self.sequence.checked_add(1)?;
        let mac = Hmac::<Md5>::new_from_slice(&self.signing_key).ok()?;
        Some((
            mac.chain_update(sequence).chain_update(message),
            [&MESSAGE_TYPE, &sequence[..]].concat(),
        ))
    }
}

impl DigestWrapper {
    pub fn new(session_key: &[u8], protection: Protection, is_server: bool) -> Option<Self> {
        let mut ways = ["client-to-server", "server-to-client"];
        ways.rotate_left(is_server.into());
        Some(Self {
            sent: Direction::new(session_key, ways[0], protection)?,
            received: Direction::new(session_key, ways[1], protection)?,
        })
    }
}

impl Wrapper for DigestWrapper {
    fn wrap(&mut self, plain: &[u8]) -> Option<Vec<u8>> {
        let ((mac, trailer), mut body) = (self.sent.next(plain)?, plain.to_vec());
        if self.sent.cipher.is_some() {
            let padding = BLOCK_BYTES - (plain.len() + MAC_BYTES) % BLOCK_BYTES;
            body.resize(plain.len() + padding, padding as u8);
        }
        body.extend(&mac.finalize().into_bytes()[..MAC_BYTES]);
        if let Some(cipher) = &mut self.sent.cipher {
            let blocks = body.as_chunks_mut::<BLOCK_BYTES>().0;
            blocks.iter_mut().for_each(|block| cipher.encrypt_block(block.into()));
        }
        Some([body, trailer].concat())
    }

    fn unwrap(&mut self, wrapped: &[u8]) -> Option<Vec<u8>> {
        let (body, trailer) = wrapped.split_last_chunk::<6>()?;
        let mut body = body.to_vec();
        if let Some(cipher) = &mut self.received.cipher {
            let (blocks, []) = body.as_chunks_mut::<BLOCK_BYTES>() else { return None };
            blocks.iter_mut().for_each(|block| cipher.decrypt_block(block.into()));
        }
        let (padded, tag) = body.split_last_chunk::<MAC_BYTES>()?;
        let padding = if self.received.cipher.is_some() { *padded.last()? } else { 0 };
        let plain = &padded[..padded.len().checked_sub(padding.into())?];
        let (mac, expected) = self.received.next(plain)?;
        (mac.verify_truncated_left(tag).is_ok() && expected == trailer).then(|| plain.to_vec())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_is_changed_or_repeated_is_refused() {
        for protection in [Protection::Integrity, Protection::Privacy] {
            let end = |is_server| DigestWrapper::new(b"key", protection, is_server).unwrap();
            let (mut client, mut server) = (end(false), end(true));
            let sent = [&b"a first call"[..], b""].map(|it| client.wrap(it).unwrap());
            assert_eq!(sent[0].starts_with(b"a first"), protection == Protection::Integrity);
            assert_eq!(server.unwrap(&sent[0]).unwrap(), b"a first call");
            assert_eq!(server.unwrap(&sent[1]).unwrap(), b"");
            assert_eq!(server.unwrap(&sent[1]), None);
            assert_eq!(end(false).unwrap(&sent[0]), None);
            for at in 0..sent[0].len() {
                let mut changed = sent[0].clone();
                changed[at] ^= 1;
                assert_eq!(end(true).unwrap(&changed), None);
            }
        }
    }
}
