//! What a node offers: scalars, ranges of numbers, and sets of labelled members.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Resource, Resources, UNIT};
use crate::labels::Labels;
use crate::text::{ParseError, check_word, quoted, refuse};

const FIRST_PORT: u32 = 31_000;
const LAST_PORT: u32 = 32_000;
const MAX_PARTS: usize = 1024;

/// The resources of one node. Each is in exactly one of the three parts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Offer {
    /// Plain amounts, such as CPU and memory.
    #[serde(deserialize_with = "Resources::deserialize_offered")]
    pub scalars: Resources,
    /// Numbers that are handed out singly, such as ports: ascending `[first, last]` pairs.
    pub ranges: BTreeMap<Resource, Vec<[u32; 2]>>,
    /// Named things, such as devices. Containers that each ask for less than 1 share a member.
    pub sets: BTreeMap<Resource, Vec<Member>>,
}

/// One member of a set resource.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Member {
    pub name: Arc<str>,
    #[serde(default)]
    pub labels: Labels,
}

/// The particular numbers and members that one container holds.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Assignment {
    pub numbers: BTreeMap<Resource, Vec<u32>>,
    pub members: BTreeMap<Resource, Vec<Member>>,
}

impl Assignment {
    pub fn ports(&self) -> &[u32] {
        self.numbers.get(&Resource::Ports).map_or(&[], Vec::as_slice)
    }
}

impl Offer {
    /// The ports that a node offers unless told otherwise.
    pub const DEFAULT_PORTS: [u32; 2] = [FIRST_PORT, LAST_PORT];

    /// A machine with these hardware threads and this memory, and the default ports.
    pub fn machine(threads: u64, memory_mib: u64) -> Self {
        let mut offer = Self::default();
        offer.scalars.set(&Resource::Cpu, threads * UNIT);
        offer.scalars.set(&Resource::Memory, memory_mib);
        offer.ranges.insert(Resource::Ports, vec![Self::DEFAULT_PORTS]);
        offer
    }

    /// The amount of everything offered.
    pub fn capacity(&self) -> Resources {
        let mut capacity = self.scalars.clone();
        for (resource, ranges) in &self.ranges {
            let numbers: u64 =
                ranges.iter().map(|[first, last]| u64::from(last.saturating_sub(*first)) + 1).sum();
            capacity.set(resource, numbers * resource.scale());
        }
        for (resource, members) in &self.sets {
            capacity.set(resource, members.len() as u64 * UNIT);
        }
        capacity
    }

    /// Replaces each resource that `text` names, as in `cpu:8;memory:16GiB;ports:[9000-9100]`.
    pub fn override_with(&mut self, text: &str) -> Result<(), ParseError> {
        let mut named = BTreeSet::new();
        for item in text.split(';').map(str::trim).filter(|item| !item.is_empty()) {
            let Some((name, value)) = item.split_once(':') else {
                refuse!("{} has no amount: write resources as in cpu:8;memory:16GiB", quoted(item));
            };
            let resource: Resource = name.trim().parse()?;
            if !named.insert(resource.clone()) {
                refuse!("{resource} is given twice");
            }
            self.replace(resource, value.trim())?;
        }
        self.validate()
    }

    fn replace(&mut self, resource: Resource, value: &str) -> Result<(), ParseError> {
        self.scalars.set(&resource, 0);
        self.ranges.remove(&resource);
        self.sets.remove(&resource);
        if let Some(parts) = enclosed(value, '[', ']') {
            let mut ranges = parts.map(parse_range).collect::<Result<Vec<_>, _>>()?;
            ranges.sort_unstable();
            self.ranges.insert(resource, ranges);
        } else if let Some(parts) = enclosed(value, '{', '}') {
            self.sets.insert(resource, parts.map(member).collect());
        } else {
            let amount = resource.parse_amount(value)?;
            match resource {
                _ if amount == 0 => {}
                Resource::Ports => {
                    let last =
                        u32::try_from(amount - 1).unwrap_or(u32::MAX).saturating_add(FIRST_PORT);
                    self.ranges.insert(resource, vec![[FIRST_PORT, last]]);
                }
                Resource::Gpu => {
                    if !amount.is_multiple_of(UNIT) || amount / UNIT > MAX_PARTS as u64 {
                        refuse!(
                            "a node offers a whole number of GPUs, {MAX_PARTS} at most, not {value}"
                        );
                    }
                    let devices = (0..amount / UNIT).map(|index| member(&index.to_string()));
                    self.sets.insert(resource, devices.collect());
                }
                _ => self.scalars.set(&resource, amount),
            }
        }
        Ok(())
    }

    pub fn validate(&self) -> Result<(), ParseError> {
        if self.scalars.get(&Resource::Ports) > 0 || self.scalars.get(&Resource::Gpu) > 0 {
            refuse!("ports are offered as a range and GPUs as a set, not as scalars");
        }
        for (resource, ranges) in &self.ranges {
            if !matches!(resource, Resource::Ports | Resource::Custom(_)) {
                refuse!("{resource} cannot be a range");
            }
            let in_order = ranges.iter().all(|[first, last]| first <= last)
                && ranges.windows(2).all(|pair| pair[0][1] < pair[1][0]);
            if !in_order || ranges.len() > MAX_PARTS {
                refuse!(
                    "the ranges of {resource} must ascend without overlap, {MAX_PARTS} at most"
                );
            }
            let is_port = |number: &u32| (1..=u32::from(u16::MAX)).contains(number);
            if *resource == Resource::Ports && !ranges.iter().flatten().all(is_port) {
                refuse!("ports must lie between 1 and 65535");
            }
        }
        for (resource, members) in &self.sets {
            if !matches!(resource, Resource::Gpu | Resource::Custom(_)) {
                refuse!("{resource} cannot be a set");
            }
            let names: BTreeSet<&str> = members.iter().map(|member| &*member.name).collect();
            if names.len() < members.len() || members.len() > MAX_PARTS {
                refuse!("the members of {resource} must differ, {MAX_PARTS} at most");
            }
            names
                .into_iter()
                .try_for_each(|name| check_word("a member's name", name, 128, "/._:-"))?;
        }
        let mut parts = BTreeSet::new();
        let scalars = self.scalars.iter().map(|(resource, _)| resource);
        for resource in scalars.chain(self.ranges.keys().chain(self.sets.keys()).cloned()) {
            if !parts.insert(resource.clone()) {
                refuse!("{resource} is offered in two ways");
            }
        }
        if parts.iter().filter(|part| matches!(part, Resource::Custom(_))).count()
            > Resources::MAX_CUSTOM
        {
            refuse!("the limit is {} custom resources", Resources::MAX_CUSTOM);
        }
        Ok(())
    }
}

/// The comma-separated parts between `open` and `close`.
fn enclosed(value: &str, open: char, close: char) -> Option<impl Iterator<Item = &str>> {
    let inner = value.strip_prefix(open)?.strip_suffix(close)?;
    Some(inner.split(',').map(str::trim).filter(|part| !part.is_empty()))
}

fn parse_range(text: &str) -> Result<[u32; 2], ParseError> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) => Ok([first, last]),
        _ => refuse!("{} is not a range such as 31000-32000", quoted(text)),
    }
}

fn member(name: &str) -> Member {
    Member { name: name.into(), labels: Labels::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn overridden(text: &str) -> Result<String, ParseError> {
        let mut offer = Offer::machine(2, 1024);
        offer.override_with(text)?;
        Ok(offer.capacity().to_string())
    }

    #[test]
    fn resources_override_the_machine_key_by_key() {
        assert_eq!(overridden("").unwrap(), "cpu 2, memory 1GiB, ports 1001");
        assert_eq!(
            overridden(" cpus : 8 ; licences:3;").unwrap(),
            "cpu 8, memory 1GiB, ports 1001, licences 3"
        );
        assert_eq!(
            overridden("mem:16G;ports:[90-91, 80];gpus:{a, b}").unwrap(),
            "cpu 2, memory 16GiB, gpu 2, ports 3"
        );
        assert_eq!(overridden("ports:0;gpu:4").unwrap(), "cpu 2, memory 1GiB, gpu 4");
    }

    #[test]
    fn bad_offers_are_refused() {
        for text in [
            "cpu",
            "cpu:x",
            "cpu:1,memory:2",
            "cpu:1;cpus:2",
            "cpu:[1-2]",
            "ports:[9-1]",
            "ports:[1-5,5-9]",
            "ports:70000",
            "gpu:1.5",
            "gpu:{a,a}",
        ] {
            assert!(overridden(text).is_err(), "{text}");
        }
    }
}
