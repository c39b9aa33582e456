//! Tries one request against its queues' limits and then the nodes.

use creel_common::time::Timestamp;
use smallvec::SmallVec;

use crate::decide::placement::{Basis, Plan, Plans, Shortlist};
use crate::keys::{RequestKey, RequestRef};
use crate::state::State;
use crate::state::apps::App;
use crate::state::queues::QueueBlock;
use crate::state::requests::Parking;

/// What came of searching for a request.
pub enum Attempt {
    One(Plan),
    Gang(Plans),
    NoRoom(Vec<(RequestKey, Parking)>),
}

/// What rankings have told about the requests that are granted together.
pub type Shortlists = SmallVec<[(RequestKey, Shortlist); 1]>;

impl State {
    /// For a request that its queues allow.
    pub(crate) fn attempt(
        &self,
        app: &App,
        holder: RequestRef,
        mut shortlists: Shortlists,
        now: Timestamp,
    ) -> Attempt {
        let entry = &self.requests[holder];
        if entry.is_in_gang() {
            let mut group = self.group(app, entry.key, now);
            for (key, shortlist) in shortlists {
                let member = group.members.iter_mut().find(|member| member.key == key);
                member.into_iter().for_each(|member| member.shortlist.clone_from(&shortlist));
            }
            return (group.plan(Basis::Free(Some(holder))).ok())
                .or_else(|| self.backfill(app, holder, now))
                .map_or_else(|| Attempt::NoRoom(group.parkings(now)), Attempt::Gang);
        }
        let anywhere = shortlists.pop().map(|(_, best)| best.first().copied());
        let Some(placer) = self.placer(app, entry).map(|it| it.knowing(anywhere)) else {
            unreachable!("only a waiting request is ever ready")
        };
        let plan = match self.reservations.get(holder) {
            Some(reservation) => placer.plan_holding(holder, reservation, now),
            None => placer.plan(now),
        };
        let borrowed = || Some(self.backfill(app, holder, now)?.pop()?.1);
        plan.or_else(|parking| borrowed().ok_or(parking))
            .map_or_else(|parking| Attempt::NoRoom(vec![(entry.key, parking)]), Attempt::One)
    }

    /// What in its queues stands between `holder` and its next grant.
    pub(crate) fn block<'a>(
        &'a self,
        app: &'a App,
        holder: RequestRef,
        now: Timestamp,
    ) -> Option<QueueBlock<'a>> {
        let block = self.block_if(app, holder, self.reservations.get(holder).is_some())?;
        let may_borrow = self.reservations.has_promises()
            && self.block_if(app, holder, true).is_none()
            && self.loan(app, holder, now).is_some_and(|loan| {
                self.lends_headroom(self.requester(holder), &self.need(holder), &loan)
            });
        (!may_borrow).then_some(block)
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
