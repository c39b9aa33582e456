//! The ID is the request: cumulative counts, changes, cancelling and acknowledging.

use creel_common::lifecycle::WaitReason;
use creel_common::problem::Code;
use creel_scheduler::{Allocation, MAX_UNACKNOWLEDGED_EVENTS};
use serde_json::json;

use crate::cluster::{Cluster, ask};

#[test]
fn sending_an_ask_again_changes_nothing_and_raising_it_adds_the_difference() {
    let mut cluster = Cluster::three_nodes(4);
    let app = cluster.app();
    for count in [3, 3, 3, 4, 4] {
        cluster.ask(app, json!({"id": "tasks", "count": count}));
    }
    assert_eq!(cluster.events_of(app).map(|event| event.index).collect::<Vec<_>>(), [0, 1, 2, 3]);
}

#[test]
fn a_spent_id_remembers_its_fields() {
    let mut cluster = Cluster::three_nodes(4);
    let app = cluster.app();
    cluster.ask(
        app,
        json!({"id": "x", "nodes": ["c"], "relax_locality": false, "resources": {"cpu": 3}}),
    );
    cluster.ask(app, json!({"id": "x", "count": 2}));
    assert_eq!(cluster.reason(app, "x"), WaitReason::StrictLocality);
    cluster.release(cluster.containers(app)[0]);
    assert_eq!(cluster.grants(app), ["x c node", "x c node"]);
}

#[test]
fn a_changed_request_keeps_its_turn() {
    let mut cluster = Cluster::new().node("a", "r1", 1);
    let filler = cluster.fill("a");
    let app = cluster.app();
    cluster.ask(app, json!([{"id": "first"}, {"id": "second"}]));
    cluster.ask(app, json!({"id": "first", "resources": {"memory": 64}}));
    cluster.release(filler);
    assert_eq!(cluster.grants(app), ["first a any"]);
}

#[test]
fn a_low_count_pauses_and_cancel_ends_for_good() {
    let mut cluster = Cluster::new().node("a", "r1", 1);
    let app = cluster.app();
    cluster.ask(app, json!({"id": "x", "count": 5}));
    cluster.ask(app, json!({"id": "x", "count": 0}));
    cluster.release(cluster.containers(app)[0]);
    assert_eq!((cluster.grants(app).len(), cluster.request(app, "x").outstanding), (1, 0));
    cluster.ask(app, json!({"id": "x", "count": 5}));
    assert_eq!(cluster.grants(app).len(), 2);

    cluster
        .call(app, Allocation { cancel: vec!["x".parse().unwrap()], ..Allocation::default() })
        .unwrap();
    assert_eq!(cluster.view(app).usage.live_containers, 1);
    cluster.release(cluster.containers(app)[1]);
    assert_eq!(cluster.ask(app, json!({"id": "x", "count": 9})), ["already_cancelled"]);
    assert_eq!(cluster.grants(app).len(), 2);
}

#[test]
fn a_call_with_one_bad_part_is_refused_whole() {
    let mut cluster = Cluster::three_nodes(4);
    let (app, other) = (cluster.app(), cluster.app());
    cluster.ask(app, json!({"id": "x"}));
    cluster.ask(other, json!({"id": "x"}));
    let (own, others) = (cluster.containers(app)[0], cluster.containers(other)[0]);
    cluster.call(app, Allocation { seq: Some(5), ..Allocation::default() }).unwrap();

    let good = || Allocation {
        release: vec![own],
        ask: vec![ask(json!({"id": "new"}))],
        ..Allocation::default()
    };
    let with_ask = |json| Allocation { ask: [good().ask, vec![ask(json)]].concat(), ..good() };
    let never_granted = creel_common::ids::ContainerId { number: 99, ..own };
    for (call, code, field) in [
        (Allocation { ack: Some(2), ..good() }, Code::InvalidField, "ack"),
        (Allocation { seq: Some(4), ..good() }, Code::StaleCall, "seq"),
        (Allocation { progress: Some(1.5), ..good() }, Code::InvalidField, "progress"),
        (Allocation { release: vec![own, others], ..good() }, Code::Forbidden, "release[1]"),
        (Allocation { release: vec![never_granted], ..good() }, Code::InvalidField, "release[0]"),
        (
            with_ask(json!({"id": "x", "resources": {"cpu": 2}})),
            Code::InvalidField,
            "ask[1].resources",
        ),
        (with_ask(json!({"id": "new"})), Code::InvalidField, "ask[1].id"),
        (
            with_ask(json!({"id": "y", "max_per_node": 0})),
            Code::InvalidField,
            "ask[1].max_per_node",
        ),
        (
            with_ask(json!({"id": "y", "launch": {"command": ["@container.ports.0@"]}})),
            Code::InvalidField,
            "ask[1].launch.command[0]",
        ),
    ] {
        let problem = cluster.call(app, call).unwrap_err();
        assert_eq!((problem.code, problem.field.as_deref()), (code, Some(field)));
    }
    assert_eq!(cluster.events_of(app).count(), 1);
    cluster.call(app, Allocation { seq: Some(5), ..good() }).unwrap();
    assert_eq!(cluster.events_of(app).count(), 3);
}

#[test]
fn grants_pause_until_events_are_acknowledged() {
    let mut cluster = Cluster::new().node("a", "r1", 2100);
    let app = cluster.app();
    cluster.ask(app, json!({"id": "x", "count": MAX_UNACKNOWLEDGED_EVENTS + 50, "resources": {"cpu": 0.1, "memory": 16}}));
    assert_eq!(cluster.request(app, "x").granted, MAX_UNACKNOWLEDGED_EVENTS);
    assert_eq!(cluster.reason(app, "x"), WaitReason::UnacknowledgedEvents);
    cluster.call(app, Allocation { ack: Some(30), ..Allocation::default() }).unwrap();
    assert_eq!(cluster.request(app, "x").outstanding, 20);
}

#[test]
fn keep_replaces_each_container_that_ends_until_it_is_lowered_or_becomes_a_count() {
    let mut cluster = Cluster::three_nodes(4);
    let app = cluster.app();
    for _ in 0..2 {
        cluster.ask(app, json!({"id": "x", "keep": 3}));
        cluster.release(cluster.live(app)[0]);
        assert_eq!(cluster.live(app).len(), 3);
        cluster.restart();
    }
    cluster.lose("a");
    assert_eq!(cluster.live(app).len(), 3);

    cluster.ask(app, json!({"id": "x", "keep": 2}));
    for left in [2, 2] {
        cluster.release(cluster.live(app)[0]);
        assert_eq!(cluster.live(app).len(), left);
    }
    let granted = cluster.request(app, "x").granted;
    cluster.ask(app, json!({"id": "x", "count": granted}));
    cluster.release(cluster.live(app)[0]);
    assert_eq!(cluster.live(app).len(), 1);
    cluster.ask(app, json!({"id": "x", "keep": 4}));
    assert_eq!(cluster.live(app).len(), 4);
    cluster.kill(app);
    assert_eq!(cluster.containers(app).len() as u64, granted + 3);
}

#[test]
fn keep_goes_with_neither_a_count_nor_a_gang() {
    let mut cluster = Cluster::three_nodes(4);
    let app = cluster.app();
    let plain = json!({"id": "a", "keep": 1});
    for bad in
        [json!({"id": "b", "keep": 1, "count": 1}), json!({"id": "b", "keep": 1, "gang": "g"})]
    {
        let call = Allocation { ask: vec![ask(plain.clone()), ask(bad)], ..Allocation::default() };
        assert_eq!(cluster.call(app, call).unwrap_err().field.unwrap(), "ask[1].keep");
    }
}
