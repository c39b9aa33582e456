//! Whether a grant would starve a larger request that has waited long, and what that one could reserve.

use std::collections::{BTreeMap, BTreeSet};

use creel_common::names::UserName;
use creel_common::resources::Resources;
use creel_common::time::Timestamp;

use crate::decide::placement::{Basis, GrantGroup, Plans, Stage};
use crate::keys::work::charge;
use crate::keys::{NodeKey, QueueKey, RequestRef};
use crate::records::{Forecast, RoomToReserve};
use crate::state::State;
use crate::state::apps::App;
use crate::state::nodes::Node;
use crate::state::queues::{CapKind, QueueBlock};

const SHARE_FOR_LATER_RESERVATIONS: f64 = 0.25;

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
                self.has_place_to_reserve(app, holder)
                    && (self.contends_for_room(app, holder, taker, node, now)
                        || self.contends_for_headroom(app, holder, taker, None))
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

    /// One request of a queue at a time may hold as much as it needs, and those behind it only a
    /// little in all. More would leave room idle that was promised too far ahead.
    fn has_place_to_reserve(&self, app: &App, holder: RequestRef) -> bool {
        let Some(placer) = self.placer(app, &self.requests[holder]) else { return false };
        let mut rivals = self.reservations.iter().filter(|(other, held)| {
            charge(1);
            held.promise().is_some_and(|promise| !promise.is_distant())
                && self.apps[&other.app].queue == app.queue
                && held.nodes().any(|key| placer.suits(&self.nodes[key]))
        });
        let Some((_, first)) = rivals.next() else { return true };
        let held = rivals.fold(first.amounts.clone(), |sum, (_, held)| sum.plus(&held.amounts));
        let capacity = self.nodes.within_reach_of(&first.partition);
        held.plus(&self.need(holder)).dominant_share(&capacity) <= SHARE_FOR_LATER_RESERVATIONS
    }

    /// The limit that it is behind, whatever is reserved.
    pub(crate) fn limit_in_the_way(&self, holder: RequestRef) -> Option<(QueueKey, CapKind)> {
        self.block_if(&self.apps[&holder.app], holder, true)?.cap_id()
    }

    /// What it could hold in place of anything that it does. Behind a limit, that is only headroom,
    /// unless it holds nodes already: the headroom may be out on loan.
    pub(crate) fn room_to_reserve(
        &self,
        holder: RequestRef,
        now: Timestamp,
    ) -> Option<RoomToReserve> {
        let app = &self.apps[&holder.app];
        if !self.could_get_under_limits(app, holder) {
            return None;
        }
        let headroom = match self.block_if(app, holder, true) {
            Some(QueueBlock::Cap { cap, .. }) => {
                Some(self.expected_headroom(self.requester(holder), &self.need(holder), &cap, now))
            }
            Some(_) => return None,
            None => None,
        };
        let (plans, start) = match headroom {
            Some(start) if !self.reservations.holds_nodes(holder) => (Plans::new(), start),
            _ => {
                let group = self.group(app, holder.request, now);
                let (plans, room) = self.sparing_room(&group, holder, now)?;
                (plans, headroom.into_iter().fold(room, Forecast::and))
            }
        };
        Some(RoomToReserve { plans, start, late_users: self.late_users(holder, start, now) })
    }

    /// Of the room that is expected in time for its soonest start, that which is expected last.
    fn sparing_room(
        &self,
        group: &GrantGroup<'_>,
        holder: RequestRef,
        now: Timestamp,
    ) -> Option<(Plans, Forecast)> {
        let soonest = self.soonest_room(group, Some(holder), now)?;
        let by = soonest.1.at;
        let sparing = || self.lasting_room(group, Some(holder), Some(by), now);
        let sparing = (group.containers() > 1).then(sparing).flatten();
        sparing.filter(|(_, start)| start.at <= by).or(Some(soonest))
    }

    pub(crate) fn soonest_room(
        &self,
        group: &GrantGroup<'_>,
        holder: Option<RequestRef>,
        now: Timestamp,
    ) -> Option<(Plans, Forecast)> {
        self.lasting_room(group, holder, None, now)
    }

    fn lasting_room(
        &self,
        group: &GrantGroup<'_>,
        holder: Option<RequestRef>,
        by: Option<Timestamp>,
        now: Timestamp,
    ) -> Option<(Plans, Forecast)> {
        let plans = group.plan(Basis::Lasting { holder, by, now }).ok()?;
        let sizes = BTreeMap::from_iter(group.members.iter().map(|it| (it.key, it.size())));
        let mut needs = BTreeMap::<NodeKey, Resources>::new();
        plans.iter().for_each(|(key, plan)| needs.entry(plan.node).or_default().add(sizes[key]));
        let rooms = needs.iter().map(|(key, need)| {
            let others = self.nodes[*key].reserved_by(|it| Some(it) != holder).amounts;
            self.expected_room(&self.nodes[*key], &others.plus(need), now)
        });
        let start = rooms.fold(Forecast::certain(now), Forecast::and);
        Some((plans, start))
    }

    /// Whose containers have borrowed its room, and are why its start is now put off.
    /// Each container counts against its user once.
    fn late_users(&self, holder: RequestRef, start: Forecast, now: Timestamp) -> Vec<UserName> {
        let Some(held) = self.reservations.get(holder) else { return Vec::new() };
        let Some(promise) = held.promise().filter(|it| it.start.at < start.at) else {
            return Vec::new();
        };
        let limit = self.limit_in_the_way(holder);
        let cap = self.queues.caps(self.requester(holder)).find(|cap| Some(cap.id()) == limit);
        let under_cap =
            cap.into_iter().flat_map(|cap| self.containers_under(&cap, self.requester(holder)));
        // Those in room that it does not need have borrowed nothing.
        let is_late = |node: &&Node| {
            let claimed = node.reserved_by(|it| it == holder).amounts;
            let room = self.expected_room(node, &claimed, now);
            room.at > promise.start.at || self.nodes.master_count(node) > 0
        };
        let late_nodes = held.nodes().map(|key| &self.nodes[key]).filter(is_late);
        let late = under_cap.chain(late_nodes.flat_map(|it| self.containers_on(it))).filter(|it| {
            let doubt = self.reservations.doubt(holder, &it.app.record.user);
            let is_within = |limit| it.container.grant.at + limit <= promise.start.at;
            let overruns = || {
                it.container.time_limit().is_none_or(is_within)
                    && self.expected_end(it.app, it.container, now).at > promise.start.at
            };
            it.container.grant.at >= promise.made_at
                && doubt.is_none_or(|doubt| it.container.grant.at > doubt.start)
                && (it.is_lasting() || overruns())
        });
        BTreeSet::from_iter(late.map(|it| &it.app.record.user)).into_iter().cloned().collect()
    }

    /// Whether its limits will have headroom for it once tasks have ended. Masters and others' reservations stay.
    pub(crate) fn could_get_under_limits(&self, app: &App, holder: RequestRef) -> bool {
        let own_master =
            app.master().map_or(const { &Resources::NONE }, |master| self.held(app, master).size());
        self.queues.caps(self.requester(holder)).all(|cap| {
            let all_masters = &self.queues[cap.queue].accounts.masters.allocated;
            let masters = if cap.kind == CapKind::User { own_master } else { all_masters };
            let own =
                self.reservations.get(holder).filter(|it| it.under.is_none_or(|it| it == cap.id()));
            let reserved = cap
                .balance
                .reserved
                .minus(own.map_or(const { &Resources::NONE }, |it| &it.amounts));
            let staying = masters.map(&cap.balance.allocated, u64::min).plus(&reserved);
            cap.exceeded_by(&staying, &self.need(holder)).is_none()
        })
    }
}
