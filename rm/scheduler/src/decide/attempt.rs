//! Tries one request against its queues' limits and then the nodes.

use creel_common::time::Timestamp;

use crate::decide::placement::{Basis, Plan};
use crate::keys::{QueueKey, RequestKey, RequestRef};
use crate::state::State;
use crate::state::apps::App;
use crate::state::nodes::Rank;
use crate::state::queues::{CapKind, QueueBlock};
use crate::state::requests::Parking;

/// What came of trying a request.
pub enum Attempt {
    One(Plan),
    Gang(Vec<(RequestKey, Plan)>),
    NoRoom(Vec<(RequestKey, Parking)>),
    AtLimit(QueueKey, Option<(QueueKey, CapKind)>),
}

impl State {
    /// `anywhere` is its best node in the whole cluster, where that is known already.
    pub(crate) fn attempt(
        &self,
        app: &App,
        holder: RequestRef,
        anywhere: Option<Option<Rank>>,
        now: Timestamp,
    ) -> Attempt {
        if let Some(block) = self.block(app, holder) {
            return Attempt::AtLimit(block.queue(), block.cap_id());
        }
        let entry = &self.requests[holder];
        if entry.is_in_gang() {
            let group = self.group(app, entry.key, now);
            return group
                .plan(Basis::Free(Some(holder)))
                .map_or_else(|_| Attempt::NoRoom(group.parkings(now)), Attempt::Gang);
        }
        let Some(placer) = self.placer(app, entry).map(|it| it.knowing(anywhere)) else {
            unreachable!("only a waiting request is ever ready")
        };
        let plan = match self.reservations.get(holder) {
            Some(reservation) => placer.plan_holding(holder, reservation, now),
            None => placer.plan(now),
        };
        plan.map_or_else(|parking| Attempt::NoRoom(vec![(entry.key, parking)]), Attempt::One)
    }

    /// What in its queues stands between `holder` and its next grant.
    pub(crate) fn block<'a>(&'a self, app: &'a App, holder: RequestRef) -> Option<QueueBlock<'a>> {
        self.block_if(app, holder, self.reservations.get(holder).is_some())
    }

    pub(crate) fn block_if<'a>(
        &'a self,
        app: &'a App,
        holder: RequestRef,
        has_reservation: bool,
    ) -> Option<QueueBlock<'a>> {
        let requests = &self.requests[holder.app];
        let partition = &requests[holder.request].terms().partition;
        let mut sizes =
            requests.together_with(holder.request).map(|entry| &entry.request.terms.resources);
        sizes.find_map(|size| self.queues.lasting_block(app.queue, partition, size)).or_else(|| {
            let who = app.requester(holder.request, partition);
            self.queues.cap_block(who, &requests.need(holder.request), has_reservation)
        })
    }
}
