//! Reading the cluster and its nodes, and an admin's checks and repairs.

use std::collections::{BTreeMap, BTreeSet};

use creel_common::lifecycle::Action;
use creel_common::names::{HostName, Rack};
use creel_common::problem::Problem;
use creel_common::resources::Resource;
use creel_common::sharing::Partition;
use creel_common::time::Timestamp;
use creel_common::usage::Level;
use creel_common::wire::{
    Assigned, Check, Cluster, DrainCall, LabelsCall, Node, NodeLoad, NodesQuery, Page, PageQuery,
    RackLoad, Tenant, TenantOwner,
};
use creel_scheduler::{Apply, AuditRecord, NodeContainerView, NodeView, input};

use super::access::{Admin, NodeReader, NodeReaderRole, Reader};
use super::audit::as_given;
use super::paging::Paging;
use super::{Service, present};

impl Service {
    pub async fn cluster(&self, _: Reader) -> Result<Cluster, Problem> {
        let (view, mut partitions) =
            self.ask(|it, _| (it.cluster(), it.partition_capacities())).await?;
        if partitions.keys().all(Partition::is_default) {
            partitions.clear();
        }
        let principal = self.realm.as_ref().map(|it| it.principal());
        Ok(Cluster { partitions, principal, ..present::cluster(view) })
    }

    /// When this epoch began.
    pub async fn started_at(&self) -> Result<Timestamp, Problem> {
        self.read(|scheduler, _| scheduler.epoch().started_at).await
    }

    pub async fn node(&self, reader: NodeReader, name: HostName) -> Result<Node, Problem> {
        let mut node = self.read(move |scheduler, _| scheduler.node(&name)).await??;
        self.hide_others_apps(reader, std::slice::from_mut(&mut node)).await?;
        Ok(self.present_node(node))
    }

    pub async fn nodes(
        &self,
        reader: NodeReader,
        query: NodesQuery,
    ) -> Result<Page<Node>, Problem> {
        let NodesQuery { state, rack, partition, label, search, limit, after } = query;
        let search = search.map(|text| text.trim().to_ascii_lowercase());
        let paging = Paging::<String>::new(limit, after)?;
        let is_selected = move |node: &NodeView| {
            state.is_none_or(|state| state == node.state)
                && rack.as_ref().is_none_or(|rack| *rack == node.description.rack)
                && partition.as_ref().is_none_or(|partition| *partition == node.partition)
                && label.as_ref().is_none_or(|key| node.description.labels.get(key).is_some())
                && search.as_ref().is_none_or(|text| {
                    let rack = node.description.rack.as_str().to_ascii_lowercase();
                    node.description.name.folded().contains(text) || rack.contains(text)
                })
        };
        let (after, wanted) = (paging.after.to_ascii_lowercase(), paging.wanted());
        let found =
            self.ask(move |it, _| it.nodes(&after).filter(&is_selected).take(wanted).collect());
        let mut nodes: Vec<_> = found.await?;
        self.hide_others_apps(reader, &mut nodes).await?;
        let position = |node: &NodeView| node.description.name.to_string();
        Ok(paging.page(nodes, position, |node| self.present_node(node)))
    }

    /// Leaves in what each drain waits for only the applications that the reader could list.
    async fn hide_others_apps(
        &self,
        reader: NodeReader,
        nodes: &mut [NodeView],
    ) -> Result<(), Problem> {
        let mut apps =
            BTreeSet::from_iter(nodes.iter().flat_map(|it| it.drain_waits_for.iter().copied()));
        match reader.0 {
            _ if apps.is_empty() => {}
            NodeReaderRole::Master(own) => apps.retain(|app| *app == own),
            NodeReaderRole::Reader(reader) => {
                let Some(scope) = self.scope(&reader).await else { return Ok(()) };
                let visible = self.read(move |scheduler, now| {
                    let records =
                        apps.into_iter().filter_map(|app| Some(scheduler.app(app, now)?.record));
                    records.filter(|it| scope.covers_app(it)).map(|it| it.id).collect()
                });
                apps = visible.await?;
            }
        }
        nodes.iter_mut().for_each(|node| node.drain_waits_for.retain(|app| apps.contains(app)));
        Ok(())
    }

    fn present_node(&self, node: NodeView) -> Node {
        let heard = self.last_heartbeat(&node.description.name);
        present::node(node, heard)
    }

    pub fn last_heartbeat(&self, node: &HostName) -> Option<Timestamp> {
        let silence = self.term().ok()?.mailboxes.silence(node)?;
        Some(Timestamp(self.clock.now().0.saturating_sub(silence.as_millis() as u64)))
    }

    /// What a node's containers were last seen to use.
    pub fn measured_use(&self, node: &HostName) -> Level {
        let mailbox = self.node_mailbox(node);
        let mut sum = Level::default();
        for usage in mailbox.iter().flat_map(|it| Vec::from_iter(it.usage.lock().values().copied()))
        {
            sum.cpu = sum.cpu.saturating_add(usage.current.cpu);
            sum.memory = sum.memory.saturating_add(usage.current.memory);
            sum.disk_mib = sum.disk_mib.saturating_add(usage.current.disk_mib);
        }
        sum
    }

    /// Every node, by name.
    pub async fn node_views(&self, _: NodeReader) -> Result<Vec<NodeView>, Problem> {
        self.ask(|scheduler, _| scheduler.nodes("").collect()).await
    }

    pub async fn node_view(&self, _: NodeReader, name: HostName) -> Result<NodeView, Problem> {
        self.read(move |scheduler, _| scheduler.node(&name)).await?
    }

    pub async fn racks(
        &self,
        reader: NodeReader,
        query: PageQuery,
    ) -> Result<Page<RackLoad>, Problem> {
        let paging = Paging::<String>::new(query.limit, query.after)?;
        let mut racks: BTreeMap<Rack, Vec<NodeLoad>> = BTreeMap::new();
        for NodeView { description, state, partition, capacity, allocated, .. } in
            self.node_views(reader).await?
        {
            let [cpu, memory, gpu] = [Resource::Cpu, Resource::Memory, Resource::Gpu].map(|it| {
                let all = capacity.get(&it);
                (all > 0).then(|| (100 * allocated.get(&it).min(all)).div_ceil(all) as u8)
            });
            let load =
                NodeLoad { name: description.name.clone(), state, partition, cpu, memory, gpu };
            racks.entry(description.rack.clone()).or_default().push(load);
        }
        let later = racks.into_iter().filter(|(path, _)| *path.as_str() > *paging.after);
        let found = later.take(paging.wanted()).map(|(path, nodes)| RackLoad { path, nodes });
        Ok(paging.page(found.collect(), |rack| rack.path.to_string(), |rack| rack))
    }

    /// A position is a count and not a key, since a key would name another user's container.
    pub async fn node_containers(
        &self,
        reader: Reader,
        name: HostName,
        query: PageQuery,
    ) -> Result<Page<Tenant>, Problem> {
        let paging = Paging::<usize>::new(query.limit, query.after)?;
        let (skipped, wanted) = (paging.after, paging.wanted());
        let found = self.read(move |scheduler, _| {
            let node_containers =
                scheduler.node_containers(&name)?.enumerate().skip(skipped).take(wanted);
            Ok::<_, Problem>((Vec::from_iter(node_containers), scheduler.node(&name)?.description))
        });
        let ((node_containers, node), scope) = (found.await??, self.scope(&reader).await);
        let node_container = |(_, it): (usize, NodeContainerView)| Tenant {
            state: it.state,
            assigned: Assigned::new(it.assignment.as_deref(), &it.size, &node.offer),
            resources: it.size,
            granted_at: it.grant.at,
            owner: (scope.as_ref())
                .is_none_or(|scope| scope.covers(&it.user, it.submitted_by.as_ref(), &it.queue))
                .then_some(TenantOwner {
                    container_id: it.grant.id,
                    request_id: it.request_id,
                    app_id: it.grant.id.app,
                    app_name: it.app_name,
                    user: it.user,
                }),
        };
        Ok(paging.page(node_containers, |(at, _)| at + 1, node_container))
    }

    pub async fn label_node(
        &self,
        Admin(user): Admin,
        name: HostName,
        LabelsCall { labels }: LabelsCall,
    ) -> Result<Node, Problem> {
        Partition::check_label(&labels.set).map_err(|error| Problem::invalid("labels", error))?;
        let given = serde_json::to_string(&labels).unwrap_or_default();
        let audit = AuditRecord::new(user, Action::NodeLabelled, &name).with(given);
        self.change_node(audit, name, |node, _| input::LabelNode { node, labels }).await
    }

    pub async fn drain_node(
        &self,
        Admin(user): Admin,
        name: HostName,
        call: DrainCall,
    ) -> Result<Node, Problem> {
        let audit = AuditRecord::new(user, Action::NodeDrained, &name).with(as_given(&call));
        self.change_node(audit, name, move |node, now| input::Drain {
            node,
            deadline: call.deadline.map(|deadline| deadline.seen_from(now)),
        })
        .await
    }

    pub async fn undrain_node(&self, Admin(user): Admin, name: HostName) -> Result<Node, Problem> {
        let audit = AuditRecord::new(user, Action::NodeUndrained, &name);
        self.change_node(audit, name, |node, _| input::Undrain { node }).await
    }

    async fn change_node<I: Apply>(
        &self,
        audit: AuditRecord,
        name: HostName,
        change: impl FnOnce(HostName, Timestamp) -> I + Send + 'static,
    ) -> Result<Node, Problem> {
        let changed = self.audited(audit, move |scheduler| {
            scheduler.apply(change(name.clone(), scheduler.now()))?;
            scheduler.node(&name)
        });
        changed.await.map(|node| self.present_node(node))
    }

    pub async fn remove_node(&self, Admin(user): Admin, name: HostName) -> Result<(), Problem> {
        let audit = AuditRecord::new(user, Action::NodeRemoved, &name);
        self.audited(audit, |it| it.apply(input::RemoveNode { node: name })).await
    }

    pub async fn check(&self, _: Admin) -> Result<Check, Problem> {
        let problems = self.term()?.engine.ask_at_length(|state, _| state.check()).await?;
        Ok(Check { ok: problems.is_empty(), problems })
    }
}
