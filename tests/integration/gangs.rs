//! Gangs of real processes: they meet, and they restart whole.

use std::net::TcpListener;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{Cluster, assert_fails, items, lines, signal, stdout, until};

fn two_nodes() -> Cluster {
    let mut cluster = Cluster::start("");
    let free = [(); 4].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let ports = free.each_ref().map(|listener| listener.local_addr().unwrap().port());
    for (name, ports) in ["a", "b"].into_iter().zip(ports.chunks(2)) {
        cluster.add_node(
            name,
            &["--resources", &format!("cpu:2;memory:8GiB;ports:[{},{}]", ports[0], ports[1])],
        );
    }
    cluster
}

#[test]
fn the_members_of_the_example_gang_meet() {
    let cluster = two_nodes();
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/gang.toml");
    assert_eq!(stdout(cluster.creel(&["submit", "--follow", example])), "member 0 met [1, 2, 3]\n");
}

#[test]
fn a_gang_has_the_variables_of_torchrun_unless_it_sets_its_own() {
    let cluster = two_nodes();
    let script =
        "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR ${MASTER_PORT:+port}";
    let run = |flags: &[&str]| {
        let mut command = cluster.command(&["run", "-n", "2"]);
        lines(command.args(flags).args(["sh", "-c", script]).output().unwrap())
    };
    assert_eq!(run(&["--gang"]), ["0/2 0/2 127.0.0.1 port", "1/2 1/2 127.0.0.1 port"]);
    assert_eq!(
        run(&["--gang", "--ports", "0", "--env", "MASTER_ADDR=m"]),
        ["0/2 0/2 m", "1/2 1/2 m"]
    );
    assert_eq!(run(&[]), ["/ /", "/ /"]);
}

#[test]
fn when_one_member_fails_the_whole_gang_runs_again_or_fails() {
    let cluster = two_nodes();
    // Member 1 fails, once both have started, unless it has before. Member 0 waits for it to succeed.
    let script = format!(
        "cd {}; echo @gang.index@ of @gang.size@ >> runs; if [ @task.index@ = 0 ]; then touch up; {}; else {}; [ -e failed ] && exec touch over; touch failed; exit 3; fi",
        cluster.path("").display(),
        cluster.wait_at("over"),
        cluster.wait_at("up")
    );
    let run = |retries| {
        cluster.creel(&["run", "--gang", "-n", "2", "--retries", retries, "sh", "-c", &script])
    };
    assert_fails(run("0"), 1, "it was stopped because task[1], of its gang, failed");
    ["failed", "up", "runs"]
        .iter()
        .for_each(|file| std::fs::remove_file(cluster.path(file)).unwrap());
    stdout(run("1"));
    let mut runs: Vec<String> = cluster.read("runs").lines().map(str::to_owned).collect();
    runs.sort();
    assert_eq!(runs, ["0 of 2", "0 of 2", "1 of 2", "1 of 2"]);
    assert_fails(cluster.creel(&["run", "echo", "@gang.size@"]), 2, "needs a `gang`");
}

#[test]
fn a_new_master_restarts_a_gang_that_broke_while_there_was_none() {
    let mut cluster = two_nodes();
    let script = format!(
        "echo $$:$CREEL_CONTAINER_ID >> {}; {}",
        cluster.path("pids-@task.index@").display(),
        cluster.wait_at("done")
    );
    let group = |name| json!({"name": name, "gang": "all", "retries": 1, "command": ["sh", "-c", script.replace("@task.index@", name)]});
    cluster.write("job.json", &json!({"groups": [group("first"), group("second")]}).to_string());
    let app = stdout(cluster.creel(&["submit", "job.json"])).trim().to_owned();
    let runs = |cluster: &Cluster| {
        ["pids-first", "pids-second"].map(|file| cluster.read(file).lines().count())
    };
    until("both run", || runs(&cluster) == [1, 1]);

    let pid = cluster.master_pid(&app);
    cluster.kill_rm();
    signal(pid, Signal::SIGKILL);
    signal(cluster.read("pids-second"), Signal::SIGKILL);
    cluster.restart_rm();
    until("both run again", || runs(&cluster) == [2, 2]);
    cluster.open("done");
    assert_eq!(cluster.ended(&app)["state"], "finished");
    assert_eq!(
        items(&cluster.admin.get(&format!("/v1/apps/{app}/containers?request_id=first"))["items"])
            .len(),
        2
    );
}
