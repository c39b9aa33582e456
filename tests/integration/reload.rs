//! A configuration file that was cut short, met by a reload, a SIGHUP, a restart and a failover.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{
    Api, Cluster, Daemon, Master, Postgres, assert_fails, creel, each, items, lines, start_dev,
    stdout, text, until,
};

const CUT: &str = "[queues.payroll]\nweight = 2\n";
const WHOLE: &str = "[queues.payroll]\nweight = 2\nsubmit = [\"alice\"]\n";

fn may_submit(user: &Api) -> bool {
    let status = user.send("POST", "/v1/apps", json!({"name": "x", "queue": "payroll"})).status;
    assert!([201, 403].contains(&status), "{status}");
    status == 201
}

/// Who made each, and its detail.
fn reloads(admin: &Api) -> Vec<String> {
    let log = admin.get("/v1/admin/audit?action=config_reloaded");
    let entries = items(&log["items"]);
    let pairs = each(entries, "user").into_iter().zip(each(entries, "detail"));
    pairs.map(|(user, detail)| format!("{user}: {detail}")).collect()
}

#[test]
fn a_reload_that_drops_an_access_list_or_every_queue_must_be_confirmed() {
    let mut cluster = Cluster::start(WHOLE);
    let bob = cluster.user("bob");
    for (file, lost) in
        [("", "drop every queue, queues.payroll.submit;"), (CUT, "drop queues.payroll.submit;")]
    {
        cluster.write("creel.toml", file);
        assert_fails(cluster.creel(&["admin", "reload"]), 1, lost);
        cluster.rm.signal(Signal::SIGHUP);
        until("it says why", || cluster.rm.log().contains(lost));
        assert!(!may_submit(&bob));
    }
    stdout(cluster.creel(&["admin", "reload", "--force"]));
    assert!(may_submit(&bob));
    cluster.restart_rm();
    assert_eq!(reloads(&cluster.admin), ["admin: this drops queues.payroll.submit"]);
}

#[test]
fn a_dry_run_shows_what_the_reload_then_does_and_changes_nothing() {
    let cluster = Cluster::with_nodes(&format!("{WHOLE}[queues.other]"), &[("a", "r1")], 8);
    let _masters = ["payroll", "other"].map(|queue| {
        let mut master = Master::submit(&cluster.admin, json!({"name": "x", "queue": queue}));
        master.ask(json!([{"id": "x", "count": 8}]));
        master
    });
    cluster.write("creel.toml", "[queues.payroll]\nweight = 2\nmax = { cpu = 2 }\n[queues.other]");
    let before = cluster.admin.get("/v1/queues");
    let shown = lines(cluster.creel(&["admin", "reload", "--dry-run"]));
    assert_eq!(shown[0], "a reload would change 2 settings; nothing has been changed");
    assert_eq!(shown[3..5], ["queues.payroll.max.cpu - 2", r#"queues.payroll.submit ["alice"] -"#]);
    assert_eq!(shown.last().unwrap(), "queues.payroll.submit");
    let preview = cluster.admin.post("/v1/admin/reload/dry-run", json!({}));
    assert_eq!((cluster.admin.get("/v1/queues"), reloads(&cluster.admin).len()), (before, 0));

    stdout(cluster.creel(&["admin", "reload", "--force"]));
    assert_eq!(each(items(&preview["queues"]), "path"), ["other", "payroll"]);
    assert_eq!(preview["queues"][0]["after"]["fair_share"]["cpu"], 6);
    for change in items(&preview["queues"]) {
        let queue = cluster.admin.get(&format!("/v1/queues/{}", text(&change["path"])));
        for share in ["guaranteed", "max", "fair_share"] {
            assert_eq!(change["after"][share], queue[share], "{change}");
        }
    }
    cluster.write("creel.toml", "[queues.payroll]\nwieght = 2");
    assert_fails(cluster.creel(&["admin", "reload", "--dry-run"]), 1, "wieght");
}

#[test]
fn sighup_reloads_the_file_and_ends_no_resource_manager_that_has_none() {
    let mut cluster = Cluster::start(CUT);
    let bob = cluster.user("bob");
    cluster.write("creel.toml", WHOLE);
    cluster.rm.signal(Signal::SIGHUP);
    until("it is in force", || !may_submit(&bob));
    assert_eq!(reloads(&cluster.admin), ["(resource manager): on SIGHUP"]);

    let home = tempfile::tempdir().unwrap();
    let (mut dev, admin) = start_dev(home.path());
    dev.signal(Signal::SIGHUP);
    until("it says why", || dev.log().contains("started without --config"));
    assert_eq!(items(&admin.get("/v1/nodes")["items"]).len(), 4);
}

#[test]
fn no_routine_signal_ends_either_daemon() {
    let mut cluster = Cluster::one_node(1);
    for signal in [Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGXFSZ] {
        cluster.rm.signal(signal);
        cluster.node("a").signal(signal);
    }
    assert_eq!(stdout(cluster.creel(&["run", "--", "echo", "up"])), "up\n");
}

#[test]
fn a_start_that_drops_an_access_list_must_name_the_very_file() {
    let mut cluster = Cluster::start(WHOLE);
    let bob = cluster.user("bob");
    cluster.kill_rm();
    let refusal = |cluster: &Cluster, flags: &[&str]| {
        let mut rm = creel(&cluster.path(""));
        rm.args(["rm", "--data-dir=rm", "--listen=127.0.0.1:0"]).args(flags);
        let log = Daemon::try_start(&mut rm, cluster.path("refused.log")).err().unwrap();
        log.lines().last().unwrap().to_owned()
    };
    assert!(refusal(&cluster, &[]).contains("without --config would drop every queue"));
    cluster.write("creel.toml", CUT);
    let said = refusal(&cluster, &["--config=creel.toml"]);
    assert!(said.contains("would drop queues.payroll.submit;"), "{said}");
    let flag = format!("--accept-config={}", said.rsplit(' ').next().unwrap());

    cluster.write("creel.toml", "");
    assert!(refusal(&cluster, &["--config=creel.toml", &flag]).contains("would drop every queue"));
    cluster.write("creel.toml", CUT);
    cluster.rm_flags = vec![flag];
    cluster.restart_rm();
    assert!(may_submit(&bob));
    assert_eq!(reloads(&cluster.admin), ["(resource manager): this drops queues.payroll.submit"]);
}

#[test]
#[ignore = "make test-postgres"]
fn a_standby_whose_file_is_cut_broken_or_stale_leads_with_the_last_leaders() {
    let stale = WHOLE.replace("\"alice\"", "\"alice\", \"bob\"");
    for own_file in [CUT, "[queues", &stale] {
        let postgres = Postgres::create();
        let mut cluster = Cluster::start_with(&stale, &["--database-url", &postgres.url()]);
        let (mut standby, users) =
            (cluster.add_standby(), ["alice", "bob"].map(|it| cluster.user(it)));
        cluster.write("creel.toml", WHOLE);
        stdout(cluster.creel(&["admin", "reload"]));
        cluster.write("creel.toml", own_file);
        standby.signal(Signal::SIGHUP);
        until("it has had the signal", || standby.log().contains("SIGHUP"));
        cluster.rm.end(Signal::SIGTERM);
        until("it leads", || Api::new(&standby.url, None).send("GET", "/readyz", "").status == 200);
        let admitted = users.map(|it| may_submit(&Api::new(&standby.url, it.token.as_deref())));
        assert_eq!(admitted, [true, false], "{own_file}");
    }
}
