//! The lease that makes one of several resource managers the leader. It runs by the database's clock.
//!
//! Each resource manager also holds a lock in its session, which the server drops when that closes. So
//! the lease of one that was killed is free at once, while one that only pauses keeps it to its end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sqlx::PgConnection;

use super::postgres::Postgres;
use super::servers::{Servers, run};

pub const LEASE: Duration = Duration::from_secs(4);
/// Short, so that one that hangs leaves time for another before the lease ends.
const TIME_FOR_CLAIM: Duration = Duration::from_millis(1500);
/// Shorter still, since a server goes on with a statement whose client has hung up.
const SERVER_LIMIT: &str = "SET statement_timeout = '1s'";
/// Ends the name of a holder that has such a lock, as the first release's do not.
pub(super) const HOLDS_A_LOCK: &str = "+";
const QUERY_CANCELED: &str = "57014";

/// It has a connection of its own, so that it never waits behind a commit.
pub struct Lease {
    servers: Arc<Servers>,
    connection: Option<PgConnection>,
    /// It broke or hung. It is kept until there is another, since closing it would give up the lease.
    needs_replacing: bool,
    reconnected_at: Option<Instant>,
    holder: String,
    /// Where standbys send callers while this process leads.
    pub url: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Claim {
    Won,
    /// With the URL of the one that has it.
    Lost(String),
}

impl Lease {
    pub fn new(database: &Postgres, url: String) -> Self {
        let (holder, servers) = (database.holder.clone(), database.servers.clone());
        Self {
            servers,
            connection: None,
            needs_replacing: false,
            reconnected_at: None,
            holder,
            url,
        }
    }

    /// Takes or renews it, for `length` from some moment during the call.
    pub async fn claim(&mut self, length: Duration) -> Result<Claim> {
        self.update(length, true).await
    }

    /// It is lost if another has had it meanwhile, even one that has gone again.
    pub async fn renew(&mut self, length: Duration) -> Result<Claim> {
        self.update(length, false).await
    }

    async fn update(&mut self, length: Duration, may_take: bool) -> Result<Claim> {
        const CLAIM: &str = "WITH won AS (UPDATE lease \
            SET holder = $1, url = $2, expires_at = clock_timestamp() + make_interval(secs => $3) \
            WHERE CASE WHEN holder = $1 THEN true WHEN NOT $4 THEN false \
            WHEN expires_at < clock_timestamp() THEN true \
            WHEN right(holder, 1) = $5 THEN pg_try_advisory_xact_lock(hashtextextended(holder, 0)) END \
            RETURNING 1) \
            SELECT EXISTS (SELECT FROM won), url FROM lease";
        let claim = async {
            let db = match &mut self.connection {
                Some(db) if !self.needs_replacing => db,
                place => {
                    let mut db = self.servers.connect().await?;
                    run(&mut db, SERVER_LIMIT).await?;
                    let lock =
                        sqlx::query("SELECT pg_advisory_lock_shared(hashtextextended($1, 0))");
                    lock.bind(&self.holder).execute(&mut db).await?;
                    self.reconnected_at = place.as_ref().map(|_| Instant::now());
                    place.insert(db)
                }
            };
            self.needs_replacing = true;
            let query = sqlx::query_as(CLAIM).bind(&self.holder).bind(&self.url);
            // Where the server itself has just come back, the leader has lost its session too.
            let trusts_locks = self.reconnected_at.is_none_or(|time| time.elapsed() > LEASE);
            let query = query.bind(length.as_secs_f64()).bind(may_take);
            let answer = query.bind(trusts_locks.then_some(HOLDS_A_LOCK)).fetch_one(db).await;
            let code = answer.as_ref().err().and_then(|it| it.as_database_error()?.code());
            self.needs_replacing = answer.is_err() && code.as_deref() != Some(QUERY_CANCELED);
            let (is_won, url) = answer?;
            Ok(if is_won { Claim::Won } else { Claim::Lost(url) })
        };
        tokio::time::timeout(TIME_FOR_CLAIM, claim).await.context("PostgreSQL does not answer")?
    }

    /// Lets another lead at once. If this fails, the lease runs out.
    pub async fn give_up(&mut self) {
        let _ = self.renew(Duration::ZERO).await;
    }
}
