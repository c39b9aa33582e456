//! `creel secret`, and `--secret`.

use std::fs;

use super::{audited, with_input};
use crate::harness::{Api, Cluster, assert_fails, files_under, lines, stdout};

const VALUE: &str = "hf_abc 'é' $HOME";

fn set(cluster: &Cluster, user: &Api, input: &str) {
    let mut command = cluster.command(&["secret", "set", "HF_TOKEN"]);
    stdout(with_input(command.env("CREEL_TOKEN", user.token.as_ref().unwrap()), input.as_bytes()));
}

const SHOW: [&str; 5] = ["run", "--secret=HF_TOKEN", "--", "printenv", "HF_TOKEN"];

#[test]
fn a_secret_reaches_its_owners_tasks_and_no_file_of_either_daemon() {
    let mut cluster = Cluster::start("");
    cluster.add_node("a", &[]);
    let (alice, bob) = (cluster.user("alice"), cluster.user("bob"));
    set(&cluster, &alice, &format!("{VALUE}\r\n"));
    cluster.restart_rm();
    let script = format!(
        "printf %s \"$HF_TOKEN\" >{}; {}",
        cluster.path("seen").display(),
        cluster.wait_at("go")
    );
    let app = cluster.submit_as(&alice, &["--secret=HF_TOKEN"], &script);
    crate::harness::until("it has it", || cluster.read("seen") == VALUE);
    for file in files_under(&cluster.path("")).iter().filter(|it| !it.ends_with("seen")) {
        let bytes = fs::read(file).unwrap_or_default();
        assert!(!bytes.windows(6).any(|it| it == b"hf_abc"), "it is in {file:?}");
    }
    let mut shown = stdout(cluster.creel(&["status", &app, "--json"]));
    for route in ["/v1/events?after=0", "/v1/admin/audit", "/v1/admin/recording"] {
        shown += &cluster.admin.send("GET", route, "").text;
    }
    assert!(shown.contains("HF_TOKEN") && !shown.contains("hf_abc"), "{shown}");
    cluster.open("go");

    assert_fails(cluster.creel_as(&bob, &SHOW), 1, "creel secret set HF_TOKEN");
    bob.send("GET", "/v1/secrets?user=alice", "").problem(403);
    assert!(lines(cluster.creel_as(&alice, &["secret", "list"]))[1].starts_with("HF_TOKEN "));
    stdout(cluster.creel_as(&alice, &["secret", "remove", "HF_TOKEN"]));
    assert_fails(cluster.creel_as(&alice, &SHOW), 1, "HF_TOKEN");
    assert_eq!(
        [audited(&cluster, "secret_set"), audited(&cluster, "secret_removed")],
        [["alice"]; 2]
    );
    assert_fails(cluster.creel(&["secret", "set", "NAME", "value"]), 2, "stdin");
}

#[test]
fn without_its_key_a_secret_is_refused_and_with_it_again_it_works() {
    let mut cluster = Cluster::one_node(1);
    set(&cluster, &cluster.admin, VALUE);
    let key = cluster.read("rm/secrets.key");
    fs::remove_file(cluster.path("rm/secrets.key")).unwrap();
    cluster.restart_rm();
    assert_fails(cluster.creel(&SHOW), 1, "a key that the resource manager lacks");

    // As when it is changed: the new one comes first.
    cluster.write("rm/secrets.key", &format!("{}{key}", cluster.read("rm/secrets.key")));
    assert_eq!(stdout(cluster.creel(&SHOW)), format!("{VALUE}\n"));
}
