//! Names of hosts, racks, users, groups and gangs.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use smol_str::SmolStr;

use crate::text::{ParseError, check_word, checked_name, quoted, refuse};

/// A node's name, as it was written. Matching goes through [`HostName::folded`].
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostName(SmolStr);

impl HostName {
    /// The name in lower case.
    pub fn folded(&self) -> Cow<'_, str> {
        fold_case(&self.0)
    }

    /// Whether it has only one label.
    pub fn is_short(&self) -> bool {
        !self.0.contains('.')
    }

    /// The first label in lower case. An IP address has no labels, and is its own stem.
    pub fn stem(&self) -> Cow<'_, str> {
        match self.0.split_once('.') {
            Some((first, _)) if self.0.parse::<Ipv4Addr>().is_err() => fold_case(first),
            _ => self.folded(),
        }
    }
}

pub(crate) fn fold_case(text: &str) -> Cow<'_, str> {
    if text.bytes().any(|byte| byte.is_ascii_uppercase()) {
        Cow::Owned(text.to_ascii_lowercase())
    } else {
        Cow::Borrowed(text)
    }
}

impl FromStr for HostName {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        check_word("a host name", text, 253, "._-")?;
        // A fully qualified name may end in the root's dot.
        let name = text.strip_suffix('.').unwrap_or(text);
        if name.as_bytes().split(|byte| *byte == b'.').any(<[u8]>::is_empty) {
            refuse!("{} is not a host name: it has an empty label", quoted(text));
        }
        Ok(Self(name.into()))
    }
}

/// Where others reach a node: a host name or an IP address, with no port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address(SmolStr);

impl Address {
    pub fn url(&self, port: u16, has_tls: bool) -> String {
        let scheme = if has_tls { "https" } else { "http" };
        if self.0.contains(':') {
            format!("{scheme}://[{}]:{port}", self.0)
        } else {
            format!("{scheme}://{}:{port}", self.0)
        }
    }
}

impl FromStr for Address {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.parse::<IpAddr>().is_err() && text.parse::<HostName>().is_err() {
            refuse!(
                "{} is not an address: give a host name or an IP address, with no port",
                quoted(text)
            );
        }
        Ok(Self(text.into()))
    }
}

/// A rack's path. `r1` means `/r1`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rack(SmolStr);

impl Default for Rack {
    fn default() -> Self {
        Self("/default-rack".into())
    }
}

impl FromStr for Rack {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        check_word("a rack", text, 255, "/._:-")?;
        let parts: Vec<&str> = text.split('/').filter(|part| !part.is_empty()).collect();
        if parts.is_empty() {
            refuse!("{} is not a rack: give a path such as /r1", quoted(text));
        }
        Ok(Self(format!("/{}", parts.join("/")).into()))
    }
}

/// Whom a token speaks for, and who owns an application.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UserName(SmolStr);

impl UserName {
    /// The user of an admin token that names none.
    pub fn admin() -> Self {
        Self("admin".into())
    }
}

impl FromStr for UserName {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        check_word("a user name", text, 128, "._@-")?;
        if text.starts_with('@') {
            refuse!("{} is not a user name: a leading @ marks a group", quoted(text));
        }
        Ok(Self(text.into()))
    }
}

/// A group of users: one of the configuration's, or of the system's.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupName(SmolStr);

impl FromStr for GroupName {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        // A directory's groups have spaces and backslashes, as in `CORP\domain users`.
        check_word("a group's name", text, 128, "._@-\\ ")?;
        if text.starts_with('@') || text.trim() != text {
            refuse!(
                "{} is not a group's name: leave out the @ or the space at its edge",
                quoted(text)
            );
        }
        Ok(Self(text.into()))
    }
}

/// What the asks of one gang have in common.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GangName(SmolStr);

impl FromStr for GangName {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        check_word("a gang's name", text, 128, "._:-")?;
        Ok(Self(text.into()))
    }
}

checked_name!(GroupName, "A group's name.", "analysts");
checked_name!(GangName, "A gang's name.", "all");
checked_name!(
    HostName,
    "A node's name. Case is ignored, and short and qualified names match.",
    "node1"
);
checked_name!(Address, "A host name or an IP address.", "node1.example.com");
checked_name!(Rack, "A rack's path. `r1` means `/r1`.", "/rack1");
checked_name!(UserName, "A user's name.", "alice");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stem_is_the_first_label_except_in_an_ip_address() {
        let stem = |name: &str| name.parse::<HostName>().unwrap().stem().into_owned();
        assert_eq!(stem("Node1.Example.com."), "node1");
        assert_eq!(stem("NODE1"), "node1");
        assert_eq!(stem("10.0.0.1"), "10.0.0.1");
    }

    #[test]
    fn racks_are_normalised_paths() {
        for text in ["dc/r1", "/dc/r1", "/dc//r1/"] {
            assert_eq!(text.parse::<Rack>().unwrap().as_str(), "/dc/r1");
        }
        assert!("/".parse::<Rack>().is_err());
    }

    #[test]
    fn an_address_cannot_reshape_a_url() {
        for text in ["a/b", "a:80", "user@host", "a?b", "..", ""] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
        assert_eq!("::1".parse::<Address>().unwrap().url(80, false), "http://[::1]:80");
    }
}
