//! The hardware of a simulated GPU node: two NUMA nodes, and eight GPUs that are all linked.

use anyhow::Result;
use creel_common::node::NodeDescription;
use creel_common::topology::{Core, Gpu, GpuLink, LinkKind, NumaNode, Topology};

const GPUS: u32 = 8;
const NUMA_NODES: u32 = 2;
const THREADS_PER_CORE: u32 = 2;

fn bus_id(gpu: u32) -> String {
    format!("0000:{:02x}:00.0", 16 + gpu)
}

/// Nodes take turns at having 16, 32 and 64 GiB on each GPU.
pub(crate) fn equip(node: &mut NodeDescription, threads: u32, number: usize) -> Result<()> {
    let memory_mib = 16_384 << (number % 3);
    let labels = (0..GPUS)
        .map(|gpu| format!("{gpu}: {{bus_id: \"{}\", memory: {memory_mib}}}", bus_id(gpu)));
    node.offer.override_with(&format!("gpu:{GPUS}"))?;
    node.offer.describe_with(&format!("gpu: {{{}}}", Vec::from_iter(labels).join(", ")))?;
    node.topology = topology(threads, memory_mib);
    Ok(())
}

/// Each thread has 1 GiB beside it, as a slot does.
fn topology(threads: u32, gpu_memory_mib: u64) -> Topology {
    let (cores, per_numa_node) = (threads / THREADS_PER_CORE, threads / NUMA_NODES);
    let numa_node = |at| NumaNode {
        os_index: at,
        memory_bytes: u64::from(per_numa_node) << 30,
        kind: None,
        cpus: (at * per_numa_node..(at + 1) * per_numa_node).collect(),
    };
    let core = |at| Core {
        package: at * THREADS_PER_CORE / per_numa_node,
        cpus: (at * THREADS_PER_CORE..(at + 1) * THREADS_PER_CORE).collect(),
    };
    let gpu = |at| Gpu {
        bus_id: bus_id(at),
        vendor: "nvidia".to_owned(),
        memory_mib: Some(gpu_memory_mib),
        numa_nodes: vec![at * NUMA_NODES / GPUS],
        ..Gpu::default()
    };
    let link = |a, b| GpuLink {
        a: bus_id(a),
        b: bus_id(b),
        kind: LinkKind::NvSwitch,
        bandwidth_mb_s: 300_000,
    };
    Topology {
        packages: NUMA_NODES,
        cores,
        pus: threads,
        numa_nodes: (0..NUMA_NODES).map(numa_node).collect(),
        core_list: (0..cores).map(core).collect(),
        gpus: (0..GPUS).map(gpu).collect(),
        gpu_links: (0..GPUS).flat_map(|b| (0..b).map(move |a| link(a, b))).collect(),
        ..Topology::default()
    }
}
