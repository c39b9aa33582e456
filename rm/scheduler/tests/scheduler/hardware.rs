//! Constraints, preferences, and the choice of cores and GPUs.

use creel_common::labels::Labels;
use creel_common::resources::{Assignment, Resource};
use creel_common::topology::{Core, Gpu, GpuLink, LinkKind, NumaNode, Topology};
use creel_scheduler::{EventKind, Joining};
use serde_json::json;

use crate::cluster::{Cluster, joining};

fn clocked(name: &str, cpus: u32, frequency: &str) -> Joining {
    let mut node = joining(name, "r1", &format!("cpu:{cpus}"), &[]);
    node.description
        .offer
        .labels
        .insert(Resource::Cpu, Labels::new([("frequency", frequency)]).unwrap());
    node
}

/// Two NUMA nodes of four cores and two GPUs. Only the GPUs of the second are linked.
fn two_sockets() -> Joining {
    let mut node = joining("g", "r1", "cpu:8;gpu:4", &[]);
    let bus_id = |gpu: u32| format!("0000:0{gpu}:00.0");
    for (gpu, member) in (0..).zip(node.description.offer.sets.get_mut(&Resource::Gpu).unwrap()) {
        member.labels = Labels::new([("bus_id", bus_id(gpu))]).unwrap();
    }
    node.description.topology = Topology {
        packages: 2,
        cores: 8,
        pus: 8,
        numa_nodes: (0..2)
            .map(|n| NumaNode {
                os_index: n,
                memory_bytes: 1 << 39,
                cpus: (n * 4..n * 4 + 4).collect(),
            })
            .collect(),
        core_list: (0..8).map(|cpu| Core { package: cpu / 4, cpus: vec![cpu] }).collect(),
        gpus: (0..4)
            .map(|gpu| Gpu { bus_id: bus_id(gpu), numa_nodes: vec![gpu / 2], ..Gpu::default() })
            .collect(),
        gpu_links: vec![GpuLink {
            a: bus_id(2),
            b: bus_id(3),
            kind: LinkKind::NvLink,
            bandwidth_mb_s: 1,
        }],
        ..Topology::default()
    };
    node
}

fn assignments(cluster: &Cluster) -> Vec<Assignment> {
    let granted = cluster.events.values().filter_map(|event| match &event.kind {
        EventKind::Granted { assignment, .. } => assignment.as_deref().cloned(),
        _ => None,
    });
    granted.collect()
}

#[test]
fn the_best_clock_rate_is_chosen_and_compared_as_a_number() {
    let mut cluster = Cluster::new();
    for node in [clocked("a", 64, "2.4"), clocked("b", 1, "10.5"), clocked("c", 8, "3.9")] {
        cluster.join(node).unwrap();
    }
    let app = cluster.app();
    cluster.ask(app, json!({"id": "x", "count": 2, "prefer": ["max(cpu.frequency)"]}));
    cluster.ask(app, json!({"id": "y", "constraint": "cpu.frequency > 3 && cpu.frequency < 10"}));
    assert_eq!(cluster.grants(app), ["x b any", "x c any", "y c any"]);
}

#[test]
fn two_gpus_come_as_a_linked_pair_with_cores_near_them() {
    let mut cluster = Cluster::new();
    cluster.join(two_sockets()).unwrap();
    let app = cluster.app();
    let ask = |id, link| json!({"id": id, "count": 2, "resources": {"cpu": 2, "gpu": 2}, "exclusive_cpus": true, "numa": "require", "gpu_link": link});
    cluster.ask(app, ask("linked", "require"));
    cluster.ask(app, ask("any", "prefer"));
    let [linked, unlinked] = &assignments(&cluster)[..] else {
        panic!("{:?}", cluster.grants(app))
    };
    let gpus = |held: &Assignment| {
        Vec::from_iter(held.members[&Resource::Gpu].iter().map(|gpu| gpu.name.to_string()))
    };
    assert_eq!(gpus(linked), ["2", "3"]);
    assert_eq!((&linked.cpus[..], linked.gpu_link), (&[4, 5][..], Some(LinkKind::NvLink)));
    assert_eq!(gpus(unlinked), ["0", "1"]);
    assert_eq!(
        (&unlinked.cpus[..], &unlinked.missed[..]),
        (&[0, 1][..], &["gpu_link".to_owned()][..])
    );
}
