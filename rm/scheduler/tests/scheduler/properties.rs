//! Random histories, from fixed seeds. The builder checks the invariants after every step.

use std::collections::{BTreeMap, BTreeSet};

use creel_common::ids::AppId;
use creel_common::lifecycle::{CompletionReason, ContainerState, WaitReason};
use creel_common::resource_request::LocalityLevel;
use creel_common::time::Span;
use creel_scheduler::{
    Allocation, ContainerEvent, EventKind, RegisteringNode, RequestKey, Settings, input,
};
use fastrand::Rng;
use serde_json::json;

use crate::cluster::{Cluster, ask, ended, joining, managed, running, spec};
use crate::hardware::two_sockets;

const SEEDS: u64 = 100;
const STEPS: usize = 150;
const NODES: [&str; 6] = ["n0", "n1", "n2.example.com", "n3", "n4", "n5"];
const RACKS: [&str; 3] = ["/r0", "/r1", "/r2"];

pub fn pick<T: Copy>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())]
}

fn some_of(random: &mut Rng, items: &[&'static str], one_in: u8) -> Vec<&'static str> {
    items.iter().copied().filter(|_| random.u8(..one_in) == 0).collect()
}

fn random_ask(random: &mut Rng) -> serde_json::Value {
    let mut ask = json!({"id": format!("r{}", random.u8(..12)), "count": random.u8(..8)});
    for (field, value) in [
        (
            "resources",
            json!({"cpu": pick(random, &[0.5, 1.0, 1.0, 3.0]), "ports": random.u8(..2), "gpu": pick(random, &[0.0, 0.0, 0.0, 0.6])}),
        ),
        (
            "nodes",
            json!(some_of(random, &["n0", "N1", "n2", "n3", "n4.example.com", "n5", "n9"], 4)),
        ),
        ("racks", json!(some_of(random, &RACKS, 4))),
        ("relax_locality", json!(random.bool())),
        ("relax_to", json!(pick(random, &["rack", "any", "any"]))),
        ("priority", json!(random.u8(..3))),
        ("avoid_nodes", json!(some_of(random, &NODES, 8))),
        ("needs_labels", json!(some_of(random, &["ssd"], 3))),
        (pick(random, &["max_per_node", "max_per_rack"]), json!(random.u8(1..4))),
        (pick(random, &["exclusive_cpus", "relax_locality"]), json!(true)),
        (
            pick(random, &["numa", "gpu_link"]),
            json!(pick(random, &["require", "prefer", "ignore"])),
        ),
        ("constraint", json!(pick(random, &["!ssd", "gpu.index == 1", "ssd || rack == /r1"]))),
        ("prefer", json!([pick(random, &["ssd", "max(gpu.index)"])])),
        ("launch", json!({"command": ["true"]})),
    ] {
        if random.u8(..3) == 0 {
            ask[field] = value;
        }
    }
    ask
}

/// A node comes back with whatever was launched on it, and sometimes with a change.
fn random_joining(cluster: &Cluster, apps: &[AppId], random: &mut Rng) -> RegisteringNode {
    let name = pick(random, &NODES);
    let rack = if random.u8(..6) == 0 {
        pick(random, &RACKS)
    } else {
        RACKS[name.as_bytes()[1] as usize % 3]
    };
    let live = apps
        .iter()
        .filter_map(|app| cluster.scheduler.inventory(*app, cluster.now))
        .flat_map(|inventory| inventory.containers);
    let here = live.filter(|(history, node)| {
        node.name.as_str() == name && history.state() != ContainerState::Granted
    });
    let containers = here.map(|(history, _)| running(history.container.grant.id)).collect();
    let mut node = joining(name, rack, "cpu:4;ports:3;gpu:2", &some_of(random, &["ssd"], 2));
    if name < "n3" {
        let hardware = two_sockets(name, 1, &[]).description;
        (node.description.topology, node.description.offer.sets) =
            (hardware.topology, hardware.offer.sets);
    }
    RegisteringNode { containers, ..node }
}

fn step(cluster: &mut Cluster, apps: &mut Vec<AppId>, random: &mut Rng) {
    let app = pick(random, apps);
    let granted: Vec<ContainerEvent> = cluster
        .events_of(app)
        .filter(|event| matches!(event.kind, EventKind::Granted { .. }))
        .cloned()
        .collect();
    let recent = random.choice(&granted[granted.len().saturating_sub(8)..]);
    let entries = |random: &mut Rng| {
        some_of(random, &["n0", "n2", "/r1"], 3)
            .into_iter()
            .map(|entry| entry.parse().unwrap())
            .collect()
    };
    let mut call = Allocation::default();
    match (random.u8(..40), recent) {
        (0..=9, _) => call.ask = vec![ask(random_ask(random))],
        (10..=16, Some(grant)) => call.release = vec![grant.container],
        (17..=18, Some(grant)) => call.launch = vec![(grant.container, spec())],
        (19..=25, Some(grant)) => drop(cluster.report(
            grant.node.name.as_str(),
            ended(
                grant.container,
                pick(random, &[CompletionReason::Killed, CompletionReason::Exited]),
            ),
        )),
        (26, _) => call.cancel = vec![format!("r{}", random.u8(..12)).parse().unwrap()],
        (27, _) => (call.blacklist_add, call.blacklist_remove) = (entries(random), entries(random)),
        (28, _) => call.ack = Some(random.u64(..=cluster.events_of(app).count() as u64)),
        (29..=32, _) => drop(cluster.join(random_joining(cluster, apps, random)).unwrap()),
        (33, _) => cluster.lose(pick(random, &NODES)),
        (34, _) => assert_restart_changes_nothing(cluster, apps),
        (35, _) if random.u8(..3) == 0 => {
            cluster.apply(input::Kill { app, by: "test".to_owned() }).unwrap();
            apps.push(cluster.app());
        }
        _ => cluster.advance(pick(random, &[100, 1500, 3000, 3000, 200_000])),
    }
    let before = cluster.events_of(app).count();
    // Some calls are refused, such as a change of size after a grant.
    if cluster.call(app, call).is_ok() {
        cluster.events_of(app).skip(before).for_each(|event| assert_allowed(cluster, event));
    }
}

fn assert_allowed(cluster: &Cluster, event: &ContainerEvent) {
    let (EventKind::Granted { locality, terms, .. }, false) = (&event.kind, event.is_hidden) else {
        return;
    };
    let request = cluster.request(event.container.app, event.request_id.as_str()).request;
    let is_among = |names: &[creel_common::names::HostName]| {
        names.iter().any(|name| name.stem() == event.node.name.stem())
    };
    assert_eq!(is_among(&request.nodes), *locality == LocalityLevel::Node, "{event:?}");
    assert!(
        terms.relax_locality
            || !request.has_locality()
            || is_among(&request.nodes)
            || terms.racks.contains(&event.node.rack),
        "{event:?}"
    );
    assert!(!is_among(&terms.avoid_nodes) && event.index < request.count, "{event:?}");
    assert!(terms.needs_labels.iter().all(|key| event.node.labels.get(key).is_some()), "{event:?}");
}

fn assert_restart_changes_nothing(cluster: &mut Cluster, apps: &[AppId]) {
    let state = |cluster: &Cluster| {
        let inventories = apps
            .iter()
            .filter_map(|app| cluster.scheduler.inventory(*app, cluster.now))
            .map(|mut inventory| {
                // Forecasts go by the run times that were stored, which lack the latest.
                let waits = inventory.requests.iter_mut().filter_map(|it| it.wait.as_mut());
                waits.for_each(|wait| wait.expected_start = None);
                let containers: Vec<_> = inventory
                    .containers
                    .into_iter()
                    .map(|(history, _)| history.container)
                    .collect();
                (
                    inventory.record,
                    inventory.cursor,
                    inventory.last_event,
                    inventory.requests,
                    containers,
                )
            });
        (
            inventories.collect::<Vec<_>>(),
            cluster.scheduler.nodes("").collect::<Vec<_>>(),
            cluster.scheduler.snapshot_queues().views(),
        )
    };
    let before = state(cluster);
    cluster.restart();
    assert_eq!(state(cluster), before);
}

fn history(seed: u64, after_each_step: impl Fn(&Cluster, &[AppId])) -> Cluster {
    println!("seed {seed}");
    let mut random = Rng::with_seed(seed);
    // A restart forgets reservations, and here it must change nothing at all.
    let mut cluster =
        Cluster::with(Settings { reserve_after: Span::from_secs(1 << 30), ..Settings::default() });
    let mut apps = vec![cluster.app(), cluster.submit_new(managed(50, random.bool())).unwrap()];
    for _ in 0..4 {
        cluster.join(random_joining(&cluster, &apps, &mut random)).unwrap();
    }
    for _ in 0..STEPS {
        step(&mut cluster, &mut apps, &mut random);
        after_each_step(&cluster, &apps);
    }
    cluster
}

#[test]
fn nothing_waits_while_it_could_run_and_every_container_completes_at_most_once() {
    let mut grants = 0;
    for seed in 0..SEEDS {
        let cluster = history(seed, |cluster, apps| {
            for request in apps
                .iter()
                .filter_map(|app| {
                    cluster.scheduler.requests(*app, RequestKey(0), Some(true), cluster.now)
                })
                .flatten()
            {
                // This reason means that placement finds room, so the wait lists missed a wake-up.
                assert_ne!(
                    request.wait.as_ref().unwrap().cause.reason,
                    WaitReason::Scheduling,
                    "{request:?}"
                );
            }
        });
        // An attempt that inherits nothing counts each ID from 0 again.
        let series = |event: &ContainerEvent| {
            let starts_afresh = cluster
                .record(event.container.app)
                .master
                .is_some_and(|policy| !policy.keep_containers);
            (starts_afresh && !event.request_id.is_master()).then_some(event.container.attempt)
        };
        let (mut live, mut next_index) = (BTreeSet::new(), BTreeMap::new());
        for event in cluster.events.values() {
            match event.kind {
                EventKind::Granted { .. } => {
                    let next = next_index
                        .entry((event.container.app, series(event), &event.request_id))
                        .or_insert(0);
                    assert!(live.insert(event.container) && event.index == *next);
                    *next += 1;
                    grants += 1;
                }
                EventKind::Completed(_) => assert!(live.remove(&event.container)),
                _ => assert!(live.contains(&event.container)),
            }
        }
    }
    assert!(grants > 20 * SEEDS, "the histories are too idle to show much: {grants} grants");
}

#[test]
fn the_same_history_gives_the_same_decisions() {
    for seed in 0..20 {
        let [first, second] = [(); 2].map(|()| history(seed, |_, _| {}));
        assert_eq!((first.events, first.orders), (second.events, second.orders));
    }
}
