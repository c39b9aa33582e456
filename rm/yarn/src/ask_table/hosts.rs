//! The nodes that a YARN master means by a host.
//!
//! It may know a node by its name, or by the host in its grants, which is an address where the name would not reach it.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use creel_common::names::HostName;
use creel_common::yarn::HOST_LABEL;
use creel_scheduler::{STEPS_PER_ATTEMPT, State, charge};

pub struct Hosts<'a> {
    scheduler: &'a State,
    by_address: OnceCell<BTreeMap<&'a str, Vec<&'a HostName>>>,
}

impl<'a> Hosts<'a> {
    pub fn new(scheduler: &'a State) -> Self {
        Self { scheduler, by_address: OnceCell::new() }
    }

    /// Each node's own name. A name that no node has yet stays as it is.
    pub fn names(&self, host: &str) -> Vec<HostName> {
        charge(STEPS_PER_ATTEMPT);
        let name = host.parse::<HostName>().ok();
        if let Some(node) = name.as_ref().and_then(|name| self.scheduler.node_named(name)) {
            return vec![node.name.clone()];
        }
        let by_address = self.by_address.get_or_init(|| {
            let mut all: BTreeMap<&str, Vec<&HostName>> = BTreeMap::new();
            for node in self.scheduler.node_descriptions() {
                let host = node.labels.named(HOST_LABEL).filter(|host| *host != node.name.as_str());
                host.into_iter().for_each(|host| all.entry(host).or_default().push(&node.name));
            }
            all
        });
        let found = by_address.get(host);
        found.map_or(Vec::from_iter(name), |all| all.iter().copied().cloned().collect())
    }
}
