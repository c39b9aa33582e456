//! Bad input gets a problem document that names the field, and changes nothing.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::{Cluster, text, timeless};

#[test]
fn bad_input_names_its_field_and_changes_nothing() {
    let cluster = Cluster::one_node(4);
    let mut master = cluster.master();
    let held = master.occupy("a", 1);
    let lists = [
        "/v1/apps".to_owned(),
        "/v1/nodes".to_owned(),
        "/v1/admin/tokens".to_owned(),
        master.path("/requests"),
        master.path("/containers"),
    ];
    let state = || lists.each_ref().map(|path| timeless(cluster.admin.get(path)));
    let before = state();
    let refused = |path: &str, body: Value, field: &str, advice: &str| {
        let problem = cluster.admin.send("POST", path, &body).problem(422);
        assert!(
            problem["field"] == field && text(&problem["detail"]).contains(advice),
            "{problem}"
        );
    };

    refused("/v1/apps", json!({}), "name", "required");
    refused("/v1/apps", json!({"name": " "}), "name", "some text");
    refused("/v1/apps", json!({"name": "x".repeat(257)}), "name", "limit is 256");
    refused("/v1/apps", json!({"name": "x", "qeueu": "default"}), "qeueu", "did you mean `queue`?");
    refused("/v1/apps", json!({"name": "x", "queue": "prod"}), "queue", "name one of: default");
    refused("/v1/apps", json!({"name": "x", "tags": "a"}), "tags", "expected a list");
    refused("/v1/apps", json!({"name": "x", "weight": 2}), "weight", "max_app_weight");
    refused("/v1/apps", json!({"name": "x", "am": {}}), "am.launch", "required");
    refused(
        "/v1/apps",
        json!({"name": "x", "am": {"launch": {"command": []}}}),
        "am.launch.command",
        "a program",
    );
    refused(
        "/v1/apps",
        json!({"name": "x", "keep_containers": true}),
        "keep_containers",
        "needs `am`",
    );
    refused("/v1/apps", json!({"name": "x", "max_attempts": 0}), "max_attempts", "from 1");
    refused("/v1/admin/tokens", json!({"role": "root"}), "role", "admin, user, viewer, node");
    refused("/v1/admin/tokens", json!({"role": "user"}), "user", "must name its user");
    refused(
        &master.path("/register"),
        json!({"tracking_url": "javascript:alert(1)"}),
        "tracking_url",
        "http",
    );
    refused(
        &master.path("/finish"),
        json!({"status": "suceeded"}),
        "status",
        "did you mean `succeeded`?",
    );

    // Each of these calls also has a good ask and a good release, which must not be applied.
    let allocate = master.path("/allocate");
    for (field, value, at, advice) in [
        ("ack", json!(2), "ack", "beyond the last event"),
        ("wait", json!("soon"), "wait", "such as 500ms"),
        ("wait", json!("1h"), "wait", "at most 10m"),
        ("cancel", json!(["a b"]), "cancel[0]", "not a request ID"),
        ("blacklist", json!({"add": ["*"]}), "blacklist.add[0]", "not a host name"),
        (
            "launch",
            json!([{"container_id": "7", "spec": {"command": ["x"]}}]),
            "launch[0].container_id",
            "not a container ID",
        ),
        (
            "launch",
            json!([{"container_id": held, "spec": {"command": []}}]),
            "launch[0].spec.command",
            "a program",
        ),
    ] {
        refused(
            &allocate,
            json!({"ask": [{"id": "good"}], "release": [held], field: value}),
            at,
            advice,
        );
    }
    for (field, value, at, advice) in [
        ("id", json!("x".repeat(129)), "id", "1 to 128"),
        ("id", json!("creel:am"), "id", "reserved"),
        ("count", json!(-1), "count", "0 or more"),
        ("count", json!(1.5), "count", "whole number"),
        ("count", json!(u64::MAX), "count", "10^12"),
        ("resources", json!({"cpu": -1}), "resources.cpu", "between 0 and 10^12"),
        ("resources", json!({"cpu": 0.0001}), "resources.cpu", "0.001"),
        ("resources", json!({"memory": "4 gigs"}), "resources.memory", "such as 512MiB"),
        ("resources", json!({"gpu": 1.5}), "resources.gpu", "whole number"),
        ("nodes", json!("a"), "nodes", "expected a list"),
        ("relaxLocality", json!(false), "relaxLocality", "did you mean `relax_locality`?"),
        ("relax_to", json!("node"), "relax_to", "relax_locality"),
        ("constraint", json!("ssd &&"), "constraint", "column"),
        ("launch", json!({"command": "echo hi"}), "launch.command", "expected a list"),
        ("launch", json!({"command": ["a\0"]}), "launch.command[0]", "NUL"),
        ("launch", json!({"command": ["x"], "env": {"A=B": ""}}), "launch.env", "holds `=`"),
        (
            "launch",
            json!({"command": ["x"], "env": {"CREEL_INDEX": ""}}),
            "launch.env",
            "the node sets",
        ),
        ("launch", json!({"command": ["x"], "files": [{}]}), "launch.files[0]", "exactly one of"),
    ] {
        let mut ask = json!({"id": "bad"});
        ask[field] = value;
        refused(
            &allocate,
            json!({"ask": [{"id": "good"}, ask], "release": [held]}),
            &format!("ask[1].{at}"),
            advice,
        );
    }

    let nested = format!(r#"{{"ask": {}"#, "[".repeat(100_000));
    master.api.send("POST", &allocate, nested).problem(422);
    for body in ["{", "[]", "null", r#"{"ask": [{"id": "good"}]} junk"#] {
        assert_eq!(master.api.send("POST", &allocate, body).problem(400)["code"], "malformed_json");
    }
    for (path, field) in [
        ("/v1/apps?limit=0", "limit"),
        ("/v1/apps?limit=many", "limit"),
        ("/v1/apps?after=x", "after"),
        ("/v1/apps?state=runing", "state"),
        ("/v1/nodes?rak=r1", "rak"),
        ("/v1/apps/7", "id"),
        (&format!("/v1/containers/{}/logs?stream=../../identity", text(&held)), "stream"),
    ] {
        assert_eq!(cluster.admin.send("GET", path, "").problem(400)["field"], field);
    }
    assert_eq!(state(), before);
    cluster.assert_consistent();
}

#[test]
fn what_is_not_there_and_what_is_too_large_are_problems_too() {
    let cluster = Cluster::start("");
    let master = cluster.master();
    let container =
        format!("/v1/containers/{}_01_000001", master.id.replace("application", "container_e01"));
    for path in [
        "/v2",
        "/v1/apps/application_1_0001",
        "/v1/nodes/a",
        "/v1/queues/prod",
        &master.path("/requests/x"),
        &container,
    ] {
        let reply = cluster.admin.send("GET", path, "");
        assert_eq!(
            (&reply.problem(404)["code"], reply.headers["x-request-id"].len()),
            (&json!("not_found"), 36)
        );
    }
    cluster.admin.send("PUT", "/v1/apps", "").problem(405);

    // The refusal comes before any of the body is sent.
    let mut connection = TcpStream::connect(cluster.rm.url.trim_start_matches("http://")).unwrap();
    let token = cluster.admin.token.as_ref().unwrap();
    write!(connection, "POST /v1/apps HTTP/1.1\r\nHost: rm\r\nAuthorization: Bearer {token}\r\nContent-Length: 999999999\r\n\r\n").unwrap();
    let mut status_line = [0; 12];
    connection.read_exact(&mut status_line).unwrap();
    assert_eq!(&status_line, b"HTTP/1.1 413");
}
