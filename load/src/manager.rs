//! The resource manager under load, and daemons that a benchmark starts for itself.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use creel_client::Client;
use creel_common::server::read_secret;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

const QUEUES: usize = 20;

/// A `creel rm` or a `creel node`, which is killed when this is dropped, or this process is.
pub struct Daemon {
    process: Child,
    pub pid: u32,
    pub url: String,
}

impl Daemon {
    /// Returns once it is listening, on a free port.
    pub async fn start(command: &mut Command) -> Result<Self> {
        command.args(["--listen", "127.0.0.1:0", "--log-level", "error"]);
        #[cfg(target_os = "linux")]
        {
            use nix::sys::{prctl::set_pdeathsig, signal::Signal::SIGKILL};
            // SAFETY: it is one system call, which takes no lock.
            unsafe { command.pre_exec(|| Ok(set_pdeathsig(SIGKILL)?)) };
        }
        let started = command.stdout(Stdio::piped()).kill_on_drop(true).spawn();
        let program = command.as_std().get_program().display();
        let mut process = started.with_context(|| format!("cannot run {program}"))?;
        let output = process.stdout.take().context("it has no output")?;
        let line = BufReader::new(output).lines().next_line().await?.unwrap_or_default();
        let (url, pid) = (line.strip_prefix("listening on ").zip(process.id()))
            .with_context(|| format!("{program} did not start"))?;
        Ok(Self { process, pid, url: url.to_owned() })
    }

    /// Of all its threads, in user and kernel mode. `None` where the system does not tell.
    pub fn cpu_time(&self) -> Option<Duration> {
        cfg_select! {
            target_os = "linux" => {
                let pid = nix::unistd::Pid::from_raw(self.pid.cast_signed());
                Some(nix::time::ClockId::pid_cpu_clock_id(pid).ok()?.now().ok()?.into())
            }
            _ => None,
        }
    }

    pub fn resident_bytes(&self) -> Option<u64> {
        resident_bytes(self.pid)
    }

    pub fn peak_resident_bytes(&self) -> Option<u64> {
        Some(process_figure(self.pid, "status", "VmHWM:")? << 10)
    }

    /// Lowers the peak to what is resident now.
    pub fn reset_peak(&self) -> Result<()> {
        std::fs::write(format!("/proc/{}/clear_refs", self.pid), "5")
            .context("cannot reset a daemon's peak size")
    }

    /// To disks. A file system in memory counts for nothing.
    pub fn written_bytes(&self) -> Option<u64> {
        process_figure(self.pid, "io", "write_bytes:")
    }

    /// As in a crash.
    pub async fn kill(&mut self) -> Result<()> {
        Ok(self.process.kill().await?)
    }
}

/// `None` where the system does not tell.
pub fn resident_bytes(pid: u32) -> Option<u64> {
    Some(process_figure(pid, "status", "VmRSS:")? << 10)
}

fn process_figure(pid: u32, file: &str, label: &str) -> Option<u64> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    let figure = text.lines().find_map(|line| line.strip_prefix(label))?;
    figure.split_whitespace().next()?.parse().ok()
}

pub struct ResourceManager {
    pub admin: Client,
    /// Masters go to these in turn. With none, they name no queue.
    pub(crate) queues: Vec<String>,
    own: Option<OwnDaemon>,
}

struct OwnDaemon {
    daemon: Daemon,
    creel: PathBuf,
    directory: TempDir,
    database_url: String,
}

impl ResourceManager {
    /// Starts one on default settings, with 20 queues and a temporary data directory in `parent`.
    pub async fn start(creel: &Path, parent: &Path) -> Result<Self> {
        Self::start_on(creel, parent, "").await
    }

    /// Starts one as [`Self::start`] does, on an empty PostgreSQL database. With no URL, it is on SQLite.
    pub async fn start_on(creel: &Path, parent: &Path, database_url: &str) -> Result<Self> {
        Self::start_with(creel, parent, database_url, "").await
    }

    /// Starts one as [`Self::start_on`] does, with these tables of TOML beside its queues.
    pub async fn start_with(
        creel: &Path,
        parent: &Path,
        database_url: &str,
        settings: &str,
    ) -> Result<Self> {
        let directory = TempDir::with_prefix_in("creel-bench-", parent)
            .with_context(|| format!("cannot make a folder in {}", parent.display()))?;
        let queues = Vec::from_iter((0..QUEUES).map(|queue| format!("q{queue}")));
        write_config(directory.path(), &queues, settings)?;
        let (daemon, admin) = run(creel, directory.path(), database_url).await?;
        let (creel, database_url) = (creel.to_owned(), database_url.to_owned());
        Ok(Self { admin, queues, own: Some(OwnDaemon { daemon, creel, directory, database_url }) })
    }

    /// One that is running already, and that nobody else is using.
    pub async fn attach(admin: Client, queues: Vec<String>) -> Result<Self> {
        let cluster = admin.cluster().await?;
        let nodes = cluster.running_nodes + cluster.unhealthy_nodes + cluster.draining_nodes;
        ensure!(
            nodes + cluster.active_apps == 0,
            "{} has {nodes} nodes and {} applications, and simulated nodes would swallow real work; \
             give the URL of an unused resource manager, or none, for a temporary one",
            admin.origin(),
            cluster.active_apps
        );
        Ok(Self { admin, queues, own: None })
    }

    /// `None` for one that was attached to, like [`Self::directory`].
    pub fn daemon(&self) -> Option<&Daemon> {
        self.own.as_ref().map(|own| &own.daemon)
    }

    pub fn directory(&self) -> Option<&Path> {
        self.own.as_ref().map(|own| own.directory.path())
    }

    /// Reloads it with these tables of TOML beside its queues.
    pub async fn reload_with(&self, settings: &str) -> Result<()> {
        let directory = self.directory().context("this resource manager is somebody else's")?;
        write_config(directory, &self.queues, settings)?;
        self.admin.reload().await?;
        Ok(())
    }

    /// Leaves one that was attached to alone.
    pub async fn kill(&mut self) -> Result<()> {
        if let Some(own) = &mut self.own {
            own.daemon.kill().await?;
        }
        Ok(())
    }

    /// After [`Self::kill`].
    pub async fn start_again(&mut self) -> Result<()> {
        let own = self.own.as_mut().context("this resource manager is somebody else's")?;
        (own.daemon, self.admin) = run(&own.creel, own.directory.path(), &own.database_url).await?;
        Ok(())
    }
}

fn write_config(directory: &Path, queues: &[String], settings: &str) -> Result<()> {
    let queues = String::from_iter(queues.iter().map(|queue| format!("[queues.{queue}]\n")));
    Ok(std::fs::write(directory.join("creel.toml"), queues + settings)?)
}

async fn run(creel: &Path, directory: &Path, database_url: &str) -> Result<(Daemon, Client)> {
    let mut command = Command::new(creel);
    command.arg("rm").arg("--data-dir").arg(directory).env("CREEL_DATABASE_URL", database_url);
    let daemon = Daemon::start(command.arg("--config").arg(directory.join("creel.toml"))).await?;
    let admin = Client::new(&daemon.url, read_secret(&directory.join("admin.token"))?)?;
    Ok((daemon, admin))
}
