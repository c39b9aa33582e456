//! Says when the node should get no work: its disk is nearly full, or an operator's script objects.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use creel_common::node::NodeDescription;
use creel_common::resources::Resource;
use creel_common::text::quoted;
use creel_common::time::Span;
use nix::sys::statvfs::statvfs;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::script::{SHORTEST_INTERVAL, Script};

const DISK_INTERVAL: Duration = Duration::from_secs(1);
const LEAST_FREE_INODES: u64 = 100;

pub struct HealthChecks {
    /// By default, the lesser of 10% and 1 GiB.
    pub min_free_disk: Option<FreeSpace>,
    pub script: Option<PathBuf>,
    pub interval: Span,
}

#[derive(Debug, Clone, Copy)]
pub enum FreeSpace {
    Percent(f64),
    Mib(u64),
}

impl FromStr for FreeSpace {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = match text.trim().strip_suffix('%') {
            Some(percent) => percent
                .trim()
                .parse()
                .ok()
                .filter(|it| (0.0..=100.0).contains(it))
                .map(Self::Percent),
            None => Resource::Memory.parse_amount(text).ok().map(Self::Mib),
        };
        read.ok_or_else(|| {
            "give a size such as 5GiB, or a share of the disk from 0% to 100%".to_owned()
        })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Check {
    Disk,
    Script,
    FirstRuns,
}

pub(super) struct Health {
    data_dir: PathBuf,
    min_free_disk: Option<FreeSpace>,
    script: Option<Script>,
    interval: Duration,
    /// By [`Check`].
    problems: Mutex<[Option<String>; 3]>,
    node: watch::Sender<Arc<NodeDescription>>,
}

impl Health {
    pub fn start(
        checks: HealthChecks,
        data_dir: PathBuf,
        node: watch::Sender<Arc<NodeDescription>>,
    ) -> Result<Self> {
        let health = Self {
            data_dir,
            min_free_disk: checks.min_free_disk,
            script: checks.script.as_deref().map(Script::at).transpose()?,
            interval: checks.interval.max(SHORTEST_INTERVAL).duration(),
            problems: Mutex::default(),
            node,
        };
        health.check_disk();
        Ok(health)
    }

    pub async fn keep_checking(&self) {
        let disk = async {
            loop {
                tokio::time::sleep(DISK_INTERVAL).await;
                self.check_disk();
            }
        };
        let script = async {
            while self.script.is_some() {
                tokio::time::sleep(self.interval).await;
                self.run_script().await;
            }
        };
        tokio::join!(disk, script);
    }

    /// Its words leave out what is free just now, since each change of them is a registration.
    fn check_disk(&self) {
        let path = self.data_dir.display();
        let problem = statvfs(&self.data_dir).map(|disk| {
            let [total, free] = [disk.blocks(), disk.blocks_available()].map(|blocks| blocks * disk.fragment_size());
            let least = match self.min_free_disk {
                Some(FreeSpace::Mib(mib)) => mib << 20,
                Some(FreeSpace::Percent(percent)) => (total as f64 * percent / 100.0) as u64,
                None => (total / 10).min(1 << 30),
            };
            // A little more is needed to recover, so that a disk at the line does not flap.
            let margin = if self.problems.lock()[Check::Disk as usize].is_some() { (least / 20).min(16 << 20) } else { 0 };
            let [least_shown, total_shown] = [least, total].map(|bytes| Resource::Memory.show(bytes.div_ceil(1 << 20)));
            match () {
                () if free < least + margin => Some(format!("the disk of {path} has less than {least_shown} free of {total_shown} (--min-free-disk)")),
                () if least > 0 && disk.files() > 0 && disk.files_available() < LEAST_FREE_INODES => {
                    Some(format!("the disk of {path} has fewer than {LEAST_FREE_INODES} inodes free"))
                }
                () => None,
            }
        });
        self.publish(
            Check::Disk,
            problem.unwrap_or_else(|error| {
                Some(format!("cannot look at the disk of {path}: {error}"))
            }),
        );
    }

    pub async fn run_script(&self) {
        let Some(script) = &self.script else { return };
        let problem = match script.run().await {
            // As YARN's scripts report it.
            Ok(output) => String::from_utf8_lossy(&output)
                .lines()
                .find(|line| line.starts_with("ERROR"))
                .map(|line| format!("its health script said {}", quoted(line))),
            Err(error) => Some(format!("its health script failed: {error:#}")),
        };
        self.publish(Check::Script, problem);
    }

    pub fn publish(&self, check: Check, problem: Option<String>) {
        let mut problems = self.problems.lock();
        if std::mem::replace(&mut problems[check as usize], problem.clone()) == problem {
            return;
        }
        let all = problems.iter().flatten().cloned().reduce(|all, next| format!("{all}; {next}"));
        match &all {
            Some(problem) => {
                tracing::warn!("the node is unhealthy, and takes no new work: {problem}")
            }
            None => tracing::info!("the node is healthy again"),
        }
        self.node.send_modify(|node| Arc::make_mut(node).health_problem = all);
    }
}
