//! Whose content it is, how much of it may be stored, and for how long.

use std::fs;

use creel_common::content::ContentHash;
use serde_json::json;

use super::{MIB, audited, large_packs, stored_bytes, write};
use crate::harness::{Cluster, assert_fails, noise, stdout, until};

#[test]
fn nobody_reads_or_learns_of_anothers_content_by_its_hash() {
    let cluster = Cluster::with_nodes("[queues.default]\nadmins = [\"bob\"]", &[("a", "r1")], 1);
    let (alice, bob) = (cluster.user("alice"), cluster.user("bob"));
    let app = cluster.submit_as(&alice, &["--output=salary"], "printf 1000 >salary");
    stdout(cluster.creel(&["wait", &app]));
    let outputs = &alice.get(&format!("/v1/apps/{app}/outputs"))["items"][0];
    let [hers, nobodys] = [b"1000", b"2000"].map(|it| ContentHash::of(it).to_string());
    let list = |hash: &str| json!({"chunks": [hash]});
    assert_eq!(alice.post("/v1/storage/missing", list(&hers))["chunks"], json!([]));

    let his = bob.post("/v1/apps", json!({"name": "his"}));
    let hold = format!("/v1/apps/{}/trees", his["id"].as_str().unwrap());
    let told_of = |hash: &str| {
        let replies = [
            bob.send("POST", "/v1/storage/missing", list(hash)),
            bob.send("POST", "/v1/storage/read", list(hash)),
            bob.send("POST", &hold, json!({"trees": [hash]})),
        ];
        replies.map(|reply| (reply.status, reply.text.replace(hash, "HASH")))
    };
    assert_eq!(told_of(&hers), told_of(&nobodys));
    assert_eq!(told_of(outputs["tree"].as_str().unwrap()), told_of(&nobodys));
    bob.send("POST", "/v1/storage/read?user=alice", list(&hers)).problem(403);
    let container = outputs["container"].as_str().unwrap();
    bob.send("POST", &format!("/v1/storage/read?container={container}"), list(&hers)).problem(403);
    bob.send("GET", &format!("/v1/containers/{container}/outputs/file?path=salary"), "")
        .problem(403);
    assert!(!cluster.creel_as(&bob, &["get", &app]).status.success());

    // Nor from the node's cache, which has had it.
    write(&cluster, "project/file", "hers");
    let sent = cluster.submit_as(&alice, &["--dir=project"], "true");
    stdout(cluster.creel(&["wait", &sent]));
    let dir = &alice.get(&format!("/v1/apps/{sent}/job"))["groups"][0]["dir"];
    let mut master = crate::harness::Master::submit(&bob, json!({"name": "his"}));
    let tree = if dir.is_string() { dir } else { &dir["stored"] };
    let end = master.run(json!({"command": ["cat", "file"], "dir": tree}));
    assert_eq!(end["reason"], "launch_failed", "{end}");
}

#[test]
fn a_quota_refuses_what_is_over_it_until_room_is_made() {
    let config = "[storage]\nmax_per_user = \"3MiB\"\n[storage.users]\nbob = \"1GiB\"\n\
        [retention]\nresults = \"90d\"";
    let cluster = Cluster::with_nodes(config, &[("a", "r1")], 1);
    let (alice, bob) = (cluster.user("alice"), cluster.user("bob"));
    write(&cluster, "first/file", noise(1, 2 * MIB));
    write(&cluster, "second/file", noise(2, 2 * MIB));
    let app = cluster.submit_as(&alice, &["--dir=first"], &cluster.wait_at("go"));
    let second = ["run", "--dir=second", "--", "true"];
    assert_fails(cluster.creel_as(&alice, &second), 1, "a quota of 3");
    for folder in ["--dir=first", "--dir=second"] {
        stdout(cluster.creel_as(&bob, &["submit", folder, "--", "true"]));
    }
    let shown = stdout(cluster.creel_as(&alice, &["storage"]));
    assert!(shown.contains(&app) && shown.contains(" 90days after"), "{shown}");
    assert_fails(cluster.creel_as(&alice, &["storage", "remove", &app]), 1, "has not ended");
    assert_eq!(stdout(cluster.creel_as(&alice, &["storage", "prune"])), "freed 0B\n");

    cluster.open("go");
    stdout(cluster.creel(&["wait", &app]));
    assert!(!cluster.creel_as(&bob, &["storage", "remove", &app]).status.success());
    assert!(stdout(cluster.creel_as(&alice, &["storage", "remove", &app])).starts_with("freed 2"));
    stdout(cluster.creel_as(&alice, &second));
    assert_eq!(large_packs(&cluster).len(), 3);
    assert_eq!(audited(&cluster, "results_removed"), ["alice"]);
}

#[test]
fn files_go_after_the_retention_unless_a_live_application_needs_them() {
    let cluster = Cluster::with_nodes("[retention]\nresults = \"1s\"", &[("a", "r1")], 2);
    write(&cluster, "project/file", noise(1, 2 * MIB));
    let live = cluster.submit(&["--dir=project"], &cluster.wait_at("go"));
    let flags = ["--dir=project", "--output=new"];
    let ended = cluster.submit(&flags, "head -c 2000000 /dev/urandom >new");
    stdout(cluster.creel(&["wait", &ended]));
    until("its outputs are gone", || large_packs(&cluster).len() == 1);
    assert!(stored_bytes(&cluster.admin) >= 2 * MIB);
    assert_fails(cluster.creel(&["get", &ended]), 1, "expires");
    cluster.open("go");
    stdout(cluster.creel(&["wait", &live]));
    until("all is gone", || stored_bytes(&cluster.admin) == 0 && large_packs(&cluster).is_empty());
}

#[test]
fn a_pack_whose_bytes_do_not_match_its_hash_is_refused() {
    let cluster = Cluster::start("");
    let pack = format!("{}\0\0\0\x04text", "h".repeat(32));
    cluster.admin.send("POST", "/v1/storage/packs", &pack).problem(422);
    cluster.admin.send("POST", "/v1/storage/packs", &pack[..38]).problem(422);
    assert_eq!(stored_bytes(&cluster.admin), 0);
}

/// An application whose one output has 2 MiB.
fn with_output(cluster: &Cluster) -> String {
    let app = cluster.submit(&["--output=file"], "head -c 2M /dev/urandom >file");
    stdout(cluster.creel(&["wait", &app]));
    app
}

#[test]
fn a_pack_that_was_missing_for_a_while_is_read_once_it_is_back() {
    let cluster = Cluster::one_node(1);
    let (app, pack) = (with_output(&cluster), large_packs(&cluster).remove(0));
    fs::rename(&pack, cluster.path("aside")).unwrap();
    assert_fails(cluster.creel(&["get", &app, "got"]), 1, "the store has lost");
    fs::rename(cluster.path("aside"), &pack).unwrap();
    stdout(cluster.creel(&["get", &app, "got"]));
}

#[test]
fn a_restart_sweeps_away_its_own_unrecorded_packs_and_none_of_another_cluster() {
    let cluster = Cluster::one_node(1);
    let app = with_output(&cluster);
    let store = format!("--store={}", cluster.path("rm/store").display());
    let mut other = Cluster::start_with("", &[&store]);
    write(&other, "project/file", noise(1, 2 * MIB));
    let first = large_packs(&cluster);
    other.submit(&["--dir=project"], "true");
    let others = large_packs(&cluster).into_iter().find(|pack| !first.contains(pack)).unwrap();
    let unrecorded = ["1", "2#1"].map(|name| others.with_file_name(name));
    unrecorded.iter().for_each(|path| fs::write(path, "left by a crash").unwrap());
    other.restart_rm();
    until("they are gone", || !unrecorded.iter().any(|path| path.exists()));
    assert_eq!(large_packs(&cluster).len(), 2);
    stdout(cluster.creel(&["get", &app, "got"]));
}
