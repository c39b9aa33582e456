//! What only SQLite has: its settings, and the schemas of earlier days.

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
    let mut known = Vec::from_iter(
        retention::TABLES.map(|(table, _)| table).into_iter().chain(["apps", "removals"]),
    );
    known.sort_unstable();
    assert_eq!(Vec::from_iter(tables.iter().map(|(name, _)| name)), known);
}

#[tokio::test]
async fn a_database_of_a_newer_release_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("test.db");
    let store = Store::open(&path, None).await.unwrap();
    store
        .execute(sql("UPDATE _sqlx_migrations SET version = 999 WHERE version = 8"))
        .await
        .unwrap();
    drop(store);
    let refusal = format!("{:#}", Store::open(&path, None).await.err().unwrap());
    assert!(refusal.contains("schema version 999, from a newer release"), "{refusal}");
}

/// Opens a database that was written with `rows` at an earlier `schema`.
async fn upgraded(directory: &Path, schema: i64, rows: &'static str) -> Store {
    let path = directory.join("test.db");
    let mut old = SqliteConnectOptions::new()
        .filename(&path)
        .create_if_missing(true)
        .connect()
        .await
        .unwrap();
    sqlx::migrate!("../migrations").run_to(schema, &mut old).await.unwrap();
    sqlx::raw_sql(rows).execute(&mut old).await.unwrap();
    old.close().await.unwrap();
    Store::open(&path, None).await.unwrap()
}

#[tokio::test]
async fn a_database_of_the_second_schema_opens_whole_and_its_old_applications_can_be_removed() {
    let directory = tempfile::tempdir().unwrap();
    let rows = r#"
        INSERT INTO nodes VALUES (0, 'running', 0, 'i', 'b', '{"name":"a","address":"a","port":1,"offer":{"scalars":{"cpu":2,"memory":4096}}}');
        INSERT INTO apps VALUES (1, 5, 'live', 'alice', 'default', NULL, 'running', 0, NULL, '{"attempt":1}');
        INSERT INTO apps VALUES (2, 5, 'over', 'alice', 'default', NULL, 'finished', 1, NULL, '{"attempt":1,"finished_at":100}');
        INSERT INTO cursors VALUES (2, 0, 0, 0);
        INSERT INTO requests VALUES (1, 1, 0, 'x', 2, 0, 7, '{"resources":{"cpu":1,"memory":512}}');
        INSERT INTO grants VALUES (1, 1, 1, 1, 1, 1, 0, 0, 'any', NULL, 8), (1, 2, 1, 1, 2, 1, 1, 0, 'any', NULL, 8);
        INSERT INTO notices VALUES (1, 3, 1, 9, 'owed');
        INSERT INTO completions VALUES (1, 4, 2, 'released', NULL, NULL, 9);
    "#;
    let store = upgraded(directory.path(), 2, rows).await;
    let mut scheduler = recover(&store).await.0;
    let events = scheduler.take_output().messages.events;
    assert!(matches!(
        events[2].kind,
        EventKind::Preempting { reason: CompletionReason::Preempted, .. }
    ));
    assert_eq!(events[3].kind, EventKind::Completed(Exit::new(CompletionReason::Released, "")));
    assert_eq!(scheduler.node(&"a".parse().unwrap()).unwrap().live_containers, 1);

    for (cutoff, removed) in [(100, 0), (101, 1)] {
        assert_eq!(store.remove_old_apps(Timestamp(cutoff), 9).await.unwrap(), removed);
    }
    assert_eq!([count(&store, "cursors").await, count(&store, "removals").await], [0, 0]);
    assert_eq!(store.read_outline().await.unwrap().last_app, 2);
}

#[tokio::test]
async fn a_database_of_the_first_schema_opens_whole() {
    let directory = tempfile::tempdir().unwrap();
    let rows = r#"
        INSERT INTO tokens VALUES ('t', 'user', 'alice', 1, NULL, NULL);
        INSERT INTO apps VALUES (1, 5, 'old', 'alice', 'default', NULL, 'running', 0, NULL, '{"attempt":1,"priority":2}');
        INSERT INTO requests VALUES (1, 1, 0, 'x', 3, 0, 7, '{"resources":{"cpu":1,"memory":512}}');
        INSERT INTO checkpoints VALUES (1, 0, 0, 1, '{"container_steps":[],"requests":[[1,1,0]]}');
    "#;
    let store = upgraded(directory.path(), 1, rows).await;
    assert!(store.tokens().await.unwrap()[0].may_act_for.is_empty());
    let app = recover(&store).await.0.app("application_5_0001".parse().unwrap(), NOW).unwrap();
    assert_eq!(
        (app.weight.get(), app.record.priority, app.record.is_queued, app.usage.outstanding),
        (1.0, 2, false, 3)
    );
}

#[tokio::test]
async fn a_database_of_the_fourth_schema_keeps_every_field_in_its_bundles() {
    let directory = tempfile::tempdir().unwrap();
    let rows = r#"
        INSERT INTO nodes VALUES (0, 'running', 0, 'i', 'b', '{"name":"a","address":"a","port":1,"offer":{"scalars":{"cpu":999,"memory":4096},"ranges":{"ports":[[1,999]]}}}', NULL, NULL, 0);
        INSERT INTO apps VALUES (1, 5, 'live', 'alice', 'default', NULL, 'running', 0, NULL, '{"attempt":2}', NULL);
        INSERT INTO requests VALUES
            (1, 1, 0, 'x', 100, 0, NULL, '{"resources":{"cpu":1,"memory":1,"ports":1},"launch":{"command":["a\nb"]}}'),
            (1, 2, 0, 'x', 300, 0, 7, NULL);
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200)
        INSERT INTO grants SELECT 1, i, 2, 3, i, 1, i - 1, 0, 'rack', json_object('numbers', json_object('ports', json_array(i))), 8 FROM n;
        INSERT INTO completions VALUES (1, 201, 130, 'exited', -3, 'one' || char(10) || '"é"', 9, '[1,2,3]');
    "#;
    let store = upgraded(directory.path(), 4, rows).await;
    let app = "application_5_0001".parse().unwrap();
    let scheduler = recover(&store).await.0;
    let request = scheduler.request(app, &"x".parse().unwrap(), NOW).unwrap().unwrap();
    assert_eq!((request.granted, scheduler.app(app, NOW).unwrap().usage.outstanding), (200, 100));
    assert_eq!(scheduler.node(&"a".parse().unwrap()).unwrap().live_containers, 199);

    let journal = live_records(&store).await;
    let (grant, ended) = (&journal.grants[129], &journal.completions[0]);
    assert_eq!((grant.id.number, grant.id.attempt, grant.id.epoch), (130, 2, 3));
    assert_eq!(
        (grant.event, grant.index, grant.locality.as_str(), grant.at.0),
        (130, 129, "rack", 8)
    );
    assert_eq!(Vec::from_iter(grant.assignment.as_ref().unwrap().numbers.values()), [&[130]]);
    assert_eq!((ended.container.number, ended.event, ended.at.0), (130, 201, 9));
    assert_eq!((ended.exit.exit_code, ended.exit.diagnostics.as_str()), (Some(-3), "one\n\"é\""));
    assert_eq!(ended.exit.usage.as_ref().unwrap().cpu_millis, 3);
    let terms = &journal.requests[0].definition.as_ref().unwrap().terms;
    assert_eq!(terms.launch.as_ref().unwrap().command, ["a\nb"]);
}
