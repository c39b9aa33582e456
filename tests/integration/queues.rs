//! Queues as admins and users meet them: access, figures, reasons, and reloading.

use nix::unistd::{Group, Uid, User};
use serde_json::{Value, json};

use crate::harness::{
    Api, Cluster, Daemon, Master, assert_fails, creel, each, items, json, lines, stdout, text,
};

const TEAMS: &str = r#"
[groups]
analysts = ["carol"]

[queues.prod]
weight = 3
guaranteed = "50%"
admins = ["bob"]
max_app_weight = 4

[queues."prod.etl"]
submit = ["alice", "@analysts"]

[queues.dev]
max = { cpu = 3 }

[[queue_rules]]
users = ["@analysts"]
queue = "etl"
"#;

fn wanting(api: &Api, queue: &str, count: u32) -> Master {
    let mut master = Master::submit(api, json!({"name": "test", "queue": queue}));
    master.ask(json!({"id": "x", "count": count}));
    master
}

#[test]
fn queues_show_their_shares_and_who_is_asking() {
    let mut cluster = Cluster::start(TEAMS);
    let (alice, dave) = (cluster.user("alice"), cluster.user("dave"));
    let (etl, mut dev) = (wanting(&alice, "etl", 100), wanting(&dave, "dev", 10));
    cluster.add_node("a", &["--resources", "cpu:8;memory:16GiB"]);
    let prod = cluster.admin.get("/v1/queues/root.prod");
    let cpus = ["allocated", "pending", "guaranteed", "fair_share", "max"]
        .map(|figure| prod[figure]["cpu"].clone());
    assert_eq!(
        (cpus, &prod["weight"], &prod["asking"][0]["id"]),
        ([6, 94, 4, 6, 8].map(Value::from), &json!(3), &json!(etl.id))
    );
    assert_eq!(
        (
            items(&dave.get("/v1/queues/prod")["asking"]).len(),
            each(items(&cluster.user("bob").get("/v1/queues/etl")["users"]), "user")
        ),
        (0, vec!["alice"])
    );

    let shown = lines(cluster.creel(&["queues"]));
    for line in [
        "QUEUE STATE APPS WEIGHT RESOURCE USED PENDING GUARANTEED FAIR SHARE MAX",
        "dev running 1 1 cpu 2 8 - 2 3",
        "prod running 1 3 cpu 6 94 4 6 8",
        &format!("{} prod.etl alice 94 cpu 94, memory 47GiB", etl.id),
    ] {
        assert!(shown.iter().any(|shown| shown == line), "{line} in {shown:#?}");
    }

    cluster.admin.send("DELETE", &etl.path(""), "").json();
    dev.until("it reaches its maximum", |master| master.allocated.len() == 3);
    assert_eq!(dev.allocate(json!({}))["headroom"]["cpu"], 0);
    let why = lines(cluster.creel(&["why", &dev.id]));
    let expected = [
        "Reason: queue_max: the limit for queue dev is cpu 3; 3 is in use, and this needs 1 more (queues.dev.max)",
        "Setting: queues.dev.max",
        &format!("Held by: {} (test, dave: cpu 3, memory 1.5GiB)", dev.id),
        "Nodes: 1 in all: 1 with room",
    ];
    assert!(why[5].starts_with("Expected start: ") && why[5].ends_with("(a guess)"), "{why:#?}");
    assert_eq!([&why[4..5], &why[6..]].concat(), expected);
    cluster.assert_consistent();
}

#[test]
fn explain_and_the_dry_run_tell_busy_from_too_large() {
    let cluster = Cluster::with_nodes("", &[("a", "r1"), ("b", "r2")], 2);
    let mut master = cluster.master();
    master.occupy("a", 2);
    master.ask(json!([{"id": "huge", "resources": {"cpu": 3}}, {"id": "near", "nodes": ["a"], "locality_wait": "1h"}]));
    let first = master.get("/explain?limit=1");
    let huge = &first["requests"][0];
    assert_eq!(
        (&huge["reason"], &huge["nodes"]),
        (&json!("fits_no_node"), &json!({"total": 2, "removed": {"too_small": 2}, "available": 0}))
    );
    let near = &master.get(&format!("/explain?after={}", text(&first["next"])))["requests"][0];
    assert_eq!(
        (&near["reason"], &near["nodes"]["removed"], near["widens_at"].is_string()),
        (&json!("locality_wait"), &json!({"locality": 1, "busy": 1}), true)
    );

    let trial = cluster.admin.post("/v1/explain", json!({"count": 3}));
    assert_eq!(
        (each(items(&trial["placements"]), "node"), &trial["reason"]),
        (vec!["b", "b"], &json!("busy"))
    );
    assert!(
        lines(cluster.creel(&["run", "--dry-run", "-n", "3", "--gang"]))
            .contains(&"Would start: 0 of 3 tasks".to_owned())
    );
    assert_eq!(
        (
            items(&cluster.admin.get("/v1/apps")["items"]).len(),
            &cluster.admin.get("/v1/nodes/b")["live_containers"]
        ),
        (1, &json!(0))
    );
}

#[test]
fn a_queues_admin_manages_its_applications_and_no_others() {
    let mut cluster = Cluster::start(TEAMS);
    let [alice, bob] = ["alice", "bob"].map(|name| cluster.user(name));
    assert_eq!(
        bob.send("POST", "/v1/apps", json!({"name": "x", "queue": "etl"})).problem(403)["field"],
        "queue"
    );
    alice.send("POST", "/v1/apps", json!({"name": "x", "queue": "etl", "weight": 5})).problem(422);
    let (etl, dev) = (
        Master::submit(&alice, json!({"name": "etl", "queue": "etl", "weight": 2})),
        wanting(&alice, "dev", 1),
    );
    assert_eq!(etl.api.post(&etl.path("/register"), json!({"weight": 4}))["weight"], 4);
    assert_eq!(each(items(&bob.get("/v1/apps")["items"]), "name"), ["etl"]);

    alice.send("PATCH", &etl.path(""), json!({"weight": 3})).problem(403);
    bob.send("PATCH", &dev.path(""), json!({"priority": 1})).problem(403);
    bob.send("POST", &etl.path("/allocate"), "{}").problem(403);
    let as_bob = |arguments: &[&str]| {
        cluster.command(arguments).env("CREEL_TOKEN", bob.token.as_ref().unwrap()).output().unwrap()
    };
    assert_eq!(
        stdout(as_bob(&["admin", "weight", &etl.id, "7.5"])),
        format!("{} is in queue prod.etl, with weight 7.5 and priority 0\n", etl.id)
    );
    stdout(cluster.creel(&["admin", "priority", &dev.id, "-2"]));
    alice.send("PATCH", &dev.path(""), json!({"queue": "etl"})).json();

    cluster.restart_rm();
    let registered = etl.api.post(&etl.path("/register"), json!({"weight": 1}));
    assert_eq!(
        (&registered["weight"], &registered["warnings"][0]["code"]),
        (&json!(7.5), &json!("weight_pinned"))
    );
    let killed = bob.send("DELETE", &dev.path(""), "").json();
    assert_eq!(
        (&killed["queue"], &killed["priority"], &killed["diagnostics"]),
        (&json!("prod.etl"), &json!(-2), &json!("killed by bob"))
    );
    bob.send("PATCH", &dev.path(""), json!({"priority": 1})).problem(409);
}

#[test]
fn a_gateway_submits_for_the_users_that_it_may_act_for() {
    let mut cluster = Cluster::start(TEAMS);
    let token = stdout(cluster.creel(&[
        "admin",
        "token",
        "create",
        "--user",
        "notebooks",
        "--may-act-for",
        "@analysts,dave",
    ]));
    cluster.restart_rm();
    let gateway = cluster.admin.with_token(Some(token.trim()));
    let for_carol = Master::submit(&gateway, json!({"name": "hers", "on_behalf_of": "carol"}));
    for api in [&gateway, &cluster.user("carol")] {
        let listed = &api.get("/v1/apps")["items"][0];
        assert_eq!(
            ["user", "submitted_by", "queue"].map(|field| text(&listed[field])),
            ["carol", "notebooks", "prod.etl"]
        );
        api.get(&for_carol.path(""));
    }
    // A later token of the same gateway has only the rights that it names.
    cluster.user("notebooks").send("POST", &for_carol.path("/allocate"), "{}").problem(403);
    for (api, user, field) in [
        (&gateway, "alice", "on_behalf_of"),
        (&cluster.user("dave"), "carol", "on_behalf_of"),
        (&gateway, "dave", "queue"),
        (&cluster.admin, "dave", "queue"),
    ] {
        assert_eq!(
            api.send(
                "POST",
                "/v1/apps",
                json!({"name": "x", "queue": "etl", "on_behalf_of": user})
            )
            .problem(403)["field"],
            field
        );
    }
}

#[test]
fn a_list_may_name_a_group_of_the_system() {
    let account = User::from_uid(Uid::effective()).unwrap().unwrap();
    let group = Group::from_gid(account.gid).unwrap().unwrap().name;
    let cluster = Cluster::start(&format!("[queues.default]\nsubmit = ['@{group}']"));
    let status =
        |user: &str| cluster.user(user).send("POST", "/v1/apps", json!({"name": "x"})).status;
    assert_eq!([status(&account.name), status("no-such-account")], [201, 403]);
}

#[test]
fn check_reload_and_start_refuse_the_same_file_and_a_refused_reload_changes_nothing() {
    let cluster = Cluster::with_nodes(TEAMS, &[("a", "r1")], 8);
    let mut dev = wanting(&cluster.admin, "dev", 5);
    let before = cluster.admin.get("/v1/queues");
    cluster.write("creel.toml", &TEAMS.replace("max = { cpu = 3 }", "guaranteed = \"60%\""));
    let cause = "creel.toml, line 7, column 14: queues.prod.guaranteed: with this, the guarantees at the top add up to 110%, which is over 100%";
    assert_fails(cluster.creel(&["config", "check", "creel.toml"]), 1, cause);
    assert_fails(cluster.creel(&["admin", "reload"]), 1, cause);
    let mut second = creel(&cluster.path(""));
    second.args(["rm", "--data-dir", "other", "--config", "creel.toml", "--listen", "127.0.0.1:0"]);
    assert!(
        Daemon::try_start(&mut second, cluster.path("other.log")).err().unwrap().contains(cause)
    );
    assert_eq!(cluster.admin.get("/v1/queues"), before);

    cluster.write(
        "creel.toml",
        &TEAMS.replace("cpu = 3", "cpu = 4").replace("[\"carol\"]", "[\"erin\"]"),
    );
    assert_eq!(json(cluster.creel(&["admin", "reload", "--json"])), json!({"warnings": []}));
    dev.until("the new maximum holds", |master| master.allocated.len() == 4);
    assert_eq!(cluster.user("erin").post("/v1/apps", json!({"name": "x"}))["queue"], "prod.etl");

    cluster.write("creel.toml", &format!("[timeouts]\nam = \"200ms\"\n{TEAMS}"));
    stdout(cluster.creel(&["admin", "reload"]));
    assert!(text(&cluster.ended(&dev.id)["diagnostics"]).contains("200ms"));
}

#[test]
fn a_restart_over_removed_split_or_smaller_queues_keeps_their_work_and_reports_it() {
    let mut cluster =
        Cluster::with_nodes("[queues.gone]\n[queues.split]\n[queues.cut]", &[("a", "r1")], 8);
    let [gone, split, mut cut] =
        ["gone", "split", "cut"].map(|queue| wanting(&cluster.admin, queue, 2));
    cluster.write(
        "creel.toml",
        "[queues.\"split.new\"]\n[queues.cut]\nmax = { cpu = 1 }\nguaranteed = { cpu = 1 }",
    );
    cluster.restart_rm();
    for (master, code) in [(&gone, "queue_removed"), (&split, "queue_split")] {
        let app = master.get("");
        assert_eq!(
            (&app["live_containers"], &app["warnings"][0]["code"]),
            (&json!(2), &json!(code))
        );
        assert!(cluster.rm.log().contains(text(&app["warnings"][0]["detail"])));
    }
    // The warning names an application, which another user may not see.
    let warnings = |api: &Api| api.get("/v1/queues/split")["warnings"].to_string();
    assert!(warnings(&cluster.admin).contains(&split.id));
    assert!(!warnings(&cluster.user("bob")).contains("queue_split"));
    cut.ask(json!({"id": "x", "count": 3}));
    let queue = cluster.admin.get("/v1/queues/cut");
    assert_eq!(
        (
            &queue["allocated"]["cpu"],
            &queue["guaranteed"]["cpu"],
            &cut.get("/requests/x")["reason"]
        ),
        (&json!(2), &json!(1), &json!("queue_max"))
    );
    cluster.assert_consistent();
}

#[test]
fn a_job_that_its_queue_refuses_fails_at_once_with_the_cause() {
    let mut cluster = Cluster::start("[queues.default]\nmax_container = { cpu = 2 }");
    cluster.add_node("a", &["--resources", "cpu:8;memory:8GiB", "--label", "partition=gpu"]);
    let job = |cpus| {
        format!(
            "[[groups]]\nname = \"a\"\npartition = \"gpu\"\nresources = {{ cpu = {cpus} }}\ncommand = [\"echo\", \"@node.partition@\"]"
        )
    };
    cluster.write("job.toml", &job(2));
    assert_eq!(stdout(cluster.creel(&["submit", "--follow", "job.toml"])), "gpu\n");
    cluster.write("job.toml", &job(3));
    assert_fails(
        cluster.creel(&["submit", "--follow", "job.toml"]),
        1,
        "failed: a container in queue default may have cpu 2 at most",
    );
    assert_fails(cluster.creel(&["run", "--cpu", "3", "true"]), 1, "queues.default.max_container");
}
