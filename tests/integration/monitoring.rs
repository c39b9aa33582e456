//! Metrics, usage, JSON logs, and the routes that the dashboard reads.

use serde_json::{Value, json};

use crate::harness::{
    Api, Cluster, Master, assert_fails, each, items, lines, millis, text, until, until_some,
};

fn metric(api: &Api, series: &str) -> f64 {
    let reply = api.send("GET", "/metrics", "");
    let value = reply.text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in {}", reply.text)).parse().unwrap()
}

#[test]
fn both_daemons_count_what_happened_under_labels_that_no_user_chooses() {
    let config = "[queues.\"prod.etl\"]\n[metrics]\nanonymous_reads = true";
    let cluster = Cluster::with_nodes(config, &[("a", "r1"), ("b", "r1")], 2);
    let (nobody, node) = (cluster.admin.with_token(None), Api::new(&cluster.nodes["a"].url, None));
    let mut master = Master::submit(
        &cluster.user("chosen-user"),
        json!({"name": "chosen-name", "queue": "etl"}),
    );
    master.run_ask(json!({"nodes": ["a"], "launch": {"command": ["true"]}}));
    master.ask(json!([
        {"id": "near", "count": 3, "nodes": ["a"], "locality_wait": "0s"},
        {"id": "chosen-id", "resources": {"chosen-resource": 1}},
    ]));
    nobody.send("GET", "/v1/chosen-route", "").problem(404);
    nobody.send("CHOSEN", "/v1/apps", "").problem(405);
    for (series, value) in [
        (r#"creel_grants_total{locality="node"}"#, 3.0),
        (r#"creel_grants_total{locality="rack"}"#, 1.0),
        (r#"creel_completions_total{reason="exited"}"#, 1.0),
        (r#"creel_queue_allocated{queue="prod",resource="cpu"}"#, 3.0),
        (r#"creel_queue_allocated{queue="prod.etl",resource="memory"}"#, f64::from(3 << 29)),
        (r#"creel_queue_containers_outstanding{queue="prod.etl"}"#, 1.0),
        (r#"creel_nodes{state="running"}"#, 2.0),
        (r#"creel_http_request_seconds_count{method="POST",route="/v1/apps",status="2xx"}"#, 1.0),
        ("creel_grant_wait_seconds_count", 4.0),
    ] {
        assert_eq!(metric(&nobody, series), value, "{series}");
    }
    assert!(metric(&nobody, "creel_commit_seconds_count") > 4.0);
    assert!(!nobody.send("GET", "/metrics", "").text.to_lowercase().contains("chosen"));
    assert_eq!(metric(&node, r#"creel_node_exits_total{reason="exited"}"#), 1.0);
    assert_eq!(metric(&node, "creel_node_launch_seconds_count"), 1.0);
    assert_eq!(metric(&node, r#"creel_node_capacity{resource="cpu"}"#), 2.0);
}

#[test]
fn resource_seconds_are_exact_and_their_totals_outlast_retention_and_a_restart() {
    let config = "[queues.\"prod.etl\"]\n[queues.default]\n[retention]\nmax_finished_apps = 1";
    let mut cluster = Cluster::with_nodes(config, &[("a", "r1")], 8);
    let (alice, bob) = (cluster.user("alice"), cluster.user("bob"));
    let seconds = [(&alice, "etl"), (&bob, "default")].map(|(user, queue)| {
        let mut master = Master::submit(user, json!({"name": "x", "queue": queue}));
        let ended = master.run_ask(json!({"resources": {"cpu": 2, "memory": 1000}, "launch": {"command": ["sleep", "0.1"]}}));
        let container = user.get(&format!("/v1/containers/{}", text(&ended["id"])));
        let held = (millis(&container["completed_at"]) - millis(&container["granted_at"])) as f64;
        let expected = json!({"cpu": 2.0 * held / 1000.0, "memory": held});
        assert_eq!(master.api.post(&master.path("/finish"), json!({"status": "succeeded"}))["resource_seconds"], expected);
        expected
    });
    until("hers is removed", || items(&cluster.admin.get("/v1/usage?by=app")["items"]).len() == 1);
    cluster.restart_rm();
    let total = |key: &str, name: &str, at: usize| json!({key: name, "apps": 1, "resource_seconds": seconds[at]});
    assert_eq!(
        cluster.admin.get("/v1/usage")["items"],
        json!([total("user", "alice", 0), total("user", "bob", 1)])
    );
    let by_queue = json!([
        total("queue", "default", 1),
        total("queue", "prod", 0),
        total("queue", "prod.etl", 0)
    ]);
    assert_eq!(cluster.admin.get("/v1/usage?by=queue")["items"], by_queue);
    assert_eq!(bob.get("/v1/usage?by=queue")["items"], json!([by_queue[0]]));
    assert_eq!(bob.get("/v1/usage?by=app")["items"][0]["resource_seconds"], seconds[1]);
    assert_eq!(
        lines(cluster.creel(&["usage", "--queue", "etl"])),
        ["USER APPS CPU-HOURS GiB-HOURS GPU-HOURS", "alice 1 0.000 0.000 0.000"]
    );
}

#[test]
fn usage_is_listed_by_day_for_those_who_may_know_and_weighed_after_a_restart() {
    let config = "[scheduler]\nusage_half_life = \"1m\"\n[queues.\"prod.etl\"]\n[queues.default]";
    let mut cluster = Cluster::with_nodes(config, &[("a", "r1")], 8);
    let (alice, bob) = (cluster.user("alice"), cluster.user("bob"));
    for (user, queue) in [(&alice, "etl"), (&bob, "default")] {
        let mut master = Master::submit(user, json!({"name": "x", "queue": queue}));
        master.run_ask(json!({"resources": {"cpu": 8}, "launch": {"command": ["sleep", "0.1"]}}));
    }
    cluster.restart_rm();
    // Midnight may fall in between, so days are added up.
    let dates = ["usage", "--from", "2020-01-01", "--to", "2999-12-31"];
    let usage = |flags: &[&str]| cluster.creel(&[&dates[..], flags].concat());
    let sums =
        |by| serde_json::from_slice::<Value>(&usage(&["--json", "--by", by]).stdout).unwrap();
    for (by, names) in
        [("user", &["alice", "bob"][..]), ("queue", &["default", "prod", "prod.etl"])]
    {
        let (sums, totals) = (sums(by), cluster.admin.get(&format!("/v1/usage?by={by}")));
        assert_eq!(Vec::from_iter(items(&sums["items"]).iter().map(|it| text(&it[by]))), names);
        for (sum, total) in items(&sums["items"]).iter().zip(items(&totals["items"])) {
            assert_eq!(sum["resource_seconds"], total["resource_seconds"]);
        }
    }
    let csv = lines(usage(&["--csv", "--queue", "etl"]));
    let (header, row) = (&csv[0], &csv[1]);
    assert_eq!(header, "day,user,queue,cpu_hours,gib_hours,gpu_hours");
    assert!(row.contains(",alice,prod.etl,0.0"), "{row}");

    let first = cluster.admin.get("/v1/usage/daily?limit=1");
    let after = text(&first["next"]).replace(' ', "%20");
    let second = cluster.admin.get(&format!("/v1/usage/daily?limit=1&after={after}"));
    let all = cluster.admin.get("/v1/usage/daily");
    assert_eq!([&first, &second].map(|it| &it["items"][0]), [&all["items"][0], &all["items"][1]]);
    let own = bob.get("/v1/usage/daily");
    assert!(items(&own["items"]).iter().all(|it| it["user"] == "bob") && own["items"] != json!([]));
    assert_eq!(bob.get("/v1/usage/daily?to=2020-01-01")["items"], json!([]));
    bob.send("GET", "/v1/usage/daily?from=2020-01-02&to=2020-01-01", "").problem(400);
    assert_fails(usage(&["--by", "app"]), 1, "not --by app");

    until("her use counts against her queue", || {
        cluster.master();
        bob.get("/v1/queues/prod")["past_share"].as_f64().unwrap() > 0.0
    });
}

#[test]
fn json_logs_have_an_object_on_every_line_to_the_last() {
    let mut cluster = Cluster::start_with("", &["--log-format", "json"]);
    cluster.add_node("a", &["--log-format", "json"]);
    let master = cluster.master();
    master
        .api
        .post(&master.path("/finish"), json!({"status": "failed", "diagnostics": "two\nlines"}));
    let refused = cluster.creel(&["rm", "--data-dir", "rm", "--log-format", "json"]);
    let log =
        cluster.rm.log() + &cluster.nodes["a"].log() + &String::from_utf8(refused.stderr).unwrap();
    let entries =
        Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert!(
        entries
            .iter()
            .all(|it| ["timestamp", "level", "message"].iter().all(|key| it[key].is_string()))
    );
    assert!(entries.iter().any(|it| it["app"] == master.id && it["state"] == "failed"));
    assert!(text(&entries.last().unwrap()["message"]).contains("another Creel daemon"));
    assert!(!log.contains(cluster.admin.token.as_ref().unwrap()));
}

#[test]
fn racks_tenants_history_and_searches_show_each_caller_what_is_theirs() {
    let cluster = Cluster::with_nodes("", &[("Alpha", "r1"), ("beta", "r2"), ("gamma", "r2")], 4);
    let (alice, bob) = (cluster.user("alice"), cluster.user("bob"));
    let mut masters = [(&alice, "Nightly ETL"), (&bob, "100% secret")]
        .map(|(user, name)| Master::submit(user, json!({"name": name})));
    masters.iter_mut().for_each(|master| drop(master.occupy("beta", 1)));

    let load = |name, cpu, memory| json!({"name": name, "state": "running", "cpu": cpu, "memory": memory, "gpu": null});
    assert_eq!(
        alice.get("/v1/racks?after=/r1")["items"],
        json!([{"path": "/r2", "nodes": [load("beta", 50, 2), load("gamma", 0, 0)]}])
    );
    let tenants = alice.get("/v1/nodes/beta/containers");
    assert_eq!(
        (&tenants["items"][0]["owner"]["app_name"], &tenants["items"][1]["owner"]),
        (&json!("Nightly ETL"), &Value::Null)
    );
    assert!(!tenants.to_string().contains(&masters[1].id[12..]));
    assert_eq!(alice.get("/v1/whoami"), json!({"role": "user", "user": "alice"}));

    let names = |path: &str| each(items(&cluster.admin.get(path)["items"]), "name").join(",");
    assert_eq!(
        (names("/v1/nodes?search=ALP"), names("/v1/nodes?search=r2")),
        ("Alpha".into(), "beta,gamma".into())
    );
    for (query, found) in
        [("search=etl", "Nightly ETL"), ("search=%25", "100% secret"), ("active=false", "")]
    {
        assert_eq!(names(&format!("/v1/apps?{query}")), found);
    }
    assert_eq!(names(&format!("/v1/apps?search={}", masters[0].id)), "Nightly ETL");
    let newest = cluster.admin.get("/v1/apps?newest_first=true&limit=1");
    assert_eq!(
        names(&format!("/v1/apps?newest_first=true&after={}", text(&newest["next"]))),
        "Nightly ETL"
    );

    let last = || items(&alice.get("/v1/cluster/history")["samples"]).last().cloned();
    let sample = until_some("it is sampled", || last().filter(|it| it["live_containers"] == 2));
    assert_eq!((&sample["allocated"]["cpu"], &sample["capacity"]["cpu"]), (&json!(2), &json!(12)));
    let ended = masters[0].run(json!({"command": ["echo", "first last"]}));
    assert_eq!(alice.logs(&ended, "?tail=5"), "last\n");
}
