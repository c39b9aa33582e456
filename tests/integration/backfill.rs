//! Backfill and start estimates with real processes, and `creel replay` on batch logs.

use std::fs;
use std::process::Output;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Cluster, Master, assert_fails, creel, json, millis, stdout, text};

#[test]
fn a_short_job_runs_in_the_room_that_a_gang_waits_for_and_both_sides_are_told_when() {
    let cluster = Cluster::with_nodes("[scheduler]\nreserve_after = \"0s\"", &[("a", "r1")], 2);
    let ask = |count: u32, timeout: &str| {
        let launch = json!({"command": ["sh", "-c", cluster.wait_at("end")], "timeout": timeout});
        json!({"id": "x", "count": count, "gang": "g", "launch": launch})
    };
    let [mut first, mut large, mut long] = [(); 3].map(|()| cluster.master());
    first.ask(ask(1, "1h"));
    first.until("it starts", |it| it.started.len() == 1);
    large.ask(ask(2, "1s"));
    long.ask(ask(1, "2h"));
    let request = |master: &Master| master.get("/requests/x");
    assert_eq!([&large, &long].map(|it| request(it)["reason"].clone()), ["reserving", "gang_busy"]);
    let started = millis(&first.get("/containers")["items"][0]["started_at"]);
    assert_eq!(millis(&request(&large)["expected_start"]), started + 3_600_000);
    assert_eq!(
        [&large, &long].map(|it| request(it)["expected_start_is_guess"].clone()),
        [false, true]
    );

    assert!(stdout(cluster.creel(&["why", &large.id])).contains("Expected start:"));
    assert!(stdout(cluster.creel(&["status", &long.id])).contains(" (a guess)"));
    let dry_run =
        |timeout| stdout(cluster.creel(&["run", "--dry-run", "--timeout", timeout, "true"]));
    assert!(dry_run("3h").contains("Expected start:") && dry_run("1m").contains("1 of 1 task"));
    assert_eq!(stdout(cluster.creel(&["run", "--timeout", "1m", "echo", "ahead"])), "ahead\n");

    let waiting = json(cluster.creel(&["why", "--json", &large.id]));
    assert_eq!(text(&waiting["requests"][0]["reason"]), "reserving");
    cluster.open("end");
    large.until("it is granted", |it| it.allocated.len() == 2);
    cluster.assert_consistent();
}

#[test]
fn how_long_a_users_work_took_outlasts_a_restart() {
    let mut cluster = Cluster::with_nodes("[scheduler]\nreserve_for = \"30d\"", &[("a", "r1")], 1);
    stdout(cluster.creel(&["run", "true"]));
    cluster.restart_rm();
    let mut master = cluster.master();
    master.ask(json!({"id": "x", "count": 2}));
    master.until("one is granted", |it| it.allocated.len() == 1);
    let request = master.get("/requests/x");
    let wait = millis(&request["expected_start"]) - millis(&request["waiting_since"]);
    assert!(wait < 24 * 3_600_000, "{request}");
}

fn replay(log: impl AsRef<[u8]>, flags: &[&str]) -> Output {
    let home = TempDir::new().unwrap();
    fs::write(home.path().join("log.swf"), log).unwrap();
    creel(home.path()).args(["replay", "--swf", "log.swf"]).args(flags).output().unwrap()
}

/// Each job is its time of submission, its run time, its nodes and its limit.
fn log(jobs: &[[i64; 4]]) -> String {
    let line = |[at, run, nodes, limit]: &[i64; 4]| {
        format!("1 {at} 0 {run} {nodes} -1 -1 {nodes} {limit} -1 1 7 7 -1 -1 -1 -1 -1\n")
    };
    "; Computer: a test\n".to_owned() + &String::from_iter(jobs.iter().map(line))
}

#[test]
fn a_batch_log_gives_its_waits_however_it_was_saved() {
    // The second waits 900 s for the first, and the third runs beside the first meanwhile.
    let jobs = log(&[
        [0, 1000, 1, 1000],
        [100, 100, 2, 100],
        [200, 9999, 1, 800],
        [0, -1, 1, 5],
        [0, 5, 3, 5],
    ]);
    let expected = json!({
        "jobs": 3, "mean_wait_s": 300.0, "max_wait_s": 900.0, "bounded_slowdown": 4.0, "use": 2000.0 / 2200.0
    });
    let utf_16 = [0xfeff].into_iter().chain(jobs.encode_utf16()).flat_map(u16::to_le_bytes);
    let untidy = jobs.replace('\n', " \r\n\r\n").replace(" 1000 ", "\t1000.00\t");
    let old_mac = jobs.replace('\n', "\r");
    for file in [jobs.clone().into(), utf_16.collect(), untidy.into_bytes(), old_mac.into()] {
        let output = replay(file, &["--nodes", "2", "--json"]);
        assert_eq!(
            String::from_utf8_lossy(&output.stderr),
            "creel: left out 1 job with no run time or no size\ncreel: left out 1 job of more than 2 nodes\n"
        );
        assert_eq!(json(output), expected);
    }
    let faster = json(replay(&jobs, &["--nodes", "2", "--load", "2", "--json"]));
    assert_eq!(faster["max_wait_s"], 950.0);
    assert!(stdout(replay(&jobs, &["--nodes", "2"])).contains("15m"));
}

#[test]
fn a_log_that_cannot_be_played_is_refused_with_the_cause() {
    let good = log(&[[0, 10, 1, -1]]);
    assert_eq!(json(replay(&good, &["--nodes", "1", "--json"]))["jobs"], 1);
    for (file, cause) in [
        (good.replace(' ', ","), "log.swf, line 2: a job has 18 numbers with spaces between"),
        (good.replace(" 10 ", " 0:10 "), "log.swf, line 2: field 4, the run time, is \"0:10\""),
        (good.replace(" 10 ", " NaN "), "which is not a number"),
        (log(&[]), "log.swf has no job to play"),
    ] {
        assert_fails(replay(file, &["--nodes", "1"]), 1, cause);
    }
    assert_fails(replay(&good, &["--nodes", "1", "--load", "0"]), 2, "give a number from");
}

#[test]
#[ignore = "make test-data"]
fn real_data_jobs_wait_less_than_under_easy_backfilling() {
    let whole = fs::read_to_string(crate::real_data::in_data("batch/KTH-SP2.swf")).unwrap();
    let jobs = whole.lines().filter(|line| !line.starts_with(';')).take(3000);
    let report: Value =
        json(replay(Vec::from_iter(jobs).join("\n"), &["--nodes", "100", "--json"]));
    // On these jobs, EASY backfilling gives 7,800 s and first come, first served 83,000 s.
    assert!(report["mean_wait_s"].as_f64().unwrap() < 7800.0, "{report}");
}
