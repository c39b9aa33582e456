//! What a node's containers hold: amounts, numbers, shares of members, threads and NUMA domains.

use std::collections::{BTreeMap, BTreeSet};

use creel_common::resources::{Assignment, DomainShare, Member, Resource, Resources, UNIT};
use smallvec::SmallVec;
use smol_str::SmolStr;

use crate::state::counts::count_down;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Held {
    pub amounts: Resources,
    threads: usize,
    /// With the exclusive threads, under `cpu`.
    numbers: BTreeSet<(Resource, u32)>,
    /// Thousandths of each member, in order. A flat list, since a GPU's grant mostly waits for memory.
    shares: Vec<(Resource, Device, u64)>,
    /// The CPU of containers that share only some threads, by those threads.
    confined: BTreeMap<Vec<u32>, u64>,
    /// In order of NUMA node.
    in_domains: SmallVec<[DomainShare; 2]>,
}

/// What a member of a set is known by.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    bus_id: Option<SmolStr>,
    name: SmolStr,
}

impl Device {
    pub fn of(Member { name, labels }: &Member) -> Self {
        Self { name: SmolStr::new(name), bus_id: labels.named("bus_id").map(SmolStr::new) }
    }

    /// A member's name can change while it is held, so its bus ID counts wherever both sides know one.
    pub fn is(&self, other: &Self) -> bool {
        match (&self.bus_id, &other.bus_id) {
            (Some(own), Some(other)) => own == other,
            _ => self.name == other.name,
        }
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
        for (resource, device, share) in shares_of(amounts, assignment) {
            is_sound &= self.share_as_known(resource, &device) + share <= UNIT;
            match self.find_share(resource, &device) {
                Ok(at) => self.shares[at].2 += share,
                Err(at) => self.shares.insert(at, (resource.clone(), device, share)),
            }
        }
        if let Some((threads, cpu)) = confinement_of(amounts, assignment) {
            *self.confined.entry(threads.clone()).or_default() += cpu;
        }
        for share in domains_of(assignment) {
            match self.find_domain(share.numa_node) {
                Ok(at) => {
                    self.in_domains[at].cpu += share.cpu;
                    self.in_domains[at].memory += share.memory;
                }
                Err(at) => self.in_domains.insert(at, *share),
            }
        }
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
        for (resource, device, share) in shares_of(amounts, assignment) {
            match self.find_share(resource, &device) {
                Ok(at) if self.shares[at].2 > share => self.shares[at].2 -= share,
                Ok(at) => _ = self.shares.remove(at),
                Err(_) => {}
            }
        }
        for share in domains_of(assignment) {
            if let Ok(at) = self.find_domain(share.numa_node) {
                let held = &mut self.in_domains[at];
                held.cpu = held.cpu.saturating_sub(share.cpu);
                held.memory = held.memory.saturating_sub(share.memory);
            }
        }
        self.in_domains.retain(|held| held.cpu > 0 || held.memory > 0);
    }

    fn find_share(&self, resource: &Resource, device: &Device) -> Result<usize, usize> {
        self.shares.binary_search_by(|it| (&it.0, &it.1).cmp(&(resource, device)))
    }

    fn find_domain(&self, numa_node: u32) -> Result<usize, usize> {
        self.in_domains.binary_search_by_key(&numa_node, |held| held.numa_node)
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

    /// What is held of all that [`Device::is`] it.
    pub fn share_of(&self, resource: &Resource, device: &Device) -> u64 {
        let by_name = match device.bus_id {
            Some(_) => self.share_as_known(resource, &Device { bus_id: None, ..device.clone() }),
            None => {
                let first = self
                    .shares
                    .partition_point(|it| (&it.0, it.1.bus_id.is_some()) < (resource, true));
                let located = self.shares[first..].iter().take_while(|it| it.0 == *resource);
                located.filter(|it| it.1.name == device.name).map(|it| it.2).sum()
            }
        };
        self.share_as_known(resource, device) + by_name
    }

    /// What is held under its bus ID or, if it has none, under its name alone.
    fn share_as_known(&self, resource: &Resource, device: &Device) -> u64 {
        if device.bus_id.is_none() {
            return self.find_share(resource, device).map_or(0, |at| self.shares[at].2);
        }
        let key = (resource, &device.bus_id);
        let from = &self.shares[self.shares.partition_point(|it| (&it.0, &it.1.bus_id) < key)..];
        from.iter().take_while(|it| (&it.0, &it.1.bus_id) == key).map(|it| it.2).sum()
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
        let held = self.find_domain(numa_node).map(|at| self.in_domains[at]);
        held.map_or((0, 0), |held| (held.cpu, held.memory))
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

fn shares_of<'a>(
    amounts: &Resources,
    assignment: &'a Assignment,
) -> impl Iterator<Item = (&'a Resource, Device, u64)> {
    assignment.members.iter().flat_map(|(resource, members)| {
        let share = amounts.get(resource).min(UNIT);
        members.iter().map(move |member| (resource, Device::of(member), share))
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

fn domains_of(assignment: &Assignment) -> impl Iterator<Item = &DomainShare> {
    assignment.domains.iter().filter(|share| share.cpu > 0 || share.memory > 0)
}
