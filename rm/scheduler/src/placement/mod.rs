//! Decides where one container would go. It changes nothing: the reactor applies the plan.

mod levels;

use std::sync::Arc;

use creel_common::resource_request::{LocalityLevel, ResourceRequest};
use creel_common::resources::Assignment;
use creel_common::time::{Span, Timestamp};

use crate::apps::App;
use crate::nodes::{Measure, Node, Nodes, Rank};
use crate::requests::{
    Exclusions, NO_EXCLUSIONS, Occupancy, Parking, PendingRequest, Shape, Waiting,
};
use crate::{NodeKey, Scheduler};

#[derive(Debug)]
pub struct Plan {
    pub node: NodeKey,
    pub locality: LocalityLevel,
    pub assignment: Option<Arc<Assignment>>,
}

/// How much of a request a search honours. Each stage includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The node has the labels and the size, and is not avoided.
    Shape,
    /// It is not blacklisted, so it is able some day to hold the request.
    Exclusions,
    MaxPerNode,
    MaxPerRack,
    /// It has room now.
    Room,
}

/// One waiting request, seen against the cluster.
pub struct Placer<'a> {
    pub nodes: &'a Nodes,
    pub request: &'a ResourceRequest,
    pub waiting: &'a Waiting,
    blacklist: &'a Exclusions,
    occupancy: Option<&'a Occupancy>,
    locality_wait: Span,
}

impl Scheduler {
    /// `None` for a request with nothing outstanding.
    pub(crate) fn placer<'a>(
        &'a self,
        app: &'a App,
        entry: &'a PendingRequest,
    ) -> Option<Placer<'a>> {
        let mut placer = Placer {
            nodes: &self.nodes,
            request: &entry.request,
            waiting: entry.waiting.as_deref()?,
            blacklist: &self.requests[app.record.id].blacklist,
            occupancy: entry.occupancy.as_deref(),
            locality_wait: entry.request.terms.locality_wait.unwrap_or(self.settings.locality_wait),
        };
        if app.is_master_request(entry.key) {
            placer.blacklist = &app.shunned;
            if !placer.any_node_passes(&placer.waiting.shape, Stage::Exclusions) {
                placer.blacklist = &NO_EXCLUSIONS;
            }
        }
        Some(placer)
    }
}

impl Placer<'_> {
    /// The emptiest node at the closest level that has room, or else what to wait for.
    pub fn plan(&self, now: Timestamp) -> Result<Plan, Parking> {
        // The named nodes are always allowed, which spares most grants working out the levels.
        if let Some(plan) = self.plan_at(LocalityLevel::Node) {
            return Ok(plan);
        }
        if !self.request.has_locality()
            && let Some(plan) = self.plan_at(LocalityLevel::Any)
        {
            return Ok(plan);
        }
        let reach = self.reach(now);
        let wider = self
            .levels()
            .filter(|level| self.request.has_locality() && *level > LocalityLevel::Node);
        wider
            .take_while(|level| *level <= reach.widest)
            .find_map(|level| self.plan_at(level))
            .ok_or_else(|| self.parking(&reach))
    }

    fn plan_at(&self, locality: LocalityLevel) -> Option<Plan> {
        let shape = &self.waiting.shape;
        let node = self.best_at(locality, shape, Stage::Room)?.node;
        let assignment = self.nodes[node].ledger.choose(&shape.resources).map(Arc::new);
        Some(Plan { node, locality, assignment })
    }

    fn best_at(&self, level: LocalityLevel, shape: &Shape, stage: Stage) -> Option<Rank> {
        let measure = if stage == Stage::Room { Measure::Free } else { Measure::Capacity };
        let accept = |node: &Node| self.allows(node, stage);
        match level {
            LocalityLevel::Node => self
                .named_nodes()
                .filter(|node| node.fits(shape, measure) && accept(node))
                .map(Node::rank)
                .min(),
            LocalityLevel::Rack => self
                .racks()
                .into_iter()
                .filter_map(|rack| self.nodes.best(Some(rack), shape, measure, accept))
                .min(),
            LocalityLevel::Any => self.nodes.best(None, shape, measure, accept),
        }
    }

    /// Whether a node that the request may ever use passes `stage` for `shape`.
    pub fn any_node_passes(&self, shape: &Shape, stage: Stage) -> bool {
        // Anywhere includes the other levels, and is one search.
        let widest = self.final_level();
        self.levels()
            .filter(|level| widest != LocalityLevel::Any || *level == widest)
            .any(|level| self.best_at(level, shape, stage).is_some())
    }

    fn allows(&self, node: &Node, stage: Stage) -> bool {
        let terms = &self.request.terms;
        let is_below = |most: Option<u32>, count: fn(&Occupancy, &Node) -> u32| {
            most.zip(self.occupancy).is_none_or(|(most, occupancy)| count(occupancy, node) < most)
        };
        (stage < Stage::Exclusions || !self.blacklist.covers(node))
            && (stage < Stage::MaxPerNode || is_below(terms.max_per_node, Occupancy::on_node))
            && (stage < Stage::MaxPerRack || is_below(terms.max_per_rack, Occupancy::on_rack))
    }
}
