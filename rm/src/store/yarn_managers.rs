//! The resource managers that speak YARN's RPC. Each notes itself, even as a standby.

use anyhow::Result;
use creel_common::time::Timestamp;
use creel_common::wire::YarnManager;

use super::Store;
use super::database::sql;

impl Store {
    pub async fn note_yarn_manager(&self, url: &str, port: u16, now: Timestamp) -> Result<()> {
        let note = "INSERT INTO yarn_managers VALUES (?, ?, ?) ON CONFLICT (url) \
            DO UPDATE SET port = excluded.port, seen_at = excluded.seen_at";
        self.execute_unfenced(sql(note).bind(url).bind(i64::from(port)).bind(now.0.cast_signed()))
            .await
    }

    pub async fn yarn_managers(&self, seen_since: Timestamp) -> Result<Vec<YarnManager>> {
        let query = self
            .dialect()
            .select("url, port", "FROM yarn_managers WHERE seen_at >= ? ORDER BY url");
        let rows = self.reader().await?.all(query.bind(seen_since.0.cast_signed())).await?;
        Ok(rows.into_iter().map(|(url, port)| YarnManager { url, port }).collect())
    }
}
