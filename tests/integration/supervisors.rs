//! How a node manager prepares containers, and finds and commands their supervisors.

use std::fs;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::libc;
use nix::sys::signal::Signal;
use nix::unistd::Uid;
use serde_json::{Value, json};

use crate::harness::{
    Cluster, Daemon, Master, each, pids_of, signal, status_of, stdout, text, until,
};
use crate::isolation::say_not_shown;

/// One that says when it is ready and when it gets USR1, and exits with 7 on TERM.
pub fn start_listener(cluster: &Cluster, master: &mut Master, id: &str) -> Value {
    let script = format!(
        "trap 'echo usr1' USR1; trap 'exit 7' TERM; echo ready; {}; exit 3",
        cluster.wait_at(id)
    );
    master.ask(json!({"id": id, "launch": {"command": ["sh", "-c", script]}}));
    let is_it = |event: &&Value| event["request_id"] == id;
    master.until("it starts", |master| master.started.iter().any(|it| is_it(&it)));
    let grant = master.allocated.iter().find(is_it).unwrap().clone();
    until("it is ready", || master.api.logs(&grant, "") == "ready\n");
    grant
}

/// Returns its completion.
pub fn signal_and_stop(cluster: &Cluster, master: &mut Master, grant: &Value) -> Value {
    stdout(cluster.creel(&["signal", text(&grant["id"]), "USR1"]));
    until("it has had the signal", || master.api.logs(grant, "") == "ready\nusr1\n");
    master.allocate(json!({"release": [grant["id"]]}));
    let is_it = |event: &&Value| event["id"] == grant["id"];
    master.until("it ends", |master| master.completed.iter().any(|it| is_it(&it)));
    let ended = master.completed.iter().find(is_it).unwrap().clone();
    assert_eq!([&ended["reason"], &ended["exit_code"]], [&json!("released"), &json!(7)]);
    ended
}

#[test]
fn a_command_reaches_a_supervisor_after_a_restart_in_a_data_directory_too_long_for_a_socket() {
    let mut cluster = Cluster::start("");
    let data_dir = "d".repeat(150);
    let start = |cluster: &Cluster| {
        let mut command = cluster.node_command("a", &data_dir);
        command.args(Uid::effective().is_root().then_some("--run-as=root"));
        Daemon::try_start(&mut command, cluster.path("a.log")).unwrap()
    };
    cluster.nodes.insert("a".to_owned(), start(&cluster));
    let mut master = cluster.master();
    let grant = start_listener(&cluster, &mut master, "x");
    let markers = cluster.path(&data_dir).join("containers");
    let socket = markers.join(format!("{}.socket", text(&grant["id"])));
    until("it listens", || socket.metadata().is_ok_and(|it| it.file_type().is_socket()));

    cluster.node("a").end(Signal::SIGKILL);
    cluster.nodes.insert("a".to_owned(), start(&cluster));
    signal_and_stop(&cluster, &mut master, &grant);
    until("nothing is left", || fs::read_dir(&markers).unwrap().count() == 0);
}

#[test]
fn a_container_whose_claim_cannot_be_read_is_adopted_all_the_same() {
    let mut cluster = Cluster::one_node(2);
    let mut master = cluster.master();
    let grant = start_listener(&cluster, &mut master, "x");
    cluster.node("a").end(Signal::SIGKILL);
    let markers = format!("a/containers/{}", text(&grant["id"]));
    let before = cluster.read(&markers);
    assert!(before.contains("\"supervisor\""), "{before}");
    cluster.write(&markers, &before.replace("\"supervisor\"", "\"parent\""));

    cluster.add_node("a", &[]);
    signal_and_stop(&cluster, &mut master, &grant);
}

#[test]
fn an_account_lookup_that_hangs_holds_up_no_heartbeat_no_other_user_and_no_stop() {
    if !Uid::effective().is_root() {
        return say_not_shown("a lookup at each launch, which only a node under root makes");
    }
    let mut cluster = Cluster::start("");
    fs::set_permissions(cluster.path(""), PermissionsExt::from_mode(0o755)).unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/integration/slow_directory.c");
    let library = cluster.path("slow_directory.so");
    stdout(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-o"])
            .args([&library, &source])
            .output()
            .unwrap(),
    );
    let mut command = cluster.node_command("a", "a");
    command.args(["--run-as=submitter", "--allow-users=daemon,bin", "--resources=cpu:4"]);
    let node =
        Daemon::try_start(command.env("LD_PRELOAD", library), cluster.path("a.log")).unwrap();
    cluster.nodes.insert("a".to_owned(), node);

    let [mut stalled, mut other] =
        ["daemon", "bin"].map(|user| Master::submit(&cluster.user(user), json!({"name": user})));
    stalled.ask(json!({"id": "x", "count": 2, "launch": {"command": ["true"]}}));
    until("the lookup hangs", || cluster.path("stalled").exists());
    assert_eq!(other.run(json!({"command": ["true"]}))["exit_code"], 0);

    stalled.until("both are granted", |master| master.allocated.len() == 2);
    stalled.allocate(json!({"release": each(&stalled.allocated, "id")}));
    stalled.until("both end", |master| master.completed.len() == 2);
    let why = "it was stopped while its account was looked up";
    assert_eq!(each(&stalled.completed, "diagnostics"), [why, why]);
    assert_eq!(cluster.node("a").end(Signal::SIGTERM), Some(0));
}

#[test]
fn a_node_refuses_to_start_without_pidfd() {
    let cluster = Cluster::start("");
    for call in [libc::SYS_pidfd_open, libc::SYS_pidfd_send_signal] {
        let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut filter = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        ];
        let lack_it = move || {
            nix::sys::prctl::set_no_new_privs()?;
            let program =
                libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
            let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
            // SAFETY: the kernel copies the program, which outlives the call.
            let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) };
            Ok(nix::errno::Errno::result(result).map(drop)?)
        };
        let mut command = cluster.node_command("a", "a");
        // SAFETY: it only makes system calls.
        unsafe { command.pre_exec(lack_it) };
        let refusal = Daemon::try_start(&mut command, cluster.path("a.log")).err().unwrap();
        assert!(refusal.lines().last().unwrap().contains("Linux 5.3"), "{refusal}");
    }
    assert_eq!(cluster.admin.get("/v1/nodes")["items"], json!([]));
}

#[test]
fn a_supervisor_that_is_stopped_is_resumed_and_one_that_stays_so_is_killed() {
    let cluster = Cluster::one_node(2);
    let mut master = cluster.master();
    let supervisor_of = |grant: &Value| {
        let parents = pids_of(text(&grant["id"])).filter_map(|pid| status_of(&pid, "PPid"));
        parents.into_iter().find(|it| status_of(it, "Name").as_deref() == Some("creel-supervise"))
    };
    let [once, always] = ["once", "always"].map(|id| start_listener(&cluster, &mut master, id));
    let ended = |master: &Master, grant: &Value| {
        master.completed.iter().find(|it| it["id"] == grant["id"]).cloned()
    };
    signal(supervisor_of(&once).unwrap(), Signal::SIGSTOP);
    master.allocate(json!({"release": [once["id"]]}));
    master.until("it ends", |master| ended(master, &once).is_some());
    assert_eq!(ended(&master, &once).unwrap()["exit_code"], 7);

    let supervisor = supervisor_of(&always).unwrap();
    let pid = nix::unistd::Pid::from_raw(supervisor.parse().unwrap());
    until("it is killed", || nix::sys::signal::kill(pid, Signal::SIGSTOP).is_err());
    master.until("it ends", |master| ended(master, &always).is_some());
    assert_eq!(ended(&master, &always).unwrap()["reason"], "node_lost");
    assert_eq!(pids_of(text(&always["id"])).count(), 0);
}

#[test]
fn a_launch_that_a_copy_of_the_data_directory_lacks_is_not_sent_again() {
    let mut cluster = Cluster::one_node(2);
    let mut master = cluster.master();
    let restarts = [("a", "exited"), ("copy", "node_lost")];
    for (at, (data_dir, reason)) in restarts.into_iter().enumerate() {
        cluster.node("a").end(Signal::SIGKILL);
        // For all that the resource manager can tell, the first has started it.
        master.ask(json!({"id": data_dir, "launch": {"command": ["true"]}}));
        if data_dir != "a" {
            let mut copy = Command::new("cp");
            stdout(
                copy.args(["-a", "a", data_dir]).current_dir(cluster.path("")).output().unwrap(),
            );
        }
        let mut command = cluster.node_command("a", data_dir);
        command.args(Uid::effective().is_root().then_some("--run-as=root")).arg("--allow-users=*");
        let node = Daemon::try_start(&mut command, cluster.path("a.log")).unwrap();
        cluster.nodes.insert("a".to_owned(), node);
        master.until("it ends", |master| master.completed.len() > at);
        assert_eq!(master.completed[at]["reason"], reason, "{}", master.completed[at]);
    }
}
