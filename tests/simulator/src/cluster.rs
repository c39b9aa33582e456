//! The machines of every run, and the settings that an operator may give them.

use creel_common::capabilities::Capability;
use creel_common::labels::Labels;
use creel_common::node::NodeDescription;
use creel_common::resources::Offer;
use creel_common::sharing::PlacementPolicy::{Auto, Pack, Spread};
use creel_common::time::Span;
use creel_common::topology::{Core, Gpu, GpuLink, LinkKind, NumaNode, Topology};
use creel_common::yarn::PORT_LABEL;
use creel_scheduler::Settings;
use fastrand::Rng;
use serde_json::{from_value, json};

pub const RACKS: [&str; 2] = ["/r0", "/r1"];
/// The one partition besides the default.
pub const BATCH: &str = "batch";

/// Each node's rack, hardware threads, GPUs and labels. Those with GPUs have two NUMA nodes.
const MACHINES: [(&str, u32, u32, &[&str]); 4] = [
    (RACKS[0], 4, 0, &["ssd"]),
    (RACKS[0], 8, 4, &[]),
    (RACKS[1], 4, 2, &["ssd"]),
    (RACKS[1], 2, 0, &["partition=batch"]),
];
pub const NODES: usize = MACHINES.len();

/// A node as it is while nothing is wrong with it.
pub fn describe_node(index: usize) -> NodeDescription {
    let (name, (rack, threads, gpus, labels)) = (format!("n{index}"), MACHINES[index]);
    let mut offer = Offer::machine(threads.into(), 16 << 10);
    let mut topology = Topology::default();
    if gpus > 0 {
        offer.override_with(&format!("gpu:{gpus}")).unwrap();
        for (gpu, member) in (0..).zip(offer.sets.values_mut().flatten()) {
            member.labels =
                Labels::new([("bus_id", bus_id(gpu)), ("index", gpu.to_string())]).unwrap();
        }
        topology = two_sockets(threads, gpus);
    }
    NodeDescription {
        name: name.parse().unwrap(),
        address: name.parse().unwrap(),
        rack: rack.parse().unwrap(),
        port: 1,
        labels: node_labels(labels.iter().copied()),
        offer,
        topology,
        version: None,
        tls: false,
        capabilities: Capability::of_this_release(),
        work_root: None,
        isolation: Default::default(),
        health_problem: None,
    }
}

/// These, and the one without which a YARN master is granted nothing there.
pub fn node_labels<'a>(flags: impl IntoIterator<Item = &'a str>) -> Labels {
    Labels::from_flags(flags).unwrap().overlaid(&Labels::new([(PORT_LABEL, "1")]).unwrap())
}

fn bus_id(gpu: u32) -> String {
    format!("0000:0{gpu}:00.0")
}

/// Each core has two threads, and only the last two GPUs are linked.
fn two_sockets(threads: u32, gpus: u32) -> Topology {
    let (cores, half) = (threads / 2, threads / 2);
    let numa_node = |n| NumaNode {
        os_index: n,
        memory_bytes: 8 << 30,
        kind: None,
        cpus: (n * half..(n + 1) * half).collect(),
    };
    let core = |n| Core { package: n * 2 / cores, cpus: vec![n * 2, n * 2 + 1] };
    let gpu = |n| Gpu { bus_id: bus_id(n), numa_nodes: vec![n * 2 / gpus], ..Gpu::default() };
    let (a, b) = (bus_id(gpus - 2), bus_id(gpus - 1));
    Topology {
        packages: 2,
        cores,
        pus: threads,
        numa_nodes: (0..2).map(numa_node).collect(),
        core_list: (0..cores).map(core).collect(),
        gpus: (0..gpus).map(gpu).collect(),
        gpu_links: vec![GpuLink { a, b, kind: LinkKind::NvLink, bandwidth_mb_s: 1 }],
        ..Topology::default()
    }
}

/// Settings under which all work can end, with the queues `a` and `b`.
pub fn random_settings(random: &mut Rng) -> Settings {
    let (a, b) = [(50, 50), (50, 50), (80, 20), (10, 90)][random.usize(..4)];
    let queues = json!({
        "a": {
            "guaranteed": format!("{a}%"),
            "max": (a == 10).then(|| json!({"cpu": 6})),
            "max_running_apps": (random.u8(..6) == 0).then_some(1),
        },
        "b": {"guaranteed": format!("{b}%"), "order": if random.bool() { "fair" } else { "fifo" }},
    });
    let settings = Settings {
        queues: from_value(queues).unwrap(),
        partitions: from_value(json!({BATCH: {"shared": random.bool()}})).unwrap(),
        placement: [Auto, Spread, Pack][random.usize(..3)],
        locality_wait: Span::from_millis(random.u64(..1000)),
        preemption_grace: Span::from_millis(random.u64(200..1500)),
        reserve_after: Span::from_millis(random.u64(500..3000)),
        reserve_for: Span::from_secs([2, 300][random.usize(..2)]),
        usage_half_life: random.bool().then(|| Span::from_secs(random.u64(1..100))),
        network_levels: from_value(json!(&["ssd", "rack"][random.usize(..3)..])).unwrap(),
        unlaunched_timeout: Span::from_secs(10),
        ..Settings::default()
    };
    settings.check().unwrap();
    settings
}
