//! `--output`, `creel get`, and logs that outlive their node.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use serde_json::json;

use super::{listing, write};
use crate::harness::{Cluster, assert_fails, each, items, stdout, text, until};

#[test]
fn outputs_and_logs_of_failed_tasks_too_outlive_their_node() {
    let mut cluster = Cluster::one_node(2);
    let script = "mkdir -p out/deep; echo $CREEL_TASK >'out/deep/a b'; cp /bin/true out/tool; \
        touch scratch; echo said; exit $CREEL_TASK";
    let app = cluster.submit(&["-n2", "--output=out/**"], script);
    assert_fails(cluster.creel(&["wait", &app]), 1, "1 of 2");
    cluster.node("a").end(Signal::SIGKILL);
    fs::remove_dir_all(cluster.path("a/work")).unwrap();
    cluster.restart_rm();

    stdout(cluster.creel(&["get", &app, "got"]));
    let all = ["0/out/deep/a b", "0/out/tool", "1/out/deep/a b", "1/out/tool"];
    assert_eq!(listing(&cluster, "got/task"), all);
    assert_eq!(cluster.read("got/task/1/out/deep/a b"), "1\n");
    let mode = fs::metadata(cluster.path("got/task/0/out/tool")).unwrap().permissions().mode();
    assert_eq!(mode & 0o100, 0o100);
    stdout(cluster.creel(&["get", &app, "some", "--task=1", "--only=**/tool"]));
    assert_eq!(listing(&cluster, "some"), ["task/1/out/tool"]);
    assert_fails(cluster.creel(&["get", &app, "--only=absent"]), 1, "has no such files");
    assert_eq!(stdout(cluster.creel(&["logs", &app, "--stream=stdout"])), "said\nsaid\n");

    let outputs = cluster.admin.get(&format!("/v1/apps/{app}/outputs"));
    let first = items(&outputs["items"]).iter().find(|it| it["task"]["number"] == 0).unwrap();
    let file =
        format!("/v1/containers/{}/outputs/file?path=out/deep/a%20b", text(&first["container"]));
    assert_eq!(cluster.admin.send("GET", &file, "").text, "0\n");
}

#[test]
fn a_link_among_the_outputs_brings_nothing_of_the_node() {
    let cluster = Cluster::one_node(1);
    write(&cluster, "private/file", "the node's own");
    let private = cluster.path("private").display().to_string();
    let script = format!(
        "mkdir out; ln -s {private} out/folder; ln -s {private}/file out/file; mkfifo out/pipe; touch out/real"
    );
    let app = cluster.submit(&["--output=out/**", "--output=out/folder/*"], &script);
    stdout(cluster.creel(&["wait", &app]));
    stdout(cluster.creel(&["get", &app, "got"]));
    assert_eq!(listing(&cluster, "got"), ["task/0/out/real"]);
}

#[test]
fn a_retried_task_goes_on_from_its_checkpoint_on_another_node() {
    let cluster = Cluster::with_nodes("", &[("a", "r1"), ("b", "r1")], 1);
    write(&cluster, "project/steps", "sent\n");
    let script = "echo step >>steps; [ $(wc -l <steps) = 4 ]";
    let app = cluster.submit(&["--dir=project", "--retries=2", "--output=steps"], script);
    stdout(cluster.creel(&["wait", &app]));
    stdout(cluster.creel(&["get", &app, "got"]));
    assert_eq!(cluster.read("got/task/0/steps"), "sent\nstep\nstep\nstep\n");
}

#[test]
fn a_preempted_task_gets_back_what_it_saved_as_it_was_stopped() {
    let config = "[scheduler]\npreemption_grace = \"100ms\"\n[queues.default]\n\
        [queues.owner]\nguaranteed = { cpu = 1 }";
    let cluster = Cluster::with_nodes(config, &[("a", "r1")], 1);
    let script = format!(
        "[ -e saved ] && exec cat saved; trap 'echo resumed >saved; exit 1' TERM; touch {}; {}",
        cluster.path("ready").display(),
        cluster.wait_at("never")
    );
    let app = cluster.submit(&["--output=saved"], &script);
    until("it is ready", || cluster.path("ready").exists());
    stdout(cluster.creel(&["run", "--queue=owner", "--", "true"]));
    stdout(cluster.creel(&["wait", &app]));
    assert_eq!(stdout(cluster.creel(&["logs", &app, "--stream=stdout"])), "resumed\n");
}

#[test]
fn outputs_past_the_quota_fail_the_task_free_its_container_and_stay_on_the_node() {
    let cluster = Cluster::with_nodes("[storage]\nmax_per_user = \"1MiB\"", &[("a", "r1")], 1);
    let app = cluster.submit(&["--output=large"], "head -c 2000000 /dev/urandom >large");
    assert_fails(cluster.creel(&["wait", &app]), 1, "storage.max_per_user");
    let all = cluster.admin.get(&format!("/v1/apps/{app}/containers"));
    let task = items(&all["items"]).iter().find(|it| it["request_id"] != "creel:am").unwrap();
    assert_eq!(json!([task["state"], task["reason"]]), json!(["completed", "outputs_not_stored"]));
    let kept = cluster.path(&format!("a/work/{}/large", text(&task["id"])));
    assert_eq!(fs::metadata(kept).unwrap().len(), 2_000_000);
    assert_eq!(each(items(&all["items"]), "state"), ["completed"; 2]);
    assert_fails(cluster.creel(&["get", &app]), 1, "are not stored");
}

#[test]
fn a_file_that_was_sent_is_no_output_unless_the_task_changes_it() {
    let cluster = Cluster::one_node(1);
    for name in ["project/out/stale", "project/out/edited", "inline"] {
        write(&cluster, name, "from the laptop");
    }
    let script = "[ $CREEL_TASK_ATTEMPT = 2 ] || { echo >>out/edited; touch out/first; exit 1; }";
    let app =
        cluster.submit(&["--dir=project", "--file=inline", "--output=**", "--retries=1"], script);
    stdout(cluster.creel(&["wait", &app]));
    stdout(cluster.creel(&["get", &app, "got"]));
    assert_eq!(listing(&cluster, "got/task/0"), ["out/edited", "out/first"]);
}

#[test]
fn a_run_says_so_when_nothing_matched_its_outputs() {
    let cluster = Cluster::one_node(1);
    let notes = |pattern| cluster.creel(&["run", pattern, "--", "touch", "out"]).stderr;
    assert!(String::from_utf8_lossy(&notes("--output=uot")).contains("no file that it wrote"));
    assert!(!String::from_utf8_lossy(&notes("--output=out")).contains("warning"));
}

#[test]
fn a_sparse_checkpoint_comes_back_sparse() {
    let cluster = Cluster::one_node(1);
    let script = "[ -e db ] && exec stat -c '%s %b' db; truncate -s 20M db; exit 1";
    let words = ["run", "--output=db", "--retries=1", "--", "sh", "-c", script];
    assert_eq!(stdout(cluster.creel(&words)), "20971520 0\n");
}

#[test]
fn a_fetch_replaces_another_runs_files_and_leaves_the_users_own() {
    let cluster = Cluster::one_node(1);
    let fetch = |script| {
        let app = cluster.submit(&["--output=out"], script);
        stdout(cluster.creel(&["wait", &app]));
        stdout(cluster.creel(&["get", &app, "got"]));
    };
    fetch("mkdir -p out/model; touch out/model/part out/crash out/edited");
    write(&cluster, "got/task/0/out/edited", "mine");
    write(&cluster, "got/task/0/out/notes", "mine");
    fetch("mkdir out; touch out/model");
    assert_eq!(listing(&cluster, "got/task/0/out"), ["edited", "model", "notes"]);
}

#[test]
fn a_fetch_that_was_cut_short_leaves_nothing_among_the_next_runs_files() {
    let cluster = Cluster::one_node(1);
    let fetch = |script| {
        let app = cluster.submit(&["--output=out"], script);
        stdout(cluster.creel(&["wait", &app]));
        cluster.creel(&["get", &app, "got"])
    };
    stdout(fetch("mkdir out; echo first > out/z"));
    write(&cluster, "got/task/0/out/m/mine", "in the way");
    assert_fails(fetch("mkdir out; echo the second | tee out/a out/m out/z"), 1, "cannot write");
    stdout(fetch("mkdir out; touch out/last"));
    let mut left = listing(&cluster, "got/task/0/out");
    left.retain(|name| !name.ends_with(".part"));
    assert_eq!(left, ["last", "m/mine"]);
}

#[test]
fn what_a_refused_upload_had_stored_leaves_room_for_the_next() {
    let cluster = Cluster::with_nodes("[storage]\nmax_per_user = \"49MiB\"", &[("a", "r1")], 1);
    let run = |size: &str| {
        let script = format!("head -c {size} /dev/urandom >file");
        cluster.creel(&["run", "--output=file", "--", "sh", "-c", &script])
    };
    assert_fails(run("56M"), 1, "a quota of 49");
    stdout(run("2M"));
}

#[test]
fn a_task_has_not_succeeded_until_the_store_is_back_and_has_its_outputs() {
    let cluster = Cluster::one_node(1);
    let app = cluster.submit(&["--output=file"], &format!("touch file; {}", cluster.wait_at("go")));
    cluster.running_task(&app);
    fs::rename(cluster.path("rm/store"), cluster.path("unmounted")).unwrap();
    cluster.open("go");
    until("it says why", || stdout(cluster.creel(&["why", &app])).contains("storing"));
    assert_eq!(cluster.admin.get(&format!("/v1/apps/{app}"))["state"], "running");
    fs::rename(cluster.path("unmounted"), cluster.path("rm/store")).unwrap();
    stdout(cluster.creel(&["wait", &app]));
    stdout(cluster.creel(&["get", &app, "got"]));
    assert_eq!(listing(&cluster, "got"), ["task/0/file"]);
}
