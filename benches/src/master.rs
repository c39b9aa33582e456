//! A master that holds 500 containers, swaps a random 100 in each call, and checks every grant.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use creel_client::Client;
use creel_common::ids::{AppId, ContainerId, RequestId};
use creel_common::names::HostName;
use creel_common::resource_request::{Ask, LocalityLevel};
use creel_common::time::Span;
use creel_common::wire::{AllocateCall, Grant, Submission};

use crate::Tally;
use crate::nodes::Fleet;
use crate::server::QUEUES;

pub const HELD: usize = 500;
const SWAPPED: usize = 100;
const PREFERRED_HOSTS: usize = 3;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Workload {
    /// One request ID, whose count keeps rising
    OneId,
    /// An ID for each container, which prefers three hosts
    IdPerContainer,
}

impl Workload {
    pub fn title(self) -> &'static str {
        match self {
            Self::OneId => "one ID, anywhere",
            Self::IdPerContainer => "an ID and 3 hosts each",
        }
    }
}

/// What is still to come under one request ID.
#[derive(Default)]
struct Expected {
    count: u64,
    granted: u64,
    hosts: Vec<HostName>,
}

pub struct Master {
    client: Client,
    app: AppId,
    workload: Workload,
    fleet: Arc<Fleet>,
    tally: Arc<Tally>,
    random: fastrand::Rng,
    held: Vec<(ContainerId, HostName)>,
    expected: HashMap<RequestId, Expected>,
    asked: u64,
    outstanding: usize,
}

impl Master {
    pub async fn submit(
        admin: &Client,
        number: usize,
        workload: Workload,
        fleet: Arc<Fleet>,
        tally: Arc<Tally>,
    ) -> Result<Self> {
        let submission = Submission {
            name: format!("load-{number}"),
            queue: Some(format!("q{}", number % QUEUES)),
            ..Submission::default()
        };
        let submitted = admin.submit(&submission, None).await?;
        Ok(Self {
            client: admin.with_token(submitted.token),
            app: submitted.id,
            workload,
            fleet,
            tally,
            random: fastrand::Rng::with_seed(number as u64),
            held: Vec::new(),
            expected: HashMap::new(),
            asked: 0,
            outstanding: 0,
        })
    }

    pub async fn run(mut self) -> Result<Infallible> {
        let (mut cursor, mut seq) = (0, 0);
        loop {
            let release = self.choose_releases();
            let ask = self.ask_for(HELD - self.held.len() - self.outstanding)?;
            seq += 1;
            let call = AllocateCall {
                ack: Some(cursor),
                seq: Some(seq),
                wait: Some(Span::from_secs(1)),
                release,
                ask,
                ..AllocateCall::default()
            };
            let reply = self.client.allocate(self.app, &call).await?;
            ensure!(reply.warnings.is_empty(), "{:?}", reply.warnings);
            let events = reply.allocated.len() + reply.completed.len();
            ensure!(
                reply.cursor == cursor + events as u64,
                "events after {cursor} were skipped or repeated"
            );
            cursor = reply.cursor;
            reply.allocated.into_iter().try_for_each(|grant| self.accept(grant))?;
        }
    }

    fn choose_releases(&mut self) -> Vec<ContainerId> {
        // While grants are on their way, fewer are released, so that demand stays bounded.
        let count = self.held.len().saturating_sub(HELD - SWAPPED);
        let release = |_| {
            let (id, node) = self.held.swap_remove(self.random.usize(..self.held.len()));
            self.fleet.count_release(&node);
            id
        };
        (0..count).map(release).collect()
    }

    fn ask_for(&mut self, containers: usize) -> Result<Vec<Ask>> {
        self.outstanding += containers;
        match self.workload {
            Workload::OneId => {
                let id: RequestId = "tasks".parse()?;
                let expected = self.expected.entry(id.clone()).or_default();
                expected.count += containers as u64;
                Ok(vec![Ask { count: Some(expected.count), ..Ask::new(id) }])
            }
            Workload::IdPerContainer => (0..containers).map(|_| self.ask_near_hosts()).collect(),
        }
    }

    fn ask_near_hosts(&mut self) -> Result<Ask> {
        self.asked += 1;
        let id: RequestId = format!("task-{}", self.asked).parse()?;
        let names = &self.fleet.names;
        let hosts: Vec<HostName> =
            (0..PREFERRED_HOSTS).map(|_| names[self.random.usize(..names.len())].clone()).collect();
        self.expected.insert(id.clone(), Expected { count: 1, granted: 0, hosts: hosts.clone() });
        Ok(Ask { nodes: Some(hosts), ..Ask::new(id) })
    }

    fn accept(&mut self, grant: Grant) -> Result<()> {
        let Grant { id, request_id, index, node, locality, .. } = grant;
        let expected = self
            .expected
            .get_mut(&request_id)
            .with_context(|| format!("{id} is for {request_id}, which wants nothing"))?;
        ensure!(
            index == expected.granted && index < expected.count,
            "{id} is out of order, or in excess, for {request_id}"
        );
        let is_node_local = expected.hosts.contains(&node);
        ensure!(
            is_node_local == (locality == LocalityLevel::Node),
            "{id} on {node} claims the locality {locality}"
        );
        expected.granted += 1;
        if matches!(self.workload, Workload::IdPerContainer) {
            self.expected.remove(&request_id);
        }
        self.fleet.count_grant(&node)?;
        self.held.push((id, node));
        self.outstanding -= 1;
        self.tally.grants.fetch_add(1, Relaxed);
        self.tally.node_local.fetch_add(is_node_local.into(), Relaxed);
        Ok(())
    }
}
