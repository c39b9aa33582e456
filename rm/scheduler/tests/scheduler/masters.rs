//! Masters keep out of the way of tasks, and a wait that they make endless says so.

use creel_common::ids::AppId;
use creel_common::launch::LaunchSpec;
use creel_common::lifecycle::{FinalStatus, WaitReason};
use creel_scheduler::{Allocation, NewApp, input};
use serde_json::{Value, json};

use crate::cluster::*;

fn nodes(queue: Value, names: &[&str]) -> Cluster {
    let mut cluster = Cluster::sharing(json!({"default": queue}));
    for name in names {
        cluster.join(joining(name, "r1", "cpu:4;memory:1GiB", &[])).unwrap();
    }
    cluster
}

/// One whose master, of 64 MiB, first goes to one of `nodes`.
fn with_master(mut new: NewApp, command: &[&str], nodes: &[&str]) -> NewApp {
    new.master.as_mut().unwrap().0 = ask(json!({
        "id": "x", "resources": {"cpu": 0, "memory": 64}, "nodes": nodes, "launch": {"command": command},
    }));
    new
}

fn submit(cluster: &mut Cluster, command: &[&str], nodes: &[&str]) -> AppId {
    cluster.submit_new(with_master(managed(5, true), command, nodes)).unwrap()
}

fn job(cluster: &mut Cluster, nodes: &[&str]) -> AppId {
    submit(cluster, &LaunchSpec::JOB_MASTER_COMMAND, nodes)
}

fn whole_nodes(count: u64) -> Value {
    let mut ask = json!({"id": "x", "count": count, "resources": {"cpu": 4, "memory": "1GiB"}});
    if count > 1 {
        ask["gang"] = json!("g");
    }
    ask
}

/// Ends each job once it has its tasks and a master. Returns how many masters each has had.
fn run_all<const N: usize>(cluster: &mut Cluster, apps: [AppId; N]) -> [u32; N] {
    let mut left = apps.to_vec();
    for _ in 0..10 {
        cluster.advance(2000);
        cluster.confirm_stops();
        left.retain(|app| {
            let is_served = cluster.request(*app, "x").outstanding == 0
                && cluster.view(*app).master_container.is_some();
            if is_served {
                cluster
                    .apply(input::Finish {
                        app: *app,
                        status: FinalStatus::Succeeded,
                        diagnostics: String::new(),
                    })
                    .unwrap();
                cluster.advance(10_000);
                cluster.confirm_stops();
            }
            !is_served
        });
    }
    assert_eq!(left, []);
    assert!(apps.iter().all(|app| cluster.record(*app).failures.is_empty()));
    apps.map(|app| cluster.record(app).attempt)
}

#[test]
fn masters_gather_so_that_jobs_of_whole_nodes_finish() {
    for (names, count) in [(&["a", "b"][..], 1), (&["a", "b", "c"], 2)] {
        let mut cluster = nodes(json!({}), names);
        let apps = [(); 2].map(|()| job(&mut cluster, &[]));
        apps.iter().for_each(|app| drop(cluster.ask(*app, whole_nodes(count))));
        assert_eq!(run_all(&mut cluster, apps), [1, 1]);
    }
}

#[test]
fn masters_that_are_spread_are_moved_together() {
    for (names, count) in [(&["a", "b"][..], 1), (&["a", "b", "c"], 2)] {
        let mut cluster = nodes(json!({}), names);
        let apps = ["a", "b"].map(|node| job(&mut cluster, &[node]));
        apps.iter().for_each(|app| drop(cluster.ask(*app, whole_nodes(count))));
        assert!(cluster.cause(apps[0], "x").detail.contains("about to be moved"));
        assert_eq!(run_all(&mut cluster, apps), [2, 1]);
    }
}

#[test]
fn a_master_leaves_the_only_node_that_its_task_may_use() {
    let mut cluster = nodes(json!({}), &["a", "b"]);
    let app = job(&mut cluster, &[]);
    cluster.ask(app, json!({"id": "x", "nodes": ["a"], "relax_locality": false, "resources": {"memory": "1GiB"}}));
    assert_eq!(run_all(&mut cluster, [app]), [2]);
}

#[test]
fn a_master_leaves_an_idle_node_for_one_that_has_a_service() {
    let mut cluster = nodes(json!({}), &["a", "b"]);
    let (app, service) = (job(&mut cluster, &["a"]), cluster.app());
    cluster.ask(service, json!({"id": "x", "nodes": ["b"]}));
    cluster.ask(app, whole_nodes(1));
    cluster.advance(9000);
    assert_eq!(cluster.record(app).attempt, 1);
    assert_eq!(run_all(&mut cluster, [app]), [2]);
}

#[test]
fn jobs_that_fit_only_one_at_a_time_take_turns() {
    let limit = json!({"memory": "1GiB"});
    for (queue, names) in [
        (json!({}), &["a"][..]),
        (json!({"max": limit}), &["a", "b"]),
        (json!({"max_per_user": limit}), &["a", "b"]),
    ] {
        let mut cluster = nodes(queue, names);
        let apps = [(); 3].map(|()| job(&mut cluster, &[]));
        let task = json!({"id": "x", "resources": {"memory": 960}});
        apps.iter().for_each(|app| drop(cluster.ask(*app, task.clone())));
        assert_eq!(run_all(&mut cluster, apps)[0], 1);
    }
}

#[test]
fn a_built_in_master_gives_its_room_to_its_own_job_and_any_other_says_that_it_is_in_the_way() {
    let limit = json!({"memory": "1GiB"});
    let one_each = json!({"id": "x", "gang": "g", "count": 2, "max_per_node": 1, "resources": {"memory": 1000}});
    for (queue, names, task, setting) in [
        (json!({}), &["a"][..], whole_nodes(1), "resources"),
        (json!({}), &["a", "b"], whole_nodes(2), "resources"),
        (json!({}), &["a", "b"], one_each, "resources"),
        (json!({"max": limit}), &["a", "b"], whole_nodes(1), "queues.default.max"),
        (
            json!({"max_per_user": limit}),
            &["a", "b"],
            whole_nodes(1),
            "queues.default.max_per_user",
        ),
    ] {
        let mut cluster = nodes(queue, names);
        let apps = [(); 3].map(|()| job(&mut cluster, &[]));
        apps.iter().for_each(|app| drop(cluster.ask(*app, task.clone())));
        assert!(cluster.cause(apps[0], "x").detail.contains("about to give up its room"));
        assert_eq!(run_all(&mut cluster, apps)[0], 1);

        let app = submit(&mut cluster, &["mine"], &[]);
        assert_eq!(cluster.ask(app, task), ["master_in_the_way"]);
        cluster.advance(600_000);
        let cause = cluster.cause(app, "x");
        assert!(cause.detail.contains("never start while its own master"), "{}", cause.detail);
        assert_eq!((cause.setting.unwrap().as_str(), cluster.record(app).attempt), (setting, 1));
    }
}

#[test]
fn a_user_has_one_uncharged_master_on_a_node_at_most_even_after_a_restart() {
    let mut cluster = nodes(json!({}), &["a"]);
    let service = cluster.wanting("default", 1, 1);
    cluster
        .call(
            service,
            Allocation {
                launch: vec![(cluster.live(service)[0], spec())],
                ..Allocation::default()
            },
        )
        .unwrap();
    let apps = [(); 3].map(|()| job(&mut cluster, &[]));
    apps.iter().for_each(|app| drop(cluster.ask(*app, whole_nodes(1))));
    let uncharged = |cluster: &Cluster| {
        let views = apps.iter().map(|app| cluster.view(*app));
        views.filter(|it| it.master_container.is_some() && it.usage.allocated.is_zero()).count()
    };
    cluster.advance(60_000);
    assert_eq!(uncharged(&cluster), 1);
    cluster.restart();
    cluster.advance(60_000);
    assert_eq!(uncharged(&cluster), 1);
}

#[test]
fn a_master_keeps_its_charge_while_that_would_not_help_and_no_other_user_waits_for_it() {
    let mut cluster = nodes(json!({}), &["a"]);
    let movable = job(&mut cluster, &[]);
    let fixed = cluster
        .submit_new(with_master(managed(1, true), &LaunchSpec::JOB_MASTER_COMMAND, &[]))
        .unwrap();
    [movable, fixed].iter().for_each(|app| drop(cluster.ask(*app, whole_nodes(1))));
    assert_eq!(run_all(&mut cluster, [movable, fixed]), [2, 1]);

    let mut cluster = nodes(json!({"max_per_user": {"memory": 256}}), &["a", "b"]);
    let apps = ["alice", "bob"].map(|name| {
        let new = NewApp { owner: user(name, &[]), ..managed(5, true) };
        let app =
            cluster.submit_new(with_master(new, &LaunchSpec::JOB_MASTER_COMMAND, &[])).unwrap();
        cluster.ask(app, json!({"id": "x", "resources": {"memory": 256}}));
        app
    });
    cluster.advance(5000);
    assert_eq!(apps.map(|app| cluster.request(app, "x").granted), [1, 1]);
}

#[test]
fn a_master_of_the_users_own_is_never_restarted_to_make_room() {
    let mut cluster = nodes(json!({}), &["a", "b"]);
    let apps = ["a", "b"].map(|node| submit(&mut cluster, &["mine"], &[node]));
    apps.iter().for_each(|app| drop(cluster.ask(*app, whole_nodes(1))));
    cluster.advance(600_000);
    for app in apps {
        assert_eq!(
            (cluster.reason(app, "x"), cluster.record(app).attempt),
            (WaitReason::MasterInTheWay, 1)
        );
    }
    cluster.kill(apps[0]);
    assert_eq!(cluster.request(apps[1], "x").granted, 1);
}
