//! Nodes that could hold a request and would not run it: they are too old, or serve other users.

use creel_common::capabilities::Capabilities;
use creel_common::capabilities::Capability;
use creel_common::lifecycle::WaitReason;

use super::Cause;
use creel_common::sparse::Sparse;

use crate::decide::placement::{Placer, Stage};
use crate::keys::{SHOWN, Shape, listed};
use crate::state::nodes::{Measure, Node, Rank};

impl Cause {
    /// Adds to a shortage that a node which serves other users has room, if one does.
    pub(super) fn or_refusal(self, placer: &Placer<'_>) -> Self {
        let (shape, closeness) = (&*placer.waiting.shape, placer.closeness());
        let refuses = |node: &Node| {
            !node.admits(placer.owner)
                && !node.is_in(placer.blacklist)
                && closeness(node) <= placer.final_level()
        };
        let nodes = placer.nodes;
        let best = (!nodes.restrictions.is_empty())
            .then(|| nodes.best(None, (shape, None), Measure::Free, refuses));
        let Some(Rank { node, .. }) = best.flatten() else { return self };
        let detail = format!(
            "{}; node {} has room, but serves other users (--allow-users)",
            self.detail,
            nodes[node].name()
        );
        Self { detail, setting: self.setting.or(Some("--allow-users".to_owned())), ..self }
    }
}

impl Placer<'_> {
    /// `None` unless capabilities are all that some node lacks, and no node has them.
    pub(super) fn lack_of_capability(&self) -> Option<Cause> {
        let shape = &self.waiting.shape;
        let with = |capabilities| {
            self.any_node_passes(
                &Shape { capabilities: Sparse::from(capabilities), ..Shape::clone(shape) },
                Stage::Shape,
            )
        };
        if with(Capabilities::clone(&shape.capabilities)) || !with(Default::default()) {
            return None;
        }
        let lacked = shape.capabilities.iter().filter(|it| !with([(*it).clone()].into()));
        let lacked = Some(Vec::from_iter(lacked))
            .filter(|lacked| !lacked.is_empty())
            .unwrap_or_else(|| shape.capabilities.iter().collect());
        let remedy = match lacked
            .iter()
            .any(|it| [Capability::IMAGE, Capability::SANDBOX].contains(it))
        {
            true => {
                "that needs a node manager that runs as root with a sandbox, and each node's log says why it has none"
            }
            false => "it waits until a node manager is upgraded, or a newer one joins",
        };
        let detail = format!(
            "no node that could hold it has the {} {}; {remedy}",
            if lacked.len() == 1 { "capability" } else { "capabilities" },
            listed(lacked.iter(), SHOWN)
        );
        Some(Cause::new(WaitReason::MissingCapability, detail))
    }

    /// `None` unless every node that could hold it serves other users.
    pub(super) fn refusal_of_user(&self) -> Option<Cause> {
        let passes = |stage| self.any_node_passes(&self.waiting.shape, stage);
        let user = &self.owner.filter(|_| passes(Stage::Shape) && !passes(Stage::Admission))?.user;
        if !self.nodes.iter().any(|node| node.is_running() && node.can_read(user)) {
            let detail = format!(
                "no node manager is new enough to take the user name {user}; it waits until one is upgraded"
            );
            return Some(Cause::new(WaitReason::MissingCapability, detail));
        }
        let detail = format!(
            "every node that could hold it serves other users; one that cannot keep users apart serves only its first, until its node manager is started with an --allow-users that has {user}"
        );
        Some(Cause::new(WaitReason::UserNotAllowed, detail).set_by("--allow-users"))
    }
}
