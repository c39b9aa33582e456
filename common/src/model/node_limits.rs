//! Limits on what a node says of itself, far above any real machine.
//!
//! A description is held for as long as its node is known, and is laid out on the engine's thread.

use std::collections::BTreeSet;

use crate::model::labels::Labels;
use crate::model::node::NodeDescription;
use crate::model::resources::{Offer, Resource};
use crate::model::topology::{Topology, runs};
use crate::text::problem::Problem;

const MAX_BYTES: usize = 4 << 20;
/// Twice as many as Linux can run on.
const MAX_THREADS: usize = 16_384;
/// Several NUMA nodes can be near one thread.
const MAX_MENTIONS: usize = 65_536;
const MAX_ITEMS: usize = 1024;
const MAX_DEVICES: usize = 8192;
const MAX_GPU_LINKS: usize = 32_768;
const MAX_USERS: usize = 10_000;
const MAX_PARTS: usize = 4096;
const MAX_LABELS_OF_PARTS: usize = 32_768;

fn sum<T>(items: &[T], size: impl Fn(&T) -> usize) -> usize {
    items.iter().map(size).sum()
}

fn check_each(limits: &[(&str, usize, usize, &str)]) -> Result<(), Problem> {
    limits
        .iter()
        .try_for_each(|&(field, size, limit, what)| Problem::check_limit(field, size, limit, what))
}

impl NodeDescription {
    pub fn check_size(&self) -> Result<(), Problem> {
        check_topology(&self.topology).map_err(|problem| problem.within("node.topology"))?;
        let threads = self.topology.cpus();
        check_each(&[
            ("node.topology", threads.len(), MAX_THREADS, "hardware threads"),
            ("node.capabilities", self.capabilities.len(), MAX_ITEMS, "items"),
            ("node.isolation.controllers", self.isolation.controllers.len(), MAX_ITEMS, "items"),
            ("node.isolation.allow_users", self.isolation.allow_users.len(), MAX_USERS, "items"),
        ])?;
        check_offer(&self.offer, runs(threads).len())?;
        let bytes = serde_json::to_vec(self).map_err(Problem::internal)?.len();
        Problem::check_limit("node", bytes, MAX_BYTES, "bytes of JSON")
    }
}

fn check_topology(topology: &Topology) -> Result<(), Problem> {
    let Topology { numa_nodes, core_list, cpu_kinds, gpus, nics, disks, .. } = topology;
    let (threads, near) = ("threads in all", "NUMA nodes in all");
    check_each(&[
        ("numa_nodes", numa_nodes.len(), MAX_ITEMS, "items"),
        ("numa_nodes", sum(numa_nodes, |it| it.cpus.len()), MAX_MENTIONS, threads),
        ("core_list", core_list.len(), MAX_THREADS, "items"),
        ("core_list", sum(core_list, |it| it.cpus.len()), MAX_THREADS, threads),
        ("cpu_kinds", cpu_kinds.len(), MAX_ITEMS, "items"),
        ("cpu_kinds", sum(cpu_kinds, |it| it.cpus.len()), MAX_THREADS, threads),
        ("cpu_kinds", sum(cpu_kinds, |it| it.infos.len()), MAX_DEVICES, "infos in all"),
        ("caches", topology.caches.len(), MAX_ITEMS, "items"),
        ("gpus", gpus.len(), MAX_ITEMS, "items"),
        ("gpus", sum(gpus, |it| it.numa_nodes.len()), MAX_DEVICES, near),
        ("gpus", sum(gpus, |it| it.os_devices.len()), MAX_DEVICES, "os_devices in all"),
        ("ignored_display_devices", topology.ignored_display_devices.len(), MAX_ITEMS, "items"),
        ("gpu_links", topology.gpu_links.len(), MAX_GPU_LINKS, "items"),
        ("nics", nics.len(), MAX_DEVICES, "items"),
        ("nics", sum(nics, |it| it.numa_nodes.len()), MAX_MENTIONS, near),
        ("disks", disks.len(), MAX_DEVICES, "items"),
        ("disks", sum(disks, |it| it.numa_nodes.len()), MAX_MENTIONS, near),
    ])
}

/// Each part of a resource gets its own copy of the labels of the whole, so those count for each.
fn check_offer(offer: &Offer, runs_of_threads: usize) -> Result<(), Problem> {
    let Offer { ranges, sets, labels, range_labels, .. } = offer;
    let named = ranges.keys().chain(sets.keys()).chain(labels.keys()).chain(range_labels.keys());
    let named = BTreeSet::from_iter(named);
    Problem::check_limit("node.offer", named.len(), MAX_ITEMS, "resources")?;
    let (mut all_parts, mut all_labels, mut all_bytes) = (0, 0, 0);
    for resource in named {
        let members = sets.get(resource).map_or(&[][..], Vec::as_slice);
        let labelled = range_labels.get(resource).map_or(&[][..], Vec::as_slice);
        let offered = match resource {
            Resource::Cpu => runs_of_threads,
            _ => ranges.get(resource).map_or(0, Vec::len),
        };
        let (pieces, whole) = (offered + labelled.len(), labels.get(resource));
        let total = |size: fn(&Labels) -> usize| {
            // One labelled range can cover every offered one.
            let of_a_piece = labelled.iter().map(|it| size(&it.labels)).max().unwrap_or(0);
            whole.map_or(0, size) * (members.len() + pieces).max(1)
                + sum(members, |it| size(&it.labels))
                + of_a_piece * pieces
        };
        all_parts += members.len() + pieces;
        all_labels += total(|labels| labels.keys().count());
        all_bytes += total(|labels| labels.iter().map(|(key, it)| key.len() + it.len()).sum());
    }
    check_each(&[
        ("node.offer", all_parts, MAX_PARTS, "members and ranges in all"),
        (
            "node.offer",
            all_labels,
            MAX_LABELS_OF_PARTS,
            "labels, counted for each member and range",
        ),
        ("node.offer", all_bytes, MAX_BYTES, "bytes of labels, counted for each member and range"),
    ])
}
