//! Reads what the scheduler needs to carry on: the live set, and none of the history behind it.

use std::collections::BTreeMap;

use anyhow::Result;
use creel_common::ids::AppId;
use creel_scheduler::{
    AppRecord, Checkpoint, CompletionRecord, Epoch, GrantRecord, Journal, NodeKey, NodeRecord,
    Recovery, Scheduler, Settings,
};
use futures_util::{StreamExt, stream};
use sqlx::SqliteConnection;
use tokio::sync::mpsc;

use super::bundles::{Bundled, read_after, read_at};
use super::launches::with_content;
use super::rows::{
    AppRow, CheckpointRow, CursorRow, GangRow, NodeRow, NodeUpdateRow, NoticeRow, StartRow, StopRow,
};
use super::sql::{Row, key_range, read, read_appended, read_keyed, select};
use super::{READERS, Store};

/// All but the applications' own records.
pub(super) struct Outline {
    /// The number of the last application ever accepted.
    pub last_app: u32,
    pub nodes: BTreeMap<NodeKey, NodeRecord>,
    pub unsettled: Vec<AppRecord>,
}

impl Store {
    /// No commit may be made meanwhile. Applications are read ahead of the one that is being rebuilt.
    pub async fn recover(&self, settings: Settings, epoch: Epoch) -> Result<Scheduler> {
        let Outline { last_app, nodes, unsettled } = self.read_outline().await?;
        let (read, mut journals) = mpsc::channel(READERS as usize);
        let rebuilt = tokio::task::spawn_blocking(move || {
            let mut recovery = Recovery::begin(settings, epoch, last_app, nodes)?;
            while let Some(journal) = journals.blocking_recv() {
                recovery.add_apps(journal?)?;
            }
            Ok(recovery.finish())
        });
        let mut apps =
            stream::iter(unsettled).map(|app| self.read_live_app(app)).buffered(READERS as usize);
        while let Some(journal) = apps.next().await
            && read.send(journal).await.is_ok()
        {}
        drop(read);
        rebuilt.await?
    }

    pub(super) async fn read_outline(&self) -> Result<Outline> {
        let mut snapshot = self.readers.begin().await?;
        let db = &mut *snapshot;
        let last_app = sqlx::query_scalar(
            "SELECT max(last_removed_app, (SELECT coalesce(max(app), 0) FROM apps)) FROM cluster",
        )
        .fetch_one(&mut *db)
        .await?;
        let nodes = read(db, select::<NodeRow>()).await?.into_iter().map(NodeRow::record);
        let mut unsettled = select::<AppRow>();
        unsettled.push("WHERE settled = 0 ORDER BY app");
        let unsettled = read(db, unsettled).await?.into_iter().map(AppRow::record);
        Ok(Outline {
            last_app,
            nodes: nodes.collect::<Result<_>>()?,
            unsettled: unsettled.collect::<Result<_>>()?,
        })
    }

    pub(super) async fn read_live_app(&self, app: AppRecord) -> Result<Journal> {
        let journal = read_live_set(&mut *self.readers.begin().await?, app.id).await?;
        Ok(Journal { apps: [(app.id, app)].into(), ..journal })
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
    let settled_event = checkpoint.last_event.min(cursor.acknowledged);
    let completions: Vec<CompletionRecord> = read_after(db, app, settled_event).await?;

    let ended = completions.iter().map(|completion| completion.container.number);
    let earlier = checkpoint.containers.iter().copied().chain(ended);
    let grants: Vec<GrantRecord> = read_some(db, app, earlier, checkpoint.last_container).await?;

    let revisions = checkpoint.requests.iter().flat_map(|it| [it.defined_in, it.revision]);
    let revisions = revisions.chain(grants.iter().map(|grant| grant.revision));
    let requests = read_some(db, app, revisions, checkpoint.last_revision).await?;

    let containers: Vec<u64> = grants.iter().map(Bundled::key).collect();
    let mut journal = Journal { grants, requests, ..read_progress(db, app, &containers).await? };
    let launches = read_appended(db, app, &containers).await?;
    journal.launches = with_content(db, app, launches).await?;
    let gangs = ascending(checkpoint.gangs.iter().chain(&containers).copied());
    journal.gangs = records(read_appended(db, app, &gangs).await?, app, GangRow::record)?;
    let recent = keys_after::<NoticeRow>(db, app, settled_event).await?;
    let notices = ascending(checkpoint.notices.iter().copied().chain(recent));
    journal.notices = records(read_appended(db, app, &notices).await?, app, NoticeRow::record)?;
    let updates: Vec<u64> = keys_after::<NodeUpdateRow>(db, app, settled_event).await?.collect();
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

/// The records with `keys`, and all those after `last`.
async fn read_some<R: Bundled>(
    db: &mut SqliteConnection,
    app: AppId,
    keys: impl Iterator<Item = u64>,
    last: u64,
) -> Result<Vec<R>> {
    let mut keys = ascending(keys);
    keys.truncate(keys.partition_point(|key| *key <= last));
    let mut records = read_at(db, app, &keys).await?;
    records.append(&mut read_after(db, app, last).await?);
    Ok(records)
}

pub(super) fn ascending(keys: impl Iterator<Item = u64>) -> Vec<u64> {
    let mut keys = Vec::from_iter(keys);
    keys.sort_unstable();
    keys.dedup();
    keys
}

/// The starts and stops of the containers with these ascending numbers.
pub(super) async fn read_progress(
    db: &mut SqliteConnection,
    app: AppId,
    numbers: &[u64],
) -> Result<Journal> {
    Ok(Journal {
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
