//! What is stored about an application and its requests.

use std::collections::BTreeMap;
use std::sync::Arc;

use creel_common::access::Identity;
use creel_common::ids::{AppId, ContainerId, RequestId};
use creel_common::launch::{Digest, ImageRef};
use creel_common::lifecycle::{AppState, FinalStatus, Warning};
use creel_common::names::{Address, GroupName, HostName, UserName};
use creel_common::resource_request::{LocalityLevel, PlaceCounts, ResourceRequest, Terms};
use creel_common::resources::ResourceSeconds;
use creel_common::sharing::{Partition, Weight};
use creel_common::task::TaskCounts;
use creel_common::time::{Span, Timestamp};
use serde::{Deserialize, Serialize};

use super::accounting::Tally;
use super::restoration::Restored;
use crate::keys::RequestKey;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AppRecord {
    pub id: AppId,
    pub attempt: u32,
    /// Present where the resource manager starts the master.
    pub master: Option<MasterPolicy>,
    pub master_partition: Partition,
    /// The latest of its attempts, up to [`AttemptRecord::KEPT`]. The last is the current one.
    pub attempts: Vec<AttemptRecord>,
    /// When the attempts that count towards `max_attempts` failed.
    pub failures: Vec<Timestamp>,
    /// Requests before this one are the master's own, or an earlier attempt's. It sees neither.
    pub first_request: RequestKey,
    pub start_deadline: Option<Span>,
    /// The shorter of its own and its queue's.
    pub max_lifetime: Option<Span>,
    pub own_lifetime: Option<Span>,
    pub name: String,
    pub user: UserName,
    /// Those of `user`, for nodes that admit groups.
    pub groups: Vec<GroupName>,
    /// The gateway that submitted it on behalf of `user`.
    pub submitted_by: Option<UserName>,
    pub queue: String,
    /// `queue` is only what its submitter typed, and it failed for that.
    pub has_unknown_queue: bool,
    /// What it held in each queue that it has been moved out of.
    pub earlier_queues: BTreeMap<String, ResourceSeconds>,
    /// `after`, or a limit on running applications, has yet to let it start.
    pub is_queued: bool,
    /// The applications that it is still to start after.
    pub after: Vec<AppId>,
    pub weight: Weight,
    /// An admin set the weight, so neither its master nor `max_app_weight` changes it.
    pub is_weight_pinned: bool,
    pub kind: Option<String>,
    pub priority: i32,
    /// An admin gave the priority, so `max_app_priority` does not bind it.
    pub is_priority_pinned: bool,
    pub tags: Vec<String>,
    pub state: AppState,
    pub final_status: Option<FinalStatus>,
    pub diagnostics: String,
    pub tracking_url: Option<String>,
    pub blacklist: Vec<String>,
    /// The digest that each tag had when one of its containers first used it.
    pub images: BTreeMap<ImageRef, Digest>,
    /// What a front end keeps with it. The scheduler reads none of it.
    pub notes: BTreeMap<String, String>,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    /// Kept so that a repeated submission gets the reply that the first one got.
    pub submission_warnings: Vec<Warning>,
    pub idempotency: Option<Idempotency>,
    /// Present if it has lived through a restore from a backup.
    pub restored: Option<Restored>,
    /// It has ended and its last container is gone, so recovery can leave it out.
    pub settled: bool,
    /// Empty until it has settled.
    pub tally: Tally,
}

impl AppRecord {
    pub fn owner(&self) -> Identity {
        Identity { user: self.user.clone(), groups: self.groups.clone() }
    }

    pub(crate) fn start_by(&self) -> Option<Timestamp> {
        self.start_deadline.map(|span| self.submitted_at + span)
    }

    pub(crate) fn end_by(&self) -> Option<Timestamp> {
        self.max_lifetime.map(|span| self.submitted_at + span)
    }

    pub(crate) fn exit_by(&self) -> Option<Timestamp> {
        self.finished_at.filter(|_| self.master.is_some()).map(|time| time + TIME_TO_EXIT)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AttemptRecord {
    pub number: u32,
    pub began_at: Timestamp,
    /// When and why it failed, where another followed it.
    pub failure: Option<(Timestamp, String)>,
    pub master: Option<MasterPlace>,
}

impl AttemptRecord {
    pub const KEPT: usize = 20;
    pub const MAX_CAUSE_BYTES: usize = 1024;

    pub fn new(number: u32, began_at: Timestamp) -> Self {
        Self { number, began_at, failure: None, master: None }
    }
}

/// Where the resource manager started a master.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MasterPlace {
    pub container: ContainerId,
    pub at: Timestamp,
    pub node: HostName,
    pub address: Address,
    pub port: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct MasterPolicy {
    pub max_attempts: u32,
    pub attempt_window: Option<Span>,
    pub keep_containers: bool,
}

/// The key that a submission was made under, and the fingerprint of what was submitted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Idempotency {
    pub key: String,
    pub fingerprint: String,
}

/// How far an application's master has got.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Cursor {
    pub acknowledged: u64,
    pub seq: u64,
    /// The last event in the reply to call `seq`, for a master that acknowledges a reply as a whole.
    pub delivered: u64,
    pub progress: f64,
    pub tasks: Option<TaskCounts>,
}

/// An application's live set at one moment. With it, recovery skips the history before.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Checkpoint {
    pub last_event: u64,
    pub last_container: u64,
    pub last_revision: u64,
    /// The numbers of the live containers, ascending.
    pub containers: Vec<u64>,
    /// One for each request, in order of [`RequestKey`].
    pub requests: Vec<RequestCheckpoint>,
    /// For the requests that have had caps.
    pub spent: BTreeMap<RequestKey, PlaceCounts>,
    /// The first containers of the gangs that have a live member.
    pub gangs: Vec<u64>,
    /// Its grants are all those so far, and its charges those of the completed containers.
    pub tally: Tally,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RequestCheckpoint {
    /// The revision that holds its current definition.
    pub defined_in: u64,
    /// Its latest revision.
    pub revision: u64,
    pub granted: u64,
    pub nearby: LocalGrants,
}

/// Of a request's grants, those that were on a named node, and on a named node's rack.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LocalGrants {
    pub node: u64,
    pub rack: u64,
}

impl LocalGrants {
    pub(crate) fn count(&mut self, level: LocalityLevel) {
        self.node += u64::from(level == LocalityLevel::Node);
        self.rack += u64::from(level == LocalityLevel::Rack);
    }
}

/// A change to a request. Revisions are numbered per application, from 1.
#[derive(Debug, Clone, PartialEq)]
pub struct RequestRecord {
    pub app: AppId,
    pub revision: u64,
    pub key: RequestKey,
    pub id: RequestId,
    pub count: u64,
    pub cancelled: bool,
    pub at: Timestamp,
    /// Kept so that a restart does not begin a locality wait again.
    pub waiting_since: Option<Timestamp>,
    /// `None` where only the fields above changed.
    pub definition: Option<Definition>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Definition {
    pub nodes: Arc<[HostName]>,
    pub terms: Arc<Terms>,
}

/// How long a master that has called `finish` is given to exit by itself.
const TIME_TO_EXIT: Span = Span::from_secs(10);

impl RequestRecord {
    /// The whole request, if this revision holds a definition.
    pub(crate) fn defined_request(&self) -> Option<ResourceRequest> {
        let Definition { nodes, terms } = self.definition.clone()?;
        Some(ResourceRequest { id: self.id.clone(), count: self.count, nodes, terms })
    }
}
