//! Work that waits in a queue for each user, where the users take turns.

use std::collections::{BTreeMap, VecDeque};

use creel_common::names::UserName;

pub struct UserTurns<T> {
    queued: BTreeMap<UserName, VecDeque<T>>,
    /// Those who have something queued, but for any whose turn has been taken off and not yet ended.
    pub order: VecDeque<UserName>,
}

impl<T> Default for UserTurns<T> {
    fn default() -> Self {
        Self { queued: BTreeMap::new(), order: VecDeque::new() }
    }
}

impl<T> UserTurns<T> {
    pub fn push(&mut self, user: &UserName, item: T) {
        if !self.queued.contains_key(user) {
            self.order.push_back(user.clone());
        }
        self.queued.entry(user.clone()).or_default().push_back(item);
    }

    pub fn of(&self, user: &UserName) -> impl Iterator<Item = &T> {
        self.queued.get(user).into_iter().flatten()
    }

    /// Drops the first items of a user who is not in the order, and puts them last in it if they have more.
    pub fn end_turn(&mut self, user: &UserName, done: usize) {
        let Some(own) = self.queued.get_mut(user) else { return };
        own.drain(..done.min(own.len()));
        if own.is_empty() {
            self.queued.remove(user);
        } else {
            self.order.push_back(user.clone());
        }
    }
}
