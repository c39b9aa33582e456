//! Pools of nodes: who may use them, how each is shared, and what a shared one lends.

use creel_common::lifecycle::WaitReason;
use creel_common::problem::Code;
use creel_scheduler::{Allocation, Settings};
use serde_json::{Value, json};

use crate::cluster::{Cluster, ask, joining, managed, settings};

fn cluster(queues: Value, is_shared: bool) -> Cluster {
    let partitions = serde_json::from_value(json!({"gpu": {"shared": is_shared}})).unwrap();
    Cluster::with(Settings { partitions, ..settings(queues) })
}

/// `plain`, in no partition, and `special`, in `gpu`, with 4 and 8 CPUs.
fn add_nodes(cluster: &mut Cluster) {
    cluster.join(joining("special", "r1", "cpu:8", &["Partition=gpu"])).unwrap();
    cluster.join(joining("plain", "r1", "cpu:4", &[])).unwrap();
}

#[test]
fn an_exclusive_partition_is_only_for_requests_that_name_it_from_queues_that_list_it() {
    let mut cluster = cluster(json!({"ml": {"partitions": ["gpu"]}, "ml.a": {}, "web": {}}), false);
    add_nodes(&mut cluster);
    let (web, ml) = (cluster.wanting("web", 9, 1), cluster.app_in("a"));
    let refusal = cluster
        .call(
            web,
            Allocation {
                ask: vec![ask(json!({"id": "y", "partition": "gpu"}))],
                ..Allocation::default()
            },
        )
        .unwrap_err();
    assert_eq!(
        (refusal.code, refusal.field.unwrap().as_str()),
        (Code::Forbidden, "ask[0].partition")
    );
    assert_eq!(cluster.ask(web, json!([{"id": "named", "nodes": ["special"], "relax_locality": false}, {"id": "other", "partition": "fpga"}])), ["unknown_node", "empty_partition"]);
    cluster.ask(ml, json!({"id": "x", "partition": "gpu"}));
    assert_eq!(
        (cluster.grants(web), cluster.grants(ml)),
        (vec!["x plain any".to_owned(); 4], vec!["x special any".to_owned()])
    );
    assert!(
        cluster
            .call(
                ml,
                Allocation {
                    ask: vec![ask(json!({"id": "x", "partition": "default"}))],
                    ..Allocation::default()
                }
            )
            .is_err()
    );
}

#[test]
fn each_partition_is_shared_by_itself() {
    let queues = json!({"a": {"weight": 3, "in_partition": {"gpu": {"weight": 1, "max": "50%"}}}, "b": {"in_partition": {"gpu": {"weight": 3}}}});
    let mut cluster = cluster(queues, false);
    let apps = ["a", "b"].map(|queue| cluster.wanting(queue, 99, 1));
    apps.iter().for_each(|app| {
        drop(cluster.ask(*app, json!({"id": "g", "count": 99, "partition": "gpu"})))
    });
    add_nodes(&mut cluster);
    let granted = |cluster: &Cluster, app| ["x", "g"].map(|id| cluster.request(app, id).granted);
    assert_eq!(apps.map(|app| granted(&cluster, app)), [[3, 2], [1, 6]]);
    let shares = cluster
        .queue("b")
        .partitions
        .into_iter()
        .map(|(name, figures)| format!("{name} {}", figures.fair_share.built_in()[0]));
    assert_eq!(Vec::from_iter(shares), ["default 1000", "gpu 6000"]);
    cluster.kill(apps[1]);
    assert_eq!(
        (granted(&cluster, apps[0]), cluster.cause(apps[0], "g").setting.unwrap().as_str()),
        ([4, 4], "queues.a.in_partition.gpu.max")
    );
}

#[test]
fn a_maximum_in_amounts_binds_the_sum_over_partitions() {
    let mut cluster = cluster(json!({"default": {"max": {"cpu": 5}}}), false);
    add_nodes(&mut cluster);
    let app = cluster.wanting("default", 3, 1);
    cluster.ask(app, json!({"id": "g", "count": 3, "partition": "gpu"}));
    assert_eq!((cluster.holding([app]), cluster.reason(app, "g")), ([5], WaitReason::QueueMax));
}

#[test]
fn a_shared_partition_is_borrowed_last_and_taken_back() {
    let mut cluster =
        cluster(json!({"ml": {"partitions": ["gpu"]}, "web": {"preemptible": false}}), true);
    add_nodes(&mut cluster);
    let web = cluster.wanting("web", 99, 1);
    assert_eq!(cluster.grants(web), [vec!["x plain any"; 4], vec!["x special any"; 8]].concat());
    let ml = cluster.app_in("ml");
    cluster.ask(ml, json!({"id": "x", "count": 3, "partition": "gpu"}));
    cluster.advance(120_000);
    assert_eq!(
        (cluster.holding([web, ml]), cluster.completions(web)),
        ([9, 3], vec!["x preempted".to_owned(); 3])
    );
}

#[test]
fn a_node_that_changes_partition_keeps_its_containers() {
    let mut cluster = cluster(json!({"default": {}}), false).node("n", "r1", 2);
    let app = cluster.wanting("default", 1, 1);
    cluster.ask(app, json!({"id": "g", "count": 2, "partition": "gpu"}));
    cluster.join(joining("n", "r1", "cpu:2", &["partition=gpu"])).unwrap();
    assert_eq!(
        (cluster.grants(app), cluster.completions(app).len()),
        (vec!["x n any".to_owned(), "g n any".to_owned()], 0)
    );
}

#[test]
fn an_application_never_preempts_its_own_master() {
    let mut cluster = cluster(json!({"default": {}}), true);
    add_nodes(&mut cluster);
    cluster.fill("plain");
    let app = cluster.submit_new(managed(2, false)).unwrap();
    cluster.lose("plain");
    cluster.ask(app, json!({"id": "x", "partition": "gpu", "resources": {"memory": 1 << 20}}));
    cluster.advance(60_000);
    assert_eq!(
        (cluster.grants(app).last().unwrap().as_str(), cluster.notices(app).len()),
        ("creel:am special any", 0)
    );
}
