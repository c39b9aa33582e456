//! A supervisor runs one container after another, and nothing passes from one to the next.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{
    Cluster, Master, all_pids, can_sandbox, each, is_alive, signal, status_of, text, until,
};
use crate::isolation::say_not_shown;
use crate::sandbox::{master_of, output_of, sandboxed, shell, start_node};

/// Prints what tells one supervisor from another, in a sandbox or out of one.
const SUPERVISOR: &str =
    "echo $PPID $(cut -d' ' -f22 /proc/$PPID/stat) $(readlink /proc/self/ns/pid)";
const MEMORY_CGROUP: &str = "grep -h :memory: /proc/self/cgroup || cat /proc/self/cgroup";

/// Runs `script` twice in a row, until the two have printed the same. A busy machine may take too long between them.
fn until_reused(master: &mut Master, script: &str) -> String {
    let mut last = output_of(master, shell(script));
    until("one is reused", || {
        let said = output_of(master, shell(script));
        said == std::mem::replace(&mut last, said.clone())
    });
    last
}

#[test]
fn a_supervisor_is_reused_only_by_its_application_and_at_the_same_size() {
    let cluster = Cluster::one_node(4);
    let (mut master, mut other) = (cluster.master(), cluster.master());
    let warm = until_reused(&mut master, SUPERVISOR);
    assert_ne!(output_of(&mut other, shell(SUPERVISOR)), warm);
    let larger = master.run_ask(json!({"resources": {"cpu": 2}, "launch": shell(SUPERVISOR)}));
    assert_ne!(master.api.logs(&larger, "").trim(), warm);
    until("none is left", || supervisors(&cluster).is_empty());
}

#[test]
fn nothing_that_one_container_had_reaches_the_next() {
    let cluster = Cluster::one_node(1);
    let mut master = cluster.master();
    let script = format!(
        "{SUPERVISOR}; echo ${{SECRET:-none}} $(ls -A . /var/tmp/creel-$CREEL_APP_ID 2>/dev/null) $(ls /proc/self/fd)"
    );
    let leave = if can_sandbox() { "mkdir -p /var/tmp/creel-$CREEL_APP_ID/a; " } else { "" };
    let busy = format!("{leave}touch own; i=0; while [ $i -lt 200000 ]; do i=$((i+1)); done");
    until("one follows another", || {
        let launch = json!({"command": ["sh", "-c", format!("{SUPERVISOR}; {busy}")], "env": {"SECRET": "x"}});
        let (first, second) = (master.run(launch), master.run(shell(&script)));
        let said = master.api.logs(&second, "");
        let (supervisor, found) = said.split_once('\n').unwrap();
        assert_eq!(found, "none .: 0 1 2 3\n");
        let cpu = [&first, &second].map(|it| it["usage"]["cpu_seconds"].as_f64().unwrap());
        assert!(cpu[1] < cpu[0], "{cpu:?}");
        master.api.logs(&first, "").trim() == supervisor
    });
}

#[test]
fn a_stop_or_a_signal_that_races_with_an_exit_never_reaches_the_next_container() {
    let cluster = Cluster::one_node(1);
    let mut master = cluster.master();
    for round in 0..60 {
        let launch = json!({"command": ["sleep", format!("0.0{:02}", round)]});
        let id = format!("ends-{round}");
        let grant = master.ask(json!({"id": id, "launch": launch}))["allocated"][0].clone();
        master.until("it starts", |it| it.started.iter().any(|it| it["id"] == grant["id"]));
        let (api, path) =
            (master.api.clone(), format!("/v1/containers/{}/signal", text(&grant["id"])));
        let signalled =
            std::thread::spawn(move || api.send("POST", &path, json!({"signal": "KILL"})));
        if round % 2 == 0 {
            master.allocate(json!({"release": [grant["id"]]}));
        }
        let next = master.run(json!({"command": ["sleep", "0.06"]}));
        assert_eq!([&next["reason"], &next["exit_code"]], [&json!("exited"), &json!(0)], "{next}");
        let reply = signalled.join().unwrap();
        assert!(reply.status < 500, "{reply:?}");
    }
}

#[test]
fn a_cgroup_is_reused_only_when_it_is_empty_and_its_charges_are_settled() {
    let mut cluster = Cluster::start("");
    cluster.add_node("a", &["--resources=cpu:4", "--max-processes=8"]);
    if cluster.admin.get("/v1/nodes/a")["isolation"]["kind"] == "watchdog" {
        return say_not_shown("the reuse of cgroups, since the node may make none");
    }
    let mut master = cluster.master();
    // It has a process left, which must be gone before the next starts.
    let alone = format!("{MEMORY_CGROUP}; cd /proc; set -- [0-9]*; sleep 600 &");
    let stray = format!("{alone} test $# = 2 || ! {}", can_sandbox());
    until_reused(&mut master, &stray);

    for (dirty, end) in [
        ("head -c 50M /dev/zero > cached", "exited"),
        ("python3 -c 'b\"x\" * (1 << 30)'", "out_of_memory"),
        ("for n in 1 2 3 4 5 6 7 8 9; do sleep 1 & done", "exited"),
    ] {
        let first = master.run(shell(&format!("{MEMORY_CGROUP}; {dirty}")));
        assert_eq!(first["reason"], end, "{first}");
        let used = master.api.logs(&first, "").trim().to_owned();
        let next = master.run(shell(&format!("{MEMORY_CGROUP}; exit 1")));
        assert_ne!(master.api.logs(&next, "").trim(), used, "{dirty}");
        assert_eq!([&next["reason"], &next["diagnostics"]], ["exited", ""], "{next}");
    }

    // A peak that has passed is not the next one's.
    until("one follows a large one", || {
        let large = format!("{MEMORY_CGROUP}; python3 -c 'b\"x\" * (200 << 20)'");
        let (first, next) = (master.run(shell(&large)), master.run(shell(MEMORY_CGROUP)));
        let peak = |ended: &Value| ended["usage"]["peak"]["memory"].as_u64().unwrap();
        assert!(peak(&first) >= 200 && peak(&next) < 30, "{first} {next}");
        master.api.logs(&first, "") == master.api.logs(&next, "")
    });
}

/// Those of this cluster's node, whichever node manager started them.
fn supervisors(cluster: &Cluster) -> Vec<String> {
    let mark = format!("XDG_STATE_HOME={}\0", cluster.path("a").parent().unwrap().display());
    let is_ours = |pid: &String| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        status_of(pid, "Name").is_some_and(|name| name == "creel-supervise")
            && String::from_utf8_lossy(&environment).contains(&mark)
    };
    all_pids().filter(is_ours).collect()
}

/// The cgroups that are named after the application's containers, in any tree.
fn cgroups_of(cluster: &Cluster, app: &str) -> Vec<PathBuf> {
    let own = fs::read_to_string(format!("/proc/{}/cgroup", cluster.nodes["a"].pid())).unwrap();
    let parents = own.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let path = path.trim_start_matches('/').trim_end_matches("creel-node");
        Some(Path::new("/sys/fs/cgroup").join(controllers).join(path))
    });
    let groups = parents.flat_map(fs::read_dir).flatten().flatten().map(|it| it.path());
    groups.filter(|it| it.to_string_lossy().contains(&app["application".len()..])).collect()
}

#[test]
fn fifty_kills_at_random_moments_leave_no_process_mount_cgroup_or_folder() {
    let Some(mut cluster) = sandboxed(&[]) else { return };
    let (mut master, mut random) = (master_of(&cluster, "alice"), fastrand::Rng::with_seed(20));
    let lasting = shell(&format!("echo $$:$CREEL_CONTAINER_ID; {}", cluster.wait_at("end")));
    let mut survivor = master_of(&cluster, "bob");
    let grant = survivor.ask(json!({"id": "lasting", "launch": lasting}))["allocated"][0].clone();
    until("one runs throughout", || survivor.api.logs(&grant, "").ends_with('\n'));
    let spared = supervisors(&cluster);
    let has_cgroups = cluster.admin.get("/v1/nodes/a")["isolation"]["kind"] != "watchdog";
    assert_eq!(!cgroups_of(&cluster, &survivor.id).is_empty(), has_cgroups);

    let launch = shell("echo $CREEL_INDEX; touch /tmp/a /var/tmp/b; sleep 0.0$((CREEL_INDEX % 4))");
    let mut count = 0;
    for _ in 0..50 {
        count += 6;
        master.ask(json!({"id": "x", "count": count, "launch": launch}));
        // The moment is what is tested, and nothing is waited for.
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..30_000)));
        let mut victims =
            Vec::from_iter(supervisors(&cluster).into_iter().filter(|it| !spared.contains(it)));
        let spawners = BTreeSet::from_iter(victims.iter().filter_map(|it| status_of(it, "PPid")));
        victims.extend(
            spawners
                .into_iter()
                .filter(|it| status_of(it, "Name").is_some_and(|it| it == "creel-spawner")),
        );
        let kills_node = victims.is_empty() || random.u8(..3) == 0;
        if kills_node {
            cluster.node("a").end(Signal::SIGKILL);
        }
        for pid in victims.iter().filter(|_| random.u8(..3) == 0) {
            let _ = nix::sys::signal::kill(
                nix::unistd::Pid::from_raw(pid.parse().unwrap()),
                Signal::SIGKILL,
            );
        }
        if kills_node {
            start_node(&mut cluster, &[]);
        }
    }
    master.until("all end", |master| master.completed.len() == count);
    let reasons = BTreeSet::from_iter(each(&master.completed, "reason"));
    assert!(reasons.contains("exited") && reasons.contains("node_lost"), "{reasons:?}");
    assert!(is_alive(&survivor.api.logs(&grant, "")));
    signal(&spared[0], Signal::SIGKILL);

    until("no supervisor is left", || supervisors(&cluster).is_empty());
    until("no folder is left", || fs::read_dir(cluster.path("a/tmp")).unwrap().count() == 0);
    for app in [&master.id, &survivor.id] {
        until("no cgroup is left", || cgroups_of(&cluster, app).is_empty());
    }
    // A namespace, and all that is mounted in it, lasts only while a process or a descriptor holds it.
    let node = format!("/proc/{}", cluster.nodes["a"].pid());
    until("no namespace is held", || {
        let open = fs::read_dir(format!("{node}/fd")).unwrap().flatten();
        !open
            .flat_map(|it| it.path().read_link())
            .any(|it| it.to_string_lossy().starts_with("mnt:"))
    });
    let mounts = fs::read_to_string(format!("{node}/mountinfo")).unwrap();
    assert!(!mounts.contains(cluster.path("a").to_str().unwrap()), "{mounts}");
}

#[test]
fn a_silent_container_leaves_no_log_folder_and_its_logs_are_empty_for_ever() {
    let Some(cluster) = sandboxed(&[]) else { return };
    let mut master = master_of(&cluster, "alice");
    let folder = |ended: &Value| cluster.path("a/logs").join(text(&ended["id"]));
    let [silent, loud, with_result] =
        ["true", "echo said", "touch result"].map(|script| master.run(shell(script)));
    assert_eq!([&silent, &loud, &with_result].map(|it| folder(it).exists()), [false, true, true]);
    assert_eq!(silent["usage"]["log_bytes"], json!({"stdout": 0, "stderr": 0}));
    assert_eq!([&silent, &loud].map(|it| master.api.logs(it, "")), ["", "said\n"]);

    let launch = shell(&cluster.wait_at("end"));
    let grant = master.ask(json!({"id": "read", "launch": launch}))["allocated"][0].clone();
    until("it has logs", || folder(&grant).join("stdout").exists());
    let reader = fs::File::open(folder(&grant).join("stdout")).unwrap();
    cluster.open("end");
    master.until("it ends", |it| it.completed.iter().any(|it| it["id"] == grant["id"]));
    assert_eq!(output_of(&mut master, shell("echo next")), "next");
    assert_eq!(reader.metadata().unwrap().len(), 0);
}
