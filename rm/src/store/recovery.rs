//! Reads what the scheduler needs to carry on: the live set, and none of the history behind it.

use std::collections::BTreeMap;

use anyhow::Result;
use creel_common::ids::AppId;
use creel_common::names::UserName;
use creel_scheduler::{
    Account, AppRecord, Checkpoint, CompletionRecord, Epoch, GrantRecord, Journal, NodeKey,
    NodeRecord, PastRuns, Recovery, Scheduler, Settings, Totals,
};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use super::Store;
use super::bundles::{Bundled, read_after, read_at};
use super::database::{Db, READERS};
use super::launches::with_content;
use super::requests::with_parts;
use super::rows::{
    AppEventRow, AppRow, CheckpointRow, CursorRow, GangRow, NodeRow, PastRunsRow, StartRow,
    StopRow, TotalsRow,
};
use super::tables::{read_appended, read_keyed, select};

/// All but the applications' own records.
pub(super) struct Outline {
    /// The number of the last application ever accepted, or reserved.
    pub last_app: u32,
    pub nodes: BTreeMap<NodeKey, NodeRecord>,
    pub unsettled: Vec<AppRecord>,
    pub totals: BTreeMap<Account, Totals>,
    pub past_runs: BTreeMap<UserName, PastRuns>,
}

impl Store {
    /// No commit may be made meanwhile. Applications are read ahead of the one that is being rebuilt.
    pub async fn recover(&self, settings: Settings, epoch: Epoch) -> Result<Scheduler> {
        let Outline { last_app, nodes, unsettled, totals, past_runs } = self.read_outline().await?;
        let restoration = super::restoration::read(&mut self.reader().await?).await?;
        let usage = self.usage_readings().await?;
        let (read, mut journals) = mpsc::channel(READERS as usize);
        let rebuilt = tokio::task::spawn_blocking(move || {
            let mut recovery = Recovery::begin(settings, epoch, last_app, nodes)?;
            recovery.add_apps(Journal { totals, past_runs, restoration, ..usage })?;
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
        let db = &mut self.database.snapshot().await?;
        let highest = self.dialect().select(
            "last_removed_app, last_reserved_app, (SELECT coalesce(max(app), 0) FROM apps)",
            "FROM cluster",
        );
        let last_app = db.one::<[u32; 3]>(highest).await?.into_iter().fold(0, u32::max);
        let nodes =
            db.all(select::<NodeRow>(self.dialect())).await?.into_iter().map(NodeRow::record);
        let mut unsettled = select::<AppRow>(self.dialect());
        unsettled.push("WHERE settled = 0 ORDER BY app");
        let unsettled = db.all(unsettled).await?.into_iter().map(AppRow::record);
        let totals =
            db.all(select::<TotalsRow>(self.dialect())).await?.into_iter().map(TotalsRow::record);
        let past_runs = db.all(select::<PastRunsRow>(self.dialect())).await?;
        Ok(Outline {
            past_runs: past_runs.into_iter().map(PastRunsRow::record).collect::<Result<_>>()?,
            totals: totals.collect::<Result<_>>()?,
            last_app,
            nodes: nodes.collect::<Result<_>>()?,
            unsettled: unsettled.collect::<Result<_>>()?,
        })
    }

    pub(super) async fn read_live_app(&self, app: AppRecord) -> Result<Journal> {
        let journal = read_live_set(&mut self.database.snapshot().await?, app.id).await?;
        Ok(Journal { apps: [(app.id, app)].into(), ..journal })
    }
}

async fn read_live_set(db: &mut Db<'_>, app: AppId) -> Result<Journal> {
    let checkpoint = read_checkpoint(db, app).await?;
    let cursors = read_keyed::<CursorRow>(db, [app.number]).await?;
    let cursor = cursors.first().map(CursorRow::record).unwrap_or_default();

    // Completions since the checkpoint change the live set; unacknowledged ones are sent again.
    let settled_event = checkpoint.last_event.min(cursor.acknowledged);
    let completions: Vec<CompletionRecord> = read_after(db, app, settled_event).await?;

    let ended = completions.iter().map(|completion| completion.container.number);
    let earlier = checkpoint.containers.iter().copied().chain(ended);
    let grants: Vec<GrantRecord> = read_some(db, app, earlier, checkpoint.last_container).await?;

    let revisions = checkpoint.requests.iter().flat_map(|it| [it.defined_in, it.revision]);
    let revisions = revisions.chain(grants.iter().map(|grant| grant.revision));
    let requests = read_some(db, app, revisions, checkpoint.last_revision).await?;
    let requests = with_parts(db, app, requests).await?;

    let containers: Vec<u64> = grants.iter().map(Bundled::key).collect();
    let mut journal = Journal { grants, requests, ..read_progress(db, app, &containers).await? };
    let launches = read_appended(db, app, &containers).await?;
    journal.launches = with_content(db, app, launches).await?;
    let gangs = ascending(checkpoint.gangs.iter().chain(&containers).copied());
    journal.gangs = records(read_appended(db, app, &gangs).await?, app, GangRow::record)?;
    let mut recent = select::<AppEventRow>(db.dialect());
    recent.push("WHERE app = ").push_bind(app.number);
    recent.push(" AND container = ").push_bind(AppEventRow::NO_CONTAINER);
    recent.push(" AND event > ").push_bind(settled_event.cast_signed());
    journal.app_events.extend(records(db.all(recent).await?, app, AppEventRow::record)?);
    journal.completions = completions;
    journal.cursors.insert(app, cursor);
    journal.checkpoints.insert(app, checkpoint);
    Ok(journal)
}

pub(super) async fn read_checkpoint(db: &mut Db<'_>, app: AppId) -> Result<Checkpoint> {
    let rows = read_keyed::<CheckpointRow>(db, [app.number]).await?;
    rows.first().map_or_else(|| Ok(Checkpoint::default()), CheckpointRow::record)
}

/// The records with `keys`, and all those after `last`.
async fn read_some<R: Bundled>(
    db: &mut Db<'_>,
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

/// The starts, stops and other events of the containers with these ascending numbers.
pub(super) async fn read_progress(db: &mut Db<'_>, app: AppId, numbers: &[u64]) -> Result<Journal> {
    Ok(Journal {
        starts: records(read_appended(db, app, numbers).await?, app, StartRow::record)?,
        stops: records(read_appended(db, app, numbers).await?, app, StopRow::record)?,
        app_events: records(read_appended(db, app, numbers).await?, app, AppEventRow::record)?,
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
