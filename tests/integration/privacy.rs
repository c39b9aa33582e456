//! No front end tells a user of an application that `/v1/apps/ID` would refuse them.

use creel_common::ids::{AppId, AttemptId, ContainerId};
use creel_hadoop::messages::*;
use serde_json::{Value, json};

use crate::harness::rpc::{Rpc, assert_throws};
use crate::harness::{Api, Cluster, Master, items, text};
use crate::yarn_rest::{get, ws};

const NATIVE: [&str; 12] = [
    "/v1/apps",
    "/v1/apps?search=hushed",
    "/v1/events?after=0",
    "/v1/usage",
    "/v1/usage?by=app",
    "/v1/queues",
    "/v1/nodes",
    "/v1/nodes/a/containers",
    "/metrics",
    "/ws/v1/cluster/apps",
    "/ws/v1/cluster/scheduler",
    "/ws/v1/cluster/nodes",
];

#[track_caller]
fn assert_hidden(reader: &Api, app: &str) {
    reader.send("GET", &format!("/v1/apps/{app}"), "").problem(403);
    for path in NATIVE {
        let reply = reader.send("GET", path, "");
        let is_told = [app, "alice", "hushed"].iter().any(|it| reply.text.contains(it));
        assert!(reply.status == 200 && !is_told, "{path}: {reply:?}");
    }
    let counts = &get(reader, "appstatistics")["appStatInfo"]["statItem"];
    assert!(items(counts).iter().all(|it| it["count"] == 0), "{counts}");
}

#[test]
fn every_route_and_call_about_anothers_application_is_refused() {
    let cluster = Cluster::with_yarn("[queues.default]\n[queues.old]");
    let (alice, bob) = (cluster.user("alice"), cluster.user("bob"));
    let mut hers = Master::submit(&alice, json!({"name": "hushed", "queue": "old"}));
    let container: ContainerId = text(&hers.occupy("a", 1)).parse().unwrap();
    hers.ask(json!({"id": "waits", "resources": {"cpu": 100}}));
    // Its queue is then shown with a warning that names it.
    cluster.write("creel.toml", "[queues.default]");
    cluster.admin.post("/v1/admin/reload", json!({}));
    assert!(alice.get("/v1/queues/old")["warnings"].to_string().contains(&hers.id));
    // And its node with what a drain waits for.
    cluster.admin.post("/v1/nodes/a/drain", json!({}));
    for (api, apps) in
        [(&alice, json!([hers.id])), (&hers.api, json!([hers.id])), (&bob, Value::Null)]
    {
        assert_eq!(api.get("/v1/nodes/a")["drain_waits_for"], apps);
    }
    assert_hidden(&bob, &hers.id);

    let app: AppId = hers.id.parse().unwrap();
    let attempt = AttemptId { app, attempt: 1 };
    let containers = format!("/appattempts/{attempt}/containers");
    for rest in [
        "",
        "/state",
        "/queue",
        "/priority",
        "/timeouts",
        "/timeouts/LIFETIME",
        "/appattempts",
        &format!("/appattempts/{attempt}"),
        &containers,
        &format!("{containers}/{container}"),
    ] {
        let status = |api| ws(api, "GET", &format!("apps/{app}{rest}"), Value::Null).status;
        assert_eq!([status(&alice), status(&bob)], [200, 403], "{rest}");
    }
    let mut rpc = Rpc::client(&bob);
    let refused = |result| assert_throws::<Empty>(result, "YarnException", "not this token's");
    for method in ["getApplicationReport", "getApplicationAttempts"] {
        refused(rpc.call(method, &AboutApplication { id: app.into() }));
    }
    for method in ["getApplicationAttemptReport", "getContainers"] {
        refused(rpc.call(method, &AboutAttempt { id: attempt.into() }));
    }
    refused(rpc.call("getContainerReport", &AboutContainer { id: container.into() }));
}

#[test]
fn a_gateway_sees_what_it_submitted_only_while_it_may_act_for_the_owner() {
    let cluster = Cluster::with_yarn("[groups]\nteam = [\"alice\"]");
    let gateway =
        |whom: &[&str]| cluster.issue(json!({"role": "user", "user": "hub", "may_act_for": whom}));
    let hers =
        Master::submit(&gateway(&["alice"]), json!({"name": "hushed", "on_behalf_of": "alice"}));
    for whom in ["alice", "@team", "*"] {
        assert_eq!(gateway(&[whom]).get("/v1/apps")["items"][0]["id"], hers.id, "{whom}");
    }
    assert_hidden(&gateway(&["erin"]), &hers.id);
    assert_hidden(&gateway(&[]), &hers.id);
}

#[test]
fn a_queues_admin_hears_no_more_of_an_application_that_has_left_it() {
    let cluster = Cluster::with_yarn("[queues.default]\n[queues.his]\nadmins = [\"bob\"]");
    let bob = cluster.user("bob");
    let mut hers =
        Master::submit(&cluster.user("alice"), json!({"name": "hushed", "queue": "his"}));
    let moved = ws(&bob, "PUT", &format!("apps/{}/queue", hers.id), json!({"queue": "default"}));
    assert_eq!(moved.json()["queue"], "root.default");
    hers.occupy("a", 1);
    let events = bob.get("/v1/events?after=0&types=app,container");
    assert_eq!(events["items"], json!([]));
}
