//! The `@gang.name@` tokens, with which the members of a gang find each other.

use std::cell::LazyCell;

use serde::{Deserialize, Serialize};

use super::tokens::{self, Token};
use super::{LaunchSpec, MAX_SPEC_BYTES};
use crate::model::names::Address;
use crate::text::problem::Problem;

/// Where one container of a gang is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GangMember {
    pub address: Address,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<u32>,
}

/// A stretch of a gang's members that each have the same number of ports.
#[derive(Debug, Clone, Copy)]
pub struct GangPart {
    pub members: u64,
    pub ports: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum GangToken {
    Size,
    Hosts,
    Index,
    LocalSize,
    LocalIndex,
    Address { member: usize },
    Port { member: usize, position: usize },
}

impl GangToken {
    pub const EXAMPLES: &[&str] =
        &["size", "hosts", "index", "local_size", "local_index", "0.address", "0.ports.0"];

    pub fn named(name: &str) -> Option<Self> {
        Some(match name.split('.').collect::<Vec<_>>()[..] {
            ["size"] => Self::Size,
            ["hosts"] => Self::Hosts,
            ["index"] => Self::Index,
            ["local_size"] => Self::LocalSize,
            ["local_index"] => Self::LocalIndex,
            [member, "address"] => Self::Address { member: member.parse().ok()? },
            [member, "ports", position] => {
                Self::Port { member: member.parse().ok()?, position: position.parse().ok()? }
            }
            _ => return None,
        })
    }

    /// `local` gives the members that have the address of the one at `own`.
    fn value<'a>(
        self,
        members: &[GangMember],
        own: usize,
        local: impl Fn() -> &'a [usize],
    ) -> Option<String> {
        Some(match self {
            Self::Size => members.len().to_string(),
            Self::Hosts => {
                members.iter().map(|member| member.address.as_str()).collect::<Vec<_>>().join(",")
            }
            Self::Index => own.to_string(),
            Self::LocalSize => local().len().to_string(),
            Self::LocalIndex => local().binary_search(&own).ok()?.to_string(),
            Self::Address { member } => members.get(member)?.address.to_string(),
            Self::Port { member, position } => {
                members.get(member)?.ports.get(position)?.to_string()
            }
        })
    }

    fn check(self, gang: &[GangPart]) -> Result<(), String> {
        let (member, position) = match self {
            _ if gang.is_empty() => return Err("a @gang.…@ token needs a `gang`".to_owned()),
            Self::Size | Self::Hosts | Self::Index | Self::LocalSize | Self::LocalIndex => {
                return Ok(());
            }
            Self::Address { member } => (member, None),
            Self::Port { member, position } => (member, Some(position as u64)),
        };
        let mut size = 0;
        let part = gang.iter().find(|part| {
            size += part.members;
            size > member as u64
        });
        match (part, position) {
            (None, _) => Err(format!(
                "the gang has {size} members, numbered from 0, so there is no @gang.{member}.…@"
            )),
            (Some(GangPart { ports, .. }), Some(position)) if position >= *ports => Err(format!(
                "@gang.{member}.ports.{position}@ needs `ports` above {position} in that member's resources, which has {ports}"
            )),
            _ => Ok(()),
        }
    }
}

impl LaunchSpec {
    /// Checks its gang tokens against `gang`, which is empty for a container that is in none.
    pub fn check_gang(&self, gang: &[GangPart]) -> Result<(), Problem> {
        for (field, text) in self.templates() {
            for token in tokens::tokens(text) {
                if let Ok(Token::Gang(token)) = token {
                    token.check(gang).map_err(|detail| field.invalid(detail))?;
                }
            }
        }
        Ok(())
    }

    /// The spec for the member at `own`, with its gang tokens replaced.
    pub fn for_member(&self, members: &[GangMember], own: usize) -> Self {
        let local = LazyCell::new(|| {
            let address = members.get(own).map(|member| &member.address);
            Vec::from_iter((0..members.len()).filter(|at| Some(&members[*at].address) == address))
        });
        // Once past the limit it stops growing, and the node refuses it.
        let mut added = 0;
        let mut value = |name: &str| {
            let value = GangToken::named(name).filter(|_| added <= MAX_SPEC_BYTES)?.value(
                members,
                own,
                || &local[..],
            )?;
            added += value.len();
            Some(value)
        };
        self.with_texts(self.templates().map(|(_, text)| tokens::fill(text, "gang", &mut value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gang_tokens_are_filled_in_and_the_rest_is_left_for_the_node() {
        let members: Vec<GangMember> =
            serde_json::from_str(r#"[{"address": "a", "ports": [7, 8]}, {"address": "b"}]"#)
                .unwrap();
        let spec = LaunchSpec::command([
            "@gang.index@/@GANG.size@ @gang.hosts@",
            "@gang.0.address@:@gang.0.ports.1@ @@gang.size@ @node.name@",
        ]);
        assert_eq!(
            spec.for_member(&members, 1).command,
            ["1/2 a,b", "a:8 @@gang.size@ @node.name@"]
        );
    }

    #[test]
    fn members_at_one_address_have_local_numbers() {
        let member =
            |address: &str| GangMember { address: address.parse().unwrap(), ports: Vec::new() };
        let (members, spec) = (
            ["a", "b", "a"].map(member),
            LaunchSpec::command(["@gang.local_index@/@gang.local_size@"]),
        );
        let filled = [0, 1, 2].map(|own| spec.for_member(&members, own).command.concat());
        assert_eq!(filled, ["0/2", "0/1", "1/2"]);
    }

    #[test]
    fn a_token_beyond_its_gang_is_refused() {
        let gang = [GangPart { members: 1, ports: 1 }, GangPart { members: 2, ports: 0 }];
        let check = |text, gang| {
            LaunchSpec::command([text]).check_gang(gang).map_err(|problem| problem.detail)
        };
        assert_eq!(check("@gang.0.ports.0@ @gang.2.address@", &gang[..]), Ok(()));
        assert!(check("@gang.3.address@", &gang).unwrap_err().contains("has 3 members"));
        assert!(check("@gang.1.ports.0@", &gang).unwrap_err().contains("which has 0"));
        assert!(check("@gang.size@", &[]).unwrap_err().contains("needs a `gang`"));
    }
}
