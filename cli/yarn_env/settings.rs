//! What `yarn-site.xml` says.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use creel_client::{Client, all_pages};
use creel_common::resources::Resource;
use creel_common::wire::{MAX_PAGE_ITEMS, Node, NodesQuery, YarnAccess};
use creel_common::yarn::{is_listed_beside, racks, resource_name};
use creel_hadoop::{Protection, Site};
use url::Url;

use crate::output;

pub const MARK: &str = "<!-- Written by `creel yarn-env`, which replaces it. -->";
/// A site's settings for these are about the daemons that Creel replaces.
const REPLACED: [&str; 7] = [
    "yarn.resourcemanager.",
    "yarn.web-proxy.",
    "yarn.timeline-service.",
    "yarn.federation.",
    "yarn.sharedcache.",
    "yarn.client.failover",
    "yarn.resource-types",
];
/// Clients read it as their own default.
const ATTEMPTS: &str = "yarn.resourcemanager.am.max-attempts";

#[derive(Default)]
pub struct Settings {
    all: BTreeMap<String, String>,
    /// Of each resource manager's RPC.
    pub addresses: Vec<String>,
    pub racks: String,
}

pub async fn all_nodes(client: &Client) -> Result<Vec<Node>> {
    let query = NodesQuery { limit: Some(MAX_PAGE_ITEMS), ..NodesQuery::default() };
    Ok(all_pages(query, async |query| client.nodes(query).await).await?)
}

/// One that is not would stop every client at its start.
fn is_fit_for_hadoop(name: &str) -> bool {
    let (domain, own) = name.split_once('/').unwrap_or(("any", name));
    let is_label = |it: &str| !it.is_empty() && !it.contains('_') && it.trim_matches('-') == it;
    domain.split('.').all(is_label) && own.starts_with(char::is_alphabetic) && !own.contains('/')
}

impl Settings {
    pub async fn gather(
        client: &Client,
        access: &YarnAccess,
        site: &Site,
        dir: &Path,
    ) -> Result<Self> {
        let mut it = Self::default();
        let is_kept = |name: &str| {
            name.starts_with("yarn.") && !REPLACED.iter().any(|it| name.starts_with(it))
        };
        site.written()
            .filter(|(name, _)| is_kept(name) || *name == ATTEMPTS)
            .for_each(|(name, value)| it.set(name, value));
        it.add_managers(client, access)?;
        // It restarts in about a second, and clients would wait thirty.
        it.set("yarn.resourcemanager.connect.retry-interval.ms", "1000");
        it.set("yarn.client.nodemanager-connect.retry-interval-ms", "1000");
        // Or Hadoop 3.2 and 3.3 would repeat a call that was refused, as if to another cluster.
        it.set("yarn.federation.failover.enabled", "false");
        access.principal.iter().for_each(|name| it.set("yarn.resourcemanager.principal", name));

        // It holds for HDFS too. Each server says which it takes, and a node may need privacy where this does not.
        let mut protections = site.protections()?;
        protections
            .extend((!protections.contains(&Protection::Privacy)).then_some(Protection::Privacy));
        it.set(
            "hadoop.rpc.protection",
            Vec::from_iter(protections.into_iter().map(Protection::name)).join(","),
        );

        let nodes = all_nodes(client).await?;
        it.racks = racks::table(
            nodes.iter().map(|it| (racks::hosts_of(&it.name, &it.address, &it.labels), &it.rack)),
        );
        if !it.racks.is_empty() {
            it.set("net.topology.node.switch.mapping.impl", "org.apache.hadoop.net.TableMapping");
            let file = format!("${{env.{}:-{}}}", racks::VARIABLE, dir.join(racks::FILE).display());
            it.set("net.topology.table.file.name", file);
        }
        it.add_resources(client).await.map(|()| it)
    }

    fn set(&mut self, name: impl ToString, value: impl ToString) {
        self.all.insert(name.to_string(), value.to_string());
    }

    fn add_managers(&mut self, client: &Client, access: &YarnAccess) -> Result<()> {
        let mut managers =
            Vec::from_iter(access.managers.iter().map(|it| (it.url.clone(), it.port)));
        let has_standbys = managers.len() > 1;
        if has_standbys {
            let ids = Vec::from_iter((1..=managers.len()).map(|number| format!("rm{number}")));
            self.set("yarn.resourcemanager.ha.enabled", "true");
            self.set("yarn.resourcemanager.ha.rm-ids", ids.join(","));
            self.set("yarn.resourcemanager.cluster-id", "creel");
        } else {
            managers = vec![(client.origin(), access.port)];
        }
        for (number, (url, port)) in (1..).zip(managers) {
            let url = Url::parse(&url)?;
            let host = url.host_str().context("a resource manager's URL has no host")?;
            let (rpc, web) = (
                format!("{host}:{port}"),
                format!("{host}:{}", url.port_or_known_default().unwrap_or(0)),
            );
            let id = if has_standbys { format!(".rm{number}") } else { String::new() };
            for (name, address) in [
                ("", &rpc),
                ("scheduler.", &rpc),
                ("admin.", &rpc),
                ("webapp.", &web),
                ("webapp.https.", &web),
            ] {
                self.set(format_args!("yarn.resourcemanager.{name}address{id}"), address);
            }
            // With standbys, masters send their pages' visitors to each main port, which sends them on.
            if !has_standbys {
                self.set("yarn.web-proxy.address", &rpc);
            }
            let has_tls = url.scheme() == "https" && (has_standbys || access.needs_privacy);
            self.set("yarn.http.policy", if has_tls { "HTTPS_ONLY" } else { "HTTP_ONLY" });
            self.addresses.push(rpc);
        }
        Ok(())
    }

    async fn add_resources(&mut self, client: &Client) -> Result<()> {
        let offered = client.cluster().await?.capacity;
        let kinds =
            offered.iter().map(|(it, _)| it).chain([Resource::Gpu]).filter(is_listed_beside);
        let (kinds, unfit): (BTreeSet<_>, _) = kinds.partition(|it| is_fit_for_hadoop(it.name()));
        for name in unfit {
            output::note(format_args!(
                "creel: YARN clients cannot ask for {name}, since Hadoop allows no such name"
            ));
        }
        self.set("yarn.resource-types", Vec::from_iter(kinds.iter().map(resource_name)).join(","));
        Ok(())
    }

    pub fn as_xml(&self) -> String {
        let text = |it: &str| it.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let lines = self.all.iter().map(|(name, value)| {
            format!(
                "  <property><name>{}</name><value>{}</value></property>\n",
                text(name),
                text(value)
            )
        });
        format!(
            "<?xml version=\"1.0\"?>\n{MARK}\n<configuration>\n{}</configuration>\n",
            String::from_iter(lines)
        )
    }
}
