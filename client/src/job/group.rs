//! A group: some number of tasks that run the same command, under one request ID.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use creel_common::ids::RequestId;
use creel_common::launch::{FileSpec, ImageRef, LaunchSpec, Mount, RegistryLogin, WhenCutOff};
use creel_common::problem::Problem;
use creel_common::resource_request::Ask;
use creel_common::task::TaskAttempt;
use creel_common::time::Span;
use creel_common::with_ask_fields;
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

with_ask_fields! {
    /// Besides its own fields, it has those of an ask, where `count` is the number of tasks, and of
    /// a launch spec. Flattening those would lose the line and the suggestion from every error.
    #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    pub struct Group {
        pub name: RequestId,
        /// Groups that must succeed first.
        #[serde(default)]
        pub after: Vec<RequestId>,
        /// How many more times each task, or its whole gang, may be run if it fails.
        #[serde(default)]
        pub retries: u32,
        #[serde(default)]
        pub restart: Restart,

        #[serde(default)]
        pub command: Vec<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub image: Option<ImageRef>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub entrypoint: Option<Vec<String>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub registry_login: Option<RegistryLogin>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub mounts: Vec<Mount>,
        #[serde(default)]
        pub env: BTreeMap<String, String>,
        /// Here a `url` may also be the path of a file on the submitter's machine.
        #[serde(default, deserialize_with = "FileSpec::deserialize_list")]
        pub files: Arc<[FileSpec]>,
        pub chdir: Option<String>,
        #[serde(default)]
        pub discovery: BTreeMap<String, String>,
        pub stop_grace: Option<Span>,
        /// By default `freeze` where there are `retries`, and otherwise `run`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub when_cut_off: Option<WhenCutOff>,
    }
}

impl Group {
    /// One task of `command`, with every default.
    pub fn new(name: RequestId, command: Vec<String>) -> Self {
        let (after, restart, env, files, discovery) = Default::default();
        let (image, entrypoint, login, mounts) = Default::default();
        Self::with_only(
            name, after, 0, restart, command, image, entrypoint, login, mounts, env, files, None,
            discovery, None, None,
        )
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
            let detail = format!("{} is reserved for the job's master", self.name);
            return Err(Problem::invalid("name", detail));
        }
        if self.is_service() && self.retries > 0 {
            let detail =
                "a group with restart = \"always\" has no limit on retries; leave this out";
            return Err(Problem::invalid("retries", detail));
        }
        let request = self.ask(self.tasks()).resolve(None)?;
        self.spec().for_task(0).validate(Some(&request.terms.resources))?;
        if let Some(name) = TaskAttempt::VARIABLES.iter().find(|it| self.env.contains_key(**it)) {
            return Err(Problem::invalid("env", format!("the master sets {name} itself")));
        }
        Ok(())
    }

    /// The ask for `count` containers in all.
    pub fn ask(&self, count: u64) -> Ask {
        let labels = self.needs_labels.iter().flatten().cloned();
        let needs_labels = labels.chain(self.spec().required_labels()).collect();
        // Each task's spec comes after its grant, too late for placement to read it.
        let asked = self.needs_capabilities.iter().flatten().cloned();
        let capabilities = Vec::from_iter(asked.chain(self.spec().required_capabilities()));
        let cached = Some(self.spec().cache_keys()).filter(|keys| !keys.is_empty());
        Ask {
            count: Some(count),
            prefer_cached: self.prefer_cached.clone().or(cached),
            needs_capabilities: Some(capabilities).filter(|all| !all.is_empty()),
            needs_labels: Some(needs_labels),
            ..self.laid_over(Ask::new(self.name.clone()))
        }
    }

    /// With `@task.index@` still in it.
    pub(super) fn spec(&self) -> LaunchSpec {
        let own = self.clone();
        let when_cut_off = self.when_cut_off.or((self.retries > 0).then_some(WhenCutOff::Freeze));
        LaunchSpec {
            command: own.command,
            image: own.image,
            entrypoint: own.entrypoint,
            registry_login: own.registry_login,
            mounts: own.mounts,
            env: own.env,
            files: own.files,
            chdir: own.chdir,
            discovery: own.discovery,
            timeout: own.timeout,
            stop_grace: own.stop_grace,
            when_cut_off,
        }
    }
}
