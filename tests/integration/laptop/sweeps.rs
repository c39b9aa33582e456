//! `--param`, `--params` and `--max-running`.

use super::write;
use crate::harness::{Cluster, assert_fails, lines, stdout, until};

/// What the tasks printed, in order of that.
fn printed(cluster: &Cluster, app: &str) -> Vec<String> {
    stdout(cluster.creel(&["wait", app]));
    let mut all = lines(cluster.creel(&["logs", app, "--stream=stdout"]));
    all.sort();
    all
}

#[test]
fn a_product_runs_at_its_pace_and_status_shows_each_task() {
    let cluster = Cluster::one_node(8);
    let script = format!("echo @param.lr@ $CREEL_PARAM_SEED; {}", cluster.wait_at("go"));
    let app =
        cluster.submit(&["--param=lr=0.10,1e-3", "--param=seed=1..3", "--max-running=2"], &script);
    let rows = |state: &str| {
        let status = lines(cluster.creel(&["status", &app]));
        Vec::from_iter(status.into_iter().filter(|row| row.contains("lr=") && row.contains(state)))
    };
    until("two run", || rows(" running ").len() == 2);
    assert_eq!(rows(" waiting").len(), 4);
    cluster.open("go");
    let all = ["0.10 1", "0.10 2", "0.10 3", "1e-3 1", "1e-3 2", "1e-3 3"];
    assert_eq!(printed(&cluster, &app), all);
    let ended = rows("lr=1e-3 seed=3");
    assert!(ended[0].contains(" completed ") && ended[0].contains("MiB exited"), "{ended:?}");
}

#[test]
fn rows_come_from_a_spreadsheets_file_by_flag_or_job_file_and_stay_text() {
    let cluster = Cluster::one_node(2);
    write(
        &cluster,
        "job/rows.csv",
        "\u{feff}city;note\r\nZürich;\"a;b\"\r\nOslo;$(date) @param.city@\r\n\r\n",
    );
    let expected = ["Oslo $(date) @param.city@", "Zürich a;b"];
    let words = ["submit", "--params=job/rows.csv", "--", "echo", "@param.city@", "@param.note@"];
    assert_eq!(printed(&cluster, stdout(cluster.creel(&words)).trim()), expected);
    let job = "[[groups]]\nname = 't'\nparams_file = 'rows.csv'\ncommand = ['echo', '@param.city@', '@param.note@']";
    write(&cluster, "job/job.toml", job);
    assert_eq!(
        printed(&cluster, stdout(cluster.creel(&["submit", "job/job.toml"])).trim()),
        expected
    );

    write(&cluster, "short.csv", "a,b\n1,2\n3\n");
    assert_fails(cluster.creel(&["submit", "--params=short.csv", "--", "true"]), 2, "line 3");
    assert_fails(
        cluster.creel(&["submit", "--param=a=1", "--", "echo", "@param.b@"]),
        2,
        "no parameter b",
    );
}

#[test]
fn a_sweep_of_100_000_tasks_starts_with_its_first() {
    let cluster = Cluster::one_node(1);
    let script = format!("echo @param.a@ @param.b@; {}", cluster.wait_at("never"));
    let app = cluster.submit(&["--param=a=1..100", "--param=b=1..1000"], &script);
    let task = cluster.running_task(&app);
    until("it prints", || stdout(cluster.creel(&["logs", &task])) == "1 1\n");
    assert!(stdout(cluster.creel(&["status", &app])).lines().count() < 200);
    assert_eq!(cluster.admin.get(&format!("/v1/apps/{app}"))["tasks"]["total"], 100_000);
}
