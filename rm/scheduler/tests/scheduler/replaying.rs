//! A cluster's history, played again as it was and as it might have been.

use std::collections::{BTreeMap, BTreeSet};

use creel_common::ids::AppId;
use creel_common::lifecycle::{CompletionReason, FinalStatus};
use creel_common::time::{Span, Timestamp};
use creel_scheduler::*;
use fastrand::Rng;
use serde_json::{Value, json};

use crate::cluster::{Cluster, ended, joining, managed, new_app, running, settings, user};

const SECRET: &str = "hunter2";

#[derive(Clone)]
struct Job {
    /// These two are in milliseconds.
    at: u64,
    run: u64,
    new: NewApp,
    ask: Value,
}

fn job(queue: &str, at_seconds: u64, count: u64, run_seconds: u64) -> Job {
    let new = NewApp { queue: Some(queue.to_owned()), ..new_app() };
    let ask = json!({"id": "x", "count": count, "launch": {"command": [SECRET]}});
    Job { at: at_seconds * 1000, run: run_seconds * 1000, new, ask }
}

impl Job {
    fn with(mut self, field: &str, value: Value) -> Self {
        self.ask[field] = value;
        self
    }
}

/// A real run, whose masters ask again for each task that is cut short.
struct World {
    cluster: Cluster,
    start: Timestamp,
    to_come: Vec<Job>,
    /// With the count that each has asked for.
    running: BTreeMap<AppId, (Job, u64)>,
}

impl World {
    fn new(settings: Settings, nodes: usize, jobs: &[Job]) -> Self {
        let names = ('a'..).take(nodes).map(String::from);
        let mut cluster = names.fold(Cluster::with(settings), |it, name| it.node(&name, "r1", 2));
        cluster.budget = usize::MAX;
        cluster.advance(1000);
        Self { start: cluster.now, cluster, to_come: jobs.to_vec(), running: BTreeMap::new() }
    }

    fn run_until(mut self, seconds: u64) -> Self {
        let end = self.start + Span::from_secs(seconds);
        loop {
            let arrivals = self.to_come.iter().map(|it| self.start + Span::from_millis(it.at));
            let exits = self.running.keys().flat_map(|app| self.tasks(*app)).map(|it| it.0);
            let next = arrivals.chain(exits).chain(self.cluster.scheduler.next_deadline()).min();
            let Some(next) = next.filter(|time| *time <= end) else { break };
            self.cluster.now = self.cluster.now.max(next);
            self.step();
        }
        self.cluster.now = end;
        self
    }

    fn tasks(&self, app: AppId) -> Vec<(Timestamp, String, ContainerHistory)> {
        let run = Span::from_millis(self.running[&app].0.run);
        let live = self.cluster.scheduler.inventory(app, self.cluster.now).unwrap().containers;
        let tasks = live.into_iter().filter(|(it, _)| !it.request.id.is_master());
        tasks.map(|(it, node)| (it.container.grant.at + run, node.name.to_string(), it)).collect()
    }

    fn step(&mut self) {
        let now = self.cluster.now;
        let due = self.running.keys().flat_map(|app| self.tasks(*app)).filter(|it| it.0 <= now);
        let exit = |it: ContainerHistory| ended(it.container.grant.id, CompletionReason::Exited);
        self.cluster.report_together(Vec::from_iter(due.map(|(_, node, it)| (node, exit(it)))));
        let elapsed = now.since(self.start).millis();
        for job in self.to_come.extract_if(.., |job| job.at <= elapsed) {
            self.running.insert(self.cluster.submit_new(job.new.clone()).unwrap(), (job, 0));
        }
        let cluster = &mut self.cluster;
        let stopped = |(node, order)| match order {
            Order::Stop(id) => Some((node, ended(id, CompletionReason::Killed))),
            _ => None,
        };
        let stops = Vec::from_iter(cluster.orders.drain(..).filter_map(stopped));
        cluster.report_together(stops);
        self.running.retain(|app, (job, asked)| {
            let (ends, wanted) = (cluster.completions(*app), job.ask["count"].as_u64().unwrap());
            let ends = Vec::from_iter(ends.iter().filter_map(|it| it.strip_prefix("x ")));
            let done = ends.iter().filter(|reason| **reason == "exited").count() as u64;
            let count = wanted + ends.len() as u64 - done;
            let has_master = job.new.master.is_none()
                || cluster.record(*app).attempts.last().unwrap().master.is_some();
            if has_master && std::mem::replace(asked, count) != count {
                cluster.ask(*app, job.clone().with("count", count.into()).ask);
            }
            if done == wanted {
                let (status, diagnostics) = (FinalStatus::Succeeded, SECRET.to_owned());
                cluster.apply(input::Finish { app: *app, status, diagnostics }).unwrap();
                if let Some(it) = cluster.record(*app).attempts.last().unwrap().master.clone() {
                    let exit = ended(it.container, CompletionReason::Exited);
                    cluster.report(it.node.as_str(), exit).unwrap();
                }
                cluster.settle();
            }
            done < wanted
        });
    }

    /// Through text, as it is sent.
    fn history(&self, from_seconds: u64) -> History {
        let from = Timestamp(self.start.0 + from_seconds * 1000 - 1);
        let settings = Box::new(self.cluster.settings.clone());
        let period = HistoryEntry::Period { from, to: self.cluster.now, settings };
        let mut history = History::default();
        for entry in [period].into_iter().chain(self.cluster.journal.history()) {
            let line = serde_json::to_string(&entry).unwrap();
            assert!(!line.contains(SECRET), "{line}");
            history.add(serde_json::from_str(&line).unwrap()).unwrap();
        }
        history
    }

    fn replay(&self, settings: Settings, changes: &NodeChanges) -> Comparison {
        replay_history(self.history(0), settings, changes).unwrap()
    }

    /// Also checks that it gives what happened.
    fn unchanged(&self, from_seconds: u64) -> Outcome {
        let (history, settings) = (self.history(from_seconds), self.cluster.settings.clone());
        let Comparison { happened, replayed, refused, .. } =
            replay_history(history, settings, &NodeChanges::default()).unwrap();
        assert!(refused.is_none(), "{refused:?}");
        assert_eq!(summary(&replayed), summary(&happened));
        happened
    }
}

fn waits(outcome: &Outcome, queue: &str) -> Vec<u64> {
    outcome.queues[queue].waits.iter().map(|wait| (wait.millis() + 500) / 1000).collect()
}

fn summary(outcome: &Outcome) -> Vec<String> {
    let queue = |(path, it): (&String, &QueueOutcome)| {
        let (waits, counts) =
            (waits(outcome, path), [it.unserved, it.preempted, it.located, it.local]);
        let waiting = it.waiting.iter().sum::<f64>() / it.waiting.len() as f64;
        format!("{path} {waits:?} {counts:?} {:.3?} {waiting:.2e}", outcome.use_of(it))
    };
    outcome.queues.iter().map(queue).collect()
}

fn halves(preempts: bool) -> Settings {
    settings(
        json!({"a": {"guaranteed": "50%", "preempt": preempts}, "b": {"guaranteed": "50%", "preempt": preempts}}),
    )
}

fn removing(name: &str) -> NodeChanges {
    NodeChanges { removed: BTreeSet::from([name.parse().unwrap()]), ..NodeChanges::default() }
}

#[test]
fn waits_grow_and_shrink_with_the_nodes_and_the_queues_limit() {
    let world = World::new(Settings::default(), 2, &[job("default", 0, 8, 100)]).run_until(400);
    let happened = world.unchanged(0);
    assert_eq!(waits(&happened, "default"), [0, 0, 0, 0, 100, 100, 100, 100]);
    assert!((happened.use_of(&happened.all)[0].unwrap() - 0.5).abs() < 0.001);

    let played = |settings, changes| waits(&world.replay(settings, &changes).replayed, "default");
    let more = NodeChanges { added: vec![("a".parse().unwrap(), 1)], ..NodeChanges::default() };
    assert_eq!(played(Settings::default(), more), [0, 0, 0, 0, 0, 0, 100, 100]);
    assert_eq!(played(Settings::default(), removing("b")), [0, 0, 100, 100, 200, 200, 300, 300]);
    let narrow = settings(json!({"default": {"max": {"cpu": 1}}}));
    assert_eq!(played(narrow, NodeChanges::default()), [0, 100, 200, 300, 400, 500, 600, 700]);
    let unknown = replay_history(world.history(0), Settings::default(), &removing("z")).err();
    assert!(unknown.unwrap().detail.contains("no node named z"));
}

#[test]
fn a_task_that_was_preempted_runs_once_and_whole_where_it_is_not_and_the_other_way_round() {
    let jobs = [job("a", 0, 4, 1000), job("b", 100, 2, 50)];
    let [with, without] = [true, false].map(|it| World::new(halves(it), 2, &jobs).run_until(2000));
    let [real_with, real_without] = [&with, &without].map(|world| world.unchanged(0));
    assert_eq!([real_with.queues["a"].preempted, real_without.queues["a"].preempted], [2, 0]);
    assert_eq!(waits(&real_without, "b"), [900, 900]);

    let none = NodeChanges::default();
    assert_eq!(summary(&with.replay(halves(false), &none).replayed), summary(&real_without));
    assert_eq!(summary(&without.replay(halves(true), &none).replayed), summary(&real_with));
}

#[test]
fn nodes_are_lost_drained_and_changed_when_they_really_were() {
    let on_ssd = job("default", 0, 1, 10).with("needs_labels", json!(["ssd"]));
    let mut world =
        World::new(Settings::default(), 3, &[job("default", 0, 6, 500), on_ssd]).run_until(100);
    world.cluster.lose("a");
    world.step();
    let mut world = world.run_until(200);
    let deadline = Some(world.cluster.now + Span::from_secs(30));
    world.cluster.apply(input::Drain { node: "b".parse().unwrap(), deadline }).unwrap();
    let mut world = world.run_until(300);
    world.cluster.join(joining("a", "r1", "cpu:5", &["ssd"])).unwrap();
    let happened = world.run_until(1000).unchanged(0);
    assert_eq!(waits(&happened, "default"), [0, 0, 0, 0, 0, 0, 70, 70, 200, 200, 300]);
}

#[test]
fn what_ran_at_the_start_goes_on_and_what_runs_at_the_end_is_kept_until_then() {
    let jobs = [job("a", 0, 2, 50), job("a", 0, 4, 300), job("b", 10, 2, 10_000)];
    let world = World::new(halves(false), 2, &jobs).run_until(1000);
    let happened = world.unchanged(100);
    assert_eq!([waits(&happened, "a"), waits(&happened, "b")], [vec![200, 200], vec![]]);
}

#[test]
fn what_ran_at_the_start_is_put_back_on_its_node_even_one_that_takes_no_work() {
    let small = job("default", 0, 2, 500).with("nodes", json!(["a"]));
    let large = job("default", 1, 1, 500).with("resources", json!({"cpu": 2}));
    let mut world = World::new(Settings::default(), 3, &[small, large, job("default", 2, 2, 500)])
        .run_until(10);
    world.cluster.apply(input::Drain { node: "b".parse().unwrap(), deadline: None }).unwrap();
    let mut unhealthy = joining("c", "r1", "cpu:2", &[]);
    unhealthy.description.health_problem = Some(SECRET.to_owned());
    unhealthy.containers = world
        .cluster
        .live(*world.running.keys().last().unwrap())
        .into_iter()
        .map(running)
        .collect();
    world.cluster.join(unhealthy).unwrap();
    let happened = world.run_until(200).unchanged(100);
    assert!(happened.use_of(&happened.all)[0].unwrap() > 0.999);
}

#[test]
fn a_starved_queue_shows_what_it_lacked_and_a_killed_application_asks_no_more() {
    let mut world = World::new(halves(false), 1, &[job("a", 0, 40, 1000), job("b", 10, 1, 1000)])
        .run_until(100);
    let starved = world.unchanged(0);
    assert_eq!([starved.queues["a"].unserved, starved.queues["b"].unserved], [38, 1]);
    let cured = world.replay(halves(true), &NodeChanges::default()).replayed;
    assert_eq!((waits(&cured, "b"), cured.queues["b"].unserved), (vec![15], 0));

    let (hog, _) = world.running.pop_first().unwrap();
    let [quick, slow] = world.cluster.live(hog)[..] else { panic!() };
    world.cluster.apply(input::Kill { app: hog, by: SECRET.to_owned() }).unwrap();
    for container in [quick, slow] {
        world.cluster.now = world.cluster.now + Span::from_secs(5);
        world.cluster.report("a", ended(container, CompletionReason::Killed)).unwrap();
    }
    assert_eq!(waits(&world.run_until(300).unchanged(0), "b"), [95]);
}

#[test]
fn a_cancel_that_the_first_release_stored_with_no_time_loses_no_container() {
    let mut world = World::new(Settings::default(), 1, &[job("default", 0, 9, 100)]).run_until(150);
    let (app, _) = world.running.pop_first().unwrap();
    let cancel = Allocation { cancel: vec!["x".parse().unwrap()], ..Allocation::default() };
    world.cluster.call(app, cancel).unwrap();
    world
        .cluster
        .journal
        .requests
        .iter_mut()
        .for_each(|it| it.at = it.waiting_since.unwrap_or_default());
    assert_eq!(waits(&world.run_until(180).unchanged(0), "default"), [0, 0, 100, 100]);
}

#[test]
fn a_managed_masters_asks_follow_its_start_and_work_that_cannot_start_is_counted() {
    let managed = |job: Job| Job { new: managed(5, true), ..job };
    let jobs = [job("", 0, 1, 100), job("", 1, 1, 100).with("resources", json!({"cpu": 2}))];
    let world = World::new(Settings::default(), 2, &jobs.map(managed)).run_until(500);
    assert_eq!(waits(&world.unchanged(0), "default"), [0, 0, 0, 0]);

    let none = NodeChanges::default();
    let one_by_one =
        Settings { max_running_apps: Some(1.try_into().unwrap()), ..Settings::default() };
    assert_eq!(waits(&world.replay(one_by_one, &none).replayed, "default"), [0, 0, 0, 99]);
    let small = world.replay(settings(json!({"default": {"max_container": {"cpu": 1}}})), &none);
    assert_eq!(small.replayed.all.unserved, 1);
    assert!(small.refused.unwrap().1.detail.contains("may have cpu 1 at most"));
    let renamed = world.replay(settings(json!({"other": {}})), &none);
    assert_eq!(renamed.replayed.all.unserved, 4);
    assert!(renamed.refused.unwrap().1.detail.contains("name one of: other"));
}

#[test]
fn an_ask_that_was_lowered_and_raised_waits_from_the_raise_and_a_huge_one_ends() {
    let mut world = World::new(Settings::default(), 1, &[job("default", 0, 2, 100)]).run_until(1);
    let app = world.cluster.app();
    let ask = |count: u64| json!({"id": "x", "count": count, "launch": {"command": ["true"]}});
    for (seconds, count) in [(10, 1_000_000_000_000), (20, 0), (60, 1_000_000_000_000)] {
        world = world.run_until(seconds);
        world.cluster.ask(app, ask(count));
    }
    let world = world.run_until(200);
    assert_eq!(waits(&world.unchanged(0), "default"), [0, 0, 40, 40]);
    let more = NodeChanges { added: vec![("a".parse().unwrap(), 3)], ..NodeChanges::default() };
    let Comparison { happened, replayed, .. } = world.replay(Settings::default(), &more);
    assert_eq!([happened.all.waits.len(), replayed.all.waits.len()], [4, 10]);
}

#[test]
fn random_work_under_unchanged_settings_gives_what_happened() {
    let mut seen = [0; 2];
    for seed in 0..12 {
        let mut random = Rng::with_seed(seed);
        let jobs = Vec::from_iter((0..14).map(|_| {
            let mut job = job(["a", "b"][random.usize(..2)], 0, random.u64(1..6), 0);
            (job.at, job.run) = (random.u64(..600_000), random.u64(5000..200_000));
            job.new.owner = user(["ann", "bob", "cat"][random.usize(..3)], &[]);
            job.new.priority = -random.i32(0..2);
            job.ask["launch"]["env"] = json!({"KEY": SECRET});
            job.ask["launch"]["timeout"] = json!(random.bool().then_some("300s"));
            match random.u8(..5) {
                0 => job.with("gang", "g".into()),
                1 => job.with("nodes", json!(["a"])),
                2 => job.with("resources", json!({"cpu": 2})),
                3 => job.with("max_per_node", 1.into()),
                _ => job,
            }
        }));
        // Victims end in one millisecond, and their order there is not recorded.
        let all = World::new(halves(false), 3, &jobs).run_until(5000).unchanged(0).all;
        seen = [seen[0] + all.located - all.local, seen[1] + all.wait_of(50).unwrap().millis()];
    }
    assert!(seen.iter().all(|count| *count > 0), "{seen:?}");
}
