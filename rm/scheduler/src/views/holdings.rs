//! Views of who holds what: an application's part of each partition, and a node's containers.

use std::collections::BTreeMap;
use std::sync::Arc;

use creel_common::ids::{AppId, RequestId};
use creel_common::lifecycle::ContainerState;
use creel_common::names::{HostName, UserName};
use creel_common::problem::Problem;
use creel_common::resource_request::ResourceRequest;
use creel_common::resources::{Assignment, Resources};
use creel_common::sharing::Partition;

use crate::keys::{MASTER_REQUEST, RequestKey};
use crate::records::GrantRecord;
use crate::state::State;
use crate::state::apps::App;

/// Containers, and their sizes added up.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ContainerTotal {
    pub containers: u64,
    pub resources: Resources,
}

impl ContainerTotal {
    fn add_times(&mut self, size: &Resources, count: u64) {
        self.containers = self.containers.saturating_add(count);
        self.resources.add_times(size, count);
    }

    fn add(&mut self, other: &Self) {
        self.containers = self.containers.saturating_add(other.containers);
        self.resources.add(&other.resources);
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Holding {
    pub allocated: ContainerTotal,
    /// The part of that which is masters.
    pub masters: ContainerTotal,
    pub pending: ContainerTotal,
    /// The part of that for which room is being held.
    pub reserved: ContainerTotal,
}

impl Holding {
    pub fn sum<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        for part in parts {
            sum.allocated.add(&part.allocated);
            sum.masters.add(&part.masters);
            sum.pending.add(&part.pending);
            sum.reserved.add(&part.reserved);
        }
        sum
    }
}

pub type Holdings = BTreeMap<Partition, Holding>;

/// A live container, with whose it is.
#[derive(Debug, Clone)]
pub struct NodeContainerView {
    pub grant: GrantRecord,
    pub state: ContainerState,
    pub request_id: RequestId,
    pub size: Resources,
    pub assignment: Option<Arc<Assignment>>,
    pub app_name: String,
    pub user: UserName,
    pub submitted_by: Option<UserName>,
    pub queue: String,
}

impl State {
    pub(crate) fn holdings_of(&self, app: &App) -> Holdings {
        let (mut holdings, requests) = (Holdings::new(), &self.requests[app.record.id]);
        for (partition, usage) in &app.partitions {
            let allocated = &mut holdings.entry(partition.clone()).or_default().allocated;
            usage.sizes.iter().for_each(|(size, count)| allocated.add_times(size, *count));
        }
        for (partition, demand) in requests.demands() {
            let pending = &mut holdings.entry(partition.clone()).or_default().pending;
            demand.sizes.iter().for_each(|(size, count)| pending.add_times(size, *count));
        }
        for (_, reservation) in self.reservations.of_app(app.record.id) {
            let reserved = &mut holdings.entry(reservation.partition.clone()).or_default().reserved;
            for ((_, key), claims) in &reservation.claims {
                reserved.add_times(&requests[*key].terms().resources, claims.len() as u64);
            }
        }
        if app.live_masters > 0 {
            let terms = requests[MASTER_REQUEST].terms();
            let masters = &mut holdings.entry(terms.partition.clone()).or_default().masters;
            masters.add(&ContainerTotal {
                containers: app.live_masters,
                resources: app.held_by_masters.clone(),
            });
        }
        holdings.retain(|_, holding| *holding != Holding::default());
        holdings
    }

    /// The requests that have containers outstanding, with how many.
    pub fn waiting_requests(
        &self,
        id: AppId,
    ) -> impl Iterator<Item = (RequestKey, &ResourceRequest, u64)> {
        let requests = self.apps.get(&id).map(|_| &self.requests[id]);
        let entries = requests
            .filter(|it| it.outstanding() > 0)
            .into_iter()
            .flat_map(|it| it.onwards_from(RequestKey(0)));
        let waiting = entries.filter(|entry| entry.waiting.is_some());
        waiting.map(|entry| (entry.key, &entry.request, entry.outstanding()))
    }

    pub fn node_containers(
        &self,
        node: &HostName,
    ) -> Result<impl Iterator<Item = NodeContainerView>, Problem> {
        Ok(self.containers_on(self.find_node(node)?).map(|held| {
            let (record, container) = (&held.app.record, held.container);
            NodeContainerView {
                grant: container.grant.clone(),
                state: container.state(),
                request_id: self.requests[record.id][container.request].request.id.clone(),
                size: held.size().clone(),
                assignment: container.assignment().cloned(),
                app_name: record.name.clone(),
                user: record.user.clone(),
                submitted_by: record.submitted_by.clone(),
                queue: record.queue.clone(),
            }
        }))
    }
}
