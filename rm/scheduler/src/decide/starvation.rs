//! Whether a grant would starve a larger request that has waited long, and what that one could reserve.

use creel_common::resources::Resources;
use creel_common::time::Timestamp;

use crate::decide::placement::{Basis, Plans, Stage};
use crate::keys::{QueueKey, RequestRef};
use crate::state::State;
use crate::state::apps::App;
use crate::state::nodes::Node;
use crate::state::queues::CapKind;

impl State {
    /// Whether any overdue request could be short of headroom once `taker` has had its grant.
    pub(crate) fn is_near_a_limit(&self, taker: RequestRef, taken: &Resources) -> bool {
        let partition = &self.requests[taker].terms().partition;
        self.queues.caps(self.apps[&taker.app].requester(taker.request, partition)).any(|cap| {
            let used = cap.balance.allocated.plus(&cap.balance.reserved).plus(taken);
            cap.limit.exceeded_by(&used, self.reservations.overdue.largest_need()).is_some()
        })
    }

    pub(crate) fn is_starved_by(
        &self,
        holder: RequestRef,
        taker: RequestRef,
        node: &Node,
        now: Timestamp,
    ) -> bool {
        let Some(app) = self.apps.get(&holder.app).filter(|app| self.pause(app).is_none()) else {
            return false;
        };
        let requests = &self.requests[holder.app];
        let holds_already = self
            .reservations
            .of_app(holder.app)
            .any(|(other, held)| other == holder || !held.is_preempting());
        if holder == taker
            || holds_already
            || requests[holder.request].waiting.is_none()
            || !self.comes_no_later(app, holder, taker)
        {
            return false;
        }
        match self.block_if(app, holder, true) {
            Some(block) => block
                .cap_id()
                .is_some_and(|cap| self.contends_for_headroom(app, holder, taker, Some(cap))),
            None => {
                self.contends_for_room(app, holder, taker, node, now)
                    || self.contends_for_headroom(app, holder, taker, None)
            }
        }
    }

    fn comes_no_later(&self, app: &App, holder: RequestRef, taker: RequestRef) -> bool {
        let [own, other] = [holder, taker].map(|it| self.requests[it].terms());
        if own.partition != other.partition {
            return other.partition.is_default() && self.nodes.is_shared(&own.partition);
        }
        if holder.app == taker.app {
            return own.priority <= other.priority;
        }
        // Its master is left out, or a stream of new applications, each holding nothing, would always lead.
        let master = app
            .master()
            .map(|master| self.held(app, master))
            .filter(|master| master.terms.partition == own.partition);
        let (need, ignored) =
            (self.need(holder), master.map_or(const { &Resources::NONE }, |master| master.size()));
        let entry = self.app_share(app, &own.partition).zip(self.shares.get(&own.partition));
        entry.is_some_and(|((share_key, app_share), tree)| {
            tree.would_lead(share_key, &app_share, need, ignored)
        })
    }

    /// Whether `holder` could use `node`, and would be short there of something that it needs more of.
    fn contends_for_room(
        &self,
        app: &App,
        holder: RequestRef,
        taker: RequestRef,
        node: &Node,
        now: Timestamp,
    ) -> bool {
        let (need, taken) = (self.need(holder), self.need(taker));
        let short = need.minus(&node.ledger.free().minus(&taken));
        // One that needs particular cores or devices is short of them, however much is free.
        let mut members = self.requests[holder.app].together_with(holder.request);
        let is_particular = members.any(|entry| entry.request.terms.hardware.are_binding());
        let is_short = taken
            .beside(&need)
            .zip(taken.beside(&short))
            .any(|((taken, need), (_, short))| need > taken && (short > 0 || is_particular));
        is_short
            && self.group(app, holder.request, now).members.iter().any(|member| {
                node.partition == member.placer.waiting.shape.partition
                    && member.placer.suits(node)
                    && member.placer.allows(node, Stage::Room)
                    && member.placer.locality_of(node) <= member.widest
            })
    }

    /// Whether they share a limit, under which `holder` would not fit after `taker`.
    fn contends_for_headroom(
        &self,
        app: &App,
        holder: RequestRef,
        taker: RequestRef,
        only: Option<(QueueKey, CapKind)>,
    ) -> bool {
        let [(need, partition), (taken, takers_partition)] =
            [holder, taker].map(|it| (self.need(it), &self.requests[it].terms().partition));
        let takers_caps: Vec<_> = self
            .queues
            .caps(self.apps[&taker.app].requester(taker.request, takers_partition))
            .collect();
        self.queues.caps(app.requester(holder.request, partition)).any(|cap| {
            let is_shared = takers_caps.iter().any(|other| {
                other.id() == cap.id()
                    && only.is_none_or(|only| only == cap.id())
                    && match cap.kind {
                        CapKind::Partition => partition == takers_partition,
                        CapKind::User => app.record.user == self.apps[&taker.app].record.user,
                        CapKind::Total => true,
                        CapKind::Masters => false,
                    }
            });
            let used = cap.balance.allocated.plus(&cap.balance.reserved).plus(&taken);
            let contested =
                need.map(&taken, |need, taken| if need > taken && taken > 0 { need } else { 0 });
            is_shared && cap.limit.exceeded_by(&used, &contested).is_some()
        })
    }

    /// The room that it could hold, and the limit that it is behind, where it holds only headroom.
    pub(crate) fn room_to_reserve(
        &self,
        holder: RequestRef,
        now: Timestamp,
    ) -> Option<(Plans, Option<(QueueKey, CapKind)>)> {
        let app = &self.apps[&holder.app];
        if !self.could_get_under_limits(app, holder) {
            return None;
        }
        if let Some(block) = self.block_if(app, holder, true) {
            return block.cap_id().map(|under| (Plans::new(), Some(under)));
        }
        let (group, nowhere) = (self.group(app, holder.request, now), Default::default());
        let avoided = self.reservations.backoffs.get(&holder).map(|backoff| &backoff.avoided);
        let mut choices = avoided.into_iter().chain([&nowhere]);
        let plans = choices.find_map(|avoided| group.plan(Basis::Lasting { avoided, now }).ok())?;
        Some((plans, None))
    }

    /// Whether its limits will have headroom for it once tasks have ended. Masters and earlier reservations stay.
    pub(crate) fn could_get_under_limits(&self, app: &App, holder: RequestRef) -> bool {
        let own_master =
            app.master().map_or(const { &Resources::NONE }, |master| self.held(app, master).size());
        self.queues.caps(self.requester(holder)).all(|cap| {
            let all_masters = &self.queues[cap.queue].accounts.masters.allocated;
            let masters = if cap.kind == CapKind::User { own_master } else { all_masters };
            let staying = masters.map(&cap.balance.allocated, u64::min).plus(&cap.balance.reserved);
            cap.exceeded_by(&staying, &self.need(holder)).is_none()
        })
    }
}
