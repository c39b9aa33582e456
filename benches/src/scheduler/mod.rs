//! The scheduler alone, in this process: how the cost of a grant grows with the cluster and with what waits.

mod cluster;
mod mix;
pub mod realistic;

use anyhow::Result;

use crate::Args;
use crate::report::Section;
use crate::report::Target::AtMost;
use cluster::Cluster;

const UNPLACEABLE: usize = 100_000;
/// Nodes, and requests that cannot be placed.
const CLUSTERS: [(usize, usize); 4] = [(1000, 0), (10_000, 0), (50_000, 0), (10_000, UNPLACEABLE)];
/// The clusters take turns, so that the machine's noise falls on all alike.
const TURNS_PER_RUN: usize = 4;
const GRANTS_PER_TURN: u64 = 25_000;

#[derive(Default, Clone, Copy)]
struct Cost {
    micros: f64,
    percent_full: f64,
}

pub async fn run(args: &Args) -> Result<()> {
    let clusters =
        CLUSTERS.into_iter().map(|(nodes, unplaceable)| Cluster::filled(nodes, unplaceable));
    let (mut clusters, mut samples) = (clusters.collect::<Result<Vec<_>>>()?, Vec::new());
    for _ in 0..args.runs {
        let mut costs = [Cost::default(); CLUSTERS.len()];
        for _ in 0..TURNS_PER_RUN {
            for (cluster, cost) in clusters.iter_mut().zip(&mut costs) {
                cost.micros += cluster.micros_per_grant(GRANTS_PER_TURN)? / TURNS_PER_RUN as f64;
                cost.percent_full += cluster.percent_full() / TURNS_PER_RUN as f64;
            }
            // It is here that Ctrl-C is noticed.
            tokio::task::yield_now().await;
        }
        samples.push(costs);
    }
    clusters.iter().try_for_each(Cluster::check)?;

    let rows = Section::new("The scheduler alone: an ask, its grant and its release", samples);
    rows.figure("% of CPU held in the emptiest cluster", |it| {
        it.iter().map(|cost| cost.percent_full).fold(100.0, f64::min)
    });
    rows.figure("1,000 nodes, µs", |it| it[0].micros);
    for (name, at) in [("10,000 nodes, µs", 1), ("50,000 nodes, µs", 2)] {
        rows.figure(name, |it| it[at].micros);
        rows.judge("  over 1,000 nodes", AtMost(2.0), |it| it[at].micros / it[0].micros);
    }
    rows.figure("10,000 nodes and 100,000 unplaceable requests, µs", |it| it[3].micros);
    rows.judge("  over the same without them", AtMost(1.25), |it| it[3].micros / it[1].micros);
    Ok(())
}
