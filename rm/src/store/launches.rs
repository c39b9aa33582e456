//! Launch specs, whose lists of files are stored as parts.

use std::sync::Arc;

use anyhow::Result;
use creel_common::ids::AppId;
use creel_scheduler::LaunchRecord;

use super::database::Db;
use super::parts::{PartReader, PartWriter};
use super::rows::LaunchRow;
use super::tables::write;

pub async fn write_launches(
    db: &mut Db<'_>,
    writer: &mut PartWriter<'_>,
    launches: &[LaunchRecord],
) -> Result<()> {
    let row = |launch: &LaunchRecord| {
        let (app, files) = (launch.container.app, &launch.spec.files);
        let digest =
            files.first().and_then(|_| writer.once(app, files, |it| Some(it.add(app, files))));
        LaunchRow::new(launch, digest)
    };
    let rows = Vec::from_iter(launches.iter().map(row));
    write(db, rows.into_iter()).await
}

/// The records with their files' inline content, which only launching needs.
pub async fn with_content(
    db: &mut Db<'_>,
    app: AppId,
    rows: Vec<LaunchRow>,
) -> Result<Vec<LaunchRecord>> {
    let digests = rows.iter().filter_map(|row| row.files.as_deref()).collect();
    let mut reader = PartReader::read(db, app, digests).await?;
    let whole = |mut row: LaunchRow| {
        let digest = row.files.take();
        let mut record = row.record(app)?;
        if let Some(digest) = digest {
            Arc::make_mut(&mut record.spec).files = reader.get(&digest)?;
        }
        Ok(record)
    };
    rows.into_iter().map(whole).collect()
}
