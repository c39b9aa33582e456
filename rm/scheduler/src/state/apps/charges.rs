//! What an application is charged for its containers.

use creel_common::lifecycle::CompletionReason;
use creel_common::resources::ResourceSeconds;
use creel_common::time::Timestamp;

use super::App;
use super::container::Container;
use crate::records::{Preempted, Tally};

impl App {
    /// Adds a container that has completed to the tally.
    pub(crate) fn charge(
        &mut self,
        container: &Container,
        reason: CompletionReason,
        at: Timestamp,
    ) {
        container.charge_to(&mut self.tally.held, at);
        if reason == CompletionReason::Preempted {
            let is_master = self.is_master_request(container.request);
            let Preempted { tasks, masters, resources, held } = &mut self.tally.preempted;
            *(if is_master { masters } else { tasks }) += 1;
            resources.add(container.size());
            container.charge_to(held, at);
        }
    }

    /// With the live containers, up to `now`.
    pub(crate) fn tally_at(&self, now: Timestamp) -> Tally {
        let (mut tally, mut live) = (self.tally.clone(), ResourceSeconds::default());
        live.add_held(&self.allocated, now.0);
        live.subtract(&self.sizing_times);
        live.add(&self.held_before_resizes);
        tally.held.add(&live);
        tally
    }

    /// Closes its account with the queue that it is about to leave.
    pub(crate) fn settle_with_queue(&mut self, now: Timestamp) {
        let here = self.record.held_in_its_queue(&self.tally_at(now));
        self.record.earlier_queues.entry(self.record.queue.clone()).or_default().add(&here);
    }
}
