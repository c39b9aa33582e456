//! `creel nodes`

use anyhow::Result;
use creel_client::all_pages;
use creel_common::lifecycle::NodeState;
use creel_common::names::{HostName, Rack};
use creel_common::resources::Resource;
use creel_common::wire::{MAX_PAGE_ITEMS, Node, NodesQuery};

use crate::connection::Connection;
use crate::output::{self, row, used_of};

/// List nodes, or show one with its hardware
///
/// CPU and MEMORY are what is granted, out of what the node offers.
#[derive(clap::Args)]
pub struct Args {
    /// The node to show
    #[arg(conflicts_with_all = ["state", "rack"])]
    name: Option<HostName>,
    /// Only those that are running, or lost
    #[arg(long)]
    state: Option<NodeState>,
    /// Only those in this rack
    #[arg(long)]
    rack: Option<Rack>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(Args { name, state, rack, connection }: Args) -> Result<()> {
    let client = connection.client()?;
    if let Some(name) = name {
        let node = client.node(&name).await?;
        return if connection.json { output::json(&node) } else { show(&node) };
    }
    let query = NodesQuery { state, rack, limit: Some(MAX_PAGE_ITEMS), ..NodesQuery::default() };
    let nodes = all_pages(query, async |query| client.nodes(query).await).await?;
    if connection.json {
        return output::json_list(nodes);
    }
    let row = |node: Node| {
        let [cpu, memory] = [Resource::Cpu, Resource::Memory]
            .map(|resource| used_of(&resource, &node.allocated, &node.capacity));
        row![node.name, node.rack, node.state, cpu, memory, node.live_containers, node.labels]
    };
    output::table(
        ["NAME", "RACK", "STATE", "CPU", "MEMORY", "CONTAINERS", "LABELS"],
        nodes.into_iter().map(row),
    )
}

fn show(node: &Node) -> Result<()> {
    let topology = &node.topology;
    let fields = [
        row!["Name", node.name],
        row!["Rack", node.rack],
        row!["Address", node.address.http_url(node.port)],
        row!["State", node.state],
        row!["Labels", node.labels],
        row!["Offers", node.capacity],
        row!["Granted", node.allocated],
        row!["Reserved", output::or_empty((!node.reserved.is_zero()).then_some(&node.reserved))],
        row!["Containers", node.live_containers],
        row!["Packages", topology.packages],
        row!["Cores", topology.cores],
        row!["Threads", topology.pus],
    ];
    let numa_nodes = topology.numa_nodes.iter().map(|numa| {
        let memory = Resource::Memory.show(numa.memory_bytes >> 20);
        row![
            format!("NUMA node {}", numa.os_index),
            format!("{} threads, {memory}", numa.cpus.len())
        ]
    });
    output::fields(fields.into_iter().chain(numa_nodes))
}
