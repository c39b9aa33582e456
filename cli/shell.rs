//! `creel shell`

use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use creel_client::job::{self, Next, Report};
use creel_client::{Client, Master, retrying};
use creel_common::ids::AppId;
use creel_common::lifecycle::CompletionReason;
use creel_common::wire::StdinQuery;
use tokio::sync::watch;

use crate::connection::Connection;
use crate::interruption::Interruption;
use crate::job_flags::{AppFlags, TaskFlags};
use crate::terminal::{self, TerminalFlags};
use crate::{UsageError, exec, foreground, output, sending};

/// The container's own process. It waits to be told how the shell exited, and does the same.
const HOLDER: [&str; 3] = ["/bin/sh", "-c", "read -r code; exit ${code:-129}"];
const TIME_TO_HEAR: Duration = Duration::from_secs(3);
const FOR_MANY_TASKS: [&str; 12] = [
    "count",
    "params",
    "params_file",
    "each",
    "max_running",
    "max_per_node",
    "gang",
    "same_rack",
    "within",
    "retries",
    "entrypoint",
    "no_stdin",
];

/// Open a terminal in a new container, which lasts until you leave it
///
/// It takes the flags of `creel run` that make sense for one task. Window size, Ctrl-C and exit
/// codes are as over ssh, and so is 255 if Creel itself failed.
#[derive(clap::Args)]
#[command(after_help = "Example: creel shell --gpu 1 --dir .")]
pub struct Args {
    /// What to run in place of a shell [default: bash, or else sh]
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    terminal: TerminalFlags,
    #[command(flatten)]
    tasks: TaskFlags,
    #[command(flatten)]
    app: AppFlags,
    #[command(flatten)]
    connection: Connection,
}

pub fn hide_if_for_many(flag: clap::Arg) -> clap::Arg {
    let is_for_many = FOR_MANY_TASKS.contains(&flag.get_id().as_str());
    flag.hide(is_for_many)
}

pub async fn run(Args { command, terminal, tasks, app, connection }: Args) -> Result<()> {
    let (mut job, unsent) = tasks.job(HOLDER.map(String::from).into())?;
    let group = &mut job.groups[0];
    ensure!(
        group.tasks() == 1 && group.retries == 0 && group.gang.is_none(),
        UsageError("a shell is one task that runs once; for more, use `creel run`".to_owned())
    );
    (group.name, group.stdin) = ("shell".parse()?, true);
    group.entrypoint = group.image.as_ref().map(|_| Vec::new());
    (job.name, job.r#type) = (Some("shell".to_owned()), Some("shell".to_owned()));
    let (client, mut interruption) = (connection.client()?, Interruption::catch()?);
    app.apply_to(&mut job, &client).await?;
    if tasks.dry_run {
        return crate::run::dry_run(&client, job, connection.json).await;
    }
    let submitted = tokio::select! {
        biased;
        submitted = sending::submit(&client, &mut job, unsent, sending::Master::ThisProcess) => submitted,
        why = interruption.next() => Err(why),
    };
    let (id, as_master) = match submitted {
        Ok(submitted) => (submitted.id, client.with_token(submitted.token)),
        Err(error) => return exec::exit_as(Err(error)),
    };
    let ended = tokio::select! {
        ended = stay([&client, &as_master], id, job.groups, &command, &terminal) => ended,
        why = interruption.next() => Err(why),
    };
    exec::exit_as(match ended {
        Err(error) => foreground::abandon([&client, &as_master], id, error).await.map(|()| 0),
        code => code,
    })
}

/// Is the application's master until its container has ended, and returns the shell's exit code.
async fn stay(
    [client, as_master]: [&Client; 2],
    app: AppId,
    groups: Vec<job::Group>,
    command: &[String],
    terminal: &TerminalFlags,
) -> Result<u8> {
    let (mut master, registered) = Master::register(as_master.clone(), app).await?;
    let ((started, mut start), (taken_away, mut loss)) =
        (watch::channel(None), watch::channel(None));
    let report = |report| match report {
        Report::Started(start) => _ = started.send_replace(Some(start.container)),
        Report::Ended(end, Next::RunAgain) if started.borrow().is_some() => {
            _ = taken_away.send_replace(Some(end))
        }
        // The terminal may be in raw mode.
        Report::Note(note) if started.borrow().is_some() => {
            eprint!("\r\ncreel: {}\r\n", note.replace(char::is_control, " "))
        }
        Report::Note(note) => output::note(format_args!("creel: {note}")),
        _ => {}
    };
    let mut job = pin!(job::run(&mut master, registered, groups, report));
    let session = async {
        let id =
            (*start.wait_for(Option::is_some).await?).ok_or_else(|| anyhow!("it did not start"))?;
        let code = terminal::attach(client, id, command, terminal).await?;
        let (line, query) = (format!("{code}\n"), StdinQuery { offset: 0, end: true });
        // It is refused if the container has ended meanwhile, which the job then tells of.
        let _ = retrying(|| client.write_stdin(id, query, line.clone().into()), |_| ()).await;
        anyhow::Ok(code)
    };
    let mut lost = pin!(async {
        let end = loss.wait_for(Option::is_some).await.ok().and_then(|end| end.clone());
        anyhow!("the shell's container has ended: {}", output::or_none(end.map(|it| it.exit)))
    });
    let mut ended = pin!(async {
        tokio::select! {
            biased;
            error = &mut lost => Err(error),
            summary = &mut job => Ok(summary?.failures.pop().map(|end| end.exit)),
        }
    });
    let (code, failure) = tokio::select! {
        biased;
        failure = &mut ended => (None, failure?),
        code = session => match code {
            Ok(code) => (Some(code), ended.await?),
            // The container's end may be the cause, and is the better thing to tell.
            Err(error) => (None, tokio::time::timeout(TIME_TO_HEAR, ended).await.map_err(|_| error)??),
        },
    };
    match (code, failure) {
        (Some(code), None) => Ok(code),
        (Some(code), Some(exit))
            if (exit.reason, exit.exit_code) == (CompletionReason::Exited, Some(code.into())) =>
        {
            Ok(code)
        }
        (_, failure) => bail!("the shell's container has ended: {}", output::or_none(failure)),
    }
}
