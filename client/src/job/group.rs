//! A group: some number of tasks that run the same command, under one request ID.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use creel_common::ids::RequestId;
use creel_common::labels::LabelKey;
use creel_common::launch::{FileSpec, LaunchSpec};
use creel_common::names::{HostName, Rack};
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::{Ask, LocalityLevel};
use creel_common::resources::Resources;
use creel_common::time::Span;
use serde::{Deserialize, Serialize};

use super::local_files::read_local_files;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    /// Up to `retries` times.
    #[default]
    OnFailure,
    /// Whenever a task ends, with back-off: a service.
    Always,
}

/// Besides its own fields, it has those of an ask and of a launch spec. They are spelt out,
/// since flattening would lose the line and the suggestion from every error.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    pub name: RequestId,
    /// The number of tasks. Default 1.
    pub count: Option<u64>,
    /// Groups that must succeed first.
    #[serde(default)]
    pub after: Vec<RequestId>,
    /// How many more times each task may be run if it fails.
    #[serde(default)]
    pub retries: u32,
    #[serde(default)]
    pub restart: Restart,

    #[serde(default, deserialize_with = "Resources::deserialize_task")]
    pub resources: Option<Resources>,
    pub nodes: Option<Vec<HostName>>,
    pub racks: Option<Vec<Rack>>,
    pub relax_locality: Option<bool>,
    pub relax_to: Option<LocalityLevel>,
    pub locality_wait: Option<Span>,
    pub priority: Option<i32>,
    pub avoid_nodes: Option<Vec<HostName>>,
    pub needs_labels: Option<Vec<LabelKey>>,
    pub max_per_node: Option<u32>,
    pub max_per_rack: Option<u32>,

    pub command: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Here a `url` may also be the path of a file on the submitter's machine.
    #[serde(default, deserialize_with = "FileSpec::deserialize_list")]
    pub files: Arc<[FileSpec]>,
    pub chdir: Option<String>,
    #[serde(default)]
    pub discovery: BTreeMap<String, String>,
    pub timeout: Option<Span>,
    pub stop_grace: Option<Span>,
}

impl Group {
    /// One task of `command`, with every default.
    pub fn new(name: RequestId, command: Vec<String>) -> Self {
        Self {
            name,
            count: None,
            after: Vec::new(),
            retries: 0,
            restart: Restart::default(),
            resources: None,
            nodes: None,
            racks: None,
            relax_locality: None,
            relax_to: None,
            locality_wait: None,
            priority: None,
            avoid_nodes: None,
            needs_labels: None,
            max_per_node: None,
            max_per_rack: None,
            command,
            env: BTreeMap::new(),
            files: Arc::default(),
            chdir: None,
            discovery: BTreeMap::new(),
            timeout: None,
            stop_grace: None,
        }
    }

    pub fn tasks(&self) -> u64 {
        self.count.unwrap_or(1)
    }

    pub fn is_service(&self) -> bool {
        self.restart == Restart::Always
    }

    /// Reads the local files that it names, relative to `base`, and checks all that can be
    /// checked without a cluster.
    pub fn prepare(&mut self, base: &Path) -> Result<(), Problem> {
        self.files = read_local_files(&self.files, base)?;
        if self.name.is_master() {
            return Err(Problem::invalid(
                "name",
                format!("{} is reserved for the job's master", self.name),
            ));
        }
        if self.is_service() && self.retries > 0 {
            return Err(Problem::invalid(
                "retries",
                "a group with restart = \"always\" has no limit on retries; leave this out",
            ));
        }
        let request = self.ask(self.tasks()).resolve(None)?;
        self.spec().for_task(0).validate(Some(&request.terms.resources))?;
        if self.spec().task().is_some() {
            return Err(
                Problem::new(Code::InvalidField, "the master sets CREEL_TASK itself").at("env")
            );
        }
        Ok(())
    }

    /// The ask for `count` containers in all.
    pub(super) fn ask(&self, count: u64) -> Ask {
        let Self { name, resources, nodes, racks, avoid_nodes, needs_labels, .. } = self.clone();
        let needs_labels = needs_labels
            .into_iter()
            .flatten()
            .chain(self.spec().required_labels())
            .collect::<Vec<_>>();
        Ask {
            id: name,
            count: Some(count),
            resources,
            nodes,
            racks,
            relax_locality: self.relax_locality,
            relax_to: self.relax_to,
            locality_wait: self.locality_wait,
            priority: self.priority,
            avoid_nodes,
            needs_labels: Some(needs_labels),
            max_per_node: self.max_per_node,
            max_per_rack: self.max_per_rack,
            launch: None,
        }
    }

    /// With `@task.index@` still in it.
    pub(super) fn spec(&self) -> LaunchSpec {
        let Self { command, env, files, chdir, discovery, timeout, stop_grace, .. } = self.clone();
        LaunchSpec { command, env, files, chdir, discovery, timeout, stop_grace }
    }
}
