//! A key's echo in `creel shell`, beside a local terminal's.

use std::fs::File;
use std::io::{Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use creel_load::percentile;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use tokio::process::Command;

use crate::Args;
use crate::processes::start_node;
use crate::report::Section;
use crate::report::Target::AtMost;

const KEYS: usize = 500;
/// So that each key finds every process asleep, as a typist's does.
const PACE: Duration = Duration::from_millis(5);
const PROGRAM: [&str; 3] = ["sh", "-c", "printf '#'; exec cat >/dev/null"];

pub async fn run(args: &Args) -> Result<()> {
    let rows = Section::new("A key's echo", args.repeat(sample).await?);
    for percent in [50, 99] {
        let of = |millis: &Vec<f64>| percentile(millis.iter().copied(), percent);
        rows.figure(&format!("a local terminal, p{percent} ms"), |[local, _]| of(local));
        rows.judge("  creel shell takes longer by, ms", AtMost(5.0), |[local, shell]| {
            of(shell) - of(local)
        });
    }
    Ok(())
}

async fn sample(args: &Args) -> Result<[Vec<f64>; 2]> {
    let local = echoes(Command::new("env")).await?;
    let mut manager = args.start_manager().await?;
    let mut node = start_node(args, &manager, &[]).await?;
    let shell = echoes(super::creel(args, &manager, &["shell", "--queue=q0", "--"])?).await?;
    node.kill().await?;
    manager.kill().await?;
    Ok([local, shell])
}

/// Milliseconds for each key that is typed at `PROGRAM`, which `runner` runs.
async fn echoes(mut runner: Command) -> Result<Vec<f64>> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut terminal = File::from(openpt(flags)?);
    unlockpt(&terminal)?;
    let peer = || ioctl_tiocgptpeer(&terminal, flags);
    let mut child = runner.args(PROGRAM).stdin(peer()?).stdout(peer()?).stderr(peer()?).spawn()?;
    drop(runner);
    let typing = tokio::task::spawn_blocking(move || {
        let (mut millis, mut shown) = (Vec::new(), [0]);
        while shown != *b"#" {
            terminal.read_exact(&mut shown)?;
        }
        for _ in 0..KEYS {
            std::thread::sleep(PACE);
            let start = Instant::now();
            terminal.write_all(b"k")?;
            terminal.read_exact(&mut shown)?;
            millis.push(start.elapsed().as_secs_f64() * 1e3);
            ensure!(shown == *b"k", "another key was echoed");
        }
        terminal.write_all(b"\n\x04")?;
        Ok((millis, terminal))
    });
    let (millis, _still_open) = typing.await??;
    ensure!(child.wait().await?.success(), "the program at the terminal failed");
    Ok(millis)
}
