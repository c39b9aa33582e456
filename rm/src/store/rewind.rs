//! Notices that PostgreSQL has been taken back in time, as by a replica that lacked some commits.
//!
//! Only a resource manager that has seen the later state can tell. It marks the database as a backup,
//! so that whoever leads next carries on as after a restore.

use anyhow::{Result, bail};

use super::Store;
use super::database::{Db, Dialect, sql};

/// How far the database is known to have got.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Progress {
    epoch: u32,
    commits: i64,
}

/// When the cluster was last seen to be at work, as an expression on `cluster`.
pub(super) const LAST_ACTIVE: &str =
    "coalesce((SELECT at FROM events ORDER BY last DESC LIMIT 1), epoch_started_at)";

impl Store {
    pub(super) async fn read_progress(&self, db: &mut Db<'_>) -> Result<Progress> {
        let (epoch, commits) =
            db.one(self.dialect().select("epoch, commits", "FROM cluster")).await?;
        Ok(Progress { epoch, commits })
    }

    /// For a standby, which would otherwise know nothing of what has been lost.
    pub async fn follow_progress(&self) -> Result<()> {
        self.read_progress(&mut self.reader().await?).await.map(|it| self.note_progress(it))
    }

    pub(super) fn note_progress(&self, seen: Progress) {
        let mut known = self.progress.lock();
        *known = seen.max(*known);
    }

    /// Counts the commit that `db` is to be. Returns the progress that there will then have been.
    pub(super) async fn count_commit<'a>(&self, mut db: Db<'a>) -> Result<(Db<'a>, Progress)> {
        let known = *self.progress.lock();
        if self.dialect() == Dialect::Sqlite {
            return Ok((db, known));
        }
        let count = sql("UPDATE cluster SET commits = commits + 1 WHERE commits >= ?");
        if db.execute(count.bind(known.commits)).await? == 0 {
            self.mark_if_behind(db).await?;
            bail!("the database has been taken back in time, and is now treated as a backup");
        }
        Ok((db, Progress { commits: known.commits + 1, ..known }))
    }

    /// For a resource manager that is about to lead.
    pub(super) async fn notice_rewind(&self) -> Result<()> {
        if self.dialect() == Dialect::Sqlite || *self.progress.lock() == Progress::default() {
            return Ok(());
        }
        self.mark_if_behind(self.writer().await.take_over().await?).await
    }

    /// `db` may have migrated the schema, which is kept only along with a new epoch.
    async fn mark_if_behind(&self, mut db: Db<'_>) -> Result<()> {
        let known = *self.progress.lock();
        if self.read_progress(&mut db).await? >= known {
            return db.roll_back().await;
        }
        let when = format!("coalesce(backed_up_at, {LAST_ACTIVE})");
        db.execute(sql(format!("UPDATE cluster SET epoch = epoch + 1, backed_up_at = {when}")))
            .await?;
        db.commit().await
    }
}
