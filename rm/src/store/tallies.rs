//! The stored forms of tallies, totals and attempts. The rules of `documents` hold here too.

use std::collections::BTreeMap;

use creel_common::ids::ContainerId;
use creel_common::names::{Address, HostName};
use creel_common::resource_request::LocalityCounts;
use creel_common::resources::{Resource, ResourceSeconds, Resources};
use creel_common::time::Timestamp;
use creel_scheduler::{AttemptRecord, MasterPlace, Preempted, Tally, Totals};
use serde::{Deserialize, Serialize};

/// Each resource's steps times milliseconds, which the API's seconds would round.
#[derive(Default, Serialize, Deserialize)]
pub struct StoredHeld(BTreeMap<Resource, u128>);

impl From<&ResourceSeconds> for StoredHeld {
    fn from(held: &ResourceSeconds) -> Self {
        Self(held.iter().collect())
    }
}

impl From<StoredHeld> for ResourceSeconds {
    fn from(stored: StoredHeld) -> Self {
        stored.0.into_iter().collect()
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredTally {
    held: StoredHeld,
    /// On a node, on a rack, and anywhere.
    grants: [u64; 3],
    /// Tasks, masters, their sizes, and what they had held.
    #[serde(skip_serializing_if = "Option::is_none")]
    preempted: Option<(u64, u64, Resources, StoredHeld)>,
}

impl From<&Tally> for StoredTally {
    fn from(Tally { held, grants, preempted: it }: &Tally) -> Self {
        Self {
            held: held.into(),
            grants: [grants.node, grants.rack, grants.any],
            preempted: (*it != Preempted::default())
                .then(|| (it.tasks, it.masters, it.resources.clone(), (&it.held).into())),
        }
    }
}

impl From<StoredTally> for Tally {
    fn from(StoredTally { held, grants: [node, rack, any], preempted }: StoredTally) -> Self {
        let (tasks, masters, resources, lost) = preempted.unwrap_or_default();
        Self {
            held: held.into(),
            grants: LocalityCounts { node, rack, any },
            preempted: Preempted { tasks, masters, resources, held: lost.into() },
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredTotals {
    finished: u64,
    failed: u64,
    gave_up: u64,
    killed: u64,
    held: StoredHeld,
}

impl From<&Totals> for StoredTotals {
    fn from(totals: &Totals) -> Self {
        let Totals { finished, failed, gave_up, killed, ref held, active: _ } = *totals;
        Self { finished, failed, gave_up, killed, held: held.into() }
    }
}

impl From<StoredTotals> for Totals {
    fn from(StoredTotals { finished, failed, gave_up, killed, held }: StoredTotals) -> Self {
        Self { active: 0, finished, failed, gave_up, killed, held: held.into() }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredAttempt {
    number: u32,
    began_at: u64,
    failure: Option<(u64, String)>,
    /// Its container, the time of that grant, and its node's name, address and port.
    master: Option<(ContainerId, u64, HostName, Address, u16)>,
}

impl From<AttemptRecord> for StoredAttempt {
    fn from(AttemptRecord { number, began_at, failure, master }: AttemptRecord) -> Self {
        Self {
            number,
            began_at: began_at.0,
            failure: failure.map(|(at, cause)| (at.0, cause)),
            master: master.map(|it| (it.container, it.at.0, it.node, it.address, it.port)),
        }
    }
}

impl From<StoredAttempt> for AttemptRecord {
    fn from(StoredAttempt { number, began_at, failure, master }: StoredAttempt) -> Self {
        Self {
            number,
            began_at: Timestamp(began_at),
            failure: failure.map(|(at, cause)| (Timestamp(at), cause)),
            master: master.map(|(container, at, node, address, port)| MasterPlace {
                container,
                at: Timestamp(at),
                node,
                address,
                port,
            }),
        }
    }
}
