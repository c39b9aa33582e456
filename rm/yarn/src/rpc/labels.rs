//! YARN's node labels, which are Creel's partitions, and its node attributes, which are Creel's labels.

use std::collections::{BTreeMap, BTreeSet};

use creel_hadoop::messages::{
    Attribute, AttributeKey, AttributeKeys, Attributes, AttributesByHost, AttributesOfHost, Empty,
    HostsByAttribute, HostsOfAttribute, LabelsByNode, LabelsOfNode, Names, NodeId, NodeLabel,
    NodeLabels, NodesByLabel, NodesOfLabel, TextEntry,
};
use creel_scheduler::NodeView;

use super::Answer;
use super::client::Client;

const DEFAULT_PREFIX: &str = "rm.yarn.io";
const STRING: i32 = 1;

pub async fn all(client: &Client<'_>, _: Empty) -> Answer<NodeLabels> {
    let known = client.service.partitions(client.reader()?).await?.into_iter();
    let items =
        known.map(|(name, it)| NodeLabel { name: name.to_string(), is_exclusive: !it.shared });
    Ok(NodeLabels { items: items.collect() })
}

async fn labelled(client: &Client<'_>) -> Answer<impl Iterator<Item = (NodeId, String)>> {
    let nodes = client.nodes().await?.into_iter().filter(|it| !it.partition.is_default());
    Ok(nodes.map(|it| (NodeId::from(&*it.description), it.partition.to_string())))
}

pub async fn by_node(client: &Client<'_>, _: Empty) -> Answer<LabelsByNode> {
    let items =
        labelled(client).await?.map(|(node, label)| LabelsOfNode { node, labels: vec![label] });
    Ok(LabelsByNode { items: items.collect() })
}

pub async fn nodes_by_label(client: &Client<'_>, wanted: Names) -> Answer<NodesByLabel> {
    let (wanted, mut members) = (BTreeSet::from_iter(wanted.items), BTreeMap::<_, Vec<_>>::new());
    for (node, label) in
        labelled(client).await?.filter(|it| wanted.is_empty() || wanted.contains(&it.1))
    {
        members.entry(label).or_default().push(node);
    }
    Ok(NodesByLabel {
        items: members.into_iter().map(|(label, nodes)| NodesOfLabel { label, nodes }).collect(),
    })
}

/// Each label's prefix and name, and its value.
fn attributes_of(node: &NodeView) -> impl Iterator<Item = ((&str, &str), &str)> {
    let labels = node.description.labels.iter();
    labels.map(|(key, value)| (key.split_once('/').unwrap_or((DEFAULT_PREFIX, key)), value))
}

fn key((prefix, name): (&str, &str)) -> AttributeKey {
    AttributeKey { prefix: prefix.to_owned(), name: name.to_owned() }
}

fn host(node: &NodeView) -> String {
    NodeId::from(&*node.description).host
}

pub async fn attributes(client: &Client<'_>, _: Empty) -> Answer<Attributes> {
    let nodes = client.nodes().await?;
    let names = BTreeSet::from_iter(nodes.iter().flat_map(attributes_of).map(|it| it.0));
    let items = names.into_iter().map(|it| Attribute { key: key(it), kind: STRING, value: None });
    Ok(Attributes { items: items.collect() })
}

pub async fn attributes_by_host(client: &Client<'_>, wanted: Names) -> Answer<AttributesByHost> {
    let (nodes, wanted) = (client.nodes().await?, BTreeSet::from_iter(wanted.items));
    let attribute = |(name, value): (_, &str)| Attribute {
        key: key(name),
        kind: STRING,
        value: Some(value.to_owned()),
    };
    let items = nodes.iter().filter(|it| wanted.is_empty() || wanted.contains(&host(it)));
    let items = items.map(|it| AttributesOfHost {
        host: host(it),
        attributes: attributes_of(it).map(attribute).collect(),
    });
    Ok(AttributesByHost { items: items.collect() })
}

pub async fn hosts_by_attribute(
    client: &Client<'_>,
    wanted: AttributeKeys,
) -> Answer<HostsByAttribute> {
    let wanted = wanted
        .items
        .iter()
        .map(|it| (if it.prefix.is_empty() { DEFAULT_PREFIX } else { &it.prefix }, &*it.name));
    let (nodes, wanted, mut found) =
        (client.nodes().await?, BTreeSet::from_iter(wanted), BTreeMap::<_, Vec<_>>::new());
    for node in &nodes {
        for (name, value) in
            attributes_of(node).filter(|it| wanted.is_empty() || wanted.contains(&it.0))
        {
            found
                .entry(name)
                .or_default()
                .push(TextEntry { key: host(node), value: value.to_owned() });
        }
    }
    let items = found.into_iter().map(|(name, hosts)| HostsOfAttribute { key: key(name), hosts });
    Ok(HostsByAttribute { items: items.collect() })
}
