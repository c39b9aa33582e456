//! Reserved room is lent to work that will be gone in time, short work goes first, and nothing starves.

use creel_common::ids::AppId;
use creel_common::launch::LaunchSpec;
use creel_common::lifecycle::{CompletionReason, WaitReason};
use creel_common::time::{Span, Timestamp};
use creel_scheduler::{Allocation, BatchJob, Forecast, NewApp, Settings, input, replay_batch};
use serde_json::{Value, json};

use crate::cluster::{Cluster, ask, ended, managed, new_app, spec, user};

const HOUR: u64 = 3600;

/// Nodes of one CPU each, named from `a`.
fn nodes(cluster: Cluster, count: usize) -> Cluster {
    ('a'..).take(count).fold(cluster, |cluster, name| cluster.node(&name.to_string(), "r1", 1))
}

fn gang(nodes: u64, limit: Option<u64>) -> Value {
    let launch = json!({"command": ["true"], "timeout": limit.map(Span::from_secs)});
    json!({"id": "x", "count": nodes, "gang": "g", "launch": launch})
}

impl Cluster {
    fn job(&mut self, owner: &str, nodes: u64, limit: Option<u64>) -> AppId {
        let app = self.submit_new(NewApp { owner: user(owner, &[]), ..new_app() }).unwrap();
        self.ask(app, gang(nodes, limit));
        app
    }

    fn end_job(&mut self, app: AppId) {
        for (history, node) in self.scheduler.inventory(app, self.now).unwrap().containers {
            let report = ended(history.container.grant.id, CompletionReason::Exited);
            self.report(node.name.as_str(), report).unwrap();
        }
        self.kill(app);
    }

    /// Teaches the scheduler that the user's work takes so many seconds.
    fn has_run(&mut self, owner: &str, seconds: u64) {
        let app = self.job(owner, 1, None);
        self.pass(seconds);
        self.end_job(app);
    }

    fn pass(&mut self, seconds: u64) {
        self.advance(seconds * 1000);
    }

    /// In seconds from now, and whether that is a guess.
    fn start_of(&self, app: AppId) -> Option<(u64, bool)> {
        self.in_seconds(self.request(app, "x").wait.unwrap().expected_start)
    }

    fn in_seconds(&self, start: Option<Forecast>) -> Option<(u64, bool)> {
        start.map(|start| (start.at.since(self.now).millis() / 1000, start.is_guess))
    }
}

/// Half of four nodes is taken for ten hours, and a gang has waited a day for all of them.
fn with_a_gang_waiting(mut cluster: Cluster) -> (Cluster, AppId, AppId) {
    let first = cluster.job("alice", 2, Some(34 * HOUR));
    let large = cluster.job("bob", 4, Some(HOUR));
    cluster.pass(24 * HOUR);
    (cluster, first, large)
}

#[test]
fn only_work_that_ends_in_time_runs_ahead_on_nodes_or_under_a_limit() {
    let under_a_limit = Cluster::sharing(json!({"default": {"max": {"cpu": 4}}}));
    for cluster in [nodes(Cluster::new(), 4), nodes(under_a_limit, 8)] {
        let (mut cluster, first, large) = with_a_gang_waiting(cluster);
        let too_long = cluster.job("carol", 1, Some(10 * HOUR + 1));
        let in_time = cluster.job("carol", 2, Some(10 * HOUR));
        assert_eq!(cluster.holding([large, too_long, in_time]), [0, 0, 2]);
        assert_eq!(cluster.start_of(large), Some((10 * HOUR, false)));

        // Room that comes back early is lent again, to what was already waiting.
        let next = cluster.job("dave", 2, Some(HOUR));
        cluster.pass(HOUR);
        cluster.end_job(in_time);
        assert_eq!(cluster.holding([large, too_long, next]), [0, 0, 2]);
        cluster.end_job(next);
        cluster.end_job(first);
        assert_eq!(cluster.holding([large, too_long]), [4, 0]);
    }
}

#[test]
fn room_that_it_will_not_need_is_left_to_work_of_any_length() {
    let mut cluster = nodes(Cluster::new(), 6);
    let _first = cluster.job("alice", 4, Some(34 * HOUR));
    let large = cluster.job("bob", 5, Some(HOUR));
    cluster.pass(24 * HOUR);
    let long = [(); 2].map(|()| cluster.job("carol", 1, Some(99 * HOUR)));
    assert_eq!(cluster.holding(long), [1, 0]);
    assert_eq!(cluster.start_of(large), Some((10 * HOUR, false)));
}

#[test]
fn a_reservation_moves_to_the_nodes_that_will_be_free_first() {
    let mut cluster = nodes(Cluster::new(), 4);
    let [_, later] = [30, 90].map(|hours| cluster.job("alice", 1, Some(hours * HOUR)));
    let large = cluster.job("bob", 3, Some(HOUR));
    cluster.pass(24 * HOUR);
    let long = cluster.job("carol", 1, Some(99 * HOUR));
    assert_eq!(cluster.start_of(large), Some((6 * HOUR, false)));
    cluster.end_job(later);
    assert_eq!(cluster.holding([large, long]), [3, 0]);
}

#[test]
fn with_no_limits_it_goes_by_what_each_user_has_run_and_remembers_that_through_a_restart() {
    let mut cluster = nodes(Cluster::new(), 4);
    cluster.has_run("quick", HOUR);
    cluster.has_run("slow", 20 * HOUR);
    cluster.restart();
    let (mut cluster, _, large) = with_a_gang_waiting(nodes(cluster, 4));
    let [slow, quick] = ["slow", "quick"].map(|owner| cluster.job(owner, 1, None));
    assert_eq!(cluster.holding([large, slow, quick]), [0, 0, 1]);
    assert_eq!(cluster.start_of(large), Some((10 * HOUR, true)));
}

#[test]
fn a_user_who_has_put_it_off_may_borrow_no_more() {
    let mut cluster = nodes(Cluster::new(), 4);
    cluster.has_run("quick", 60);
    cluster.has_run("liar", 60);
    let (mut cluster, first, large) = with_a_gang_waiting(cluster);
    let long = cluster.job("liar", 1, None);
    cluster.pass(10 * HOUR);
    cluster.end_job(first);
    cluster.pass(HOUR);
    let [again, limited] = [None, Some(60)].map(|limit| cluster.job("liar", 1, limit));
    let honest = cluster.job("quick", 1, None);
    assert_eq!(cluster.holding([long, again, limited, honest]), [1, 0, 0, 1]);
    [honest, long].into_iter().for_each(|app| cluster.end_job(app));
    assert_eq!(cluster.holding([large, again]), [4, 0]);
}

#[test]
fn short_work_goes_first_until_the_long_has_waited_a_day_unless_the_order_is_fifo() {
    for (order, waited, expected) in
        [("fair", 23, [0, 2]), ("fair", 24, [2, 0]), ("fifo", 1, [2, 0])]
    {
        let mut cluster = nodes(Cluster::sharing(json!({"default": {"order": order}})), 2);
        let first = cluster.job("alice", 2, Some(99 * HOUR));
        let long = cluster.job("bob", 2, Some(50 * HOUR));
        cluster.pass(waited * HOUR);
        let short = cluster.job("carol", 2, Some(10));
        cluster.pass(60);
        cluster.end_job(first);
        assert_eq!(cluster.holding([long, short]), expected, "{order} after {waited} hours");
    }
}

#[test]
fn a_job_with_a_master_has_the_same_place_in_line_as_one_without() {
    let mut cluster = nodes(Cluster::new(), 2);
    let first = cluster.job("alice", 2, Some(99 * HOUR));
    let long = cluster.job("bob", 2, Some(50 * HOUR));
    cluster = cluster.node("z", "r1", 0);
    let mut with_master = managed(1, false);
    with_master.master.as_mut().unwrap().0.nodes = Some(vec!["z".parse().unwrap()]);
    let short = cluster.submit_new(with_master).unwrap();
    cluster.ask(short, gang(2, Some(10)));
    cluster.end_job(first);
    assert_eq!(cluster.holding([long]), [0]);
    assert_eq!(cluster.request(short, "x").granted, 2);
}

#[test]
fn a_short_newcomer_takes_over_the_reservation_of_work_whose_turn_has_not_come() {
    let mut cluster = nodes(Cluster::new(), 4);
    let _first = cluster.job("alice", 2, Some(HOUR));
    let large = cluster.job("bob", 4, Some(50 * HOUR));
    cluster.pass(60);
    let later = cluster.job("carol", 2, Some(50 * HOUR));
    assert_eq!(cluster.reason(large, "x"), WaitReason::Reserving);
    cluster.has_run("dave", 1);
    let newcomer = cluster.job("dave", 1, Some(50 * HOUR));
    assert_eq!(cluster.holding([large, later, newcomer]), [0, 0, 1]);
}

#[test]
fn everyone_who_waits_for_room_is_told_when_to_expect_it() {
    let mut cluster = nodes(Cluster::new(), 2);
    cluster.job("alice", 2, Some(5 * HOUR));
    let try_now = |cluster: &Cluster, limit| {
        let (ask, actor) = (ask(gang(2, Some(limit))), user("erin", &[]));
        cluster.in_seconds(
            cluster.scheduler.dry_run(ask, None, &actor, cluster.now).unwrap().expected_start,
        )
    };
    assert_eq!(try_now(&cluster, 9 * HOUR), Some((5 * HOUR, false)));
    let [second, third] = [2, 3].map(|hours| cluster.job("bob", 2, Some(hours * HOUR)));
    let too_large = cluster.job("bob", 3, Some(HOUR));
    assert_eq!(
        [second, third, too_large].map(|app| cluster.start_of(app)),
        [Some((5 * HOUR, false)), Some((7 * HOUR, true)), None]
    );
    assert_eq!(try_now(&cluster, 9 * HOUR), Some((10 * HOUR, true)));
    assert_eq!(try_now(&cluster, 1), Some((5 * HOUR, false)));
}

#[test]
fn a_dry_run_borrows_what_the_real_request_would() {
    let (mut cluster, ..) = with_a_gang_waiting(nodes(Cluster::new(), 4));
    cluster.job("carol", 1, Some(99 * HOUR));
    let placed = [HOUR, 11 * HOUR].map(|limit| {
        let (ask, actor) = (ask(gang(2, Some(limit))), user("erin", &[]));
        cluster.scheduler.dry_run(ask, None, &actor, cluster.now).unwrap().placements.len()
    });
    assert_eq!(placed, [2, 0]);
}

#[test]
fn in_a_busy_log_no_node_is_shared_and_no_job_starves_with_or_without_limits() {
    for seed in 0..4 {
        let (mut random, mut clock) = (fastrand::Rng::with_seed(seed), 0);
        let job = |_| {
            clock += random.u64(0..1200);
            let (nodes, run) = (1 << random.u64(0..5), 10 << random.u64(0..10));
            BatchJob {
                submitted: Span::from_secs(clock),
                user: format!("user{}", random.u8(0..5)).parse().unwrap(),
                nodes,
                limit: (seed % 2 == 0).then(|| Span::from_secs(run * random.u64(1..5))),
                run: Span::from_secs(run),
            }
        };
        let jobs = Vec::from_iter((0..300).map(job));
        let waits = replay_batch(Settings::default(), 16, &jobs).unwrap();
        let mut changes = Vec::new();
        for (job, wait) in jobs.iter().zip(waits) {
            let wait = wait.unwrap();
            assert!(wait < Span::from_secs(30 * HOUR), "seed {seed}: {job:?} waited {wait}");
            let start = Timestamp(0) + job.submitted + wait;
            changes.extend([(start, job.nodes as i64), (start + job.run, -(job.nodes as i64))]);
        }
        changes.sort_unstable();
        let in_use = changes.iter().scan(0, |used, (_, change)| {
            *used += change;
            Some(*used)
        });
        assert_eq!(in_use.max(), Some(16), "seed {seed}");
    }
}

#[test]
fn the_limit_that_an_ask_borrowed_under_binds_the_spec_that_comes_later() {
    let (mut cluster, ..) = with_a_gang_waiting(nodes(Cluster::new(), 4));
    let app = cluster.app();
    cluster.ask(app, json!({"id": "x", "timeout": "11h"}));
    assert_eq!(cluster.holding([app]), [0]);
    cluster.ask(app, json!({"id": "x", "timeout": "1h"}));
    cluster.ask(app, json!({"id": "x", "timeout": "99h"}));
    cluster.restart();
    let launch = vec![(cluster.live(app)[0], spec())];
    cluster.call(app, Allocation { launch, ..Allocation::default() }).unwrap();
    let (launched, _) = cluster.scheduler.inventory(app, cluster.now).unwrap().containers.remove(0);
    assert_eq!(launched.container.launch.unwrap().timeout, Some(Span::from_secs(HOUR)));

    let both = ask(json!({"id": "y", "timeout": "1h", "launch": {"command": ["true"]}}));
    let refusal = cluster.call(app, Allocation { ask: vec![both], ..Allocation::default() });
    assert!(refusal.unwrap_err().detail.contains("give launch.timeout"));
}

#[test]
fn it_keeps_its_nodes_while_its_headroom_is_out_on_loan() {
    let queues = json!({"default": {"max": {"cpu": 4}}, "other": {}});
    let mut cluster = nodes(Cluster::sharing(queues), 5);
    let elsewhere = |cluster: &mut Cluster, nodes, hours| {
        let queue = Some("other".parse().unwrap());
        let app = cluster.submit_new(NewApp { queue, ..new_app() }).unwrap();
        cluster.ask(app, gang(nodes, Some(hours * HOUR)));
        app
    };
    let first = elsewhere(&mut cluster, 2, 34);
    let large = cluster.job("bob", 4, Some(HOUR));
    cluster.pass(24 * HOUR);
    let in_time = cluster.job("carol", 2, Some(HOUR));
    cluster.pass(60);
    let long = elsewhere(&mut cluster, 1, 99);
    cluster.end_job(in_time);
    let next = elsewhere(&mut cluster, 1, 99);
    assert_eq!(cluster.holding([long, next]).iter().sum::<usize>(), 1);
    cluster.end_job(first);
    assert_eq!(cluster.holding([large]), [4]);
}

#[test]
fn a_reservation_behind_a_service_keeps_a_master_waiting_for_only_five_minutes() {
    let mut cluster = nodes(Cluster::new(), 4);
    let _service = cluster.job("alice", 1, Some(9999 * HOUR));
    let large = cluster.job("alice", 4, None);
    cluster.pass(24 * HOUR);
    let mut with_master = managed(1, false);
    with_master.master.as_mut().unwrap().0 =
        ask(json!({"id": "x", "launch": {"command": ["true"]}}));
    let app = cluster.submit_new(with_master).unwrap();
    cluster.pass(299);
    assert_eq!(cluster.reason(large, "x"), WaitReason::Reserving);
    assert_eq!(cluster.request(app, "creel:am").granted, 0);
    cluster.pass(2);
    assert_eq!(cluster.request(app, "creel:am").granted, 1);
}

#[test]
fn a_reservation_that_is_over_a_week_off_gives_way_to_one_that_is_not() {
    let mut cluster = nodes(Cluster::new(), 4);
    let _service = cluster.job("alice", 1, Some(9999 * HOUR));
    let stuck = cluster.job("alice", 4, Some(HOUR));
    cluster.pass(24 * HOUR);
    let first = cluster.job("carol", 1, Some(30 * HOUR));
    assert_eq!(cluster.reason(stuck, "x"), WaitReason::Reserving);
    let large = cluster.job("bob", 3, Some(HOUR));
    cluster.pass(24 * HOUR);
    let long = cluster.job("carol", 1, Some(99 * HOUR));
    cluster.end_job(first);
    assert_eq!(cluster.holding([large, long]), [3, 0]);
}

#[test]
fn no_reservation_is_lost_to_work_of_unknown_length_or_to_work_that_cannot_use_it() {
    let mut cluster = nodes(Cluster::new(), 4);
    let _first = cluster.job("alice", 2, Some(240));
    let large = cluster.job("bob", 4, Some(50 * HOUR));
    cluster.pass(60);
    let later = cluster.job("carol", 2, Some(50 * HOUR));
    for (owner, nodes, limit) in [("dave", 1, None), ("erin", 5, Some(1))] {
        let newcomer = cluster.job(owner, nodes, limit);
        assert_eq!(cluster.holding([later, newcomer]), [0, 0]);
        assert_eq!(cluster.reason(large, "x"), WaitReason::Reserving);
    }
}

#[test]
fn work_on_a_draining_node_is_expected_to_end_at_the_deadline() {
    let mut cluster = nodes(Cluster::sharing(json!({"default": {"max": {"cpu": 2}}})), 4);
    cluster.job("alice", 1, Some(99 * HOUR));
    let large = cluster.job("bob", 2, Some(HOUR));
    assert_eq!(cluster.start_of(large), Some((99 * HOUR, false)));
    let deadline = Some(cluster.now + Span::from_secs(HOUR));
    cluster.apply(input::Drain { node: "a".parse().unwrap(), deadline }).unwrap();
    let grace = LaunchSpec::DEFAULT_STOP_GRACE.millis() / 1000;
    assert_eq!(cluster.start_of(large), Some((HOUR + grace, false)));
}
