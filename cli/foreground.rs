//! Runs a job with this process as its master, and stays with it to the end.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use creel_client::job::{self, Group, JobFile, Next, Report, Summary, Unsent};
use creel_client::{Client, Error, Master};
use creel_common::ids::{AppId, ContainerId};
use creel_common::lifecycle::CompletionReason;
use creel_common::problem::Code;
use tokio::sync::watch;

use crate::console::{self, Console};
use crate::interruption::Interruption;
use crate::outcome::{self, JobFailure};
use crate::streams::reader::End;
use crate::streams::{OtherOutput, Start, Streams, View, follow};
use crate::{output, sending, stdin};

const TIME_TO_KILL: Duration = Duration::from_secs(5);

/// `job` has one group.
pub async fn run(client: &Client, mut job: JobFile, unsent: Unsent, view: View) -> Result<()> {
    let mut interruption = Interruption::catch()?;
    let (console, mut closed) = Console::open()?;
    let submitted = tokio::select! {
        biased;
        submitted = sending::submit(client, &mut job, unsent, sending::Master::ThisProcess) => submitted?,
        why = interruption.next() => return Err(why),
    };
    let (group, (started, starts)) = (job.groups.remove(0), watch::channel(None));
    let (has_stdin, has_outputs) = (group.stdin, !group.outputs.is_empty());
    // With its own token, the master cannot be crowded out by the logs that are followed.
    let (app, as_master) = (submitted.id, client.with_token(submitted.token));
    let mut streams = Streams::new(client.clone(), Some(as_master.clone()), console.clone(), view);

    let mut heard = HashSet::new();
    let on_start = |id: ContainerId| {
        heard.insert(id.number);
        started.send_replace(Some(id));
    };
    let ran = tokio::select! {
        ran = run_job(as_master.clone(), app, group, &console, &mut streams, on_start) => ran,
        error = stdin::pass_on(client, starts), if has_stdin => Err(anyhow!("{error:#}; so {app} is killed")),
        unwritable = &mut closed => {
            output::note(format_args!("creel: the output is closed, so the rest of {app} is killed"));
            Err(console::fault(unwritable))
        }
        why = interruption.next() => Err(anyhow!("{why}, so {app} is killed")),
    };
    // Where someone else has ended it, what its tasks wrote is still wanted.
    let is_over = |error: &anyhow::Error| {
        error.downcast_ref::<Error>().and_then(Error::code) == Some(Code::AppEnded)
    };
    let ran = match ran {
        Err(error) if !is_over(&error) => {
            console.close();
            return abandon([client, &as_master], app, error).await;
        }
        ran => ran,
    };
    let finish = async {
        follow::until_ended(&mut streams).await?;
        if ran.is_err() {
            follow::unheard(&mut streams, app, &heard).await?;
        }
        streams.finish(closed).await
    };
    let written = tokio::select! {
        written = finish => written,
        why = interruption.next() => Err(anyhow!("{why}; `creel logs {app}` has the output")),
    };
    let summary =
        ran.map_err(|error| error.context(format!("{app} cannot go on, and is ended")))?;

    let mut report = serde_json::to_value(&summary)?;
    report["id"] = app.to_string().into();
    let reported = if view.is_stdout_taken { output::json(&report) } else { Ok(()) };
    if let Some(first) = summary.failures.first() {
        let buried = outcome::first_unseen_failure(Some(summary.tasks));
        let told = outcome::with_stderr(client, &summary.to_string(), buried).await;
        bail!(JobFailure::new(format!("{app}: {told}"), summary.tasks, first.exit.exit_code));
    }
    output::note(format_args!("creel: {app}: {summary}"));
    if has_outputs && has_kept_nothing(client, app).await {
        output::note(
            "creel: warning: no file that it wrote matched --output, which is relative to each task's working directory",
        );
    }
    written.and(reported)
}

/// False where that cannot be told at once.
async fn has_kept_nothing(client: &Client, app: AppId) -> bool {
    let page = client.outputs(app, &Default::default()).await;
    page.is_ok_and(|page| page.next.is_none() && page.items.iter().all(|it| it.files == 0))
}

/// Kills the application with the first of `clients` that may, and fails with `error`.
pub async fn abandon([user, master]: [&Client; 2], app: AppId, error: anyhow::Error) -> Result<()> {
    let kill = async {
        match user.kill(app).await {
            Err(Error::Refused { status: 401, .. }) => master.kill(app).await,
            killed => killed,
        }
    };
    let cause = match tokio::time::timeout(TIME_TO_KILL, kill).await {
        Ok(Ok(_)) if error.is::<Error>() => {
            return Err(error.context(format!("{app} cannot go on, and is ended")));
        }
        Ok(Err(failure)) if failure.code() != Some(Code::NotFound) => failure.to_string(),
        Ok(_) => return Err(error),
        Err(_) => "it timed out".to_owned(),
    };
    bail!("{error:#}; but it could not be reached, and will expire by itself: {cause}")
}

async fn run_job(
    as_master: Client,
    app: AppId,
    group: Group,
    console: &Console,
    streams: &mut Streams,
    mut on_start: impl FnMut(ContainerId),
) -> Result<Summary> {
    let (mut master, registered) = Master::register(as_master, app).await?;
    let told = console.clone();
    master.on_outage(move |error| told.note(format_args!("{error}; trying again")));
    let other_output = match (group.tasks(), group.retries) {
        (1, 0) => OtherOutput::None,
        (1, _) => OtherOutput::Retries,
        _ => OtherOutput::Others,
    };
    // A gang's member that has succeeded runs again if another fails.
    let is_gang = group.gang.is_some();
    let summary = job::run(&mut master, registered, vec![group], |report| match report {
        Report::Started(start) => {
            on_start(start.container);
            let (id, request, task) = (start.container, &start.group, Ok(start.task));
            streams.on_start(Start { id, request, task, other_output, is_old: false });
        }
        Report::Ended(end, next) => {
            let logs = End::new(end.exit.reason, end.exit.usage.as_deref());
            streams.on_end(end.container, logs, next != Next::RunAgain && !is_gang);
            // The rest of a gang is released for the failure that has already been told.
            if next == Next::RunAgain && end.exit.reason != CompletionReason::Released {
                console.note(format_args!("{end}; running it again"));
            }
        }
        Report::Progress(progress) => console.progress(progress),
        Report::Note(note) => console.note(note),
        _ => {}
    });
    summary.await.map_err(|error| match error {
        // The field is one of an ask that the person never wrote.
        Error::Refused { status: 403 | 422, problem } => anyhow!(problem.detail),
        other => other.into(),
    })
}
