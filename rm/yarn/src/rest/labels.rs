//! YARN's node labels, which are Creel's partitions.

use std::collections::BTreeMap;

use creel_common::names::HostName;
use creel_common::problem::Problem;
use creel_common::resources::Resources;
use creel_common::sharing::Partition;
use creel_rm::service::Declared;
use creel_rm::service::access::{Admin, Right};
use creel_scheduler::PartitionSettings;
use serde_json::{Value, json};

use super::call::{Call, UnreadBody};
use super::nodes;
use super::reply::{Envelope, Fault, Outcome, Reply};
use super::values::{entries, field, items, listed, merge, required, resource, texts};
use crate::convert::node_id;

fn admin(call: &Call) -> Result<Admin, Fault> {
    Admin::of(call.caller.clone()).map_err(Fault::not_admin)
}

fn info(name: &Partition, known: &Declared) -> Value {
    json!({"name": name, "exclusivity": known.get(name).is_none_or(|it| !it.shared)})
}

fn size(name: &Partition, capacities: &BTreeMap<Partition, Resources>) -> Value {
    json!({"partitionInfo": {"resourceAvailable": resource(capacities.get(name).unwrap_or(&Resources::NONE))}})
}

fn on_node(partition: &Partition, known: &Declared) -> Value {
    listed("nodeLabelInfo", (!partition.is_default()).then(|| info(partition, known)))
}

pub async fn list(Call { service, reader, .. }: &Call) -> Outcome {
    let known = service.partitions(reader).await?;
    let capacities = service.partition_capacities(reader).await?;
    let labels = known.keys().map(|name| {
        let mut label = info(name, &known);
        merge(&mut label, size(name, &capacities));
        label
    });
    Ok(Reply::bare("nodeLabelsInfo", listed("nodeLabelInfo", labels)))
}

pub async fn of_node(call: &Call, id: &str) -> Outcome {
    let node = nodes::find(call, id).await?;
    let known = call.service.partitions(&call.reader).await?;
    Ok(Reply::bare("nodeLabelsInfo", on_node(&node.partition, &known)))
}

pub async fn by_node(Call { service, reader, .. }: &Call) -> Outcome {
    let known = service.partitions(reader).await?;
    let mut nodes = service.node_views(reader.into()).await?;
    nodes.retain(|node| !node.partition.is_default());
    let entries = nodes.into_iter().map(move |node| {
        json!({"key": node_id(&node.description), "value": on_node(&node.partition, &known)})
    });
    let path = &["nodeToLabelsInfo", "nodeToLabels"];
    Ok(Reply::items(Envelope { path, is_wrapped: false, item: "entry" }, entries))
}

pub async fn mappings(call: &Call) -> Outcome {
    let (Call { service, reader, .. }, wanted) = (call, call.list("labels"));
    let known = service.partitions(reader).await?;
    let capacities = service.partition_capacities(reader).await?;
    let mut members: BTreeMap<Partition, Vec<String>> = BTreeMap::new();
    for node in service.node_views(reader.into()).await? {
        members.entry(node.partition).or_default().push(node_id(&node.description));
    }
    members.retain(|name, _| {
        !name.is_default() && (wanted.is_empty() || wanted.contains(&name.as_str()))
    });
    let pairs = members.into_iter().map(|(name, nodes)| {
        let mut value = size(&name, &capacities);
        value["nodes"] = nodes.into();
        (info(&name, &known), value)
    });
    Ok(Reply::bare("labelsToNodesInfo", json!({"labelsToNodes": entries(pairs)})))
}

pub async fn add(call: &Call, body: UnreadBody) -> Outcome {
    let (admin, body) = (admin(call)?, body.json().await?);
    let declared = |label: &Value| {
        let name = required(label, "name")?;
        Ok((name, PartitionSettings { shared: field(label, "exclusivity")? == Some(false) }))
    };
    let labels: Declared =
        items(&body["nodeLabelInfo"]).iter().map(declared).collect::<Result<_, Fault>>()?;
    if labels.is_empty() {
        return Err(Fault::bad("nodeLabelInfo must list a label"));
    }
    Ok(call.service.declare_partitions(admin, labels).await.map(|()| Reply::EMPTY)?)
}

fn partition(name: &str) -> Result<Partition, Fault> {
    Ok(name.parse().map_err(|error| Problem::invalid("labels", error))?)
}

pub async fn remove(call: &Call) -> Outcome {
    let admin = admin(call)?;
    let names = call.list("labels").into_iter().map(partition).collect::<Result<_, _>>()?;
    Ok(call.service.remove_partitions(admin, names).await.map(|()| Reply::EMPTY)?)
}

async fn placement(
    call: &Call,
    node: &str,
    labels: &[impl AsRef<str>],
) -> Result<(HostName, Partition), Fault> {
    let name = nodes::find(call, node).await?.description.name.clone();
    match labels {
        [] => Ok((name, Partition::DEFAULT)),
        [label] => Ok((name, partition(label.as_ref())?)),
        _ => Err(Fault::bad(format!(
            "{} labels specified on host={name}; a node has one at most",
            labels.len()
        ))),
    }
}

pub async fn replace_on_node(call: &Call, id: &str) -> Outcome {
    let (admin, moved) = (admin(call)?, placement(call, id, &call.list("labels")).await?);
    Ok(call.service.move_nodes(admin, vec![moved]).await.map(|()| Reply::EMPTY)?)
}

pub async fn replace_on_nodes(call: &Call, body: UnreadBody) -> Outcome {
    let (admin, body, mut moves) = (admin(call)?, body.json().await?, Vec::new());
    for item in items(&body["nodeToLabels"]) {
        let labels = Vec::from_iter(texts(&item["labels"]));
        moves.push(placement(call, &required::<String>(item, "nodeId")?, &labels).await?);
    }
    Ok(call.service.move_nodes(admin, moves).await.map(|()| Reply::EMPTY)?)
}
