//! The client, a node and the resource manager, each killed in the middle of a transfer.

use std::fs;

use nix::sys::signal::Signal;

use super::{MIB, large_packs, listing, stored_bytes, write};
use crate::harness::{Cluster, Running, files_under, noise, signal, stdout, until};

/// Many more packs than are ever under way at once.
const BYTES: usize = 160 * MIB;

fn with_large_file() -> Cluster {
    let cluster = Cluster::one_node(1);
    write(&cluster, "project/large", noise(1, BYTES));
    cluster
}

/// Stops the process once the store has a part of the large file, and not all of it.
#[track_caller]
fn stop_in_mid_upload(cluster: &Cluster, pid: u32) {
    until("a part is stored", || stored_bytes(&cluster.admin) > MIB);
    signal(pid, Signal::SIGSTOP);
    assert!(large_packs(cluster).len() < BYTES / (8 * MIB));
}

/// Nothing is stored twice, and no file of the store is unaccounted for.
fn assert_stored_once(cluster: &Cluster) {
    assert!((BYTES..BYTES + MIB).contains(&stored_bytes(&cluster.admin)));
    until("the store has no more", || {
        let sizes = files_under(&cluster.path("rm/store")).into_iter().flat_map(fs::metadata);
        sizes.map(|it| it.len() as usize).sum::<usize>() < BYTES + MIB
    });
}

#[test]
fn an_upload_goes_on_from_where_the_client_or_the_resource_manager_was_killed() {
    let mut cluster = with_large_file();
    let original = cluster.path("project/large").display().to_string();
    let words = ["run", "--dir=project", "--", "cmp", "large", &original];
    let first = Running::start(&mut cluster.command(&words));
    stop_in_mid_upload(&cluster, first.process.id());
    drop(first);
    assert_eq!(cluster.admin.get("/v1/apps")["items"], serde_json::json!([]));

    let before = stored_bytes(&cluster.admin);
    let mut second = Running::start(&mut cluster.command(&words));
    until("more is stored", || stored_bytes(&cluster.admin) > before + 24 * MIB);
    cluster.restart_rm();
    let (code, _, notes) = second.end();
    assert_eq!(code, Some(0), "{notes}");
    assert_stored_once(&cluster);
}

#[test]
fn outputs_arrive_whole_through_the_death_of_the_node_the_resource_manager_and_the_client() {
    let mut cluster = with_large_file();
    let script = format!("cp {} large", cluster.path("project/large").display());
    let app = cluster.submit(&["--output=large"], &script);
    stop_in_mid_upload(&cluster, cluster.nodes["a"].pid());
    cluster.node("a").end(Signal::SIGKILL);
    cluster.restart_rm();
    cluster.add_node("a", &["--rack=r1", "--resources=cpu:1;memory:64GiB"]);
    stdout(cluster.creel(&["wait", &app]));
    assert_stored_once(&cluster);

    let get = Running::start(&mut cluster.command(&["get", &app, "got"]));
    until("a part has come", || !listing(&cluster, "got").is_empty());
    drop(get);
    assert!(!cluster.path("got/task/0/large").exists());
    stdout(cluster.creel(&["get", &app, "got"]));
    assert_eq!(listing(&cluster, "got"), ["task/0/large"]);
    assert!(fs::read(cluster.path("got/task/0/large")).unwrap() == noise(1, BYTES));
}

#[test]
fn a_node_that_is_killed_as_it_fetches_a_folder_gives_no_task_a_part_of_it() {
    let mut cluster = with_large_file();
    let script = format!("cmp large {}", cluster.path("project/large").display());
    let app = cluster.submit(&["--dir=project"], &script);
    until("a part has come", || {
        files_under(&cluster.path("a/cache"))
            .iter()
            .flat_map(fs::metadata)
            .any(|it| it.len() > MIB as u64)
    });
    cluster.node("a").end(Signal::SIGKILL);
    cluster.add_node("a", &["--rack=r1", "--resources=cpu:1;memory:64GiB"]);
    stdout(cluster.creel(&["wait", &app]));
}
