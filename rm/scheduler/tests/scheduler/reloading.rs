//! New settings, by a reload or a restart, over work that is already running.

use creel_common::lifecycle::WaitReason;
use creel_scheduler::Change;
use serde_json::json;

use crate::cluster::{Cluster, admin, joining, settings};

/// Runs `test` twice: once where the new queues come by a reload, and once by a restart.
fn either_way(test: impl Fn(&dyn Fn(&mut Cluster, serde_json::Value))) {
    test(&|cluster, queues| drop(cluster.reload(settings(queues))));
    test(&|cluster, queues| {
        cluster.settings = settings(queues);
        cluster.restart();
    });
}

#[test]
fn after_a_quota_is_cut_running_work_is_counted_and_new_work_waits() {
    either_way(|configure| {
        let mut cluster =
            Cluster::sharing(json!({"default": {"max": {"cpu": 4}}})).node("n", "r1", 8);
        let app = cluster.wanting("default", 10, 1);
        configure(&mut cluster, json!({"default": {"max": {"cpu": 2}}}));
        assert_eq!(
            (cluster.queue("default").usage.live_containers, cluster.reason(app, "x")),
            (4, WaitReason::QueueMax)
        );
        for left in [3, 2, 2] {
            cluster.release(cluster.live(app)[0]);
            assert_eq!(cluster.holding([app]), [left]);
        }
        configure(&mut cluster, json!({"default": {"max_container": {"cpu": 0.5}}}));
        assert_eq!(
            (cluster.ask(app, json!({"id": "x", "count": 11})), cluster.reason(app, "x")),
            (vec!["max_container".to_owned()], WaitReason::MaxContainer)
        );
    });
}

#[test]
fn an_occupied_queue_can_be_removed_or_split_and_its_applications_are_reported() {
    either_way(|configure| {
        let mut cluster = Cluster::with_queues(&["gone", "split"]).node("n", "r1", 2);
        let old = ["gone", "split"].map(|queue| cluster.wanting(queue, 100, 1));
        configure(&mut cluster, json!({"split.new": {}}));
        let warnings = cluster.scheduler.configuration_warnings();
        assert_eq!(
            Vec::from_iter(warnings.iter().map(|warning| warning.code.as_str())),
            ["queue_removed", "queue_split"]
        );
        assert!(
            old.iter()
                .zip(&warnings)
                .all(|(app, warning)| warning.detail.contains(&app.to_string())
                    && cluster.view(*app).warnings == [warning.clone()])
        );
        assert!(
            cluster.submit(Some("gone"), 0).is_err() && cluster.submit(Some("split"), 0).is_err()
        );

        let new = cluster.wanting("new", 100, 1);
        cluster = cluster.node("m", "r1", 6);
        assert_eq!(cluster.holding([old[0], old[1], new]), [4, 2, 2]);
        cluster
            .change(old[1], Change { queue: Some("new".to_owned()), ..Change::default() }, &admin())
            .unwrap();
        cluster.kill(old[0]);
        assert_eq!(
            (cluster.scheduler.configuration_warnings(), cluster.scheduler.queue_path("gone").ok()),
            (vec![], None)
        );
    });
}

#[test]
fn guarantees_are_the_same_whatever_the_order_of_nodes_and_restarts() {
    let queues = json!({"a": {"guaranteed": {"cpu": 6}}, "a.x": {"guaranteed": "50%"}, "b": {"guaranteed": "25%"}, "c.y": {"guaranteed": {"cpu": 2}}});
    let guarantees = |cluster: &Cluster| {
        ["a", "a.x", "b", "c", "c.y"].map(|path| cluster.queue(path).total.guaranteed.built_in()[0])
    };
    for order in ["RLSM", "LRMS", "SMLR", "MXSLRM", "SRXLRM"] {
        let mut cluster = Cluster::sharing(queues.clone());
        cluster.wanting("a.x", 1, 1);
        for step in order.chars() {
            match step {
                'R' => drop(cluster.restart()),
                'X' => cluster.lose("m"),
                _ => {
                    let cpus = [('S', 1), ('M', 5), ('L', 10)]
                        .into_iter()
                        .find(|(name, _)| *name == step)
                        .unwrap()
                        .1;
                    cluster
                        .join(joining(
                            &step.to_lowercase().to_string(),
                            "r1",
                            &format!("cpu:{cpus}"),
                            &[],
                        ))
                        .unwrap();
                }
            }
        }
        assert_eq!(guarantees(&cluster), [6000, 3000, 4000, 2000, 2000], "{order}");
    }

    // 6 + 1 + 2 CPUs are promised, and there are 4.
    let cluster = Cluster::sharing(queues).node("n", "r1", 4);
    assert_eq!(guarantees(&cluster), [2666, 1333, 444, 888, 888]);
    assert_eq!(
        cluster.queue("a").warnings[0].detail,
        "the guarantees at the top add up to cpu 9, and there is only 4, so they are scaled down"
    );
}
