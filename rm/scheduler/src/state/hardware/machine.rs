//! A node's description, laid out for choosing: labelled parts, NUMA domains, cores and GPU links.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;

use creel_common::labels::{LabelKey, Labels};
use creel_common::node::NodeDescription;
use creel_common::resources::{LabelledRange, Resource, Resources, UNIT};
use creel_common::topology::{LinkKind, Topology, runs};

use crate::state::nodes::Device;
use crate::state::recent::Recent;

/// Beyond this, GPUs are chosen with no regard to links or locality, since that work is cubic.
const MOST_GPUS_TO_ALIGN: usize = 64;

/// A member of a set, or the numbers of a range or the threads that have the same labels, or a whole scalar.
#[derive(Debug)]
pub struct Part {
    pub labels: Labels,
    pub numbers: Vec<[u32; 2]>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Thread {
    pub number: u32,
    /// Its place among the parts of `cpu`.
    pub part: usize,
}

#[derive(Debug, PartialEq)]
pub struct Core {
    pub threads: Vec<Thread>,
    /// Higher for a more powerful kind.
    pub efficiency: u32,
}

/// A NUMA node that has CPUs.
#[derive(Debug, PartialEq)]
pub struct Domain {
    pub numa_node: u32,
    pub cpu: u64,
    pub memory: u64,
    pub cores: Vec<Core>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub strength: u64,
    pub kind: LinkKind,
}

#[derive(Debug)]
pub struct Machine {
    pub description: Arc<NodeDescription>,
    pub capacity: Resources,
    /// For every set, and every other resource that has labels.
    pub parts: BTreeMap<Resource, Vec<Part>>,
    /// What each GPU is known by among those that are held.
    pub gpu_names: Vec<Device>,
    layout: Arc<Layout>,
}

impl Deref for Machine {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.layout
    }
}

/// How its cores and GPUs lie. Like machines share one, which so stays in the processor's cache.
#[derive(Debug, Default, PartialEq)]
pub struct Layout {
    pub domains: Vec<Domain>,
    pub threads: usize,
    /// For each GPU, the domains that it is near. Empty, like `links`, if no GPU is in the topology.
    pub gpu_homes: Vec<Vec<usize>>,
    /// The labels that its GPUs do not all have alike. Nearly always, those are only their IDs.
    pub keys_that_tell_gpus_apart: BTreeSet<LabelKey>,
    /// For each GPU, a bit for each that shares a domain with it.
    local: Vec<u64>,
    /// The same, with itself and those that it is linked to.
    pub near: Vec<u64>,
    /// By the two GPUs' places, row after row.
    links: Vec<Option<Link>>,
}

impl Machine {
    pub fn new(description: Arc<NodeDescription>, layouts: &mut Recent<Layout>) -> Self {
        let (offer, topology) = (&description.offer, &description.topology);
        let threads = topology.cpus();
        let mut parts = BTreeMap::new();
        for resource in
            offer.labels.keys().chain(offer.range_labels.keys()).chain(offer.sets.keys())
        {
            let whole = offer.labels.get(resource).cloned().unwrap_or_default();
            let numbers = if *resource == Resource::Cpu {
                runs(threads.iter().copied())
            } else {
                offer.ranges.get(resource).cloned().unwrap_or_default()
            };
            let own = match offer.sets.get(resource) {
                Some(members) => members
                    .iter()
                    .map(|member| Part {
                        labels: whole.overlaid(&member.labels),
                        numbers: Vec::new(),
                    })
                    .collect(),
                None => cut(
                    &numbers,
                    offer.range_labels.get(resource).map_or(&[], Vec::as_slice),
                    &whole,
                ),
            };
            parts.insert(resource.clone(), own);
        }
        let capacity = offer.capacity();
        let domains =
            domains(topology, &capacity, parts.get(&Resource::Cpu).map_or(&[], Vec::as_slice));
        let mut layout = Layout { domains, threads: threads.len(), ..Layout::default() };
        for [one, next] in parts.get(&Resource::Gpu).into_iter().flat_map(|it| it.array_windows()) {
            let keys = one.labels.keys().chain(next.labels.keys());
            let differing = keys.filter(|key| one.labels.get(key) != next.labels.get(key));
            layout.keys_that_tell_gpus_apart.extend(differing.cloned());
        }
        layout.locate_gpus(topology, parts.get(&Resource::Gpu));
        let gpu_names =
            offer.sets.get(&Resource::Gpu).into_iter().flatten().map(Device::of).collect();
        Self { capacity, parts, gpu_names, layout: layouts.share(layout.into()), description }
    }
}

impl Layout {
    fn locate_gpus(&mut self, topology: &Topology, gpus: Option<&Vec<Part>>) {
        let gpus =
            gpus.filter(|gpus| gpus.len() <= MOST_GPUS_TO_ALIGN && !topology.gpus.is_empty());
        let bus_ids: Vec<Option<&str>> =
            gpus.into_iter().flatten().map(|gpu| gpu.labels.named("bus_id")).collect();
        let home = |bus_id: &Option<&str>| {
            let gpu = topology.gpus.iter().find(|gpu| Some(gpu.bus_id.as_str()) == *bus_id);
            let near = gpu.map_or(&[][..], |gpu| &gpu.numa_nodes);
            let home: Vec<usize> = (0..self.domains.len())
                .filter(|at| near.contains(&self.domains[*at].numa_node))
                .collect();
            // Near everything says nothing.
            if home.len() == self.domains.len() { Vec::new() } else { home }
        };
        self.gpu_homes = bus_ids.iter().map(home).collect();
        let count = bus_ids.len();
        self.links = vec![None; count * count];
        for link in topology.gpu_links.iter().filter(|link| link.kind != LinkKind::Unknown) {
            let [Some(a), Some(b)] = [&link.a, &link.b]
                .map(|end| bus_ids.iter().position(|bus_id| *bus_id == Some(end)))
            else {
                continue;
            };
            // Any fabric beats a PCIe switch, and a switch as well settles a tie.
            let strength = if link.kind == LinkKind::PcieSwitch {
                2
            } else {
                link.bandwidth_mb_s.min(u32::MAX.into()) * 4 + 4
            };
            let known = self.link(a, b).unwrap_or(Link { strength: 0, kind: link.kind });
            let both =
                Link { strength: known.strength + strength, kind: known.kind.max(link.kind) };
            (self.links[a * count + b], self.links[b * count + a]) = (Some(both), Some(both));
        }
        let those = |is_it: &dyn Fn(usize, usize) -> bool| {
            let of = |a| (0..count).fold(0, |bits, b| bits | u64::from(is_it(a, b)) << b);
            Vec::from_iter((0..count).map(of))
        };
        let homes = &self.gpu_homes;
        let is_local = |a: usize, b: usize| homes[a].iter().any(|domain| homes[b].contains(domain));
        let near = those(&|a, b| a == b || self.link(a, b).is_some() || is_local(a, b));
        (self.local, self.near) = (those(&is_local), near);
    }

    pub fn link(&self, a: usize, b: usize) -> Option<Link> {
        self.links[a * self.gpu_homes.len() + b]
    }

    pub fn share_a_domain(&self, a: usize, b: usize) -> bool {
        self.local[a] >> b & 1 == 1
    }
}

/// Groups `offered` by labels. A resource with no numbers is one part.
fn cut(offered: &[[u32; 2]], ranges: &[LabelledRange], whole: &Labels) -> Vec<Part> {
    let mut parts: Vec<Part> = Vec::new();
    let mut add = |labels: Labels, numbers: [u32; 2]| match parts
        .iter_mut()
        .find(|part| part.labels == labels)
    {
        Some(part) => part.numbers.push(numbers),
        None => parts.push(Part { labels, numbers: vec![numbers] }),
    };
    for [first, last] in offered.iter().copied() {
        let mut next = Some(first);
        for range in ranges.iter().filter(|range| range.first <= last && first <= range.last) {
            next.filter(|next| *next < range.first)
                .into_iter()
                .for_each(|next| add(whole.clone(), [next, range.first - 1]));
            add(whole.overlaid(&range.labels), [range.first.max(first), range.last.min(last)]);
            next = range.last.checked_add(1);
        }
        next.filter(|next| *next <= last)
            .into_iter()
            .for_each(|next| add(whole.clone(), [next, last]));
    }
    if parts.is_empty() { vec![Part { labels: whole.clone(), numbers: Vec::new() }] } else { parts }
}

fn domains(topology: &Topology, capacity: &Resources, cpu_parts: &[Part]) -> Vec<Domain> {
    let core_of: BTreeMap<u32, usize> = topology
        .core_list
        .iter()
        .enumerate()
        .flat_map(|(at, core)| core.cpus.iter().map(move |cpu| (*cpu, at)))
        .collect();
    let efficiencies: BTreeMap<u32, u32> = topology
        .cpu_kinds
        .iter()
        .flat_map(|kind| kind.cpus.iter().map(|cpu| (*cpu, kind.efficiency.unwrap_or(0))))
        .collect();
    let part_of = |number| {
        let has_it = |[first, last]: &[u32; 2]| (*first..=*last).contains(&number);
        cpu_parts.iter().position(|part| part.numbers.iter().any(has_it)).unwrap_or(0)
    };
    let (mut seen, mut domains) = (BTreeMap::new(), Vec::<Domain>::new());
    let ram = || topology.numa_nodes.iter().filter(|node| node.is_ram());
    // Threads with no memory of their own use another node's.
    let mut unplaced = &topology.cpus() - &ram().flat_map(|node| &node.cpus).copied().collect();
    for node in ram() {
        // Two kinds of memory can be near the same threads, and are then one domain.
        if let Some(at) = node.cpus.iter().map(|cpu| seen.get(cpu).copied()).min().flatten() {
            let domain: &mut Domain = &mut domains[at];
            domain.memory = domain.memory.saturating_add(node.memory_bytes >> 20);
            continue;
        }
        let mut cores: BTreeMap<Result<usize, u32>, Core> = BTreeMap::new();
        for number in node.cpus.iter().copied().chain(std::mem::take(&mut unplaced)) {
            let Entry::Vacant(unseen) = seen.entry(number) else { continue };
            unseen.insert(domains.len());
            let core = Core {
                threads: Vec::new(),
                efficiency: efficiencies.get(&number).copied().unwrap_or(0),
            };
            let core = cores.entry(core_of.get(&number).copied().ok_or(number)).or_insert(core);
            core.threads.push(Thread { number, part: part_of(number) });
        }
        let cpu = cores.values().map(|core| core.threads.len() as u64 * UNIT).sum();
        domains.push(Domain {
            numa_node: node.os_index,
            cpu,
            memory: node.memory_bytes >> 20,
            cores: cores.into_values().collect(),
        });
    }
    // Whatever is offered beyond what is there is spread over them by their threads.
    let (cpu, memory) = domains.iter().fold((0, 0_u64), |(cpu, memory), domain| {
        (cpu + domain.cpu, memory.saturating_add(domain.memory))
    });
    for domain in &mut domains {
        let extra = |offered: u64, present: u64| {
            (u128::from(offered.saturating_sub(present)) * u128::from(domain.cpu))
                .div_ceil(cpu.into()) as u64
        };
        (domain.cpu, domain.memory) = (
            domain.cpu + extra(capacity.get(&Resource::Cpu), cpu),
            domain.memory + extra(capacity.get(&Resource::Memory), memory),
        );
    }
    domains
}
