//! Work that does not fit one slice gives the same answers, by way of snapshots, errands and pieces.

use serde_json::{Value, json};

use crate::harness::{Cluster, Master, each, items, text};

/// Judging one node by it takes longer than a search may on the engine's thread.
fn costly_preferences() -> Value {
    let long = Vec::from_iter((0..450).map(|at| format!("no{at}"))).join("||");
    (0..15).map(|_| long.clone()).chain(["max(speed)".to_owned()]).collect()
}

fn cluster_of_speeds() -> Cluster {
    let mut cluster = Cluster::start("");
    for (name, speed) in [("a", 1), ("b", 3), ("c", 2), ("d", 0)] {
        cluster.add_node(name, &["--resources", "cpu:2", "--label", &format!("speed={speed}")]);
    }
    cluster
}

#[test]
fn a_costly_ask_is_tried_explained_and_granted_in_order_of_preference() {
    let cluster = cluster_of_speeds();
    let mut ask = json!({"count": 9, "resources": {"cpu": 1}, "prefer": costly_preferences()});
    let by_speed = ["b", "b", "c", "c", "a", "a", "d", "d"];
    let trial = cluster.admin.post("/v1/explain", ask.clone());
    assert_eq!(each(items(&trial["placements"]), "node"), by_speed);

    let mut master = cluster.master();
    ask["id"] = "x".into();
    master.ask(ask);
    master.until("the cluster is full", |master| master.allocated.len() == 8);
    assert_eq!(each(&master.allocated, "node"), by_speed);
    assert_eq!(master.get("/explain")["requests"][0]["reason"], "busy");
    master.allocate(json!({"release": [master.allocated[2]["id"]]}));
    master.until("the last is granted", |master| master.allocated.len() == 9);
    cluster.assert_consistent();
}

#[test]
fn a_large_call_is_refused_whole_or_applied_whole_and_outlasts_a_restart() {
    let mut cluster = Cluster::one_node(1);
    let mut master = cluster.master();
    let mut asks = Vec::from_iter((0..6000).map(|at| json!({"id": format!("r{at}")})));
    asks[5998]["priority"] = (-1).into();
    asks[5999]["max_per_node"] = 0.into();
    let refusal = master.api.send("POST", &master.path("/allocate"), json!({"ask": asks}));
    assert_eq!(refusal.problem(422)["field"], "ask[5999].max_per_node");
    assert_eq!(master.allocate(json!({}))["outstanding"], 0);

    asks[5999] = json!({"id": "huge", "resources": {"cpu": 99}});
    let reply = master.ask(asks.into());
    assert_eq!(each(items(&reply["warnings"]), "request_id"), ["huge"]);
    master.until("one is granted", |master| master.allocated.len() == 1);
    assert_eq!(master.allocated[0]["request_id"], "r5998");
    cluster.restart_rm();
    assert_eq!(master.allocate(json!({}))["outstanding"], 5999);
    cluster.assert_consistent();
}

#[test]
fn a_user_over_their_quota_is_told_so_and_others_are_not_affected() {
    let cluster = Cluster::start("[scheduler]\nmax_state_per_user = \"1MiB\"\n");
    let [mut alice, mut bob] =
        ["alice", "bob"].map(|name| Master::submit(&cluster.user(name), json!({"name": "x"})));
    let asks = |from: usize| -> Value {
        (from..from + 3000).map(|at| json!({"id": format!("r{at}")})).collect()
    };
    alice.ask(asks(0));
    let refusal = alice.api.send("POST", &alice.path("/allocate"), json!({"ask": asks(3000)}));
    assert!(text(&refusal.problem(422)["detail"]).contains("scheduler.max_state_per_user"));
    assert_eq!(bob.ask(asks(0))["outstanding"], 3000);
}
