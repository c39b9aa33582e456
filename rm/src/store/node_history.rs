//! What nodes were before each change.

use anyhow::Result;
use creel_common::time::Timestamp;
use creel_scheduler::PastNode;

use super::Store;
use super::database::{Db, sql};
use super::documents::{from_json, to_json};

/// A node whose labels change all the time must not fill the disk.
const MOST_BYTES: i64 = 128 << 20;

pub(super) async fn append(db: &mut Db<'_>, changes: &[PastNode], at: Timestamp) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let changes = to_json(&changes);
    let insert =
        sql("INSERT INTO node_history SELECT coalesce(max(bytes), 0) + ?, ?, ? FROM node_history");
    db.execute(insert.bind(changes.len() as i64).bind(at.0.cast_signed()).bind(changes)).await?;
    let surplus =
        "DELETE FROM node_history WHERE bytes < (SELECT max(bytes) FROM node_history) - ?";
    db.execute(sql(surplus).bind(MOST_BYTES)).await.map(drop)
}

/// In order.
pub(super) async fn read_since(db: &mut Db<'_>, time: Timestamp) -> Result<Vec<PastNode>> {
    let query = db.dialect().select("changes", "FROM node_history WHERE at >= ? ORDER BY bytes");
    let mut all = Vec::new();
    for [changes] in db.all::<[String; 1]>(query.bind(time.0.cast_signed())).await? {
        all.append(&mut from_json(&changes)?);
    }
    Ok(all)
}

impl Store {
    pub async fn remove_old_node_history(&self, cutoff: Timestamp, now: Timestamp) -> Result<()> {
        self.trim_log("node_history", "bytes", cutoff, now).await
    }
}
