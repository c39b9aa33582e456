//! Asks that are granted together or not at all.

use creel_common::lifecycle::WaitReason;
use creel_scheduler::{Allocation, Order};
use serde_json::json;

use crate::cluster::{Cluster, ask, joining};

#[test]
fn two_gangs_that_do_not_fit_together_run_one_after_the_other() {
    let mut cluster = Cluster::new();
    let apps = [cluster.app(), cluster.app()];
    for app in apps {
        cluster.ask(
            app,
            json!([{"id": "chief", "gang": "all"}, {"id": "workers", "count": 5, "gang": "all"}]),
        );
    }
    for (at, name) in ["a", "b", "c", "d", "e"].into_iter().enumerate() {
        cluster = cluster.node(name, "r1", 2);
        assert_eq!(cluster.holding(apps), [if at < 2 { 0 } else { 6 }, 0]);
    }
    assert_eq!(
        cluster.cause(apps[1], "workers").detail,
        "its gang needs 6 containers at once, and there is room for 4"
    );
    for (at, container) in cluster.live(apps[0]).into_iter().enumerate() {
        cluster.advance(20_000);
        cluster.release(container);
        assert_eq!(cluster.holding(apps), [5 - at, if at < 1 { 0 } else { 6 }]);
    }
}

#[test]
fn a_gang_is_the_asks_of_one_call_and_sending_them_again_changes_nothing() {
    let mut cluster = Cluster::new();
    let app = cluster.app();
    let [first, second] = [["a", "b"], ["c", "d"]]
        .map(|ids| json!(ids.map(|id| json!({"id": id, "count": 3, "gang": "all"}))));
    for asks in [&first, &second, &first] {
        cluster.ask(app, asks.clone());
    }
    cluster.restart();
    cluster.ask(app, second);
    cluster = cluster.node("n", "r1", 10);
    assert_eq!(["a", "b", "c", "d"].map(|id| cluster.request(app, id).granted), [3, 3, 0, 0]);
    cluster
        .call(app, Allocation { cancel: vec!["c".parse().unwrap()], ..Allocation::default() })
        .unwrap();
    assert_eq!(cluster.request(app, "d").granted, 3);
}

#[test]
fn same_rack_waits_for_one_rack_with_room() {
    let mut cluster = Cluster::three_nodes(2).node("d", "r2", 2);
    let fillers = [cluster.fill("a"), cluster.fill("d")];
    let app = cluster.app();
    cluster.ask(app, json!({"id": "x", "count": 3, "gang": "g", "same_rack": true}));
    assert_eq!(cluster.reason(app, "x"), WaitReason::GangBusy);
    cluster.release(fillers[1]);
    assert_eq!(cluster.grants(app), ["x c any", "x c any", "x d any"]);
    assert_eq!(
        cluster.ask(app, json!({"id": "y", "count": 5, "gang": "g", "same_rack": true})),
        ["gang_too_large"]
    );
}

#[test]
fn a_gangs_rack_does_not_depend_on_how_often_its_constraint_was_used() {
    let mut cluster = Cluster::new();
    let unsuited = (0..12).map(|at| (format!("n{at}"), "r1", "zone=y"));
    let suited = [("b", "r2"), ("a", "r1")].map(|(name, rack)| (name.to_owned(), rack, "zone=x"));
    let later = (0..40).map(|at| (format!("c{at}"), "r3", "zone=x"));
    for (name, rack, label) in unsuited.chain(suited).chain(later) {
        cluster.join(joining(&name, rack, "cpu:8", &[label])).unwrap();
    }
    let app = cluster.app();
    for round in 0..12 {
        let id = format!("g{round}");
        let gang = json!({"id": id, "gang": id, "same_rack": true, "constraint": "zone == x"});
        cluster.ask(app, gang);
        assert_eq!(cluster.grants(app).last().unwrap(), &format!("{id} b any"));
        cluster.ask(app, json!({"id": format!("single{round}"), "constraint": "zone == x"}));
        cluster.live(app).into_iter().for_each(|container| cluster.release(container));
    }
}

#[test]
fn members_keep_their_own_locality_and_maxima_and_mixed_sizes_are_packed() {
    let mut cluster = Cluster::three_nodes(4);
    let app = cluster.app();
    cluster.ask(app, json!([{"id": "spread", "count": 3, "max_per_node": 1, "gang": "g"}, {"id": "pinned", "nodes": ["b"], "relax_locality": false, "resources": {"cpu": 3}, "gang": "g"}]));
    assert_eq!(
        cluster.grants(app),
        ["spread a any", "spread b any", "spread c any", "pinned b node"]
    );

    // Spread one to a node, the pair would leave no room for the other.
    let mut cluster = Cluster::new().node("a", "r1", 4).node("b", "r1", 4);
    let app = cluster.app();
    cluster.ask(app, json!([{"id": "pair", "count": 2, "racks": ["r1"], "relax_locality": false, "resources": {"cpu": 2}, "gang": "g"}, {"id": "large", "resources": {"cpu": 4}, "gang": "g"}]));
    assert_eq!(cluster.grants(app), ["pair a rack", "pair a rack", "large b any"]);
}

#[test]
fn a_member_launched_after_a_restart_still_knows_where_the_others_were() {
    let mut cluster = Cluster::new();
    let nodes = ["a", "b"].map(|name| joining(name, "r1", "cpu:1;ports:[7-8]", &[]));
    nodes.iter().for_each(|node| drop(cluster.join(node.clone())));
    let app = cluster.app();
    cluster.ask(app, json!({"id": "x", "count": 2, "resources": {"ports": 1}, "gang": "g"}));
    let members = cluster.live(app);
    cluster.release(members[0]);
    cluster.restart();
    cluster.join(nodes[1].clone()).unwrap();
    let launch = |text: &str| Allocation {
        launch: vec![(members[1], serde_json::from_value(json!({"command": [text]})).unwrap())],
        ..Allocation::default()
    };
    assert!(
        cluster.call(app, launch("@gang.2.address@")).unwrap_err().detail.contains("has 2 members")
    );
    cluster
        .call(app, launch("@gang.index@ of @gang.hosts@ meets @gang.0.address@:@gang.0.ports.0@"))
        .unwrap();
    let Some((_, Order::Launch(order))) = cluster.orders.last() else {
        panic!("{:?}", cluster.orders)
    };
    let (gang, own) = order.gang.as_ref().unwrap();
    assert_eq!(order.spec.for_member(gang, *own).command, ["1 of a,b meets a:7"]);
}

#[test]
fn a_senseless_gang_is_refused_with_the_cause() {
    let mut cluster = Cluster::new();
    let app = cluster.app();
    for (asks, refusal) in [
        (
            json!([{"id": "a", "count": 10_001, "gang": "g"}]),
            "ask[0].count: the limit is 10000 containers in a gang",
        ),
        (
            json!([{"id": "a", "gang": "g"}, {"id": "b", "gang": "g", "partition": "p"}]),
            "ask[1].partition: a gang keeps to one partition",
        ),
        (
            json!([{"id": "a", "same_rack": true}]),
            "ask[0].same_rack: same_rack keeps a gang on one rack",
        ),
        (
            json!([{"id": "a", "launch": {"command": ["@gang.size@"]}}]),
            "ask[0].launch.command[0]: a @gang",
        ),
        (
            json!([{"id": "a", "gang": "g", "launch": {"command": ["@gang.0.ports.0@"]}}]),
            "ask[0].launch.command[0]: @gang.0.ports.0@ needs `ports`",
        ),
    ] {
        let call = Allocation {
            ask: asks.as_array().unwrap().iter().cloned().map(ask).collect(),
            ..Allocation::default()
        };
        let message = cluster.call(app, call).unwrap_err().to_string();
        assert!(message.starts_with(refusal), "{message}");
    }
}

#[test]
fn members_on_one_node_and_on_one_rack_have_adjacent_numbers() {
    let mut cluster = Cluster::new().node("a", "r1", 2).node("b", "r2", 2).node("c", "r1", 2);
    let app = cluster.app();
    cluster.ask(app, json!({"id": "g", "count": 6, "gang": "g"}));
    let nodes = cluster.events_of(app).map(|event| event.node.name.as_str());
    assert_eq!(String::from_iter(nodes), "aaccbb");
}
