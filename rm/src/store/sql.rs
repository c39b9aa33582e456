//! Writes and reads rows many at a time, since a statement costs far more than a row.

use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use creel_common::ids::AppId;
use serde::de::DeserializeOwned;
use sqlx::query_builder::Separated;
use sqlx::{QueryBuilder, Sqlite, SqliteConnection};

/// Well within SQLite's limit of 32,766 values to a statement.
const MOST_ROWS_PER_INSERT: usize = 256;

pub type Values<'a> = Separated<'a, Sqlite, &'static str>;

/// A table's row. It is read as a JSON array of its columns.
pub trait Row: DeserializeOwned {
    const TABLE: &str;
    const COLUMNS: &[&str];
    const KIND: Kind;

    fn bind(self, values: &mut Values<'_>);
}

pub enum Kind {
    /// A new row replaces the one with the same first column.
    Replaced,
    /// Keyed by application and then by its second column. A chunk of this many rows stays
    /// below SQLite's limit of 10^9 bytes to a value, however large callers make them.
    Appended { chunk_rows: usize },
}

/// Declares a [`Row`] whose fields are its table's columns.
macro_rules! row {
    ($name:ident in $table:literal, $kind:expr, { $($column:ident: $type:ty,)+ }) => {
        #[derive(serde::Deserialize)]
        pub struct $name {
            $(pub $column: $type,)+
        }

        impl $crate::store::sql::Row for $name {
            const TABLE: &str = $table;
            const COLUMNS: &[&str] = &[$(stringify!($column)),+];
            const KIND: $crate::store::sql::Kind = $kind;

            fn bind(self, values: &mut $crate::store::sql::Values<'_>) {
                $(values.push_bind(self.$column);)+
            }
        }
    };
}
pub(super) use row;

pub async fn write<R: Row>(
    db: &mut SqliteConnection,
    rows: impl ExactSizeIterator<Item = R>,
) -> Result<()> {
    let ending = match (R::KIND, R::COLUMNS) {
        (Kind::Replaced, [key, others @ ..]) if rows.len() > 0 => {
            let changes: Vec<String> =
                others.iter().map(|column| format!("{column} = excluded.{column}")).collect();
            format!(" ON CONFLICT ({key}) DO UPDATE SET {}", changes.join(", "))
        }
        _ => String::new(),
    };
    insert(db, R::TABLE, R::COLUMNS, &ending, rows, |values, row| row.bind(values)).await
}

pub async fn insert<R>(
    db: &mut SqliteConnection,
    table: &str,
    columns: &[&str],
    ending: &str,
    mut rows: impl ExactSizeIterator<Item = R>,
    bind: impl Fn(&mut Values<'_>, R),
) -> Result<()> {
    while rows.len() > 0 {
        // Powers of two, so that there are few distinct statements and each stays prepared.
        let count = 1 << rows.len().min(MOST_ROWS_PER_INSERT).ilog2();
        // A failure ends the transaction, so SQLite need not copy pages to undo one statement.
        let mut insert =
            QueryBuilder::new(format!("INSERT OR FAIL INTO {table} ({}) ", columns.join(", ")));
        insert.push_values(rows.by_ref().take(count), |mut values, row| bind(&mut values, row));
        let inserted = insert.push(ending).build().execute(&mut *db).await;
        inserted.with_context(|| format!("cannot write to {table}"))?;
    }
    Ok(())
}

/// The start of a query for [`read`], to which the caller adds its conditions.
pub fn select<R: Row>() -> QueryBuilder<Sqlite> {
    QueryBuilder::new(format!("SELECT json_array({}) FROM {} ", R::COLUMNS.join(", "), R::TABLE))
}

/// Reads rows one by one, for queries that have few.
pub async fn read<R: Row>(
    db: &mut SqliteConnection,
    mut query: QueryBuilder<Sqlite>,
) -> Result<Vec<R>> {
    let rows: Vec<String> = query.build_query_scalar().fetch_all(db).await?;
    rows.iter().map(|row| decode::<R, R>(row)).collect()
}

/// The rows of a [`Kind::Replaced`] table that have these keys.
pub async fn read_keyed<R: Row>(
    db: &mut SqliteConnection,
    keys: impl IntoIterator<Item = u32>,
) -> Result<Vec<R>> {
    let mut query = select::<R>();
    query.push(format_args!("WHERE {}", R::COLUMNS[0]));
    push_in(&mut query, &keys.into_iter().map(u64::from).collect::<Vec<_>>());
    read(db, query).await
}

pub fn push_in(query: &mut QueryBuilder<Sqlite>, keys: &[u64]) {
    query
        .push(" IN (SELECT value FROM json_each(")
        .push_bind(serde_json::Value::from(keys).to_string())
        .push("))");
}

/// An application's rows of a [`Kind::Appended`] table, for `keys`, which ascend.
pub async fn read_appended<R: Row>(
    db: &mut SqliteConnection,
    app: AppId,
    keys: &[u64],
) -> Result<Vec<R>> {
    let Kind::Appended { chunk_rows } = R::KIND else {
        unreachable!("{} is not appended to", R::TABLE)
    };
    let mut rows = Vec::new();
    let mut rest = keys;
    while let [first, ..] = rest {
        // Most containers have no row in most tables, so whole stretches of keys can be skipped.
        let Some(present) = key_range::<R>(db, app, *first).await? else { break };
        rest = &rest[rest.partition_point(|key| key < present.start())..];
        let (chunk, after) = rest.split_at(chunk_rows.min(rest.len()));
        let mut query = QueryBuilder::new(format!(
            "SELECT json_group_array(json_array({})) FROM {} WHERE app = ",
            R::COLUMNS.join(", "),
            R::TABLE
        ));
        query.push_bind(app.number).push(format_args!(" AND {}", R::COLUMNS[1]));
        push_in(&mut query, chunk);
        let json: String = query.build_query_scalar().fetch_one(&mut *db).await?;
        rows.extend(decode::<R, Vec<R>>(&json)?);
        rest = after;
    }
    Ok(rows)
}

/// The lowest and the highest key, from `least` up, that an application has in a table.
pub async fn key_range<R: Row>(
    db: &mut SqliteConnection,
    app: AppId,
    least: u64,
) -> Result<Option<RangeInclusive<u64>>> {
    let (table, key) = (R::TABLE, R::COLUMNS[1]);
    let end = |which: &str| {
        format!("(SELECT {which}({key}) FROM {table} WHERE app = ?1 AND {key} >= ?2)")
    };
    let query =
        sqlx::query_as(sqlx::AssertSqlSafe(format!("SELECT {}, {}", end("min"), end("max"))));
    let (first, last): (Option<i64>, Option<i64>) =
        query.bind(app.number).bind(least.cast_signed()).fetch_one(db).await?;
    Ok(first.zip(last).map(|(first, last)| first.cast_unsigned()..=last.cast_unsigned()))
}

fn decode<R: Row, T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).with_context(|| format!("a row of {} is damaged", R::TABLE))
}
