//! Copies the database while it is in use, and begins to carry on from a copy.
//!
//! A backup is an SQLite file, from either database. It carries the time that it was made, so however it is put back, the next start knows it for one.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use creel_common::time::Timestamp;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Connection, SqliteConnection};

use super::database::sqlite::{Sqlite, with_suffix};
use super::database::{Database, Dialect, sql};
use super::{Store, copy};

/// A restore takes a backup to be this much older than it is.
const SPARE_SECONDS: u64 = 1000;
/// It skips an epoch for each second of that age. No resource manager can have used so many since, and
/// a later restore of the same backup skips more. YARN's container IDs have room for only 16 million,
/// so beyond this many, which is three days' worth, the count goes round.
const EPOCHS_IN_A_ROUND: u64 = 1 << 18;
/// A backup must not be what fills the disk.
const SPARE_BYTES: u64 = 16 << 20;

/// A file that is removed when this is dropped.
pub(super) struct Draft(pub PathBuf);

impl Draft {
    /// In place of any that a crash left.
    fn beside(database: &Path, extension: &str) -> Result<(Self, File)> {
        let draft = Self(database.with_added_extension(extension));
        draft.remove();
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(true).mode(0o600);
        let file = options.open(&draft.0)?;
        Ok((draft, file))
    }

    /// A plain copy of a database has its last commits in a log beside it.
    pub fn copy_of(source: &Path, database: &Path, extension: &str) -> Result<Self> {
        let (draft, mut file) = Self::beside(database, extension)?;
        std::io::copy(&mut File::open(source)?, &mut file)?;
        let log = with_suffix(source, "-wal");
        if log.exists() {
            fs::copy(log, with_suffix(&draft.0, "-wal"))?;
        }
        Ok(draft)
    }

    fn remove(&self) {
        for suffix in ["", "-wal", "-shm", "-journal"] {
            let _ = fs::remove_file(with_suffix(&self.0, suffix));
        }
    }

    pub async fn connect(&self) -> Result<SqliteConnection> {
        let options = SqliteConnectOptions::new().filename(&self.0).disable_statement_logging();
        Ok(options.connect().await?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.remove();
    }
}

impl Store {
    /// A consistent copy, which has no name on the disk. Only one may be made at a time.
    pub async fn backup(&self, now: Timestamp) -> Result<File> {
        let size = match self.dialect() {
            Dialect::Sqlite => Dialect::Sqlite.select(
                "(page_count - freelist_count) * page_size",
                "FROM pragma_page_count, pragma_freelist_count, pragma_page_size",
            ),
            // The copy passes through SQLite's log.
            Dialect::Postgres => {
                Dialect::Postgres.select("2 * pg_database_size(current_database())", "")
            }
        };
        let [size]: [u64; 1] = self.reader().await?.one(size).await?;
        let disk = nix::sys::statvfs::statvfs(self.path.parent().unwrap_or(&self.path))?;
        let (needed, free) = (size + SPARE_BYTES, disk.blocks_available() * disk.fragment_size());
        ensure!(
            free >= needed,
            "it needs {} MiB in the data directory, where {} MiB are free",
            needed >> 20,
            free >> 20
        );

        let (draft, file) = Draft::beside(&self.path, "backup")?;
        if let Database::Sqlite(_) = *self.database {
            let path = draft.0.to_str().context("the data directory's path must be UTF-8")?;
            self.reader().await?.execute(sql("VACUUM INTO ?").bind(path)).await?;
        } else {
            self.copy_into(&draft.0).await?;
        }
        let mut copy = draft.connect().await?;
        let mark = sqlx::query("UPDATE cluster SET backed_up_at = ?").bind(now.0.cast_signed());
        mark.execute(&mut copy).await?;
        copy.close().await?;
        Ok(file)
    }

    async fn copy_into(&self, path: &Path) -> Result<()> {
        let target = Database::Sqlite(Sqlite::open(path).await?);
        let copied = async {
            let mut writer = target.writer(0).await;
            let (mut from, mut to) = (self.database.snapshot().await?, writer.begin().await?);
            copy::copy(&copy::tables(&mut to).await?, &mut from, &mut to).await?;
            to.commit().await
        };
        let copied = copied.await;
        if let Database::Sqlite(target) = target {
            target.close().await?;
        }
        copied
    }

    /// If this is a backup, skips the epochs that may have been used since, and suspends the tokens
    /// that may have been revoked. Returns when it was made, and for how many seconds the cluster may have gone on.
    pub async fn begin_restore(&self, now: Timestamp) -> Result<Option<(Timestamp, u64)>> {
        self.notice_rewind().await?;
        let made: Option<u64> = self.of_cluster("backed_up_at").await?;
        let Some(made) = made.map(Timestamp) else {
            return Ok(None);
        };
        let seconds = SPARE_SECONDS + now.since(made).duration().as_secs();
        let round = if seconds < EPOCHS_IN_A_ROUND { 0 } else { EPOCHS_IN_A_ROUND };
        let skipped = (round + seconds % EPOCHS_IN_A_ROUND).cast_signed();
        let mut writer = self.writer().await;
        let mut db = writer.take_over().await?;
        db.execute(sql("UPDATE cluster SET epoch = epoch + ?").bind(skipped)).await?;
        let suspend = "UPDATE tokens SET suspended_at = ? WHERE revoked_at IS NULL \
            AND suspended_at IS NULL AND (SELECT tokens_are_current FROM cluster) = 0";
        db.execute(sql(suspend).bind(now.0.cast_signed())).await?;
        db.commit().await?;
        // So that the next restore falls in another second.
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok(Some((made, seconds)))
    }
}
