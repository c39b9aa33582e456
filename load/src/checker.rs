//! What one master has asked for, against which every event that it gets is checked.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use creel_common::ids::ContainerId;
use creel_common::lifecycle::{CompletionReason, Warning};
use creel_common::resource_request::{Ask, LocalityLevel};
use creel_common::resources::{Resource, Resources};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::Fleet;

/// An ask for containers of one slot. Requests are known by number.
pub fn task_ask(request: u64) -> Result<Ask> {
    let mut slot = Resources::task_default();
    slot.set(&Resource::Memory, 1024);
    Ok(Ask { resources: Some(slot), ..Ask::new(format!("task-{request}").parse()?) })
}

/// The fields of an allocate reply that are checked.
#[derive(Deserialize)]
struct Reply<'a> {
    cursor: u64,
    #[serde(borrow)]
    allocated: Vec<Grant<'a>>,
    started: Vec<IgnoredAny>,
    completed: Vec<Completion>,
    warnings: Vec<Warning>,
}

#[derive(Deserialize)]
struct Grant<'a> {
    id: ContainerId,
    request_id: &'a str,
    index: u64,
    node: &'a str,
    locality: LocalityLevel,
}

#[derive(Deserialize)]
struct Completion {
    id: ContainerId,
    reason: CompletionReason,
}

/// A grant that has passed the checks.
#[derive(Debug)]
pub struct Granted {
    pub id: ContainerId,
    pub request: u64,
    pub node: usize,
    pub is_node_local: bool,
}

/// The events of one reply.
#[derive(Debug)]
pub struct NewEvents {
    pub grants: Vec<Granted>,
    pub completions: usize,
}

#[derive(Default)]
struct Outstanding {
    count: u64,
    granted: u64,
    hosts: Option<[usize; 3]>,
}

pub struct GrantChecker {
    fleet: Arc<Fleet>,
    /// Its containers are launched and exit, and are not released.
    launches: bool,
    cursor: u64,
    wanted: HashMap<u64, Outstanding>,
    /// Their completions are due, in this order.
    released: VecDeque<ContainerId>,
    last_container: u64,
}

impl GrantChecker {
    pub fn new(fleet: Arc<Fleet>, launches: bool) -> Self {
        Self {
            fleet,
            launches,
            cursor: 0,
            wanted: HashMap::new(),
            released: VecDeque::new(),
            last_container: 0,
        }
    }

    pub fn cursor(&self) -> u64 {
        self.cursor
    }

    /// Raises the count of request 0, which may land anywhere.
    pub fn ask_anywhere(&mut self, more: usize) -> Result<Ask> {
        self.ask_more(0, more)
    }

    /// Raises the count of a request that names no place.
    pub fn ask_more(&mut self, request: u64, more: usize) -> Result<Ask> {
        let wanted = self.wanted.entry(request).or_default();
        wanted.count += more as u64;
        Ok(Ask { count: Some(wanted.count), ..task_ask(request)? })
    }

    /// One container, under a new number.
    pub fn ask_near(&mut self, request: u64, hosts: [usize; 3]) -> Result<Ask> {
        self.wanted.insert(request, Outstanding { count: 1, granted: 0, hosts: Some(hosts) });
        let nodes = hosts.map(|host| self.fleet.names[host].clone()).into();
        Ok(Ask { nodes: Some(nodes), ..task_ask(request)? })
    }

    /// To be called before the release is sent.
    pub fn release(&mut self, granted: &Granted) -> ContainerId {
        self.fleet.count_release(granted.node);
        self.released.push_back(granted.id);
        granted.id
    }

    /// Checks the reply to a call that acknowledged [`Self::cursor`].
    pub fn read(&mut self, reply: &[u8]) -> Result<NewEvents> {
        let Reply { cursor, allocated, started, completed, warnings } =
            serde_json::from_str(str::from_utf8(reply)?)?;
        ensure!(warnings.is_empty(), "a master was warned: {}", warnings[0].detail);
        let events = allocated.len() + started.len() + completed.len();
        let last = self.cursor;
        ensure!(cursor == last + events as u64, "events after {last} were skipped or repeated");
        self.cursor = cursor;
        let grants =
            allocated.into_iter().map(|grant| self.accept(grant)).collect::<Result<_>>()?;
        for Completion { id, reason } in &completed {
            let is_expected = match self.launches {
                true => {
                    *reason == CompletionReason::Exited && self.fleet.launched.lock().remove(id)
                }
                false => {
                    *reason == CompletionReason::Released && self.released.pop_front() == Some(*id)
                }
            };
            ensure!(is_expected, "{id} ended as {reason}, which nobody here caused");
        }
        Ok(NewEvents { grants, completions: completed.len() })
    }

    fn accept(&mut self, grant: Grant<'_>) -> Result<Granted> {
        let Grant { id, request_id, index, node, locality } = grant;
        let (request, wanted) = (request_id.strip_prefix("task-"))
            .and_then(|number| number.parse().ok())
            .and_then(|request| Some((request, self.wanted.get_mut(&request)?)))
            .with_context(|| format!("{id} is for {request_id}, which wants nothing"))?;
        ensure!(index < wanted.count, "{id} is in excess for {request_id}");
        let is_next = index == wanted.granted && id.number > self.last_container;
        ensure!(is_next, "{id} is repeated, or out of order");
        (wanted.granted, self.last_container) = (index + 1, id.number);

        let node = self.fleet.number_of(node)?;
        let is_node_local = wanted.hosts.is_some_and(|hosts| hosts.contains(&node));
        let claims_node = locality == LocalityLevel::Node;
        ensure!(is_node_local == claims_node, "{id} falsely claims the locality {locality}");
        if wanted.hosts.is_some() {
            self.wanted.remove(&request);
        }
        // An exit frees a slot before its master hears of it, so then it is the node that counts.
        if !self.launches {
            self.fleet.count_grant(node)?;
        }
        Ok(Granted { id, request, node, is_node_local })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::Layout;

    /// What a checker that wants two containers anywhere and one near nodes 0 to 2 says of these grants.
    fn verdict(grants: &[(&str, u64, usize, &str)], cursor: usize) -> Result<NewEvents> {
        let fleet = Arc::new(Fleet::new(Layout { slots: 1, ..Layout::of(4) })?);
        let mut checker = GrantChecker::new(fleet.clone(), false);
        checker.ask_anywhere(2)?;
        checker.ask_near(1, [0, 1, 2])?;
        let allocated = grants.iter().zip(1..).map(|((request, index, node, locality), number)| {
            let node = fleet.names.get(*node).map_or("stranger", |name| name.as_str());
            json!({"id": format!("container_e01_1_0001_01_{number}"), "request_id": request, "index": index, "node": node, "locality": locality})
        });
        let reply = json!({"cursor": cursor, "allocated": Value::from_iter(allocated), "started": [], "completed": [], "warnings": []});
        checker.read(reply.to_string().as_bytes())
    }

    #[test]
    fn each_kind_of_wrong_grant_is_caught() -> Result<()> {
        let (first, near) = (("task-0", 0, 3, "any"), ("task-1", 0, 1, "node"));
        assert!(verdict(&[first, near], 2)?.grants[1].is_node_local);
        for (grants, cursor, fault) in [
            (&[("task-7", 0, 0, "any")][..], 1, "wants nothing"),
            (&[near, ("task-1", 1, 2, "node")], 2, "wants nothing"),
            (&[first, ("task-0", 1, 0, "any"), ("task-0", 2, 1, "any")], 3, "in excess"),
            (&[first, ("task-0", 0, 0, "any")], 2, "repeated"),
            (&[("task-0", 0, 9, "any")], 1, "unknown node"),
            (&[("task-1", 0, 3, "node")], 1, "falsely claims"),
            (&[first, ("task-0", 1, 3, "any")], 2, "more than it has"),
            (&[first], 2, "skipped"),
        ] {
            let error = verdict(grants, cursor).expect_err(fault).to_string();
            assert!(error.contains(fault), "{error}");
        }
        Ok(())
    }
}
