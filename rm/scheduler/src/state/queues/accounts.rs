//! What each queue holds, split in the ways that its limits need.

use std::collections::{BTreeMap, BTreeSet};

use creel_common::names::UserName;
use creel_common::resources::Resources;
use creel_common::sharing::Partition;

use super::{CapKind, QueueTree};
use crate::keys::QueueKey;
use crate::state::counts::count_down;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Balance {
    pub allocated: Resources,
    /// Held for waiting requests, so that smaller ones cannot use up a maximum first.
    pub reserved: Resources,
}

static NOTHING: Balance = Balance { allocated: Resources::NONE, reserved: Resources::NONE };

/// Of a queue and all below it. An entry that would be zero is left out.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Accounts {
    pub total: Balance,
    pub masters: Balance,
    by_partition: BTreeMap<Partition, Balance>,
    /// Kept only where the queue limits its users.
    by_user: BTreeMap<UserName, Balance>,
    /// Applications, until they settle.
    pub apps: u64,
    pub apps_by_user: BTreeMap<UserName, u64>,
    /// Those that count against the limits on running applications.
    pub running: u64,
    pub running_by_user: BTreeMap<UserName, u64>,
}

impl Accounts {
    pub fn in_partition(&self, partition: &Partition) -> &Balance {
        self.by_partition.get(partition).unwrap_or(&NOTHING)
    }

    pub fn of_user(&self, user: &UserName) -> &Balance {
        self.by_user.get(user).unwrap_or(&NOTHING)
    }
}

/// Whose accounts a container goes on.
#[derive(Debug, Clone, Copy)]
pub struct Requester<'a> {
    pub queue: QueueKey,
    pub user: &'a UserName,
    /// The one asked for, even where the container borrows a node of another.
    pub partition: &'a Partition,
    pub is_master: bool,
}

fn change_entry<K: Ord + Clone>(
    balances: &mut BTreeMap<K, Balance>,
    key: &K,
    change: impl Fn(&mut Balance),
) {
    let balance = balances.entry(key.clone()).or_default();
    change(balance);
    if *balance == NOTHING {
        balances.remove(key);
    }
}

impl QueueTree {
    /// Applies `change` to each of the requester's balances, in its queue and those above.
    pub fn book(&mut self, who: Requester<'_>, change: impl Fn(&mut Balance)) {
        let mut next = Some(who.queue);
        while let Some(key) = next {
            let queue = &mut self.queues[key.0];
            change(&mut queue.accounts.total);
            change_entry(&mut queue.accounts.by_partition, who.partition, &change);
            if who.is_master {
                change(&mut queue.accounts.masters);
            }
            if queue.settings.limits_users() {
                change_entry(&mut queue.accounts.by_user, who.user, &change);
                self.changed_users.insert(who.user.clone());
            }
            next = queue.parent;
        }
    }

    /// Books a change that gives something back, which may let a request past a limit.
    pub fn book_return(&mut self, who: Requester<'_>, change: impl Fn(&mut Balance)) {
        self.book(who, change);
        let mut next = Some(who.queue);
        while let Some(key) = next.filter(|key| who.is_master || self[*key].is_limited) {
            self.relieved.insert(key);
            next = self[key].parent;
        }
    }

    /// Reserves `amounts`, or gives them back: under one cap, or else under all of the requester's.
    pub fn reserve(
        &mut self,
        who: Requester<'_>,
        under: Option<(QueueKey, CapKind)>,
        amounts: &Resources,
        is_held: bool,
    ) {
        let change = |balance: &mut Balance| {
            if is_held { balance.reserved.add(amounts) } else { balance.reserved.subtract(amounts) }
        };
        let Some((key, kind)) = under else { return self.book_return(who, change) };
        let accounts = &mut self.queues[key.0].accounts;
        match kind {
            CapKind::Partition => change_entry(&mut accounts.by_partition, who.partition, change),
            CapKind::Total => change(&mut accounts.total),
            CapKind::User => change_entry(&mut accounts.by_user, who.user, change),
            CapKind::Masters => change(&mut accounts.masters),
        }
        self.relieved.insert(key);
    }

    /// For a change that may have moved any limit.
    pub fn relieve_all(&mut self) {
        self.relieved.extend(self.keys().collect::<Vec<_>>());
        self.changed_users.extend(self.queues[Self::ROOT.0].accounts.apps_by_user.keys().cloned());
    }

    /// Those whose own headroom may have changed since this was last called.
    pub fn take_changed_users(&mut self) -> BTreeSet<UserName> {
        std::mem::take(&mut self.changed_users)
    }

    pub fn has_relieved(&self) -> bool {
        !self.relieved.is_empty()
    }

    pub fn pop_relieved(&mut self) -> Option<QueueKey> {
        self.relieved.pop_first()
    }

    /// Counts an application in or out of its queue.
    pub fn count_app(&mut self, key: QueueKey, user: &UserName, is_in: bool) {
        self.count(key, user, is_in, |accounts| (&mut accounts.apps, &mut accounts.apps_by_user));
        self.changed_users.insert(user.clone());
    }

    pub fn count_running(&mut self, key: QueueKey, user: &UserName, is_in: bool) {
        self.count(key, user, is_in, |accounts| {
            (&mut accounts.running, &mut accounts.running_by_user)
        });
    }

    fn count(
        &mut self,
        key: QueueKey,
        user: &UserName,
        is_in: bool,
        counters: fn(&mut Accounts) -> (&mut u64, &mut BTreeMap<UserName, u64>),
    ) {
        for key in self.lineage(key).collect::<Vec<_>>() {
            let (total, by_user) = counters(&mut self.queues[key.0].accounts);
            if is_in {
                *total += 1;
                *by_user.entry(user.clone()).or_default() += 1;
            } else {
                *total -= 1;
                count_down(by_user, user, 1);
            }
        }
    }

    pub fn clear_accounts(&mut self) {
        self.queues.iter_mut().for_each(|queue| queue.accounts = Accounts::default());
    }
}
