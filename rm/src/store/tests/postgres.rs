//! What only PostgreSQL has: the lease, the fence, and the move to it.

use std::collections::BTreeSet;
use std::time::Duration;

use sqlx::{AssertSqlSafe, Connection, PgConnection};

use super::*;

/// The URL of a server on which tests may create databases. It has a query string.
pub const SERVER: &str = "CREEL_TEST_DATABASE_URL";
const LONG: Duration = Duration::from_secs(3600);

pub async fn new_database() -> DatabaseUrl {
    let (server, name) = (std::env::var(SERVER).expect(SERVER), uuid::Uuid::new_v4().simple());
    let mut db = PgConnection::connect(&server).await.unwrap();
    let create = format!("CREATE DATABASE test_{name}");
    sqlx::raw_sql(AssertSqlSafe(create)).execute(&mut db).await.unwrap();
    format!("{server}&dbname=test_{name}").parse().unwrap()
}

async fn standby(directory: &Path, url: &DatabaseUrl) -> (Store, Lease) {
    let store = Store::open(&directory.join("test.db"), Some(url)).await.unwrap();
    let lease = store.lease("http://rm".to_owned()).unwrap();
    (store, lease)
}

pub async fn leader(directory: &Path, url: &DatabaseUrl) -> Store {
    let (store, mut lease) = standby(directory, url).await;
    assert_eq!(lease.claim(LONG).await.unwrap(), Claim::Won);
    store
}

fn a_change() -> Journal {
    Journal {
        audits: vec![AuditRecord::new("alice", Action::ConfigReloaded, "")],
        ..Journal::default()
    }
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn only_the_newest_epoch_writes_even_if_an_older_one_froze_in_a_transaction() {
    let (directory, url) = (tempfile::tempdir().unwrap(), new_database().await);
    let (old, mut old_lease) = standby(directory.path(), &url).await;
    let (new, mut new_lease) = standby(directory.path(), &url).await;
    assert_eq!(old_lease.claim(LONG).await.unwrap(), Claim::Won);
    old.begin_epoch(NOW).await.unwrap();
    assert_eq!(new_lease.claim(LONG).await.unwrap(), Claim::Lost("http://rm".to_owned()));
    assert!(new.begin_epoch(NOW).await.is_err() && new.commit(&a_change(), NOW).await.is_err());

    let mut writer = old.writer().await;
    let mut frozen = writer.begin().await.unwrap();
    audit::append(&mut frozen, &a_change().audits, NOW).await.unwrap();
    old_lease.give_up().await;
    assert_eq!(new_lease.claim(LONG).await.unwrap(), Claim::Won);
    assert_eq!(new.begin_epoch(NOW).await.unwrap().number, 2);
    assert!(frozen.commit().await.is_err() && old.begin_epoch(NOW).await.is_err());
    let refusal = old.commit(&a_change(), NOW).await.unwrap_err();
    assert_eq!(refusal.to_string(), "epoch 1 is over: a later one has begun");
    let audit = a_change().audits.remove(0);
    assert!(old.declare_partitions(&Declared::new(), audit, NOW).await.is_err());
    assert!(old.save_tokens(&[], &a_change().audits, NOW).await.is_err());

    // So too within one process.
    let earlier_term = new.for_this_epoch();
    new.begin_epoch(NOW).await.unwrap();
    assert!(earlier_term.commit(&a_change(), NOW).await.is_err());
    new.commit(&a_change(), NOW).await.unwrap();
    assert_eq!(count(&new, "audit").await, 1);
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn a_newer_schema_is_refused_at_the_start_and_by_a_standby_that_comes_to_lead() {
    let (directory, url) = (tempfile::tempdir().unwrap(), new_database().await);
    let store = leader(directory.path(), &url).await;
    store
        .execute(sql("UPDATE _sqlx_migrations SET version = 999 WHERE version = 9"))
        .await
        .unwrap();
    assert!(store.begin_epoch(NOW).await.unwrap_err().is::<NewerSchema>());
    assert!(Store::open(directory.path(), Some(&url)).await.err().unwrap().is::<NewerSchema>());
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn commits_are_synced_even_where_the_server_is_set_not_to() {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("{}&options[synchronous_commit]=off", std::env::var(SERVER).unwrap());
    let store = Store::open(directory.path(), Some(&url.parse().unwrap())).await.unwrap();
    let setting = || Dialect::Postgres.select("current_setting('synchronous_commit')", "");
    let mut writer = store.writer().await;
    assert_eq!(store.reader().await.unwrap().one::<[String; 1]>(setting()).await.unwrap(), ["off"]);
    assert_eq!(writer.begin().await.unwrap().one::<[String; 1]>(setting()).await.unwrap(), ["on"]);
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn both_databases_have_the_same_columns_and_a_move_keeps_every_row() {
    let (directory, url) = (tempfile::tempdir().unwrap(), new_database().await);
    let path = directory.path().join("test.db");
    let mut run = Run::on(Store::open(&path, None).await.unwrap()).await;
    run.call(busy_call()).await;
    let tables = copy::tables(&mut run.store.reader().await.unwrap()).await.unwrap();
    let key = run.store.signing_key().await.unwrap();
    run.store.execute(sql(SET_TLS)).await.unwrap();
    let old = std::mem::replace(&mut run.store, leader(directory.path(), &url).await);
    assert!(old.move_to(&url).await.unwrap() > 5);
    assert!(run.store.signing_key().await.unwrap().matches(key.expose()));
    assert_eq!(run.assert_recovers().await, 600);
    assert_eq!(tls(&run.store).await, ["pem", "tls"]);
    assert!(old.move_to(&url).await.unwrap_err().to_string().contains("has a cluster"));

    let columns = Dialect::Postgres.select(
        "table_name, column_name, upper(data_type)",
        "FROM information_schema.columns \
         WHERE table_schema = 'public' AND table_name NOT IN ('lease', '_sqlx_migrations')",
    );
    let here: Vec<[String; 3]> = run.store.reader().await.unwrap().all(columns).await.unwrap();
    let there = tables.iter().flat_map(|(table, columns)| {
        columns
            .iter()
            .map(|(name, kind)| [table.clone(), name.clone(), kind.replace("INTEGER", "BIGINT")])
    });
    assert_eq!(BTreeSet::from_iter(here), BTreeSet::from_iter(there));
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn the_server_ends_a_stalled_claim_so_that_no_backend_is_left_behind() {
    let (directory, url) = (tempfile::tempdir().unwrap(), new_database().await);
    let (store, mut lease) = standby(directory.path(), &url).await;
    let mut writer = store.writer().await;
    let mut blocker = writer.begin().await.unwrap();
    blocker.execute(sql("SELECT 1 FROM lease FOR UPDATE")).await.unwrap();
    for _ in 0..3 {
        lease.claim(LONG).await.unwrap_err();
    }
    let waiting =
        "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    // A slow machine may have given up on the last a moment before the server does.
    assert!(count(&store, waiting).await <= 1);
    blocker.commit().await.unwrap();
    assert_eq!(lease.claim(LONG).await.unwrap(), Claim::Won);

    let limits = || {
        Dialect::Postgres
            .select("current_setting('lock_timeout'), current_setting('statement_timeout')", "")
    };
    assert_eq!(
        writer.begin().await.unwrap().one::<[String; 2]>(limits()).await.unwrap(),
        ["20s", "25s"]
    );
    assert_eq!(
        store.reader().await.unwrap().one::<[String; 2]>(limits()).await.unwrap(),
        ["20s", "0"]
    );
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn a_lease_is_free_once_its_holders_session_has_closed_unless_that_is_an_older_release() {
    let (directory, url) = (tempfile::tempdir().unwrap(), new_database().await);
    let ((_, mut first), (store, mut second)) =
        (standby(directory.path(), &url).await, standby(directory.path(), &url).await);
    assert_eq!(first.claim(LONG).await.unwrap(), Claim::Won);
    assert_ne!(second.claim(LONG).await.unwrap(), Claim::Won);
    drop(first);
    let taken = async { while second.claim(LONG).await.unwrap() != Claim::Won {} };
    tokio::time::timeout(Duration::from_secs(60), taken).await.unwrap();

    store.execute(sql("UPDATE lease SET holder = 'one that takes no lock'")).await.unwrap();
    assert_ne!(second.claim(LONG).await.unwrap(), Claim::Won);
    store.execute(sql("UPDATE lease SET expires_at = '2000-01-01'")).await.unwrap();
    assert_ne!(second.renew(LONG).await.unwrap(), Claim::Won);
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn a_standby_that_has_seen_later_commits_takes_the_database_for_a_backup() {
    let (directory, url) = (tempfile::tempdir().unwrap(), new_database().await);
    let ((old, mut lease), (new, mut next)) =
        (standby(directory.path(), &url).await, standby(directory.path(), &url).await);
    lease.claim(LONG).await.unwrap();
    old.begin_epoch(NOW).await.unwrap();
    old.commit(&a_change(), NOW).await.unwrap();
    new.follow_progress().await.unwrap();
    lease.give_up().await;
    next.claim(LONG).await.unwrap();
    assert_eq!(new.begin_restore(NOW).await.unwrap(), None);
    old.execute(sql("UPDATE cluster SET commits = 0")).await.unwrap();
    assert_eq!(new.begin_restore(NOW).await.unwrap(), Some((NOW, 1000)));
}
