//! What a node's containers hold: amounts, numbers, shares of members, threads and NUMA domains.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use creel_common::resources::{Assignment, Member, Resource, Resources, UNIT};

use crate::requests::count_down;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Held {
    pub amounts: Resources,
    /// With the exclusive threads, under `cpu`.
    numbers: BTreeSet<(Resource, u32)>,
    threads: usize,
    /// Thousandths of each member.
    shares: BTreeMap<(Resource, Arc<str>), u64>,
    /// CPU and memory, by NUMA node.
    in_domains: BTreeMap<(u32, Resource), u64>,
}

impl Held {
    /// False if that gives out a number twice, or more than the whole of a member.
    pub fn add(&mut self, amounts: &Resources, assignment: Option<&Assignment>) -> bool {
        self.amounts.add(amounts);
        let Some(assignment) = assignment else { return true };
        let mut is_sound = true;
        for number in numbers_of(assignment) {
            self.threads += usize::from(number.0 == Resource::Cpu);
            is_sound &= self.numbers.insert(number);
        }
        for (member, share) in shares_of(amounts, assignment) {
            let held = self.shares.entry(member).or_default();
            *held += share;
            is_sound &= *held <= UNIT;
        }
        domains_of(assignment)
            .for_each(|(key, amount)| *self.in_domains.entry(key).or_default() += amount);
        is_sound
    }

    pub(super) fn remove(&mut self, amounts: &Resources, assignment: Option<&Assignment>) {
        self.amounts.subtract(amounts);
        let Some(assignment) = assignment else { return };
        for number in numbers_of(assignment) {
            self.threads -= usize::from(number.0 == Resource::Cpu);
            self.numbers.remove(&number);
        }
        shares_of(amounts, assignment)
            .for_each(|(member, share)| count_down(&mut self.shares, &member, share));
        domains_of(assignment)
            .for_each(|(key, amount)| count_down(&mut self.in_domains, &key, amount));
    }

    pub fn has_number(&self, resource: &Resource, number: u32) -> bool {
        self.numbers.contains(&(resource.clone(), number))
    }

    pub fn has_thread(&self, number: u32) -> bool {
        self.threads > 0 && self.has_number(&Resource::Cpu, number)
    }

    /// How many are exclusive.
    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn share_of(&self, resource: &Resource, member: &Member) -> u64 {
        self.shares.get(&(resource.clone(), member.name.clone())).copied().unwrap_or(0)
    }

    /// Its CPU and its memory.
    pub fn in_domain(&self, numa_node: u32) -> (u64, u64) {
        [Resource::Cpu, Resource::Memory]
            .map(|resource| self.in_domains.get(&(numa_node, resource)).copied().unwrap_or(0))
            .into()
    }
}

pub(super) fn numbers_of(assignment: &Assignment) -> impl Iterator<Item = (Resource, u32)> {
    let threads = assignment.is_exclusive.then_some((&Resource::Cpu, &assignment.cpus));
    assignment
        .numbers
        .iter()
        .chain(threads)
        .flat_map(|(resource, numbers)| numbers.iter().map(|number| (resource.clone(), *number)))
}

fn shares_of(
    amounts: &Resources,
    assignment: &Assignment,
) -> impl Iterator<Item = ((Resource, Arc<str>), u64)> {
    assignment.members.iter().flat_map(|(resource, members)| {
        let share = amounts.get(resource).min(UNIT);
        members.iter().map(move |member| ((resource.clone(), member.name.clone()), share))
    })
}

fn domains_of(assignment: &Assignment) -> impl Iterator<Item = ((u32, Resource), u64)> {
    let amounts = assignment.domains.iter().flat_map(|share| {
        [
            ((share.numa_node, Resource::Cpu), share.cpu),
            ((share.numa_node, Resource::Memory), share.memory),
        ]
    });
    amounts.filter(|(_, amount)| *amount > 0)
}
