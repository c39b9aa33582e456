//! The store under a real scheduler: what is read back must rebuild it exactly.

use std::collections::VecDeque;

use creel_common::ids::AppId;
use creel_common::lifecycle::CompletionReason;
use creel_common::node::{ContainerReport, Exit};
use creel_scheduler::{Allocation, Event, EventKind, Joining, NewApp, Scheduler, Settings};
use serde_json::json;

use super::*;

const NOW: Timestamp = Timestamp(1_700_000_000_000);

struct Run {
    store: Store,
    scheduler: Scheduler,
    app: AppId,
    session: u64,
    unacknowledged: VecDeque<Event>,
}

/// What a recovery reads of the applications.
async fn live_records(store: &Store) -> Journal {
    let mut journal = Journal::default();
    for app in store.read_outline().await.unwrap().unsettled {
        journal.append(store.read_live_app(app).await.unwrap());
    }
    journal
}

async fn recover(store: &Store) -> (Scheduler, usize) {
    let grants_read = live_records(store).await.grants.len();
    let epoch = store.begin_epoch(NOW).await.unwrap();
    (store.recover(Settings::default(), epoch).await.unwrap(), grants_read)
}

impl Run {
    async fn start(directory: &Path) -> Self {
        let store = Store::open(&directory.join("test.db")).await.unwrap();
        let (mut scheduler, _) = recover(&store).await;
        let description = json!({
            "name": "a", "address": "a", "port": 1, "labels": {"Zone": "it's \"é\""},
            "offer": {"scalars": {"cpu": 1000, "memory": 1000000}, "ranges": {"ports": [[1, 999]]}, "sets": {"gpu": [{"name": "g"}]}},
        });
        let joining = Joining {
            description: serde_json::from_value(description).unwrap(),
            identity: "a".to_owned(),
            may_claim: true,
            incarnation: uuid::Uuid::nil(),
            generation: 1,
            boot_id: "boot".to_owned(),
            containers: Vec::new(),
            apps: Vec::new(),
        };
        let session = scheduler.on_node_join(joining, NOW).unwrap().session;
        let (name, user, tags) =
            ("'; DROP TABLE apps; --".to_owned(), "alice".parse().unwrap(), vec!["t".to_owned()]);
        let app = scheduler
            .on_submit(
                NewApp {
                    priority: -3,
                    weight: "0.5".parse().unwrap(),
                    submitted_by: "gateway".parse().ok(),
                    tags,
                    max_lifetime: Some("1d".parse().unwrap()),
                    ..NewApp::new(name, user)
                },
                NOW,
            )
            .unwrap()
            .id;
        Self { store, scheduler, app, session, unacknowledged: VecDeque::new() }
    }

    async fn call(&mut self, call: Allocation) {
        self.unacknowledged.retain(|event| Some(event.number) > call.ack);
        self.scheduler.on_allocate(self.app, call, NOW).unwrap();
        self.scheduler.schedule(NOW, usize::MAX);
        let output = self.scheduler.take_output();
        self.store.commit(&output.journal).await.unwrap();
        self.unacknowledged.extend(output.messages.events);
    }

    /// Returns how many grants had to be read.
    async fn assert_recovers(&self) -> usize {
        let (mut recovered, grants_read) = recover(&self.store).await;
        let state = |scheduler: &Scheduler| {
            let inventory = scheduler.inventory(self.app, NOW).unwrap();
            let containers: Vec<_> = inventory
                .containers
                .into_iter()
                .map(|(history, node)| (history.container, node))
                .collect();
            (
                inventory.record,
                inventory.cursor,
                inventory.last_event,
                inventory.requests,
                containers,
                scheduler.survey_queues().views(),
            )
        };
        assert_eq!(state(&recovered), state(&self.scheduler));
        assert_eq!(self.unacknowledged, recovered.take_output().messages.events);
        assert_eq!(recovered.check(), Vec::<String>::new());
        grants_read
    }
}

fn asks(json: serde_json::Value) -> Vec<creel_common::resource_request::Ask> {
    serde_json::from_value(json).unwrap()
}

#[tokio::test]
async fn recovery_is_exact_at_every_point_and_reads_only_the_live_set() {
    let directory = tempfile::tempdir().unwrap();
    let mut run = Run::start(directory.path()).await;
    let mut random = fastrand::Rng::with_seed(7);
    let every_field = json!([{
        "id": "full", "count": 3, "resources": {"cpu": 0.001, "ports": 2, "gpu": 0.5}, "nodes": ["A", "b"], "racks": ["r9"],
        "relax_locality": false, "relax_to": "rack", "locality_wait": "1500ms", "priority": 4, "avoid_nodes": ["c"],
        "needs_labels": ["zone"], "max_per_node": 5, "max_per_rack": 6, "partition": "default", "gang": "g", "same_rack": true,
        "launch": {"command": ["a", "\"b\""], "env": {"K": "v"}, "discovery": {"d": "e"}, "timeout": "1h", "stop_grace": "1s"},
    }]);
    run.call(Allocation {
        ask: asks(every_field),
        blacklist_add: vec!["/r8".parse().unwrap()],
        ..Allocation::default()
    })
    .await;

    let mut live = Vec::new();
    for round in 1..=60_u64 {
        let mut call = Allocation {
            seq: Some(round),
            progress: Some(round as f64 / 61.0),
            ..Allocation::default()
        };
        call.ack = random.choice(&run.unacknowledged).map(|event| event.number);
        call.ask = asks(
            json!([{"id": "bulk", "count": round * 100, "priority": round / 20}, {"id": format!("one-{round}")}]),
        );
        call.cancel = vec![format!("one-{}", random.u64(1..60)).parse().unwrap()];
        random.shuffle(&mut live);
        let leaving: Vec<_> = live.drain(..live.len().saturating_sub(100)).collect();
        if let [launched, started, ..] = live[..] {
            let files = json!([{"path": "data", "content": format!("list {}", round % 3)}]);
            let spec: Arc<creel_common::launch::LaunchSpec> = serde_json::from_value(
                json!({"command": [format!("task-{round}")], "files": files}),
            )
            .unwrap();
            call.launch = vec![(launched, spec.clone()), (started, spec)];
        }
        call.release = leaving.clone();
        let seen = run.unacknowledged.back().map(|event| event.number);
        run.call(call).await;
        let granted = run.unacknowledged.iter().filter(|event| {
            Some(event.number) > seen && matches!(event.kind, EventKind::Granted { .. })
        });
        live.extend(granted.map(|event| event.container));
        run.assert_recovers().await;

        let started = Some([("port".to_owned(), round.to_string())].into());
        let exit = Exit {
            usage: Some(Box::new(creel_common::usage::Usage {
                cpu_millis: 1234,
                log_bytes: Some(creel_common::usage::LogBytes { stdout: 5, stderr: 0 }),
                ..Default::default()
            })),
            reason: CompletionReason::Exited,
            exit_code: Some(3),
            diagnostics: "it's over".to_owned(),
        };
        let exits = leaving.iter().map(|id| ContainerReport {
            id: *id,
            started: None,
            exit: Some(exit.clone()),
        });
        let reports = exits.chain([ContainerReport { id: live[1], started, exit: None }]).collect();
        run.scheduler.on_node_reports(&"a".parse().unwrap(), run.session, reports, NOW).unwrap();
    }
    run.call(Allocation {
        ack: run.unacknowledged.back().map(|event| event.number),
        ..Allocation::default()
    })
    .await;
    assert_eq!(
        run.scheduler.request(run.app, &"bulk".parse().unwrap(), NOW).unwrap().unwrap().granted,
        6000
    );
    let lists: i64 = sqlx::query_scalar("SELECT count(*) FROM file_lists")
        .fetch_one(&run.store.readers)
        .await
        .unwrap();
    assert_eq!(lists, 3);
    // About 200 are live, and a checkpoint is at most about 1,024 events old.
    assert!(run.assert_recovers().await < 1000);
}

#[tokio::test]
async fn a_failed_commit_stores_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let mut run = Run::start(directory.path()).await;
    run.scheduler
        .on_allocate(
            run.app,
            Allocation { ask: asks(json!([{"id": "x"}])), ..Allocation::default() },
            NOW,
        )
        .unwrap();
    run.scheduler.schedule(NOW, 10);
    let mut journal = run.scheduler.take_output().journal;
    journal.grants.push(journal.grants[0].clone());
    assert!(run.store.commit(&journal).await.is_err());
    assert!(live_records(&run.store).await.is_empty());
    journal.grants.pop();
    run.store.commit(&journal).await.unwrap();
}

#[tokio::test]
async fn epochs_and_their_timestamps_rise_even_if_the_clock_goes_back() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(&directory.path().join("test.db")).await.unwrap();
    assert_eq!(
        store.begin_epoch(Timestamp(500)).await.unwrap(),
        Epoch { number: 1, started_at: Timestamp(500) }
    );
    assert_eq!(
        store.begin_epoch(Timestamp(100)).await.unwrap(),
        Epoch { number: 2, started_at: Timestamp(501) }
    );
}

#[tokio::test]
async fn commits_are_synced_to_disk() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(&directory.path().join("test.db")).await.unwrap();
    let settings = sqlx::query_as(
        "SELECT journal_mode, synchronous FROM pragma_journal_mode, pragma_synchronous",
    );
    let (journal_mode, synchronous): (String, i64) =
        settings.fetch_one(&mut *store.writer.lock().await).await.unwrap();
    assert_eq!((journal_mode.as_str(), synchronous), ("wal", 2), "2 is FULL");
}

#[tokio::test]
async fn gangs_and_notices_are_read_back_from_before_a_checkpoint() {
    let directory = tempfile::tempdir().unwrap();
    let mut run = Run::start(directory.path()).await;
    let queues =
        serde_json::from_value(json!({"default": {}, "owner": {"guaranteed": "100%"}})).unwrap();
    let settings = Settings { queues, ..Settings::default() };
    run.scheduler.on_reload(settings.clone(), NOW);
    let gang = json!([{"id": "g", "count": 2, "resources": {"gpu": 0.5, "ports": 1}, "gang": "g"}]);
    run.call(Allocation { ask: asks(gang), ..Allocation::default() }).await;
    let members: Vec<_> = run.unacknowledged.iter().map(|event| event.container).collect();
    let owner = run
        .scheduler
        .on_submit(
            NewApp {
                queue: Some("owner".to_owned()),
                ..NewApp::new("o".to_owned(), "bob".parse().unwrap())
            },
            NOW,
        )
        .unwrap()
        .id;
    run.scheduler
        .on_allocate(
            owner,
            Allocation {
                ask: asks(json!([{"id": "x", "resources": {"gpu": 1}}])),
                ..Allocation::default()
            },
            NOW,
        )
        .unwrap();
    run.call(Allocation {
        release: vec![members[0]],
        ask: asks(json!([{"id": "history", "count": 1100, "resources": {"cpu": 0.001}}])),
        ..Allocation::default()
    })
    .await;
    run.call(Allocation {
        ask: asks(json!([{"id": "more", "count": 3000, "resources": {"cpu": 0.001, "memory": 1}}])),
        ..Allocation::default()
    })
    .await;
    let is_notice = |event: &&Event| matches!(event.kind, EventKind::Preempting { .. });
    assert_eq!(
        Vec::from_iter(run.unacknowledged.iter().filter(is_notice).map(|event| event.container)),
        [members[1]]
    );
    run.call(Allocation {
        ack: run.unacknowledged.back().map(|event| event.number),
        ..Allocation::default()
    })
    .await;

    let journal = live_records(&run.store).await;
    assert_eq!(
        (journal.checkpoints[&run.app].notices.len(), journal.gangs[0].members.len()),
        (1, 2)
    );
    let epoch = run.store.begin_epoch(NOW).await.unwrap();
    let mut recovered = run.store.recover(settings, epoch).await.unwrap();
    recovered.schedule(NOW + Settings::default().preemption_grace, usize::MAX);
    let output = recovered.take_output().journal;
    assert_eq!((output.notices.len(), output.completions[0].container), (0, members[1].into()));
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
    Store::open(&path).await.unwrap()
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
    let left =
        sqlx::query_as("SELECT (SELECT count(*) FROM cursors), (SELECT count(*) FROM removals)");
    assert_eq!(left.fetch_one(&store.readers).await.ok(), Some((0, 0)));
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

#[tokio::test]
async fn history_is_found_within_and_across_bundles() {
    let directory = tempfile::tempdir().unwrap();
    let mut run = Run::start(directory.path()).await;
    // The first fills several bundles, and each of the others has its own.
    for (id, count) in [("many", 3000), ("x", 1), ("xy", 1), ("x", 2)] {
        let ask =
            asks(json!([{"id": id, "count": count, "resources": {"cpu": 0.001, "memory": 1}}]));
        run.call(Allocation { ask, ..Allocation::default() }).await;
    }
    let release = run.unacknowledged.iter().rev().step_by(2).map(|it| it.container).collect();
    run.call(Allocation { release, ..Allocation::default() }).await;
    let (store, app, x) = (&run.store, run.app, "x".parse().unwrap());
    let bundles = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM grants");
    assert!(bundles.fetch_one(&store.readers).await.unwrap() > 5);

    let node = |key| Some(creel_scheduler::NodeKey(key));
    let numbers = async |request, node, after, limit| {
        store.container_numbers(app, request, node, after, limit).await.unwrap()
    };
    assert_eq!(numbers(None, None, 0, 9999).await, Vec::from_iter(1..=3003));
    assert_eq!(numbers(None, node(0), 2998, 4).await, [2999, 3000, 3001, 3002]);
    assert_eq!(numbers(Some(&x), None, 0, 9).await, [3001, 3003]);
    assert!(numbers(None, node(1), 0, 9).await.is_empty());
    assert!(numbers(None, None, u64::MAX, 9).await.is_empty());
    assert_eq!(store.request_key(app, &x).await.unwrap().unwrap().0, 1);

    for wanted in [&[1][..], &[2], &[1, 2, 1500, 2999, 3002, 3003]] {
        let found = store.containers(app, wanted).await.unwrap();
        let found =
            found.iter().map(|(it, _)| (it.container.grant.id.number, it.completion.is_some()));
        assert!(found.eq(wanted.iter().map(|number| (*number, number % 2 == 1))), "{wanted:?}");
    }
    assert!(store.containers(app, &[3004, u64::MAX]).await.unwrap().is_empty());
}

#[tokio::test]
async fn retention_knows_every_table_that_has_an_applications_rows() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(&directory.path().join("test.db")).await.unwrap();
    let query = "SELECT t.name FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.type = 'table' AND c.name = 'app' ORDER BY 1";
    let tables: Vec<String> = sqlx::query_scalar(query).fetch_all(&store.readers).await.unwrap();
    let mut known = Vec::from_iter(
        retention::TABLES.map(|(table, _)| table).into_iter().chain(["apps", "removals"]),
    );
    known.sort_unstable();
    assert_eq!(tables, known);
}
