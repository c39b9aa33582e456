//! Recounts every total from the containers and requests. Tests and operators share this check.

use std::collections::{BTreeMap, BTreeSet};

use creel_common::resources::Resources;

use crate::apps::App;
use crate::nodes::Held;
use crate::queues::QueueKey;
use crate::requests::Occupancy;
use crate::{ContainerKey, NodeKey, RequestKey, Scheduler};

/// Adds a problem, worded like `format!`, unless the condition holds.
macro_rules! expect {
    ($problems:expr, $condition:expr, $($message:tt)*) => {
        if !$condition {
            $problems.push(format!($($message)*));
        }
    };
}

impl Scheduler {
    /// Everything that is not as it should be.
    pub fn check(&self) -> Vec<String> {
        let mut problems = Vec::new();
        self.check_nodes(&mut problems);
        self.check_allocated(&mut problems);
        self.apps.values().for_each(|app| self.check_requests(app, &mut problems));
        let waiting = self
            .apps
            .keys()
            .flat_map(|app| self.requests[*app].all())
            .filter_map(|entry| entry.waiting.as_ref());
        let parked: usize = waiting.map(|waiting| waiting.parking.places.len()).sum();
        let listed = self.requests.wait_list_entries();
        expect!(
            problems,
            parked == listed,
            "requests wait in {parked} places, but the wait lists have {listed}"
        );
        problems.sort();
        problems
    }

    fn check_nodes(&self, problems: &mut Vec<String>) {
        let mut recounts: BTreeMap<NodeKey, (Held, BTreeSet<ContainerKey>)> = BTreeMap::new();
        for container in self.apps.values().flat_map(|app| app.containers.values()) {
            let grant = &container.grant;
            let size = &self.requests[grant.id.app][container.request].request.terms.resources;
            let (held, containers) = recounts.entry(grant.node).or_default();
            let is_sound = held.add(size, grant.assignment.as_deref());
            expect!(
                problems,
                is_sound,
                "{} holds a port or a device that another holds too",
                grant.id
            );
            containers.insert(grant.id.into());
        }
        let mut capacity = Resources::default();
        for node in self.nodes.iter() {
            let (held, containers) = recounts.remove(&node.key).unwrap_or_default();
            let (name, ledger) = (node.name(), &node.ledger);
            expect!(
                problems,
                held == *ledger.held(),
                "node {name} counts {} as held, but its containers hold {}",
                ledger.held().amounts,
                held.amounts
            );
            expect!(
                problems,
                containers == node.containers,
                "node {name} lists other containers than are on it"
            );
            expect!(
                problems,
                ledger.capacity().holds(&held.amounts),
                "node {name} holds {}, but offers only {}",
                held.amounts,
                ledger.capacity()
            );
            expect!(
                problems,
                *ledger.free() == ledger.capacity().minus(&held.amounts),
                "node {name} miscounts what is free"
            );
            expect!(
                problems,
                node.is_running() || containers.is_empty(),
                "node {name} is lost, but has containers"
            );
            expect!(
                problems,
                self.nodes.is_indexed_truly(node),
                "the indexes are out of date for node {name}"
            );
            if node.is_running() {
                capacity.add(ledger.capacity());
            }
        }
        expect!(
            problems,
            capacity == *self.nodes.capacity(),
            "the cluster counts a capacity of {}, but its nodes offer {capacity}",
            self.nodes.capacity()
        );
    }

    fn check_allocated(&self, problems: &mut Vec<String>) {
        let mut by_queue: BTreeMap<QueueKey, Resources> = BTreeMap::new();
        let mut total = Resources::default();
        for (id, app) in &self.apps {
            let mut held = Resources::default();
            for container in app.containers.values() {
                held.add(&self.requests[*id][container.request].request.terms.resources);
            }
            expect!(
                problems,
                held == app.allocated,
                "{id} counts {} as allocated, but its containers hold {held}",
                app.allocated
            );
            self.queues
                .lineage(app.queue)
                .for_each(|key| by_queue.entry(key).or_default().add(&held));
            total.add(&held);
        }
        let queues = self
            .queues
            .keys()
            .map(|key| (&self.queues[key], by_queue.remove(&key).unwrap_or_default()));
        for (queue, held) in queues.chain([(self.queues.root(), total)]) {
            let name = if queue.parent.is_some() { &queue.path } else { "root" };
            expect!(
                problems,
                held == queue.allocated,
                "queue {name} counts {} as allocated, but its containers hold {held}",
                queue.allocated
            );
        }
    }

    fn check_requests(&self, app: &App, problems: &mut Vec<String>) {
        let id = app.record.id;
        let requests = &self.requests[id];
        let mut occupancies: BTreeMap<RequestKey, Occupancy> = BTreeMap::new();
        let mut indexes = BTreeSet::new();
        for container in app.containers.values() {
            let (grant, entry) = (&container.grant, &requests[container.request]);
            let is_distinct =
                indexes.insert((entry.key, grant.index)) && grant.index < entry.granted;
            expect!(
                problems,
                is_distinct,
                "{} repeats, or is beyond, the grants of {}",
                grant.id,
                entry.request.id
            );
            expect!(
                problems,
                app.is_current(entry.key)
                    || container.stop.is_some()
                    || app.master_container == Some(grant.id.number),
                "{} outlives its attempt",
                grant.id
            );
            if entry.has_maximum() {
                occupancies.entry(entry.key).or_default().add(&self.nodes[grant.node]);
            }
        }
        let (mut granted, mut outstanding, mut pending) = (0, 0, Resources::default());
        for entry in requests.all() {
            let name = &entry.request.id;
            granted += entry.granted;
            outstanding += entry.outstanding();
            pending.add_times(&entry.request.terms.resources, entry.outstanding());
            let should_wait = entry.wants_more() && app.is_current(entry.key);
            expect!(
                problems,
                entry.waiting.is_some() == should_wait,
                "request {name} of {id} is wrongly open or closed"
            );
            let is_parked =
                entry.waiting.as_ref().is_some_and(|waiting| !waiting.parking.places.is_empty());
            expect!(
                problems,
                should_wait == (is_parked || requests.is_ready(entry)),
                "nothing would wake request {name} of {id}"
            );
            let occupancy =
                entry.has_maximum().then(|| occupancies.remove(&entry.key).unwrap_or_default());
            expect!(
                problems,
                occupancy.as_ref() == entry.occupancy.as_deref(),
                "request {name} of {id} miscounts its containers by node or rack"
            );
        }
        expect!(
            problems,
            granted == app.last_container,
            "{id} has had {} containers, but its requests count {granted}",
            app.last_container
        );
        expect!(
            problems,
            outstanding == requests.outstanding(),
            "{id} counts {} outstanding, but its requests have {outstanding}",
            requests.outstanding()
        );
        expect!(
            problems,
            pending == requests.pending(),
            "{id} counts {} as pending, but its requests want {pending}",
            requests.pending()
        );
    }
}
