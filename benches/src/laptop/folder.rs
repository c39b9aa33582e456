//! Sending a folder, beside `tar` over a loopback socket; and running it again after an edit.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use creel_load::{Daemon, ResourceManager, resident_bytes};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::creel;
use crate::processes::{output_of, start_node};
use crate::report::Section;
use crate::report::Target::AtMost;
use crate::{Args, stalls};

const FILES: usize = 10_000;
const BYTES: usize = 1 << 30;
const MIB: f64 = (1 << 20) as f64;

/// In seconds.
struct Trial {
    stored: f64,
    run: f64,
    started_again: f64,
    /// Of the client, the resource manager and the node.
    peak_mib: [f64; 3],
}

struct Sample {
    tar: f64,
    whole: Trial,
    quarter: Trial,
    /// A quiet user's p99 from ask to grant: alone, beside tar, and beside uploads.
    grant_ms: [f64; 3],
}

pub async fn run(args: &Args) -> Result<()> {
    let (whole, quarter) = (make_folder(args, BYTES)?, make_folder(args, BYTES / 4)?);
    let sample = async |args: &Args| {
        Ok(Sample {
            tar: tar(args, whole.path()).await?,
            whole: trial(args, whole.path()).await?,
            quarter: trial(args, quarter.path()).await?,
            grant_ms: grants(args, whole.path()).await?,
        })
    };
    let rows = Section::new("1 GiB in 10,000 files", args.repeat(sample).await?);
    rows.figure("tar over a loopback socket, unpacked, s", |it| it.tar);
    rows.figure("creel submit --dir, s", |it| it.whole.stored);
    rows.judge("  over tar", AtMost(1.5), |it| it.whole.stored / it.tar);
    rows.figure("from there to a node, and a task run, s", |it| it.whole.run);
    rows.figure("  over tar", |it| it.whole.run / it.tar);
    rows.judge("after a one-line edit, until it prints, s", AtMost(1.0), |it| {
        it.whole.started_again
    });
    for (at, process) in ["client", "resource manager", "node"].into_iter().enumerate() {
        rows.figure(&format!("peak memory of the {process}, MiB"), |it| it.whole.peak_mib[at]);
        rows.figure("  over that for 256 MiB", |it| {
            it.whole.peak_mib[at] / it.quarter.peak_mib[at]
        });
    }
    rows.figure("a quiet user's ask to grant, alone, p99 ms", |it| it.grant_ms[0]);
    rows.figure("  more beside tar, ms", |it| it.grant_ms[1] - it.grant_ms[0]);
    rows.judge("  more beside uploads, ms", AtMost(20.0), |it| it.grant_ms[2] - it.grant_ms[0]);
    Ok(())
}

/// Random bytes, so that no two files are the same.
fn make_folder(args: &Args, bytes: usize) -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir_in(&args.scratch)?;
    let (mut random, mut content) = (fastrand::Rng::with_seed(1), vec![0; bytes / FILES]);
    for file in 0..FILES {
        let parent = folder.path().join((file / 100).to_string());
        fs::create_dir_all(&parent)?;
        random.fill(&mut content);
        fs::write(parent.join(file.to_string()), &content)?;
    }
    Ok(folder)
}

/// So that no measurement pays for the writes of the last.
async fn settle(args: &Args) -> Result<()> {
    output_of(Command::new("sync").arg("--file-system").arg(&args.scratch)).await.map(drop)
}

async fn tar(args: &Args, folder: &Path) -> Result<f64> {
    settle(args).await?;
    let copy = tempfile::tempdir_in(&args.scratch)?;
    let start = Instant::now();
    copy_by_tar(folder, copy.path()).await?;
    Ok(start.elapsed().as_secs_f64())
}

async fn copy_by_tar(from: &Path, to: &Path) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = OwnedFd::from(TcpStream::connect(listener.local_addr()?)?);
    let far = OwnedFd::from(listener.accept()?.0);
    let tar = |folder: &Path, words: &[&str], stdin: Stdio, stdout: Stdio| {
        let mut tar = Command::new("tar");
        tar.args(words).current_dir(folder).stdin(stdin).stdout(stdout).kill_on_drop(true).spawn()
    };
    let mut packer = tar(from, &["-cf-", "."], Stdio::null(), near.into())?;
    let mut unpacker = tar(to, &["-xf-"], far.into(), Stdio::null())?;
    ensure!(packer.wait().await?.success() && unpacker.wait().await?.success(), "tar failed");
    Ok(())
}

fn sending(args: &Args, manager: &ResourceManager, verb: &str, folder: &Path) -> Result<Command> {
    let mut command = creel(args, manager, &[verb, "--queue=q0", "--dir"])?;
    command.arg(folder).args(["--", "sh", "main.sh"]).stdin(Stdio::null()).stdout(Stdio::piped());
    Ok(command)
}

async fn trial(args: &Args, folder: &Path) -> Result<Trial> {
    let mut manager = args.start_manager().await?;
    fs::write(folder.join("main.sh"), "echo first")?;
    settle(args).await?;
    let (start, mut client_peak) = (Instant::now(), 0);
    let client = sending(args, &manager, "submit", folder)?.stderr(Stdio::null()).spawn()?;
    let pid = client.id().context("the client has no process")?;
    let watch = async {
        loop {
            client_peak = client_peak.max(resident_bytes(pid).unwrap_or(0));
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let submitted = tokio::select! {
        submitted = client.wait_with_output() => submitted?,
        never = watch => never,
    };
    let stored = start.elapsed().as_secs_f64();
    ensure!(submitted.status.success(), "the folder was not sent");

    let mut node = start_node(args, &manager, &[]).await?;
    let (start, app) = (Instant::now(), String::from_utf8(submitted.stdout)?);
    output_of(&mut creel(args, &manager, &["wait", app.trim()])?).await?;
    let run = start.elapsed().as_secs_f64();
    let peak = |daemon: Option<&Daemon>| daemon.and_then(Daemon::peak_resident_bytes).unwrap_or(0);
    let peak_mib =
        [client_peak, peak(manager.daemon()), peak(Some(&node))].map(|it| it as f64 / MIB);

    settle(args).await?;
    fs::write(folder.join("main.sh"), "echo second")?;
    let start = Instant::now();
    let mut again = sending(args, &manager, "run", folder)?.stderr(Stdio::null()).spawn()?;
    let output = BufReader::new(again.stdout.take().context("it has no output")?);
    ensure!(output.lines().next_line().await?.as_deref() == Some("second"), "the edit did not run");
    let started_again = start.elapsed().as_secs_f64();
    again.wait().await?;
    node.kill().await?;
    manager.kill().await?;
    Ok(Trial { stored, run, started_again, peak_mib })
}

async fn grants(args: &Args, folder: &Path) -> Result<[f64; 3]> {
    settle(args).await?;
    let alone = stalls::wait_beside(args, async |_| std::future::pending().await).await?;
    let copies = tempfile::tempdir_in(&args.scratch)?;
    let beside_tar = stalls::wait_beside(args, async |_| {
        loop {
            copy_by_tar(folder, copies.path()).await?;
        }
    });
    let beside_tar = beside_tar.await?;
    drop(copies);
    settle(args).await?;
    // Users share no content, so each of these sends it all.
    let beside_uploads = stalls::wait_beside(args, async |manager| {
        let mut users = 0;
        loop {
            users += 1;
            let mut submit = creel(args, manager, &["submit", "--queue=q0", "--dir"])?;
            submit.arg(folder).arg(format!("--on-behalf-of=sender{users}"));
            // It stands for another machine, so it takes no processor that this one wants.
            let submit = submit.args(["--", "true"]).as_std();
            let mut polite = Command::new("chrt");
            polite.args(["--idle", "0"]).arg(submit.get_program()).args(submit.get_args());
            polite.envs(submit.get_envs().filter_map(|(name, value)| Some((name, value?))));
            output_of(&mut polite).await?;
        }
    });
    Ok([alone, beside_tar, beside_uploads.await?])
}
