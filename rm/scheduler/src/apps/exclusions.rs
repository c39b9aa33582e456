//! Nodes and racks that must not be used: a blacklist, or a request's `avoid_nodes`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use creel_common::names::{HostName, Rack};
use creel_common::text::ParseError;

use crate::nodes::Node;

/// A node or, written with a leading `/`, a rack.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Exclusion {
    Node(HostName),
    Rack(Rack),
}

impl FromStr for Exclusion {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.starts_with('/') {
            text.parse().map(Self::Rack)
        } else {
            text.parse().map(Self::Node)
        }
    }
}

/// An ambiguous short name excludes every node that it might mean.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Exclusions {
    hosts_by_stem: BTreeMap<Box<str>, Vec<HostName>>,
    racks: BTreeSet<Rack>,
}

impl Exclusions {
    pub fn add(&mut self, exclusion: Exclusion) {
        match exclusion {
            Exclusion::Rack(rack) => drop(self.racks.insert(rack)),
            Exclusion::Node(name) => {
                let hosts = self.hosts_by_stem.entry(name.stem().into()).or_default();
                if !hosts.iter().any(|host| host.folded() == name.folded()) {
                    hosts.push(name);
                }
            }
        }
    }

    pub fn remove(&mut self, exclusion: &Exclusion) {
        match exclusion {
            Exclusion::Rack(rack) => drop(self.racks.remove(rack)),
            Exclusion::Node(name) => {
                let stem = name.stem();
                let mut hosts = self.hosts_by_stem.remove(&*stem).unwrap_or_default();
                hosts.retain(|host| !may_be_one_host(host, name));
                if !hosts.is_empty() {
                    self.hosts_by_stem.insert(stem.into(), hosts);
                }
            }
        }
    }

    pub fn covers(&self, node: &Node) -> bool {
        let hosts = self.hosts_by_stem.get(&*node.stem);
        hosts.is_some_and(|hosts| hosts.iter().any(|host| may_be_one_host(host, node.name())))
            || self.racks.contains(node.rack())
    }

    pub fn entries(&self) -> Vec<String> {
        let hosts = self.hosts_by_stem.values().flatten().map(|host| host as &dyn fmt::Display);
        hosts
            .chain(self.racks.iter().map(|rack| rack as &dyn fmt::Display))
            .map(ToString::to_string)
            .collect()
    }
}

impl FromIterator<Exclusion> for Exclusions {
    fn from_iter<I: IntoIterator<Item = Exclusion>>(entries: I) -> Self {
        let mut exclusions = Self::default();
        entries.into_iter().for_each(|entry| exclusions.add(entry));
        exclusions
    }
}

/// For two names with the same stem.
fn may_be_one_host(a: &HostName, b: &HostName) -> bool {
    a.is_short() || b.is_short() || a.folded() == b.folded()
}
