//! Lists page and filter, for live and finished applications alike.

use serde_json::{Value, json};

use crate::harness::{Api, Cluster, Master, items, text};

/// One field of every item, read two to a page.
fn paged(api: &Api, path: &str, field: &str) -> Vec<Value> {
    let first = format!("{path}{}limit=2", if path.contains('?') { '&' } else { '?' });
    let (mut page, mut all) = (api.get(&first), Vec::new());
    loop {
        assert!(items(&page["items"]).len() <= 2);
        all.extend(items(&page["items"]).iter().map(|item| item[field].clone()));
        if page["next"].is_null() {
            return all;
        }
        page = api.get(&format!("{first}&after={}", text(&page["next"])));
    }
}

#[test]
fn applications_nodes_queues_and_tokens_page_and_filter() {
    let config = "[queues.\"prod.etl\"]\n[queues.\"prod.web\"]\n[queues.production]";
    let cluster = Cluster::with_nodes(config, &[("c", "r2"), ("B", "r1"), ("a", "r2")], 2);
    let admin = &cluster.admin;
    let queues = ["etl", "root.prod.web", "production", "prod.etl", "etl"].into_iter().enumerate();
    let submit = |(at, queue): (usize, &str)| {
        Master::submit(
            admin,
            json!({"name": at.to_string(), "queue": queue, "tags": [format!("t{}", at % 2)]}),
        )
    };
    let mut masters: Vec<Master> = queues.map(submit).collect();
    masters[0].ask(json!({"id": "x", "count": 8}));
    admin.send("DELETE", &masters[3].path(""), "").json();

    assert_eq!(paged(admin, "/v1/apps", "name"), ["0", "1", "2", "3", "4"]);
    assert_eq!(paged(admin, "/v1/apps?queue=prod", "name"), ["0", "1", "3", "4"]);
    assert_eq!(paged(admin, "/v1/apps?state=accepted&tag=t0", "name"), ["2", "4"]);
    assert_eq!(paged(admin, "/v1/nodes", "name"), ["a", "B", "c"]);
    assert_eq!(paged(admin, "/v1/nodes?rack=r2&state=running", "name"), ["a", "c"]);
    assert_eq!(paged(admin, "/v1/queues", "path"), ["prod", "prod.etl", "prod.web", "production"]);
    let prod = admin.get("/v1/queues/root.prod");
    assert_eq!(
        [&prod["allocated"], &prod["pending"]],
        [&json!({"cpu": 6, "memory": 3072}), &json!({"cpu": 2, "memory": 1024})]
    );
    cluster.issue(json!({"role": "viewer"}));
    assert_eq!(paged(admin, "/v1/admin/tokens", "role").len(), 3);
}

#[test]
fn requests_and_containers_read_the_same_after_their_application_has_left_memory() {
    let mut cluster = Cluster::with_nodes("", &[("a", "r1"), ("b", "r1")], 4);
    let mut master = cluster.master();
    master.ask(json!([
        {"id": "done", "count": 3, "nodes": ["a"], "launch": {"command": ["true"]}},
        {"id": "held", "count": 3, "nodes": ["b"]},
        {"id": "stuck", "needs_labels": ["gpu"]},
    ]));
    master.until("some have run", |master| master.completed.len() == 3);
    let list = |rest: &str, field: &str| paged(&master.api, &master.path(rest), field);
    assert_eq!(list("/containers?state=granted", "index"), [0, 1, 2]);
    assert_eq!(list("/containers?state=completed", "request_id"), ["done"; 3]);
    assert_eq!(list("/requests?waiting=true", "reason"), ["missing_label"]);

    for has_ended in [false, true] {
        assert_eq!(list("/requests", "granted"), [3, 3, 0]);
        assert_eq!(list("/requests", "outstanding"), [0, 0, u64::from(!has_ended)]);
        assert_eq!(master.get("/requests/held")["nodes"], json!(["b"]));
        assert_eq!(list("/containers", "node"), ["a", "a", "a", "b", "b", "b"]);
        assert_eq!(list("/containers?node=A&request_id=done", "exit_code"), [0; 3]);
        assert_eq!(
            list("/containers?request_id=held", "reason"),
            vec![json!(has_ended.then_some("killed")); 3]
        );
        master.api.post(&master.path("/finish"), json!({"status": "succeeded"}));
        cluster.restart_rm();
    }
}

#[test]
fn a_page_ends_early_rather_than_repeat_a_large_spec_without_bound() {
    let cluster = Cluster::one_node(8);
    let mut master = cluster.master();
    let command: Vec<String> =
        ["true".to_owned()].into_iter().chain(vec!["x".repeat(100_000); 6]).collect();
    master.ask(json!({"id": "large", "count": 8, "launch": {"command": command}}));
    master.until("all have run", |master| master.completed.len() == 8);
    let page = master.get("/containers?limit=1000");
    assert_eq!((items(&page["items"]).len(), &page["next"]), (2, &json!("2")));
}
