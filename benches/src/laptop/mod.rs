//! What a user at a laptop waits for: a folder's upload, a run after an edit, a key's echo, a sweep.

mod echo;
mod folder;
mod sweep;

use anyhow::{Context, Result};
use creel_load::ResourceManager;
use tokio::process::Command;

use crate::Args;

pub async fn run(args: &Args) -> Result<()> {
    folder::run(args).await?;
    echo::run(args).await?;
    sweep::run(args).await
}

/// A client command, as the admin. Its cache starts empty with each resource manager.
fn creel(args: &Args, manager: &ResourceManager, words: &[&str]) -> Result<Command> {
    let directory = manager.directory().context("the resource manager has no folder here")?;
    let mut command = Command::new(&args.creel);
    command.args(words).kill_on_drop(true);
    command.env("CREEL_URL", manager.admin.origin()).env("XDG_CACHE_HOME", directory.join("cache"));
    command.env("CREEL_TOKEN", std::fs::read_to_string(directory.join("admin.token"))?);
    Ok(command)
}
