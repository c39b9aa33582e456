//! Going to the nodes that hold a request's image or files.

use creel_common::cache_key::CacheKey;
use creel_common::capabilities::Capability;
use creel_common::ids::AppId;
use serde_json::{Value, json};

use crate::cluster::{Cluster, joining};

const IMAGE: &str = "registry.example.org/secret/model:1";
const DATA: &str = "https://files.example.org/secret.tar";

fn key(name: &str) -> CacheKey {
    name.parse().unwrap()
}

/// Asks for the image, with `more`, and returns the nodes granted.
fn place(cluster: &mut Cluster, more: Value) -> Vec<String> {
    let (app, mut ask) = (cluster.app(), json!({"id": "x", "prefer_cached": [IMAGE]}));
    ask.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    cluster.ask(app, ask);
    let nodes = nodes_of(cluster, app);
    cluster.containers(app).into_iter().for_each(|id| cluster.release(id));
    cluster.confirm_stops();
    nodes
}

fn nodes_of(cluster: &Cluster, app: AppId) -> Vec<String> {
    cluster.grants(app).iter().map(|it| it.split(' ').nth(1).unwrap().to_owned()).collect()
}

#[test]
fn a_node_that_holds_the_image_is_filled_first_and_the_rest_go_elsewhere_at_once() {
    let mut cluster = Cluster::three_nodes(2);
    cluster.cache("c", &[(key(IMAGE), 500)]);
    assert_eq!(place(&mut cluster, json!({"count": 4})), ["c", "c", "a", "b"]);
    assert_eq!(place(&mut cluster, json!({"count": 4, "gang": "g"})), ["c", "c", "a", "b"]);
    assert_eq!(place(&mut cluster, json!({"count": 2, "prefer_cached": ["other"]})), ["a", "b"]);
}

#[test]
fn whatever_the_user_asked_for_comes_first() {
    let mut cluster = Cluster::three_nodes(2);
    cluster.join(joining("b", "r1", "cpu:2", &["ssd"])).unwrap();
    cluster.cache("c", &[(key(IMAGE), 500)]);
    for gang in [Value::Null, json!("g")] {
        for (mut ask, expected) in [
            (json!({"nodes": ["b"]}), &["b"][..]),
            (json!({"nodes": ["a", "c"]}), &["c"]),
            (json!({"racks": ["r1"]}), &["a"]),
            (json!({"avoid_nodes": ["c"]}), &["a"]),
            (json!({"constraint": "ssd"}), &["b"]),
            (json!({"prefer": ["ssd"]}), &["b"]),
            (json!({"prefer": ["nvme"]}), &["c"]),
            (json!({"count": 2, "max_per_node": 1}), &["c", "a"]),
            (json!({"count": 2, "max_per_rack": 1}), &["c", "a"]),
        ] {
            ask["gang"] = gang.clone();
            assert_eq!(place(&mut cluster, ask.clone()), expected, "{ask}");
        }
    }
}

#[test]
fn the_node_that_saves_most_wins_and_another_users_copy_saves_nothing() {
    let mut cluster = Cluster::new();
    for name in ["a", "b", "c"] {
        let mut node = joining(name, "r1", "cpu:2", &[]);
        node.description.capabilities.insert(Capability::IMAGE);
        cluster.join(node).unwrap();
    }
    let copy_of = |user: &str| (key(DATA).for_user(&user.parse().unwrap()), 900);
    cluster.cache("a", &[copy_of("bob")]);
    cluster.cache("b", &[(key(IMAGE), 500)]);
    cluster.cache("c", &[copy_of("alice")]);
    let launch = json!({"command": ["true"], "image": IMAGE, "files": [DATA]});
    let ask = json!({"count": 5, "prefer_cached": null, "launch": launch});
    assert_eq!(place(&mut cluster, ask), ["c", "c", "b", "b", "a"]);
}

#[test]
fn an_applications_own_copy_draws_no_other() {
    let mut cluster = Cluster::three_nodes(2);
    let [first, second] = [cluster.app(), cluster.app()];
    cluster.cache("c", &[(key(DATA).for_app(first), 500)]);
    for app in [second, first] {
        cluster.ask(app, json!({"id": "x", "prefer_cached": [DATA]}));
    }
    assert_eq!([first, second].map(|app| nodes_of(&cluster, app)), [["c"], ["a"]]);
}

#[test]
fn what_a_node_holds_is_never_stored_and_is_forgotten_on_eviction_or_with_its_session() {
    let mut cluster = Cluster::three_nodes(2);
    cluster.cache("c", &[(key(IMAGE), 500)]);
    assert!(cluster.scheduler.take_output().journal.is_empty());
    cluster.cache("c", &[(key("other"), 1)]);
    assert_eq!(place(&mut cluster, json!({})), ["a"]);
    cluster.cache("c", &[(key(IMAGE), 500)]);
    cluster.join(joining("c", "r2", "cpu:2", &[])).unwrap();
    assert_eq!(place(&mut cluster, json!({})), ["a"]);
}

#[test]
fn a_request_keeps_its_preference_through_a_restart() {
    let mut cluster = Cluster::three_nodes(2);
    let app = cluster.app();
    cluster.ask(app, json!({"id": "x", "count": 0, "prefer_cached": [IMAGE]}));
    cluster.restart();
    cluster.join(joining("c", "r2", "cpu:2", &[])).unwrap();
    cluster.cache("c", &[(key(IMAGE), 500)]);
    cluster.ask(app, json!({"id": "x", "count": 1}));
    assert_eq!(cluster.grants(app), ["x c any"]);
}

#[test]
fn holders_are_found_where_they_are_too_many_to_search_at_once() {
    let mut cluster = Cluster::new();
    for number in 0..400 {
        let name = format!("{}{number}", if number < 100 { "cold" } else { "warm" });
        cluster.join(joining(&name, "r1", "cpu:1", &[])).unwrap();
        cluster.cache(&name, &Vec::from_iter((number >= 100).then_some((key(IMAGE), 500))));
    }
    let app = cluster.app();
    cluster.ask(app, json!({"id": "x", "count": 280, "prefer_cached": [IMAGE]}));
    assert_eq!(nodes_of(&cluster, app).iter().filter(|it| it.starts_with("warm")).count(), 280);
}
