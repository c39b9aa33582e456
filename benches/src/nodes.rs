//! Simulated nodes, which register and long-poll as real ones do.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use creel_client::Client;
use creel_common::credentials::Secret;
use creel_common::names::HostName;
use creel_common::node::NodeDescription;
use creel_common::resources::Offer;
use creel_common::time::Span;
use creel_common::wire::{Heartbeat, NodeRegistration};
use tokio::task::JoinSet;
use uuid::Uuid;

pub const SLOTS_PER_NODE: usize = 64;
const NODES_PER_RACK: usize = 40;

/// The nodes, and how many containers the masters believe each to hold.
pub struct Fleet {
    pub names: Vec<HostName>,
    held: HashMap<HostName, AtomicUsize>,
}

impl Fleet {
    pub async fn join(
        joiner: &Client,
        size: usize,
        load: &mut JoinSet<Result<Infallible>>,
    ) -> Result<Self> {
        let mut names = Vec::new();
        for number in 0..size {
            let registration = registration(number)?;
            let session = joiner.register_node(&registration).await?;
            let (client, name) = (joiner.with_token(session.token), registration.node.name);
            names.push(name.clone());
            let poll = Heartbeat {
                usage: None,
                incarnation: registration.incarnation,
                session: session.session,
                ack: Some(0),
                wait: Some(Span::from_secs(10)),
                containers: Vec::new(),
            };
            load.spawn(async move {
                loop {
                    ensure!(
                        client.heartbeat(&name, &poll).await?.cursor == 0,
                        "{name} got an order, though nothing is launched"
                    );
                }
            });
        }
        Ok(Self {
            held: names.iter().map(|name| (name.clone(), AtomicUsize::new(0))).collect(),
            names,
        })
    }

    pub fn count_grant(&self, node: &HostName) -> Result<()> {
        let held = self
            .held
            .get(node)
            .with_context(|| format!("a grant names the unknown node {node}"))?;
        ensure!(held.fetch_add(1, Relaxed) < SLOTS_PER_NODE, "{node} was granted more than it has");
        Ok(())
    }

    /// To be called before the release is sent, so that the count is never too high.
    pub fn count_release(&self, node: &HostName) {
        self.held[node].fetch_sub(1, Relaxed);
    }
}

fn registration(number: usize) -> Result<NodeRegistration> {
    Ok(NodeRegistration {
        node: NodeDescription {
            name: format!("node{number}").parse()?,
            rack: format!("/rack{}", number / NODES_PER_RACK).parse()?,
            address: "127.0.0.1".parse()?,
            port: 0,
            labels: Default::default(),
            offer: Offer::machine(SLOTS_PER_NODE as u64, SLOTS_PER_NODE as u64 * 1024),
            topology: Default::default(),
            isolation: Default::default(),
            health_problem: None,
        },
        identity: Secret::generate()?,
        incarnation: Uuid::new_v4(),
        generation: 1,
        boot_id: "simulated".to_owned(),
        containers: Vec::new(),
        apps: Vec::new(),
    })
}
