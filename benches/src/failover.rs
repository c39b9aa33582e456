//! How long no resource manager takes submissions, when the leader is stopped and when it is killed.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use creel_client::Client;
use creel_common::server::read_secret;
use creel_common::wire::Submission;
use creel_load::{Daemon, ResourceManager, RouteConnection};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::Command;

use crate::Args;
use crate::postgres::{psql, variable};
use crate::report::Section;
use crate::report::Target::AtMost;

const PATIENCE: Duration = Duration::from_secs(30);

pub async fn run(args: &Args) -> Result<()> {
    let sample = async |args: &Args| {
        Ok([
            seconds_after(args, Signal::SIGTERM).await?,
            seconds_after(args, Signal::SIGKILL).await?,
        ])
    };
    let rows = Section::new("A change of leader, with no nodes", args.repeat(sample).await?);
    rows.judge("from TERM to a stored submission, s", AtMost(0.5), |[planned, _]| *planned);
    rows.judge("from KILL to a stored submission, s", AtMost(2.0), |[_, killed]| *killed);
    Ok(())
}

async fn seconds_after(args: &Args, signal: Signal) -> Result<f64> {
    let server = variable("CREEL_TEST_DATABASE_URL")?;
    psql(&server, "CREATE DATABASE creel_failover").await?;
    let url = format!("{server}&dbname=creel_failover");
    let mut leader = ResourceManager::start_on(&args.creel, &args.scratch, &url).await?;
    let (daemon, directory) = leader.daemon().zip(leader.directory()).context("no daemon")?;
    let mut command = Command::new(&args.creel);
    command.arg("rm").arg("--data-dir").arg(directory.join("standby"));
    command.arg("--config").arg(directory.join("creel.toml")).env("CREEL_DATABASE_URL", &url);
    let mut standby = Daemon::start(&mut command).await?;
    let token = read_secret(&directory.join("admin.token"))?;
    let client = Client::new(&standby.url, token.clone())?;
    let mut readiness = RouteConnection::open(&client, "/readyz", &token).await?;
    let queue = Some("q0".to_owned());
    let submission = Submission { name: "next".to_owned(), queue, ..Submission::default() };
    leader.admin.submit(&submission, None).await?;
    // A standby looks at set times, and the signal may come at any point between two.
    tokio::time::sleep(Duration::from_millis(fastrand::u64(500..1000))).await;
    ensure!(readiness.get().await.is_err(), "the standby leads already");

    let began = Instant::now();
    kill(Pid::from_raw(daemon.pid.cast_signed()), signal)?;
    while readiness.get().await.is_err() {
        ensure!(began.elapsed() < PATIENCE, "the standby has not taken over");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    client.submit(&submission, None).await?;
    let seconds = began.elapsed().as_secs_f64();
    standby.kill().await?;
    leader.kill().await?;
    psql(&server, "DROP DATABASE creel_failover WITH (FORCE)").await?;
    Ok(seconds)
}
