//! Grants through the API for requests that are not plain: each kind alone, and then all at once.

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use creel_load::{Layout, LoadTest, Plan, Throughput, Workload};
use serde_json::{Value, json};

use crate::Args;
use crate::report::Section;
use crate::report::Target::AtMost;

/// Three for each of the nine kinds in the mix.
const MASTERS: usize = 27;
const GANG: usize = 8;
/// The whole gangs that are nearest to the 100 containers of `grants`.
const SWAPPED: usize = 12 * GANG;
const NODES_PER_HELD: usize = 10;
/// The smaller cluster has this many times fewer nodes.
const SCALE: usize = 10;
const BASELINE: &str = "plain";
/// Its masters take every kind in turn, and that of `hosts`.
const MIX: &str = "mix";

/// Each kind's name, its terms and its gangs' size.
fn kinds() -> [(&'static str, Value, Option<usize>); 8] {
    let gpus = |count: u32| json!({"cpu": 4 * count, "memory": 4096 * count, "gpu": count});
    let linked = json!({"resources": gpus(2), "gpu_link": "require", "numa": "require"});
    [
        (BASELINE, json!({}), None),
        ("gpu-pack", json!({"resources": gpus(1)}), None),
        ("gpu-prefer", json!({"resources": gpus(1), "prefer": ["max(gpu.memory)"]}), None),
        ("gpus-linked", linked, None),
        ("max-per-node", json!({"max_per_node": 1}), None),
        // With 40 nodes to a rack, a master is at this maximum in every rack.
        ("max-per-rack", json!({"max_per_rack": 40 / NODES_PER_HELD}), None),
        ("gang", json!({}), Some(GANG)),
        ("gpu-gang", json!({"resources": gpus(1)}), Some(GANG)),
    ]
}

fn all_names() -> impl Iterator<Item = &'static str> {
    kinds().map(|(name, ..)| name).into_iter().chain([MIX])
}

pub fn names() -> PossibleValuesParser {
    PossibleValuesParser::new(all_names())
}

/// By workload, with the baseline first.
struct Sample {
    small: Vec<Throughput>,
    large: Vec<Throughput>,
}

pub async fn run(args: &Args) -> Result<()> {
    let (nodes, least) = (args.size.nodes as usize, SCALE * NODES_PER_HELD * GANG);
    ensure!(nodes >= least, "`mixed` needs --nodes {least} or more");
    let is_chosen = |name: &&str| {
        *name == BASELINE || args.kinds.is_empty() || args.kinds.iter().any(|kind| kind == name)
    };
    let names = Vec::from_iter(all_names().filter(is_chosen));
    let sample = async |args: &Args| {
        let small = measure(args, &names, nodes / SCALE).await?;
        Ok(Sample { small, large: measure(args, &names, nodes).await? })
    };
    let title = format!("Grants that are not plain: {nodes} GPU nodes, {MASTERS} masters");
    let rows = Section::new(&title, args.repeat(sample).await?);
    let cpu = |it: &Throughput| it.cpu_micros_per_grant.unwrap_or(f64::NAN);
    for (at, name) in names.into_iter().enumerate() {
        rows.figure(&format!("{name}, grants/s"), |it| it.large[at].grants_per_second);
        rows.figure("  RM CPU a grant, µs", |it| cpu(&it.large[at]));
        if name != BASELINE {
            rows.judge("  over plain", AtMost(4.0), |it| cpu(&it.large[at]) / cpu(&it.large[0]));
        }
        rows.judge(&format!("  over {} nodes", nodes / SCALE), AtMost(2.0), |it| {
            cpu(&it.large[at]) / cpu(&it.small[at])
        });
    }
    Ok(())
}

/// By each master, in whole gangs.
fn held_on(nodes: usize) -> usize {
    nodes / NODES_PER_HELD / GANG * GANG
}

/// One for each master.
fn plans(workload: &str, held: usize, swapped: usize) -> Result<Vec<Plan>> {
    let plan = |workload| Plan { swapped, ..Plan::new(workload, held) };
    let mut plans = Vec::from_iter((workload == MIX).then(|| plan(Workload::Hosts)));
    for (name, mut terms, gang) in kinds() {
        if [name, MIX].contains(&workload) {
            terms["id"] = name.into();
            let terms = Some(serde_json::from_value(terms)?);
            plans.push(Plan { terms, gang, ..plan(Workload::Grants) });
        }
    }
    Ok(plans.into_iter().cycle().take(MASTERS).collect())
}

async fn measure(args: &Args, workloads: &[&str], nodes: usize) -> Result<Vec<Throughput>> {
    // Calls are of one size in both clusters, since a larger call costs less for each grant.
    let swapped = SWAPPED.min(held_on(args.size.nodes as usize / SCALE));
    let mut manager = args.start_manager().await?;
    let mut test = LoadTest::new(&manager, Layout::with_gpus(nodes))?;
    test.join_nodes().await?;
    let mut measured = Vec::new();
    for workload in workloads {
        let plans = plans(workload, held_on(nodes), swapped)?;
        let throughput = test.throughput_of(&plans, args.short_window(), None).await;
        measured.push(throughput.with_context(|| format!("{workload}, on {nodes} nodes"))?);
        test.check().await?;
        test.end_apps().await?;
    }
    test.check().await?;
    test.stop().await;
    manager.kill().await?;
    Ok(measured)
}
