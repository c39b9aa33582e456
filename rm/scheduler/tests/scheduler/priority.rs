//! Priority moves nothing between queues, and beyond its cap nothing between users.

use creel_common::ids::AppId;
use creel_scheduler::*;
use serde_json::{Value, json};

use crate::cluster::*;

fn start(cluster: &mut Cluster, (name, queue): (&str, &str), priority: i32, count: u64) -> AppId {
    let (owner, queue) = (user(name, &[]), Some(queue.to_owned()));
    let app = cluster.submit_new(NewApp { owner, queue, priority, ..new_app() }).unwrap();
    cluster.ask(app, json!({"id": "x", "count": count, "launch": {"command": ["true"]}}));
    app
}

fn shares<const N: usize>(queue: Value, apps: [(&str, i32); N]) -> [usize; N] {
    let mut cluster = Cluster::sharing(json!({"default": queue}));
    let apps = apps.map(|(name, priority)| start(&mut cluster, (name, "default"), priority, 99));
    cluster.restart();
    cluster.node("a", "r1", 20).holding(apps)
}

#[test]
fn with_no_settings_a_priority_orders_only_its_users_own_work() {
    assert_eq!(shares(json!({}), [("alice", i32::MAX), ("bob", 0)]), [10, 10]);
    assert_eq!(shares(json!({}), [("alice", 0), ("alice", 7), ("bob", 0)]), [0, 10, 10]);
    assert_eq!(shares(json!({}), [("alice", 7), ("alice", 7), ("bob", 0), ("bob", 0)]), [5; 4]);
    assert_eq!(shares(json!({}), [("alice", -1), ("bob", 0)]), [0, 20]);
    assert_eq!(shares(json!({"order": "fifo"}), [("bob", 0), ("alice", 7)]), [20, 0]);
    assert_eq!(
        shares(json!({"user_weights": {}}), [("alice", 1), ("alice", 7), ("bob", 0)]),
        [0, 10, 10]
    );
    assert_eq!(shares(json!({"max_app_priority": 9}), [("alice", 7), ("bob", 0)]), [20, 0]);
}

#[test]
fn a_priority_above_the_cap_is_warned_of_and_an_admins_stands() {
    let mut cluster = Cluster::new();
    let [low, high, bob] = [("alice", 0), ("alice", 5), ("bob", 0)]
        .map(|(name, priority)| start(&mut cluster, (name, "default"), priority, 99));
    let warnings = &cluster.record(high).submission_warnings;
    assert!(warnings.iter().any(|it| it.detail.contains("queues.default.max_app_priority")));
    let raise = |priority| Change { priority: Some(priority), ..Change::default() };
    cluster.change(low, raise(9), &user("alice", &[])).unwrap();
    let mut cluster = cluster.node("a", "r1", 10);
    assert_eq!(cluster.holding([low, high, bob]), [5, 0, 5]);

    cluster.change(bob, raise(1), &admin()).unwrap();
    cluster.restart();
    assert_eq!(cluster.node("b", "r1", 10).holding([low, high, bob]), [5, 0, 15]);
}

/// What each loses when a third queue takes back 8 of 20 CPUs. The first has run longest.
fn losses(cap: Value, nodes: u32, apps: [((&str, &str), i32, u64); 3]) -> [usize; 3] {
    let queue = json!({"max_app_priority": cap});
    let mut cluster =
        Cluster::sharing(json!({"a": queue, "b": queue, "c": {"guaranteed": {"cpu": 8}}}));
    for node in 0..nodes {
        cluster = cluster.node(&format!("n{node}"), "r1", 20 / nodes);
    }
    let apps = apps.map(|(who, priority, count)| {
        let app = start(&mut cluster, who, priority, count);
        cluster.advance(5000);
        app
    });
    let owed = start(&mut cluster, ("carol", "c"), 0, 8);
    cluster.advance(16_000);
    cluster.confirm_stops();
    cluster.advance(1000);
    assert_eq!(cluster.holding([owed]), [8]);
    apps.map(|app| cluster.notices(app).len())
}

#[test]
fn priority_chooses_victims_only_within_a_queue() {
    for (cap, nodes) in [(json!(null), 1), (json!(9), 1), (json!(null), 4), (json!(9), 4)] {
        let with = |priority| {
            let apps =
                [(("bob", "b"), 0, 10), (("alice", "a"), 0, 1), (("alice", "a"), priority, 9)];
            losses(cap.clone(), nodes, apps)
        };
        assert_eq!((with(0), with(1)), ([0, 0, 8], [0, 1, 7]), "{cap} {nodes}");
    }
}

#[test]
fn a_priority_above_the_cap_pushes_no_loss_onto_another_user() {
    let apps = [(("bob", "a"), 0, 10), (("alice", "a"), 0, 1), (("alice", "a"), 1, 9)];
    assert_eq!(losses(json!(null), 1, apps), [0, 1, 7]);
    assert_eq!(losses(json!(1), 1, apps), [7, 1, 0]);
}

#[test]
fn a_queued_application_takes_only_the_turn_of_its_own_queue_or_user() {
    let two_queues = [(("alice", "a"), 0), (("bob", "b"), 0), (("carol", "a"), 5)];
    let one_queue = [(("alice", "b"), 0), (("bob", "b"), 0), (("alice", "b"), 5)];
    for waiting in [two_queues, one_queue] {
        let queues =
            json!({"p": {"max_running_apps": 1}, "p.a": {"max_app_priority": 9}, "p.b": {}});
        let mut cluster = Cluster::sharing(queues).node("n", "r1", 4);
        let first = start(&mut cluster, ("dave", "b"), 0, 1);
        let apps = waiting.map(|(who, priority)| start(&mut cluster, who, priority, 1));
        for (ending, expected) in [(first, [0, 0, 1]), (apps[2], [0, 1, 0]), (apps[1], [1, 0, 0])] {
            cluster.kill(ending);
            assert_eq!(cluster.holding(apps), expected);
        }
    }
}

#[test]
fn an_id_that_was_reserved_earlier_does_not_pass_a_higher_priority() {
    let mut cluster = Cluster::sharing(json!({"default": {"max_running_apps": 1}}));
    let (running, reserved) = (cluster.app(), cluster.apply(input::ReserveAppId {}).unwrap());
    let urgent = cluster.submit(None, 10).unwrap();
    let finish = |cluster: &mut Cluster, app| {
        cluster.apply(input::Kill { app, by: "alice".to_owned() }).unwrap();
        cluster.settle();
    };
    let late = cluster.submit_new(NewApp { id: Some(reserved), ..new_app() }).unwrap();
    finish(&mut cluster, running);
    assert_eq!([urgent, late].map(|app| cluster.record(app).is_queued), [false, true]);
    finish(&mut cluster, urgent);
    assert!(!cluster.record(late).is_queued);
}
