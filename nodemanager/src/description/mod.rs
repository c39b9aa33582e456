//! What the node says of itself, kept up to date.
//!
//! Each source overrides those before it, key by key: the hardware, the file, the flags, the script.
//!
//! A change is a new registration, so there is one way to tell the resource manager.

mod accepted;
mod file;
mod health;
mod label_script;
mod script;
mod yarn_labels;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use creel_common::capabilities::Capabilities;
use creel_common::labels::Labels;
use creel_common::names::{Address, HostName, Rack};
use creel_common::node::{Isolation, NodeDescription};
use creel_common::resources::{Offer, Resource};
use creel_common::server::{Listener, reloads};
use creel_common::sharing::Partition;
use creel_common::text::nearest;
use creel_common::time::Span;
use tokio::signal::unix::Signal;
use tokio::sync::{oneshot, watch};

use crate::hardware;
use crate::storage::cleanup::Cleaner;
use accepted::LastAccepted;
use file::{FileSummary, NodeFile};
use health::{Check, Health};
use script::Script;

pub use health::HealthChecks;

const DEFAULT_LABEL_INTERVAL: Span = Span::from_secs(60);
/// A script that hangs must not keep a restarted node away until it is lost. It joins, and takes no work yet.
const TIME_FOR_FIRST_RUNS: Duration = Duration::from_secs(3);

/// The newest description.
pub type Description = watch::Receiver<Arc<NodeDescription>>;

/// Takes out of a description what the node could not give a container.
pub type Withhold = fn(&mut NodeDescription);

/// What the command line says of the node.
pub struct DescriptionOptions {
    pub name: Option<HostName>,
    pub advertise: Option<Address>,
    pub rack: Option<Rack>,
    pub labels: Labels,
    /// Overrides what is detected, as in `cpu:8;memory:16GiB`.
    pub resources: String,
    /// Nested labels on those resources, or on their members.
    pub resources_info: String,
    /// An hwloc XML export to use in place of this machine's hardware.
    pub topology_file: Option<PathBuf>,
    /// TOML or JSON, read again on SIGHUP.
    pub config_file: Option<PathBuf>,
    pub label_script: Option<PathBuf>,
    pub label_interval: Option<Span>,
}

/// All but what the script says.
struct Configured {
    node: NodeDescription,
    label_script: Option<Script>,
    label_interval: Span,
    file: FileSummary,
}

pub struct Describer {
    profile: Arc<DescriptionOptions>,
    detected: Arc<NodeDescription>,
    withhold: Withhold,
    configured: Configured,
    /// From the last run that succeeded.
    scripted: Labels,
    script_status: ScriptStatus,
    data_dir: PathBuf,
    stored: LastAccepted,
    hangups: Signal,
    current: watch::Sender<Arc<NodeDescription>>,
}

/// How the label script has fared since this process was given it.
#[derive(Default)]
struct ScriptStatus {
    has_succeeded: bool,
    failing_since: Option<Instant>,
}

impl Describer {
    /// Describes the node, and keeps that current from then on.
    pub async fn start(
        profile: DescriptionOptions,
        checks: HealthChecks,
        cleaner: Cleaner,
        (listener, for_yarn): (&Listener, Option<SocketAddr>),
        (isolation, capabilities, withhold): (Isolation, Capabilities, Withhold),
    ) -> Result<Description> {
        let (hangups, data_dir) = (reloads()?, cleaner.disk.data_dir.clone());
        let work_root = Some(cleaner.work_root.clone());
        let mut detected = NodeDescription { isolation, work_root, ..detect(&profile, listener)? };
        detected.capabilities.extend(capabilities);
        detected.offer.scalars.set(&Resource::Disk, cleaner.room.bytes >> 20);
        if let Some(address) = for_yarn {
            let more = yarn_labels::of(&detected, address, profile.advertise.is_some())?;
            detected.labels = detected.labels.overlaid(&more);
        }
        let stored = LastAccepted::load(&data_dir)?;
        let configured = configure(&profile, &detected, withhold, &stored.file)?;
        let current = watch::Sender::new(Arc::new(configured.node.clone()));
        let (description, health) =
            (current.subscribe(), Health::start(checks, cleaner, current.clone())?);
        let has_script = configured.label_script.is_some();
        let mut describer = Self {
            profile: profile.into(),
            detected: detected.into(),
            withhold,
            scripted: if has_script { stored.scripted.clone() } else { Labels::default() },
            configured,
            script_status: ScriptStatus::default(),
            data_dir,
            stored,
            hangups,
            current,
        };
        describer.publish().await;
        let (ready, is_ready) = oneshot::channel();
        tokio::spawn(async move {
            let first_runs = async {
                tokio::join!(describer.refresh(&health), health.run_script(), health.check_disk())
            };
            let mut first_runs = Box::pin(first_runs);
            let is_late = tokio::time::timeout(TIME_FOR_FIRST_RUNS, &mut first_runs).await.is_err();
            let problem = "its scripts have not yet answered, or its disk is being cleared";
            health.publish(Check::FirstRuns, is_late.then(|| problem.to_owned()));
            let _ = ready.send(());
            if is_late {
                first_runs.await;
            } else {
                drop(first_runs);
            }
            health.publish(Check::FirstRuns, None);
            tokio::join!(describer.keep_current(&health), health.keep_checking());
        });
        is_ready.await?;
        Ok(description)
    }

    /// Runs the script on its timer, and reads the file again on SIGHUP.
    async fn keep_current(mut self, health: &Health) {
        loop {
            let interval = self.configured.label_interval.duration();
            tokio::select! {
                () = tokio::time::sleep(interval), if self.configured.label_script.is_some() => {}
                _ = self.hangups.recv() => match self.reload().await {
                    Ok(()) => tracing::info!("the configuration is reloaded"),
                    Err(error) => tracing::warn!("the reload changed nothing: {error:#}"),
                },
            }
            self.refresh(health).await;
        }
    }

    async fn reload(&mut self) -> Result<()> {
        let (profile, detected) = (self.profile.clone(), self.detected.clone());
        let (last, withhold) = (self.configured.file.clone(), self.withhold);
        let configured =
            tokio::task::spawn_blocking(move || configure(&profile, &detected, withhold, &last))
                .await??;
        if configured.label_script != self.configured.label_script {
            self.script_status = ScriptStatus::default();
        }
        self.configured = configured;
        Ok(())
    }

    async fn refresh(&mut self, health: &Health) {
        let read = async {
            let Some(script) = &self.configured.label_script else { return Ok(Labels::default()) };
            label_script::read(&script.run().await?, &self.configured.node.labels, &self.scripted)
        };
        match read.await {
            Ok(labels) => {
                self.scripted = labels;
                self.script_status = ScriptStatus { has_succeeded: true, failing_since: None };
                // The labels come first, so that the node is never healthy without them.
                self.publish().await;
                health.publish(Check::LabelScript, None);
            }
            Err(error) => {
                tracing::warn!("the label script failed, so its last labels stay: {error:#}");
                let ScriptStatus { has_succeeded, failing_since } = &mut self.script_status;
                let time = failing_since.get_or_insert_with(Instant::now).elapsed();
                let problem = label_script::health_problem(&error, has_succeeded.then_some(time));
                health.publish(Check::LabelScript, problem);
                self.publish().await;
            }
        }
    }

    async fn publish(&mut self) {
        let accepted =
            LastAccepted { file: self.configured.file.clone(), scripted: self.scripted.clone() };
        if accepted != self.stored {
            match accepted.store(&self.data_dir).await {
                Ok(()) => self.stored = accepted,
                Err(error) => {
                    tracing::warn!("a restart would not know the last settings: {error:#}")
                }
            }
        }
        let node = NodeDescription {
            labels: self.configured.node.labels.overlaid(&self.scripted),
            health_problem: self.current.borrow().health_problem.clone(),
            ..self.configured.node.clone()
        };
        if node != **self.current.borrow() {
            self.current.send_replace(Arc::new(node));
        }
    }
}

fn detect(profile: &DescriptionOptions, listener: &Listener) -> Result<NodeDescription> {
    let listening = listener.address();
    let topology = hardware::discover(profile.topology_file.as_deref())?;
    let host_name = || -> Result<HostName> {
        let name = nix::unistd::gethostname().context("cannot read the host name")?;
        name.to_string_lossy()
            .parse()
            .context("cannot use this machine's host name; give --name and --advertise")
    };
    let address = match &profile.advertise {
        Some(address) => address.clone(),
        None if listening.ip().is_unspecified() => host_name()?.as_str().parse()?,
        None => listening.ip().to_string().parse()?,
    };
    let name = profile.name.clone().map_or_else(host_name, Ok)?;
    let (labels, offer) = (hardware::labels_of(&topology)?, hardware::offer_of(&topology)?);
    Ok(NodeDescription {
        labels,
        topology,
        version: Some(env!("CARGO_PKG_VERSION").to_owned()),
        tls: listener.scheme() == "https",
        ..NodeDescription::new(name, address, listening.port(), offer)
    })
}

fn configure(
    profile: &DescriptionOptions,
    detected: &NodeDescription,
    withhold: Withhold,
    last: &FileSummary,
) -> Result<Configured> {
    let (mut node, file) = (detected.clone(), NodeFile::read(profile.config_file.as_deref())?);
    file.override_resources(&mut node.offer)?;
    node.offer.override_with(&profile.resources).context("cannot use --resources")?;
    check_spelling(&node.offer)?;
    file.describe_resources(&mut node.offer)?;
    node.offer.describe_with(&profile.resources_info).context("cannot use --resources-info")?;
    withhold(&mut node);

    // Leaving out --config is no accident of copying.
    let summary = profile.config_file.as_ref().map(|_| file.check_against(last)).transpose()?;
    let settings = file.settings;
    node.rack = profile.rack.clone().or(settings.rack).unwrap_or_default();
    node.labels = settings.labels.applied_to(&node.labels).overlaid(&profile.labels);
    node.labels.check_size().context("the node has too many labels")?;
    Partition::check_label(&node.labels)?;
    let label_script = profile.label_script.clone().or(settings.label_script);
    let label_interval =
        profile.label_interval.or(settings.label_interval).unwrap_or(DEFAULT_LABEL_INTERVAL);
    Ok(Configured {
        file: summary.unwrap_or_default(),
        node,
        label_script: label_script.as_deref().map(Script::at).transpose()?,
        label_interval: label_interval.max(script::SHORTEST_INTERVAL),
    })
}

/// A misspelt `memory` would pass for a resource of the operator's own, and the node would offer all that it has.
fn check_spelling(offer: &Offer) -> Result<()> {
    let letters = |name: &str| BTreeSet::from_iter(name.chars());
    for (resource, _) in offer.capacity().iter() {
        let is_slip = resource != Resource::Memory
            && letters(resource.name()).is_subset(&letters("memory"))
            && nearest(resource.name(), ["memory"]).is_some();
        ensure!(!is_slip, "there is a resource named {resource}; did you mean `memory`?");
    }
    Ok(())
}
