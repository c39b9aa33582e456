//! Caps on a request's grants for each node.

use creel_common::resource_request::PlaceCounts;
use creel_scheduler::Allocation;
use serde_json::json;

use crate::cluster::{Cluster, ask};

#[test]
fn what_a_node_has_had_is_counted_once_through_checkpoints_and_restarts() {
    let mut cluster = Cluster::new().node("a", "r1", 1500);
    let app = cluster.submit(None, 0).unwrap();
    let capped = |most| {
        let ask = ask(json!({"id": "x", "count": 2000, "nodes": ["a"], "relax_locality": false}));
        let caps =
            PlaceCounts { nodes: [("a".parse().unwrap(), most)].into(), ..Default::default() };
        Allocation {
            caps: [(ask.id.clone(), Some(caps))].into(),
            ask: vec![ask],
            ..Default::default()
        }
    };
    for most in [5, 1100, 1103, 1104] {
        cluster.call(app, capped(most)).unwrap();
        cluster.restart();
        assert_eq!(cluster.grants(app).len() as u64, most);
    }
    assert_eq!(cluster.journal.checkpoints[&app].spent.len(), 1);
}
