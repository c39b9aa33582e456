//! Applications that start after others.

use creel_common::ids::AppId;
use creel_common::lifecycle::{AppState, FinalStatus, WaitReason};
use creel_common::problem::Code;
use creel_scheduler::{NewApp, input};
use serde_json::json;

use crate::cluster::{Cluster, new_app};

fn after(cluster: &mut Cluster, awaited: &[AppId]) -> AppId {
    let after = awaited.iter().map(|id| (*id, AppState::Accepted)).collect();
    cluster.submit_new(NewApp { after, ..new_app() }).unwrap()
}

fn finishing(app: AppId, status: FinalStatus) -> input::Finish {
    input::Finish { app, status, diagnostics: String::new() }
}

#[test]
fn it_is_granted_nothing_until_all_have_succeeded_even_across_a_restart() {
    let mut cluster = Cluster::three_nodes(4);
    let [first, second] = [cluster.app(), cluster.app()];
    let app = after(&mut cluster, &[first, second, first]);
    cluster.ask(app, json!({"id": "x"}));
    cluster.apply(finishing(first, FinalStatus::Succeeded)).unwrap();
    cluster.settle();
    cluster.restart();
    assert_eq!(cluster.reason(app, "x"), WaitReason::After);
    assert_eq!(cluster.cause(app, "x").detail, format!("it is to start after {second}"));

    // The resource manager dies with the end stored, and before it has acted on that.
    cluster.apply(finishing(second, FinalStatus::Succeeded)).unwrap();
    let output = cluster.scheduler.take_output();
    cluster.journal.append(output.journal);
    cluster.restart();
    cluster.settle();
    assert_eq!(cluster.live(app).len(), 1);
    assert!(cluster.record(second).settled);
}

#[test]
fn a_failure_ends_a_long_chain_a_few_at_a_time() {
    let mut cluster = Cluster::three_nodes(4);
    let mut chain = vec![cluster.app()];
    for _ in 0..300 {
        chain.push(after(&mut cluster, &chain[chain.len() - 1..]));
    }
    cluster.apply(input::Kill { app: chain[0], by: "alice".to_owned() }).unwrap();
    cluster.apply(input::Schedule { budget: 64 }).unwrap();
    assert_eq!(cluster.view(chain[300]).record.state, AppState::Accepted);
    cluster.settle();
    for (at, how) in [(1, "was killed"), (300, "failed")] {
        let record = cluster.record(chain[at]);
        let cause = format!("it was to start after {}, which {how}", chain[at - 1]);
        assert_eq!((record.state, &record.diagnostics), (AppState::Failed, &cause));
    }
}

#[test]
fn one_that_has_settled_counts_as_the_store_has_it() {
    let mut cluster = Cluster::three_nodes(4);
    let earlier = cluster.app();
    cluster.kill(earlier);
    let mut submit =
        |state| cluster.submit_new(NewApp { after: vec![(earlier, state)], ..new_app() });
    assert_eq!(submit(AppState::Running).unwrap_err().code, Code::Unavailable);
    let [free, doomed] = [AppState::Finished, AppState::Killed].map(|it| submit(it).unwrap());
    cluster.ask(free, json!({"id": "x"}));
    assert_eq!((cluster.live(free).len(), cluster.record(doomed).state), (1, AppState::Failed));
}

#[test]
fn one_that_waits_takes_no_place_among_the_running_and_may_be_killed() {
    let mut cluster =
        Cluster::sharing(json!({"default": {"max_running_apps": 2}})).node("a", "r1", 4);
    let first = cluster.app();
    let [waiting, killed] = [(); 2].map(|()| after(&mut cluster, &[first]));
    let other = cluster.app();
    cluster.ask(other, json!({"id": "x"}));
    cluster.ask(waiting, json!({"id": "x"}));
    cluster.kill(killed);
    assert_eq!(cluster.holding([waiting, other]), [0, 1]);
    cluster.apply(finishing(first, FinalStatus::Succeeded)).unwrap();
    cluster.settle();
    assert_eq!(cluster.holding([waiting, other]), [1, 1]);
}
