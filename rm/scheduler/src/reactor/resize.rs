//! A live container changes its size.

use std::sync::Arc;

use creel_common::ids::ContainerId;
use creel_common::problem::Problem;
use creel_common::resources::{Assignment, Resources};
use creel_common::time::Timestamp;

use super::Scheduler;
use crate::keys::ContainerKey;
use crate::records::{EventBody, EventKind};
use crate::state::State;

impl Scheduler {
    pub(super) fn on_resize(
        &mut self,
        id: ContainerId,
        size: Resources,
        now: Timestamp,
    ) -> Result<(), Problem> {
        let resources = size.usable();
        let assignment = self.plan_resize(id, &resources)?;
        self.resize(id.into(), resources, assignment, now);
        Ok(())
    }

    pub(super) fn resize(
        &mut self,
        key: ContainerKey,
        resources: Resources,
        assignment: Option<Arc<Assignment>>,
        now: Timestamp,
    ) {
        let Some(before) = self.live_container(key).cloned() else { return };
        let id = before.grant.id;
        let kind = EventKind::Resized { resources, assignment, at: now };
        self.record_event(id.app, EventBody::Container(id.number, kind));

        let State { apps, requests, nodes, queues, .. } = &mut self.state;
        let Some(app) = apps.get_mut(&id.app) else { return };
        let (after, node) = (app.containers[&id.number].clone(), before.grant.node);
        let partition = &requests[id.app][before.request].terms().partition;
        nodes.give_back(node, key, before.size(), before.assignment().map(Arc::as_ref));
        nodes.take(node, key, after.size(), after.assignment().map(Arc::as_ref));
        queues.book_return(app.requester(before.request, partition), |balance| {
            balance.allocated = balance.allocated.minus(before.size()).plus(after.size());
        });
        app.count_out(&before, partition);
        app.count_in(&after, partition);
        self.capacity_changed |= !nodes[node].is_running();
        requests.touch(id.app);
    }
}
