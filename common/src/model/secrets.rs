//! The names of users' secrets.

use std::str::FromStr;

use smol_str::{SmolStr, format_smolstr};

use crate::model::launch::ImageRef;
use crate::text::{ParseError, checked_name, refuse};

/// Linux takes 128 KiB for one variable.
pub const MAX_SECRET_BYTES: usize = 64 << 10;
const MAX_NAME_BYTES: usize = 255;
const OWN_LOGIN: &str = "registry:";
const DOCKERS_LOGIN: &str = "docker-login:";

/// The name of a variable, or else of the login for a registry.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SecretName(SmolStr);

impl SecretName {
    /// The one that its user set, which comes first, and the copy of what `docker login` saved.
    pub fn of_logins(image: &ImageRef) -> [Self; 2] {
        let registry = image.registry().to_ascii_lowercase();
        [OWN_LOGIN, DOCKERS_LOGIN].map(|kind| Self(format_smolstr!("{kind}{registry}")))
    }

    /// Its value is `USER:PASSWORD`, and no task is given it.
    pub fn is_login(&self) -> bool {
        self.0.contains(':')
    }
}

impl FromStr for SecretName {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let is_made_of = |text: &str, others: &str| {
            (1..=MAX_NAME_BYTES).contains(&text.len())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        };
        let host = [OWN_LOGIN, DOCKERS_LOGIN].into_iter().find_map(|kind| text.strip_prefix(kind));
        match host {
            Some(host) if is_made_of(host, ".-_:[]") => Ok(Self(text.to_ascii_lowercase().into())),
            None if text.starts_with("CREEL_") => {
                refuse!("names that begin with CREEL_ are for Creel's own variables")
            }
            None if is_made_of(text, "_") && !text.starts_with(|c: char| c.is_ascii_digit()) => {
                Ok(Self(text.into()))
            }
            // The text is not repeated, since it may be NAME=VALUE.
            _ => refuse!(
                "a secret's name is that of a variable, such as HF_TOKEN, or is registry:HOST; its value is given apart"
            ),
        }
    }
}

checked_name!(SecretName, "A variable's name, or `registry:HOST`.", "HF_TOKEN");
