//! `creel run`

use anyhow::Result;
use creel_client::Client;
use creel_client::job::JobFile;

use crate::connection::Connection;
use crate::job_flags::{AppFlags, TaskFlags};
use crate::streams::View;
use crate::{foreground, output, stdin, why};

/// Run a command on the cluster, any number of times
///
/// A terminal shows the tasks' output as it comes. A pipe or a file gets each task's stdout once,
/// byte for byte. It exits 0 only if every task did and that output is whole, and with one task it
/// exits as that did, and passes it stdin. Ctrl-C kills them all. Each task has its number, from 0, in
/// CREEL_TASK. The command may hold tokens such as @task.index@, @param.NAME@, @node.name@ and @node.LABEL@.
#[derive(clap::Args)]
#[command(
    after_help = "Example: creel run -n 4 --max-per-node 1 -- echo task @task.index@ on @node.name@"
)]
pub struct Args {
    /// The program and its arguments; no shell is involved unless you name one
    #[arg(required_unless_present_any = ["dry_run", "image"], trailing_var_arg = true)]
    command: Vec<String>,
    /// Put its task's name before each line, even in a pipe, which then gets all tasks' lines as they come
    #[arg(long)]
    prefix: bool,
    #[command(flatten)]
    tasks: TaskFlags,
    #[command(flatten)]
    app: AppFlags,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(Args { command, prefix, tasks, app, connection }: Args) -> Result<()> {
    let (mut job, unsent) = tasks.job(command)?;
    let client = connection.client()?;
    app.apply_to(&mut job, &client).await?;
    if tasks.dry_run {
        return dry_run(&client, job, connection.json).await;
    }
    job.r#type = Some("run".to_owned());
    for group in &mut job.groups {
        group.stdin = group.tasks() == 1 && !tasks.no_stdin && stdin::is_open();
    }
    let view = View { is_stdout_taken: connection.json, is_prefixed: prefix, ..View::default() };
    foreground::run(&client, job, unsent, view).await
}

pub async fn dry_run(client: &Client, job: JobFile, is_json: bool) -> Result<()> {
    let group = &job.groups[0];
    let count = group.tasks().min(group.max_running.unwrap_or(u64::MAX));
    let result = client.dry_run(&job.dry_run(group, count)).await?;
    if is_json { output::json(&result) } else { why::show_dry_run(&result, count) }
}
