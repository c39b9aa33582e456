//! `creel submit`

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use creel_client::Error;
use creel_client::job::JobFile;
use creel_common::document::Document;
use creel_common::lifecycle::AppState;

use crate::connection::Connection;
use crate::{logs, output};

/// Run a job file in the cluster, where it outlives this terminal
///
/// The file, in TOML or JSON, has groups of tasks for the built-in master, or else `am` for a
/// master of your own. This prints the application's ID, for `creel status` and `creel logs -f`.
#[derive(clap::Args)]
pub struct Args {
    /// The job file
    file: PathBuf,
    /// Stream its output until it ends, and exit 0 only if it succeeded; Ctrl-C leaves it running
    #[arg(short, long, alias = "wait")]
    follow: bool,
    /// The queue to run in, whatever the file says
    #[arg(long)]
    queue: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(Args { file, follow, queue, connection }: Args) -> Result<()> {
    let document = Document::read(&file)?;
    let mut job = JobFile::load(&document, &file)?;
    let is_queue_flag =
        |field: &Option<String>| queue.is_some() && field.as_deref() == Some("queue");
    job.queue = queue.clone().or(job.queue);
    let client = connection.client()?;
    let submitted =
        client.submit_once(&job.into_submission()).await.map_err(|error| match error {
            Error::Refused { status: 422, problem } if !is_queue_flag(&problem.field) => {
                anyhow!(document.locate(&problem))
            }
            other => other.into(),
        })?;
    let id = submitted.id;
    if !follow {
        submitted
            .warnings
            .iter()
            .for_each(|warning| output::note(format_args!("creel: {}", warning.detail)));
        return if connection.json {
            output::json(&client.app(id).await?)
        } else {
            output::line(id)
        };
    }
    output::note(format_args!("creel: submitted {id}"));
    let app = logs::follow_app(&client, id, None, connection.json).await?;
    if connection.json {
        output::json(&app)?;
    }
    ensure!(
        app.state == AppState::Finished,
        "{id} {}: {}",
        if app.state == AppState::Killed { "was killed" } else { "failed" },
        app.diagnostics
    );
    output::note(format_args!("creel: {id} finished: {}", app.diagnostics));
    Ok(())
}
