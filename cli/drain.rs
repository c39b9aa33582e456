//! `creel admin drain`

use std::time::Duration;

use anyhow::{Result, ensure};
use creel_client::{Client, retrying};
use creel_common::lifecycle::NodeState;
use creel_common::names::HostName;
use creel_common::wire::{Deadline, DrainCall, Node};

use crate::output::{self, counted, or_empty};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// The node's name
    name: HostName,
    /// When to stop what is left, as in 10m or an RFC 3339 time [default: containers run to their end]
    #[arg(long, value_name = "WHEN")]
    deadline: Option<Deadline>,
    /// Return only when the node is empty
    #[arg(long)]
    wait: bool,
}

pub async fn run(Args { name, deadline, wait }: Args, client: &Client, json: bool) -> Result<()> {
    // Waiting for a drain that is under way must not take its deadline away.
    let mut node = client.node(&name).await?;
    if node.drain.is_none() || deadline.is_some() {
        node = client.drain_node(&name, &DrainCall { deadline }).await?;
    }
    let mut told = None;
    while wait && node.live_containers > 0 {
        if told.replace(node.live_containers) != told {
            output::note(describe(&node));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        node = retrying(
            || client.node(&name),
            |error| output::note(format_args!("{error}; trying again")),
        )
        .await?;
        ensure!(node.drain.is_some(), "the drain of node {name} has been undone");
    }
    show(&node, json)?;
    ensure!(
        !wait || told.is_none() || node.state != NodeState::Lost,
        "it was lost before it was empty, so its containers may still be running"
    );
    Ok(())
}

pub fn show(node: &Node, json: bool) -> Result<()> {
    if json { output::json(node) } else { output::line(describe(node)) }
}

fn describe(node: &Node) -> String {
    let is_draining = node.state == NodeState::Draining;
    let left =
        is_draining.then(|| format!(", with {} left", counted(node.live_containers, "container")));
    let deadline = node.drain.and_then(|drain| drain.deadline).filter(|_| is_draining);
    let until = deadline.map(|time| format!(" until {}", output::time(time)));
    format!("node {} is {}{}{}", node.name, node.state, or_empty(left), or_empty(until))
}
