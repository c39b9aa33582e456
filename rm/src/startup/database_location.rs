//! Which database a data directory's cluster is in, and moving it to another.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use creel_common::server::{DataDir, write_private};

use crate::engine::Clock;
use crate::store::{self, DatabaseUrl, Replacing, RestoreReport, Store};

pub const DATABASE_FILE: &str = "creel.db";
/// It has a fingerprint of the cluster's key. With it, a start that lacks the URL or has a wrong one
/// is refused, where it would bring up an old or an empty cluster.
const POSTGRES_MARK: &str = "on-postgresql";

pub async fn open_store(data_dir: &Path, url: Option<&DatabaseUrl>) -> Result<Store> {
    let (file, marked) = (data_dir.join(DATABASE_FILE), data_dir.join(POSTGRES_MARK));
    ensure!(
        url.is_some() || !marked.exists(),
        "this cluster is in PostgreSQL, as {} says; give --database-url",
        marked.display()
    );
    ensure!(
        url.is_none() || marked.exists() || !file.exists(),
        "this cluster is in {}; move it with `creel admin move-database`, or give another --data-dir",
        file.display()
    );
    let store = Store::open(&file, url).await?;
    if let Some(url) = url {
        let cluster = store.signing_key().await?.fingerprint();
        if !marked.exists() {
            write_private(&marked, &cluster)?;
        }
        ensure!(
            fs::read_to_string(&marked)?.trim() == cluster,
            "the database {url} does not have the cluster that {} belongs to; give that one's URL, or another --data-dir",
            data_dir.display()
        );
    }
    Ok(store)
}

/// Copies the SQLite database of a resource manager that is not running. Returns the number of rows.
pub async fn move_database(data_dir: &Path, url: &DatabaseUrl) -> Result<u64> {
    let file = data_dir.join(DATABASE_FILE);
    ensure!(file.exists(), "there is no {} to move", file.display());
    let _unused = DataDir::open(data_dir)?;
    ensure!(
        !data_dir.join(POSTGRES_MARK).exists(),
        "this cluster is in PostgreSQL already, and {} is out of date",
        file.display()
    );
    let from = Store::open(&file, None).await?;
    let rows = from.move_to(url).await?;
    write_private(&data_dir.join(POSTGRES_MARK), &from.signing_key().await?.fingerprint())?;
    Ok(rows)
}

/// Makes `backup` the database of a resource manager that is not running.
pub async fn restore(
    backup: &Path,
    data_dir: &Path,
    may_replace: bool,
    discards_active: bool,
) -> Result<RestoreReport> {
    let data_dir = DataDir::open(data_dir)?;
    let [database, marked] = [DATABASE_FILE, POSTGRES_MARK].map(|name| data_dir.path().join(name));
    ensure!(
        may_replace || !marked.exists(),
        "this cluster is in PostgreSQL; --force takes it back to SQLite"
    );
    ensure!(
        may_replace || !database.exists(),
        "{} exists; --force moves it aside",
        database.display()
    );
    let replacing = Replacing { is_outdated: marked.exists(), discards_active };
    let restored = store::restore(backup, &database, replacing, Clock::start().now()).await;
    let report = restored.with_context(|| format!("cannot restore {}", backup.display()))?;
    if marked.exists() {
        fs::remove_file(marked)?;
    }
    Ok(report)
}
