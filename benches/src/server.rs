//! The resource manager under test, in a process of its own and on default settings.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use creel_client::Client;
use creel_common::server::read_secret;
use nix::time::ClockId;
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

pub const QUEUES: usize = 20;

pub struct Server {
    process: Child,
    pub admin: Client,
    pub joiner: Client,
}

impl Server {
    pub async fn start(creel: &Path, directory: &Path) -> Result<Self> {
        let config = directory.join("creel.toml");
        std::fs::write(
            &config,
            (0..QUEUES).map(|queue| format!("[queues.q{queue}]\n")).collect::<String>(),
        )?;
        let mut process = Command::new(creel)
            .args(["rm", "--listen", "127.0.0.1:0", "--log-level", "warn", "--config"])
            .arg(config)
            .arg("--data-dir")
            .arg(directory)
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot run {}", creel.display()))?;
        let line = BufReader::new(process.stdout.take().context("it has no output")?)
            .lines()
            .next_line()
            .await?;
        let url = line
            .as_deref()
            .and_then(|line| line.strip_prefix("listening on "))
            .context("the resource manager did not start")?;
        let client = |file| anyhow::Ok(Client::new(url, read_secret(&directory.join(file))?)?);
        Ok(Self { admin: client("admin.token")?, joiner: client("node.token")?, process })
    }

    /// Of all its threads, in user and kernel mode.
    pub fn cpu_time(&self) -> Result<Duration> {
        let pid = Pid::from_raw(
            self.process.id().context("the resource manager has exited")?.cast_signed(),
        );
        Ok(ClockId::pid_cpu_clock_id(pid)?.now()?.into())
    }

    pub async fn stop(mut self) -> Result<()> {
        Ok(self.process.kill().await?)
    }
}
