//! How much more each application could be granted, for replies that never reach the scheduler.

use std::collections::BTreeSet;

use creel_common::names::UserName;
use creel_common::resources::Resources;
use creel_common::sharing::Partition;

use crate::keys::QueueKey;
use crate::records::Headroom;
use crate::state::State;
use crate::state::queues::{CapKind, Requester};

impl State {
    /// Of the users' own limits, only those of `changed_users` are worked out.
    pub(crate) fn headroom(&self, changed_users: BTreeSet<UserName>) -> Headroom {
        let (partitions, queues) = (self.nodes.partitions(), &self.queues);
        let mut headroom =
            Headroom { free: self.nodes.free_for(&Partition::DEFAULT), ..Headroom::default() };
        let mut limiting_users = Vec::new();
        for key in queues.keys().filter(|key| queues[*key].is_limited || partitions.len() > 1) {
            let Some(anyone) = queues[key].accounts.apps_by_user.keys().next() else { continue };
            headroom.by_queue.insert(key, self.room_for(key, anyone, &partitions));
            let limits_users = queues.lineage(key).any(|key| queues[key].settings.limits_users());
            limiting_users.extend(limits_users.then_some(key));
        }
        for user in changed_users {
            let is_in =
                |queue: &&QueueKey| queues[**queue].accounts.apps_by_user.contains_key(&user);
            let within_own_limits = |queue: &QueueKey| {
                let partition = const { &Partition::DEFAULT };
                let who = Requester { queue: *queue, user: &user, partition, is_master: false };
                let mut room = self.nodes.capacity().clone();
                queues.restrict(who, &mut room, |kind| kind == CapKind::User);
                (*queue, room)
            };
            let rooms = limiting_users.iter().filter(is_in).map(within_own_limits).collect();
            headroom.by_user.insert(user, rooms);
        }
        headroom
    }

    /// For any user, but for their own limits.
    fn room_for(&self, queue: QueueKey, user: &UserName, partitions: &[Partition]) -> Resources {
        let who = |partition| Requester { queue, user, partition, is_master: false };
        let (mut room, mut free) = (Resources::NONE, Resources::NONE);
        for partition in partitions.iter().filter(|partition| self.queues.may_use(queue, partition))
        {
            let mut here = self.nodes.free_for(partition);
            if !self.nodes.is_shared(partition) {
                free.add(&here);
            }
            self.queues.restrict(who(partition), &mut here, |kind| kind == CapKind::Partition);
            room.add(&here);
        }
        // A shared partition's room can be had by two ways, but only once.
        room = room.map(&free, u64::min);
        self.queues
            .restrict(who(const { &Partition::DEFAULT }), &mut room, |kind| kind == CapKind::Total);
        room
    }
}
