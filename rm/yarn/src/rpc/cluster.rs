//! Reports of the cluster: its nodes, and its kinds of resource.

use creel_common::lifecycle::NodeState;
use creel_common::node::NodeDescription;
use creel_common::resources::{Resource, Resources};
use creel_common::sharing::Partition;
use creel_common::yarn::resource_name;
use creel_hadoop::messages::{
    ClusterMetrics, Empty, MetricsResponse, NodeReport, NodeReports, NodesRequest, ResourceType,
    ResourceTypes,
};
use creel_rm::service::Service;
use creel_scheduler::NodeView;

use super::Answer;
use super::client::Client;
use crate::convert::{NODE_STATES, node_state, number_of};

/// With nothing in use.
pub fn node_report(service: &Service, node: &NodeDescription, state: NodeState) -> NodeReport {
    let partition = Some(Partition::of(&node.labels)).filter(|it| !it.is_default());
    let heard_at = service.last_heartbeat(&node.name).unwrap_or_default();
    NodeReport {
        id: node.into(),
        http_address: format!("{}:{}", node.address, node.port),
        rack: node.rack.to_string(),
        capability: (&node.offer.capacity()).into(),
        state: number_of(node_state(state), &NODE_STATES),
        health_report: node.health_problem.clone().unwrap_or_default(),
        last_health_report_time: heard_at.0.cast_signed(),
        labels: partition.iter().map(ToString::to_string).collect(),
        ..NodeReport::default()
    }
}

pub async fn nodes(
    client: &Client<'_>,
    NodesRequest { states }: NodesRequest,
) -> Answer<NodeReports> {
    let report = |NodeView { description, state, allocated, live_containers, .. }| NodeReport {
        used: (&allocated).into(),
        containers: live_containers as i32,
        ..node_report(client.service, &description, state)
    };
    let all = client.nodes().await?.into_iter().map(report);
    let wanted = all.filter(|it| states.is_empty() || states.contains(&it.state));
    Ok(NodeReports { items: wanted.collect() })
}

pub async fn metrics(client: &Client<'_>, _: Empty) -> Answer<MetricsResponse> {
    let it = client.service.cluster(client.reader()?.clone()).await?;
    let metrics = ClusterMetrics {
        nodes: (it.running_nodes + it.unhealthy_nodes + it.draining_nodes) as i32,
        active: it.running_nodes as i32,
        unhealthy: it.unhealthy_nodes as i32,
        decommissioning: it.draining_nodes as i32,
        decommissioned: it.drained_nodes as i32,
        lost: it.lost_nodes as i32,
    };
    Ok(MetricsResponse { metrics })
}

pub async fn resource_types(client: &Client<'_>, _: Empty) -> Answer<ResourceTypes> {
    let offered = client.service.largest_node(client.reader()?).await?.unwrap_or_default();
    let kind = |(it, _)| ResourceType {
        name: resource_name(&it).to_owned(),
        units: if it == Resource::Memory { "Mi" } else { "" }.to_owned(),
        kind: 0,
    };
    let all = offered.plus(&Resources::task_default());
    let items = all
        .iter()
        .filter(|(it, _)| !matches!(it, Resource::Ports | Resource::Disk))
        .map(kind)
        .collect();
    Ok(ResourceTypes { items })
}
