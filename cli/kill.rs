//! `creel kill`

use anyhow::Result;
use creel_common::ids::AppId;
use creel_common::lifecycle::AppState;

use crate::connection::Connection;
use crate::output;

/// Kill an application
///
/// Its containers get TERM and, after their grace period, KILL.
#[derive(clap::Args)]
pub struct Args {
    /// The application's ID
    app: AppId,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(Args { app, connection }: Args) -> Result<()> {
    let app = connection.client()?.kill(app).await?;
    match app.state {
        _ if connection.json => output::json(&app),
        AppState::Killed => output::line(format_args!("{} is killed", app.id)),
        state => output::line(format_args!("{} had already ended, as {state}", app.id)),
    }
}
