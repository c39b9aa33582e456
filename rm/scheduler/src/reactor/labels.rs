//! A node's labels change, by its own report or an operator's word.

use creel_common::labels::{LabelChanges, Labels};
use creel_common::names::HostName;
use creel_common::problem::Problem;
use creel_common::sharing::Partition;

use super::Scheduler;
use crate::keys::{NodeKey, RequestRef};

impl Scheduler {
    pub(super) fn on_operator_labels(
        &mut self,
        name: &HostName,
        labels: LabelChanges,
    ) -> Result<(), Problem> {
        let node = self.find_node(name)?;
        let (key, record) = (node.key, node.record.clone().labelled(labels)?);
        self.set_node(Some(key), record);
        Ok(())
    }

    pub(super) fn on_partitions(&mut self, moves: &[(HostName, Partition)]) -> Result<(), Problem> {
        let moved = |(name, partition): &(HostName, Partition)| {
            let node = self.find_node(name)?;
            let label = Labels::new([("partition", partition.as_str())])
                .map_err(|error| Problem::invalid("partition", error))?;
            let LabelChanges { set, mut hidden } = node.record.operator_labels.clone();
            hidden.retain(|key| label.get(key).is_none());
            let set = if Partition::of(&node.record.own_labels) == *partition {
                set.filtered(|key, _| label.get(key).is_none())
            } else {
                set.overlaid(&label)
            };
            Ok((node.key, node.record.clone().labelled(LabelChanges { set, hidden })?))
        };
        for (key, record) in moves.iter().map(moved).collect::<Result<Vec<_>, Problem>>()? {
            self.set_node(Some(key), record);
        }
        Ok(())
    }

    /// Its size is the same, so it is just the reservations that it no longer suits that must go.
    pub(super) fn drop_unsuited_reservations(&mut self, key: NodeKey) {
        let node = &self.state.nodes[key];
        let is_unsuited = |holder: &RequestRef| {
            let (app, mut members) = (
                &self.state.apps[&holder.app],
                self.state.requests[holder.app].together_with(holder.request),
            );
            members.any(|entry| self.placer(app, entry).is_none_or(|placer| !placer.suits(node)))
        };
        for holder in
            node.claims.iter().map(|claim| claim.holder).filter(is_unsuited).collect::<Vec<_>>()
        {
            self.drop_reservation(holder);
        }
    }
}
