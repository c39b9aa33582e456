//! `creel completions`

use std::io::Write;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

/// Print a shell's completion script
///
/// For bash, add this to ~/.bashrc: source <(creel completions bash)
#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn run(Args { shell }: Args) -> Result<()> {
    // Into memory first, since the generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Command::command(), "creel", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
