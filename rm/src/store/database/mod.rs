//! The two databases behind one interface. Only backups need to know which it is.
//!
//! Every query gives one column of text, which is JSON unless it is a stored text itself.

mod dialect;
pub mod lease;
pub mod postgres;
mod servers;
pub mod sqlite;
mod statement;
mod tunnel;
mod url;

use std::ops::{Deref, DerefMut};

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use sqlx::SqlStr;
use sqlx::migrate::{Migrate, MigrateError, Migration, MigrationType, Migrator};
use sqlx::pool::PoolConnection;
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{Connection, Row, SqliteConnection, Transaction};
use tokio::sync::MutexGuard;

pub use dialect::Dialect;
pub use statement::{Statement, Value, sql};

use postgres::Postgres;
use sqlite::Sqlite;

pub const READERS: u32 = 4;
/// Each table has a statement for each power of two of rows.
const CACHED_STATEMENTS: usize = 256;

pub enum Database {
    Sqlite(Sqlite),
    Postgres(Postgres),
}

/// A connection that is in use. Dropping it undoes any transaction.
pub enum Db<'a> {
    Sqlite(Held<'a, sqlx::Sqlite>),
    Postgres(Held<'a, sqlx::Postgres>),
}

pub enum Held<'a, D: sqlx::Database> {
    Plain(PoolConnection<D>),
    InTransaction(Transaction<'a, D>),
}

/// A turn at writing, for a resource manager in some epoch.
pub enum Writer<'a> {
    Sqlite(MutexGuard<'a, SqliteConnection>),
    Postgres(&'a Postgres, u32),
}

/// A row's one column.
pub enum Text {
    Sqlite(SqliteRow),
    Postgres(PgRow),
}

/// Trying again cannot help.
#[derive(Debug, thiserror::Error)]
#[error("it has schema version {0}, from a newer release of Creel; run that release")]
pub struct NewerSchema(i64);

/// Boxed, or every parked call would keep room for connecting to a database, which is up to 26 KiB.
type Connecting<'a, 'db> = BoxFuture<'a, Result<Db<'db>>>;

impl Database {
    pub fn dialect(&self) -> Dialect {
        match self {
            Self::Sqlite(_) => Dialect::Sqlite,
            Self::Postgres(_) => Dialect::Postgres,
        }
    }

    /// Readers never hold up the writer.
    pub fn reader(&self) -> Connecting<'_, 'static> {
        Box::pin(async move {
            Ok(match self {
                Self::Sqlite(it) => Db::Sqlite(Held::Plain(it.readers.acquire().await?)),
                Self::Postgres(it) => {
                    Db::Postgres(Held::Plain(it.servers.readers.acquire().await?))
                }
            })
        })
    }

    /// A reader whose queries all see the same commits.
    pub fn snapshot(&self) -> Connecting<'_, 'static> {
        Box::pin(async move {
            Ok(match self {
                Self::Sqlite(it) => Db::Sqlite(Held::InTransaction(it.readers.begin().await?)),
                Self::Postgres(it) => it.snapshot().await?,
            })
        })
    }

    pub async fn writer(&self, epoch: u32) -> Writer<'_> {
        match self {
            Self::Sqlite(it) => Writer::Sqlite(it.writer.lock().await),
            Self::Postgres(it) => Writer::Postgres(it, epoch),
        }
    }
}

impl Writer<'_> {
    /// It fails if a later epoch has begun. On SQLite, the lock on the file sees that none has.
    pub async fn begin(&mut self) -> Result<Db<'_>> {
        match self {
            Self::Sqlite(it) => {
                Ok(Db::Sqlite(Held::InTransaction(it.begin_with("BEGIN IMMEDIATE").await?)))
            }
            Self::Postgres(it, epoch) => Box::pin(it.begin_in(*epoch)).await,
        }
    }

    /// Begins a transaction whatever the epoch is, for the leader to begin its own.
    pub async fn take_over(&mut self) -> Result<Db<'_>> {
        match self {
            Self::Postgres(it, _) => it.take_over().await,
            _ => self.begin().await,
        }
    }
}

impl Db<'_> {
    pub fn dialect(&self) -> Dialect {
        match self {
            Self::Sqlite(_) => Dialect::Sqlite,
            Self::Postgres(_) => Dialect::Postgres,
        }
    }

    /// Returns how many rows it changed.
    pub async fn execute(&mut self, statement: Statement) -> Result<u64> {
        Ok(match self {
            Self::Sqlite(it) => sqlite::query(statement).execute(&mut **it).await?.rows_affected(),
            Self::Postgres(it) => {
                let done = postgres::query(statement).execute(&mut **it);
                postgres::in_time(done).await?.rows_affected()
            }
        })
    }

    pub fn texts(&mut self, query: Statement) -> BoxStream<'_, Result<Text>> {
        match self {
            Self::Sqlite(it) => {
                sqlite::query(query).fetch(&mut **it).map_ok(Text::Sqlite).err_into().boxed()
            }
            Self::Postgres(it) => {
                let rows = postgres::query(query).fetch(&mut **it).map_ok(Text::Postgres);
                stream::try_unfold(rows, |mut rows| async {
                    Ok(postgres::in_time(rows.try_next()).await?.map(|row| (row, rows)))
                })
                .boxed()
            }
        }
    }

    /// Each row, as the JSON that it is.
    pub async fn all<T: DeserializeOwned>(&mut self, query: Statement) -> Result<Vec<T>> {
        let rows: Vec<Text> = self.texts(query).try_collect().await?;
        let damaged = || format!("a stored {} is damaged", std::any::type_name::<T>());
        rows.iter().map(|row| serde_json::from_str(row.get()?).with_context(damaged)).collect()
    }

    pub async fn one<T: DeserializeOwned>(&mut self, query: Statement) -> Result<T> {
        self.all(query).await?.pop().context("a stored row is missing")
    }

    /// As dropping it does, but its locks are free when this returns.
    pub async fn roll_back(self) -> Result<()> {
        match self {
            Self::Postgres(Held::InTransaction(it)) => postgres::in_time(it.rollback()).await,
            _ => Ok(()),
        }
    }

    /// Returns once it is on disk.
    pub async fn commit(self) -> Result<()> {
        match self {
            Self::Sqlite(Held::InTransaction(it)) => Ok(it.commit().await?),
            Self::Postgres(Held::InTransaction(it)) => postgres::in_time(it.commit()).await,
            _ => Ok(()),
        }
    }
}

impl Text {
    pub fn get(&self) -> Result<&str> {
        Ok(match self {
            Self::Sqlite(row) => row.try_get(0)?,
            // Its type `json` is sent just as text is.
            Self::Postgres(row) => row.try_get_unchecked(0)?,
        })
    }
}

impl<D: sqlx::Database> Deref for Held<'_, D> {
    type Target = D::Connection;

    fn deref(&self) -> &D::Connection {
        match self {
            Self::Plain(it) => it,
            Self::InTransaction(it) => it,
        }
    }
}

impl<D: sqlx::Database> DerefMut for Held<'_, D> {
    fn deref_mut(&mut self) -> &mut D::Connection {
        match self {
            Self::Plain(it) => it,
            Self::InTransaction(it) => it,
        }
    }
}

/// From the version, the description and the SQL of each file, as `build.rs` lists them.
fn migrator(files: &[(i64, &'static str, &'static str)]) -> Migrator {
    let migrations = files.iter().map(|&(version, description, sql)| {
        let (description, sql) = (description.into(), SqlStr::from_static(sql));
        Migration::new(version, description, MigrationType::Simple, sql, false)
    });
    Migrator::with_migrations(migrations.collect())
}

async fn migrate(migrator: Migrator, db: &mut impl Migrate) -> Result<()> {
    // The future of `run` is not known to be `Send`.
    match migrator.run_direct(None, db, false).await {
        Err(MigrateError::VersionMissing(version)) => Err(NewerSchema(version).into()),
        result => Ok(result?),
    }
}
