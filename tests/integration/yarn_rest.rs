//! YARN's REST API. `real_data_yarn_rest` holds it to recordings of YARN itself.

use serde_json::{Value, json};

use crate::harness::{Api, Cluster, Master, Reply, each, items, millis, text, until_some};

pub fn ws(api: &Api, method: &str, path: &str, body: Value) -> Reply {
    api.send(
        method,
        &format!("/ws/v1/cluster/{path}"),
        if body.is_null() { String::new() } else { body.to_string() },
    )
}

pub fn get(api: &Api, path: &str) -> Value {
    ws(api, "GET", path, Value::Null).json()
}

pub fn new_id(api: &Api) -> String {
    text(&ws(api, "POST", "apps/new-application", Value::Null).json()["application-id"]).to_owned()
}

/// `fields` are laid over those of a plain submission.
pub fn submit(api: &Api, id: &str, command: &str, fields: Value) -> Reply {
    let mut body = json!({"application-id": id, "max-app-attempts": 1, "resource": {"memory": 1024, "vCores": 1}});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body["am-container-spec"]["commands"] = json!({"command": command});
    ws(api, "POST", "apps", body)
}

#[track_caller]
fn assert_fault(reply: Reply, status: u16, part: &str) {
    let fault: Value = serde_json::from_str(&reply.text).unwrap();
    assert!(
        reply.status == status && text(&fault["RemoteException"]["message"]).contains(part),
        "{reply:?}"
    );
}

#[test]
fn a_submitted_command_runs_with_yarns_environment_files_and_expansions() {
    let mut cluster = Cluster::one_node(2);
    let alice = cluster.user("alice");
    let id = new_id(&alice);
    cluster.restart_rm();
    assert!(cluster.master().id.ends_with("_0002"), "a reserved number is not used again");

    cluster.write("input.txt", "from a file");
    let file = json!({"resource": format!("file://{}", cluster.path("input.txt").display()), "type": "FILE"});
    let spec = json!({"am-container-spec": {
        "environment": {"entry": [{"key": "A", "value": "{{B}}<CPS>@node.name@"}, {"key": "B", "value": "b"}]},
        "local-resources": {"entry": {"key": "linked", "value": file}},
    }});
    let reply = submit(
        &alice,
        &id,
        "{ echo $A $CONTAINER_ID; cat linked; } 1><LOG_DIR>/stdout; exit 3",
        spec,
    );
    assert_eq!(
        (reply.status, reply.headers["location"].to_str().unwrap()),
        (202, &*format!("{}/ws/v1/cluster/apps/{id}", alice.url))
    );
    cluster.ended(&id);
    let (report, native) =
        (&get(&alice, &format!("apps/{id}"))["app"], alice.get(&format!("/v1/apps/{id}")));
    for (theirs, ours) in [("memorySeconds", "memory"), ("vcoreSeconds", "cpu")] {
        assert_eq!(report[theirs], native["resource_seconds"][ours].as_f64().unwrap() as u64);
    }
    assert_eq!(
        report["elapsedTime"],
        millis(&native["finished_at"]) - millis(&native["submitted_at"])
    );
    let attempt = &get(&alice, &format!("apps/{id}/appattempts"))["appAttempts"]["appAttempt"][0];
    let container = text(&attempt["containerId"]);
    assert_eq!(
        alice.logs(&json!({"id": container}), ""),
        format!("b:@node.name@ {container}\nfrom a file")
    );
    let path =
        format!("apps/{id}/appattempts/{}/containers/{container}", text(&attempt["appAttemptId"]));
    assert_eq!(
        (&get(&alice, &path)["container"]["containerExitStatus"], &attempt["appAttemptState"]),
        (&json!(3), &json!("FAILED"))
    );

    assert_eq!(submit(&alice, &id, "true", json!({})).status, 202);
    assert_fault(submit(&cluster.user("bob"), &id, "true", json!({})), 400, "is taken");
    let ftp = json!({"am-container-spec": {"local-resources": {"entry": [{"key": "a", "value": {"resource": "ftp://n/a"}}]}}});
    assert_fault(submit(&alice, &new_id(&alice), "true", ftp), 400, "ftp");
    assert_eq!(items(&get(&cluster.admin, "apps")["apps"]["app"]).len(), 2);
    cluster.assert_consistent();
}

#[test]
fn it_takes_the_same_tokens_and_reads_are_anonymous_only_when_set() {
    let cluster = Cluster::one_node(1);
    let (nobody, hers) = (
        cluster.admin.with_token(None),
        Master::submit(&cluster.user("alice"), json!({"name": "hers", "tags": ["private"]})),
    );
    let (app, kill) = (format!("apps/{}", hers.id), json!({"state": "KILLED"}));
    assert_fault(
        ws(&nobody, "GET", "apps?user.name=alice", Value::Null),
        401,
        "yarn.anonymous_reads",
    );
    assert_eq!(get(&nobody, "info")["clusterInfo"]["state"], "STARTED");
    assert_fault(ws(&hers.api, "GET", "apps", Value::Null), 403, "an application's token");
    for other in [cluster.user("bob"), cluster.issue(json!({"role": "viewer"}))] {
        assert_eq!(ws(&other, "PUT", &format!("{app}/state"), kill.clone()).status, 403);
    }
    let bob = cluster.user("bob");
    assert_eq!(get(&bob, "apps"), json!({"apps": {}}));
    assert_eq!(ws(&bob, "GET", &format!("{app}/appattempts"), Value::Null).status, 403);
    assert!(!get(&bob, "scheduler").to_string().contains("alice"));

    let basic = format!("anyone:{}", cluster.admin.token.as_ref().unwrap());
    let curl = |more: &[&str]| {
        let mut curl = std::process::Command::new("curl");
        curl.args(["-s", "--noproxy", "*", "--anyauth", "-u", &basic, "-XPOST"]).args(more);
        String::from_utf8(
            curl.arg(format!("{}/ws/v1/cluster/apps/new-application", nobody.url))
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap()
    };
    assert!(curl(&[]).contains("application-id"), "{}", curl(&["-i"]));
    assert!(curl(&["-H", "Origin: http://elsewhere.example"]).contains("ForbiddenException"));

    cluster.write("creel.toml", "[yarn]\nanonymous_reads = true");
    cluster.admin.post("/v1/admin/reload", json!({}));
    assert_eq!(get(&nobody, &app)["app"]["applicationTags"], "private");
    assert_eq!(ws(&nobody, "PUT", &format!("{app}/state"), kill).status, 401);
    assert_eq!(ws(&nobody.with_token(Some("wrong")), "GET", &app, Value::Null).status, 401);
    nobody.send("GET", "/v1/apps", "").problem(401);
    nobody.send("GET", "/metrics", "").problem(401);
}

#[test]
fn the_figures_that_monitors_read_are_true() {
    let config = "[queues.default]\n[queues.prod]\nguaranteed = \"60%\"\nmax = \"80%\"\n\
        [queues.\"prod.etl\"]\nguaranteed = \"50%\"\nmax_per_user = \"75%\"";
    let cluster = Cluster::with_nodes(config, &[("a", "r1"), ("b", "r1")], 5);
    let mut master =
        Master::submit(&cluster.admin, json!({"name": "a <b> & \u{1}", "queue": "etl"}));
    master.ask(json!([{"id": "x", "count": 3, "resources": {"memory": 1024}}, {"id": "y", "nodes": ["z"], "relax_locality": false}]));
    cluster.master();
    let has = |found: &Value, expected: Value| {
        expected
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(name, value)| assert_eq!(&found[name], value, "{name}"));
    };
    has(
        &get(&cluster.admin, "metrics")["clusterMetrics"],
        json!({
            "appsSubmitted": 2, "appsRunning": 1, "appsPending": 1, "allocatedMB": 3072, "totalMB": 131_072,
            "availableVirtualCores": 7, "containersAllocated": 3, "containersPending": 1, "activeNodes": 2,
        }),
    );
    let top = &get(&cluster.admin, "scheduler")["scheduler"]["schedulerInfo"]["queues"]["queue"];
    has(
        &top[0],
        json!({"queueName": "default", "capacity": 40.0, "numPendingApplications": 1, "userLimitFactor": -1.0}),
    );
    has(
        &top[1],
        json!({"capacity": 60.0, "maxCapacity": 80.0, "usedCapacity": 50.0, "numApplications": 1}),
    );
    has(
        &top[1]["queues"]["queue"][0],
        json!({
            "queueName": "etl", "capacity": 50.0, "absoluteCapacity": 30.0, "absoluteMaxCapacity": 80.0,
            "absoluteUsedCapacity": 30.0, "usedCapacity": 100.0, "numContainers": 3, "queues": null,
        }),
    );
    assert!(
        (top[1]["queues"]["queue"][0]["userLimitFactor"].as_f64().unwrap() - 2.0).abs() < 0.001
    );
    has(
        &get(&cluster.admin, &format!("apps/{}", master.id))["app"],
        json!({
            "queue": "root.prod.etl", "allocatedVCores": 3, "runningContainers": 3, "queueUsagePercentage": 100.0,
        }),
    );
    let node = &get(&cluster.admin, "nodes")["nodes"]["node"][0];
    has(
        node,
        json!({"version": env!("CARGO_PKG_VERSION"), "usedVirtualCores": 2, "availableVirtualCores": 3}),
    );
    assert!(
        node["lastHealthUpdate"].as_u64()
            >= get(&cluster.admin, "info")["clusterInfo"]["startedOn"].as_u64()
    );

    let xml = cluster
        .admin
        .send_with(
            "GET",
            "/ws/v1/cluster/apps/?states=running",
            &[("accept", "application/xml")],
            "",
        )
        .text;
    assert!(
        xml.contains("<name>a &lt;b&gt; &amp; \u{fffd}</name>") && xml.ends_with("</app></apps>"),
        "{xml}"
    );
}

#[test]
fn a_long_list_is_whole_and_a_lifetime_can_be_set() {
    let cluster = Cluster::start("");
    let ids = Vec::from_iter((0..250).map(|_| cluster.master().id));
    assert!(
        each(items(&get(&cluster.admin, "apps")["apps"]["app"]), "id").into_iter().rev().eq(&ids)
    );
    assert_eq!(items(&get(&cluster.admin, "apps?limit=201")["apps"]["app"]).len(), 201);

    let set = |time: &str| {
        ws(
            &cluster.admin,
            "PUT",
            &format!("apps/{}/timeout", ids[0]),
            json!({"timeout": {"type": "LIFETIME", "expiryTime": time}}),
        )
    };
    assert_eq!(
        set("2100-01-01T02:00:00.000+0200").json()["timeout"]["expiryTime"],
        "2100-01-01T00:00:00.000+0000"
    );
    assert_fault(set("2001-01-01T00:00:00.000+0000"), 400, "already older");
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    set(&creel_common::time::Timestamp(now + 3000).to_string()).json();
    assert!(text(&cluster.ended(&ids[0])["diagnostics"]).contains("max_lifetime"));
}

#[test]
fn labels_are_partitions_and_outlast_a_restart() {
    let mut cluster = Cluster::one_node(2);
    cluster.admin.send("PUT", "/v1/nodes/a/labels", json!({"zone": "z"})).json();
    let post = |cluster: &Cluster, path: &str, body| ws(&cluster.admin, "POST", path, body);
    assert_fault(
        post(&cluster, "nodes/a:1/replace-labels?labels=spare", Value::Null),
        400,
        "add it first",
    );
    assert_eq!(
        post(
            &cluster,
            "add-node-labels",
            json!({"nodeLabelInfo": {"name": "spare", "exclusivity": "false"}})
        )
        .status,
        200
    );
    assert_eq!(post(&cluster, "nodes/a%3A1/replace-labels?labels=spare", Value::Null).status, 200);
    cluster.restart_rm();
    cluster.admin.post("/v1/admin/reload", json!({}));
    assert_eq!(
        get(&cluster.admin, "nodes/a:1/get-labels"),
        json!({"nodeLabelInfo": [{"name": "spare", "exclusivity": false}]})
    );
    let mut borrower = cluster.master();
    borrower.ask(json!({"id": "x"}));
    until_some("the shared node is lent", || {
        borrower.allocate(json!({}));
        borrower.allocated.pop()
    });
    assert_eq!(post(&cluster, "remove-node-labels?labels=spare", Value::Null).status, 200);
    assert_eq!(
        (
            get(&cluster.admin, "get-node-labels"),
            &cluster.admin.get("/v1/nodes/a")["operator_labels"]
        ),
        (json!({}), &json!({"zone": "z"}))
    );
    cluster.assert_consistent();
}

#[test]
fn a_gateway_submits_for_whom_it_names_with_that_users_credentials() {
    let cluster = Cluster::one_node(2);
    let hue =
        cluster.issue(json!({"role": "user", "user": "hue", "may_act_for": ["alice", "carol"]}));
    let submit = |user: &str, token: &str| {
        let (id, tokens) = (new_id(&hue), json!({"entry": [{"key": "mine", "value": token}]}));
        let command = json!({"command": "grep -a 'mine.id.word.KIND.host' container_tokens"});
        let spec = json!({"commands": command, "credentials": {"tokens": tokens}});
        let body = json!({"application-id": id, "am-container-spec": spec});
        (ws(&hue, "POST", &format!("apps?doAs={user}"), body), id)
    };
    let token = "AmlkBHdvcmQES0lORARob3N0";
    assert_fault(submit("bob", token).0, 403, "may not act for bob");
    assert_fault(submit("alice", "AAAA").0, 400, "is not as Hadoop encodes it");
    let id = submit("alice", token).1;
    let kill = ws(&hue, "PUT", &format!("apps/{id}/state?DOAS=carol"), json!({"state": "KILLED"}));
    assert_fault(kill, 403, "is not an application of carol");
    let ended = cluster.ended(&id);
    assert_eq!([&ended["user"], &ended["submitted_by"]], ["alice", "hue"]);
    assert!(text(&ended["diagnostics"]).contains("exited with code 0"), "{ended}");
}
