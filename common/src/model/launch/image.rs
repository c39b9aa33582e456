//! The name of an OCI image, and the login for its registry.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use smol_str::{SmolStr, format_smolstr};
use utoipa::ToSchema;

use crate::model::credentials::Secret;
use crate::text::{ParseError, checked_name, quoted, refuse};

const MAX_NAME_BYTES: usize = 255;
const MAX_TAG_BYTES: usize = 128;

/// `sha256:` and 64 hexadecimal digits.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(SmolStr);

impl Digest {
    const PREFIX: &str = "sha256:";

    pub fn from_sha256(hash: [u8; 32]) -> Self {
        let digits = String::from_iter(hash.map(|byte| format!("{byte:02x}")));
        Self(format_smolstr!("{}{digits}", Self::PREFIX))
    }

    pub fn hex(&self) -> &str {
        &self.0[Self::PREFIX.len()..]
    }
}

impl FromStr for Digest {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        match text.strip_prefix(Self::PREFIX) {
            Some(hex) if hex.len() == 64 && hex.bytes().all(is_digit) => Ok(Self(text.into())),
            _ => refuse!(
                "{} is not a digest, which is sha256: and 64 hexadecimal digits in lower case",
                quoted(text)
            ),
        }
    }
}

checked_name!(
    Digest,
    "The SHA-256 of an image's manifest or index.",
    "sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
);

/// An image's name in full: `REGISTRY/REPOSITORY`, and then `:TAG`, `@DIGEST` or both.
///
/// It is read as Docker reads it, so `python` is `docker.io/library/python:latest`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ImageRef(SmolStr);

impl ImageRef {
    pub const DOCKER_HUB: &str = "docker.io";

    /// A host, with any port.
    pub fn registry(&self) -> &str {
        self.0.split_once('/').unwrap_or_default().0
    }

    pub fn repository(&self) -> &str {
        self.after_registry().split([':', '@']).next().unwrap_or_default()
    }

    pub fn tag(&self) -> Option<&str> {
        Some(self.after_registry().split('@').next()?.split_once(':')?.1)
    }

    /// Where there is one, it alone decides which image this is.
    pub fn digest(&self) -> Option<Digest> {
        Some(Digest(self.0.split_once('@')?.1.into()))
    }

    /// The image of this repository that has `digest`.
    pub fn at(&self, digest: &Digest) -> Self {
        Self(format_smolstr!("{}/{}@{digest}", self.registry(), self.repository()))
    }

    fn after_registry(&self) -> &str {
        self.0.split_once('/').unwrap_or_default().1
    }
}

impl FromStr for ImageRef {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        const EXAMPLE: &str = "give one such as python:3.13 or registry.example.org/team/app:1.2";
        let (tagged, digest) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        // These two do not repeat the text, since it may hold a password.
        if text.contains("://") {
            refuse!("an image's name is not a URL; {EXAMPLE}");
        }
        if digest.is_some_and(|it| it.contains('/')) {
            refuse!("an image's name holds no login; {EXAMPLE}");
        }
        let digest = digest.map(Digest::from_str).transpose()?;
        let (name, tag) = match tagged.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (tagged, digest.is_none().then_some("latest")),
        };
        let (registry, repository) = match name.split_once('/') {
            Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => {
                (first, rest)
            }
            _ => (Self::DOCKER_HUB, name),
        };
        let registry = match &*registry.to_ascii_lowercase() {
            "index.docker.io" | "registry-1.docker.io" => Self::DOCKER_HUB.to_owned(),
            other => other.to_owned(),
        };
        let is_official = registry == Self::DOCKER_HUB && !repository.contains('/');
        let name = format!("{registry}/{}{repository}", if is_official { "library/" } else { "" });
        let fault = if name.len() > MAX_NAME_BYTES {
            "it is over 255 characters long"
        } else if !is_registry(&registry) {
            "its registry must be a host, with any port"
        } else if !repository.split('/').all(is_part_of_repository) {
            "its repository takes lower-case letters and digits, with `.`, `_`, `-` or `/` between"
        } else if !tag.is_none_or(is_tag) {
            "its tag takes up to 128 letters, digits, `_`, `.` and `-`"
        } else {
            let tag = tag.map(|tag| format!(":{tag}")).unwrap_or_default();
            let digest = digest.map(|digest| format!("@{digest}")).unwrap_or_default();
            return Ok(Self(format_smolstr!("{name}{tag}{digest}")));
        };
        refuse!("{} cannot name an image: {fault}; {EXAMPLE}", quoted(text))
    }
}

checked_name!(
    ImageRef,
    "An OCI image: `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`. Replies spell it in full.",
    "docker.io/library/python:3.13"
);

fn is_registry(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c))
        && !text.ends_with(':')
        && url::Url::parse(&format!("https://{text}")).is_ok()
}

fn is_part_of_repository(part: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    part.starts_with(is_plain)
        && part.ends_with(is_plain)
        && part.chars().all(|c| is_plain(c) || "._-".contains(c))
}

fn is_tag(tag: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
    tag.len() <= MAX_TAG_BYTES
        && tag.starts_with(is_plain)
        && tag.chars().all(|c| is_plain(c) || ".-".contains(c))
}

/// What `docker login` takes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RegistryLogin {
    /// `<token>` says that `password` is an OAuth refresh token.
    pub username: String,
    pub password: Secret,
}

impl RegistryLogin {
    /// The user name by which Docker's credential helpers mark a refresh token.
    pub const REFRESH_TOKEN: &str = "<token>";

    /// From a secret's value, which is `USER:PASSWORD`.
    pub fn in_secret(value: &Secret) -> Option<Self> {
        let (username, password) = value.expose().split_once(':')?;
        Some(Self { username: username.to_owned(), password: Secret::new(password) })
    }

    pub fn as_secret(&self) -> Secret {
        Secret::new(format!("{}:{}", self.username, self.password.expose()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_read_as_docker_reads_it() {
        let digest = Digest::from_sha256([0xab; 32]);
        for (text, registry, repository, tag) in [
            ("python", "docker.io", "library/python", Some("latest")),
            ("index.docker.io/python:3.13-slim", "docker.io", "library/python", Some("3.13-slim")),
            ("team/app", "docker.io", "team/app", Some("latest")),
            ("localhost/app:V1", "localhost", "app", Some("V1")),
            ("Hub.Example.org:5000/a/b__c", "hub.example.org:5000", "a/b__c", Some("latest")),
            ("[::1]:5000/app:1", "[::1]:5000", "app", Some("1")),
            (&format!("host:1/app@{digest}"), "host:1", "app", None),
            (&format!("host:1/app:2@{digest}"), "host:1", "app", Some("2")),
        ] {
            let image: ImageRef = text.parse().unwrap();
            assert_eq!((image.registry(), image.repository()), (registry, repository));
            assert_eq!(image.tag(), tag);
            assert_eq!(image.digest(), text.contains('@').then(|| digest.clone()));
            assert_eq!(image.as_str().parse::<ImageRef>().unwrap(), image);
            assert_eq!(image.at(&digest).as_str(), format!("{registry}/{repository}@{digest}"));
        }
    }

    #[test]
    fn a_bad_name_is_refused_with_the_cause_and_no_password() {
        for (text, cause) in [
            ("", "its repository"),
            ("Python", "lower-case"),
            ("host.org/../v1", "its repository"),
            ("host.org/a?b", "its repository"),
            ("host.org:port/a", "its registry"),
            ("python:", "its tag"),
            ("python@sha256:abc", "64 hexadecimal"),
            ("https://me:hunter2@host.org/a", "not a URL"),
            ("me:hunter2@host.org/a", "no login"),
            (&"a".repeat(250), "over 255"),
        ] {
            let error = text.parse::<ImageRef>().unwrap_err().0;
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
