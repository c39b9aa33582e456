//! The file of keys that encrypt users' secrets. It is no part of the database, or of a backup.
//!
//! It is read at each use, so a copy takes effect at once. Its first line encrypts, and any decrypts.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use creel_common::credentials::Secret;
use creel_common::document::Document;
use creel_common::server::{check_private, write_private};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::SystemRandom;

pub struct KeyFile(PathBuf);

pub(super) struct Keys(Vec<LessSafeKey>);

impl KeyFile {
    /// The one in the data directory, which is made if it is not there.
    pub fn own(path: PathBuf) -> Result<Self> {
        if !path.exists() {
            write_private(&path, Secret::generate()?.expose())?;
        }
        // A copy of the directory may have opened it.
        if check_private(&path).is_err() {
            std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        }
        Self::given(path)
    }

    pub fn given(path: PathBuf) -> Result<Self> {
        let file = Self(path);
        file.read().map(|_| file)
    }

    pub(super) fn read(&self) -> Result<Keys> {
        let document = Document::read(&self.0)?;
        check_private(&self.0)?;
        let key = |line: &str| {
            // Either alphabet of Base64, with or without padding.
            let text = line.trim_end_matches('=').replace('+', "-").replace('/', "_");
            UnboundKey::new(&AES_256_GCM, &BASE64.decode(text).ok()?).ok().map(LessSafeKey::new)
        };
        let keys: Option<Vec<_>> = document.text().split_whitespace().map(key).collect();
        keys.filter(|keys| !keys.is_empty()).map(Keys).with_context(|| {
            let path = self.0.display();
            format!("each line of {path} must be a key of 32 bytes in Base64, as `openssl rand -base64 32` prints")
        })
    }
}

impl Keys {
    /// `owner` says whose secret it is and which, so that no row can stand in for another.
    pub fn seal(&self, owner: &str, value: &Secret) -> Result<String> {
        let failed = |_| anyhow!("it cannot be encrypted");
        let nonce: [u8; NONCE_LEN] =
            ring::rand::generate(&SystemRandom::new()).map_err(failed)?.expose();
        let mut sealed = value.expose().as_bytes().to_vec();
        let unique = Nonce::assume_unique_for_key(nonce);
        self.0[0]
            .seal_in_place_append_tag(unique, Aad::from(owner), &mut sealed)
            .map_err(failed)?;
        Ok(BASE64.encode([&nonce[..], &sealed].concat()))
    }

    /// `None` if none of these keys sealed it for `owner`.
    pub fn open(&self, owner: &str, sealed: &str) -> Option<Secret> {
        let bytes = BASE64.decode(sealed).ok()?;
        let (nonce, sealed) = bytes.split_first_chunk()?;
        self.0.iter().find_map(|key| {
            let (nonce, mut text) = (Nonce::assume_unique_for_key(*nonce), sealed.to_vec());
            let value = key.open_in_place(nonce, Aad::from(owner), &mut text).ok()?;
            str::from_utf8(value).ok().map(Secret::new)
        })
    }
}
