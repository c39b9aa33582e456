//! What only SQLite has: its settings, and the files of the first release.

use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Connection};

use super::*;

#[tokio::test]
async fn commits_are_synced_to_disk() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(&directory.path().join("test.db"), None).await.unwrap();
    let query = sql(
        "SELECT json_array(journal_mode, synchronous) FROM pragma_journal_mode, pragma_synchronous",
    );
    let mut writer = store.writer().await;
    let settings: (String, i64) = writer.begin().await.unwrap().one(query).await.unwrap();
    assert_eq!(settings, ("wal".to_owned(), 2), "2 is FULL");
}

#[tokio::test]
async fn retention_knows_every_table_that_has_an_applications_rows() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(&directory.path().join("test.db"), None).await.unwrap();
    let mut tables = copy::tables(&mut store.reader().await.unwrap()).await.unwrap();
    tables.retain(|(_, columns)| columns.iter().any(|(name, _)| name == "app"));
    // A token's row goes once the token is cancelled, even if its application has gone before.
    let others = ["apps", "removals", "renewals"];
    let mut known =
        Vec::from_iter(retention::TABLES.map(|(table, _)| table).into_iter().chain(others));
    known.sort_unstable();
    assert_eq!(Vec::from_iter(tables.iter().map(|(name, _)| name)), known);
}

#[tokio::test]
async fn a_database_of_a_newer_release_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("test.db");
    let store = Store::open(&path, None).await.unwrap();
    store
        .execute(sql("UPDATE _sqlx_migrations SET version = 999 WHERE version = 9"))
        .await
        .unwrap();
    drop(store);
    let refusal = format!("{:#}", Store::open(&path, None).await.err().unwrap());
    assert!(refusal.contains("schema version 999, from a newer release"), "{refusal}");
}

/// A copy of a database that the first release wrote, with `change` made to it.
async fn released(directory: &Path, change: &'static str) -> std::path::PathBuf {
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/schema-8/rm/creel.db");
    let path = directory.join("released.db");
    std::fs::copy(fixture, &path).unwrap();
    let mut db = SqliteConnectOptions::new().filename(&path).connect().await.unwrap();
    sqlx::raw_sql(change).execute(&mut db).await.unwrap();
    db.close().await.unwrap();
    path
}

/// Each table, column, index and migration, but for the text that declared it.
async fn shape(store: &Store) -> Vec<serde_json::Value> {
    const QUERIES: [&str; 5] = [
        "SELECT json_array(name, wr, strict) FROM pragma_table_list WHERE schema = 'main' ORDER BY 1",
        "SELECT json_array(t.name, c.cid, c.name, c.type, c.\"notnull\", c.dflt_value, c.pk) \
         FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.type = 'table' ORDER BY 1",
        "SELECT json_array(t.name, i.name, i.\"unique\", c.seqno, c.name, c.\"desc\", c.coll) \
         FROM sqlite_schema t, pragma_index_list(t.name) i, pragma_index_xinfo(i.name) c \
         WHERE t.type = 'table' ORDER BY 1",
        "SELECT json_array(sql) FROM sqlite_schema WHERE type = 'index' ORDER BY 1",
        "SELECT json_array(version, description, hex(checksum)) FROM _sqlx_migrations ORDER BY 1",
    ];
    let mut rows = Vec::new();
    for query in QUERIES {
        rows.extend(store.reader().await.unwrap().all(sql(query)).await.unwrap());
    }
    rows
}

#[tokio::test]
async fn a_fresh_database_has_the_columns_and_indexes_of_one_that_the_first_release_wrote() {
    let directory = tempfile::tempdir().unwrap();
    let fresh = Store::open(&directory.path().join("fresh.db"), None).await.unwrap();
    let (expected, path) = (shape(&fresh).await, released(directory.path(), "SELECT 1").await);
    assert!(expected.len() > 200, "{}", expected.len());
    for _first_and_later_opening in 0..2 {
        assert_eq!(shape(&Store::open(&path, None).await.unwrap()).await, expected);
    }
}

#[tokio::test]
async fn a_backup_of_the_first_release_restores() {
    let directory = tempfile::tempdir().unwrap();
    let backup = released(directory.path(), "UPDATE cluster SET backed_up_at = 5").await;
    let (before, path) = (std::fs::read(&backup).unwrap(), directory.path().join("test.db"));
    restore(&backup, &path, Default::default(), NOW).await.unwrap();
    assert!(std::fs::read(&backup).unwrap() == before);
    let store = Store::open(&path, None).await.unwrap();
    assert_eq!(store.apps(&AppFilter::default(), 0, 9).await.unwrap().len(), 2);
    assert_eq!(recover(&store).await.0.node(&"a".parse().unwrap()).unwrap().live_containers, 1);
}

#[tokio::test]
async fn a_schema_from_before_the_first_release_is_refused_and_left_as_it_is() {
    let directory = tempfile::tempdir().unwrap();
    let path = released(directory.path(), "DELETE FROM _sqlx_migrations WHERE version > 6").await;
    let restoring =
        restore(&path, &directory.path().join("test.db"), Default::default(), NOW).await.err();
    for refusal in [restoring, Store::open(&path, None).await.err()] {
        let refusal = format!("{:#}", refusal.unwrap());
        assert!(refusal.contains("schema version 6, from before the first release"), "{refusal}");
    }
    let mut db = SqliteConnectOptions::new().filename(&path).connect().await.unwrap();
    let recorded = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM _sqlx_migrations");
    assert_eq!(recorded.fetch_one(&mut db).await.unwrap(), 6);
}

#[tokio::test]
async fn the_log_shrinks_after_a_slow_reader_whether_or_not_commits_go_on() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(&directory.path().join("test.db"), None).await.unwrap();
    let size = || std::fs::metadata(directory.path().join("test.db-wal")).unwrap().len();
    let write = async |bytes: u32| {
        let insert = "INSERT INTO parts VALUES (1, hex(randomblob(9)), hex(zeroblob(? / 2)))";
        store.execute(sql(insert).bind(bytes)).await.unwrap();
    };
    for is_idle in [false, true] {
        let mut reader = store.database.snapshot().await.unwrap();
        reader.execute(sql("SELECT * FROM cluster")).await.unwrap();
        write(20 << 20).await;
        store.shrink_log().await.unwrap();
        assert!(size() > 20 << 20);
        reader.commit().await.unwrap();
        if is_idle {
            store.shrink_log().await.unwrap();
        } else {
            write(2).await;
            write(2).await;
        }
        assert!(size() <= database::sqlite::LOG_BYTES_KEPT, "{}", size());
    }
}
