//! Logs' limits, their archive, and how `creel logs` says what is missing.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, Running, each, items, text, until};

fn on(node: &str, script: &str) -> Value {
    json!({"nodes": [node], "relax_locality": false, "launch": {"command": ["sh", "-c", script]}})
}

#[test]
fn one_command_marks_each_containers_logs_and_reads_the_archive_of_a_node_that_is_gone() {
    // With no quota, so that the store has none of these logs.
    let no_room = "[storage]\nmax_per_user = 0";
    let mut cluster = Cluster::start_with(no_room, &["--log-archive", "archive"]);
    cluster.add_node("capped", &["--max-log-size", "1MiB"]);
    cluster.add_node("forgetful", &["--log-retention", "200ms"]);
    cluster.add_node("gone", &[]);
    cluster.add_node("archived", &["--log-archive", "archive"]);
    let mut master = cluster.master();
    master.run_ask(on("capped", "echo whole"));
    let long = master.run_ask(on("capped", "echo first; head -c 5000000 /dev/zero; echo last"));
    let expired = master.run_ask(on("forgetful", "echo brief | tee result"));
    master.run_ask(on("gone", "echo lost"));
    master.run_ask(on("archived", "echo kept; echo too >&2"));
    let mut waits = on("forgetful", &format!("echo live; {}", cluster.wait_at("never")));
    waits["id"] = "waits".into();
    let live = master.ask(waits)["allocated"][0].clone();
    master.until("it runs", |master| master.started.len() == 6);
    for node in ["gone", "archived"] {
        cluster.node(node).end(Signal::SIGKILL);
    }
    let work_dir = cluster.path(&format!("forgetful/work/{}", text(&expired["id"])));
    let logs_route = format!("/v1/containers/{}/logs", text(&expired["id"]));
    until("one has expired", || {
        master.api.send("GET", &logs_route, "").status == 404 && !work_dir.exists()
    });
    until("one has printed", || master.api.logs(&live, "") == "live\n");

    let output = cluster.creel(&["logs", &master.id, "--json"]);
    let all: Value = serde_json::from_slice(&output.stdout).unwrap();
    let states = ["complete", "truncated", "expired", "unreachable", "complete", "running"];
    assert_eq!(
        (each(items(&all["items"]), "state"), output.status.code()),
        (states.to_vec(), Some(1))
    );
    assert_eq!(
        json!([all["items"][4]["stdout"], all["items"][4]["stderr"]]),
        json!(["kept\n", "too\n"])
    );
    let headings = String::from_utf8(cluster.creel(&["logs", &master.id]).stderr).unwrap();
    assert!(states.iter().all(|state| headings.contains(&format!("({state}) <=="))), "{headings}");

    let log = master.api.logs(&long, "");
    assert_eq!(long["exit_code"], 0);
    assert!(
        log.starts_with("first\n") && log.ends_with("last\n") && log.len() < (1 << 20) + (65 << 10)
    );
    assert!(log.contains(&format!(
        "[creel: {} bytes are dropped here]",
        5_000_011 - (1 << 20) - (64 << 10)
    )));
}

#[test]
fn a_log_that_is_being_followed_ends_with_its_token() {
    let cluster = Cluster::one_node(1);
    let issued = cluster.admin.post("/v1/admin/tokens", json!({"role": "admin", "user": "erin"}));
    let mut master = cluster.master();
    let mut task = on("a", &format!("echo before; {}; echo after", cluster.wait_at("go")));
    task["id"] = "task".into();
    let container = master.ask(task)["allocated"][0].clone();
    let mut follow = cluster.command(&["logs", "-f", "--stream=stdout", text(&container["id"])]);
    let mut follower = Running::start(follow.env("CREEL_TOKEN", text(&issued["token"])));
    assert_eq!(follower.line(), "before");

    cluster.admin.send("DELETE", &format!("/v1/admin/tokens/{}", text(&issued["id"])), "").json();
    cluster.open("go");
    let (code, lines, notes) = follower.end();
    assert_eq!((code, lines), (Some(1), vec![]));
    assert!(notes.contains("was revoked"), "{notes}");
}

#[test]
fn logs_that_could_not_be_archived_are_archived_later() {
    let mut cluster = Cluster::start("");
    cluster.add_node("a", &["--log-archive", "archive"]);
    let mut master = cluster.master();
    // As when a share is unmounted.
    fs::rename(cluster.path("archive"), cluster.path("share")).unwrap();
    fs::create_dir(cluster.path("archive")).unwrap();
    let ended = master.run_ask(on("a", "echo late"));
    until("it says so", || cluster.read("a.log").contains("cannot archive"));
    cluster.node("a").end(Signal::SIGKILL);
    fs::rename(cluster.path("share"), cluster.path("archive")).unwrap();
    cluster.add_node("a", &["--log-archive", "archive"]);
    until("they are there", || {
        cluster.read(&format!("archive/{}/{}/stdout", master.id, text(&ended["id"]))) == "late\n"
    });
}

#[test]
fn the_file_cache_drops_what_was_used_longest_ago() {
    let mut cluster = Cluster::start("");
    cluster.add_node("a", &["--max-cache-size", "1MiB"]);
    let mut master = cluster.master();
    let sums = ["x", "y", "z", "huge"].map(|name| {
        cluster.write(name, &name.repeat(400 << 10));
        let sum = std::process::Command::new("sha256sum").arg(cluster.path(name)).output().unwrap();
        (name, crate::harness::stdout(sum)[..64].to_owned())
    });
    for (name, sum) in [0, 1, 0, 2, 3].map(|at| &sums[at]) {
        let file =
            json!({"url": format!("file://{}", cluster.path(name).display()), "sha256": sum});
        assert_eq!(
            master.run(json!({"command": ["test", "-s", name], "files": [file]}))["exit_code"],
            0
        );
    }
    assert_eq!(
        sums.map(|(_, sum)| cluster.path("a/cache").join(sum).exists()),
        [true, false, true, false]
    );
}
