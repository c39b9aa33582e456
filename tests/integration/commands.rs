//! The `creel` commands.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{
    Cluster, Master, assert_fails, creel, each, is_alive, items, json, lines, start_dev, stdout,
    text, timeless, until, until_some,
};

#[test]
fn dev_starts_a_cluster_that_commands_find_and_that_ends_with_all_its_processes() {
    let home = tempfile::tempdir().unwrap();
    let run = |arguments: &[&str]| creel(home.path()).args(arguments).output().unwrap();
    for (signal, exit_code) in [(Signal::SIGINT, Some(0)), (Signal::SIGKILL, None)] {
        let (mut dev, admin) = start_dev(home.path());
        let expected = [
            "NAME RACK STATE CPU MEMORY GPU CONTAINERS LABELS",
            "node1 /rack1 running 0/4 0MiB/8GiB 0/0 0 rack_id=R1N1",
            "node2 /rack1 running 0/4 0MiB/8GiB 0/0 0 rack_id=R1N2",
            "node3 /rack2 running 0/4 0MiB/8GiB 0/0 0 rack_id=R2N3",
            "node4 /rack2 running 0/4 0MiB/8GiB 0/0 0 rack_id=R2N4",
        ];
        // Some machines have these labels too.
        let listed =
            lines(run(&["nodes"])).join("\n").replace("nvme=true, ", "").replace(", rdma=true", "");
        assert_eq!(listed, expected.join("\n"));
        let mut master = Master::submit(&admin, json!({"name": "service"}));
        let launch =
            json!({"command": ["sh", "-c", "echo $$:$CREEL_CONTAINER_ID; exec sleep 100"]});
        let grant = master.ask(json!({"id": "x", "launch": launch}))["allocated"][0].clone();
        let pid = until_some("it has printed", || {
            Some(admin.logs(&grant, "")).filter(|log| !log.is_empty())
        });

        assert_eq!(dev.end(signal), exit_code);
        until("the container is gone", || !is_alive(&pid));
        until("the nodes are gone", || {
            (1..=4).all(|node| {
                fs::File::open(home.path().join(format!("dev/node{node}/lock")))
                    .unwrap()
                    .try_lock()
                    .is_ok()
            })
        });
        assert_fails(run(&["nodes"]), 1, "start one on this machine with `creel dev`");
    }
}

#[test]
fn commands_show_applications_in_tables_and_json_and_kill_them() {
    let cluster = Cluster::one_node(2);
    let mut master = Master::submit(&cluster.admin, json!({"name": "red\u{1b}[31m\nname"}));
    let done = master.run(json!({"command": ["sh", "-c", "echo out; echo err >&2; exit 3"]}));
    master.ask(json!({"id": "rest", "count": 5}));
    let (app, container) = (master.id.as_str(), text(&done["id"]));

    assert!(
        lines(cluster.creel(&["apps"]))[1]
            .starts_with(&format!(r"{app} red\u{{1b}}[31m\nname admin default running 2 3 "))
    );
    assert_eq!(lines(cluster.creel(&["queues"]))[1], "default running 1 1 cpu 2 3 - 2 2");
    let status = lines(cluster.creel(&["status", app]));
    for (start, end) in [
        ("State: ", "running"),
        (
            "rest busy ",
            "(a guess) no node that it may use has cpu 1, memory 512MiB free; all nodes together have cpu 0, memory 63GiB free",
        ),
    ] {
        let is_shown = status.iter().any(|line| line.starts_with(start) && line.ends_with(end));
        assert!(is_shown, "{start}{end} is not in {status:#?}");
    }
    let row = status
        .iter()
        .find(|row| row.starts_with(&format!("{container} run-0 0 a any completed ")))
        .unwrap();
    assert!(row.contains("s -/") && row.ends_with("MiB exited, code 3"), "{row}");
    for (command, path) in [("apps", "/v1/apps"), ("nodes", "/v1/nodes"), ("queues", "/v1/queues")]
    {
        let shown = json(cluster.creel(&[command, "--json"]));
        assert_eq!(timeless(shown), timeless(cluster.admin.get(path)));
    }
    assert_eq!(
        each(items(&json(cluster.creel(&["status", app, "--json"]))["requests"]), "id"),
        ["run-0", "rest"]
    );

    let logs = cluster.creel(&["logs", container, "--follow"]);
    assert_eq!((&logs.stdout[..], &logs.stderr[..]), (&b"out\n"[..], &b"err\n"[..]));
    assert_eq!(stdout(cluster.creel(&["logs", app, "--stream", "stderr"])), "err\n");
    assert_eq!(json(cluster.creel(&["logs", app, "--json"]))["items"][0]["stdout"], "out\n");

    assert_eq!(stdout(cluster.creel(&["kill", app])), format!("{app} is killed\n"));
    assert_eq!(lines(cluster.creel(&["apps", "--state", "running"])).len(), 1);
    assert_eq!(stdout(cluster.creel(&["admin", "check"])), "ok: every total matches a recount\n");
}

#[test]
fn a_node_reports_this_machines_hardware_or_an_exports() {
    let mut cluster = Cluster::start("");
    cluster.add_node("real", &["--label", "ssd"]);
    let real = json(cluster.creel(&["nodes", "real", "--json"]));
    let topology = &real["topology"];
    let allowed = fs::read_to_string("/proc/self/status").unwrap();
    let mask = allowed.lines().find_map(|line| line.strip_prefix("Cpus_allowed:")).unwrap();
    let threads: u32 =
        mask.chars().filter_map(|digit| digit.to_digit(16)).map(u32::count_ones).sum();
    let in_cores: usize =
        items(&topology["core_list"]).iter().map(|core| items(&core["cpus"]).len()).sum();
    assert_eq!([&topology["pus"], &real["capacity"]["cpu"]], [in_cores; 2]);
    assert!(
        (1..=threads as usize).contains(&in_cores)
            && topology["packages"] != 0
            && real["capacity"]["memory"] != 0,
        "{real}"
    );
    assert_eq!(
        [&real["rack"], &real["labels"]["ssd"], &real["capacity"]["ports"]],
        [&json!("/default-rack"), &json!("true"), &json!(1001)]
    );

    cluster.add_node(
        "exported",
        &["--topology", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/integration/two-packages.xml")],
    );
    let shown = lines(cluster.creel(&["nodes", "exported"])).join("\n");
    assert!(shown.contains("Offers: cpu 8, memory 4GiB, ports 1001, disk "), "{shown}");
    assert!(shown.contains("Machine: 2 packages, 4 cores, 8 threads"), "{shown}");
}

#[test]
fn admins_issue_list_and_revoke_tokens() {
    let cluster = Cluster::start("");
    let token =
        stdout(cluster.creel(&["admin", "token", "create", "--user", "alice", "--ttl", "1d"]));
    stdout(cluster.creel(&["apps", "--token", &token]));
    assert_fails(
        cluster.creel(&["admin", "check", "--token", &token]),
        1,
        "takes an admin's token",
    );
    let listed = json(cluster.creel(&["admin", "token", "list", "--json"]));
    let alices = items(&listed["items"]).iter().find(|token| token["user"] == "alice").unwrap();
    stdout(cluster.creel(&["admin", "token", "revoke", text(&alices["id"])]));
    assert_fails(cluster.creel(&["apps", "--token", &token]), 1, "revoked");
}

#[test]
fn bad_usage_exits_2_and_failed_calls_exit_1_with_the_cause() {
    let mut cluster = Cluster::start("");
    assert_fails(cluster.creel(&["signal", "7", "HUP"]), 2, "not a container ID");
    assert_fails(cluster.creel(&["apps", "--state", "runing"]), 2, "did you mean `running`?");
    assert_fails(cluster.creel(&["apps", "--url", "ftp://x"]), 2, "speaks only http");
    assert_fails(cluster.creel(&["admin", "token", "create"]), 2, "--user");
    for (flags, message) in [
        (["--resources", "cpu=4"], "cpu:8;memory:16GiB"),
        (["--label", "a b=c"], "not a label key"),
    ] {
        assert_fails(cluster.node_command("a", "a").args(flags).output().unwrap(), 2, message);
    }
    fs::write(cluster.path("bad.toml"), "[timeouts]\nnodes = \"1s\"").unwrap();
    assert_fails(
        cluster.creel(&["rm", "--data-dir", "new", "--config", "bad.toml"]),
        1,
        "line 2, column 1: timeouts.nodes",
    );
    assert_fails(
        cluster.creel(&["kill", "application_1_0001"]),
        1,
        "there is no application application_1_0001",
    );
    cluster.kill_rm();
    assert_fails(cluster.creel(&["apps"]), 1, "Connection refused");
}

#[test]
fn help_shows_the_loopback_defaults_and_never_the_token() {
    let cluster = Cluster::start("");
    for (command, shown) in [
        ("rm", "[default: 127.0.0.1:8088]"),
        ("node", "[default: 127.0.0.1:8042]"),
        ("apps", "CREEL_TOKEN"),
    ] {
        let help = lines(cluster.creel(&[command, "--help"])).join(" ");
        assert!(
            help.contains(shown) && !help.contains(cluster.admin.token.as_ref().unwrap()),
            "{help}"
        );
    }
}
