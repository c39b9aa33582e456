//! The table from which Hadoop's clients learn each host's rack.

use std::collections::BTreeMap;

use super::{HOST_LABEL, IP_LABEL};
use crate::model::labels::Labels;
use crate::model::names::{Address, HostName, Rack};

pub const FILE: &str = "creel_racks";
/// It names the copy that a master is given. Without it, a client reads its user's own.
pub const VARIABLE: &str = "HADOOP_RACKS_FILE";

/// Every name and address that Hadoop may know a node by.
pub fn hosts_of<'a>(
    name: &'a HostName,
    address: &'a Address,
    labels: &'a Labels,
) -> impl Iterator<Item = String> + 'a {
    let labelled = [HOST_LABEL, IP_LABEL].into_iter().filter_map(|key| labels.named(key));
    let all = labelled.map(str::to_owned).chain([name.to_string(), address.to_string()]);
    all.map(|host| host.to_ascii_lowercase())
}

/// Of hosts that several nodes have, the first stands. Hadoop takes a host that is not there to be
/// in its default rack.
pub fn table<'a>(
    nodes: impl Iterator<Item = (impl Iterator<Item = String>, &'a Rack)> + Clone,
) -> String {
    let mut racks = BTreeMap::new();
    // A node's address for the resource manager may be one that they all have, as on one machine.
    for first in [1, usize::MAX] {
        for (hosts, rack) in nodes.clone() {
            hosts.take(first).for_each(|host| _ = racks.entry(host).or_insert(rack));
        }
    }
    racks.retain(|_, rack| **rack != Rack::default());
    racks.into_iter().map(|(host, rack)| format!("{host} {rack}\n")).collect()
}
