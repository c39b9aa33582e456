//! Alternatives, strictness, timed widening, and what a waiting request holds back.

use creel_common::lifecycle::WaitReason;
use serde_json::json;

use crate::cluster::{Cluster, joining};

const NONE: [&str; 0] = [];

#[test]
fn one_grant_satisfies_every_alternative() {
    let mut cluster = Cluster::three_nodes(4);
    let app = cluster.app();
    cluster.ask(
        app,
        json!({"id": "x", "nodes": ["b", "c"], "racks": ["r1"], "relax_locality": false}),
    );
    assert_eq!(cluster.grants(app), ["x b node"]);
}

#[test]
fn the_closest_level_with_room_wins_over_an_emptier_node() {
    let mut cluster = Cluster::three_nodes(2);
    let app = cluster.app();
    cluster.ask(app, json!({"id": "x", "count": 6, "nodes": ["a"], "locality_wait": "0s"}));
    assert_eq!(
        cluster.grants(app),
        ["x a node", "x a node", "x b rack", "x b rack", "x c any", "x c any"]
    );
}

#[test]
fn a_strict_request_takes_its_racks_at_once_and_never_its_nodes_rack() {
    let mut cluster = Cluster::three_nodes(1);
    let app = cluster.app();
    cluster.ask(
        app,
        json!({"id": "x", "count": 3, "nodes": ["a"], "racks": ["r2"], "relax_locality": false}),
    );
    cluster.advance(100_000);
    assert_eq!(cluster.grants(app), ["x a node", "x c rack"]);
    assert_eq!(cluster.reason(app, "x"), WaitReason::StrictLocality);
}

#[test]
fn a_relaxed_request_widens_one_level_after_each_wait() {
    let mut cluster = Cluster::three_nodes(1);
    let app = cluster.app();
    cluster.ask(app, json!({"id": "x", "count": 3, "nodes": ["a"]}));
    for granted in [1, 2] {
        cluster.advance(2999);
        assert_eq!(
            (cluster.grants(app).len(), cluster.reason(app, "x")),
            (granted, WaitReason::LocalityWait)
        );
        cluster.advance(1);
    }
    assert_eq!(cluster.grants(app), ["x a node", "x b rack", "x c any"]);
}

#[test]
fn a_request_for_racks_starts_at_the_rack_level() {
    let mut cluster = Cluster::three_nodes(1);
    let app = cluster.app();
    cluster.ask(app, json!({"id": "x", "count": 2, "racks": ["r2"]}));
    assert_eq!(cluster.grants(app), ["x c rack"]);
    cluster.advance(3000);
    assert_eq!(cluster.grants(app), ["x c rack", "x a any"]);
}

#[test]
fn relax_to_rack_goes_no_wider() {
    let mut cluster = Cluster::three_nodes(1);
    let app = cluster.app();
    cluster.ask(app, json!({"id": "x", "count": 3, "nodes": ["a"], "relax_to": "rack"}));
    cluster.advance(100_000);
    assert_eq!(cluster.grants(app), ["x a node", "x b rack"]);
    assert_eq!(cluster.reason(app, "x"), WaitReason::StrictLocality);
}

#[test]
fn the_wait_runs_from_when_the_id_last_had_nothing_outstanding() {
    let mut cluster = Cluster::three_nodes(1);
    let app = cluster.app();
    cluster.ask(app, json!({"id": "x", "nodes": ["a"]}));
    cluster.advance(10_000);
    cluster.ask(app, json!({"id": "x", "count": 2}));
    cluster.advance(2000);
    // Neither a higher count nor a restart begins the wait again.
    cluster.ask(app, json!({"id": "x", "count": 3}));
    cluster.restart();
    cluster.advance(999);
    assert_eq!(cluster.grants(app), ["x a node"]);
    cluster.advance(1);
    assert_eq!(cluster.grants(app), ["x a node", "x b rack"]);
}

#[test]
fn a_level_with_no_able_node_is_skipped() {
    let mut cluster = Cluster::new()
        .node("small", "r1", 1)
        .node("b", "r1", 2)
        .node("c", "r2", 8)
        .node("gone", "r2", 8);
    cluster.lose("gone");
    let app = cluster.app();
    cluster.ask(app, json!({"id": "too-large", "nodes": ["small"], "resources": {"cpu": 2}}));
    cluster
        .ask(app, json!({"id": "too-large-for-rack", "nodes": ["small"], "resources": {"cpu": 3}}));
    assert_eq!(cluster.ask(app, json!({"id": "lost", "nodes": ["gone"]})), ["lost_node"]);
    assert_eq!(cluster.ask(app, json!({"id": "unknown", "nodes": ["nowhere"]})), ["unknown_name"]);
    assert_eq!(
        cluster.grants(app),
        ["too-large b rack", "too-large-for-rack c any", "lost c rack", "unknown small any"]
    );
}

#[test]
fn losing_the_awaited_node_ends_the_wait_for_it() {
    let mut cluster = Cluster::three_nodes(1);
    cluster.fill("a");
    let app = cluster.app();
    cluster.ask(app, json!({"id": "x", "nodes": ["a"]}));
    cluster.lose("a");
    assert_eq!(cluster.grants(app), ["x b rack"]);
}

#[test]
fn a_locality_delay_holds_back_only_less_urgent_requests_of_its_application() {
    let mut cluster = Cluster::three_nodes(4);
    cluster.fill("a");
    let (app, other) = (cluster.app(), cluster.app());
    cluster.ask(app, json!([{"id": "later", "priority": 2}, {"id": "delayed", "priority": 1, "nodes": ["a"]}, {"id": "peer", "priority": 1}]));
    cluster.ask(other, json!({"id": "other", "priority": 9}));
    assert_eq!(cluster.grants(app), ["peer b any"]);
    assert_eq!(
        (cluster.reason(app, "later"), cluster.grants(other).len()),
        (WaitReason::HeldBack, 1)
    );
    cluster.advance(3000);
    assert_eq!(cluster.grants(app)[1..], ["delayed b rack", "later c any"]);
}

#[test]
fn a_request_that_cannot_be_placed_holds_up_nothing() {
    let mut cluster = Cluster::three_nodes(4);
    cluster.fill("a");
    let app = cluster.app();
    cluster.ask(
        app,
        json!([
            {"id": "strict", "nodes": ["a"], "relax_locality": false},
            {"id": "huge", "nodes": ["a"], "resources": {"cpu": 99}},
            {"id": "later", "priority": 5},
        ]),
    );
    assert_eq!(cluster.grants(app), ["later b any"]);
}

#[test]
fn names_match_in_any_case_and_short_or_qualified() {
    let mut cluster = Cluster::new()
        .node("Long.Example.com", "r1", 8)
        .node("short", "r1", 8)
        .node("twin.a.com", "r1", 8)
        .node("twin.b.com", "r1", 8);
    let app = cluster.app();
    let mut strict = |name: &str| {
        cluster.ask(app, json!({"id": name, "nodes": [name], "relax_locality": false}))
    };
    for name in ["LONG", "long.example.COM", "short.example.com", "twin.b.com"] {
        assert_eq!(strict(name), NONE, "{name}");
    }
    assert_eq!(strict("twin"), ["unknown_node", "ambiguous_name"]);
    assert_eq!(strict("long.other.com"), ["unknown_node", "unknown_name"]);
    let nodes: Vec<&str> = cluster.events_of(app).map(|event| event.node.name.as_str()).collect();
    assert_eq!(nodes, ["Long.Example.com", "Long.Example.com", "short", "twin.b.com"]);
}

#[test]
fn an_ask_that_no_node_could_serve_is_warned_of_and_served_when_one_arrives() {
    let mut cluster = Cluster::three_nodes(4);
    let app = cluster.app();
    for (ask, reason) in [
        (
            json!({"id": "named", "nodes": ["new"], "relax_locality": false}),
            WaitReason::UnknownNode,
        ),
        (
            json!({"id": "racked", "racks": ["r9"], "relax_locality": false}),
            WaitReason::UnknownNode,
        ),
        (json!({"id": "labelled", "needs_labels": ["SSD"]}), WaitReason::MissingLabel),
        (json!({"id": "large", "resources": {"cpu": 5}}), WaitReason::FitsNoNode),
        (json!({"id": "licensed", "resources": {"licences": 1}}), WaitReason::FitsNoNode),
    ] {
        assert_eq!(cluster.ask(app, ask.clone())[0], reason.as_str());
        assert_eq!(cluster.reason(app, ask["id"].as_str().unwrap()), reason);
    }
    assert_eq!(cluster.grants(app), NONE);
    cluster.join(joining("new.example.com", "r9", "cpu:16;licences:1", &["ssd"])).unwrap();
    assert_eq!(cluster.grants(app).len(), 5);
}
