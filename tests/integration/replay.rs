//! `creel replay --since`, on what real daemons did.

use serde_json::{Value, json};

use crate::harness::{Cluster, Master, assert_fails, json, lines, stdout};

const SECRET: &str = "hunter2";

fn replay(cluster: &Cluster, flags: &[&str]) -> Value {
    json(cluster.creel(&[&["replay", "--since", "1h", "--json"], flags].concat()))["all"].take()
}

fn longest_wait(outcome: &Value) -> f64 {
    outcome["max_wait_s"].as_f64().unwrap()
}

#[test]
fn the_past_is_played_again_under_other_settings_and_on_other_nodes_even_after_a_restart() {
    let mut cluster = Cluster::with_nodes("", &[("a", "r1"), ("b", "r1")], 1);
    assert_fails(cluster.creel(&["replay", "--since", "1h"]), 1, "no application has asked");
    let script = format!("sleep 1 # {SECRET}");
    stdout(cluster.creel(&[
        "run",
        "-n",
        "4",
        "--env",
        &format!("A={SECRET}"),
        "sh",
        "-c",
        &script,
    ]));
    cluster.restart_rm();

    let same = replay(&cluster, &[]);
    let real = longest_wait(&same["happened"]);
    assert_eq!([&same["happened"]["containers"], &same["replayed"]["containers"]], [4, 4]);
    assert!(real >= 1.0 && (longest_wait(&same["replayed"]) - real).abs() < 0.1, "{same}");
    let wait_with = |flags: &[&str]| longest_wait(&replay(&cluster, flags)["replayed"]);
    assert_eq!(wait_with(&["--add-nodes", "a=2"]), 0.0);
    let on_one = wait_with(&["--remove-nodes", "b"]);
    cluster.write("narrow.toml", "[queues.default]\nmax = { cpu = 1 }\n");
    assert!(on_one >= 3.0 && on_one == wait_with(&["--config", "narrow.toml"]), "{on_one}");

    let table = lines(cluster.creel(&["replay", "--since", "1h", "--plots", "plots.html"]));
    assert!(table.iter().any(|row| row.starts_with("default happened 4 ")), "{table:#?}");
    assert!(cluster.read("plots.html").contains("CPUs in use"));
    let recording = cluster.admin.send("GET", "/v1/admin/recording?since=1h", "").text;
    assert!(recording.contains("completion") && !recording.contains(SECRET), "{recording}");

    for (flags, code, cause) in [
        (&["--remove-nodes", "c"][..], 1, "no node named c"),
        (&["--add-nodes", "3"], 2, "as in gpu-01=4"),
        (&["--load", "2"], 2, "cannot be used with"),
        (&["--plots", "none/plots.html"], 1, "cannot write the plots to none/plots.html"),
    ] {
        assert_fails(cluster.creel(&[&["replay", "--since", "1h"], flags].concat()), code, cause);
    }
}

#[test]
fn a_recording_of_several_pages_is_whole_and_knows_when_each_node_joined() {
    const CONTAINERS: usize = 400;
    let mut cluster = Cluster::start("");
    let mut master = Master::submit(&cluster.admin, json!({"name": "many"}));
    let ask = |at| json!({"id": format!("r{at}"), "resources": {"cpu": 0.1, "memory": 16}});
    for asks in Vec::from_iter((0..CONTAINERS).map(ask)).chunks(5) {
        master.allocate(json!({"ask": asks}));
    }
    cluster.add_node("a", &["--resources", "cpu:250;memory:64GiB"]);
    master.until("all are granted", |it| it.allocated.len() == CONTAINERS);
    stdout(cluster.creel(&["kill", &master.id]));

    let all = replay(&cluster, &[]);
    assert_eq!([&all["happened"]["containers"], &all["replayed"]["containers"]], [CONTAINERS; 2]);
    assert!(longest_wait(&all["replayed"]) > 0.0, "{all}");
}
