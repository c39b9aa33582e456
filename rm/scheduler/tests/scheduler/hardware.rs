//! Constraints, preferences, and the choice of cores and GPUs.

use creel_common::ids::AppId;
use creel_common::labels::Labels;
use creel_common::lifecycle::{CompletionReason, WaitReason};
use creel_common::resources::{Assignment, Resource};
use creel_common::sharing::PlacementPolicy;
use creel_common::topology::{Core, Gpu, GpuLink, LinkKind, NumaNode, Topology};
use creel_scheduler::{EventKind, RegisteringNode, Settings, input};
use serde_json::json;

use crate::cluster::{Cluster, ended, joining};

fn clocked(name: &str, cpus: u32, frequency: &str) -> RegisteringNode {
    let mut node = joining(name, "r1", &format!("cpu:{cpus}"), &[]);
    node.description
        .offer
        .labels
        .insert(Resource::Cpu, Labels::new([("frequency", frequency)]).unwrap());
    node
}

/// Two NUMA nodes, each with four cores of two threads, 8 GiB and `gpus_each` GPUs.
pub fn two_sockets(
    name: &str,
    gpus_each: u32,
    links: &[(u32, u32, LinkKind, u64)],
) -> RegisteringNode {
    let mut node = joining(name, "r1", &format!("cpu:16;memory:16GiB;gpu:{}", gpus_each * 2), &[]);
    let bus_id = |gpu: u32| format!("0000:0{gpu}:00.0");
    for (gpu, member) in (0..).zip(node.description.offer.sets.values_mut().flatten()) {
        member.labels = Labels::new([("bus_id", bus_id(gpu)), ("index", gpu.to_string())]).unwrap();
    }
    let link = |&(a, b, kind, bandwidth_mb_s)| GpuLink {
        a: bus_id(a),
        b: bus_id(b),
        kind,
        bandwidth_mb_s,
    };
    node.description.topology = Topology {
        packages: 2,
        cores: 8,
        pus: 16,
        numa_nodes: (0..2)
            .map(|n| NumaNode {
                os_index: n,
                memory_bytes: 8 << 30,
                kind: None,
                cpus: (n * 8..n * 8 + 8).collect(),
            })
            .collect(),
        core_list: (0..8)
            .map(|core| Core { package: core / 4, cpus: vec![core * 2, core * 2 + 1] })
            .collect(),
        gpus: (0..gpus_each * 2)
            .map(|gpu| Gpu {
                bus_id: bus_id(gpu),
                numa_nodes: vec![gpu / gpus_each],
                ..Gpu::default()
            })
            .collect(),
        gpu_links: links.iter().map(link).collect(),
        ..Topology::default()
    };
    node
}

fn with<const N: usize>(mut cluster: Cluster, nodes: [RegisteringNode; N]) -> (Cluster, AppId) {
    nodes.into_iter().for_each(|node| drop(cluster.join(node).unwrap()));
    let app = cluster.app();
    (cluster, app)
}

fn gpus(held: &Assignment) -> String {
    Vec::from_iter(held.members[&Resource::Gpu].iter().map(|gpu| &*gpu.name)).join(",")
}

fn domains(held: &Assignment) -> Vec<u32> {
    held.domains.iter().map(|share| share.numa_node).collect()
}

fn relabel(cluster: &mut Cluster, node: &str, labels: serde_json::Value) {
    cluster
        .apply(input::LabelNode {
            node: node.parse().unwrap(),
            labels: serde_json::from_value(labels).unwrap(),
        })
        .unwrap();
    cluster.settle();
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
    cluster.join(two_sockets("g", 2, &[(2, 3, LinkKind::NvLink, 1)])).unwrap();
    let app = cluster.app();
    let ask = |id, link| json!({"id": id, "count": 2, "resources": {"cpu": 2, "gpu": 2}, "exclusive_cpus": true, "numa": "require", "gpu_link": link});
    cluster.ask(app, ask("linked", "require"));
    cluster.ask(app, ask("any", "prefer"));
    let [linked, unlinked] = &assignments(&cluster)[..] else {
        panic!("{:?}", cluster.grants(app))
    };
    assert_eq!(gpus(linked), "2,3");
    assert_eq!((&linked.cpus[..], linked.gpu_link), (&[8, 9][..], Some(LinkKind::NvLink)));
    assert_eq!(gpus(unlinked), "0,1");
    assert_eq!(
        (&unlinked.cpus[..], &unlinked.missed[..]),
        (&[0, 1][..], &["gpu_link".to_owned()][..])
    );
}

#[test]
fn stronger_links_rank_first_and_an_unknown_one_does_not_qualify() {
    let linked = two_sockets(
        "b",
        2,
        &[
            (0, 1, LinkKind::PcieSwitch, 0),
            (1, 2, LinkKind::NvLink, 50),
            (2, 3, LinkKind::NvLink, 25),
        ],
    );
    let (mut cluster, app) = with(Cluster::new(), [two_sockets("a", 2, &[]), linked]);
    cluster
        .ask(app, json!({"id": "x", "count": 2, "resources": {"gpu": 2}, "gpu_link": "require"}));
    let [held] = &assignments(&cluster)[..] else { panic!("{:?}", cluster.grants(app)) };
    assert_eq!((gpus(held), domains(held), &held.missed), ("1,2".to_owned(), vec![0, 1], &vec![]));
    assert_eq!(cluster.reason(app, "x"), WaitReason::Busy);

    let warnings = cluster.ask(app, json!({"id": "y", "resources": {"gpu": 2}, "gpu_link": "require", "avoid_nodes": [], "nodes": ["a"], "relax_locality": false}));
    assert_eq!(
        (warnings, cluster.reason(app, "y")),
        (vec!["topology".to_owned()], WaitReason::Topology)
    );
}

#[test]
fn four_gpus_are_not_split_across_domains_while_another_node_has_four_together() {
    let (mut cluster, app) =
        with(Cluster::new(), [two_sockets("a", 4, &[]), two_sockets("b", 4, &[])]);
    // By load alone, b would lose.
    for (node, count, cpu, taken) in [("a", 4, 0, "[3, 4, 5, 6]"), ("b", 2, 6, "[6, 7]")] {
        let constraint = format!("name == {node} && gpu.index in {taken}");
        cluster.ask(app, json!({"id": node, "count": count, "resources": {"cpu": cpu, "gpu": 1}, "constraint": constraint, "numa": "ignore"}));
    }
    cluster.ask(app, json!({"id": "x", "count": 2, "resources": {"gpu": 4}}));
    assert_eq!(cluster.grants(app)[6..], ["x b any", "x a any"]);
    let [.., together, split] = &assignments(&cluster)[..] else { panic!() };
    assert_eq!((gpus(together), domains(together)), ("0,1,2,3".to_owned(), vec![0]));
    assert_eq!(
        (gpus(split), split.missed.contains(&"numa".to_owned())),
        ("0,1,2,7".to_owned(), true)
    );
}

#[test]
fn memory_that_spills_across_domains_is_reported_or_refused() {
    let (mut cluster, app) =
        with(Cluster::new(), [two_sockets("a", 2, &[(2, 3, LinkKind::NvLink, 1)])]);
    let ask = |numa| json!({"id": numa, "resources": {"cpu": 2, "memory": "12GiB", "gpu": 2}, "exclusive_cpus": true, "numa": numa});
    assert_eq!(cluster.ask(app, ask("require")), ["topology"]);
    cluster.ask(app, ask("prefer"));
    let [held] = &assignments(&cluster)[..] else { panic!("{:?}", cluster.grants(app)) };
    assert_eq!((gpus(held), domains(held)), ("2,3".to_owned(), vec![0, 1]));
    assert_eq!((&held.cpus[..], &held.missed[..]), (&[8, 9][..], &["numa".to_owned()][..]));
}

#[test]
fn exclusive_threads_are_whole_cores_of_the_fastest_kind_and_are_never_given_twice() {
    let mut node = two_sockets("a", 0, &[]);
    node.description
        .offer
        .describe_with("cpu: {*: {frequency: 2}, [10-13]: {frequency: 5}}")
        .unwrap();
    let (mut cluster, app) = with(Cluster::new(), [node]);
    cluster.ask(app, json!({"id": "x", "count": 3, "resources": {"cpu": 2}, "exclusive_cpus": true, "constraint": "cpu.frequency > 4"}));
    cluster.restart();
    assert_eq!(
        Vec::from_iter(assignments(&cluster).into_iter().map(|held| held.cpus)),
        [[10, 11], [12, 13]]
    );
    cluster.release(cluster.containers(app)[0]);
    assert_eq!(assignments(&cluster)[2].cpus, [10, 11]);
}

#[test]
fn labels_filter_and_locality_ranks_in_one_request() {
    let nodes = [("a", "r1", "hdd"), ("b", "r1", "ssd"), ("c", "r2", "ssd"), ("d", "r3", "ssd")];
    let (mut cluster, app) = with(
        Cluster::new(),
        nodes.map(|(name, rack, label)| joining(name, rack, "cpu:1", &[label])),
    );
    cluster.ask(app, json!({"id": "x", "count": 4, "nodes": ["a", "c"], "constraint": "ssd"}));
    cluster.advance(10_000);
    assert_eq!(cluster.grants(app), ["x c node", "x b rack", "x d any"]);
}

#[test]
fn labels_never_change_a_fair_share() {
    let shares = |labels: &[&str], info: &str| {
        let mut cluster = Cluster::sharing(json!({"one": {}, "two": {"weight": 3}}));
        for name in ["a", "b"] {
            let mut node =
                joining(name, "r1", "cpu:8;gpu:2", if name == "a" { labels } else { &[] });
            node.description.offer.describe_with(info).unwrap();
            cluster.join(node).unwrap();
        }
        let apps = ["one", "two"].map(|queue| cluster.wanting(queue, 100, 1));
        let shares = |cluster: &Cluster| {
            ["one", "two"].map(|queue| cluster.queue(queue).total.fair_share.to_string())
        };
        let before = (shares(&cluster), cluster.holding(apps));
        relabel(&mut cluster, "b", json!({"cpu": 1000, "gpu": 0, "weight": 9}));
        assert_eq!((shares(&cluster), cluster.holding(apps)), before);
        before
    };
    let plain = shares(&[], "");
    assert_eq!(plain.0, ["cpu 4, memory 2GiB", "cpu 12, memory 6GiB"]);
    assert_eq!(
        shares(
            &["ssd", "cpu=64"],
            "cpu: {*: {frequency: 5, count: 99}}; gpu: {0: {memory: 80GiB}}"
        ),
        plain
    );
}

#[test]
fn a_change_of_labels_wakes_requests_and_stops_nothing() {
    let (mut cluster, app) = with(Cluster::new(), [joining("a", "r1", "cpu:2", &["zone=a"])]);
    cluster.ask(app, json!({"id": "old", "constraint": "zone == a"}));
    assert_eq!(cluster.ask(app, json!({"id": "new", "constraint": "zone == b"})), ["constraint"]);
    relabel(&mut cluster, "a", json!({"zone": "b"}));
    assert_eq!(
        (cluster.grants(app), cluster.completions(app)),
        (vec!["old a any".to_owned(), "new a any".to_owned()], vec![])
    );
}

#[test]
fn pack_keeps_gpus_whole_and_fed_where_spread_strands_them() {
    let whole_gpus_granted = |placement| {
        let nodes = ["a", "b"].map(|name| joining(name, "r1", "cpu:8;gpu:1", &[]));
        let (mut cluster, app) =
            with(Cluster::with(Settings { placement, ..Settings::default() }), nodes);
        cluster.ask(app, json!({"id": "halves", "count": 2, "resources": {"gpu": 0.5}}));
        cluster.ask(app, json!({"id": "no-gpu", "resources": {"cpu": 6}}));
        cluster.ask(app, json!({"id": "whole", "resources": {"cpu": 4, "gpu": 1}}));
        cluster.grants(app).len() - 3
    };
    assert_eq!([PlacementPolicy::Spread, PlacementPolicy::Pack].map(whole_gpus_granted), [0, 1]);
}

#[test]
fn by_default_containers_with_gpus_are_packed_and_others_spread_unless_that_strands_gpus() {
    let nodes = ["a", "b", "c"].map(|name| joining(name, "r1", "cpu:8;gpu:2", &[]));
    let (mut cluster, app) = with(Cluster::new(), nodes);
    cluster.ask(app, json!({"id": "gpu", "count": 2, "resources": {"gpu": 1}}));
    cluster.ask(app, json!({"id": "plain", "count": 2}));
    assert_eq!(cluster.grants(app), ["gpu a any", "gpu a any", "plain b any", "plain c any"]);

    // On either of the emptier nodes, it would leave two GPUs with no CPU.
    cluster.ask(app, json!({"id": "large", "resources": {"cpu": 6}}));
    assert_eq!(cluster.grants(app)[4], "large a any");
}

#[test]
fn a_gpu_that_is_renamed_while_it_is_held_is_not_granted_again() {
    let (mut cluster, app) = with(Cluster::new(), [two_sockets("a", 1, &[])]);
    cluster.ask(app, json!({"id": "x", "resources": {"gpu": 1}}));
    let mut renamed = two_sockets("a", 1, &[]);
    let [first, second] = &mut renamed.description.offer.sets.get_mut(&Resource::Gpu).unwrap()[..]
    else {
        panic!()
    };
    std::mem::swap(&mut first.name, &mut second.name);
    cluster.join(renamed).unwrap();
    cluster.ask(app, json!({"id": "x", "count": 3}));
    let bus_id = |held: Assignment| {
        held.members[&Resource::Gpu][0].labels.named("bus_id").unwrap().to_owned()
    };
    assert_eq!(
        Vec::from_iter(assignments(&cluster).into_iter().map(bus_id)),
        ["0000:00:00.0", "0000:01:00.0"]
    );
}

#[test]
fn a_gangs_choosy_member_is_not_crowded_out_by_the_others() {
    for other in ["", "!spot"] {
        let nodes = [joining("a", "r1", "cpu:4", &["ssd"]), joining("b", "r1", "cpu:4", &[])];
        let (mut cluster, app) = with(Cluster::new(), nodes);
        let member = |id, cpu, constraint| json!({"id": id, "gang": "g", "resources": {"cpu": cpu}, "constraint": constraint});
        cluster.ask(app, json!([member("large", 4, other), member("choosy", 3, "ssd")]));
        assert_eq!(cluster.grants(app), ["large b any", "choosy a any"]);
    }
}

/// Two tasks that take any GPU hold the two that another request needs, and are replaced as they end.
fn contest_two_gpus(queues: serde_json::Value) -> (Cluster, [AppId; 2]) {
    let mut cluster = Cluster::sharing(queues);
    cluster.join(two_sockets("a", 2, &[])).unwrap();
    let apps = ["any", "choosy"].map(|queue| cluster.app_in(queue));
    cluster.ask(
        apps[0],
        json!({"id": "x", "count": 2, "resources": {"gpu": 1}, "launch": {"command": ["true"]}}),
    );
    cluster
        .ask(apps[1], json!({"id": "x", "resources": {"gpu": 2}, "constraint": "gpu.index < 2"}));
    (cluster, apps)
}

#[test]
fn particular_gpus_are_held_for_a_request_that_starves_or_preempts() {
    for choosy in [json!({}), json!({"guaranteed": "100%"})] {
        let (mut cluster, [any, choosy]) = contest_two_gpus(json!({"any": {}, "choosy": choosy}));
        cluster.advance(20_000);
        for (count, task) in (3..).zip(cluster.containers(any)) {
            cluster.report("a", ended(task, CompletionReason::Killed)).unwrap();
            cluster.ask(any, json!({"id": "x", "count": count}));
        }
        assert_eq!(cluster.holding([any, choosy]), [2, 1]);
        assert!(cluster.notices(any).len() <= 2);
    }
}

#[test]
fn a_preference_gives_way_to_what_is_required() {
    let (mut cluster, app) = with(
        Cluster::new(),
        [two_sockets(
            "a",
            2,
            &[
                (1, 2, LinkKind::NvLink, 1),
                (2, 3, LinkKind::Unknown, 1),
                (0, 1, LinkKind::NvLink, 1),
            ],
        )],
    );
    cluster.ask(app, json!({"id": "x", "resources": {"gpu": 1}, "constraint": "gpu.index == 0"}));
    cluster.ask(app, json!({"id": "y", "resources": {"gpu": 2}, "numa": "require"}));
    let held = &assignments(&cluster)[1];
    assert_eq!((gpus(held), &held.missed[..]), ("2,3".to_owned(), &["gpu_link".to_owned()][..]));
}

#[test]
fn shared_containers_on_one_kind_of_core_are_counted_against_it() {
    let mut node = two_sockets("a", 0, &[]);
    node.description
        .offer
        .describe_with("cpu: {*: {frequency: 2}, [0-1]: {frequency: 5}}")
        .unwrap();
    let (mut cluster, app) = with(Cluster::new(), [node]);
    cluster.ask(app, json!({"id": "x", "count": 3, "prefer": ["max(cpu.frequency)"]}));
    cluster.ask(app, json!({"id": "y", "constraint": "cpu.frequency > 4"}));
    cluster.ask(app, json!({"id": "z", "exclusive_cpus": true}));
    let cpus = Vec::from_iter(assignments(&cluster).into_iter().map(|held| held.cpus));
    // The third is not confined, and so has no assignment.
    assert_eq!((cpus, cluster.live(app).len()), (vec![vec![0, 1], vec![0, 1], vec![2]], 4));
    assert_eq!(cluster.cause(app, "y").setting.unwrap(), "constraint");
}

#[test]
fn names_racks_and_resources_in_a_constraint_are_spelt_as_anywhere_else() {
    let (mut cluster, app) = with(Cluster::new(), [joining("a.example.com", "r1", "cpu:1", &[])]);
    cluster.ask(
        app,
        json!({"id": "x", "constraint": "name == A && rack == r1 && mem >= 1GiB && !gpu"}),
    );
    assert_eq!(cluster.grants(app), ["x a.example.com any"]);
}
