//! The queue tree: what each queue holds, and which application goes next.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use creel_common::ids::AppId;
use creel_common::problem::Problem;
use creel_common::resources::Resources;
use creel_common::text::{nearest, quoted};

pub const DEFAULT_QUEUE: &str = "default";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey(usize);

const ROOT: QueueKey = QueueKey(0);

/// An application's claim to the next grant. The least goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    priority: Reverse<i32>,
    /// The bits of a non-negative float, which order as it does.
    dominant_share: u64,
    app: AppId,
}

impl Turn {
    pub fn new(app: AppId, priority: i32, dominant_share: f64) -> Self {
        Self { priority: Reverse(priority), dominant_share: dominant_share.to_bits(), app }
    }
}

#[derive(Debug, Default)]
pub struct Queue {
    pub path: String,
    pub parent: Option<QueueKey>,
    /// It is in the configuration, and has no children there.
    pub accepts_apps: bool,
    /// Here and below.
    pub allocated: Resources,
    /// Its applications that have a request to try, and the claim of each child.
    turns: BTreeSet<Turn>,
}

impl Queue {
    /// What it puts to its parent. Priority is dropped, so that it moves nothing between queues.
    fn claim(&self) -> Option<Turn> {
        self.turns.first().map(|turn| Turn { priority: Reverse(0), ..*turn })
    }
}

#[derive(Debug)]
pub struct QueueTree {
    queues: Vec<Queue>,
    by_path: BTreeMap<String, QueueKey>,
}

impl Index<QueueKey> for QueueTree {
    type Output = Queue;

    fn index(&self, key: QueueKey) -> &Queue {
        &self.queues[key.0]
    }
}

impl QueueTree {
    pub fn new(configured: &[String]) -> Self {
        let mut tree = Self { queues: vec![Queue::default()], by_path: BTreeMap::new() };
        let keys: Vec<QueueKey> = configured.iter().map(|path| tree.find_or_add(path)).collect();
        let parents: BTreeSet<QueueKey> =
            tree.queues.iter().filter_map(|queue| queue.parent).collect();
        for key in keys {
            tree.queues[key.0].accepts_apps = !parents.contains(&key);
        }
        tree
    }

    /// Adds any queue on `path` that is missing, as for an application that outlived its queue.
    pub fn find_or_add(&mut self, path: &str) -> QueueKey {
        if let Some(key) = self.by_path.get(path) {
            return *key;
        }
        let parent = path.rsplit_once('.').map_or(ROOT, |(parent, _)| self.find_or_add(parent));
        let key = QueueKey(self.queues.len());
        self.queues.push(Queue { path: path.to_owned(), parent: Some(parent), ..Queue::default() });
        self.by_path.insert(path.to_owned(), key);
        key
    }

    pub fn root(&self) -> &Queue {
        &self[ROOT]
    }

    /// Every queue but the root, in order of path.
    pub fn keys(&self) -> impl Iterator<Item = QueueKey> {
        self.by_path.values().copied()
    }

    /// The queue itself, then each one above it, ending with the root.
    pub fn lineage(&self, key: QueueKey) -> impl Iterator<Item = QueueKey> {
        std::iter::successors(Some(key), |key| self[*key].parent)
    }

    /// Finds `prod.etl`, which may be given as `root.prod.etl` or, if unambiguous, as `etl`.
    pub fn resolve(&self, name: &str) -> Result<QueueKey, String> {
        let path = name.strip_prefix("root.").unwrap_or(name);
        if let Some(key) = self.by_path.get(path) {
            return Ok(*key);
        }
        let is_last_part = |path: &&String| path.rsplit('.').next() == Some(name);
        match self.by_path.keys().filter(is_last_part).map(String::as_str).collect::<Vec<_>>()[..] {
            [path] => Ok(self.by_path[path]),
            [] => Err(match nearest(name, self.open_paths()) {
                Some(path) => {
                    format!("there is no queue {} (did you mean `{path}`?)", quoted(name))
                }
                None => format!("there is no queue {}", quoted(name)),
            }),
            ref paths => Err(format!("{} could be {}", quoted(name), paths.join(" or "))),
        }
    }

    /// The queue for a submission that names `name`, or none.
    pub fn admit(&self, name: Option<&str>) -> Result<QueueKey, Problem> {
        let cause = match (self.resolve(name.unwrap_or(DEFAULT_QUEUE)), name) {
            (Ok(key), _) if self[key].accepts_apps => return Ok(key),
            (_, None) => "this cluster has no default queue".to_owned(),
            (Ok(key), _) => format!("queue {} takes no applications", self[key].path),
            (Err(cause), _) => cause,
        };
        let open: Vec<&str> = self.open_paths().collect();
        Err(Problem::invalid("queue", format!("{cause}; name one of: {}", open.join(", "))))
    }

    fn open_paths(&self) -> impl Iterator<Item = &str> {
        self.keys()
            .map(|key| &self[key])
            .filter(|queue| queue.accepts_apps)
            .map(|queue| queue.path.as_str())
    }

    /// Applies `change` to what the queue, and each one above it, holds.
    pub fn change_allocated(&mut self, key: QueueKey, change: impl Fn(&mut Resources)) {
        let mut next = Some(key);
        while let Some(key) = next {
            change(&mut self.queues[key.0].allocated);
            next = self[key].parent;
        }
    }

    /// The application with the least dominant share, of those first in their own queues.
    pub fn next_app(&self) -> Option<AppId> {
        self.root().turns.first().map(|turn| turn.app)
    }

    pub fn replace_turn(&mut self, key: QueueKey, mut old: Option<Turn>, mut new: Option<Turn>) {
        let mut next = Some(key);
        while let Some(key) = next.filter(|_| old != new) {
            let queue = &mut self.queues[key.0];
            let claim_before = queue.claim();
            if let Some(old) = old {
                queue.turns.remove(&old);
            }
            queue.turns.extend(new);
            (old, new, next) = (claim_before, queue.claim(), queue.parent);
        }
    }
}
