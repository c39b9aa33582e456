//! TLS with an operator's own certificates, on both daemons and in the client.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;

use crate::harness::{Api, Cluster, Daemon, assert_fails, creel, stdout, text, until};

/// Writes NAME-ca.pem, and NAME.pem and NAME.key for `host`, as an editor on Windows would save them.
fn issue(folder: &Path, name: &str, host: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, name);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let own =
        CertificateParams::new([host.to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
    for (ending, pem) in
        [("-ca.pem", authority.pem()), (".pem", own.pem()), (".key", key.serialize_pem())]
    {
        let saved = format!("\u{feff}{}", pem.replace('\n', "\r\n"));
        let file = folder.join(format!("{name}{ending}"));
        fs::write(&file, saved).unwrap();
        fs::set_permissions(file, PermissionsExt::from_mode(0o600)).unwrap();
    }
}

const OWN: [&str; 3] = ["--tls-cert=own.pem", "--tls-key=own.key", "--ca-file=own-ca.pem"];

fn secure_cluster() -> Cluster {
    let directory = tempfile::tempdir().unwrap();
    issue(directory.path(), "own", "127.0.0.1");
    issue(directory.path(), "other", "127.0.0.1");
    Cluster::start_in(directory, "", &OWN)
}

#[test]
fn a_job_runs_and_its_logs_come_back_with_tls_on_every_hop() {
    let mut cluster = secure_cluster();
    cluster.add_node_with_default_account(
        "a",
        &[&OWN[..], &["--resources=cpu:4;memory:8GiB"]].concat(),
    );
    assert!(
        cluster.rm.url.starts_with("https://") && cluster.nodes["a"].url.starts_with("https://")
    );
    let job = json!({"groups": [{"name": "tasks", "command": ["echo", "in private"]}]});
    cluster.write("job.json", &job.to_string());
    let mut submit = cluster.command(&["submit", "--follow", "job.json"]);
    assert!(
        stdout(submit.env("CREEL_CA_FILE", "own-ca.pem").output().unwrap()).contains("in private")
    );
}

#[test]
fn whoever_does_not_trust_a_certificate_gets_no_further() {
    let mut cluster = secure_cluster();
    assert_fails(cluster.creel(&["nodes"]), 1, "--ca-file");
    assert_fails(
        cluster.creel(&["nodes", "--ca-file=other-ca.pem"]),
        1,
        "invalid peer certificate",
    );
    let by_name = cluster.rm.url.replace("127.0.0.1", "localhost");
    assert_fails(cluster.creel(&["nodes", OWN[2], "--url", &by_name]), 1, "not valid for name");
    let plain = Api::new(&cluster.rm.url.replace("https", "http"), None);
    assert_eq!(plain.send("GET", "/healthz", "").problem(400)["code"], "tls_required");

    cluster.add_node("doubter", &["--ca-file=other-ca.pem"]);
    until("it says why", || cluster.read("doubter.log").contains("invalid peer certificate"));
    cluster.add_node("stranger", &["--tls-cert=other.pem", "--tls-key=other.key", OWN[2]]);
    let json = |arguments: &[&str]| {
        crate::harness::json(cluster.command(arguments).args([OWN[2], "--json"]).output().unwrap())
    };
    let nodes = json(&["nodes"]);
    assert_eq!(crate::harness::each(crate::harness::items(&nodes["items"]), "name"), ["stranger"]);
    // While it runs, since the node itself sends the logs of one that has ended.
    let script = format!("echo unseen; {}", cluster.wait_at("never"));
    let app = crate::harness::json(
        cluster.creel(&["submit", OWN[2], "--json", "--", "sh", "-c", &script]),
    );
    until("its log is refused", || {
        let logs = cluster.creel(&["logs", OWN[2], text(&app["id"])]);
        assert!(logs.stdout.is_empty(), "{logs:?}");
        String::from_utf8_lossy(&logs.stderr).contains("invalid peer certificate")
    });
}

#[test]
fn a_mistake_in_setting_up_tls_is_reported_with_its_cure() {
    let directory = tempfile::tempdir().unwrap();
    let mut authority = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let (key, key_file) = (KeyPair::generate().unwrap(), directory.path().join("ca.key"));
    fs::write(directory.path().join("ca.pem"), authority.self_signed(&key).unwrap().pem()).unwrap();
    fs::write(&key_file, key.serialize_pem()).unwrap();
    fs::set_permissions(key_file, PermissionsExt::from_mode(0o600)).unwrap();
    let cluster = Cluster::start_in(directory, "", &["--tls-cert=ca.pem", "--tls-key=ca.key"]);
    assert_fails(cluster.creel(&["nodes", "--ca-file=ca.pem"]), 1, "not the authority's own");

    let plain = Cluster::start_in(tempfile::tempdir().unwrap(), "", &[]);
    let url = plain.rm.url.replace("http", "https");
    assert_fails(plain.creel(&["nodes", "--url", &url]), 1, "it does not speak TLS");
}

#[test]
fn files_that_cannot_serve_are_named() {
    let home = tempfile::tempdir().unwrap();
    issue(home.path(), "own", "127.0.0.1");
    issue(home.path(), "other", "127.0.0.1");
    let rm = |flags: &[&str]| {
        let mut command = creel(home.path());
        command.args(["rm", "--data-dir", "rm"]).args(flags);
        command
    };
    for (flags, code, message) in [
        (&[OWN[0]][..], 2, "--tls-key"),
        (&[OWN[0], "--tls-key=other.key"], 1, "other.key cannot serve as the key"),
        (&["--tls-cert=own.key", "--tls-key=own.pem"], 1, "own.key has no BEGIN CERTIFICATE"),
        (&[OWN[0], "--tls-key=own.pem"], 1, "own.pem has no whole PEM private key"),
        (&["--ca-file=missing.pem"], 1, "missing.pem"),
        (&["--ca-file=own.key"], 1, "no BEGIN CERTIFICATE"),
        (&[OWN[0], OWN[1], "--advertise=http://rm:1"], 1, "https://"),
    ] {
        assert_fails(rm(flags).output().unwrap(), code, message);
    }
    fs::set_permissions(home.path().join("own.key"), PermissionsExt::from_mode(0o644)).unwrap();
    assert_fails(rm(&OWN).output().unwrap(), 1, "chmod 600 own.key");
}

#[test]
fn an_open_node_with_no_certificate_gets_one_from_the_resource_manager() {
    let mut cluster = secure_cluster();
    let mut node = creel(&cluster.path(""));
    node.args([
        "node",
        "--rm",
        &cluster.urls,
        "--token-file=rm/node.token",
        "--data-dir=a",
        OWN[2],
    ]);
    node.args(["--listen=0.0.0.0:0", "--advertise=127.0.0.1", "--stop-containers-on-exit"]);
    fs::set_permissions(cluster.path(""), PermissionsExt::from_mode(0o755)).unwrap();
    let node = Daemon::try_start(&mut node, cluster.path("a.log")).unwrap();
    assert!(node.url.starts_with("https://"));
    cluster.nodes.insert("a".to_owned(), node);
    assert_eq!(stdout(cluster.creel(&["run", OWN[2], "--", "echo", "signed"])), "signed\n");
}
