//! A start with the clock far ahead.

use super::*;

const DAY: Span = Span::from_secs(24 * 3600);
const AHEAD: Timestamp = Timestamp(NOW.0 + 365 * DAY.millis());

#[tokio::test]
async fn it_is_undone_by_the_next_start_and_nothing_is_removed_meanwhile() {
    let directory = tempfile::tempdir().unwrap();
    let store = Run::start(directory.path()).await.store;
    assert!(store.may_remove_for_age(NOW).await.unwrap());
    for _ in 0..2 {
        store.begin_epoch(AHEAD).await.unwrap();
        assert!(!store.may_remove_for_age(AHEAD).await.unwrap());
    }
    // That is how it goes on after a year that has really passed.
    assert!(store.may_remove_for_age(AHEAD + DAY).await.unwrap());
    assert_eq!(store.begin_epoch(NOW + DAY).await.unwrap().started_at, NOW + DAY);
    assert!(store.may_remove_for_age(NOW + DAY).await.unwrap());
}

#[tokio::test]
async fn what_it_wrote_does_not_keep_later_entries_for_ever() {
    let directory = tempfile::tempdir().unwrap();
    let store = Run::start(directory.path()).await.store;
    for time in [AHEAD, NOW, NOW + DAY] {
        let audits = vec![AuditRecord::new("alice", Action::ConfigReloaded, "")];
        store.commit(&Journal { audits, ..Journal::default() }, time).await.unwrap();
    }
    store.remove_old_audit_entries(NOW + DAY, NOW + DAY).await.unwrap();
    assert_eq!(count(&store, "audit").await, 1);

    // Nor does one that was far behind take those before it along.
    for _ in 0..2 {
        let audits = vec![AuditRecord::new("alice", Action::ConfigReloaded, "")];
        store.commit(&Journal { audits, ..Journal::default() }, Timestamp(1)).await.unwrap();
    }
    store.remove_old_audit_entries(NOW, NOW + DAY).await.unwrap();
    assert_eq!(count(&store, "audit").await, 3);
}

#[tokio::test]
async fn after_a_restore_it_leaves_most_of_yarns_epochs_unused() {
    let directory = tempfile::tempdir().unwrap();
    let store = Run::start(directory.path()).await.store;
    store
        .execute(sql("UPDATE cluster SET backed_up_at = ?").bind(NOW.0.cast_signed()))
        .await
        .unwrap();
    assert_eq!(store.begin_restore(AHEAD).await.unwrap(), Some((NOW, 31_537_000)));
    assert_eq!(store.begin_epoch(AHEAD).await.unwrap().number, 341_866);
}
