//! Usage is split into days, and those who have held much lately yield to those who have not.

use creel_common::ids::AppId;
use creel_common::resources::Resource;
use creel_common::time::{Day, Span};
use creel_scheduler::{NewApp, Settings};
use serde_json::{Value, json};

use crate::cluster::*;

const HOUR: u64 = 3_600_000;
const WEEK: u64 = 7 * 24 * HOUR;

impl Cluster {
    fn asking(&mut self, owner: &str, queue: &str, count: u64) -> AppId {
        let new = NewApp { owner: user(owner, &[]), queue: Some(queue.to_owned()), ..new_app() };
        let app = self.submit_new(new).unwrap();
        self.ask(app, json!({"id": "x", "count": count, "launch": {"command": ["true"]}}));
        app
    }

    /// What each gets when twelve CPUs come free at once.
    fn contest(&mut self, rivals: [(&str, &str); 2]) -> [usize; 2] {
        let blocker = self.asking("carol", rivals[0].1, 12);
        let apps = rivals.map(|(owner, queue)| self.asking(owner, queue, 12));
        self.kill(blocker);
        let held = self.holding(apps);
        apps.into_iter().for_each(|app| self.kill(app));
        held
    }

    /// In CPU-hours, with those that are yet to be stored.
    fn days(&self) -> Vec<(u64, f64)> {
        let mut days = self.journal.daily_usage.clone();
        let unread = self.scheduler.readings_until(self.now).into_iter();
        days.extend(unread.map(|(account, it)| ((it.day(), account), it.that_day)));
        days.iter().map(|((day, _), it)| (day.0, it.seconds(&Resource::Cpu) / 3600.0)).collect()
    }
}

/// Alice has just had all twelve CPUs for a week, in the queue `a`.
fn after_a_week(settings: Settings) -> Cluster {
    let mut cluster = Cluster::with(settings).node("n", "r", 12);
    let app = cluster.asking("alice", "a", 12);
    cluster.advance(WEEK);
    cluster.kill(app);
    cluster
}

fn weighing(queues: Value, days: u64) -> Settings {
    Settings { usage_half_life: Some(Span::from_millis(days * 24 * HOUR)), ..settings(queues) }
}

#[test]
fn each_day_has_what_was_held_on_it_through_quiet_days_and_restarts() {
    let mut cluster = Cluster::with_queues(&["a"]).node("n", "r", 8);
    cluster.advance(Day(3).start().since(cluster.now).millis() - HOUR);
    let app = cluster.asking("alice", "a", 2);
    cluster.advance(26 * HOUR);
    assert_eq!(cluster.days(), [(2, 2.0), (3, 48.0), (4, 2.0)]);
    cluster.advance(HOUR);
    cluster.release(cluster.containers(app)[0]);
    cluster.confirm_stops();
    cluster.restart();
    cluster.advance(25 * HOUR);
    cluster.lose("n");
    cluster.advance(WEEK);
    cluster.restart();
    assert_eq!(cluster.days(), [(2, 2.0), (3, 48.0), (4, 26.0), (5, 3.0)]);
}

#[test]
fn what_was_held_before_an_upgrade_is_on_no_day() {
    let mut cluster = after_a_week(settings(json!({"a": {}})));
    cluster.asking("alice", "a", 1);
    let journal = &mut cluster.journal;
    (journal.usage_read_at, journal.usage_readings, journal.daily_usage) = Default::default();
    cluster.restart();
    cluster.advance(HOUR);
    assert_eq!(cluster.days(), [(7, 1.0)]);
}

#[test]
fn a_user_who_had_it_all_yields_until_that_is_forgotten() {
    let rivals = [("alice", "a"), ("bob", "a")];
    assert_eq!(after_a_week(settings(json!({"a": {}}))).contest(rivals), [6, 6]);

    let mut cluster = after_a_week(settings(json!({"a": {"usage_half_life": "1d"}})));
    cluster.restart();
    let mut cluster = cluster.node("n", "r", 12);
    assert_eq!(cluster.contest(rivals), [0, 12]);
    cluster.advance(24 * HOUR);
    cluster.settle();
    let alice = cluster.queue("a").users_past_shares.unwrap()[&"alice".parse().unwrap()];
    assert!((alice - (1.0 - 0.5_f64.powi(7)) / 2.0).abs() < 1e-6, "{alice}");
    assert_eq!(cluster.contest(rivals), [3, 9]);
    cluster.advance(4 * WEEK);
    assert_eq!(cluster.contest(rivals), [6, 6]);
}

#[test]
fn a_queue_that_had_it_all_yields_but_keeps_its_guarantee() {
    let rivals = [("dave", "a"), ("bob", "b")];
    assert_eq!(after_a_week(weighing(json!({"a": {}, "b": {}}), 1)).contest(rivals), [0, 12]);
    let guaranteed = json!({"a": {"guaranteed": "25%"}, "b": {}});
    assert_eq!(after_a_week(weighing(guaranteed, 1)).contest(rivals), [3, 9]);
    // It weighs its own users, and is not itself weighed.
    let own = json!({"a": {"usage_half_life": "1d"}, "b": {}});
    assert_eq!(after_a_week(settings(own)).contest(rivals), [6, 6]);
}

#[test]
fn use_from_before_the_setting_counts() {
    let mut cluster = after_a_week(settings(json!({"a": {}})));
    cluster.reload(weighing(json!({"a": {}}), 7));
    assert_eq!(cluster.contest([("alice", "a"), ("bob", "a")]), [3, 9]);
}

#[test]
fn a_wait_says_whose_past_use_counts_against_it() {
    let mut cluster = after_a_week(weighing(json!({"a": {}, "b": {}}), 7));
    cluster.asking("bob", "b", 12);
    let mut detail = |owner, queue| {
        let app = cluster.asking(owner, queue, 1);
        cluster.cause(app, "x").detail
    };
    assert!(detail("alice", "a").contains("; alice has held 50% of the cluster lately"));
    assert!(detail("dave", "a").contains("; queue a has held 50% of the cluster lately"));
    assert!(!detail("dave", "b").contains("lately"));
}

#[test]
fn a_preview_of_the_setting_counts_the_use_since_midnight() {
    let queues = json!({"a": {}, "b": {}});
    let mut cluster = Cluster::sharing(queues.clone()).node("n", "r", 12);
    cluster.asking("alice", "a", 12);
    cluster.asking("bob", "b", 12);
    cluster.advance(12 * HOUR);
    let preview = cluster.scheduler.with_queues_of(weighing(queues.clone(), 1), cluster.now);
    let view = preview.snapshot_queues().views().into_iter().find(|it| it.path == "a").unwrap();
    cluster.reload(weighing(queues, 1));
    assert!(view.past_share > Some(0.2) && view.past_share == cluster.queue("a").past_share);
}
