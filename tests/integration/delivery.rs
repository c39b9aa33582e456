//! Grants are exact, and events arrive once, whatever happens to calls and replies.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::{Cluster, Master, each, items, peak_kib, text, until};

/// Sends a call and hangs up, so that it may or may not be applied.
fn send_and_hang_up(master: &Master, call: &Value) {
    let (path, token, body) =
        (master.path("/allocate"), master.api.token.as_ref().unwrap(), call.to_string());
    let request = format!(
        "POST {path} HTTP/1.1\r\nHost: rm\r\nAuthorization: Bearer {token}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    TcpStream::connect(master.api.url.trim_start_matches("http://"))
        .unwrap()
        .write_all(request.as_bytes())
        .unwrap();
}

#[test]
fn asking_for_100_while_replies_are_dropped_and_calls_repeated_gets_exactly_100() {
    // Room for 12 at a time, so that grants keep crossing the repeated asks.
    let cluster = Cluster::with_nodes("", &[("a", "r1"), ("b", "r1"), ("c", "r2")], 4);
    let master = cluster.master();
    let mut random = fastrand::Rng::with_seed(5);
    let (mut grants, mut completions, mut cursor) = (BTreeMap::new(), 0, 0);
    let mut sent = Vec::new();
    until("all have run", || {
        let ask = json!({"id": "tasks", "count": 100, "nodes": ["a", "b", "c"], "launch": {"command": ["true"]}});
        sent.push(json!({"ack": cursor, "wait": "20ms", "ask": [ask]}));
        let call = if random.bool() { sent.last().unwrap() } else { random.choice(&sent).unwrap() };
        if random.u8(..4) == 0 {
            send_and_hang_up(&master, call);
            return false;
        }
        let reply = master.api.post(&master.path("/allocate"), call.clone());
        if random.u8(..3) == 0 {
            return false;
        }
        let new = |kind: &'static str| {
            items(&reply[kind]).iter().filter(|event| event["event"].as_u64().unwrap() > cursor)
        };
        for grant in new("allocated") {
            assert_eq!(grant["request_id"], "tasks");
            assert_eq!(grants.insert(grant["index"].as_u64().unwrap(), grant["id"].clone()), None);
        }
        completions += new("completed").count();
        cursor = cursor.max(reply["cursor"].as_u64().unwrap());
        completions >= 100
    });
    assert_eq!((grants.into_keys().collect::<Vec<_>>(), completions), ((0..100).collect(), 100));
    let request = master.get("/requests/tasks");
    assert_eq!([&request["count"], &request["granted"], &request["outstanding"]], [100, 100, 0]);
    assert_eq!(items(&master.get("/containers?limit=1000")["items"]).len(), 100);
    cluster.assert_consistent();
}

#[test]
fn an_overtaken_call_is_refused_and_register_says_where_things_stand() {
    let cluster = Cluster::one_node(4);
    let mut master = cluster.master();
    assert_eq!(master.get("")["state"], "accepted");
    master.allocate(json!({"seq": 7, "ask": [{"id": "x"}], "progress": 0.25}));
    master.allocate(json!({"seq": 7, "ask": [{"id": "x", "count": 2}]}));
    let stale =
        master.api.send("POST", &master.path("/allocate"), json!({"seq": 6, "cancel": ["x"]}));
    assert_eq!(stale.problem(409)["code"], "stale_call");

    let registered = master
        .api
        .post(&master.path("/register"), json!({"tracking_url": "http://am.example.com/"}));
    assert_eq!([&registered["cursor"], &registered["last_event"], &registered["seq"]], [1, 2, 7]);
    assert_eq!(each(items(&registered["containers"]), "id"), each(&master.allocated, "id"));
    assert_eq!(
        [&registered["requests"][0]["granted"], &registered["requests"][0]["cancelled"]],
        [&json!(2), &json!(false)]
    );
    let app = master.get("");
    assert_eq!(
        [&app["state"], &app["progress"], &app["tracking_url"]],
        [&json!("running"), &json!(0.25), &json!("http://am.example.com/")]
    );
}

#[test]
fn a_parked_poll_hears_of_a_kill_and_finish_is_repeatable() {
    let cluster = Cluster::start("");
    let master = cluster.master();
    std::thread::scope(|scope| {
        // Longer than the test's own patience, so only being woken can end it.
        let poll = scope
            .spawn(|| master.api.send("POST", &master.path("/allocate"), json!({"wait": "5m"})));
        until("the poll has arrived", || master.get("")["state"] == "running");
        assert_eq!(cluster.admin.send("DELETE", &master.path(""), "").json()["state"], "killed");
        assert!(
            text(&poll.join().unwrap().problem(409)["detail"])
                .ends_with("as killed: killed by admin")
        );
    });
    assert_eq!(
        master
            .api
            .send("POST", &master.path("/finish"), json!({"status": "succeeded"}))
            .problem(409)["code"],
        "app_ended"
    );

    for (status, state) in [("succeeded", "finished"), ("failed", "failed")] {
        let master = cluster.master();
        for _ in 0..2 {
            let app = master
                .api
                .post(&master.path("/finish"), json!({"status": status, "diagnostics": "why"}));
            assert_eq!(
                [&app["state"], &app["final_status"], &app["diagnostics"]],
                [state, status, "why"]
            );
        }
        assert_eq!(cluster.admin.send("DELETE", &master.path(""), "").json()["state"], state);
    }
}

#[test]
fn twenty_million_containers_cost_constant_memory_and_are_listed_by_application() {
    let cluster = Cluster::one_node(4);
    let (mut modest, mut greedy) = (cluster.master(), cluster.master());
    modest.ask(json!({"id": "x", "count": 5}));
    let before = peak_kib(cluster.rm.pid());
    assert_eq!(greedy.ask(json!({"id": "x", "count": 20_000_000}))["outstanding"], 20_000_000);
    // One byte a container would be 19 MiB.
    assert!(peak_kib(cluster.rm.pid()) < before + 8 * 1024);

    let apps = cluster.admin.get("/v1/apps");
    assert_eq!(
        [&apps["items"][0]["outstanding"], &apps["items"][1]["outstanding"]],
        [1, 20_000_000]
    );
    assert_eq!(
        apps["items"][1]["pending"],
        json!({"cpu": 20_000_000, "memory": 10_240_000_000_u64})
    );
    let queue = cluster.admin.get("/v1/queues/default");
    assert_eq!([&queue["allocated"]["cpu"], &queue["pending"]["cpu"]], [4, 20_000_001]);
    assert!(String::from_utf8(cluster.creel(&["apps"]).stdout).unwrap().contains(" 20000000 "));
}

#[test]
fn an_idempotency_key_replays_the_reply_for_its_user_alone() {
    let mut cluster = Cluster::start("");
    let [alice, bob] =
        ["alice", "bob"].map(|user| cluster.issue(json!({"role": "user", "user": user})));
    let submit = |api: &crate::harness::Api, name: &str| {
        api.send_with("POST", "/v1/apps", &[("Idempotency-Key", "k")], json!({"name": name}))
    };
    let replies: Vec<Value> = std::thread::scope(|scope| {
        let racing: Vec<_> = (0..8).map(|_| scope.spawn(|| submit(&alice, "job").json())).collect();
        racing.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let first = &replies[0];
    assert!(replies.iter().all(|reply| reply == first));

    alice.send("DELETE", &format!("/v1/apps/{}", text(&first["id"])), "").json();
    cluster.restart_rm();
    let replayed = submit(&alice, "job");
    assert_eq!((replayed.status, &replayed.json()), (201, first));
    assert_eq!(submit(&alice, "other job").problem(422)["field"], "Idempotency-Key");
    assert_ne!(submit(&bob, "job").json()["id"], first["id"]);
    assert_eq!(items(&cluster.admin.get("/v1/apps")["items"]).len(), 2);
}
