//! Turns rows of YARN's ask table into native asks. The requests that result are all that is kept of it.
//!
//! The rows of one priority, `allocationRequestId` and size are one request. A row's count is what
//! its master still wants, not knowing of the grants that are on their way. So the `*` row gives
//! `count = granted - in flight + row`, and a host's or a rack's row gives its cap in the same way.
//!
//! Nothing here has I/O or a clock, so a test or a simulator can drive it on a bare scheduler.

mod call;
pub mod hosts;
pub mod mail;
pub mod rows;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use creel_common::ids::{AppId, RequestId};
use creel_common::node::NodeDescription;
use creel_common::resource_request::{Ask, LocalityLevel, PlaceCounts, Terms};
use creel_common::sharing::Partition;
use creel_common::yarn::PORT_LABEL;
use creel_hadoop::Exception;
use creel_scheduler::{
    Allocation, ContainerEvent, EventKind, RequestCounts, STEPS_PER_ATTEMPT, State, charge,
};

pub use call::{AllocateCall, InPieces, register_master, response_id};

use hosts::Hosts;
use rows::{ANYWHERE, Key, Row, Rows, refuse};

/// For each request, the grants that its master has not acknowledged: how many, and where.
#[derive(Default)]
pub struct InFlight(BTreeMap<RequestId, (u64, PlaceCounts)>);

impl InFlight {
    pub fn add(&mut self, request: &RequestId, node: &NodeDescription) {
        let (count, places) = self.0.entry(request.clone()).or_default();
        *count += 1;
        places.count(node);
    }

    fn of(&self, request: &RequestId) -> (u64, &PlaceCounts) {
        self.0.get(request).map_or((0, PlaceCounts::NONE), |(count, places)| (*count, places))
    }
}

pub struct AskTable<'a> {
    pub scheduler: &'a State,
    pub hosts: &'a Hosts<'a>,
    pub app: AppId,
    /// For rows with no label.
    pub partition: Partition,
    pub in_flight: InFlight,
}

impl AskTable<'_> {
    /// Adds the asks that bring the requests into line with `rows`, and that make up for the grants
    /// that ended `unseen`.
    pub fn apply<'e>(
        &self,
        rows: &Rows,
        unseen: impl Iterator<Item = &'e ContainerEvent>,
        call: &mut Allocation,
    ) -> Result<(), Exception> {
        let (mut largest, mut renewed) = (None, self.renew(unseen));
        for (key, places) in &rows.0 {
            charge(2 * STEPS_PER_ATTEMPT + places.len());
            let anywhere = places.get(ANYWHERE);
            let partition = anywhere.and_then(|row| row.label.as_ref());
            let partition = partition.unwrap_or(&self.partition);
            let id = key.id(partition)?;
            if anywhere.is_some() {
                self.withdraw_others(key, partition, call)?;
            }
            let known = self.scheduler.request_counts(self.app, &id);
            if known.is_none() {
                if places.values().all(|row| row.count == 0) {
                    continue;
                }
                let largest =
                    largest.get_or_insert_with(|| self.scheduler.largest_container(self.app));
                if let Some(most) = largest.as_ref().filter(|most| !most.holds(&key.size)) {
                    let size = &key.size;
                    return Err(refuse(format!(
                        "a container of {size} is greater than the maximum allowed allocation, which is {most}"
                    )));
                }
            }
            let demand = self.demand(&id, known, renewed.remove(&id), anywhere, places)?;
            let ask = Ask {
                resources: Some(key.size.clone()),
                priority: Some(key.priority),
                partition: Some(partition.clone()),
                needs_labels: Some(Vec::from_iter(PORT_LABEL.parse())),
                ..Ask::new(id)
            };
            demand.add_to(call, ask);
        }
        renewed.retain(|id, _| !call.caps.contains_key(*id));
        renewed.into_iter().for_each(|(id, demand)| demand.add_to(call, Ask::new(id.clone())));
        Ok(())
    }

    /// What the requests of these grants would want, had the grants never been made.
    fn renew<'e>(
        &self,
        grants: impl Iterator<Item = &'e ContainerEvent>,
    ) -> BTreeMap<&'e RequestId, Demand> {
        let mut demands: BTreeMap<&RequestId, Demand> = BTreeMap::new();
        for ContainerEvent { request_id: id, node, kind, .. } in grants {
            let (Some(RequestCounts { request, spent, .. }), EventKind::Granted { terms, .. }) =
                (self.scheduler.request_counts(self.app, id), kind)
            else {
                continue;
            };
            let Demand { count, caps, .. } = demands.entry(id).or_insert_with(|| {
                charge(STEPS_PER_ATTEMPT + request.nodes.len() + request.terms.racks.len());
                let (is_relaxed, caps) =
                    (is_relaxed(&request.terms), caps_of(&request.terms).clone());
                Demand { count: request.count, is_relaxed, caps }
            });
            *count += 1;
            if caps_of(terms).nodes.contains_key(&node.name) {
                *caps.nodes.entry(node.name.clone()).or_insert(spent.on_node(&node.name)) += 1;
            }
            if caps_of(terms).racks.contains_key(&node.rack) {
                *caps.racks.entry(node.rack.clone()).or_insert(spent.on_rack(&node.rack)) += 1;
            }
        }
        demands
    }

    /// A key has one label at a time, and a native request one partition for life.
    fn withdraw_others(
        &self,
        key: &Key,
        kept: &Partition,
        call: &mut Allocation,
    ) -> Result<(), Exception> {
        for other in self.scheduler.partitions_asked_by(self.app).filter(|it| *it != kept) {
            charge(STEPS_PER_ATTEMPT);
            let id = key.id(other)?;
            if let Some(known) = self.scheduler.request_counts(self.app, &id) {
                withdraw(id.clone(), known.granted.saturating_sub(self.in_flight.of(&id).0), call);
            }
        }
        Ok(())
    }

    /// A master sends only the rows that have changed. The others stand, with what is `renewed`.
    fn demand(
        &self,
        id: &RequestId,
        known: Option<RequestCounts<'_>>,
        renewed: Option<Demand>,
        anywhere: Option<&Row>,
        places: &BTreeMap<String, Row>,
    ) -> Result<Demand, Exception> {
        let (in_flight_count, in_flight_places) = self.in_flight.of(id);
        let terms = known.as_ref().map(|it| &*it.request.terms);
        let is_relaxed = anywhere.map_or(terms.is_none_or(is_relaxed), |row| row.may_relax);
        let (old_count, old) = match (&renewed, &known) {
            (Some(it), _) => (it.count, &it.caps),
            (None, Some(it)) => (it.request.count, caps_of(&it.request.terms)),
            (None, None) => (0, PlaceCounts::NONE),
        };
        let sent = self.counts(places)?;
        // A grant on a place that is no longer wanted will be released, and meets no count.
        let on_nodes =
            sent.nodes.iter().map(|(it, n)| in_flight_places.on_node(it).saturating_sub(*n));
        let on_racks =
            sent.racks.iter().map(|(it, n)| in_flight_places.on_rack(it).saturating_sub(*n));
        let unwanted = match (is_relaxed, old.racks.is_empty()) {
            (true, _) => 0,
            (false, true) => on_nodes.sum(),
            (false, false) => on_racks.sum(),
        };
        let received =
            known.as_ref().map_or(0, |it| it.granted.saturating_sub(in_flight_count - unwanted));
        let count = anywhere.map_or(old_count, |row| received + row.count);
        let spent = known.map_or(PlaceCounts::NONE, |it| it.spent);
        // In YARN, a count of 0 for `*` deletes all the key's rows.
        let caps = match anywhere {
            Some(Row { count: 0, .. }) => PlaceCounts::default(),
            _ => self.caps(old, sent, spent, in_flight_places),
        };
        Ok(Demand { count, is_relaxed, caps })
    }

    /// What the rows want on each node, and on each rack that a grant may fall back to.
    fn counts(&self, places: &BTreeMap<String, Row>) -> Result<PlaceCounts, Exception> {
        let mut counts = PlaceCounts::default();
        for (place, &Row { count, may_relax, .. }) in places.iter().filter(|it| it.0 != ANYWHERE) {
            if place.starts_with('/') {
                let rack = place.parse().map_err(refuse)?;
                counts.racks.insert(rack, if may_relax { count } else { 0 });
            } else {
                for name in self.hosts.names(place) {
                    *counts.nodes.entry(name).or_default() += count;
                }
            }
        }
        Ok(counts)
    }

    /// Only for the places that may still be granted on.
    fn caps(
        &self,
        old: &PlaceCounts,
        sent: PlaceCounts,
        spent: &PlaceCounts,
        in_flight_count: &PlaceCounts,
    ) -> PlaceCounts {
        charge(old.racks.len());
        let mut caps = PlaceCounts { racks: old.racks.clone(), ..PlaceCounts::default() };
        // A node may have joined since, under a longer name or at that address.
        for (name, cap) in &old.nodes {
            caps.nodes.extend(self.hosts.names(name.as_str()).into_iter().map(|own| (own, *cap)));
        }
        for (name, count) in sent.nodes {
            let cap = spent.on_node(&name) + count.saturating_sub(in_flight_count.on_node(&name));
            caps.nodes.insert(name, cap);
        }
        for (rack, count) in sent.racks {
            let cap = spent.on_rack(&rack) + count.saturating_sub(in_flight_count.on_rack(&rack));
            caps.racks.insert(rack, cap);
        }
        caps.nodes.retain(|name, cap| *cap > spent.on_node(name));
        caps.racks.retain(|rack, cap| *cap > spent.on_rack(rack));
        caps
    }
}

fn is_relaxed(terms: &Terms) -> bool {
    terms.relax_locality && terms.relax_to == LocalityLevel::Any
}

fn caps_of(terms: &Terms) -> &PlaceCounts {
    terms.caps.as_deref().unwrap_or(PlaceCounts::NONE)
}

/// Deletes a request's rows. `count` is no more than it has been granted.
fn withdraw(id: RequestId, count: u64, call: &mut Allocation) {
    Demand { count, is_relaxed: true, caps: PlaceCounts::default() }.add_to(call, Ask::new(id));
}

/// All that one key's rows say.
struct Demand {
    count: u64,
    /// It may fall back to anywhere.
    is_relaxed: bool,
    caps: PlaceCounts,
}

impl Demand {
    fn add_to(self, call: &mut Allocation, ask: Ask) {
        let Self { count, is_relaxed, caps } = self;
        let falls_back_to_racks = !is_relaxed && !caps.nodes.is_empty() && !caps.racks.is_empty();
        let widest = if falls_back_to_racks { LocalityLevel::Rack } else { LocalityLevel::Any };
        let ask = Ask {
            count: Some(count),
            nodes: Some(caps.nodes.keys().cloned().collect()),
            racks: Some(caps.racks.keys().cloned().collect()),
            relax_locality: Some(is_relaxed || falls_back_to_racks),
            relax_to: Some(widest),
            ..ask
        };
        call.caps
            .insert(ask.id.clone(), Some(caps).filter(|it| !is_relaxed || it != PlaceCounts::NONE));
        call.ask.push(ask);
    }
}
