//! Requests land where they asked, when they should.

use std::collections::BTreeSet;

use serde_json::json;

use crate::harness::{Cluster, each, items, millis, text};

const THREE_NODES: [(&str, &str); 3] = [("a", "r1"), ("b", "r1"), ("c", "r2")];

#[test]
fn a_strict_request_waits_for_its_full_node_while_others_are_idle_and_then_lands_there() {
    let cluster = Cluster::with_nodes("[scheduler]\nlocality_wait = \"50ms\"", &THREE_NODES, 1);
    let (mut occupant, mut master) = (cluster.master(), cluster.master());
    let occupying = occupant.occupy("a", 1);
    master.ask(json!({"id": "strict", "nodes": ["a"], "relax_locality": false, "launch": {"command": ["echo", "@node.name@"]}}));

    // Ten locality waits pass with nothing to tell.
    assert_eq!(master.allocate(json!({"wait": "500ms"}))["outstanding"], 1);
    let waiting = master.get("/requests/strict");
    assert_eq!((&waiting["reason"], &waiting["granted"]), (&json!("strict_locality"), &json!(0)));
    assert!(text(&waiting["detail"]).contains("on a, and relax_locality is false"), "{waiting}");

    occupant.allocate(json!({"release": [occupying]}));
    master.until("it has run", |master| master.completed.len() == 1);
    assert_eq!(
        (each(&master.allocated, "node"), each(&master.allocated, "locality")),
        (vec!["a"], vec!["node"])
    );
    assert_eq!(master.api.logs(&master.completed[0], ""), "a\n");
}

#[test]
fn a_relaxed_request_goes_node_then_rack_then_anywhere_at_the_stated_times() {
    const WAIT: u64 = 1500;
    let cluster = Cluster::with_nodes("[scheduler]\nlocality_wait = \"1500ms\"", &THREE_NODES, 1);
    let mut master = cluster.master();
    master.ask(json!({"id": "relaxed", "count": 4, "nodes": ["a"]}));
    master.until("three are granted", |master| master.allocated.len() == 3);
    assert_eq!(each(&master.allocated, "node"), ["a", "b", "c"]);
    assert_eq!(each(&master.allocated, "locality"), ["node", "rack", "any"]);

    // By the resource manager's own clock, each came within its own period of waiting.
    let fourth = master.get("/requests/relaxed");
    let containers = master.get("/containers");
    let periods = items(&containers["items"]).iter().map(|container| {
        (millis(&container["granted_at"]) - millis(&fourth["waiting_since"])) / WAIT
    });
    assert_eq!(periods.collect::<Vec<_>>(), [0, 1, 2]);
    assert_eq!(fourth["reason"], "busy");
}

#[test]
fn one_request_naming_three_nodes_gets_one_container() {
    let cluster = Cluster::with_nodes("", &THREE_NODES, 4);
    let mut master = cluster.master();
    master.ask(json!({"id": "one", "nodes": ["a", "b", "c"], "launch": {"command": ["true"]}}));
    master.until("it has run", |master| master.completed.len() == 1);
    assert_eq!(master.allocate(json!({"wait": "200ms"}))["outstanding"], 0);
    assert_eq!(each(&master.allocated, "request_id"), ["one"]);
    assert_eq!(each(&master.completed, "request_id"), ["one"]);
}

#[test]
fn a_free_preferred_host_always_wins_even_for_a_small_request() {
    let cluster = Cluster::with_nodes("", &THREE_NODES, 4);
    let mut master = cluster.master();
    // It grows fuller than the others, which stay idle.
    for number in 0..20 {
        master.ask(json!({"id": format!("small-{number}"), "nodes": ["c"], "resources": {"cpu": 0.2, "memory": 1}}));
    }
    assert_eq!(each(&master.allocated, "node"), ["c"; 20]);
    assert_eq!(each(&master.allocated, "locality"), ["node"; 20]);
}

#[test]
fn strict_relaxed_large_and_small_requests_share_a_priority_and_are_cancelled_singly() {
    let cluster = Cluster::with_nodes("", &THREE_NODES[..2], 8);
    let (mut occupant, mut master) = (cluster.master(), cluster.master());
    let occupying = [occupant.occupy("a", 8), occupant.occupy("b", 8)];
    master.ask(json!([
        {"id": "strict", "priority": 1, "nodes": ["a"], "relax_locality": false, "resources": {"cpu": 1}},
        {"id": "unwanted", "priority": 1, "nodes": ["a"], "relax_locality": false, "resources": {"cpu": 1}},
        {"id": "relaxed", "priority": 1, "nodes": ["a"], "resources": {"cpu": 2}},
        {"id": "large", "priority": 1, "resources": {"cpu": 6, "memory": "2GiB"}},
    ]));
    assert_eq!(master.allocate(json!({"cancel": ["unwanted"]}))["outstanding"], 3);
    occupant.allocate(json!({"release": occupying}));
    master.until("the rest are granted", |master| master.allocated.len() == 3);
    let grants = master.allocated.iter().map(|grant| {
        format!(
            "{} {} {}",
            text(&grant["request_id"]),
            text(&grant["node"]),
            grant["resources"]["cpu"]
        )
    });
    assert_eq!(grants.collect::<Vec<_>>(), ["strict a 1", "relaxed a 2", "large b 6"]);
}

#[test]
fn short_qualified_and_upper_case_names_match_and_the_rest_are_reported() {
    let nodes = [
        ("node1.example.com", "r1"),
        ("twin.east.example.com", "r1"),
        ("twin.west.example.com", "r1"),
    ];
    let cluster = Cluster::with_nodes("", &nodes, 4);
    let mut master = cluster.master();
    let asks = ["NODE1", "node1", "node1.example.com", "twin", "node9"]
        .map(|name| json!({"id": name, "nodes": [name], "relax_locality": false}));
    let reply = master.ask(json!(asks));
    assert_eq!(each(&master.allocated, "node"), ["node1.example.com"; 3]);

    let warnings = items(&reply["warnings"]);
    assert_eq!(BTreeSet::from_iter(each(warnings, "request_id")), ["node9", "twin"].into());
    let details = each(warnings, "detail").join("\n");
    assert!(
        details.contains(
            "twin is ambiguous: it could be twin.east.example.com, twin.west.example.com"
        ),
        "{details}"
    );
    assert!(details.contains("node9 is unknown"), "{details}");
    assert_eq!(cluster.admin.get("/v1/nodes/NODE1")["name"], "node1.example.com");
}

#[test]
fn a_cluster_with_no_nodes_says_so_and_a_new_node_starts_the_work() {
    let mut cluster = Cluster::start("");
    assert_eq!(
        cluster.admin.post("/v1/apps", json!({"name": "early"}))["warnings"][0]["code"],
        "no_nodes"
    );
    let mut master = cluster.master();
    assert_eq!(
        master.ask(json!({"id": "x", "launch": {"command": ["true"]}}))["warnings"][0]["code"],
        "no_nodes"
    );
    assert_eq!(master.get("/requests/x")["reason"], "no_nodes");
    let status = String::from_utf8(cluster.creel(&["status", &master.id]).stdout).unwrap();
    assert!(status.contains("the cluster has no running nodes"), "{status}");

    cluster.add_node("a", &[]);
    master.until("it has run", |master| master.completed.len() == 1);
    assert_eq!(
        (&master.completed[0]["exit_code"], &master.get("")["warnings"]),
        (&json!(0), &json!([]))
    );
}
