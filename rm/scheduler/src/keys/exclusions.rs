//! Nodes and racks that must not be used: a blacklist, or a request's `avoid_nodes`.

use std::collections::BTreeSet;
use std::ops::Bound::{Included, Unbounded};
use std::str::FromStr;

use creel_common::names::{HostName, Rack};
use creel_common::sparse::MayBeEmpty;
use creel_common::text::ParseError;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

/// A node or, written with a leading `/`, a rack.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Exclusions {
    /// Whole names in lower case.
    hosts: BTreeSet<SmolStr>,
    racks: BTreeSet<Rack>,
}

pub static NO_EXCLUSIONS: Exclusions =
    Exclusions { hosts: BTreeSet::new(), racks: BTreeSet::new() };

impl MayBeEmpty for Exclusions {
    const EMPTY: &'static Self = &NO_EXCLUSIONS;
}

impl Exclusions {
    pub fn add(&mut self, exclusion: Exclusion) {
        match exclusion {
            Exclusion::Rack(rack) => self.racks.insert(rack),
            Exclusion::Node(name) => self.hosts.insert(name.folded().into()),
        };
    }

    /// Removes a node under any name that might mean it.
    pub fn remove(&mut self, exclusion: &Exclusion) {
        match exclusion {
            Exclusion::Rack(rack) => drop(self.racks.remove(rack)),
            Exclusion::Node(name) => {
                let stem = name.stem();
                let longer = Vec::from_iter(
                    self.longer_than(&stem).take_while(|_| name.is_short()).cloned(),
                );
                longer.iter().for_each(|other| _ = self.hosts.remove(other));
                self.hosts.remove(&*name.folded());
                self.hosts.remove(&*stem);
            }
        }
    }

    /// The names whose first label is `stem`, and that have more.
    fn longer_than(&self, stem: &str) -> impl Iterator<Item = &SmolStr> + use<'_> {
        let start = smol_str::format_smolstr!("{stem}.");
        let names = self.hosts.range::<str, _>((Included(&*start), Unbounded));
        // An address has no first label.
        let has_stem =
            |name: &&SmolStr| name.parse().is_ok_and(|it: HostName| it.stem() != name.as_str());
        names.take_while(move |name| name.starts_with(&*start)).filter(has_stem)
    }

    /// `stem` is the first label of `name`.
    pub fn covers(&self, name: &HostName, stem: &str, rack: &Rack) -> bool {
        let is_named = || match name.is_short() {
            _ if self.hosts.contains(stem) => true,
            true => self.longer_than(stem).next().is_some(),
            false => self.hosts.contains(&*name.folded()),
        };
        !self.hosts.is_empty() && is_named() || self.racks.contains(rack)
    }

    pub fn entries(&self) -> Vec<String> {
        let hosts = self.hosts.iter().map(ToString::to_string);
        hosts.chain(self.racks.iter().map(ToString::to_string)).collect()
    }
}

impl FromIterator<Exclusion> for Exclusions {
    fn from_iter<I: IntoIterator<Item = Exclusion>>(entries: I) -> Self {
        // A set that is built at once has full nodes, and so half the size.
        let mut racks = BTreeSet::new();
        let hosts = entries.into_iter().filter_map(|entry| match entry {
            Exclusion::Node(name) => Some(name.folded().into()),
            Exclusion::Rack(rack) => {
                racks.insert(rack);
                None
            }
        });
        Self { hosts: hosts.collect(), racks }
    }
}
