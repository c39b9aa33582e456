//! The applications that hold what a request waits for.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use creel_common::ids::AppId;
use creel_common::lifecycle::WaitReason;
use creel_common::names::UserName;
use creel_common::resources::Resources;

use crate::decide::placement::Placer;
use crate::keys::RequestRef;
use crate::keys::work::charge;
use crate::records::AppRecord;
use crate::state::State;
use crate::state::apps::App;
use crate::state::containers::HeldContainer;
use crate::state::nodes::{Measure, Node};

/// For one request, and for one page of explanations.
pub(super) const MOST_CONTAINERS_READ: usize = 50_000;
const MOST_NAMED: usize = 10;

/// One application, and what it holds of the room or the limit in question.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RoomHolder {
    pub app: AppId,
    pub name: String,
    pub user: UserName,
    pub resources: Resources,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RoomHolders {
    /// The largest of those that the asker may know of.
    pub named: Vec<RoomHolder>,
    pub others: u64,
}

impl State {
    /// The nodes that could hold the request, within the widest locality that it accepts.
    pub(super) fn usable_nodes<'a>(
        &'a self,
        placer: &'a Placer<'a>,
    ) -> impl Iterator<Item = &'a Node> {
        let (shape, closeness, widest) =
            (&*placer.waiting.shape, placer.closeness(), placer.final_level());
        let large_enough =
            self.nodes.ranked(None, (shape, placer.owner), Measure::Capacity, &shape.resources);
        large_enough.filter(move |node| closeness(node) <= widest && placer.suits(node))
    }

    /// The containers on those nodes that hold some of a resource that it asks for.
    pub(super) fn competitors<'a>(
        &'a self,
        placer: &'a Placer<'a>,
    ) -> impl Iterator<Item = HeldContainer<'a>> {
        let size = &placer.waiting.shape.resources;
        (self.usable_nodes(placer).flat_map(|node| self.containers_on(node)))
            .filter(|held| size.beside(held.size()).any(|(_, has)| has > 0))
    }

    /// Adds to `work` how much it read.
    pub(super) fn room_holders(
        &self,
        (app, holder): (&App, RequestRef),
        placer: &Placer<'_>,
        reason: WaitReason,
        may_know: &dyn Fn(&AppRecord) -> bool,
        work: &mut usize,
    ) -> RoomHolders {
        let mut held = BTreeMap::<AppId, Resources>::new();
        let mut add = |app: AppId, amounts: &Resources| {
            held.entry(app).or_default().add(amounts);
            charge(1);
            *work += 1;
        };
        let who = app.requester(holder.request, &placer.request.terms.partition);
        match reason {
            WaitReason::QueueMax | WaitReason::UserMax | WaitReason::MaxAmShare => {
                let block = self
                    .block_if(app, holder, self.reservations.get(holder).is_some())
                    .filter(|block| !block.is_lasting());
                let id = block.and_then(|block| block.cap_id());
                let cap = self.queues.caps(who).find(|cap| Some(cap.id()) == id);
                for (cap, other) in
                    cap.iter().flat_map(|cap| self.apps.values().map(move |it| (cap, it)))
                {
                    if reason == WaitReason::MaxAmShare {
                        let master = other.master().filter(|_| other.queue == cap.queue);
                        master
                            .into_iter()
                            .for_each(|it| add(other.record.id, self.held(other, it).size()));
                        continue;
                    }
                    for (partition, usage) in &other.partitions {
                        let claimant = other.requester(other.record.first_request, partition);
                        if !usage.allocated.is_zero() && cap.counts(&self.queues, who, claimant) {
                            add(other.record.id, &usage.allocated);
                        }
                    }
                }
            }
            WaitReason::MaxRunningApps => {
                if let Some((queue, _, is_users)) = self.queues.running_limit(app.queue, who.user) {
                    let counted = self.apps.values().filter(|other| {
                        other.is_running()
                            && self.queues.is_within(other.queue, queue)
                            && (!is_users || other.record.user == *who.user)
                    });
                    counted.for_each(|other| add(other.record.id, &other.allocated));
                }
            }
            WaitReason::MasterInTheWay => {
                let need = self.need(holder);
                let limit = self.limits_filled_by_masters(who, &need).into_iter().next();
                let masters = limit.map(|(_, masters)| masters).unwrap_or_else(|| {
                    let nodes = self.nodes.with_masters().filter(|node| placer.suits(node));
                    nodes.flat_map(|node| self.masters_on(node)).collect()
                });
                masters.iter().for_each(|master| add(master.key().app, master.size()));
            }
            WaitReason::Reserved => {
                let claims = self.usable_nodes(placer).flat_map(|node| &node.claims);
                claims.for_each(|claim| add(claim.holder.app, &claim.room.amounts));
            }
            WaitReason::Reserving | WaitReason::Preempting => {
                let mut nodes = Vec::from_iter(self.reservations.nodes_of(holder));
                nodes.dedup();
                let there = nodes.into_iter().flat_map(|key| self.containers_on(&self.nodes[key]));
                there.take(MOST_CONTAINERS_READ).for_each(|it| add(it.key().app, it.size()));
            }
            WaitReason::Busy
            | WaitReason::GangBusy
            | WaitReason::StrictLocality
            | WaitReason::LocalityWait => {
                let competitors = self.competitors(placer).take(MOST_CONTAINERS_READ);
                competitors.for_each(|it| add(it.key().app, it.size()));
            }
            _ => {}
        }
        let all = held.len();
        let mut known =
            Vec::from_iter(held.into_iter().filter(|(id, _)| may_know(&self.apps[id].record)));
        known.sort_by_cached_key(|(_, it)| {
            Reverse(it.dominant_share(self.nodes.capacity()).to_bits())
        });
        let named = Vec::from_iter(known.into_iter().take(MOST_NAMED).map(|(app, resources)| {
            let AppRecord { name, user, .. } = &self.apps[&app].record;
            RoomHolder { app, name: name.clone(), user: user.clone(), resources }
        }));
        RoomHolders { others: (all - named.len()) as u64, named }
    }
}
