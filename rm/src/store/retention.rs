//! Removes finished applications: each vanishes at once, and its rows then go a few at a time.

use anyhow::Result;
use creel_common::time::Timestamp;
use sqlx::{AssertSqlSafe, Connection};

use super::Store;

/// These keep each commit short, since scheduling waits for it.
const APPS_AT_ONCE: i64 = 100;
const ROWS_AT_ONCE: u64 = 2000;
/// A bundle takes as long to delete as about this many rows.
const BUNDLE_WEIGHT: u64 = 16;

/// Every table that has an application's rows, but `apps`, with a column that tells them apart.
pub(super) const TABLES: [(&str, &str); 12] = [
    ("cursors", "app"),
    ("checkpoints", "app"),
    ("requests", "last"),
    ("grants", "last"),
    ("launches", "container"),
    ("file_lists", "digest"),
    ("starts", "container"),
    ("stops", "container"),
    ("completions", "last"),
    ("gangs", "container"),
    ("notices", "event"),
    ("node_updates", "event"),
];

impl Store {
    /// Removes the settled applications that ended before `cutoff`, or are not among the last `most` to end. Returns how many.
    pub async fn remove_old_apps(&self, cutoff: Timestamp, most: u32) -> Result<usize> {
        let last_surplus: Option<(i64, i64)> =
            sqlx::query_as("SELECT finished_at, app FROM apps WHERE settled = 1 ORDER BY finished_at DESC, app DESC LIMIT 1 OFFSET ?")
                .bind(most)
                .fetch_optional(&self.readers)
                .await?;
        let (time, app) = last_surplus.unwrap_or_default().max((cutoff.0.cast_signed(), 0));
        let mut removed = 0;
        loop {
            let old: Vec<u32> = sqlx::query_scalar(
                "SELECT app FROM apps WHERE settled = 1 AND (finished_at, app) <= (?, ?) LIMIT ?",
            )
            .bind(time)
            .bind(app)
            .bind(APPS_AT_ONCE)
            .fetch_all(&self.readers)
            .await?;
            self.begin_removal(&old).await?;
            // Also those that a crash left half done.
            for app in
                sqlx::query_scalar("SELECT app FROM removals").fetch_all(&self.readers).await?
            {
                while !self.delete_some_rows(app).await? {}
            }
            if old.is_empty() {
                return Ok(removed);
            }
            removed += old.len();
        }
    }

    async fn begin_removal(&self, apps: &[u32]) -> Result<()> {
        let mut writer = self.writer.lock().await;
        let mut transaction = writer.begin_with("BEGIN IMMEDIATE").await?;
        for app in apps {
            for statement in [
                "DELETE FROM apps WHERE app = ?",
                "INSERT INTO removals VALUES (?)",
                "UPDATE cluster SET last_removed_app = max(last_removed_app, ?)",
            ] {
                sqlx::query(statement).bind(app).execute(&mut *transaction).await?;
            }
        }
        Ok(transaction.commit().await?)
    }

    /// True once none is left.
    async fn delete_some_rows(&self, app: u32) -> Result<bool> {
        let mut writer = self.writer.lock().await;
        let mut transaction = writer.begin_with("BEGIN IMMEDIATE").await?;
        let mut budget = ROWS_AT_ONCE;
        for (table, key) in TABLES.into_iter().chain([("removals", "app")]) {
            let statement = format!(
                "DELETE FROM {table} WHERE app = ?1 AND {key} IN (SELECT {key} FROM {table} WHERE app = ?1 LIMIT ?2)"
            );
            let weight = if key == "last" { BUNDLE_WEIGHT } else { 1 };
            let most = budget.div_ceil(weight).cast_signed();
            let deleted = sqlx::query(AssertSqlSafe(statement)).bind(app).bind(most);
            let deleted = deleted.execute(&mut *transaction).await?.rows_affected();
            budget = budget.saturating_sub(deleted * weight);
        }
        transaction.commit().await?;
        Ok(budget > 0)
    }
}
