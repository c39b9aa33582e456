//! `creel exec`

use anyhow::{Error, Result};

use crate::app_name::Subject;
use crate::connection::Connection;
use crate::interruption::Interruption;
use crate::outcome::JobFailure;
use crate::terminal::{self, TerminalFlags};

/// As ssh's.
const OWN_FAILURE: u8 = 255;

/// Run a command, or a shell, in a running container
///
/// It has the container's working directory, variables, account, sandbox and limits, and ends with
/// it. This exits as the command did, or with 255 if Creel itself failed.
#[derive(clap::Args)]
#[command(after_help = "Example: creel exec train -- nvidia-smi")]
pub struct Args {
    /// A container's ID, or an application of yours that has only one running
    container: Subject,
    /// The program and its arguments [default: bash, or else sh]
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    terminal: TerminalFlags,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(Args { container, command, terminal, connection }: Args) -> Result<()> {
    let (client, mut interruption) = (connection.client()?, Interruption::catch()?);
    let attached = async {
        terminal::attach(&client, container.running(&client).await?, &command, &terminal).await
    };
    exit_as(tokio::select! {
        code = attached => code,
        why = interruption.next() => Err(why),
    })
}

pub fn exit_as(ended: Result<u8>) -> Result<()> {
    let is_closed = |error: &Error| {
        error.downcast_ref().map(std::io::Error::kind) == Some(std::io::ErrorKind::BrokenPipe)
    };
    match ended {
        Ok(0) => Ok(()),
        Ok(code) => Err(JobFailure::with_code(code, String::new()).into()),
        Err(error) if is_closed(&error) => Err(error),
        Err(error) => Err(JobFailure::with_code(OWN_FAILURE, format!("{error:#}")).into()),
    }
}
