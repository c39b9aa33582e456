//! Who goes next: dominant resource fairness, priorities, and queues.

use creel_common::ids::AppId;
use serde_json::json;

use crate::cluster::{Cluster, joining};

/// Has each application want unlimited tasks of its (CPU, GiB), then adds one node of that size.
fn shares(
    cluster: &mut Cluster,
    apps: &[(AppId, (u32, u32))],
    (cpus, gib): (u32, u32),
) -> Vec<usize> {
    for (app, (cpu, memory)) in apps {
        cluster.ask(
            *app,
            json!({"id": "x", "count": 1000, "resources": {"cpu": cpu, "memory": memory * 1024}}),
        );
    }
    cluster.join(joining("a", "r1", &format!("cpu:{cpus};memory:{gib}g"), &[])).unwrap();
    apps.iter().map(|(app, _)| cluster.grants(*app).len()).collect()
}

#[test]
fn dominant_shares_are_equalised() {
    // 3 tasks hold 12/18 of the memory, and 2 hold 6/9 of the CPUs.
    let mut cluster = Cluster::new();
    let apps = [(cluster.app(), (1, 4)), (cluster.app(), (3, 1))];
    assert_eq!(shares(&mut cluster, &apps, (9, 18)), [3, 2]);

    // Memory dominates both, at 2 a task, so they split its 35 tasks. Summed shares would give 15 and 20.
    let mut cluster = Cluster::new();
    let apps = [(cluster.app(), (2, 2)), (cluster.app(), (1, 2))];
    assert_eq!(shares(&mut cluster, &apps, (70, 70)), [18, 17]);
}

#[test]
fn freed_space_goes_to_the_application_that_holds_least() {
    let mut cluster = Cluster::new().node("a", "r1", 4);
    let (early, late) = (cluster.app(), cluster.app());
    cluster.ask(early, json!({"id": "x", "count": 100}));
    cluster.ask(late, json!({"id": "x", "count": 100}));
    for container in cluster.containers(early) {
        cluster.release(container);
    }
    let live = |app| cluster.view(app).usage.live_containers;
    assert_eq!((live(early), live(late)), (2, 2));
}

#[test]
fn a_higher_application_priority_goes_first_in_its_own_queue_only() {
    let mut cluster = Cluster::with_queues(&["prod.etl", "dev"]);
    let apps = [("etl", 0), ("etl", 5), ("dev", 0)]
        .map(|(queue, priority)| (cluster.submit(Some(queue), priority).unwrap(), (1, 1)));
    assert_eq!(shares(&mut cluster, &apps, (10, 100)), [0, 5, 5]);
}

#[test]
fn a_lower_request_priority_goes_first() {
    let mut cluster = Cluster::new().node("a", "r1", 2);
    let app = cluster.app();
    cluster.ask(
        app,
        json!([{"id": "last", "priority": 7}, {"id": "second"}, {"id": "first", "priority": -1}]),
    );
    assert_eq!(cluster.grants(app), ["first a any", "second a any"]);
}

#[test]
fn a_queue_counts_what_is_below_it() {
    let mut cluster = Cluster::with_queues(&["prod.etl", "prod.web"]).node("a", "r1", 3);
    for queue in ["root.prod.etl", "web"] {
        let app = cluster.submit(Some(queue), 0).unwrap();
        cluster.ask(app, json!({"id": "x", "count": 2, "resources": {"memory": 0}}));
    }
    let queues = cluster.scheduler.queues().into_iter().map(|queue| {
        format!("{}: {} + {}", queue.path, queue.usage.allocated, queue.usage.pending)
    });
    assert_eq!(
        queues.collect::<Vec<_>>(),
        ["prod: cpu 3 + cpu 1", "prod.etl: cpu 2 + nothing", "prod.web: cpu 1 + cpu 1"]
    );
}

#[test]
fn a_submission_to_no_usable_queue_is_told_the_choices() {
    let mut cluster = Cluster::with_queues(&["prod.etl", "dev.etl"]);
    for (queue, cause) in [
        (None, "no default queue"),
        (Some("prod"), "takes no applications"),
        (Some("etl"), "could be"),
        (Some("prod.elt"), "did you mean `prod.etl`"),
    ] {
        let detail = cluster.submit(queue, 0).unwrap_err().detail;
        assert!(
            detail.contains(cause) && detail.ends_with("name one of: dev.etl, prod.etl"),
            "{detail}"
        );
    }
}
