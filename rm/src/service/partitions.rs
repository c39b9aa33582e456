//! Partitions as YARN's node labels have them: declared first, and then given to nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use creel_common::lifecycle::Action;
use creel_common::names::HostName;
use creel_common::problem::Problem;
use creel_common::resources::Resources;
use creel_common::sharing::Partition;
use creel_scheduler::{AuditRecord, input};

use super::access::{Admin, Reader};
use super::{Service, store_failed, to_completion};
use crate::store::Declared;

const MAX_DECLARED: usize = 256;

impl Service {
    /// What each partition with a running node offers.
    pub async fn partition_capacities(
        &self,
        _: &Reader,
    ) -> Result<BTreeMap<Partition, Resources>, Problem> {
        self.read(|scheduler, _| scheduler.partition_capacities()).await
    }

    /// The most of each resource that any one node offers.
    pub async fn largest_node(&self, _: &Reader) -> Result<Option<Resources>, Problem> {
        self.read(|scheduler, _| scheduler.largest_node()).await
    }

    /// Each one but the default that is declared, named in the configuration, or on a node.
    pub async fn partitions(&self, _: &Reader) -> Result<Declared, Problem> {
        self.known_partitions().await
    }

    async fn known_partitions(&self) -> Result<Declared, Problem> {
        let declared = self.store.declared_partitions().await.map_err(store_failed)?;
        let mut known = self.config().settings_with(declared).partitions;
        let on_nodes =
            self.ask(|it, _| BTreeSet::from_iter(it.nodes("").map(|node| node.partition)));
        for partition in on_nodes.await?.into_iter().chain(self.configured_partitions()) {
            known.entry(partition).or_default();
        }
        known.remove(&Partition::DEFAULT);
        Ok(known)
    }

    fn configured_partitions(&self) -> BTreeSet<Partition> {
        let settings = &self.config().settings;
        let of_queues = settings.queues.values();
        let of_queues =
            of_queues.flat_map(|it| it.partitions.iter().flatten().chain(it.in_partition.keys()));
        let named = settings.partitions.keys().chain(of_queues);
        named.filter(|partition| partition.as_str() != "*").cloned().collect()
    }

    /// One that is known already stays as it is.
    pub async fn declare_partitions(
        self: &Arc<Self>,
        Admin(user): Admin,
        new: Declared,
    ) -> Result<(), Problem> {
        let in_file = self.config().settings.partitions.clone();
        let audit = AuditRecord::new(user, Action::PartitionsDeclared, "").with(listed(new.keys()));
        self.redeclare(audit, move |declared| {
            for (name, settings) in new {
                if name.is_default() || name.as_str() == "*" {
                    let detail = format!("{name} cannot name a partition");
                    return Err(Problem::invalid("name", detail));
                }
                let known = declared.entry(name.clone()).or_insert(settings.clone());
                if *in_file.get(&name).unwrap_or(known) != settings {
                    let detail = format!("partition {name} exists, with the other exclusivity");
                    return Err(Problem::invalid("exclusivity", detail));
                }
            }
            Problem::check_limit("name", declared.len(), MAX_DECLARED, "partitions")
        })
        .await
    }

    /// Their nodes go to the default partition.
    pub async fn remove_partitions(
        self: &Arc<Self>,
        Admin(user): Admin,
        names: Vec<Partition>,
    ) -> Result<(), Problem> {
        self.check_known(names.iter()).await?;
        let configured = self.configured_partitions();
        if let Some(name) = names.iter().find(|name| configured.contains(name)) {
            let detail =
                format!("the configuration file names partition {name}; remove it there first");
            return Err(Problem::invalid("labels", detail));
        }
        let emptied = names.clone();
        let detail = format!("out of {}", listed(names.iter()));
        self.audited(
            AuditRecord::new(&user, Action::NodesMoved, "").with(detail),
            move |scheduler| {
                let nodes = scheduler.nodes("").filter(|node| emptied.contains(&node.partition));
                let moves = Vec::from_iter(
                    nodes.map(|it| (it.description.name.clone(), Partition::DEFAULT)),
                );
                scheduler.apply(input::MoveNodes { moves })
            },
        )
        .await?;
        let audit =
            AuditRecord::new(user, Action::PartitionsRemoved, "").with(listed(names.iter()));
        self.redeclare(audit, move |declared| {
            declared.retain(|name, _| !names.contains(name));
            Ok(())
        })
        .await
    }

    pub async fn move_nodes(
        &self,
        Admin(user): Admin,
        moves: Vec<(HostName, Partition)>,
    ) -> Result<(), Problem> {
        self.check_known(moves.iter().map(|(_, partition)| partition)).await?;
        let each = moves.iter().map(|(node, partition)| format!("{node} to {partition}"));
        let audit = AuditRecord::new(user, Action::NodesMoved, "").with(listed(each));
        self.audited(audit, |it| it.apply(input::MoveNodes { moves })).await
    }

    async fn check_known(&self, names: impl Iterator<Item = &Partition>) -> Result<(), Problem> {
        let (mut names, known) = (names, self.known_partitions().await?);
        match names.find(|name| !name.is_default() && !known.contains_key(name)) {
            Some(name) => {
                Err(Problem::invalid("labels", format!("there is no label {name}; add it first")))
            }
            None => Ok(()),
        }
    }

    async fn redeclare(
        self: &Arc<Self>,
        audit: AuditRecord,
        change: impl FnOnce(&mut Declared) -> Result<(), Problem> + Send + 'static,
    ) -> Result<(), Problem> {
        let service = self.clone();
        to_completion(async move {
            let _lock = service.reloading.lock().await;
            let mut declared = service.store.declared_partitions().await.map_err(store_failed)?;
            change(&mut declared)?;
            let saved = service.store.declare_partitions(&declared, audit, service.clock.now());
            saved.await.map_err(store_failed)?;
            let settings = service.config().settings_with(declared);
            service.write(|it| it.apply(input::Reload { settings }).map(drop)).await
        })
        .await
    }
}

fn listed(items: impl Iterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.map(|item| item.to_string())).join(", ")
}
