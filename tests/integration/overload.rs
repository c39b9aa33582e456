//! Clients that are slow, idle or too many.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::harness::{Api, Cluster, Master, Running, text, until, until_some};

fn begin(api: &Api, text: &str) -> TcpStream {
    let mut connection = TcpStream::connect(api.url.trim_start_matches("http://")).unwrap();
    connection.write_all(text.as_bytes()).unwrap();
    connection
}

fn begin_call(api: &Api, call: &str, length: usize, body: &str) -> TcpStream {
    let token = api.token.as_ref().unwrap();
    begin(
        api,
        &format!(
            "{call} HTTP/1.1\r\nhost: rm\r\nconnection: close\r\nauthorization: Bearer {token}\r\ncontent-length: {length}\r\n\r\n{body}"
        ),
    )
}

fn begin_post(api: &Api, path: &str, length: usize, body: &str) -> TcpStream {
    begin_call(api, &format!("POST {path}"), length, body)
}

/// Holds connections with parked polls, of each master in turn, until `is_enough`.
fn park(masters: &[&Master], is_enough: impl Fn() -> bool) -> Vec<TcpStream> {
    let (body, mut parked) = (r#"{"wait": "10m"}"#, Vec::new());
    until("it is full", || {
        let master = masters[parked.len() % masters.len()];
        parked.push(begin_post(&master.api, &master.path("/allocate"), body.len(), body));
        is_enough()
    });
    parked
}

/// The whole reply, on a new connection: one that is kept open would be served however full the
/// server is. It is empty if the connection gave way to another.
fn probe(api: &Api) -> String {
    let (mut connection, mut reply) = (begin_call(api, "GET /v1/nodes", 0, ""), String::new());
    let _ = connection.read_to_string(&mut reply);
    reply
}

#[test]
fn connections_that_say_nothing_give_way_to_those_that_call() {
    let cluster = Cluster::start_with("", &["--max-connections", "16"]);
    let mut idle = Vec::from_iter((0..100).map(|_| begin(&cluster.admin, "GET /healthz HTT")));
    until("a call gets through", || cluster.admin.send("GET", "/v1/cluster", "").status == 200);
    assert!(!matches!(idle[0].read(&mut [0]), Ok(1)), "the oldest is closed, with no reply");
}

#[test]
fn one_token_gets_half_of_the_connections_and_a_full_server_says_so() {
    let cluster = Cluster::start_with("", &["--max-connections", "16"]);
    let [first, second, third, fourth] = [(); 4].map(|()| cluster.master());
    let is_served = |api: &Api| probe(api).starts_with("HTTP/1.1 200");
    let says = |api: &Api, limit: &str| {
        let reply = probe(api);
        reply.starts_with("HTTP/1.1 503") && reply.contains("x-request-id") && reply.contains(limit)
    };
    let parked = park(&[&first], || says(&first.api, "8 calls in progress for one token"));
    until("another is served", || is_served(&second.api));

    let _more = park(&[&second], || says(&second.api, "three quarters"));
    until("the admin is served", || is_served(&cluster.admin));
    let _all = park(&[&third, &fourth], || says(&cluster.admin, "16 connections ("));
    drop(parked);
    until("there is room again", || is_served(&cluster.admin));
}

#[test]
fn bodies_that_never_arrive_hold_up_not_even_their_own_token() {
    let cluster = Cluster::start("");
    let _slow =
        Vec::from_iter((0..100).map(|_| begin_post(&cluster.admin, "/v1/apps", 1 << 20, "{")));
    assert_eq!(cluster.admin.post("/v1/apps", json!({"name": "quick"}))["state"], "accepted");
}

#[test]
fn deep_nesting_and_huge_headers_are_refused() {
    let cluster = Cluster::one_node(1);
    let deep = format!("{}1{}", r#"{"a":"#.repeat(100_000), "}".repeat(100_000));
    let problem = cluster.admin.send("PUT", "/v1/nodes/a/labels", deep).problem(400);
    assert!(text(&problem["detail"]).contains("127 levels"), "{problem}");

    let mut connection = begin(
        &cluster.admin,
        &format!("GET /healthz HTTP/1.1\r\nx: {}\r\n\r\n", "x".repeat(70 << 10)),
    );
    let mut status = [0; 12];
    until_some("it answers", || connection.read_exact(&mut status).ok());
    assert_eq!(&status, b"HTTP/1.1 431");
}

#[test]
fn a_job_with_more_logs_than_its_token_may_follow_still_runs() {
    let mut cluster = Cluster::start_with("", &["--max-connections", "32"]);
    cluster.add_node("a", &["--resources", "cpu:20;memory:64GiB"]);
    let task = format!(
        "echo >> '{}'; {}; echo done",
        cluster.path("ran").display(),
        cluster.wait_at("go")
    );
    let mut run =
        Running::start(&mut cluster.command(&["run", "-n", "20", "--", "sh", "-c", &task]));
    until("all run", || cluster.read("ran").len() == 20);
    until("its user is still served", || cluster.admin.send("GET", "/v1/apps", "").status == 200);
    cluster.open("go");
    let (code, printed, _) = run.end();
    assert_eq!((code, printed.len()), (Some(0), 20));
}
