//! Two resource managers on PostgreSQL, and the loss of the leader or of the database in mid-job.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{
    Api, Cluster, Daemon, Postgres, Running, assert_fails, creel, each, items, stdout, text, until,
};

const TASKS: usize = 200;
const CPUS: usize = 4;
const PROMISE: Duration = Duration::from_secs(10);

/// Its fields are dropped in this order.
struct Pair {
    cluster: Cluster,
    standby: Daemon,
    postgres: Postgres,
}

fn leads(rm: &Daemon) -> bool {
    Api::new(&rm.url, None).send("GET", "/readyz", "").status == 200
}

impl Pair {
    fn start() -> Self {
        let postgres = Postgres::create();
        let mut cluster = Cluster::start_with("", &["--database-url", &postgres.url()]);
        let standby = cluster.add_standby();
        for name in ["a", "b"] {
            cluster.add_node(name, &["--resources", &format!("cpu:{CPUS};memory:64GiB")]);
        }
        assert!(leads(&cluster.rm) && !leads(&standby));
        Self { cluster, standby, postgres }
    }

    fn tasks_run(&self) -> usize {
        self.cluster.read("ran").lines().count()
    }

    /// A command with --json, which finds the leader by itself.
    fn json(&self, arguments: &[&str]) -> Value {
        crate::harness::json(self.cluster.command(arguments).arg("--json").output().unwrap())
    }

    /// Runs a job through `blow`, and then `afterwards`. Tasks must be granted again within the promised time.
    fn survives(&mut self, blow: impl FnOnce(&mut Self), afterwards: impl FnOnce(&mut Self)) {
        let mut follower =
            Running::start(&mut self.cluster.command(&["events", "-f", "--after", "0", "--json"]));
        let lines = follower.stdout.take().unwrap();
        let followed = std::thread::spawn(|| {
            let events = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
            Vec::from_iter(events.take_while(|event| event["type"] != "app_ended"))
        });
        // The last task waits, so that all this falls within the job.
        let (ran, gate) = (self.cluster.path("ran"), self.cluster.wait_at("end"));
        let task = format!(
            "echo $CREEL_TASK >> '{}'; sleep 0.1; [ $CREEL_TASK != {} ] || {gate}",
            ran.display(),
            TASKS - 1
        );
        let job =
            json!({"groups": [{"name": "tasks", "count": TASKS, "command": ["sh", "-c", task]}]});
        self.cluster.write("job.json", &job.to_string());
        let app = stdout(self.cluster.creel(&["submit", "job.json"])).trim().to_owned();
        until("some have run", || self.tasks_run() >= 30);

        blow(self);
        let (began, stalled_at) = (Instant::now(), self.tasks_run());
        // More than can have been on their way.
        until("tasks are granted again", || self.tasks_run() > stalled_at + 4 * CPUS);
        eprintln!("the job went on after {:.1?}", began.elapsed());
        assert!(began.elapsed() < PROMISE, "{:?}", began.elapsed());
        afterwards(self);

        self.cluster.open("end");
        until("the follower has seen the end", || followed.is_finished());
        let mut ran: Vec<usize> =
            self.cluster.read("ran").lines().map(|it| it.parse().unwrap()).collect();
        ran.sort_unstable();
        assert_eq!(ran, Vec::from_iter(0..TASKS));
        let ended = &self.json(&["apps"])["items"][0];
        assert_eq!((text(&ended["id"]), text(&ended["state"])), (&*app, "finished"));
        assert!(text(&ended["attempt"]).ends_with("_000001"));
        assert_eq!(self.json(&["admin", "check"])["ok"], true);

        let events = followed.join().unwrap();
        let numbers = events
            .iter()
            .map(|it| text(&it["id"]).split_once('-').unwrap().1.parse::<usize>().unwrap());
        assert!(numbers.eq(1..=events.len()));
        for kind in ["container_granted", "container_completed"] {
            let mut of_tasks = events.clone();
            of_tasks.retain(|it| it["type"] == kind && it["request_id"] == "tasks");
            let distinct = BTreeSet::from_iter(each(&of_tasks, "container_id"));
            assert_eq!((of_tasks.len(), distinct.len()), (TASKS, TASKS), "{kind}");
        }
    }
}

#[test]
#[ignore = "make test-postgres"]
fn a_leader_that_is_killed_is_replaced_and_comes_back_as_a_standby() {
    Pair::start().survives(
        |pair| pair.cluster.kill_rm(),
        |pair| {
            pair.cluster.restart_rm();
            assert!(leads(&pair.standby) && !leads(&pair.cluster.rm));
            // As in an upgrade: the lease is handed over, and the first leads again.
            assert_eq!(pair.standby.end(Signal::SIGTERM), Some(0));
            until("it leads again", || leads(&pair.cluster.rm));
        },
    );
}

#[test]
#[ignore = "make test-postgres"]
fn a_leader_that_is_frozen_is_replaced_and_wakes_to_find_itself_a_standby() {
    let mut pair = Pair::start();
    let token = pair.json(&["admin", "token", "create", "--user", "alice"]);
    pair.survives(
        |pair| pair.cluster.rm.signal(Signal::SIGSTOP),
        |pair| {
            pair.json(&["admin", "token", "revoke", text(&token["id"])]);
            pair.cluster.rm.signal(Signal::SIGCONT);
            assert!(!leads(&pair.cluster.rm) && leads(&pair.standby));
            let at_old = ["nodes", "--url", &pair.cluster.rm.url];
            until("it redirects", || pair.cluster.creel(&at_old).status.success());
            let mut revoked = pair.cluster.command(&at_old);
            assert_fails(
                revoked.env("CREEL_TOKEN", text(&token["token"])).output().unwrap(),
                1,
                "revoked",
            );
        },
    );
}

#[test]
#[ignore = "make test-postgres"]
fn output_that_is_being_followed_and_a_reloaded_file_outlast_a_frozen_leader() {
    let Pair { cluster, .. } = &mut Pair::start();
    cluster.write("creel.toml", "[queues.default]\n[queues.added]");
    stdout(cluster.creel(&["admin", "reload"]));
    let task = format!("echo one; {}; echo two", cluster.wait_at("go"));
    let mut run = Running::start(&mut cluster.command(&["run", "--", "sh", "-c", &task]));
    assert_eq!(run.line(), "one");
    cluster.rm.signal(Signal::SIGSTOP);
    cluster.open("go");
    until("it ends", || run.process.try_wait().unwrap().is_some());
    let (code, rest, _) = run.end();
    assert_eq!((code, rest), (Some(0), vec!["two".to_owned()]));
    stdout(cluster.creel(&["run", "--queue", "added", "--", "true"]));
}

#[test]
#[ignore = "make test-postgres"]
fn commands_that_begin_during_a_failover_wait_for_the_new_leader() {
    let Pair { cluster, standby, .. } = &mut Pair::start();
    cluster.kill_rm();
    let mut listing = Running::start(&mut cluster.command(&["nodes", "--url", &standby.url]));
    assert_eq!(stdout(cluster.creel(&["run", "--", "echo", "late"])), "late\n");
    assert_eq!(listing.end().0, Some(0));
    let mut example = std::process::Command::new("python3");
    example.current_dir(env!("CARGO_MANIFEST_DIR")).args([
        "-B",
        "examples/wordcount.py",
        "README.md",
    ]);
    example
        .env("CREEL_URL", &cluster.urls)
        .env("CREEL_TOKEN", cluster.admin.token.as_ref().unwrap());
    assert!(stdout(example.output().unwrap()).contains("the"));
}

#[test]
#[ignore = "make test-postgres"]
fn the_database_crashes_and_is_back_at_once() {
    let blow = |pair: &mut Pair| {
        pair.postgres.crash();
        pair.postgres.start();
    };
    Pair::start().survives(blow, |pair| assert_ne!(leads(&pair.cluster.rm), leads(&pair.standby)));
}

#[test]
#[ignore = "make test-postgres"]
fn the_database_is_away_until_the_leader_has_stepped_down() {
    let blow = |pair: &mut Pair| {
        pair.postgres.crash();
        until("nobody leads", || {
            pair.cluster.rm.log().contains("standing by, since the database failed")
        });
        assert!(!leads(&pair.cluster.rm) && !leads(&pair.standby));
        pair.postgres.start();
    };
    Pair::start().survives(blow, |pair| assert_ne!(leads(&pair.cluster.rm), leads(&pair.standby)));
}

#[test]
#[ignore = "make test-postgres"]
fn a_database_that_is_taken_back_in_time_under_its_leader_is_treated_as_a_backup() {
    let mut postgres = Postgres::create();
    let mut cluster = Cluster::start_with("", &["--database-url", &postgres.url()]);
    cluster.add_node("a", &["--resources=cpu:4"]);
    let mut master = cluster.master();
    postgres.save();
    master.ask(json!({"id": "x", "launch": {"command": ["sh", "-c", cluster.wait_at("end")]}}));
    master.until("it runs", |master| master.started.len() == 1);

    postgres.go_back();
    let more = json!({"ask": [{"id": "x", "count": 2}]});
    until("it is noticed", || {
        assert_ne!(master.api.send("POST", &master.path("/allocate"), &more).status, 200);
        cluster.rm.log().contains("carrying on from a backup")
    });
    let container = format!("/v1/containers/{}", text(&master.started[0]["id"]));
    until("its container is taken back", || {
        cluster.admin.token = Some(cluster.read("rm/admin.token").trim().to_owned());
        cluster.admin.send("GET", &container, "").text.contains(r#""state":"running""#)
    });
    cluster.restart_rm();
    until("it leads again", || leads(&cluster.rm));
    cluster.assert_consistent();
}

#[test]
#[ignore = "make test-postgres"]
fn a_standby_redirects_every_call_but_those_about_itself() {
    let pair = Pair::start();
    let (leader, standby) = (&pair.cluster.rm.url, &pair.standby.url);
    let mut curl = std::process::Command::new("curl");
    curl.args(["-si", "--noproxy", "*", "-d", "{}"]).arg(format!("{standby}/v1/apps?x=1"));
    let reply = stdout(curl.output().unwrap());
    assert!(
        reply.starts_with("HTTP/1.1 307")
            && reply.contains(&format!("location: {leader}/v1/apps?x=1\r")),
        "{reply}"
    );
    assert_eq!(
        stdout(pair.cluster.creel(&["run", "--url", standby, "--", "echo", "led"])).trim(),
        "led"
    );
    let own = Api::new(standby, pair.cluster.admin.token.as_deref());
    assert_eq!(own.send("GET", "/readyz", "").problem(503)["code"], "not_leader");
    assert!(
        own.get("/healthz")["ok"] == true
            && own.send("GET", "/metrics", "").text.contains("creel_ready 0")
    );
}

#[test]
#[ignore = "make test-postgres"]
fn a_cluster_moves_to_postgresql_while_its_containers_run_and_is_restored_from_a_backup_of_that() {
    let postgres = Postgres::create();
    let (mut cluster, url) = (Cluster::one_node(1), postgres.url());
    let mut master = cluster.master();
    master.ask(json!({"id": "x", "launch": {"command": ["sh", "-c", cluster.wait_at("end")]}}));
    master.until("it runs", |master| master.started.len() == 1);
    let moving = ["admin", "move-database", "--data-dir", "rm", "--database-url", &url];
    let start = |cluster: &Cluster, flags: &[&str]| {
        let mut rm = creel(&cluster.path(""));
        rm.args(["rm", "--data-dir", "rm", "--listen", "127.0.0.1:0"]).args(flags).output().unwrap()
    };
    assert_fails(cluster.creel(&moving), 1, "another Creel daemon");
    cluster.kill_rm();
    assert_fails(start(&cluster, &moving[4..]), 1, "move-database");
    stdout(cluster.creel(&moving));
    assert_fails(cluster.creel(&moving), 1, "in PostgreSQL already");
    assert_fails(start(&cluster, &[]), 1, "give --database-url");

    cluster.rm_flags = vec![format!("--database-url={url}")];
    cluster.restart_rm();
    cluster.open("end");
    master.until("it ends", |master| master.completed.len() == 1);
    assert_eq!(master.completed[0]["exit_code"], 0);
    cluster.assert_consistent();

    stdout(cluster.creel(&["admin", "backup", "saved.db"]));
    cluster.kill_rm();
    let second = Postgres::create();
    assert_fails(
        start(&cluster, &["--database-url", &second.url()]),
        1,
        "does not have the cluster",
    );
    stdout(cluster.creel(&["admin", "restore", "saved.db", "--data-dir", "rm", "--force"]));
    assert_fails(cluster.creel(&moving), 1, "has a cluster already");
    stdout(cluster.command(&moving[..4]).env("CREEL_DATABASE_URL", second.url()).output().unwrap());
    cluster.rm_flags = vec![format!("--database-url={}", second.url())];
    cluster.restart_rm();
    assert!(cluster.admin.send("GET", "/v1/cluster", "").text.contains("suspended"));
    cluster.admin.token = Some(cluster.read("rm/admin.token").trim().to_owned());
    assert!(cluster.admin.get("/v1/cluster")["epoch"].as_u64() > Some(1000));
    assert_eq!(each(items(&master.get("/containers")["items"]), "reason"), ["exited"]);
}

#[test]
fn a_bad_database_url_is_refused_without_showing_its_password() {
    let home = tempfile::tempdir().unwrap();
    // The driver reads this for a URL with no password, and would log its malformed line.
    let passwords = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&passwords, "db:hunter2\n").unwrap();
    for (url, message) in [
        ("postgres://u@db/x@y", "%-escape"),
        ("mysql://u:hunter2@db/x", "postgres://USER"),
        ("postgres://u:hunter2/@db/x", "%-escape"),
        ("postgres://u:1/hunter2@db/x?sslpassword=hunter2", "%-escape"),
    ] {
        let output = creel(home.path())
            .args(["rm", "--data-dir", "rm", "--database-url", url])
            .env("PGPASSFILE", passwords.path())
            .output()
            .unwrap();
        assert!(!String::from_utf8_lossy(&output.stderr).contains("hunter2"));
        assert_fails(output, 2, message);
    }
}
