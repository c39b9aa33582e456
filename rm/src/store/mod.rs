//! The SQLite database. `migrations/` has the schema, and says why it is shaped as it is.

mod backup;
mod bundles;
mod documents;
mod history;
mod launches;
mod lines;
mod recovery;
mod retention;
mod rows;
mod sql;
#[cfg(test)]
mod tests;
mod tokens;

use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use creel_common::credentials::Secret;
use creel_common::time::Timestamp;
use creel_scheduler::{Epoch, Journal};
use sqlx::migrate::MigrateError;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, SqliteConnection, SqlitePool};
use tokio::sync::Mutex;

pub use backup::restore;
pub use history::{AppFilter, Scope};

use rows::{
    AppRow, CheckpointRow, CursorRow, GangRow, NodeRow, NodeUpdateRow, NoticeRow, StartRow, StopRow,
};
use sql::write;

const READERS: u32 = 4;
/// Each table has a statement for each power of two of rows.
const CACHED_STATEMENTS: usize = 256;

#[derive(Clone)]
pub struct Store {
    writer: Arc<Mutex<SqliteConnection>>,
    /// In WAL mode these never hold up the writer.
    readers: SqlitePool,
    path: Arc<Path>,
    /// Last, since closing it would drop the locks of connections that were still open.
    _lock: Arc<File>,
}

impl Store {
    /// Opens the database, creating or migrating it as needed.
    pub async fn open(path: &Path) -> Result<Self> {
        let open = async {
            let lock = lock(path)?;
            let options = SqliteConnectOptions::new()
                .filename(path)
                .busy_timeout(Duration::from_secs(5))
                .statement_cache_capacity(CACHED_STATEMENTS)
                .disable_statement_logging();
            let durable = options
                .clone()
                .journal_mode(SqliteJournalMode::Wal)
                .synchronous(SqliteSynchronous::Full);
            let mut writer = durable.connect().await?;
            migrate(&mut writer).await?;
            sqlx::query("INSERT INTO cluster (id, epoch, epoch_started_at, signing_key) VALUES (1, 0, 0, ?) \
                 ON CONFLICT DO NOTHING")
                .bind(Secret::generate()?.expose())
                .execute(&mut writer)
                .await?;
            let readers =
                SqlitePoolOptions::new().max_connections(READERS).test_before_acquire(false);
            anyhow::Ok(Self {
                writer: Arc::new(Mutex::new(writer)),
                readers: readers.connect_lazy_with(options.read_only(true)),
                path: path.into(),
                _lock: Arc::new(lock),
            })
        };
        open.await.with_context(|| format!("cannot open the database {}", path.display()))
    }

    pub async fn signing_key(&self) -> Result<Secret> {
        let key: String =
            sqlx::query_scalar("SELECT signing_key FROM cluster").fetch_one(&self.readers).await?;
        Ok(key.parse()?)
    }

    /// The next epoch. Its timestamp is above the last one's even if the clock has gone back.
    pub async fn begin_epoch(&self, now: Timestamp) -> Result<Epoch> {
        let mut writer = self.writer.lock().await;
        let mut transaction = writer.begin_with("BEGIN IMMEDIATE").await?;
        let (number, started_at): (i64, i64) = sqlx::query_as(
            "UPDATE cluster SET epoch = epoch + 1, epoch_started_at = max(epoch_started_at + 1, ?) \
             RETURNING epoch, epoch_started_at",
        )
        .bind(now.0.cast_signed())
        .fetch_one(&mut *transaction)
        .await?;
        transaction.commit().await?;
        Ok(Epoch { number: number.try_into()?, started_at: Timestamp(started_at.try_into()?) })
    }

    /// Stores all of `journal` or none of it, and returns once it is on disk.
    pub async fn commit(&self, journal: &Journal) -> Result<()> {
        let mut writer = self.writer.lock().await;
        let mut transaction = writer.begin_with("BEGIN IMMEDIATE").await?;
        let db = &mut *transaction;
        write(db, journal.nodes.iter().map(NodeRow::from)).await?;
        write(db, journal.apps.values().map(AppRow::from)).await?;
        write(db, journal.cursors.iter().map(CursorRow::from)).await?;
        write(db, journal.checkpoints.iter().map(CheckpointRow::from)).await?;
        bundles::append(db, &journal.requests).await?;
        bundles::append(db, &journal.grants).await?;
        write(db, journal.gangs.iter().map(GangRow::from)).await?;
        write(db, journal.notices.iter().map(NoticeRow::from)).await?;
        write(db, journal.node_updates.iter().map(NodeUpdateRow::from)).await?;
        launches::write_launches(db, &journal.launches).await?;
        write(db, journal.starts.iter().map(StartRow::from)).await?;
        write(db, journal.stops.iter().map(StopRow::from)).await?;
        bundles::append(db, &journal.completions).await?;
        Ok(transaction.commit().await?)
    }
}

/// Creates the file if need be. The lock is on the file itself, by whatever path or link it is reached.
fn lock(path: &Path) -> Result<File> {
    // It holds the signing key. SQLite gives its other files the mode of this one.
    let file = File::options().create(true).append(true).mode(0o600).open(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another resource manager is using it"),
        result => Ok(result.map(|()| file)?),
    }
}

async fn migrate(db: &mut SqliteConnection) -> Result<()> {
    match sqlx::migrate!("../migrations").run(db).await {
        Err(MigrateError::VersionMissing(version)) => {
            bail!(
                "it has schema version {version}, from a newer release of Creel; run that release"
            )
        }
        result => Ok(result?),
    }
}
