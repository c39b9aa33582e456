//! A call's memory is in proportion to its size, or the call is refused, and long replies are streamed.

use creel_common::wire::AllocateReply;
use creel_hadoop::messages::{
    ContainerLaunchContext, Empty, NewApplication, SubmissionContext, SubmitRequest,
};
use creel_hadoop::session::frame;
use serde_json::{Value, json};

use crate::harness::rpc::{Rpc, assert_throws};
use crate::harness::yarn_master::row;
use crate::harness::{Cluster, Reply, each, items, peak_kib, text, until};

const TOO_MANY: &str = "too many items for its size";

/// About `bytes` of `item`, for the inside of a list.
fn repeated(item: &str, bytes: usize) -> String {
    format!("{item},").repeat(bytes / (item.len() + 1)) + item
}

#[track_caller]
fn within_bound<T>(cluster: &Cluster, call_bytes: usize, call: impl FnOnce() -> T) -> T {
    let before = peak_kib(cluster.rm.pid());
    let outcome = call();
    let growth = (peak_kib(cluster.rm.pid()) - before) as usize;
    eprintln!("a call of {} KiB took {growth} KiB", call_bytes >> 10);
    assert!(growth << 10 <= 8 * call_bytes + (32 << 20));
    outcome
}

fn register(cluster: &Cluster, fields: Value) -> Reply {
    let mut node = json!({
        "name": "a", "address": "127.0.0.1", "port": 1, "offer": {"scalars": {"cpu": 100_000, "memory": 100_000_000}},
    });
    node.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let registration = json!({
        "node": node, "identity": "the secret of a test's node", "generation": 1, "boot_id": "first",
        "incarnation": "00000000-0000-0000-0000-000000000001",
    });
    let joiner = cluster.admin.with_token(Some(cluster.read("rm/node.token").trim()));
    joiner.send("POST", "/v1/nodes", registration)
}

#[test]
fn a_body_that_swells_as_it_is_read_is_refused_before_the_memory_is_spent() {
    for (path, before, item, after, field) in [
        ("/v1/explain", r#"{"prefer":["#, r#""a""#, "]}", "prefer"),
        ("/v1/nodes", r#"{"node":{"topology":{"gpus":["#, "{}", "]}}}", "node.topology.gpus"),
        ("/v1/apps", r#"{"am":{"launch":{"files":["#, r#""""#, "]}}}", "am.launch.files"),
        ("/ws/v1/cluster/apps", r#"{"any":["#, r#"{"a":0}"#, "]}", "any"),
    ] {
        let cluster = Cluster::start("");
        let node_token = cluster.read("rm/node.token");
        let joiner = cluster.admin.with_token(Some(node_token.trim()));
        let api = if path == "/v1/nodes" { &joiner } else { &cluster.admin };
        api.send("POST", path, "{}");
        let body = format!("{before}{}{after}", repeated(item, 2 << 20));
        let reply = within_bound(&cluster, body.len(), || api.send("POST", path, &body));
        assert!(reply.text.contains(TOO_MANY) && reply.text.contains(field), "{reply:?}");
        if path.starts_with("/v1") {
            assert_eq!(reply.problem(422)["code"], "limit_exceeded");
        }
    }
}

#[test]
fn nested_labels_do_not_repeat_a_long_key_for_each() {
    let cluster = Cluster::start("");
    register(&cluster, json!({})).json();
    let inner = Value::from_iter((0..5000).map(|number| (number.to_string(), 0)));
    let body = json!({"k".repeat(60_000): inner}).to_string();
    let send = || cluster.admin.send("PUT", "/v1/nodes/a/labels", &body);
    let problem = within_bound(&cluster, body.len(), send).problem(422);
    assert!(text(&problem["detail"]).contains("128"), "{problem}");
}

#[test]
fn a_hadoop_message_that_swells_is_refused_and_the_connection_goes_on() {
    let cluster = Cluster::start_with("", &["--yarn-listen=127.0.0.1:0"]);
    let mut client = Rpc::client(&cluster.admin);
    // A submission, its master, and 400,000 local resources that are empty.
    let nested = |tag: u8, inner: Vec<u8>| {
        let mut outer = vec![tag << 3 | 2];
        outer.extend(&frame(&[&inner])[4..]);
        outer
    };
    let message = nested(1, nested(5, nested(1, Vec::new()).repeat(400_000)));
    let send = || {
        client.begin_encoded("submitApplication", message.clone());
        client.receive::<Empty>()
    };
    assert_throws(within_bound(&cluster, message.len(), send), "YarnException", TOO_MANY);

    // In Hadoop's first format for credentials, 400,000 secrets that are empty.
    let tokens = [&b"HDTS\0\0\x8d\x06\x1a\x80"[..], &[0; 800_000]].concat();
    let id = client.call::<NewApplication>("getNewApplication", &Empty {}).unwrap().id;
    let launch = ContainerLaunchContext { tokens, ..Default::default() };
    let request = SubmitRequest {
        context: SubmissionContext {
            id,
            launch,
            size: Some(row("*", 1, true).size),
            ..Default::default()
        },
    };
    assert_throws(client.call::<Empty>("submitApplication", &request), "YarnException", TOO_MANY);
}

/// The reply to a call of so many asks, which must keep within the bound, and then the number that wait.
fn ask_within_bound(count: usize, fields: fn(usize) -> Value) -> (Reply, Value) {
    let cluster = Cluster::start("");
    let master = cluster.master();
    let ask = |at| {
        let mut ask = fields(at);
        ask["id"] = at.to_string().into();
        ask
    };
    let body = json!({"ask": Value::from_iter((0..count).map(ask))}).to_string();
    let send = || master.api.send("POST", &master.path("/allocate"), &body);
    (within_bound(&cluster, body.len(), send), master.get("")["outstanding"].clone())
}

#[test]
fn the_most_asks_that_a_call_may_have_are_accepted_within_the_bound() {
    let shapes: [fn(usize) -> Value; 4] = [
        |_| json!({}),
        |at| json!({"priority": at}),
        |at| json!({"nodes": ([0, 1, 2].map(|it| format!("n{}", (at + it) % 1000)))}),
        |_| json!({"constraint": "ssd", "prefer": ["fast"], "launch": {"command": ["a"], "env": {"A": "b"}}}),
    ];
    for shape in shapes {
        assert_eq!(ask_within_bound(50_000, shape).1, 50_000);
    }
}

#[test]
fn asks_whose_requests_would_pass_the_bound_are_refused_whole_and_fewer_are_not() {
    let shapes: [fn(usize) -> Value; 3] = [
        |at| json!({"resources": {"memory": 1024 + at}}),
        |at| json!({"launch": {"command": ["run", at.to_string()]}}),
        |at| json!({"avoid_nodes": [format!("n{at}")]}),
    ];
    for shape in shapes {
        let (reply, waiting) = ask_within_bound(50_000, shape);
        assert!(text(&reply.problem(422)["detail"]).contains(TOO_MANY) && waiting == 0);
        assert_eq!(ask_within_bound(15_000, shape).1, 15_000);
    }
}

#[test]
fn a_node_may_be_larger_than_any_real_one_but_not_without_limit() {
    let cluster = Cluster::start("");
    let list = |count: u32, item: &dyn Fn(u32) -> Value| Value::from_iter((0..count).map(item));
    let labels =
        |count, value: &str| Value::from_iter((0..count).map(|at| (format!("k{at}"), value)));
    let members = list(1024, &|at| json!({"name": format!("m{at}"), "labels": {"slot": "a"}}));
    let labelled = |whole| json!({"offer": {"sets": {"gpu": members}, "labels": {"gpu": whole}}});
    let sets = Value::from_iter((0..5).map(|at| (format!("kind{at}"), members.clone())));
    let one_numa_node = |threads| json!({"numa_nodes": [{"cpus": list(threads, &Value::from)}]});
    for (node, field, limit) in [
        (
            json!({"topology": {"gpus": list(1025, &|_| json!({}))}}),
            "node.topology.gpus",
            "1024 items",
        ),
        (json!({"topology": one_numa_node(20_000)}), "node.topology", "16384 hardware threads"),
        (json!({"offer": {"sets": sets}}), "node.offer", "4096 members and ranges"),
        (labelled(labels(100, "v")), "node.offer", "32768 labels"),
        (labelled(labels(2, &"v".repeat(4096))), "node.offer", "bytes of labels"),
        (json!({"version": "1".repeat(4 << 20)}), "node", "bytes of JSON"),
    ] {
        let problem = register(&cluster, node).problem(422);
        assert_eq!([&problem["code"], &problem["field"]], ["limit_exceeded", field]);
        assert!(text(&problem["detail"]).contains(limit), "{problem}");
    }

    let mut largest = labelled(labels(20, "a label's value"));
    largest["topology"] = json!({
        "numa_nodes": list(1024, &|at| json!({"os_index": at, "cpus": list(8, &|it| (at * 8 + it).into())})),
        "core_list": list(4096, &|at| json!({"cpus": [at * 2, at * 2 + 1]})),
        "gpus": list(128, &|at| json!({"bus_id": at.to_string(), "numa_nodes": [at]})),
        "gpu_links": list(8128, &|_| json!({"a": "0", "b": "1", "kind": "nvlink"})),
        "disks": list(4096, &|at| json!({"name": format!("sd{at}"), "kind": "disk", "numa_nodes": [0]})),
    });
    register(&cluster, largest).json();
    assert_eq!(cluster.admin.get("/v1/nodes/a")["capacity"]["gpu"], 1024);
}

#[test]
fn long_replies_are_streamed_whole_and_short_ones_have_their_length() {
    const CONTAINERS: usize = 5000;
    let cluster = Cluster::start("[timeouts]\nnode = \"1h\"");
    register(&cluster, json!({})).json();
    let mut master = cluster.master();
    let attempt = master.id.replace("application", "appattempt") + "_000001";
    let of_yarn = format!("/ws/v1/cluster/apps/{}/appattempts/{attempt}/containers", master.id);
    let (api, path) = (master.api.clone(), master.path("/register"));
    let replies = || {
        let xml = cluster.admin.send_with("GET", &of_yarn, &[("accept", "application/xml")], "");
        [api.send("POST", &path, "{}"), cluster.admin.send("GET", &of_yarn, ""), xml]
    };
    let short = replies();
    assert!(short.iter().all(|reply| reply.headers.contains_key("content-length")));
    assert_eq!((&short[0].json()["containers"], short[1].json()), (&json!([]), json!({})));

    master.ask(json!({"id": "many", "count": CONTAINERS}));
    master.until("all are granted", |it| it.allocated.len() == CONTAINERS);
    let long = replies();
    assert!(long.iter().all(|reply| reply.headers["transfer-encoding"] == "chunked"));
    let (registered, mut granted) = (long[0].json(), each(&master.allocated, "id"));
    assert_eq!(each(items(&registered["containers"]), "id"), granted);
    assert_eq!(registered["requests"][0]["granted"], CONTAINERS);
    granted.reverse();
    assert_eq!(each(items(&long[1].json()["container"]), "containerId"), granted);
    assert_eq!(long[2].text.matches("<container>").count(), CONTAINERS);
    assert!(long[2].text.ends_with("</container></containers>"));
}

#[test]
fn an_allocate_reply_that_is_far_longer_than_the_bound_is_streamed_whole() {
    const CONTAINERS: usize = 1000;
    let cluster = Cluster::start("[timeouts]\nnode = \"1h\"");
    let labels = Value::from_iter((0..16).map(|at| (format!("k{at}"), "v".repeat(4000))));
    register(&cluster, json!({"labels": labels})).json();
    let (mut master, mut other) = (cluster.master(), cluster.master());
    let (api, path) = (master.api.clone(), master.path("/allocate"));
    other.allocate(json!({}));
    // It matches no node yet, so that this call's own reply is short.
    master.ask(json!({"id": "many", "count": CONTAINERS, "needs_labels": ["ready"]}));
    cluster.admin.send("PUT", "/v1/nodes/a/labels", json!({"labels": {"ready": "yes"}})).json();
    until("all are granted", || master.get("")["outstanding"] == 0);
    other.until("masters have word of the label", |it| !it.updated_nodes.is_empty());
    let reply = within_bound(&cluster, 0, || api.send("POST", &path, "{}"));
    assert!(reply.text.len() > 60_000_000 && reply.headers["transfer-encoding"] == "chunked");
    let typed: AllocateReply = serde_json::from_str(&reply.text).unwrap();
    assert!(serde_json::to_string(&typed).unwrap() == reply.text);
    assert_eq!((typed.allocated.len(), typed.updated_nodes.len()), (CONTAINERS, 1));
    master.cursor = typed.cursor;
    assert_eq!(master.allocate(json!({}))["allocated"], json!([]));
}
