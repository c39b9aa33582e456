//! Asking for disk, using too much of it, and filling a node's.

use std::fs;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, Daemon, Master, assert_fails, lines, text, until, until_some};
use crate::isolation::say_not_shown;

/// Python's own `mmap` would keep a descriptor.
const ONLY_MAPPED: &str = "python3 -c '
import ctypes, os, time
file = os.open(\"out\", os.O_RDWR | os.O_CREAT)
os.unlink(\"out\")
ctypes.CDLL(None).mmap(None, ctypes.c_size_t(4096), 3, 1, file, ctypes.c_long(0))
os.posix_fallocate(file, 0, 8 << 20)
os.close(file)
time.sleep(600)'";

fn shell(resources: Value, script: &str) -> Value {
    json!({"resources": resources, "launch": {"command": ["sh", "-ec", script]}})
}

fn record(cluster: &Cluster, container: &Value) -> Value {
    cluster.admin.get(&format!("/v1/containers/{}", text(&container["id"])))
}

/// Starts one container, and returns its grant.
fn start(master: &mut Master, mut ask: Value) -> Value {
    let before = master.started.len();
    ask["id"] = format!("started-{before}").into();
    master.ask(ask);
    master.until("it starts", |it| it.started.len() > before);
    master.allocated.last().unwrap().clone()
}

#[test]
fn a_task_is_stopped_for_more_disk_than_it_asked_for_however_it_hides_it() {
    let mut cluster = Cluster::start("");
    cluster.add_node_with_default_account("a", &[]);
    let mut master = cluster.master();
    let mut excesses = vec![
        "head -c 8M /dev/urandom > out; sleep 600",
        "head -c 8M /dev/urandom > out",
        "exec 3> out; rm out; head -c 8M /dev/urandom >&3; sleep 600",
    ];
    if cluster.admin.get("/v1/nodes/a")["isolation"]["sandbox"] == true {
        excesses
            .push("for to in /tmp /var/tmp; do head -c 3M /dev/urandom > $to/out; done; sleep 600");
        excesses.push("head -c 8M /dev/urandom > /tmp/out");
        excesses.push(ONLY_MAPPED);
    } else {
        say_not_shown("disk in a private /tmp, which needs a sandbox");
    }
    for script in excesses {
        let ended = master.run_ask(shell(json!({"disk": "4MiB"}), script));
        assert_eq!(ended["reason"], "out_of_disk", "{script}: {ended}");
        assert!(text(&ended["diagnostics"]).contains("its limit is 4MiB"), "{ended}");
        assert!(record(&cluster, &ended)["usage"]["peak"]["disk_mib"].as_u64().unwrap() > 5);
    }
    let fair = "head -c 4M /dev/urandom > out; ln out again; truncate -s 1G hole; ln -s /usr link";
    let ended = master.run_ask(shell(json!({"disk": "4MiB"}), fair));
    assert_eq!((&ended["reason"], &ended["exit_code"]), (&json!("exited"), &json!(0)), "{ended}");

    let run = ["run", "--disk", "1MiB", "--", "sh", "-c", "head -c 8M /dev/urandom > out"];
    assert_fails(cluster.creel(&run), 1, "out_of_disk");
}

#[test]
fn use_is_shown_and_a_limit_holds_while_no_node_manager_runs() {
    let mut cluster = Cluster::one_node(1);
    let offered = cluster.admin.get("/v1/nodes/a")["capacity"]["disk_mib"].as_u64().unwrap();
    let script = format!(
        "head -c 2M /dev/urandom > out; {}; head -c 8M /dev/urandom > more; sleep 600",
        cluster.wait_at("gate")
    );
    let mut master = cluster.master();
    let grant = start(&mut master, shell(json!({"disk": "4MiB"}), &script));
    until("its use is shown", || {
        lines(cluster.creel(&["status", text(&grant["id"])]))
            .contains(&"Disk/peak: 3MiB/3MiB".to_owned())
    });
    assert!(
        lines(cluster.creel(&["status", &master.id])).iter().any(|it| it.contains(" 3MiB/3MiB"))
    );
    assert!(lines(cluster.creel(&["nodes"]))[1].contains(" 0/0 4MiB/"));
    cluster.node("a").end(Signal::SIGKILL);
    cluster.open("gate");
    let markers = format!("a/containers/{}", text(&grant["id"]));
    until("its supervisor stops it", || cluster.read(&markers).contains("out_of_disk"));

    cluster.add_node("a", &["--rack", "r1", "--resources", "cpu:1;memory:64GiB"]);
    master.until("its end is reported", |it| !it.completed.is_empty());
    assert_eq!(master.completed[0]["reason"], "out_of_disk");
    assert_eq!(cluster.admin.get("/v1/nodes/a")["capacity"]["disk_mib"], offered);
}

#[test]
fn an_operators_own_disk_is_only_counted_and_only_where_it_is_offered() {
    let mut cluster = Cluster::start("");
    cluster.add_node("plain", &["--resources", "disk:1GiB"]);
    let (mut master, mut ask) =
        (cluster.master(), shell(json!({"disk": 1}), "head -c 8M /dev/urandom > out"));
    ask["id"] = "own".into();
    master.ask(ask);
    cluster.restart_rm();
    cluster.add_node("counts", &["--resources", "disk:4"]);
    master.until("it ends", |it| !it.completed.is_empty());
    let ended = record(&cluster, &master.completed[0]);
    assert_eq!(
        json!([ended["node"], ended["reason"], ended["resources"]["disk"]]),
        json!(["counts", "exited", 1])
    );
    let [plain, counts] = ["plain", "counts"]
        .map(|it| cluster.admin.get(&format!("/v1/nodes/{it}"))["capacity"].clone());
    assert_eq!(json!([plain["disk_mib"], plain["disk"], counts["disk"]]), json!([1024, null, 4]));
}

/// A node whose data directory has a file system of its own: 100 MiB and 5,000 inodes.
struct SmallDisk {
    node: Daemon,
    cluster: Cluster,
}

impl SmallDisk {
    fn start() -> Option<Self> {
        let alone = ["--map-root-user", "--mount", "sh", "-ec"];
        let probe = Command::new("unshare").args(alone).arg("mount -t tmpfs none /mnt").output();
        if !probe.is_ok_and(|it| it.status.success()) {
            say_not_shown("a disk that runs short, which needs a mount namespace");
            return None;
        }
        let cluster = Cluster::start("");
        let mount = "mkdir a; mount -t tmpfs -o size=100m,nr_inodes=5000 none a; exec \"$@\"";
        let node =
            Self::start_node(&cluster, Command::new("unshare").args(alone).args([mount, "sh"]));
        Some(Self { node, cluster })
    }

    fn start_node(cluster: &Cluster, wrapper: &mut Command) -> Daemon {
        let node = cluster.node_command("a", "a");
        wrapper.arg(node.get_program()).args(node.get_args());
        wrapper.args(["--run-as=root", "--no-cgroups", "--resources=cpu:8;memory:8GiB"]);
        Daemon::try_start(wrapper.current_dir(cluster.path("")), cluster.path("a.log")).unwrap()
    }

    /// Kills the node manager, and starts another on the same disk.
    fn restart(&mut self) {
        let spaces = ["user", "mnt"]
            .map(|name| fs::File::open(format!("/proc/{}/ns/{name}", self.node.pid())).unwrap());
        let [user, mount] = spaces
            .each_ref()
            .map(|it| format!("/proc/{}/fd/{}", std::process::id(), it.as_raw_fd()));
        self.node.end(Signal::SIGKILL);
        let mut enter = Command::new("nsenter");
        enter
            .args([format!("--user={user}"), format!("--mount={mount}")])
            .arg("--preserve-credentials");
        enter.args(["sh", "-ec", "cd \"$0\"; exec \"$@\""]).arg(self.cluster.path(""));
        self.node = Self::start_node(&self.cluster, &mut enter);
    }

    fn seen(&self, path: &Path) -> PathBuf {
        format!("/proc/{}/root{}", self.node.pid(), path.display()).into()
    }

    fn work_dir(&self, container: &Value) -> PathBuf {
        self.seen(Path::new(text(&record(&self.cluster, container)["work_dir"])))
    }
}

/// It writes until it is stopped, slowly enough for a margin of 20 MiB.
fn hog(step: &str) -> Value {
    shell(json!({}), &format!("n=0; while :; do n=$((n + 1)); {step}; sleep 0.1; done"))
}

#[test]
fn one_that_fills_the_disk_is_stopped_and_nobody_else_loses_anything() {
    for (step, cause) in [
        ("head -c 2M /dev/zero > $n", "short of disk"),
        ("[ $n != 1 ] || { exec 3> out; rm out; }; head -c 2M /dev/zero >&3", "short of disk"),
        ("head -c 2M /dev/zero > @app.dir@/$n", "short of disk"),
        ("mkdir $n; (cd $n; touch $(seq 100))", "short of inodes"),
    ] {
        let Some(disk) = SmallDisk::start() else { return };
        let mut other = disk.cluster.master();
        let result = other.run_ask(shell(json!({}), "head -c 15M /dev/zero > out"));
        let small = start(&mut other, shell(json!({}), "head -c 5M /dev/zero > out; sleep 600"));

        let mut master = disk.cluster.master();
        let ended = master.run_ask(hog(step));
        assert_eq!(ended["reason"], "out_of_disk", "{step}: {ended}");
        assert!(text(&ended["diagnostics"]).contains(cause), "{step}: {ended}");
        master.api.post(&master.path("/finish"), json!({"status": "failed"}));
        until("there is room again", || {
            let now = nix::sys::statvfs::statvfs(&disk.seen(&disk.cluster.path("a"))).unwrap();
            now.blocks_available() > now.blocks() / 2 && now.files_available() > now.files() / 2
        });
        assert!(disk.work_dir(&result).join("out").exists(), "{step}: {}", disk.node.log());
        assert_eq!(record(&disk.cluster, &small)["state"], "running", "{step}");
    }
}

#[test]
fn room_that_is_reserved_is_there_when_its_owner_comes_to_use_it() {
    let Some(disk) = SmallDisk::start() else { return };
    let script = format!("{}; head -c 70M /dev/zero > out", disk.cluster.wait_at("gate"));
    let mut owner = disk.cluster.master();
    start(&mut owner, shell(json!({"disk": "70MiB"}), &script));
    let greedy = shell(json!({}), "head -c 15M /dev/zero > out; sleep 600");
    assert_eq!(disk.cluster.master().run_ask(greedy)["reason"], "out_of_disk");
    disk.cluster.open("gate");
    owner.until("it ends", |it| !it.completed.is_empty());
    assert_eq!(
        json!([owner.completed[0]["reason"], owner.completed[0]["exit_code"]]),
        json!(["exited", 0])
    );
}

#[test]
fn a_small_container_outlives_a_disk_that_something_else_has_filled() {
    let Some(disk) = SmallDisk::start() else { return };
    let script = format!("head -c 5M /dev/zero > out; {}", disk.cluster.wait_at("gate"));
    let mut master = disk.cluster.master();
    let grant = start(&mut master, shell(json!({}), &script));
    until_some("it has written", || {
        fs::metadata(disk.work_dir(&grant).join("out")).ok().filter(|it| it.len() == 5 << 20)
    });
    fs::write(disk.seen(&disk.cluster.path("a/foreign")), vec![0; 92 << 20]).unwrap();
    // The node is unhealthy only once it has done all that it would to make room.
    disk.cluster.until_state("a", "unhealthy");
    disk.cluster.open("gate");
    master.until("it ends", |it| !it.completed.is_empty());
    assert_eq!(master.completed[0]["reason"], "exited", "{}", master.completed[0]);
}

#[test]
fn a_node_manager_starts_on_a_full_disk_as_unhealthy_and_adopts_its_containers() {
    let Some(mut disk) = SmallDisk::start() else { return };
    let mut master = disk.cluster.master();
    start(&mut master, shell(json!({}), &disk.cluster.wait_at("end")));
    let described = |disk: &SmallDisk| disk.cluster.admin.get("/v1/nodes/a");
    let (before, data_dir) = (described(&disk), disk.cluster.path("a"));
    let filler = disk.seen(&data_dir).join("filler");
    fs::create_dir(&filler).unwrap();
    assert!(fs::write(filler.join("bytes"), vec![1; 101 << 20]).is_err());
    assert!((0..5000).any(|number| fs::write(filler.join(number.to_string()), "").is_err()));

    disk.restart();
    let after = disk.cluster.until_state("a", "unhealthy");
    assert_eq!(
        [&after["isolation"], &after["capabilities"]],
        [&before["isolation"], &before["capabilities"]]
    );
    fs::remove_dir_all(disk.seen(&data_dir).join("filler")).unwrap();
    disk.cluster.open("end");
    master.until("it ends", |master| master.completed.len() == 1);
    assert_eq!(master.completed[0]["exit_code"], 0, "{}", master.completed[0]);
}
