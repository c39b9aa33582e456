//! Preemption, reservations and displacements on a cluster so large that errands plan them.

use creel_common::ids::AppId;
use creel_common::launch::LaunchSpec;
use creel_common::lifecycle::WaitReason;
use creel_common::time::Span;
use creel_scheduler::*;
use serde_json::json;

use crate::cluster::{ask, joining, managed, settings};
use crate::engine::{BUDGET, Engine};

const NODES: usize = 300;
const HALF: usize = NODES * 32;

fn node(at: usize) -> RegisteringNode {
    joining(&format!("n{at}"), &format!("r{}", at / 20), "cpu:64", &[])
}

/// Queue `b` has borrowed the whole cluster, and `a` has just asked for `count` containers.
fn reclaiming(count: usize) -> (Engine, AppId, AppId) {
    let halves = settings(json!({"a": {"guaranteed": "50%"}, "b": {"guaranteed": "50%"}}));
    let mut engine = Engine::new(halves, (0..NODES).map(node));
    let [borrower, owner] = ["b", "a"].map(|name| engine.app_of(name));
    engine.ask(borrower, vec![json!({"id": "x", "count": 2 * HALF})]).unwrap();
    engine.settle();
    (engine.most_work, engine.most_changes) = (0, 0);
    engine.ask(owner, vec![json!({"id": "x", "count": count})]).unwrap();
    (engine, borrower, owner)
}

/// Returns with the pass that is due at the end of the grace still being planned.
fn reach_the_deadline(engine: &mut Engine) {
    engine.settle();
    engine.cluster.now = engine.cluster.now + engine.cluster.settings.preemption_grace;
    engine.slice();
    assert_eq!(engine.errands.len(), 1);
}

#[test]
fn half_a_cluster_is_taken_back_in_one_grace_and_no_slice_is_long() {
    let (mut engine, borrower, owner) = reclaiming(2 * HALF);
    reach_the_deadline(&mut engine);
    assert_eq!([borrower, owner].map(|app| engine.of(app).count()), [2 * HALF, 0]);
    engine.settle();
    assert_eq!([borrower, owner].map(|app| engine.of(app).count()), [HALF, HALF]);
    assert!(engine.most_work < 3 * BUDGET, "{}", engine.most_work);
    assert!(engine.most_changes < 3 * BUDGET, "{}", engine.most_changes);
}

#[test]
fn nothing_is_stopped_for_what_was_withdrawn_while_it_was_planned() {
    let (mut engine, borrower, owner) = reclaiming(10);
    reach_the_deadline(&mut engine);
    engine.ask(owner, vec![json!({"id": "x", "count": 3})]).unwrap();
    engine.settle();
    assert_eq!([borrower, owner].map(|app| engine.of(app).count()), [2 * HALF - 3, 3]);
}

#[test]
fn nothing_is_stopped_for_a_queue_that_has_reached_its_guarantee_while_it_was_planned() {
    let (mut engine, borrower, owner) = reclaiming(2 * HALF);
    reach_the_deadline(&mut engine);
    engine.apply(input::RegisterNode { joining: joining("new", "r0", "cpu:64", &[]) }).unwrap();
    while engine.of(owner).count() < 64 {
        engine.slice();
    }
    engine.end_errand();
    (0..100).for_each(|_| engine.slice());
    assert_eq!([borrower, owner].map(|app| engine.of(app).count()), [HALF + 64, HALF]);
}

#[test]
fn nothing_is_stopped_for_a_guarantee_that_a_reload_has_taken_away() {
    let (mut engine, borrower, _) = reclaiming(10);
    reach_the_deadline(&mut engine);
    let settings = settings(json!({"a": {}, "b": {"guaranteed": "50%"}}));
    engine.apply(input::Reload { settings }).unwrap();
    engine.settle();
    assert_eq!(engine.of(borrower).count(), 2 * HALF);
}

#[test]
fn nothing_is_stopped_on_a_node_that_has_ceased_to_suit_while_it_was_planned() {
    let (mut engine, borrower, owner) = reclaiming(10);
    let label = |engine: &mut Engine, labels| {
        let (node, labels) = ("n7".parse().unwrap(), serde_json::from_value(labels).unwrap());
        engine.apply(input::LabelNode { node, labels }).unwrap();
    };
    label(&mut engine, json!({"ssd": true}));
    engine.ask(owner, vec![json!({"id": "y", "needs_labels": ["ssd"], "priority": 1})]).unwrap();
    reach_the_deadline(&mut engine);
    label(&mut engine, json!({}));
    engine.settle();
    assert_eq!([borrower, owner].map(|app| engine.of(app).count()), [2 * HALF - 10, 10]);
}

#[test]
fn a_request_that_comes_during_a_pass_gets_the_next() {
    let (mut engine, _, owner) = reclaiming(10);
    reach_the_deadline(&mut engine);
    engine.ask(owner, vec![json!({"id": "late", "count": 5})]).unwrap();
    for wait in [Span::ZERO, Span::from_secs(1), engine.cluster.settings.preemption_grace] {
        engine.cluster.now = engine.cluster.now + wait;
        engine.settle();
    }
    assert_eq!(engine.of(owner).count(), 15);
}

#[test]
fn a_large_gang_reserves_without_holding_up_a_slice_and_starts_once_its_room_is_free() {
    const MANY: usize = 3000;
    let mut engine = Engine::new(Settings::default(), (0..MANY).map(node));
    let (small, large) = (engine.app_of("alice"), engine.app_of("bob"));
    let halves = |count| json!({"id": "x", "count": count, "resources": {"cpu": 32}});
    engine.ask(small, vec![halves(2 * MANY)]).unwrap();
    engine.settle();
    let gang = json!({"id": "x", "count": MANY, "resources": {"cpu": 64}, "gang": "all"});
    engine.ask(large, vec![gang]).unwrap();
    engine.ask(small, vec![halves(10 * MANY)]).unwrap();
    engine.settle();
    engine.cluster.now = engine.cluster.now + engine.cluster.settings.reserve_after;
    engine.most_work = 0;
    let release = |engine: &mut Engine, count| {
        let release = engine.of(small).map(|it| it.container).take(count).collect();
        engine.call(small, Allocation { release, ..Allocation::default() }).unwrap();
        engine.settle();
    };
    release(&mut engine, 1);
    assert_eq!(engine.reasons(large, 1), [WaitReason::Reserving]);
    assert!(engine.most_work < 3 * BUDGET, "{}", engine.most_work);
    release(&mut engine, 2 * MANY);
    assert_eq!([small, large].map(|app| engine.of(app).count()), [0, MANY]);
}

/// Two masters, on n0 and n1, keep out a gang that needs every node but one. An errand has just set out.
fn displacing() -> (Engine, impl Fn(&Engine) -> u32) {
    const MANY: usize = 3000;
    let mut engine = Engine::new(Settings::default(), (0..MANY).map(node));
    let jobs = ["n0", "n1"].map(|node| {
        let (mut new, launch) =
            (managed(5, true), json!({"command": LaunchSpec::JOB_MASTER_COMMAND}));
        new.master.as_mut().unwrap().0 = ask(json!({"id": "x", "nodes": [node], "launch": launch}));
        engine.apply(input::Submit { new }).unwrap().id
    });
    engine.settle();
    let large = engine.app_of("bob");
    let gang = json!({"id": "x", "count": MANY - 1, "resources": {"cpu": 64}, "gang": "all"});
    engine.ask(large, vec![gang]).unwrap();
    engine.settle();
    engine.most_work = 0;
    engine.cluster.now = engine.cluster.now + Span::from_secs(2);
    engine.slice();
    assert_eq!(engine.errands.len(), 1);
    let restarts =
        move |it: &Engine| jobs.iter().map(|id| it.cluster.journal.apps[id].attempt - 1).sum();
    (engine, restarts)
}

#[test]
fn a_master_makes_way_for_a_large_gang_without_holding_up_a_slice() {
    let (mut engine, restarts) = displacing();
    engine.settle();
    assert!(engine.most_work < 3 * BUDGET, "{}", engine.most_work);
    assert_eq!(restarts(&engine), 1);
}

#[test]
fn a_move_whose_nodes_were_used_while_it_was_planned_is_planned_again() {
    let (mut engine, restarts) = displacing();
    let other = engine.app_of("carol");
    engine.ask(other, ["n0", "n1"].map(|it| json!({"id": it, "nodes": [it]})).into()).unwrap();
    engine.slice();
    engine.apply(input::Kill { app: other, by: String::new() }).unwrap();
    // The scan that this brings comes and goes before the errand is back.
    for _ in 0..2 {
        engine.slice();
        engine.cluster.now = engine.cluster.now + Span::from_secs(2);
    }
    engine.settle();
    assert_eq!(restarts(&engine), 0);
    engine.cluster.now = engine.cluster.now + Span::from_secs(2);
    engine.settle();
    assert_eq!(restarts(&engine), 1);
}
