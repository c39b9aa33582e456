//! What one user can make the scheduler hold.

use creel_common::launch::LaunchSpec;
use creel_common::problem::Code;
use creel_common::resource_request::Ask;
use creel_scheduler::*;
use serde_json::json;

use crate::cluster::{Cluster, ask, new_app, user};

fn small() -> Cluster {
    Cluster::with(Settings { max_state_per_user: 1, ..Settings::default() })
}

#[test]
fn the_quota_binds_all_of_a_users_applications_and_nobody_elses() {
    let mut cluster = small();
    let avoiding = |id: &str| {
        let names = Vec::from_iter((0..10_000).map(|at| format!("n{at}")));
        Allocation { ask: vec![ask(json!({"id": id, "avoid_nodes": names}))], ..Default::default() }
    };
    let (first, second) = (cluster.app(), cluster.app());
    let others = cluster.submit_new(NewApp { owner: user("bob", &[]), ..new_app() }).unwrap();
    cluster.call(first, avoiding("x")).unwrap();
    cluster.restart();
    let refusal = cluster.call(second, avoiding("x")).unwrap_err();
    assert_eq!(refusal.code, Code::LimitExceeded);
    assert!(refusal.detail.contains("alice") && refusal.detail.contains("max_state_per_user"));
    cluster.call(others, avoiding("x")).unwrap();
    cluster.call(first, avoiding("x")).expect("it adds nothing");

    cluster.ask(first, json!({"id": "x", "avoid_nodes": []}));
    cluster.call(second, avoiding("x")).expect("a change gave the room back");
    cluster.kill(second);
    cluster.call(first, avoiding("y")).expect("an end gave the room back");
}

#[test]
fn applications_count_and_shared_terms_count_once() {
    let mut cluster = small();
    let (app, spec) = (cluster.app(), json!({"command": ["x".repeat(50_000)]}));
    for at in 0..100 {
        cluster.ask(app, json!({"id": format!("r{at}"), "launch": spec}));
    }
    let accepted = (0..200).take_while(|_| cluster.submit(None, 0).is_ok()).count();
    assert!((100..128).contains(&accepted), "{accepted}");
}

#[test]
fn the_specs_of_live_containers_count() {
    let mut cluster = small().node("a", "r1", 3);
    let app = cluster.wanting("default", 3, 1);
    let launch = |container| {
        let spec = LaunchSpec::command(["x".repeat(100_000)].into_iter().cycle().take(4));
        Allocation { launch: vec![(container, spec.into())], ..Default::default() }
    };
    let [first, second, third] = cluster.live(app).try_into().unwrap();
    cluster.call(app, launch(first)).unwrap();
    cluster.call(app, launch(second)).unwrap();
    assert_eq!(cluster.call(app, launch(third)).unwrap_err().code, Code::LimitExceeded);
    cluster.call(app, launch(second)).expect("a repeat adds nothing");
    cluster.release(first);
    cluster.confirm_stops();
    cluster.call(app, launch(third)).unwrap();
}

#[test]
fn a_change_that_copies_shared_lists_is_counted_and_bounded() {
    let names = Vec::from_iter((0..5000).map(|at| format!("n{at}")));
    for (quota, cause) in [(1, "max_state_per_user"), (2048, "to copy")] {
        let mut cluster =
            Cluster::with(Settings { max_state_per_user: quota, ..Settings::default() });
        let app = cluster.app();
        let each = |fields: &dyn Fn(i32) -> Ask| Allocation {
            ask: (0..120)
                .map(|at| Ask { id: format!("r{at}").parse().unwrap(), ..fields(at) })
                .collect(),
            ..Default::default()
        };
        let avoiding = ask(json!({"id": "x", "avoid_nodes": names}));
        cluster.call(app, each(&|_| avoiding.clone())).unwrap();
        cluster.call(app, each(&|_| ask(json!({"id": "x", "count": 2})))).unwrap();
        cluster.call(app, each(&|_| ask(json!({"id": "x", "priority": 1})))).unwrap();
        let refusal = cluster.call(app, each(&|at| ask(json!({"id": "x", "priority": at}))));
        assert!(refusal.unwrap_err().detail.contains(cause), "{cause}");
    }
}

#[test]
fn a_large_call_that_has_been_checked_is_applied_whole_however_long_it_takes() {
    let mut cluster = small().node("a", "r1", 1);
    let (app, other) = (cluster.app(), cluster.app());
    let asks = (0..2500).map(|at| ask(json!({"id": format!("r{at}"), "priority": -(at / 2499)})));
    let call = Allocation { ask: asks.collect(), ..Default::default() };
    cluster.apply(input::HoldGrants { app, is_held: true }).unwrap();
    let pieces = cluster.scheduler.snapshot().cut_into_pieces(app, call.into()).unwrap();
    let names = Vec::from_iter((0..10_000).map(|at| format!("n{at}")));
    cluster.ask(other, json!({"id": "x", "count": 0, "avoid_nodes": names}));
    for piece in pieces {
        cluster.apply(input::Allocate { app, call: piece.into() }).unwrap();
        cluster.advance(100_000);
    }
    cluster.apply(input::HoldGrants { app, is_held: false }).unwrap();
    cluster.settle();
    assert_eq!(cluster.request(app, "r2499").granted, 1, "the most urgent, which came last");
}
