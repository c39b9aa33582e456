//! The queue tree: each queue's settings, what it is entitled to, and what it holds.

mod access;
mod accounts;
mod entitlements;
mod limits;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;
use std::sync::Arc;

use creel_common::names::UserName;
use creel_common::sharing::{Partition, QueueState};
use creel_common::text::{nearest, quoted};
use creel_common::time::Span;

pub use accounts::{Accounts, Balance, Requester};
pub use entitlements::{Entitlement, Entitlements, Guarantee};
pub use limits::{Cap, CapKind, QueueBlock};

use crate::keys::{QueueKey, QueueSettings, Settings, ShareSettings, queue_field};

#[derive(Debug, Clone, Default)]
pub struct Queue {
    pub path: String,
    pub parent: Option<QueueKey>,
    pub children: Vec<QueueKey>,
    /// One that is not lasts only as long as its applications.
    pub is_configured: bool,
    /// It has children in the configuration.
    pub is_parent: bool,
    /// With those that it inherits.
    pub settings: QueueSettings,
    /// The least open of its own and those above it.
    pub state: Option<(QueueState, QueueKey)>,
    /// It, or one above it, has a maximum of some kind.
    pub is_limited: bool,
    /// The users who have given a priority above its cap, which orders only their own applications.
    pub self_ranking: BTreeSet<UserName>,
    pub entitlements: Entitlements,
    pub accounts: Accounts,
    pub past_shares: PastShares,
}

/// The fractions of the cluster that have been held lately, where a `usage_half_life` makes them count.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PastShares {
    pub own: f64,
    pub users: Arc<BTreeMap<UserName, f64>>,
}

impl PastShares {
    pub fn of(&self, user: &UserName) -> f64 {
        self.users.get(user).copied().unwrap_or(0.0)
    }
}

impl Queue {
    pub fn state(&self) -> QueueState {
        self.state.map_or(QueueState::Running, |(state, _)| state)
    }

    pub fn is_leaf(&self) -> bool {
        self.is_configured && !self.is_parent
    }

    pub fn accepts_apps(&self) -> bool {
        self.is_leaf() && self.state() == QueueState::Running
    }

    /// The setting of this name that holds in `partition`.
    pub fn share_field(
        &self,
        partition: &Partition,
        setting: &str,
        is_set: impl Fn(&ShareSettings) -> bool,
    ) -> String {
        if self.settings.in_partition.get(partition).is_some_and(is_set) {
            return queue_field(&self.path, &format!("in_partition.{partition}.{setting}"));
        }
        queue_field(&self.path, setting)
    }
}

#[derive(Debug, Clone)]
pub struct QueueTree {
    queues: Vec<Queue>,
    by_path: BTreeMap<String, QueueKey>,
    /// The partitions that some queue lists, which closes them to the others.
    listed_partitions: BTreeSet<Partition>,
    /// Limited queues that have gained headroom since their waiting requests were last woken.
    relieved: BTreeSet<QueueKey>,
    changed_users: BTreeSet<UserName>,
}

impl Index<QueueKey> for QueueTree {
    type Output = Queue;

    fn index(&self, key: QueueKey) -> &Queue {
        &self.queues[key.0]
    }
}

impl QueueTree {
    pub const ROOT: QueueKey = QueueKey(0);

    pub fn new(settings: &Settings) -> Self {
        let (by_path, listed_partitions, relieved, changed_users) = Default::default();
        let mut tree = Self {
            queues: vec![Queue::default()],
            by_path,
            listed_partitions,
            relieved,
            changed_users,
        };
        tree.configure(settings);
        tree
    }

    /// Takes new settings. Accounts and entitlements must be worked out again after it.
    pub fn configure(&mut self, settings: &Settings) {
        let written: Vec<QueueKey> =
            settings.queues.keys().map(|path| self.find_or_add(path)).collect();
        let configured: BTreeSet<QueueKey> =
            written.into_iter().flat_map(|key| self.lineage(key)).collect();
        let root = &mut self.queues[Self::ROOT.0].settings;
        root.max_running_apps = settings.max_running_apps.map(u32::from);
        root.max_running_apps_per_user = settings.max_running_apps_per_user.map(u32::from);
        root.usage_half_life = settings.usage_half_life;
        for key in (1..self.queues.len()).map(QueueKey) {
            let own = settings.queues.get(&self[key].path).cloned().unwrap_or_default();
            self.queues[key.0].is_parent =
                self[key].children.iter().any(|child| configured.contains(child));
            self.settle(key, own, configured.contains(&key));
        }
        let lists = settings.queues.values().filter_map(|queue| queue.partitions.as_ref());
        self.listed_partitions = lists.flatten().cloned().collect();
    }

    fn settle(&mut self, key: QueueKey, own: QueueSettings, is_configured: bool) {
        let parent = &self[self[key].parent.unwrap_or(Self::ROOT)];
        let own_state = if is_configured { own.state } else { Some(QueueState::Draining) };
        let state = own_state.map(|state| (state, key)).max(parent.state);
        let is_limited = parent.is_limited
            || own.limits_users()
            || own.shares().any(|(_, share)| share.max.is_some());
        let settings = own.inheriting(&parent.settings);
        let queue = &mut self.queues[key.0];
        (queue.settings, queue.state, queue.is_limited, queue.is_configured) =
            (settings, state, is_limited, is_configured);
    }

    /// Adds any queue on `path` that is missing, as for an application that outlived its queue.
    pub fn find_or_add(&mut self, path: &str) -> QueueKey {
        if let Some(key) = self.by_path.get(path) {
            return *key;
        }
        let parent =
            path.rsplit_once('.').map_or(Self::ROOT, |(parent, _)| self.find_or_add(parent));
        let key = QueueKey(self.queues.len());
        self.queues.push(Queue { path: path.to_owned(), parent: Some(parent), ..Queue::default() });
        self.queues[parent.0].children.push(key);
        self.by_path.insert(path.to_owned(), key);
        self.settle(key, QueueSettings::default(), false);
        key
    }

    pub fn find(&self, path: &str) -> Option<QueueKey> {
        self.by_path.get(path).copied()
    }

    pub fn half_lives(&self) -> impl Iterator<Item = Span> {
        self.queues.iter().filter_map(|queue| queue.settings.usage_half_life)
    }

    pub fn set_past_shares(&mut self, mut shares: BTreeMap<QueueKey, PastShares>) {
        for (at, queue) in self.queues.iter_mut().enumerate() {
            queue.past_shares = shares.remove(&QueueKey(at)).unwrap_or_default();
        }
    }

    /// False if the user was there already.
    pub fn add_self_ranking(&mut self, key: QueueKey, user: &UserName) -> bool {
        self.queues[key.0].self_ranking.insert(user.clone())
    }

    /// Every queue that is configured or occupied, but the root, in order of path.
    pub fn keys(&self) -> impl Iterator<Item = QueueKey> {
        self.by_path.values().copied().filter(|key| self.is_present(*key))
    }

    fn is_present(&self, key: QueueKey) -> bool {
        self[key].is_configured || self[key].accounts.apps > 0
    }

    /// The queue itself, then each one above it, ending with the root.
    pub fn lineage(&self, key: QueueKey) -> impl Iterator<Item = QueueKey> {
        std::iter::successors(Some(key), |key| self[*key].parent)
    }

    pub fn is_within(&self, key: QueueKey, ancestor: QueueKey) -> bool {
        self.lineage(key).any(|key| key == ancestor)
    }

    /// Where an inherited setting of the queue is written, such as `queues.prod.submit`.
    pub fn origin<T: PartialEq>(
        &self,
        key: QueueKey,
        name: &str,
        setting: impl Fn(&QueueSettings) -> &Option<T>,
    ) -> String {
        let value = setting(&self[key].settings);
        let same = self
            .lineage(key)
            .take_while(|above| value.is_some() && setting(&self[*above].settings) == value);
        queue_field(&self[same.last().unwrap_or(key)].path, name)
    }

    /// Finds `prod.etl`, which may be given as `root.prod.etl` or, if unambiguous, as `etl`.
    pub fn resolve(&self, name: &str) -> Result<QueueKey, String> {
        if let Some(key) = self.exactly(name) {
            return Ok(key);
        }
        let paths = || self.keys().map(|key| self[key].path.as_str());
        match paths().filter(|path| path.rsplit('.').next() == Some(name)).collect::<Vec<_>>()[..] {
            [path] => Ok(self.by_path[path]),
            [] => Err(match nearest(name, paths()) {
                Some(path) => {
                    format!("there is no queue {} (did you mean `{path}`?)", quoted(name))
                }
                None => format!("there is no queue {}", quoted(name)),
            }),
            ref paths => Err(format!("{} could be {}", quoted(name), paths.join(" or "))),
        }
    }

    fn exactly(&self, path: &str) -> Option<QueueKey> {
        self.by_path
            .get(path.strip_prefix("root.").unwrap_or(path))
            .copied()
            .filter(|key| self.is_present(*key))
    }
}
