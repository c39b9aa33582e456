//! Launch specs, whose lists of files are stored apart, once for each application.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use anyhow::Result;
use creel_common::credentials::fingerprint;
use creel_common::ids::AppId;
use creel_common::launch::FileSpec;
use creel_scheduler::LaunchRecord;

use super::database::{Db, sql};
use super::documents::to_json;
use super::rows::LaunchRow;
use super::tables::write;

pub async fn write_launches(db: &mut Db<'_>, launches: &[LaunchRecord]) -> Result<()> {
    // By address, since the scheduler has an application's equal lists share their memory.
    let mut digests: HashMap<(AppId, usize), String> = HashMap::new();
    let mut rows = Vec::with_capacity(launches.len());
    for launch in launches {
        let (app, files) = (launch.container.app, &launch.spec.files);
        let digest = match digests.entry((app, files.as_ptr().addr())) {
            _ if files.is_empty() => None,
            Entry::Occupied(known) => Some(known.get().clone()),
            Entry::Vacant(new) => {
                let json = to_json(files);
                let digest = new.insert(fingerprint(json.as_bytes())).clone();
                let insert = sql("INSERT INTO file_lists VALUES (?, ?, ?) ON CONFLICT DO NOTHING");
                db.execute(insert.bind(app.number).bind(&*digest).bind(json)).await?;
                Some(digest)
            }
        };
        rows.push(LaunchRow::new(launch, digest));
    }
    write(db, rows.into_iter()).await
}

/// The records with their files' inline content, which only launching needs.
pub async fn with_content(
    db: &mut Db<'_>,
    app: AppId,
    rows: Vec<LaunchRow>,
) -> Result<Vec<LaunchRecord>> {
    let mut lists: HashMap<String, Arc<[FileSpec]>> = HashMap::new();
    let mut records = Vec::with_capacity(rows.len());
    for mut row in rows {
        let digest = row.files.take();
        let mut record = row.record(app)?;
        if let Some(digest) = digest {
            if !lists.contains_key(&digest) {
                let query = sql("SELECT files FROM file_lists WHERE app = ? AND digest = ?");
                lists.insert(digest.clone(), db.one(query.bind(app.number).bind(&*digest)).await?);
            }
            Arc::make_mut(&mut record.spec).files = lists[&digest].clone();
        }
        records.push(record);
    }
    Ok(records)
}
