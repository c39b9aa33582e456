//! Work that does not fit one slice: errands, rests, large calls and large ends.

use creel_common::lifecycle::{CompletionReason, WaitReason};
use creel_common::resource_request::LocalityLevel;
use creel_scheduler::*;
use serde_json::{Value, json};

use crate::cluster::{ended, joining, managed};
use crate::engine::{BUDGET, Engine};

fn engine_of(nodes: usize, resources: &str) -> Engine {
    let node = |at| joining(&format!("n{at}"), &format!("r{}", at / 20), resources, &[]);
    Engine::new(Settings::default(), (0..nodes).map(node))
}

/// A long one, which only the nodes named meet.
fn one_of(names: &[&str]) -> String {
    let absent = (0..200).map(|at| format!("name==x{at}"));
    Vec::from_iter(absent.chain(names.iter().map(|it| format!("name=={it}")))).join("||")
}

fn nodes_of(engine: &Engine, app: creel_common::ids::AppId) -> Vec<&str> {
    engine.of(app).map(|it| it.node.name.as_str()).collect()
}

#[test]
fn a_costly_search_is_made_once_by_an_errand_and_its_warning_on_a_snapshot() {
    let mut engine = engine_of(300, "cpu:8");
    let app = engine.app_of("alice");
    let never = json!({"id": "never", "constraint": one_of(&[])});
    let warnings = engine.ask(app, vec![never]).unwrap();
    assert_eq!(Vec::from_iter(warnings.iter().map(|it| &*it.code)), ["constraint"]);
    engine.ask(app, vec![json!({"id": "x", "count": 8, "constraint": one_of(&["n299"])})]).unwrap();
    engine.settle();
    assert_eq!(nodes_of(&engine, app), ["n299"; 8]);
    assert_eq!(engine.reasons(app, 9), [WaitReason::Constraint]);
    assert!(engine.errands_begun <= 2 && engine.most_work < 3 * BUDGET);
}

#[test]
fn room_that_an_errand_found_is_not_granted_once_it_has_gone() {
    let mut engine = engine_of(300, "cpu:8");
    let (slow, quick) = (engine.app_of("alice"), engine.app_of("bob"));
    let whole = json!({"cpu": 8});
    let either = json!({"id": "x", "resources": whole, "constraint": one_of(&["n298", "n299"])});
    engine.ask(slow, vec![either]).unwrap();
    engine.slice();
    assert_eq!(engine.errands.len(), 1);
    engine.ask(quick, vec![json!({"id": "x", "nodes": ["n298"]})]).unwrap();
    engine.settle();
    assert_eq!([slow, quick].map(|app| nodes_of(&engine, app)), [["n299"], ["n298"]]);
}

#[test]
fn a_node_that_joins_during_an_errand_is_not_missed() {
    let mut engine = engine_of(300, "cpu:8");
    let app = engine.app_of("alice");
    engine.ask(app, vec![json!({"id": "x", "constraint": one_of(&["late"])})]).unwrap();
    engine.slice();
    assert_eq!(engine.errands.len(), 1);
    engine.apply(input::RegisterNode { joining: joining("late", "r0", "cpu:8", &[]) }).unwrap();
    engine.settle();
    assert_eq!(nodes_of(&engine, app), ["late"]);
}

#[test]
fn a_user_who_is_first_in_line_with_costly_asks_holds_up_nobody() {
    let mut engine = engine_of(300, "cpu:8");
    let (heavy, quiet) = (engine.app_of("alice"), engine.app_of("bob"));
    engine.ask(quiet, vec![json!({"id": "x", "count": 100})]).unwrap();
    engine.settle();
    let never = |at| json!({"id": format!("r{at}"), "constraint": one_of(&[&format!("y{at}")])});
    engine.ask(heavy, (0..20).map(never).collect()).unwrap();
    engine.ask(quiet, vec![json!({"id": "x", "count": 101})]).unwrap();
    (0..2).for_each(|_| engine.slice());
    assert_eq!(engine.of(quiet).count(), 101);
}

#[test]
fn a_large_call_keeps_its_priorities_and_its_gangs_and_is_refused_whole() {
    let mut engine = engine_of(1, "cpu:3");
    let app = engine.app_of("alice");
    let mut asks = Vec::from_iter((0..5000).map(|at| json!({"id": format!("r{at}")})));
    asks[4000]["priority"] = (-2).into();
    for member in [1, 4999] {
        (asks[member]["gang"], asks[member]["priority"]) = ("pair".into(), (-1).into());
    }
    let with_mistake: Vec<Value> = asks.iter().cloned().chain([json!({"id": "r7"})]).collect();
    assert_eq!(engine.ask(app, with_mistake).unwrap_err().field.unwrap(), "ask[5000].id");
    assert_eq!(engine.cluster.view(app).usage.outstanding, 0);

    engine.ask(app, asks).unwrap();
    engine.settle();
    let granted = Vec::from_iter(engine.of(app).map(|it| it.request_id.as_str()));
    assert_eq!(granted, ["r4000", "r1", "r4999"]);
    assert_eq!(engine.cluster.journal.gangs.len(), 1);
    assert!(engine.most_changes <= BUDGET);
}

#[test]
fn a_large_application_ends_over_several_slices_even_across_a_restart() {
    let mut engine = engine_of(100, "cpu:64");
    let app = engine.app_of("alice");
    let tasks = json!({"id": "x", "count": 9000, "launch": {"command": ["true"]}});
    engine.ask(app, vec![tasks]).unwrap();
    engine.settle();
    engine.apply(input::Kill { app, by: String::new() }).unwrap();
    engine.slice();
    assert!((1..=BUDGET).contains(&engine.cluster.journal.stops.len()));
    assert_eq!(engine.cluster.scheduler.check(), Vec::<String>::new());
    engine.cluster.restart();
    assert_eq!(
        [engine.cluster.journal.stops.len(), engine.cluster.journal.grants.len()],
        [6400; 2]
    );
}

#[test]
fn a_snapshot_stays_as_it_was() {
    let mut engine = engine_of(40, "cpu:2");
    let app = engine.app_of("alice");
    engine.ask(app, vec![json!({"id": "x", "count": 30})]).unwrap();
    engine.settle();
    let snapshot = engine.cluster.scheduler.snapshot();
    engine.apply(input::Kill { app, by: String::new() }).unwrap();
    engine.settle();
    assert_eq!(engine.cluster.scheduler.cluster().usage.live_containers, 0);
    assert_eq!(snapshot.inventory(app, engine.cluster.now).unwrap().containers.len(), 30);
    assert_eq!(snapshot.check(), Vec::<String>::new());
}

#[test]
fn a_gang_of_gpus_is_packed_for_the_cost_of_the_nodes_that_changed() {
    let mut engine = engine_of(600, "cpu:8;gpu:4");
    let app = engine.app_of("alice");
    for round in 0..4 {
        let gang =
            json!({"id": format!("g{round}"), "gang": "g", "count": 6, "resources": {"gpu": 1}});
        engine.most_work = 0;
        engine.ask(app, vec![gang]).unwrap();
        engine.settle();
    }
    let mut used = nodes_of(&engine, app);
    used.dedup();
    assert_eq!((used.len(), engine.errands_begun), (6, 0));
    assert!(engine.most_work < 100, "{}", engine.most_work);
}

#[test]
fn many_grants_expire_and_many_of_a_failed_attempt_end_over_several_slices() {
    for fails in [false, true] {
        let mut engine = engine_of(100, "cpu:64");
        let app = engine.apply(input::Submit { new: managed(2, false) }).unwrap().id;
        engine.settle();
        engine.ask(app, vec![json!({"id": "x", "count": 5000})]).unwrap();
        engine.settle();
        engine.most_changes = 0;
        if fails {
            let master = engine.of(app).next().unwrap().container;
            let (node, reports) =
                ("n0".parse().unwrap(), vec![ended(master, CompletionReason::Exited)]);
            engine.apply(input::NodeReports { node, session: 1 << 32 | 1, reports }).unwrap();
        } else {
            engine.cluster.now = engine.cluster.now + Settings::default().unlaunched_timeout;
        }
        engine.settle();
        assert_eq!(engine.of(app).count(), 1, "only a master is left");
        assert!(engine.most_changes < BUDGET, "{}", engine.most_changes);
    }
}

#[test]
fn costly_gangs_that_do_not_fit_come_to_rest() {
    let mut engine = engine_of(300, "cpu:8");
    let (app, other) = (engine.app_of("alice"), engine.app_of("bob"));
    let member = |(at, priority): (usize, i32)| {
        let gang = ["first", "second"][at % 2];
        json!({"id": format!("r{at}"), "gang": gang, "count": 1000, "priority": priority})
    };
    engine.ask(app, [0, 0, 2, 2, 1, 1].into_iter().enumerate().map(member).collect()).unwrap();
    engine.ask(other, vec![json!({"id": "x"})]).unwrap();
    engine.settle();
    let release = Vec::from_iter(engine.of(other).map(|it| it.container));
    engine.call(other, Allocation { release, ..Allocation::default() }).unwrap();
    engine.settle();
    assert!((2..20).contains(&engine.errands_begun), "{}", engine.errands_begun);
}

#[test]
fn a_master_whose_search_is_costly_starts_again_off_the_node_where_it_failed() {
    let node =
        |at| joining(&format!("n{at}"), "r0", "cpu:8", if at < 200 { &["ssd"] } else { &[] });
    let mut engine = Engine::new(Settings::default(), (0..600).map(node));
    let (mut new, elsewhere) =
        (managed(2, false), Vec::from_iter((200..450).map(|at| format!("n{at}"))));
    let (ask, _) = new.master.as_mut().unwrap();
    let names = Vec::from_iter(elsewhere.iter().map(|it| format!("name=={it}")));
    ask.constraint = Some(format!("{}||name==n198||name==n199", names.join("||")).parse().unwrap());
    ask.needs_labels = Some(vec!["ssd".parse().unwrap()]);
    let app = engine.apply(input::Submit { new }).unwrap().id;
    engine.settle();
    assert_eq!(nodes_of(&engine, app), ["n198"]);
    let reports = vec![ended(engine.of(app).next().unwrap().container, CompletionReason::Exited)];
    let (node, session) = ("n198".parse().unwrap(), 1 << 32 | 199);
    engine.apply(input::NodeReports { node, session, reports }).unwrap();
    engine.settle();
    assert_eq!(nodes_of(&engine, app), ["n199"]);
}

#[test]
fn room_on_the_rack_of_a_named_node_is_not_rack_local_once_that_node_has_moved() {
    let mut engine = engine_of(300, "cpu:8");
    let app = engine.app_of("alice");
    let ask = json!({
        "id": "x", "nodes": ["n280"], "relax_locality": true, "locality_wait": "0s",
        "constraint": one_of(&["n299"]),
    });
    engine.apply(input::Delegate { above: 1 }).unwrap();
    engine.ask(app, vec![ask]).unwrap();
    engine.slice();
    assert_eq!(engine.errands.len(), 1);
    engine.apply(input::RegisterNode { joining: joining("n280", "r0", "cpu:8", &[]) }).unwrap();
    engine.settle();
    let grants = Vec::from_iter(engine.of(app).map(|it| (it.node.name.as_str(), &it.kind)));
    assert!(
        matches!(grants[..], [("n299", EventKind::Granted { locality: LocalityLevel::Any, .. })]),
        "{grants:?}"
    );
}

#[test]
fn ending_a_large_gang_takes_work_in_proportion_to_its_size() {
    let mut engine = engine_of(100, "cpu:64");
    let app = engine.app_of("alice");
    engine.ask(app, vec![json!({"id": "x", "count": 6400, "gang": "all"})]).unwrap();
    engine.settle();
    let meter = Meter::start();
    engine.apply(input::Kill { app, by: String::new() }).unwrap();
    engine.settle();
    assert_eq!(engine.of(app).count(), 0);
    assert!(meter.attempts() < 6400, "{}", meter.attempts());
}
