//! What a node's containers hold: amounts, numbers, shares of members, threads and NUMA domains.

use std::collections::{BTreeMap, BTreeSet};

use creel_common::resources::{Assignment, Member, Resource, Resources, UNIT};
use smol_str::SmolStr;

use crate::state::counts::count_down;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Held {
    pub amounts: Resources,
    threads: usize,
    /// With the exclusive threads, under `cpu`.
    numbers: BTreeSet<(Resource, u32)>,
    /// Thousandths of each member.
    shares: BTreeMap<(Resource, Device), u64>,
    /// The CPU of containers that share only some threads, by those threads.
    confined: BTreeMap<Vec<u32>, u64>,
    /// CPU and memory, by NUMA node.
    in_domains: BTreeMap<(u32, Resource), u64>,
}

/// A member's name can change while it is held, so its bus ID counts wherever both sides know one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Device {
    OnBus(SmolStr),
    /// The name that a member on the bus had when it was granted.
    Alias(SmolStr),
    Named(SmolStr),
}

/// The two ways in which a member of a set may be known among those that are held.
#[derive(Debug)]
pub struct Aliases([Device; 2]);

impl Aliases {
    pub fn of(Member { name, labels }: &Member) -> Self {
        let located = labels.named("bus_id").map(|bus_id| Device::OnBus(bus_id.into()));
        let name = SmolStr::new(name);
        Self([located.unwrap_or_else(|| Device::Alias(name.clone())), Device::Named(name)])
    }

    /// Whether what is held as `other` may count as held of this one.
    pub fn overlap(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).any(|(own, other)| own == other)
    }
}

impl Held {
    /// False if that gives out a number twice, or more than the whole of a member.
    pub fn add(&mut self, amounts: &Resources, assignment: Option<&Assignment>) -> bool {
        self.amounts.add(amounts);
        let Some(assignment) = assignment else { return true };
        let mut is_sound = true;
        for number in numbers_of(assignment) {
            let (is_thread, is_new) = (number.0 == Resource::Cpu, self.numbers.insert(number));
            self.threads += usize::from(is_thread && is_new);
            is_sound &= is_new;
        }
        for (member, share) in shares_of(amounts, assignment) {
            let is_alias = matches!(member.1, Device::Alias(_));
            let held = self.shares.entry(member).or_default();
            *held += share;
            is_sound &= is_alias || *held <= UNIT;
        }
        if let Some((threads, cpu)) = confinement_of(amounts, assignment) {
            *self.confined.entry(threads.clone()).or_default() += cpu;
        }
        domains_of(assignment)
            .for_each(|(key, amount)| *self.in_domains.entry(key).or_default() += amount);
        is_sound
    }

    pub(super) fn remove(&mut self, amounts: &Resources, assignment: Option<&Assignment>) {
        self.amounts.subtract(amounts);
        let Some(assignment) = assignment else { return };
        for number in numbers_of(assignment) {
            self.threads -= usize::from(self.numbers.remove(&number) && number.0 == Resource::Cpu);
        }
        if let Some((threads, cpu)) = confinement_of(amounts, assignment) {
            count_down(&mut self.confined, threads, cpu);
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

    pub fn share_of(&self, resource: &Resource, Aliases(devices): &Aliases) -> u64 {
        let share = |device: &Device| self.shares.get(&(resource.clone(), device.clone()));
        devices.iter().take_while(|_| !self.shares.is_empty()).filter_map(share).sum()
    }

    /// What confined containers need of each thread, if each set of them fills its threads from the last.
    pub fn thread_loads(&self) -> BTreeMap<u32, u64> {
        let (mut loads, mut sets) = (BTreeMap::new(), Vec::from_iter(&self.confined));
        sets.sort_by_key(|(threads, _)| threads.len());
        for (threads, cpu) in sets {
            let mut left = *cpu;
            for thread in threads.iter().rev().filter(|thread| !self.has_thread(**thread)) {
                let load: &mut u64 = loads.entry(*thread).or_default();
                let more = left.min(UNIT - *load);
                (*load, left) = (*load + more, left - more);
            }
        }
        loads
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
) -> impl Iterator<Item = ((Resource, Device), u64)> {
    assignment.members.iter().flat_map(|(resource, members)| {
        let share = amounts.get(resource).min(UNIT);
        let devices = members.iter().flat_map(|Member { name, labels }| {
            let (name, bus_id) = (SmolStr::new(name), labels.named("bus_id"));
            let named = if bus_id.is_some() { Device::Alias(name) } else { Device::Named(name) };
            bus_id.map(|it| Device::OnBus(it.into())).into_iter().chain([named])
        });
        devices.map(move |device| ((resource.clone(), device), share))
    })
}

fn confinement_of<'a>(
    amounts: &Resources,
    assignment: &'a Assignment,
) -> Option<(&'a Vec<u32>, u64)> {
    let cpu = amounts.get(&Resource::Cpu);
    (!assignment.is_exclusive && !assignment.cpus.is_empty() && cpu > 0)
        .then_some((&assignment.cpus, cpu))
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
