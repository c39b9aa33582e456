//! An application and its live containers. Its requests are in `PendingRequests`.

mod container;

use std::collections::{BTreeMap, BTreeSet};

use creel_common::ids::ContainerId;
use creel_common::resources::Resources;

pub use container::Container;

use crate::queues::{QueueKey, Turn};
use crate::{AppRecord, Cursor, NodeKey};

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
        }
    }

    /// The live container with this whole ID: a restored database may reuse its number.
    pub fn container(&self, id: ContainerId) -> Option<&Container> {
        self.containers.get(&id.number).filter(|container| container.grant.id == id)
    }

    pub fn next_event(&mut self) -> u64 {
        self.last_event += 1;
        self.last_event
    }

    pub fn unacknowledged(&self) -> u64 {
        self.last_event - self.cursor.acknowledged
    }
}
