//! Requests that have waited long enough to reserve, indexed so that a grant meets only those that
//! could use its node.

use std::collections::BTreeMap;

use creel_common::constraint::Constraint;
use creel_common::ids::AppId;
use creel_common::resources::Resources;
use foldhash::HashMap;
use smol_str::SmolStr;

use crate::keys::RequestRef;
use crate::state::nodes::{Node, Nodes};
use crate::state::requests::PendingRequest;

/// A request that names more nodes is indexed as if it could go anywhere.
const MOST_NODES_INDEXED: usize = 16;

/// Only `needs` is exact. The rest keep what has been removed, until all are found afresh.
#[derive(Debug, Clone, Default)]
pub struct Overdue {
    needs: BTreeMap<RequestRef, Resources>,
    /// The most that any needs of each resource.
    largest: Resources,
    /// Those that keep to their named nodes.
    by_stem: HashMap<SmolStr, Vec<RequestRef>>,
    by_constraint: BTreeMap<Option<Constraint>, Vec<RequestRef>>,
}

impl Overdue {
    pub fn is_empty(&self) -> bool {
        self.needs.is_empty()
    }

    pub fn largest_need(&self) -> &Resources {
        &self.largest
    }

    pub fn insert(&mut self, holder: RequestRef, entry: &PendingRequest, need: Resources) {
        self.largest.add(&need.minus(&self.largest));
        self.needs.insert(holder, need);
        let (nodes, terms) = (&entry.request.nodes, &entry.request.terms);
        let is_strict = !terms.relax_locality && terms.racks.is_empty();
        if !entry.is_in_gang() && is_strict && (1..=MOST_NODES_INDEXED).contains(&nodes.len()) {
            for name in nodes.iter() {
                self.by_stem.entry(name.stem().into()).or_default().push(holder);
            }
        } else {
            let constraint = terms.hardware.constraint.clone().filter(|_| !entry.is_in_gang());
            self.by_constraint.entry(constraint).or_default().push(holder);
        }
    }

    pub fn remove(&mut self, holder: RequestRef) {
        self.needs.remove(&holder);
    }

    pub fn of_app(&self, app: AppId) -> impl Iterator<Item = (&RequestRef, &Resources)> {
        self.needs.range(RequestRef::all_of(app))
    }

    pub fn all(&self) -> Vec<(&RequestRef, &Resources)> {
        self.needs.iter().collect()
    }

    /// In order, those that `node` may suit.
    pub fn wanting(&self, node: &Node, nodes: &Nodes) -> Vec<(&RequestRef, &Resources)> {
        let is_met = |constraint: &Constraint| nodes.meets(node, constraint);
        let met = self.by_constraint.iter().filter(|(it, _)| it.as_ref().is_none_or(is_met));
        let holders = met.map(|(_, holders)| holders).chain(self.by_stem.get(&node.stem)).flatten();
        let mut wanting = Vec::from_iter(holders.filter_map(|it| self.needs.get_key_value(it)));
        wanting.sort_unstable_by_key(|(holder, _)| **holder);
        wanting.dedup_by_key(|(holder, _)| **holder);
        wanting
    }
}
