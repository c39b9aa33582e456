//! The applications that wait under a limit on running ones.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use creel_common::ids::AppId;
use creel_common::names::UserName;

use crate::keys::QueueKey;

/// A place in line begins as the application's own ID, and priorities trade places.
pub type PlaceInLine = AppId;
/// One that joins again may find another in its place, and then they share it.
type Line = BTreeSet<(PlaceInLine, AppId)>;

#[derive(Debug, Clone, Default)]
pub struct QueuedApps {
    places: BTreeMap<AppId, (PlaceInLine, QueueKey, UserName)>,
    /// The same limits bind all of one user's in one queue.
    by_user: BTreeMap<(QueueKey, UserName), Line>,
    /// The first of each of those.
    firsts: BTreeMap<QueueKey, Line>,
    last_place: Option<PlaceInLine>,
    /// None of them has a lower priority, so one that joins with this stays last.
    pub least_priority: Option<i32>,
    /// A priority may call for places to be traded.
    pub may_be_out_of_order: bool,
}

impl QueuedApps {
    pub fn place_of(&self, app: AppId) -> Option<PlaceInLine> {
        self.places.get(&app).map(|(place, ..)| *place)
    }

    pub fn iter(&self) -> impl Iterator<Item = (AppId, PlaceInLine)> {
        self.places.iter().map(|(app, (place, ..))| (*app, *place))
    }

    pub fn insert(&mut self, app: AppId, place: PlaceInLine, queue: QueueKey, user: &UserName) {
        self.remove(app);
        self.change_line(queue, user, |line| _ = line.insert((place, app)));
        self.places.insert(app, (place, queue, user.clone()));
        // Its ID was reserved some time ago, or it has run before.
        self.may_be_out_of_order |= Some(place) < self.last_place;
        self.last_place = self.last_place.max(Some(place));
    }

    pub fn remove(&mut self, app: AppId) {
        if let Some((place, queue, user)) = self.places.remove(&app) {
            self.change_line(queue, &user, |line| _ = line.remove(&(place, app)));
        }
    }

    fn change_line(&mut self, queue: QueueKey, user: &UserName, change: impl FnOnce(&mut Line)) {
        let key = (queue, user.clone());
        let mut line = self.by_user.remove(&key).unwrap_or_default();
        let mut firsts = self.firsts.remove(&queue).unwrap_or_default();
        line.first().inspect(|first| _ = firsts.remove(first));
        change(&mut line);
        firsts.extend(line.first());
        self.by_user.extend((!line.is_empty()).then_some((key, line)));
        self.firsts.extend((!firsts.is_empty()).then_some((queue, firsts)));
    }

    /// The first in each queue.
    pub fn firsts(&self) -> Line {
        self.firsts.values().filter_map(BTreeSet::first).copied().collect()
    }

    /// The next in `queue` that is the first of its user's.
    pub fn first_after(
        &self,
        queue: QueueKey,
        entry: (PlaceInLine, AppId),
    ) -> Option<(PlaceInLine, AppId)> {
        self.firsts.get(&queue)?.range((Excluded(entry), Unbounded)).next().copied()
    }
}
