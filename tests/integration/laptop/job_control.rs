//! `creel wait`, `--after`, `creel rerun` and `keep`.

use serde_json::json;

use super::{listing, write};
use crate::harness::{Cluster, Running, assert_fails, items, stdout, text};

#[test]
fn wait_exits_as_the_first_job_that_did_not_succeed_through_an_outage() {
    let mut cluster = Cluster::one_node(2);
    let (good, bad) = (cluster.submit(&[], "true"), cluster.submit(&[], "echo why >&2; exit 7"));
    let slow = cluster.submit(&[], &cluster.wait_at("go"));
    stdout(cluster.creel(&["wait", &good]));
    let mut wait = Running::start(&mut cluster.command(&["wait", &good, &slow, &bad]));
    assert!(wait.note().contains("succeeded"));
    cluster.restart_rm();
    cluster.open("go");
    let (code, _, notes) = wait.end();
    assert!(code == Some(7) && notes.contains(&slow) && notes.contains("why"), "{code:?} {notes}");
    assert_fails(cluster.creel(&["wait", &good, "absent"]), 1, "absent");
    assert_fails(cluster.creel(&["submit", "--gpu=1", "--", "true"]), 0, "warning");
}

#[test]
fn a_job_after_another_holds_nothing_until_then_and_ends_with_the_reason_if_it_fails() {
    let mut cluster = Cluster::one_node(4);
    let gate = cluster.wait_at("go");
    let (good, bad) = (cluster.submit(&[], &gate), cluster.submit(&[], &format!("{gate}; exit 3")));
    let next = cluster.submit(&["--after", &good], "true");
    let doomed = cluster.submit(&["--after", &good, "--after", &bad], "true");
    let further = cluster.submit(&["--after", &doomed], "true");
    let containers = |cluster: &Cluster, app: &str| {
        items(&cluster.admin.get(&format!("/v1/apps/{app}/containers"))["items"]).len()
    };
    cluster.restart_rm();
    cluster.running_task(&good);
    let why = stdout(cluster.creel(&["why", &next]));
    assert!(why.contains("after") && why.contains(&good), "{why}");
    assert_eq!(containers(&cluster, &next), 0);

    cluster.open("go");
    stdout(cluster.creel(&["wait", &next]));
    for (app, cause) in [(&doomed, &bad), (&further, &doomed)] {
        assert_fails(cluster.creel(&["wait", app]), 1, cause);
        assert_eq!(containers(&cluster, app), 0);
    }
    stdout(cluster.creel(&["run", "--after", &good, "--", "true"]));
    for verb in ["run", "submit"] {
        let cause = format!("failed: it was to start after {bad}, which failed\n");
        assert_fails(cluster.creel(&[verb, "--after", &bad, "--", "true"]), 1, &cause);
    }
    let stranger =
        cluster.creel_as(&cluster.user("bob"), &["submit", "--after", &good, "--", "true"]);
    assert!(!stranger.status.success());
    cluster.assert_consistent();
}

#[test]
fn a_rerun_of_the_failed_runs_only_those_with_their_numbers_parameters_and_files() {
    let cluster = Cluster::one_node(2);
    write(&cluster, "project/version", "sent\n");
    let mended = cluster.path("mended").display().to_string();
    let script =
        format!("(cat version; echo @param.n@) >out; [ $((@param.n@ % 2)) = 1 -o -e {mended} ]");
    let app = cluster.submit(&["--dir=project", "--param=n=11..14", "--output=out"], &script);
    assert_fails(cluster.creel(&["wait", &app]), 1, "2 of 4");
    cluster.open("mended");
    write(&cluster, "project/version", "edited\n");
    let again = stdout(cluster.creel(&["rerun", &app, "--failed"]));
    stdout(cluster.creel(&["wait", again.trim()]));
    stdout(cluster.creel(&["get", again.trim(), "got"]));
    assert_eq!(listing(&cluster, "got"), ["task/1/out", "task/3/out"]);
    assert_eq!(cluster.read("got/task/3/out"), "sent\n14\n");
    assert_fails(cluster.creel(&["rerun", again.trim(), "--failed"]), 0, "nothing is run");
}

#[test]
fn status_accounts_for_every_task_and_shows_ports() {
    let cluster = Cluster::one_node(1);
    let done = cluster.submit(&["-n2"], "true");
    stdout(cluster.creel(&["wait", &done]));
    assert_eq!(cluster.admin.get(&format!("/v1/apps/{done}"))["progress"], 1.0);

    let app = cluster.submit(&["-n3", "--ports=1"], &cluster.wait_at("never"));
    let task = cluster.running_task(&app);
    let port = &cluster.admin.get(&format!("/v1/containers/{task}"))["assigned"]["ports"][0];
    assert!(port.is_u64());
    for subject in [&app, &task] {
        let status = stdout(cluster.creel(&["status", subject]));
        assert!(
            status.split_whitespace().any(|word| word.parse().ok() == port.as_u64()),
            "{status}"
        );
    }
    stdout(cluster.creel(&["kill", &app]));
    assert!(stdout(cluster.creel(&["status", &app])).contains("0 failed, 3 unfinished"));
}

#[test]
fn keep_replaces_what_ends_through_a_restart_until_it_is_lowered() {
    let mut cluster = Cluster::one_node(4);
    let mut master = cluster.master();
    let launch = json!({"command": ["sh", "-c", cluster.wait_at("$CREEL_CONTAINER_ID").replace('\'', "\"")]});
    master.ask(json!({"id": "workers", "keep": 2, "launch": launch}));
    master.until("two run", |master| master.started.len() == 2);
    cluster.restart_rm();
    cluster.open(text(&master.allocated[0]["id"]));
    master.until("it is replaced", |master| master.started.len() == 3);
    master.ask(json!({"id": "workers", "keep": 1, "launch": launch}));
    cluster.open(text(&master.allocated[1]["id"]));
    master.until("another has ended", |master| master.completed.len() == 2);
    assert_eq!(master.get("/requests/workers")["outstanding"], 0);
    assert_eq!(master.allocated.len(), 3);
    cluster.assert_consistent();
}
