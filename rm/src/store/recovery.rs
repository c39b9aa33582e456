//! Reads what the scheduler needs to carry on: the live set, and none of the history behind it.

use std::collections::BTreeSet;

use anyhow::Result;
use creel_common::ids::AppId;
use creel_scheduler::{Checkpoint, Journal};
use sqlx::SqliteConnection;

use super::Store;
use super::launches::with_content;
use super::rows::{
    AppRow, CheckpointRow, CompletionRow, CursorRow, GangRow, GrantRow, NodeRow, NodeUpdateRow,
    NoticeRow, RequestRow, StartRow, StopRow,
};
use super::sql::{Row, key_range, read, read_appended, read_keyed, select};

impl Store {
    /// The number of the last application ever accepted, and the records to recover from.
    pub async fn read_live_state(&self) -> Result<(u32, Journal)> {
        let mut snapshot = self.readers.begin().await?;
        let db = &mut *snapshot;
        let last_app = sqlx::query_scalar(
            "SELECT max(last_removed_app, (SELECT coalesce(max(app), 0) FROM apps)) FROM cluster",
        )
        .fetch_one(&mut *db)
        .await?;
        let nodes = read(db, select::<NodeRow>()).await?.into_iter().map(NodeRow::record);
        let mut journal = Journal { nodes: nodes.collect::<Result<_>>()?, ..Journal::default() };

        let mut unsettled = select::<AppRow>();
        unsettled.push("WHERE settled = 0");
        for row in read::<AppRow>(db, unsettled).await? {
            let record = row.record()?;
            journal.append(read_live_set(db, record.id).await?);
            journal.apps.insert(record.id, record);
        }
        Ok((last_app, journal))
    }
}

async fn read_live_set(db: &mut SqliteConnection, app: AppId) -> Result<Journal> {
    let checkpoint = read_checkpoint(db, app).await?;
    let cursor = read_keyed::<CursorRow>(db, [app.number])
        .await?
        .first()
        .map(CursorRow::record)
        .unwrap_or_default();

    // Completions since the checkpoint change the live set; unacknowledged ones are sent again.
    let events: Vec<u64> =
        keys_after::<CompletionRow>(db, app, checkpoint.last_event.min(cursor.acknowledged))
            .await?
            .collect();
    let completions = records(read_appended(db, app, &events).await?, app, CompletionRow::record)?;

    let mut containers: BTreeSet<u64> = checkpoint.containers.iter().copied().collect();
    containers.extend(completions.iter().map(|completion| completion.container.number));
    containers.extend(keys_after::<GrantRow>(db, app, checkpoint.last_container).await?);

    let mut revisions: BTreeSet<u64> = checkpoint
        .requests
        .iter()
        .flat_map(|request| [request.defined_in, request.revision])
        .collect();
    revisions.extend(keys_after::<RequestRow>(db, app, checkpoint.last_revision).await?);

    let containers = Vec::from_iter(containers);
    let mut journal = read_containers(db, app, &containers, revisions).await?;
    let launches = read_appended(db, app, &containers).await?;
    journal.launches = with_content(db, app, launches).await?;
    let gangs: BTreeSet<u64> = checkpoint.gangs.iter().chain(&containers).copied().collect();
    journal.gangs =
        records(read_appended(db, app, &Vec::from_iter(gangs)).await?, app, GangRow::record)?;
    let recent =
        keys_after::<NoticeRow>(db, app, checkpoint.last_event.min(cursor.acknowledged)).await?;
    let notices: BTreeSet<u64> = checkpoint.notices.iter().copied().chain(recent).collect();
    journal.notices =
        records(read_appended(db, app, &Vec::from_iter(notices)).await?, app, NoticeRow::record)?;
    let updates: Vec<u64> =
        keys_after::<NodeUpdateRow>(db, app, checkpoint.last_event.min(cursor.acknowledged))
            .await?
            .collect();
    journal.node_updates =
        records(read_appended(db, app, &updates).await?, app, NodeUpdateRow::record)?;
    journal.completions = completions;
    journal.cursors.insert(app, cursor);
    journal.checkpoints.insert(app, checkpoint);
    Ok(journal)
}

pub(super) async fn read_checkpoint(db: &mut SqliteConnection, app: AppId) -> Result<Checkpoint> {
    let rows = read_keyed::<CheckpointRow>(db, [app.number]).await?;
    rows.first().map_or_else(|| Ok(Checkpoint::default()), CheckpointRow::record)
}

/// All but the launches and completions of the containers with these ascending numbers, and the revisions
/// that define them, along with `revisions`.
pub(super) async fn read_containers(
    db: &mut SqliteConnection,
    app: AppId,
    numbers: &[u64],
    mut revisions: BTreeSet<u64>,
) -> Result<Journal> {
    let grants = records(read_appended(db, app, numbers).await?, app, GrantRow::record)?;
    revisions.extend(grants.iter().map(|grant| grant.revision));
    Ok(Journal {
        grants,
        requests: records(
            read_appended(db, app, &Vec::from_iter(revisions)).await?,
            app,
            RequestRow::record,
        )?,
        starts: records(read_appended(db, app, numbers).await?, app, StartRow::record)?,
        stops: records(read_appended(db, app, numbers).await?, app, StopRow::record)?,
        ..Journal::default()
    })
}

pub(super) fn records<R, T>(
    rows: Vec<R>,
    app: AppId,
    record: impl Fn(R, AppId) -> Result<T>,
) -> Result<Vec<T>> {
    rows.into_iter().map(|row| record(row, app)).collect()
}

async fn keys_after<R: Row>(
    db: &mut SqliteConnection,
    app: AppId,
    after: u64,
) -> Result<impl Iterator<Item = u64> + use<R>> {
    Ok(key_range::<R>(db, app, after + 1).await?.into_iter().flatten())
}
