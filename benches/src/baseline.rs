//! What the disk and SQLite can do with no scheduler, no HTTP and no index.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use rusqlite::Connection;

const COMMITS: i64 = 500;
const CONTAINERS_PER_COMMIT: i64 = 1000;

/// Appends a grant row and a completion row for each container, as durably as Creel does.
pub fn containers_per_second(path: &Path) -> Result<f64> {
    let db = Connection::open(path)?;
    db.execute_batch(
        "PRAGMA journal_mode = WAL;
         PRAGMA synchronous = FULL;
         CREATE TABLE granted (container, app, request, node, memory, cpu, at);
         CREATE TABLE completed (container, exit_code, at);",
    )?;
    let mut grant = db.prepare("INSERT INTO granted VALUES (?, ?, ?, ?, ?, ?, ?)")?;
    let mut completion = db.prepare("INSERT INTO completed VALUES (?, ?, ?)")?;
    let start = Instant::now();
    for commit in 0..COMMITS {
        let transaction = db.unchecked_transaction()?;
        for container in commit * CONTAINERS_PER_COMMIT..(commit + 1) * CONTAINERS_PER_COMMIT {
            let at = 1_700_000_000_000 + container;
            grant.execute([
                container,
                container % 100,
                container / 100,
                container % 10_000,
                1024,
                1,
                at,
            ])?;
            completion.execute([container, -100, at])?;
        }
        transaction.commit()?;
    }
    Ok((COMMITS * CONTAINERS_PER_COMMIT) as f64 / start.elapsed().as_secs_f64())
}
