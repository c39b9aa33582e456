//! A gang goes into the smallest domain of the network that has room, on one model of GPU.

use creel_common::ids::AppId;
use creel_common::labels::Labels;
use creel_common::lifecycle::WaitReason;
use creel_common::resources::Resource;
use creel_scheduler::Settings;
use serde_json::{Value, json};

use crate::cluster::*;

/// Nodes of one CPU, each named for its block, its rack there, and its pair there.
const NODES: [&str; 12] = [
    "a1x1", "b1x1", "a2x1", "a1y1", "b2x1", "a1x2", "a2x2", "b1x2", "a1y2", "b2x2", "a2y1", "a2y2",
];

fn wired(settings: Settings) -> Cluster {
    let network_levels = ["pair", "rack", "block"].map(|it| it.parse().unwrap()).into();
    let mut cluster = Cluster::with(Settings { network_levels, ..settings });
    for name in NODES {
        let labels = [format!("block={}", &name[..1]), format!("pair={}", &name[..3])];
        cluster.join(joining(name, &name[..2], "cpu:1", &[&labels[0], &labels[1]])).unwrap();
    }
    cluster
}

fn gang(cluster: &mut Cluster, count: u64, mut ask: Value) -> AppId {
    (ask["id"], ask["count"], ask["gang"]) = ("x".into(), count.into(), "g".into());
    let app = cluster.app();
    cluster.ask(app, ask);
    app
}

/// The start of each member's node's name, in the members' order, without neighbours that repeat.
fn domains(cluster: &Cluster, app: AppId, length: usize) -> Vec<String> {
    let name = |grant: &String| grant.split(' ').nth(1).unwrap()[..length].to_owned();
    let mut domains = Vec::from_iter(cluster.grants(app).iter().map(name));
    domains.dedup();
    domains
}

#[test]
fn it_takes_the_smallest_domain_that_holds_it_and_numbers_neighbours_together() {
    // How many blocks, racks and pairs it spans.
    for (count, expected) in [(2, [1, 1, 1]), (4, [1, 1, 2]), (8, [1, 2, 4]), (12, [2, 4, 6])] {
        let mut cluster = wired(Settings::default());
        let app = gang(&mut cluster, count, json!({}));
        assert_eq!([1, 2, 3].map(|length| domains(&cluster, app, length).len()), expected);
    }
}

#[test]
fn it_leaves_whole_the_domain_that_a_larger_gang_could_use() {
    let mut cluster = wired(Settings::default());
    cluster.fill("a2y1");
    let [three, four] = [3, 4].map(|count| gang(&mut cluster, count, json!({})));
    assert_eq!([three, four].map(|app| domains(&cluster, app, 2)), [["a2"], ["a1"]]);
}

#[test]
fn it_takes_the_tightest_domain_even_if_its_first_nodes_lie_in_another() {
    let network_levels = vec!["rack".parse().unwrap()];
    let cluster = Cluster::with(Settings { network_levels, ..Settings::default() });
    let names = ["a1", "a2", "a3", "a4", "b1", "b2"];
    let mut cluster = names.iter().fold(cluster, |it, name| it.node(name, &name[..1], 1));
    let [two, four] = [2, 4].map(|count| gang(&mut cluster, count, json!({})));
    assert_eq!([two, four].map(|app| domains(&cluster, app, 1)), [["b"], ["a"]]);
}

#[test]
fn the_nodes_that_it_names_come_first() {
    let mut cluster = wired(Settings::default());
    let apart = gang(&mut cluster, 2, json!({"nodes": ["a1x1", "b1x1"]}));
    assert_eq!(domains(&cluster, apart, 4), ["a1x1", "b1x1"]);
    let near = gang(&mut cluster, 2, json!({"racks": ["a2"], "within": "block"}));
    assert_eq!(domains(&cluster, near, 2), ["a2"]);
}

#[test]
fn one_that_requires_a_level_waits_for_it_and_says_so() {
    let mut cluster = wired(Settings::default());
    let in_the_way = ["a1x1", "a1x2", "a1y1"].map(|node| cluster.fill(node));
    let app = gang(&mut cluster, 6, json!({"within": "block"}));
    let cause = cluster.cause(app, "x");
    assert_eq!((cause.reason, cause.setting.as_deref()), (WaitReason::GangBusy, Some("within")));
    assert!(cause.detail.ends_with("on one block, and there is room for 5"), "{}", cause.detail);
    for (level, fitting) in [("pair", 2), ("blok", 0)] {
        let never = gang(&mut cluster, 3, json!({"within": level}));
        let detail = cluster.cause(never, "x").detail;
        assert!(detail.contains(&format!("only {fitting} fit any one {level}")), "{detail}");
    }
    cluster.release(in_the_way[0]);
    assert_eq!(domains(&cluster, app, 1), ["a"]);
}

#[test]
fn reservations_and_preemption_make_room_in_one_domain() {
    let queues = json!({"default": {}, "owner": {"guaranteed": "50%"}});
    let mut cluster = wired(settings(queues));
    let others = cluster.wanting("default", 12, 1);
    let app = cluster.app_in("owner");
    cluster.ask(app, json!({"id": "x", "count": 2, "gang": "g", "within": "pair"}));
    cluster.advance(60_000);
    assert_eq!((cluster.notices(others).len(), domains(&cluster, app, 3).len()), (2, 1));

    let mut cluster = wired(Settings::default());
    let stream = cluster.wanting("default", 1000, 1);
    let app = gang(&mut cluster, 4, json!({"within": "block"}));
    cluster.advance(60_000);
    cluster.live(stream).into_iter().for_each(|container| cluster.release(container));
    assert_eq!((cluster.holding([app]), domains(&cluster, app, 1).len()), ([4], 1));
}

#[test]
fn with_no_settings_it_keeps_to_one_model_of_gpu_where_it_can() {
    for (count, expected) in [(2, &["v"][..]), (3, &["h"]), (5, &["v", "h"])] {
        let mut cluster = Cluster::new();
        for name in ["v1", "h1", "v2", "h2", "h3"] {
            let mut node = joining(name, &name[..1], "cpu:1;gpu:1", &[]);
            let gpus = node.description.offer.sets.get_mut(&Resource::Gpu).unwrap();
            gpus[0].labels = Labels::new([("name", &name[..1])]).unwrap();
            cluster.join(node).unwrap();
        }
        let app = gang(&mut cluster, count, json!({"resources": {"gpu": 1}}));
        assert_eq!(domains(&cluster, app, 1), expected);
    }
}
