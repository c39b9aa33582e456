//! How far large calls raise the resource manager's peak resident size.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use creel_common::credentials::Role;
use creel_load::{Layout, LoadTest, RouteConnection};
use serde_json::{Value, json};

use crate::Args;
use crate::caller::{Asks, Caller, QUEUE};
use crate::report::Section;
use crate::report::Target::AtMost;

/// Enough for 100,000 containers.
const NODES: usize = 2000;
/// For the work that a call leaves to be done after its reply.
const TIME_TO_SETTLE: Duration = Duration::from_secs(1);
const MIB: f64 = (1 << 20) as f64;

#[derive(Clone, Copy)]
enum Input {
    Preferences,
    Topology,
    AvoidedNodes,
    WaitingRequests,
    Register,
}

const INPUTS: [(Input, &str); 5] = [
    (Input::Preferences, "a dry run with millions of prefer items"),
    (Input::Topology, "a node with 700,000 GPUs"),
    (Input::AvoidedNodes, "50 asks with 10,000 avoid_nodes each"),
    (Input::WaitingRequests, "200,000 waiting asks in 20 applications"),
    (Input::Register, "register, with 100,000 containers"),
];

struct Cost {
    sent_mib: f64,
    growth_mib: f64,
    refusal: Option<String>,
}

pub async fn run(args: &Args) -> Result<()> {
    let sample = async |args: &Args| {
        let mut costs = Vec::new();
        for (input, name) in INPUTS {
            costs.push(cost(args, input).await.context(name)?);
        }
        Ok(costs)
    };
    let rows = Section::new("The memory of large calls", args.repeat(sample).await?);
    for (at, (_, name)) in INPUTS.into_iter().enumerate() {
        rows.figure(&format!("{name}, MiB sent"), |it| it[at].sent_mib);
        rows.figure("  growth of the RM's peak, MiB", |it| it[at].growth_mib);
        rows.judge("  over 8 x sent + 32 MiB", AtMost(1.0), |it| {
            it[at].growth_mib / (8.0 * it[at].sent_mib + 32.0)
        });
        rows.remark(|it| match &it[at].refusal {
            Some(detail) => format!("refused: {detail}"),
            None => "accepted".to_owned(),
        });
    }
    Ok(())
}

async fn cost(args: &Args, input: Input) -> Result<Cost> {
    let mut manager = args.start_manager().await?;
    let mut test = LoadTest::new(&manager, Layout::of(NODES))?;
    let calls = prepare(&mut test, input).await?;
    let daemon = manager.daemon().context("it is not a process of this one's")?;
    let peak = || daemon.peak_resident_bytes().context("cannot read a daemon's memory");
    test.pause(TIME_TO_SETTLE).await?;
    daemon.reset_peak()?;
    let (before, mut sent, mut refusal) = (peak()? as f64, 0, None);
    for (mut connection, body) in calls {
        sent += body.len();
        if let Some(problem) = test.during(connection.try_post(body)).await? {
            // Any other status means that the call did not get as far as its limits.
            ensure!([409, 413, 422, 429].contains(&problem.status), "{}", problem.detail);
            refusal = Some(problem.detail);
            break;
        }
    }
    test.pause(TIME_TO_SETTLE).await?;
    let growth_mib = (peak()? as f64 - before) / MIB;
    test.stop().await;
    manager.kill().await?;
    Ok(Cost { sent_mib: sent as f64 / MIB, growth_mib, refusal })
}

/// The calls to measure. Only `register` has nodes, so the asks of the others wait.
async fn prepare(test: &mut LoadTest<'_>, input: Input) -> Result<Vec<(RouteConnection, Vec<u8>)>> {
    let (manager, mut calls) = (test.manager, Vec::new());
    let mut add = |connection, body: Value| calls.push((connection, body.to_string().into_bytes()));
    let user = Caller::user(manager, "user").await?;
    match input {
        Input::Preferences => {
            let viewer = Caller::new(manager, Role::Viewer, None).await?;
            // With its quotes and its comma, an item has four bytes.
            let body = json!({"queue": QUEUE, "prefer": vec!["a"; (15 << 20) / 4]});
            add(viewer.connect("/v1/explain").await?, body);
        }
        Input::Topology => {
            let mut body = serde_json::to_value(test.fleet.registration(0)?)?;
            body["node"]["topology"]["gpus"] = vec![json!({}); 700_000].into();
            add(Caller::new(manager, Role::Node, None).await?.connect("/v1/nodes").await?, body);
        }
        Input::AvoidedNodes => {
            let names = |ask| (0..10_000).map(move |at| format!("n{:x}", ask * 10_000 + at));
            let asks = Asks::waiting(50, |ask| json!({"avoid_nodes": Vec::from_iter(names(ask))}));
            add(user.submit().await?.connect("allocate").await?, json!({"ask": asks.asks}));
        }
        Input::WaitingRequests => {
            for _ in 0..20 {
                let asks = Asks::waiting(10_000, |at| json!({"resources": {"memory": 1024 + at}}));
                add(user.submit().await?.connect("allocate").await?, json!({"ask": asks.asks}));
            }
        }
        Input::Register => {
            test.join_nodes().await?;
            let app = test.during(user.start(Asks::one(100_000, json!({})))).await?;
            add(app.connect("register").await?, json!({}));
        }
    }
    Ok(calls)
}
