//! Reading the cluster and its nodes, and an admin's checks and repairs.

use creel_common::names::HostName;
use creel_common::problem::Problem;
use creel_common::wire::{Check, Cluster, DrainCall, LabelsCall, Node, NodesQuery, Page};
use creel_scheduler::NodeView;

use super::access::{Admin, NodeReader, Reader};
use super::paging::Paging;
use super::{Service, present};

impl Service {
    pub async fn cluster(&self, _: Reader) -> Result<Cluster, Problem> {
        self.call(|scheduler, _| scheduler.cluster()).await.map(present::cluster)
    }

    pub async fn node(&self, _: NodeReader, name: HostName) -> Result<Node, Problem> {
        self.call(move |scheduler, _| scheduler.node(&name)).await?.map(present::node)
    }

    pub async fn nodes(&self, _: NodeReader, query: NodesQuery) -> Result<Page<Node>, Problem> {
        let NodesQuery { state, rack, label, limit, after } = query;
        let paging = Paging::<String>::new(limit, after)?;
        let is_selected = move |node: &NodeView| {
            state.is_none_or(|state| state == node.state)
                && rack.as_ref().is_none_or(|rack| *rack == node.description.rack)
                && label.as_ref().is_none_or(|key| node.description.labels.get(key).is_some())
        };
        let (after, wanted) = (paging.after.to_ascii_lowercase(), paging.wanted());
        let nodes = self
            .call(move |scheduler, _| {
                scheduler.nodes(&after).filter(is_selected).take(wanted).collect()
            })
            .await?;
        Ok(paging.page(nodes, |node: &NodeView| node.description.name.to_string(), present::node))
    }

    pub async fn label_node(
        &self,
        _: Admin,
        name: HostName,
        LabelsCall { labels }: LabelsCall,
    ) -> Result<Node, Problem> {
        self.call(move |scheduler, _| {
            scheduler.on_operator_labels(&name, labels).and_then(|()| scheduler.node(&name))
        })
        .await?
        .map(present::node)
    }

    pub async fn drain_node(
        &self,
        _: Admin,
        name: HostName,
        DrainCall { deadline }: DrainCall,
    ) -> Result<Node, Problem> {
        self.call(move |scheduler, now| {
            scheduler
                .on_drain(&name, deadline.map(|deadline| deadline.seen_from(now)), now)
                .and_then(|()| scheduler.node(&name))
        })
        .await?
        .map(present::node)
    }

    pub async fn undrain_node(&self, _: Admin, name: HostName) -> Result<Node, Problem> {
        self.call(move |scheduler, _| {
            scheduler.on_undrain(&name).and_then(|()| scheduler.node(&name))
        })
        .await?
        .map(present::node)
    }

    pub async fn remove_node(&self, _: Admin, name: HostName) -> Result<(), Problem> {
        self.call(move |scheduler, _| scheduler.on_node_remove(&name)).await?
    }

    pub async fn check(&self, _: Admin) -> Result<Check, Problem> {
        let problems = self.call(|scheduler, _| scheduler.check()).await?;
        Ok(Check { ok: problems.is_empty(), problems })
    }
}
