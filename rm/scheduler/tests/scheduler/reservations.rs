//! Large requests and gangs are not starved, and holding room for them starves nobody else.

use creel_common::ids::AppId;
use creel_common::lifecycle::WaitReason;
use creel_common::time::{Span, Timestamp};
use creel_scheduler::{Allocation, NewApp};
use serde_json::json;

use crate::cluster::{Cluster, ask, managed, new_app, user};

const TASK: Span = Span::from_secs(60);

/// Ends each of `stream`'s tasks when it has run for 60 s, until `done`. Returns how long that took.
fn run_until(cluster: &mut Cluster, stream: AppId, done: impl Fn(&Cluster) -> bool) -> u64 {
    let start = cluster.now;
    while !done(cluster) {
        assert!(cluster.now.since(start) < Span::from_secs(3600), "it is starved");
        cluster.advance(1000);
        let tasks = cluster
            .scheduler
            .inventory(stream, cluster.now)
            .unwrap()
            .containers
            .into_iter()
            .map(|(history, _)| history);
        let is_over = |at: Timestamp| at + TASK <= cluster.now;
        let release = tasks
            .filter(|task| task.request.id.as_str() == "x" && is_over(task.container.grant.at))
            .map(|task| task.container.grant.id)
            .collect();
        cluster.call(stream, Allocation { release, ..Allocation::default() }).unwrap();
    }
    cluster.now.since(start).millis() / 1000
}

/// An endless stream of 1-CPU tasks, of which the first `slots` start `apart` milliseconds apart.
fn stream(cluster: &mut Cluster, queue: &str, slots: u64, apart: u64) -> AppId {
    let app = cluster.app_in(queue);
    for count in 1..=slots {
        cluster.ask(app, json!({"id": "x", "count": count}));
        cluster.advance(apart);
    }
    cluster.ask(app, json!({"id": "x", "count": 1_000_000}));
    app
}

#[test]
fn under_a_stream_of_small_tasks_a_large_request_starts_within_the_delay_and_one_task() {
    let settings = [
        json!({"q": {}}),
        json!({"q": {"guaranteed": "100%"}}),
        json!({"q": {}, "other": {}}),
        json!({"q": {"max": {"cpu": 6}}}),
    ];
    let asks = [
        json!({"id": "big", "resources": {"cpu": 4}}),
        json!({"id": "big", "count": 6, "gang": "g"}),
    ];
    for (queues, big) in
        settings.iter().flat_map(|queues| asks.iter().map(move |big| (queues, big)))
    {
        for (apart, is_same_app) in [(0, false), (7000, false), (7000, true)] {
            let mut cluster =
                Cluster::sharing(queues.clone()).node("a", "r1", 4).node("b", "r1", 4);
            let small = stream(&mut cluster, "q", 8, apart);
            let app = if is_same_app {
                small
            } else {
                cluster.app_in(if queues["other"].is_null() { "q" } else { "other" })
            };
            cluster.ask(app, big.clone());
            let seconds =
                run_until(&mut cluster, small, |cluster| cluster.request(app, "big").granted > 0);
            assert!(
                seconds <= 10 + 60,
                "{seconds} s for {big} in {queues}, {apart} ms apart, {is_same_app}"
            );
        }
    }
}

#[test]
fn a_reservation_takes_only_what_it_needs_and_both_sides_are_told() {
    let mut cluster = Cluster::new().node("a", "r1", 4);
    let (small, large) = (cluster.wanting("default", 3, 1), cluster.wanting("default", 1, 3));
    cluster.advance(9999);
    cluster.ask(small, json!({"id": "x", "count": 4}));
    cluster.advance(1);
    cluster.ask(small, json!({"id": "x", "count": 9}));
    cluster.release(cluster.live(small)[0]);
    assert_eq!(
        (cluster.reason(small, "x"), cluster.reason(large, "x")),
        (WaitReason::Reserved, WaitReason::Reserving)
    );
    assert!(
        cluster.cause(small, "x").detail.contains("holds cpu 3, memory 512MiB for another request")
    );
    // Room beyond the reservation is used at once, and all of it once the request is gone.
    cluster = cluster.node("b", "r1", 1);
    assert_eq!(cluster.holding([small, large]), [4, 0]);
    cluster.kill(large);
    assert_eq!(cluster.holding([small]), [5]);
}

#[test]
fn competing_gangs_hold_room_without_deadlock() {
    let mut cluster = Cluster::new().node("a", "r1", 5).node("b", "r1", 5);
    let small = stream(&mut cluster, "default", 10, 5000);
    let mut gangs = vec![cluster.app(), cluster.app(), cluster.app()];
    gangs
        .iter()
        .for_each(|app| drop(cluster.ask(*app, json!({"id": "g", "count": 6, "gang": "g"}))));
    while !gangs.is_empty() {
        let seconds = run_until(&mut cluster, small, |cluster| {
            gangs.iter().any(|app| cluster.holding([*app]) == [6])
        });
        assert!(seconds <= 70, "{seconds} s");
        let done =
            gangs.remove(gangs.iter().position(|app| cluster.holding([*app]) == [6]).unwrap());
        cluster.kill(done);
    }
}

#[test]
fn an_application_above_its_share_cannot_reserve_against_one_below() {
    let mut cluster = Cluster::new().node("a", "r1", 8);
    let (greedy, modest) = (cluster.wanting("default", 99, 2), cluster.wanting("default", 99, 1));
    for _ in 0..4 {
        cluster.advance(30_000);
        cluster.release(cluster.live(greedy)[0]);
    }
    assert_eq!(cluster.holding([greedy, modest]), [2, 4]);
}

#[test]
fn no_room_is_held_for_what_could_never_start() {
    let mut cluster = Cluster::new().node("a", "r1", 4);
    let mut with_master: NewApp = managed(1, false);
    with_master.master.as_mut().unwrap().0 = ask(json!({"id": "x", "launch": {"command": ["am"]}}));
    let job = cluster.submit_new(with_master).unwrap();
    // The node is whole only once the job's master ends, and that needs the job's tasks to run.
    let (_whole, _too_large) = (cluster.wanting("default", 1, 4), cluster.wanting("default", 1, 5));
    cluster.advance(60_000);
    cluster.ask(job, json!({"id": "x", "count": 3}));
    assert_eq!(cluster.holding([job]), [3]);
}

#[test]
fn a_reservation_leaves_a_node_whose_container_outlasts_its_guess() {
    let mut cluster = Cluster::new().node("a", "r1", 4).node("b", "r1", 4);
    cluster.settings.unlaunched_timeout = Span::from_secs(9999);
    cluster.reload(cluster.settings.clone());
    let service = cluster.app();
    cluster.ask(service, json!({"id": "s", "nodes": ["a"]}));
    let (small, large) = (stream(&mut cluster, "default", 7, 0), cluster.wanting("default", 1, 4));
    cluster.release(cluster.live(small)[0]);
    cluster.advance(10_000);
    cluster.release(
        cluster
            .scheduler
            .inventory(small, cluster.now)
            .unwrap()
            .containers
            .iter()
            .find(|(_, node)| node.name.as_str() == "a")
            .unwrap()
            .0
            .container
            .grant
            .id,
    );
    assert!(
        cluster.cause(large, "x").detail.contains(" on a, "),
        "{:?}",
        cluster.cause(large, "x")
    );
    let seconds = run_until(&mut cluster, small, |cluster| cluster.holding([large]) == [1]);
    assert_eq!(
        (cluster.grants(large), seconds <= 2 * 60),
        (vec!["x b any".to_owned()], true),
        "{seconds} s"
    );
}

#[test]
fn headroom_is_held_only_under_the_limit_in_the_way_and_only_if_it_can_fill() {
    // Alice is at her own limit, which is no reason to keep bob from the queue's.
    let mut cluster =
        Cluster::sharing(json!({"default": {"max": {"cpu": 8}, "max_per_user": {"cpu": 4}}}))
            .node("a", "r1", 16);
    let (running, _waiting) = (cluster.wanting("default", 99, 1), cluster.wanting("default", 1, 4));
    cluster.advance(60_000);
    cluster.release(cluster.live(running)[0]);
    let bob = cluster.submit_new(NewApp { owner: user("bob", &[]), ..new_app() }).unwrap();
    cluster.ask(bob, json!({"id": "x", "count": 4}));
    assert_eq!(cluster.holding([running, bob]), [3, 4]);

    // The gang and its own master would together be over the maximum.
    let mut cluster = Cluster::sharing(json!({"default": {"max": {"cpu": 8}}})).node("a", "r1", 16);
    let mut with_master = managed(1, false);
    with_master.master.as_mut().unwrap().0 = ask(json!({"id": "x", "launch": {"command": ["am"]}}));
    let job = cluster.submit_new(with_master).unwrap();
    cluster.ask(job, json!({"id": "x", "count": 8, "gang": "g"}));
    cluster.advance(60_000);
    let other = cluster.wanting("default", 9, 1);
    assert_eq!(cluster.holding([other]), [7]);
}
