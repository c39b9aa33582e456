//! What earlier releases stored, in `tests/fixtures`, which this one must open whole.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::harness::{Cluster, Postgres, creel, each, items, stdout, text, until};

/// A fixture's applications only grow older.
const KEEP_ALL: &str =
    "[retention]\nfinished_apps = \"36500d\"\nevents = \"36500d\"\naudit = \"36500d\"";

/// Whether `now` has all that `then` had. Later releases may add fields, and items to the end of a list.
fn keeps(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            then.iter().all(|(name, then)| now.get(name).is_some_and(|now| keeps(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() >= then.len() && now.iter().zip(then).all(|(now, then)| keeps(now, then))
        }
        _ => now == then,
    }
}

fn opens_whole(fixture: &Path, postgres: Option<&Postgres>) {
    let directory = tempfile::tempdir().unwrap();
    stdout(
        Command::new("cp").arg("-R").arg(fixture.join(".")).arg(directory.path()).output().unwrap(),
    );
    let flag = postgres.map(|it| format!("--database-url={}", it.url()));
    if let Some(flag) = &flag {
        let moving = ["admin", "move-database", "--data-dir=rm", flag];
        stdout(creel(directory.path()).args(moving).output().unwrap());
    }
    let token = fs::read_to_string(fixture.join("rm/admin.token")).unwrap();
    let mut cluster = Cluster::start_in(directory, KEEP_ALL, flag.as_deref().as_slice());
    assert_eq!(cluster.admin.token.as_deref(), Some(token.trim()));
    let then: Value = serde_json::from_str(&cluster.read("replies.json")).unwrap();
    assert!(then.as_object().unwrap().len() >= 7);
    for (path, then) in then.as_object().unwrap() {
        let now = cluster.admin.get(path);
        assert!(keeps(&now, then), "{path} was\n{then}\nand is\n{now}");
    }

    // Its container ended while both daemons were down, so only the node's directory knows how.
    cluster.add_node("a", &["--resources=cpu:4;memory:8GiB"]);
    let app = cluster.admin.get("/v1/apps?name=unreported")["items"][0].clone();
    let containers =
        || cluster.admin.get(&format!("/v1/apps/{}/containers", text(&app["id"])))["items"].clone();
    until("the exit is reported", || containers()[0]["exit_code"] == 7);
    assert_eq!(each(items(&containers()), "reason"), ["exited"]);
    assert_eq!(cluster.admin.logs(&containers()[0], ""), "before the upgrade\n");
    assert_eq!(cluster.admin.get("/v1/nodes/a")["labels"]["disk"], "ssd");
    assert_eq!(stdout(cluster.creel(&["run", "--", "echo", "after"])).trim(), "after");
    cluster.assert_consistent();
}

fn each_fixture(open: impl Fn(&Path)) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    let fixtures = Vec::from_iter(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()));
    assert!(!fixtures.is_empty());
    fixtures.iter().for_each(|fixture| open(fixture));
}

#[test]
fn every_stored_fixture_opens_whole() {
    each_fixture(|fixture| opens_whole(fixture, None));
}

#[test]
#[ignore = "make test-postgres"]
fn every_stored_fixture_moves_to_postgresql_whole() {
    each_fixture(|fixture| opens_whole(fixture, Some(&Postgres::create())));
}
