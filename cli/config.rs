//! `creel config`

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use creel_rm::Config;

use crate::output;

/// Work with the resource manager's configuration file
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Check a file as a start or a reload would; it needs no cluster
    Check {
        /// The TOML file
        file: PathBuf,
    },
}

pub fn run(Args { command: Command::Check { file }, json }: Args) -> Result<()> {
    let config = Config::load(&file)?;
    if json {
        return output::json(&serde_json::json!({"ok": true, "warnings": config.warnings}));
    }
    output::warnings(&config.warnings);
    output::line(format_args!(
        "ok: {} is valid, with {}",
        file.display(),
        output::counted(config.queue_count() as u64, "queue")
    ))
}
