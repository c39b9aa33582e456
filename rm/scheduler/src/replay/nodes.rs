//! When each node joined, changed and left, with those that a replay adds or removes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use creel_common::names::HostName;
use creel_common::node::{Drain, NodeDescription};
use creel_common::problem::Problem;
use creel_common::time::Timestamp;

use super::named;
use super::tally::{Period, Tally};
use super::workload::MOMENT;
use crate::keys::NodeKey;
use crate::records::PastNode;

/// How the replay's cluster differs from the real one, for the whole period.
#[derive(Debug, Clone, Default)]
pub struct NodeChanges {
    /// So many more that are each as this node last was.
    pub added: Vec<(HostName, u32)>,
    pub removed: BTreeSet<HostName>,
}

/// What a node was for a time.
pub struct Spell {
    pub time: (Timestamp, Timestamp),
    pub is_up: bool,
    pub drain: Option<Drain>,
    pub description: Arc<NodeDescription>,
}

/// Those that reach into the period, in order of their starts.
pub fn spells(nodes: BTreeMap<NodeKey, Vec<PastNode>>, period: Period) -> Vec<Spell> {
    let mut spells = Vec::new();
    for past in nodes.into_values() {
        let (first, mut description) = (spells.len(), None);
        for (at, it) in past.iter().enumerate().rev() {
            description = it.description.clone().or(description);
            let start = past[..at].last().map_or(period.from, |it| it.until.max(period.from));
            if let Some(description) = description.clone()
                && (it.until > period.from && start <= period.to)
            {
                let (is_up, drain) = (it.is_up, it.drain);
                spells.push(Spell { time: (start, it.until), is_up, drain, description });
            }
        }
        spells[first..].reverse();
    }
    // What ran on a node that takes no work is put back there first.
    let mut openings = Vec::new();
    for it in spells.iter_mut().filter(|it| it.is_up && it.time.0 == period.from) {
        if it.drain.is_some() || it.description.health_problem.is_some() {
            let description = healthy(&it.description).into();
            it.time.0 = period.from + MOMENT;
            openings.push(Spell {
                time: (period.from, it.time.0),
                is_up: true,
                drain: None,
                description,
            });
        }
    }
    spells.append(&mut openings);
    spells.sort_by_key(|spell| spell.time.0);
    spells
}

fn healthy(node: &NodeDescription) -> NodeDescription {
    NodeDescription { health_problem: None, ..node.clone() }
}

pub fn count_capacity(spells: &[Spell], tally: &mut Tally) {
    for spell in spells.iter().filter(|spell| spell.is_up) {
        tally.offered(&spell.description.offer.capacity(), spell.time);
    }
}

impl NodeChanges {
    pub(super) fn apply(&self, spells: &mut Vec<Spell>, period: Period) -> Result<(), Problem> {
        let up = spells.iter().filter(|spell| spell.is_up);
        let latest = BTreeMap::from_iter(up.map(|it| (&it.description.name, &it.description)));
        let find = |name: &HostName| {
            let detail = || format!("no node named {name} was in the cluster during that time");
            latest.get(name).ok_or_else(|| Problem::invalid("nodes", detail()))
        };
        self.removed.iter().try_for_each(|name| find(name).map(drop))?;
        let mut added = Vec::new();
        for (model, count) in &self.added {
            let model = healthy(find(model)?);
            for _ in 0..*count {
                let name = named(&format!("added-{}.invalid", added.len() + 1))?;
                let description = Arc::new(NodeDescription { name, ..model.clone() });
                let time = (period.from, period.to);
                added.push(Spell { time, is_up: true, drain: None, description });
            }
        }
        spells.retain(|spell| !self.removed.contains(&spell.description.name));
        spells.splice(..0, added);
        Ok(())
    }
}
