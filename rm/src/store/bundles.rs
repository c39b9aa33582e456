//! Tables that hold many records to a row, one on each line. `0008_schema.sql` says why.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use anyhow::{Context, Result, ensure};
use creel_common::ids::AppId;
use futures_util::TryStreamExt;
use serde::Serialize;

use super::database::{Db, Statement, sql};
use super::tables::{insert, push_in};

/// A bundle is closed at this size, since finding one record means reading all of it.
const FULL_BYTES: usize = 32 << 10;
const BUNDLES_PER_QUERY: usize = 1024;

/// A record that is stored as a line.
pub trait Bundled: Sized {
    const TABLE: &str;

    fn app(&self) -> AppId;
    /// It rises with each record of an application.
    fn key(&self) -> u64;
    /// A JSON array that starts with the key.
    fn line(&self) -> impl Serialize;
    fn parse(line: &str, app: AppId) -> Result<Self>;
}

#[derive(Default)]
struct Bundle {
    last: u64,
    lines: Vec<u8>,
}

pub async fn append<R: Bundled>(db: &mut Db<'_>, records: &[R]) -> Result<()> {
    let mut open: BTreeMap<u32, Bundle> = BTreeMap::new();
    let mut rows = Vec::new();
    for record in records {
        let (app, key) = (record.app().number, record.key());
        let Bundle { last, lines } = open.entry(app).or_default();
        ensure!(key > *last, "{} cannot have {key} after {last}", R::TABLE);
        if lines.len() >= FULL_BYTES {
            rows.push((app, *last, String::from_utf8(std::mem::take(lines))?));
        } else if !lines.is_empty() {
            lines.push(b'\n');
        }
        *last = key;
        serde_json::to_writer(lines, &record.line())?;
    }
    for (app, Bundle { last, lines }) in open {
        rows.push((app, last, String::from_utf8(lines)?));
    }
    let values = |(app, last, lines): (u32, u64, String)| {
        [app.into(), last.cast_signed().into(), lines.into()]
    };
    insert(db, R::TABLE, &["app", "last", "lines"], "", rows.into_iter(), values).await
}

/// Adds a record whose key may be below others', by splitting the bundle that it falls in.
pub async fn insert_late<R: Bundled>(db: &mut Db<'_>, record: &R) -> Result<()> {
    let (app, key) = (record.app(), record.key());
    let mut lines = serde_json::to_string(&record.line())?;
    if let Some(last) = bundle_ends::<R>(db, app, key, 1).await?.pop() {
        let (mut before, mut after) = (Vec::new(), Vec::new());
        let mut query = select::<R>(app);
        query.push(" AND last = ").push_bind(last.cast_signed());
        scan::<R>(db, query, |other, line| {
            ensure!(other != key, "it has the key {key} of another");
            (if other < key { &mut before } else { &mut after }).push(line.to_owned());
            Ok(ControlFlow::Continue(()))
        })
        .await?;
        let update = sql(format!("UPDATE {} SET lines = ? WHERE app = ? AND last = ?", R::TABLE));
        db.execute(update.bind(after.join("\n")).bind(app.number).bind(last.cast_signed())).await?;
        before.push(lines);
        lines = before.join("\n");
    }
    let values = |lines: String| [app.number.into(), key.cast_signed().into(), lines.into()];
    insert(db, R::TABLE, &["app", "last", "lines"], "", [lines].into_iter(), values).await
}

/// An application's records that have `keys`, which ascend.
pub async fn read_at<R: Bundled>(db: &mut Db<'_>, app: AppId, keys: &[u64]) -> Result<Vec<R>> {
    let mut records = Vec::with_capacity(keys.len());
    let mut rest = keys;
    while let [first, ..] = rest {
        let mut ends = bundle_ends::<R>(db, app, *first, rest.len().min(BUNDLES_PER_QUERY)).await?;
        if ends.is_empty() {
            break;
        }
        let mut wanted = rest;
        ends.retain(|end| {
            let within = rest.partition_point(|key| key <= end);
            rest = &rest[within..];
            within > 0
        });
        let mut query = select::<R>(app);
        push_in(query.push(" AND "), db.dialect(), "last", &ends);
        scan::<R>(db, query, |key, line| {
            while let [passed, later @ ..] = wanted
                && *passed < key
            {
                wanted = later;
            }
            if wanted.first() == Some(&key) {
                records.push(R::parse(line, app)?);
            }
            Ok(ControlFlow::Continue(()))
        })
        .await?;
    }
    Ok(records)
}

/// An application's records whose keys are above `after`.
pub async fn read_after<R: Bundled>(db: &mut Db<'_>, app: AppId, after: u64) -> Result<Vec<R>> {
    search(db, app, Search { after, ..Search::ALL }, |_| true).await
}

/// The records of the next `count` bundles, with their last key if there may be more.
pub async fn read_bundles<R: Bundled>(
    db: &mut Db<'_>,
    app: AppId,
    after: u64,
    count: usize,
) -> Result<(Vec<R>, Option<u64>)> {
    let (ends, mut records) = (bundle_ends::<R>(db, app, after + 1, count).await?, Vec::new());
    let mut query = select::<R>(app);
    push_in(query.push(" AND "), db.dialect(), "last", &ends);
    if !ends.is_empty() {
        scan::<R>(db, query, |_, line| {
            records.push(R::parse(line, app)?);
            Ok(ControlFlow::Continue(()))
        })
        .await?;
    }
    Ok((records, ends.get(count - 1).copied()))
}

#[derive(Clone, Copy)]
pub struct Search<'a> {
    pub after: u64,
    /// Text that every wanted line has. It spares parsing the others.
    pub clue: Option<&'a str>,
    /// A test that every wanted line passes, and that is quicker than parsing it.
    pub sieve: &'a (dyn Fn(&str) -> bool + Sync),
    pub limit: usize,
}

impl Search<'_> {
    pub const ALL: Self = Self { after: 0, clue: None, sieve: &|_| true, limit: usize::MAX };
}

/// The first of an application's records that are wanted.
pub async fn search<R: Bundled>(
    db: &mut Db<'_>,
    app: AppId,
    Search { after, clue, sieve, limit }: Search<'_>,
    is_wanted: impl Fn(&R) -> bool,
) -> Result<Vec<R>> {
    let mut query = select::<R>(app);
    query.push(" AND last > ").push_bind(i64::try_from(after).unwrap_or(i64::MAX));
    if let Some(clue) = clue {
        query.push(" AND ").push_with(db.dialect().position("lines", "?"), clue).push(" > 0");
    }
    let mut records = Vec::new();
    scan::<R>(db, query, |key, line| {
        let may_be_wanted = || clue.is_none_or(|clue| line.contains(clue)) && sieve(line);
        if records.len() < limit && key > after && may_be_wanted() {
            records.extend(Some(R::parse(line, app)?).filter(&is_wanted));
        }
        Ok(if records.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    })
    .await?;
    Ok(records)
}

/// The last keys of `count` bundles, from the one that would have `key`.
async fn bundle_ends<R: Bundled>(
    db: &mut Db<'_>,
    app: AppId,
    key: u64,
    count: usize,
) -> Result<Vec<u64>> {
    let mut query = sql(format!(
        "SELECT {} FROM (SELECT last FROM {} WHERE app = ",
        db.dialect().aggregate("last ORDER BY last"),
        R::TABLE
    ));
    query.push_bind(app.number).push(" AND last >= ");
    query.push_bind(i64::try_from(key).unwrap_or(i64::MAX));
    query.push(" ORDER BY last LIMIT ").push_bind(count as i64).push(") AS ends");
    db.one(query).await
}

fn select<R: Bundled>(app: AppId) -> Statement {
    let mut query = sql(format!("SELECT lines FROM {} WHERE app = ", R::TABLE));
    query.push_bind(app.number);
    query
}

/// Shows `visit` each line of the selected bundles, in order and with its key.
async fn scan<R: Bundled>(
    db: &mut Db<'_>,
    mut query: Statement,
    mut visit: impl FnMut(u64, &str) -> Result<ControlFlow<()>>,
) -> Result<()> {
    query.push(" ORDER BY last");
    let mut bundles = db.texts(query);
    while let Some(bundle) = bundles.try_next().await? {
        for line in bundle.get()?.split('\n') {
            let next = key_of(line).context("it has no key").and_then(|key| visit(key, line));
            if next.with_context(|| format!("a record in {} is damaged", R::TABLE))?.is_break() {
                return Ok(());
            }
        }
        // A long search takes turns with other calls.
        tokio::task::consume_budget().await;
    }
    Ok(())
}

fn key_of(line: &str) -> Option<u64> {
    let items = line.strip_prefix('[')?;
    items[..items.bytes().position(|byte| byte == b',')?].parse().ok()
}
