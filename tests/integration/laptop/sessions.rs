//! `creel shell`, `creel exec` and `creel forward`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use nix::sys::signal::Signal;
use serde_json::json;

use super::{MIB, audited, with_input, write};
use crate::harness::{
    Cluster, Master, Running, Terminal, assert_fails, is_alive, noise, stdout, text, until,
};

#[test]
fn a_shell_has_the_windows_size_takes_ctrl_c_and_exits_with_its_code() {
    let cluster = Cluster::one_node(1);
    write(&cluster, "project/greeting", "hello there");
    let mut shell = Terminal::start(&mut cluster.command(&["shell", "--dir=project"]));
    shell.press("cat greeting; stty size\n");
    shell.expect("hello there30 100");
    shell
        .press("sh -c 'trap \"stty size\" WINCH; echo $((6 * 7)); while :; do sleep 0.02; done'\n");
    shell.expect("42\r\n");
    shell.resize(50, 132);
    shell.expect("50 132");
    shell.press("\x03");
    shell.expect("^C");
    shell.press("echo code $?; exit 7\n");
    shell.expect("code 130");
    assert_eq!(shell.end(), Some(7));
    let app = cluster.admin.get("/v1/apps")["items"][0].clone();
    assert_eq!(app["live_containers"], 0);
}

#[test]
fn a_shell_whose_application_is_killed_says_so_and_exits_255() {
    let cluster = Cluster::one_node(1);
    let mut shell = Terminal::start(&mut cluster.command(&["shell"]));
    shell.press("echo $((6 * 7))\n");
    shell.expect("42\r\n");
    stdout(cluster.creel(&["kill", "shell"]));
    shell.expect("killed");
    assert_eq!(shell.end(), Some(255));
}

#[test]
fn exec_is_in_the_containers_folder_account_sandbox_and_limits_after_both_daemons_restart() {
    let mut cluster = Cluster::start("");
    cluster.add_node_with_default_account("a", &["--allow-users=*"]);
    let describe = "pwd; id; echo $MINE; readlink /proc/self/ns/*; cat /proc/self/cgroup /proc/self/limits; \
        grep -E '^(Cap|NoNewPrivs|Seccomp|Cpus_allowed)' /proc/self/status";
    let script =
        format!("({describe}) >part; mv part own; echo ready; {}", cluster.wait_at("never"));
    let id = cluster.running_task(&cluster.submit(&["--env=MINE=yes"], &script));
    until("it is ready", || stdout(cluster.creel(&["logs", &id])) == "ready\n");
    cluster.node("a").end(Signal::SIGKILL);
    cluster.restart_rm();
    cluster.add_node_with_default_account("a", &["--allow-users=*"]);
    let exec = |script: &str| cluster.command(&["exec", &id, "--", "sh", "-c", script]);
    until("it is reached", || exec("true").output().unwrap().status.success());
    assert_eq!(stdout(exec(describe).output().unwrap()), stdout(exec("cat own").output().unwrap()));

    let input = noise(1, 3 * MIB);
    let piped = with_input(&mut exec("cat; echo apart >&2; exit 3"), &input);
    assert!(piped.stdout == input);
    assert_fails(piped, 3, "apart");
    assert_eq!(exec("kill -9 $$").output().unwrap().status.code(), Some(137));
    assert_fails(cluster.creel(&["exec", &id, "--", "absent"]), 127, "absent");
}

#[test]
fn a_command_is_hung_up_on_with_its_client_and_ends_with_its_container() {
    let cluster = Cluster::one_node(1);
    let app = cluster.submit(&[], &cluster.wait_at("go"));
    let id = cluster.running_task(&app);
    let script = format!("echo $$:$CREEL_CONTAINER_ID; {}", cluster.wait_at("never"));
    let [mut first, mut second] = [(); 2]
        .map(|()| Running::start(&mut cluster.command(&["exec", &id, "--", "sh", "-c", &script])));
    let pids = [first.line(), second.line()];
    until("both are found", || pids.iter().all(|pid| is_alive(pid)));
    drop(first);
    until("it is hung up on", || !is_alive(&pids[0]));
    assert!(is_alive(&pids[1]));
    cluster.open("go");
    assert_ne!(second.end().0, Some(0));
    stdout(cluster.creel(&["wait", &app]));
    assert!(!is_alive(&pids[1]));
    assert_fails(cluster.creel(&["exec", &id, "--", "true"]), 255, &id);
}

#[test]
fn only_the_owner_and_the_clusters_admins_enter_and_each_use_is_audited() {
    let cluster = Cluster::with_nodes("[queues.default]\nadmins = [\"bob\"]", &[("a", "r1")], 1);
    let alice = cluster.user("alice");
    let mut master = Master::submit(&alice, json!({"name": "hers"}));
    master.ask(json!({"id": "t", "launch": {"command": ["sh", "-c", cluster.wait_at("never")]}}));
    master.until("it runs", |master| !master.started.is_empty());
    let id = text(&master.allocated[0]["id"]);
    let gateway = cluster.issue(json!({"role": "user", "user": "hub", "may_act_for": ["alice"]}));
    for refused in [&cluster.user("bob"), &cluster.user("carol"), &gateway, &master.api] {
        for route in ["exec", "forward?port=80"] {
            refused.send("GET", &format!("/v1/containers/{id}/{route}"), "").problem(403);
        }
    }
    for allowed in [&alice, &cluster.admin] {
        assert_eq!(stdout(cluster.creel_as(allowed, &["exec", id, "--", "echo", "in"])), "in\n");
    }
    let mut actors = audited(&cluster, "container_entered");
    actors.sort();
    assert_eq!(actors, ["admin", "alice"]);
}

#[test]
fn forward_reaches_a_port_of_the_container_and_no_other_of_its_node() {
    let cluster = Cluster::one_node(1);
    let server = "use IO::Socket; $| = 1; $s = IO::Socket::INET->new(LocalAddr => '127.0.0.1', Listen => 5); \
        print $s->sockport, qq(\\n); undef $/; while ($c = $s->accept) { print $c scalar reverse <$c>; close $c }";
    let app = stdout(cluster.creel(&["submit", "--", "perl", "-e", server]));
    let id = cluster.running_task(app.trim());
    let port = crate::harness::until_some("it listens", || {
        stdout(cluster.creel(&["logs", &id])).trim().parse::<u16>().ok()
    });
    let connect = |port: u16| {
        let mut forward =
            Running::start(&mut cluster.command(&["forward", &id, &format!("0:{port}")]));
        (TcpStream::connect(forward.line().trim_start_matches("http://")).unwrap(), forward)
    };
    let ((mut socket, mut forward), mut sent) = (connect(port), noise(1, MIB));
    socket.write_all(&sent).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    let mut reply = Vec::new();
    socket.read_to_end(&mut reply).unwrap();
    sent.reverse();
    assert!(reply == sent);
    assert!(!audited(&cluster, "port_forwarded").is_empty());

    let anothers = TcpListener::bind("127.0.0.1:0").unwrap();
    let (mut socket, mut refused) = connect(anothers.local_addr().unwrap().port());
    assert!(refused.note().contains("listen"));
    assert_eq!(socket.read(&mut [0]).unwrap_or(0), 0);
    anothers.set_nonblocking(true).unwrap();
    assert!(anothers.accept().is_err());

    stdout(cluster.creel(&["kill", app.trim()]));
    assert!(forward.end().2.contains("has ended"));
}
