//! An application and its live containers. Its requests are in `PendingRequests`.

mod container;

use std::collections::{BTreeMap, BTreeSet};

use creel_common::ids::ContainerId;
use creel_common::launch::FileSpec;
use creel_common::resources::Resources;

pub use container::Container;

use crate::queues::{QueueKey, Turn};
use crate::recent::Recent;
use crate::requests::Exclusions;
use crate::{AppRecord, Cursor, NodeKey, RequestKey};

/// Where the resource manager starts the master, its request is the first.
pub const MASTER_REQUEST: RequestKey = RequestKey(0);

#[derive(Debug)]
pub struct App {
    pub record: AppRecord,
    pub cursor: Cursor,
    pub queue: QueueKey,
    /// By number, which is also the order of granting.
    pub containers: BTreeMap<u64, Container>,
    pub allocated: Resources,
    pub last_container: u64,
    pub last_event: u64,
    /// Events plus request revisions, when the last checkpoint was taken.
    pub history_at_checkpoint: u64,
    /// Its place in its queue's order, while it has a request to try.
    pub turn: Option<Turn>,
    /// The lowest container number that may yet expire unlaunched. `None` if none may.
    pub expiring_from: Option<u64>,
    /// The nodes that may hold a directory for it.
    pub launched_on: BTreeSet<NodeKey>,
    /// The number of the current attempt's master's container, while it is live.
    pub master_container: Option<u64>,
    /// Nodes where its master has failed, which the next one keeps off if it can.
    pub shunned: Exclusions,
    /// The lists of files of recent launches, for later ones with the same files to share.
    pub recent_files: Recent<[FileSpec]>,
}

impl App {
    pub fn new(record: AppRecord, queue: QueueKey) -> Self {
        Self {
            record,
            cursor: Cursor::default(),
            queue,
            containers: BTreeMap::new(),
            allocated: Resources::default(),
            last_container: 0,
            last_event: 0,
            history_at_checkpoint: 0,
            turn: None,
            expiring_from: None,
            launched_on: BTreeSet::new(),
            master_container: None,
            shunned: Exclusions::default(),
            recent_files: Recent::default(),
        }
    }

    /// The current attempt's live container with this whole ID.
    pub fn container(&self, id: ContainerId) -> Option<&Container> {
        let container = self.containers.get(&id.number);
        container.filter(|container| {
            container.grant.id == id && container.request >= self.record.first_request
        })
    }

    pub fn is_master_request(&self, key: RequestKey) -> bool {
        self.record.master.is_some() && key == MASTER_REQUEST
    }

    /// Whether the request may still be granted containers.
    pub fn is_current(&self, key: RequestKey) -> bool {
        !self.record.state.has_ended()
            && (key >= self.record.first_request || self.is_master_request(key))
    }

    pub fn master(&self) -> Option<&Container> {
        self.containers.get(&self.master_container?)
    }

    pub fn awaits_master(&self) -> bool {
        self.record.master.is_some() && self.master().is_none_or(|master| master.start.is_none())
    }

    pub fn next_event(&mut self) -> u64 {
        self.last_event += 1;
        self.last_event
    }

    pub fn unacknowledged(&self) -> u64 {
        self.last_event - self.cursor.acknowledged
    }
}
