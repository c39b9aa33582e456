//! The files in a container's log folder besides stdout and stderr.

use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{
    Api, Cluster, Master, assert_fails, each, items, json, lines, stdout, text, until,
};

const NAMES: [&str; 4] = ["gc/1.log", "stderr", "stdout", "syslog"];

/// Starts a container that writes `NAMES`, and links to what is not its own. It ends at the gate `go`.
fn start(cluster: &Cluster, owner: &Api) -> (Master, String) {
    cluster.write("private", "not a log");
    let script = format!(
        "cd @container.log_dir@; mkdir gc; echo one >gc/1.log; printf 'first\\nlast\\n' >syslog; \
        ln -s {0}/private link; ln -s {0} folder; echo out; {1}",
        cluster.path("").display(),
        cluster.wait_at("go")
    );
    let mut master = Master::submit(owner, json!({"name": "test"}));
    let reply = master.ask(json!({"id": "x", "launch": {"command": ["sh", "-c", script]}}));
    let container = &reply["allocated"][0];
    until("it has written them", || owner.logs(container, "") == "out\n");
    (master, text(&container["id"]).to_owned())
}

fn end(cluster: &Cluster, master: &mut Master) {
    cluster.open("go");
    master.until("it ends", |master| !master.completed.is_empty());
}

#[track_caller]
fn assert_served(cluster: &Cluster, owner: &Api, id: &str) {
    let route = format!("/v1/containers/{id}/logs");
    let first = owner.get(&format!("{route}/files?limit=3"));
    assert_eq!(each(items(&first["items"]), "name"), NAMES[..3]);
    let rest = owner.get(&format!("{route}/files?after={}", text(&first["next"])));
    assert_eq!(rest["items"], json!([{"name": "syslog", "bytes": 11}]));
    assert_eq!(owner.logs(&json!({"id": id}), "?file=syslog&offset=6"), "last\n");
    for name in ["link", "folder/private", "../../../private", "gc/../syslog", "gc", "missing"] {
        owner.send("GET", &format!("{route}?file={name}"), "").problem(404);
    }

    let logs = |flags: &[&str]| cluster.creel_as(owner, &[&["logs", id], flags].concat());
    assert_eq!(each(items(&json(logs(&["--list", "--json"]))["items"]), "name"), NAMES);
    assert_eq!(stdout(logs(&["--file=gc/1.log"])), "one\n");
    assert_eq!(stdout(logs(&["--file=syslog", "--tail=1"])), "last\n");
    assert_eq!(
        json(logs(&["--json"]))["files"],
        json!({"gc/1.log": "one\n", "syslog": "first\nlast\n"})
    );
}

#[test]
fn they_are_served_while_it_runs_and_from_the_store_once_its_node_is_gone() {
    let mut cluster = Cluster::one_node(1);
    let (alice, bob) = (cluster.user("alice"), cluster.user("bob"));
    let (mut master, id) = start(&cluster, &alice);
    assert_served(&cluster, &alice, &id);
    for rest in ["/files", "?file=syslog"] {
        bob.send("GET", &format!("/v1/containers/{id}/logs{rest}"), "").problem(403);
    }

    end(&cluster, &mut master);
    until("they are stored", || alice.get("/v1/storage")["bytes"] != 0);
    until("the node knows it", || !cluster.path("a/unstored").join(&id).exists());
    cluster.node("a").end(Signal::SIGKILL);
    assert_served(&cluster, &alice, &id);
}

#[test]
fn they_are_served_from_the_archive() {
    // With no quota, so that the store has none of these logs.
    let no_room = "[storage]\nmax_per_user = 0";
    let mut cluster = Cluster::start_with(no_room, &["--log-archive", "archive"]);
    cluster.add_node("a", &["--log-archive", "archive"]);
    let (mut master, id) = start(&cluster, &cluster.admin);
    end(&cluster, &mut master);
    let archived = cluster.path(&format!("archive/{}/{id}", master.id));
    until("they are archived", || archived.exists());
    cluster.node("a").end(Signal::SIGKILL);
    assert_served(&cluster, &cluster.admin, &id);
}

#[test]
fn a_folder_that_is_named_like_a_mark_is_archived_too() {
    let mut cluster = Cluster::start_with("", &["--log-archive", "archive"]);
    cluster.add_node("a", &["--log-archive", "archive"]);
    let script = "cd @container.log_dir@; mkdir stdout.truncated; echo in >stdout.truncated/x";
    let launch = json!({"command": ["sh", "-c", script]});
    let mut master = cluster.master();
    let id = master.ask(json!({"id": "x", "launch": launch}))["allocated"][0]["id"].clone();
    let copy = cluster.path(&format!("archive/{}/{}/stdout.truncated/x", master.id, text(&id)));
    until("it is archived", || copy.exists());
}

#[test]
fn a_job_that_writes_only_such_files_is_not_taken_for_silent() {
    let cluster = Cluster::one_node(2);
    let app = cluster.submit(&[], "echo quiet >@container.log_dir@/app.log");
    cluster.ended(&app);
    let logs = |flags: &[&str]| cluster.creel(&[&["logs", &app], flags].concat());
    let listed = lines(logs(&["--list"]));
    assert!(listed.iter().any(|line| line.contains("task[0] app.log 6")), "{listed:?}");
    assert_eq!(stdout(logs(&["--file=app.log"])), "quiet\n");
    assert_fails(logs(&["--file=other.log"]), 1, "--list shows");

    // A pipe gets only the tasks' stdout.
    let all = logs(&[]);
    assert!(String::from_utf8_lossy(&all.stderr).contains("quiet\n"), "{all:?}");
    assert_eq!(stdout(all), "");
}

#[test]
fn yarns_routes_serve_them_on_both_daemons_and_only_to_their_owner() {
    let cluster = Cluster::one_node(1);
    let (alice, bob) = (cluster.user("alice"), cluster.user("bob"));
    let (_master, id) = start(&cluster, &alice);
    let get = |who: &Api, url: String| {
        let token = format!("Authorization: Bearer {}", who.token.as_ref().unwrap());
        let mut curl = Command::new("curl");
        curl.args(["-s", "--noproxy", "*", "--location-trusted", "--path-as-is"]);
        let all = stdout(curl.args(["-w", "%{http_code}", "-H", &token, &url]).output().unwrap());
        let (body, status) = all.split_at(all.len() - 3);
        (status.parse::<u16>().unwrap(), body.to_owned())
    };
    let node = &cluster.nodes["a"].url;
    let lists = [
        format!("{}/ws/v1/cluster/containers/{id}/logs", cluster.rm.url),
        format!("{node}/ws/v1/node/containers/{id}/logs"),
    ];
    for list in &lists {
        let found: Value = serde_json::from_str(&get(&alice, list.clone()).1).unwrap();
        let files = items(&found["containerLogsInfo"]["containerLogInfo"]);
        assert_eq!((each(files, "fileName"), text(&files[3]["fileSize"])), (NAMES.into(), "11"));
        assert_eq!(get(&bob, list.clone()).0, 403);
    }
    for folder in lists.into_iter().chain([format!("{node}/ws/v1/node/containerlogs/{id}")]) {
        for (rest, end) in [
            ("gc/1.log", "one\nEnd of LogType:gc/1.log\n"),
            ("syslog?size=6", "first\nEnd of LogType:syslog\n"),
            ("syslog?size=-5", "last\nEnd of LogType:syslog\n"),
        ] {
            let (_, body) = get(&alice, format!("{folder}/{rest}"));
            assert_eq!(body.split_once("LogContents:\n").map(|it| it.1), Some(end), "{body}");
        }
        assert_eq!(get(&bob, format!("{folder}/syslog")).0, 403);
        for name in ["link", "folder/private", "..%2F..%2F..%2Fprivate"] {
            assert_eq!(get(&alice, format!("{folder}/{name}")).0, 404, "{name}");
        }
    }
}
