//! TLS with no set-up: the cluster's own certificate authority, and moving over to it.

use std::fs;
use std::io::Read;
use std::net::TcpListener;
use std::process::{Command, Output};

use creel_hadoop::CLIENT_PROTOCOL;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::rpc::{Rpc, assert_throws, yarn_access};
use crate::harness::{
    Api, Cluster, Daemon, Postgres, assert_fails, creel, each, items, json, stdout, text, until,
};

const NODE: &str = "--resources=cpu:4;memory:8GiB";

/// An implementation of TLS that is not Creel's.
fn curl(cluster: &Cluster, authority: &str, arguments: &[&str]) -> Output {
    let mut curl = Command::new("curl");
    curl.args(["-fsS", "--noproxy", "*", "--cacert"]).arg(cluster.path(authority));
    curl.args(arguments).output().unwrap()
}

fn port(url: &str) -> &str {
    url.rsplit(':').next().unwrap()
}

fn secure_cluster() -> Cluster {
    Cluster::start_with("", &["--tls=required"])
}

#[test]
fn an_open_cluster_has_tls_on_every_hop_with_no_flags() {
    let home = tempfile::tempdir().unwrap();
    let start = |arguments: &[&str], log: &str| {
        let mut command = creel(home.path());
        command.args(arguments).arg("--listen=0.0.0.0:0");
        Daemon::try_start(&mut command, home.path().join(log)).unwrap()
    };
    fs::set_permissions(home.path(), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let rm = start(&["rm", "--data-dir=rm"], "rm.log");
    // With no scheme, as people type it.
    let address = format!("localhost:{}", port(&rm.url));
    let joining = ["--rm", &address, "--token-file=rm/node.token", "--advertise=127.0.0.1", NODE];
    let own = ["node", "--data-dir=a", "--stop-containers-on-exit"];
    let node = start(&[&own[..], &joining].concat(), "a.log");
    assert!(rm.url.starts_with("https://") && node.url.starts_with("https://"));

    let token = fs::File::open(home.path().join("rm/admin.token")).unwrap();
    let signed_in =
        stdout(creel(home.path()).args(["login", &address]).stdin(token).output().unwrap());
    assert_eq!(signed_in, format!("signed in to https://{address} as admin\n"));
    // The master is Creel's, and the task calls the cluster as any other program would.
    let authority = fs::read_to_string(home.path().join(".config/creel/ca.pem")).unwrap();
    assert_eq!(authority, fs::read_to_string(home.path().join("rm/authority.pem")).unwrap());
    let job = json!({"groups": [{"name": "tasks", "files": [{"path": "ca.pem", "content": authority}],
        "command": ["sh", "-c", format!("curl -fsS --noproxy '*' --cacert ca.pem -o /dev/null https://{address}/readyz && echo private")]}]});
    fs::write(home.path().join("job.json"), job.to_string()).unwrap();
    let ran = creel(home.path()).args(["submit", "--follow", "job.json"]).output().unwrap();
    assert!(stdout(ran).contains("private\n"));
}

#[test]
fn a_master_that_is_not_creels_can_trust_what_its_node_gives_it() {
    let mut cluster = secure_cluster();
    cluster.add_node_with_default_account("a", &[NODE]);
    let finish = r#"echo "Authorization: Bearer $CREEL_TOKEN" | curl -fsS --noproxy '*' -H @- \
        --cacert "$CREEL_CA_FILE" -d '{"status": "succeeded"}' "$CREEL_URL/v1/apps/$CREEL_APP_ID/finish""#;
    let job = json!({"max_attempts": 1, "am": {"launch": {"command": ["sh", "-c", finish]}}});
    cluster.write("job.json", &job.to_string());
    stdout(cluster.creel(&["submit", "--follow", "job.json"]));
}

#[test]
fn a_nodes_certificate_never_passes_as_the_resource_managers() {
    let mut cluster = secure_cluster();
    cluster.add_node("a", &[NODE]);
    // Both are at 127.0.0.1, so only the authority tells them apart.
    let (rm, node) = (format!("{}/healthz", cluster.rm.url), cluster.nodes["a"].url.clone());
    stdout(curl(&cluster, "rm/authority.pem", &[&rm]));
    stdout(curl(&cluster, "rm/node-authority.pem", &[&format!("{node}/healthz")]));
    assert_fails(
        curl(&cluster, "rm/authority.pem", &[&format!("{node}/healthz")]),
        60,
        "certificate",
    );
    assert_fails(cluster.creel(&["nodes", "--url", &node]), 1, "authority that the token names");
}

#[test]
fn the_certificate_has_whichever_name_the_caller_uses() {
    let cluster = secure_cluster();
    let host = format!("alias.example.org:{}", port(&cluster.rm.url));
    let (place, url) = (format!("{host}:127.0.0.1"), format!("https://{host}/healthz"));
    stdout(curl(&cluster, "rm/authority.pem", &["--resolve", &place, &url]));
}

#[test]
fn a_token_goes_to_no_other_cluster_and_never_in_clear_text() {
    let (cluster, other) = (secure_cluster(), secure_cluster());
    let elsewhere = cluster.creel(&["nodes", "--url", &other.rm.url]);
    assert_fails(elsewhere, 1, "authority that the token names");
    let distrusted = format!("--ca-file={}", other.path("rm/authority.pem").display());
    assert_fails(cluster.creel(&["nodes", &distrusted]), 1, "invalid peer certificate");
    stdout(cluster.creel(&["nodes", "--url", &cluster.rm.url.replace("https", "http")]));

    // The first has a fingerprint. The second has none, as with an operator's certificates.
    for token in [cluster.admin.token.as_deref().unwrap(), "creel.issued.1.unpinned"] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://localhost:{}", listener.local_addr().unwrap().port());
        let heard = std::thread::spawn(move || {
            let mut first = [0; 4096];
            let length = listener.accept().unwrap().0.read(&mut first).unwrap();
            String::from_utf8_lossy(&first[..length]).into_owned()
        });
        let mut call = cluster.command(&["nodes", "--url", &url]);
        assert_fails(call.env("CREEL_TOKEN", token).output().unwrap(), 1, "no reply");
        let heard = heard.join().unwrap();
        assert!(!heard.is_empty() && !heard.contains("creel."), "{heard}");
    }
    let plain = Cluster::start("");
    stdout(plain.creel(&["nodes", "--url", &plain.rm.url.replace("127.0.0.1", "localhost")]));
}

#[test]
fn clear_text_beyond_loopback_must_be_asked_for() {
    let mut cluster = Cluster::start("");
    let open = ["--listen=0.0.0.0:0", "--advertise=127.0.0.1"];
    let start = |command: &mut Command| Daemon::try_start(command, cluster.path("tried.log"));
    let node = || {
        let mut node = creel(&cluster.path(""));
        node.args(["node", "--rm", &cluster.urls, "--token-file=rm/node.token", "--data-dir=a"]);
        node
    };
    assert_fails(node().args(open).output().unwrap(), 1, "--plain-http");
    let yarn = ["--listen=127.0.0.1:0", "--yarn-listen=0.0.0.0:0"];
    let private = start(node().args(yarn)).unwrap();
    // The shuffle cannot be encrypted.
    assert!(!cluster.admin.get("/v1/nodes").to_string().contains("mapreduce_shuffle"));
    drop(private);
    assert!(start(node().args(open).arg("--plain-http")).unwrap().url.starts_with("http://"));

    cluster.kill_rm();
    let rm = |flags: &[&str]| {
        let mut rm = creel(&cluster.path(""));
        rm.args(["rm", "--data-dir=rm"]).args(flags);
        rm
    };
    // It has had nodes and users on clear text, so it asks each time.
    for _ in 0..2 {
        assert_fails(rm(&open[..1]).output().unwrap(), 1, "--tls optional");
        assert_fails(rm(&yarn).output().unwrap(), 1, "--tls optional");
        let plain = Daemon::try_start(&mut rm(&[open[0], "--plain-http"]), cluster.path("rm.log"));
        assert!(plain.unwrap().url.starts_with("http://"));
    }

    let private =
        Daemon::try_start(rm(&yarn).arg("--tls=optional"), cluster.path("rm.log")).unwrap();
    let url = private.url.replace("https:", "http:");
    let (address, token) = yarn_access(&Api::new(&url, cluster.admin.token.as_deref()));
    let in_clear_text = Rpc::open(&address, CLIENT_PROTOCOL, Some(&token));
    assert_throws(in_clear_text, "AccessControlException", "hadoop.rpc.protection=privacy");
}

#[test]
fn a_cluster_moves_from_clear_text_to_tls_and_loses_no_container() {
    let mut cluster = Cluster::one_node(4);
    let job = |gate: &str| {
        json!({"max_attempts": 1, "groups": [{"name": "tasks",
        "command": ["sh", "-c", format!("{}; echo kept", cluster.wait_at(gate))]}]})
    };
    for gate in ["early", "late"] {
        cluster.write(&format!("{gate}.json"), &job(gate).to_string());
    }
    let submit =
        |cluster: &Cluster, file| stdout(cluster.creel(&["submit", file])).trim().to_owned();
    let early = submit(&cluster, "early.json");
    until("it runs", || cluster.admin.get("/v1/cluster")["live_containers"] == 2);

    cluster.rm_flags = vec!["--tls=optional".to_owned()];
    cluster.restart_rm();
    cluster.node("a").end(Signal::SIGKILL);
    cluster.add_node("a", &[NODE]);
    assert!(cluster.nodes["a"].url.starts_with("https://"));
    let late = submit(&cluster, "late.json");
    until("both run", || cluster.admin.get("/v1/cluster")["live_containers"] == 4);
    // Its master began on clear text, and stays there.
    cluster.open("early");
    assert_eq!(cluster.ended(&early)["final_status"], "succeeded");
    assert!(cluster.rm.log().contains("127.0.0.1 still connects in clear text"));

    cluster.rm_flags.clear();
    cluster.restart_rm();
    assert_eq!(cluster.admin.send("GET", "/healthz", "").problem(400)["code"], "tls_required");
    cluster.admin.token = Some(cluster.read("rm/admin.token").trim().to_owned());
    cluster.open("late");
    until("it has ended", || {
        json(cluster.creel(&["apps", "--json"]))["items"]
            .as_array()
            .unwrap()
            .iter()
            .all(|app| !app["finished_at"].is_null())
    });
    let apps = json(cluster.creel(&["apps", "--json"]));
    assert_eq!(each(items(&apps["items"]), "final_status"), ["succeeded"; 2]);
    for app in [early, late] {
        assert!(stdout(cluster.creel(&["logs", &app])).contains("kept"));
    }
}

#[test]
fn a_backup_has_the_authority() {
    let mut cluster = secure_cluster();
    let authority = cluster.read("rm/authority.pem");
    stdout(cluster.creel(&["admin", "backup", "backup.db"]));
    cluster.kill_rm();
    fs::remove_dir_all(cluster.path("rm")).unwrap();
    stdout(cluster.creel(&["admin", "restore", "backup.db", "--data-dir=rm"]));
    cluster.rm_flags.clear();
    cluster.restart_rm();
    assert!(cluster.rm.url.starts_with("https://"));
    assert_eq!(cluster.read("rm/authority.pem"), authority);
}

#[test]
#[ignore = "make test-postgres"]
fn failover_keeps_the_authority() {
    let postgres = Postgres::create();
    let database = format!("--database-url={}", postgres.url());
    let mut cluster = Cluster::start_with("", &["--tls=required", &database]);
    cluster.rm_flags = vec![database];
    let standby = cluster.add_standby();
    assert!(standby.url.starts_with("https://"));
    cluster.add_node("a", &[NODE]);
    let issued = json(cluster.creel(&["admin", "token", "create", "--user=alice", "--json"]));
    cluster.kill_rm();
    let mut run = cluster.command(&["run", "--", "echo", "after"]);
    assert_eq!(stdout(run.env("CREEL_TOKEN", text(&issued["token"])).output().unwrap()), "after\n");
    cluster.nodes.clear();
}
