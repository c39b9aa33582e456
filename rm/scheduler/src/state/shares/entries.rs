//! Gives applications their entries, under groups that exist only while they have members.

use creel_common::ids::AppId;
use creel_common::names::UserName;
use creel_common::sharing::Weight;

use super::{ROOT, ShareEntry, ShareKey, ShareTree, Summary};
use crate::keys::QueueKey;
use crate::state::queues::{Guarantee, QueueTree};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Group {
    Queue(QueueKey),
    /// The applications left in a queue that has gained children. They count as one more child.
    LeftBehind(QueueKey),
    /// One user's applications, in a queue that has `user_weights`.
    User(QueueKey, UserName),
    /// One user's applications in any other queue, where they rank each other beyond its cap on
    /// priority. The first of them bids as if it sat in the queue itself.
    SelfRanking(QueueKey, UserName),
}

impl ShareTree {
    pub fn insert(
        &mut self,
        queues: &QueueTree,
        queue: QueueKey,
        user: &UserName,
        app: AppId,
    ) -> ShareKey {
        let mut parent = self.queue_entry(queues, queue);
        if !queues[queue].children.is_empty() {
            parent = self.group_entry(parent, Group::LeftBehind(queue), Weight::ONE, None);
        }
        if let Some(weights) = &queues[queue].settings.user_weights {
            let weight = weights.get(user).copied().unwrap_or_default();
            parent = self.group_entry(parent, Group::User(queue, user.clone()), weight, None);
            self.entries[parent.0].past_share = queues[queue].past_shares.of(user);
        } else if queues[queue].self_ranking.contains(user) {
            let group = Group::SelfRanking(queue, user.clone());
            parent = self.group_entry(parent, group, Weight::ONE, None);
        }
        self.add(parent, ShareEntry { seniority: app.number.into(), ..ShareEntry::default() })
    }

    fn queue_entry(&mut self, queues: &QueueTree, queue: QueueKey) -> ShareKey {
        let Some(above) = queues[queue].parent else { return ROOT };
        let parent = self.queue_entry(queues, above);
        let weight =
            queues.entitlement(queue, &self.partition).map_or(Weight::ONE, |part| part.weight);
        let guaranteed = queues.guarantee(queue, &self.partition);
        let key = self.group_entry(parent, Group::Queue(queue), weight, Some(guaranteed));
        self.entries[key.0].past_share = queues[queue].past_shares.own;
        key
    }

    fn group_entry(
        &mut self,
        parent: ShareKey,
        group: Group,
        weight: Weight,
        guaranteed: Option<&Guarantee>,
    ) -> ShareKey {
        if let Some(key) = self.groups.get(&group) {
            return *key;
        }
        let seniority = if let Group::Queue(queue) = group { queue.0 as u64 } else { 0 };
        let entry = ShareEntry {
            group: Some(group.clone()),
            seniority,
            weight: weight.get(),
            guaranteed: guaranteed.cloned().unwrap_or_default(),
            ..ShareEntry::default()
        };
        let key = self.add(parent, entry);
        self.groups.insert(group, key);
        key
    }

    fn add(&mut self, parent: ShareKey, entry: ShareEntry) -> ShareKey {
        let key = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(ShareEntry::default());
            ShareKey(self.entries.len() - 1)
        });
        self.entries[parent.0].children += 1;
        self.entries[key.0] = ShareEntry { parent: Some(parent), ..entry };
        key
    }

    pub fn remove(&mut self, mut key: ShareKey) {
        self.set_standing(key, None);
        self.propagate(key, Summary::default());
        while let Some(parent) =
            self.entries[key.0].parent.filter(|_| self.entries[key.0].children == 0)
        {
            if let Some(group) = std::mem::take(&mut self.entries[key.0]).group {
                self.groups.remove(&group);
            }
            self.vacant.push(key);
            self.entries[parent.0].children -= 1;
            key = parent;
        }
    }
}
