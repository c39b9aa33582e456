//! PostgreSQL: its schema, and the fence that lets only the newest epoch write.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sqlx::AssertSqlSafe;
use sqlx::migrate::Migrator;
use sqlx::postgres::PgArguments;
use sqlx::query::Query;

use super::lease::HOLDS_A_LOCK;
use super::servers::Servers;
pub use super::url::DatabaseUrl;
use super::{Db, Held, NewerSchema, Statement, Value, migrate, sql};

/// A connection that has died in silence must not hold up a leader for ever.
const TIME_TO_ANSWER: Duration = Duration::from_secs(30);

pub struct Postgres {
    pub(super) servers: Arc<Servers>,
    /// This process, in the lease.
    pub(super) holder: String,
}

fn migrator() -> Migrator {
    super::migrator(include!(concat!(env!("OUT_DIR"), "/postgres.rs")))
}

impl Postgres {
    /// Sets up one that is empty. Any other is migrated only by a leader, in [`Self::take_over`].
    pub async fn open(url: &DatabaseUrl) -> Result<Self> {
        let servers = Arc::new(Servers::new(url)?);
        let mut first = servers.connect_once_up().await?;
        let facts = "SELECT to_regclass('lease') IS NULL, current_setting('server_encoding')";
        let (is_empty, encoding): (bool, String) =
            sqlx::query_as(facts).fetch_one(&mut first).await?;
        ensure!(encoding == "UTF8", "its encoding is {encoding}; create it with ENCODING 'UTF8'");
        if is_empty {
            migrate(migrator(), &mut first).await?;
        }
        let version = sqlx::query_scalar("SELECT max(version) FROM _sqlx_migrations");
        let version = version.fetch_one(&mut first).await?;
        ensure!(migrator().version_exists(version), NewerSchema(version));
        sqlx::Connection::close(first).await?;

        Ok(Self { servers, holder: format!("{}{HOLDS_A_LOCK}", uuid::Uuid::new_v4()) })
    }

    pub(super) async fn snapshot(&self) -> Result<Db<'static>> {
        let begun =
            self.servers.readers.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY");
        Ok(Db::Postgres(Held::InTransaction(in_time(begun).await?)))
    }

    /// A write that is not fenced, to a database that no resource manager has led yet.
    pub async fn begin(&self) -> Result<Db<'static>> {
        let begun = self.servers.writers.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED");
        Ok(Db::Postgres(Held::InTransaction(in_time(begun).await?)))
    }

    /// The row stays locked, so no epoch can begin between this check and the commit.
    pub(super) async fn begin_in(&self, epoch: u32) -> Result<Db<'static>> {
        let mut db = self.begin().await?;
        let fence = sql("SELECT 1 FROM cluster WHERE epoch = ? FOR UPDATE").bind(epoch);
        ensure!(db.execute(fence).await? == 1, "epoch {epoch} is over: a later one has begun");
        Ok(db)
    }

    /// It needs the lease. The schema changes along with the epoch, so no older release writes to a new one.
    pub(super) async fn take_over(&self) -> Result<Db<'static>> {
        const LEADS: &str =
            "EXISTS (SELECT FROM lease WHERE holder = ? AND expires_at > clock_timestamp())";
        let mut db = self.begin().await?;
        // A leader that froze in a transaction would hold the row until it woke.
        let evict = sql(format!(
            "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE {LEADS} AND mode = 'RowShareLock' \
             AND relation = 'cluster'::regclass AND pid <> pg_backend_pid() \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        ));
        db.execute(evict.bind(&*self.holder)).await?;
        db.execute(sql("SET LOCAL lock_timeout = '2s'")).await?;
        db.execute(sql("SET LOCAL client_min_messages = warning")).await?;
        db.execute(sql("SELECT 1 FROM cluster FOR UPDATE")).await?;
        let leads = db.execute(sql(format!("SELECT 1 WHERE {LEADS}")).bind(&*self.holder)).await?;
        ensure!(leads == 1, "this resource manager does not hold the lease");
        // A migration takes as long as it must.
        db.execute(sql("SET LOCAL statement_timeout = 0")).await?;
        if let Db::Postgres(connection) = &mut db {
            let mut migrator = migrator();
            // The row's lock keeps others out, and ends with the transaction.
            migrator.set_locking(false);
            migrate(migrator, &mut **connection).await?;
        }
        Ok(db)
    }
}

pub(super) async fn in_time<T>(step: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    Ok(tokio::time::timeout(TIME_TO_ANSWER, step).await.context("PostgreSQL does not answer")??)
}

pub(super) fn query(statement: Statement) -> Query<'static, sqlx::Postgres, PgArguments> {
    let query = sqlx::query(AssertSqlSafe(numbered(&statement.sql)));
    statement.values.into_iter().fold(query, |query, value| match value {
        Value::Integer(it) => query.bind(it),
        Value::Real(it) => query.bind(it),
        // Its text has no NUL. In JSON, which holds what must come back exactly, one is escaped.
        Value::Text(Some(it)) if it.contains('\0') => query.bind(it.replace('\0', "\u{fffd}")),
        Value::Text(it) => query.bind(it),
    })
}

/// With `$1`, `$2` and so on for each `?`.
fn numbered(sql: &str) -> String {
    let mut pieces = sql.split('?');
    let mut numbered = pieces.next().unwrap_or_default().to_owned();
    for (number, piece) in (1..).zip(pieces) {
        let _ = write!(numbered, "${number}{piece}");
    }
    numbered
}
