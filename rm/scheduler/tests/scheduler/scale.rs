//! What a grant costs on a large cluster, as the scheduler counts it, and that it is still the right grant.

use creel_common::ids::{AppId, ContainerId};
use creel_common::labels::Labels;
use creel_common::names::HostName;
use creel_common::resources::Resource;
use creel_common::sharing::PlacementPolicy;
use creel_scheduler::*;
use serde_json::{Value, json};

use crate::cluster::{Cluster, ask, joining, new_app, settings, user};

const BUDGET: usize = 4096;

/// Unlike [`Cluster`], it checks the totals only when it is dropped.
struct Large {
    inner: Cluster,
    headroom: Headroom,
    queues: Vec<AppStatus>,
}

#[derive(Default)]
struct Outcome {
    grants: Vec<(ContainerId, HostName)>,
    work: usize,
    longest_slice: usize,
}

impl Large {
    /// Its nodes are 20 to a rack, and have a label `speed` that few share.
    fn new(settings: Settings, nodes: usize, resources: &str) -> Self {
        let (inner, headroom) = (Cluster::with(settings), Headroom::default());
        let mut large = Self { inner, headroom, queues: Vec::new() };
        for at in 0..nodes {
            let (rack, speed) = (format!("r{}", at / 20), format!("speed={}", at * 7 % 97));
            let joining = joining(&format!("n{at}"), &rack, resources, &[&speed]);
            large.inner.apply(input::RegisterNode { joining }).unwrap();
        }
        large.settle();
        large
    }

    fn app_of(&mut self, name: &str) -> AppId {
        let new = NewApp { owner: user(name, &[]), ..new_app() };
        self.inner.apply(input::Submit { new }).unwrap().id
    }

    fn send(&mut self, app: AppId, asked: Option<Value>, release: &[ContainerId]) {
        let (ask, release) = (Vec::from_iter(asked.map(ask)), release.to_vec());
        let call = Allocation { ask, release, ..Allocation::default() };
        self.inner.apply(input::Allocate { app, call }).unwrap();
    }

    fn call(&mut self, app: AppId, asked: Option<Value>, release: &[ContainerId]) -> Outcome {
        self.send(app, asked, release);
        self.settle()
    }

    fn slice(&mut self, outcome: &mut Outcome) {
        let work = self.inner.apply(input::Schedule { budget: BUDGET }).unwrap();
        (outcome.work, outcome.longest_slice) =
            (outcome.work + work, outcome.longest_slice.max(work));
        let Messages { events, headroom, statuses, .. } =
            self.inner.scheduler.take_output().messages;
        let events = events.iter().filter_map(AppEvent::of_container);
        let grants = events.filter(|it| matches!(it.kind, EventKind::Granted { .. }));
        outcome.grants.extend(grants.map(|it| (it.container, it.node.name.clone())));
        headroom.into_iter().for_each(|newer| self.headroom.update(newer));
        self.queues.extend(statuses);
    }

    fn settle(&mut self) -> Outcome {
        let mut outcome = Outcome::default();
        loop {
            self.slice(&mut outcome);
            if self.inner.scheduler.next_deadline().is_none_or(|it| it > self.inner.now) {
                return outcome;
            }
        }
    }

    /// It searches afresh.
    fn dry_run(&self, asked: &Value) -> Option<HostName> {
        let (asked, alice) = (ask(asked.clone()), user("alice", &[]));
        let run = self.inner.scheduler.dry_run(asked, None, &alice, self.inner.now).unwrap();
        run.placements.first().map(|it| it.node.name.clone())
    }
}

impl Drop for Large {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.inner.scheduler.check(), Vec::<String>::new());
        }
    }
}

#[test]
fn a_request_that_ranks_every_node_gets_the_best_for_the_cost_of_those_that_changed() {
    for (placement, prefer) in
        [(PlacementPolicy::Spread, json!(["max(speed)"])), (PlacementPolicy::Pack, json!([]))]
    {
        let mut cluster =
            Large::new(Settings { placement, ..Settings::default() }, 400, "cpu:8;gpu:2");
        let (app, mut random) = (cluster.app_of("alice"), fastrand::Rng::with_seed(21));
        let gpu = |id: &str| json!({"id": id, "resources": {"cpu": 1, "gpu": 1}, "prefer": prefer});
        let mut bulk = gpu("bulk");
        bulk["count"] = 300.into();
        let mut held = cluster.call(app, Some(bulk), &[]).grants;
        assert_eq!(held.len(), 300);
        for round in 0..40 {
            let (released, _) = held.swap_remove(random.usize(..held.len()));
            cluster.call(app, None, &[released]);
            let asked = gpu(&format!("one-{round}"));
            let expected = cluster.dry_run(&asked);
            let Outcome { grants, work, .. } = cluster.call(app, Some(asked), &[]);
            assert_eq!(Some(&grants[0].1), expected.as_ref(), "{placement:?} {round}");
            assert!(work < 40, "{placement:?} took {work}");
            held.extend(grants);
        }
    }
}

#[test]
fn more_shapes_than_rankings_do_not_rank_every_node_for_each_grant() {
    const NODES: usize = 4000;
    let mut cluster = Large::new(Settings::default(), NODES, "cpu:8;gpu:2");
    let app = cluster.app_of("alice");
    let mut round = |round: usize| {
        let size = |shape: usize| json!({"gpu": 1, "memory": 100 + shape});
        let ask = |shape| json!({"id": format!("r{round}-{shape}"), "resources": size(shape)});
        let outcomes = Vec::from_iter((0..80).map(|at| cluster.call(app, Some(ask(at)), &[])));
        assert!(outcomes.iter().all(|outcome| outcome.grants.len() == 1));
        outcomes.iter().map(|outcome| outcome.work).sum::<usize>() / outcomes.len()
    };
    let [_, later] = [0, 1].map(&mut round);
    assert!(later < NODES / 10, "{later} for each grant");
}

#[test]
fn a_costly_ranking_is_made_in_slices_while_others_are_served() {
    let mut cluster = Large::new(Settings::default(), 300, "cpu:8");
    let (heavy, quiet) = (cluster.app_of("alice"), cluster.app_of("bob"));
    let long = Vec::from_iter((0..300).map(|at| format!("label{at}"))).join("||");
    cluster.send(heavy, Some(json!({"id": "x", "prefer": [long, "max(speed)"]})), &[]);
    cluster.send(quiet, Some(json!({"id": "x"})), &[]);
    let mut first = Outcome::default();
    cluster.slice(&mut first);
    assert_eq!(Vec::from_iter(first.grants.iter().map(|(id, _)| id.app)), [quiet]);

    let rest = cluster.settle();
    // 83 * 7 is 96, modulo 97.
    assert_eq!(Vec::from_iter(rest.grants.iter().map(|(_, node)| node.as_str())), ["n83"]);
    assert!(rest.work > 3 * BUDGET && rest.longest_slice.max(first.longest_slice) <= BUDGET);
}

#[test]
fn maxima_cost_little_and_still_take_the_emptiest_node() {
    for (field, most, count) in [("max_per_node", 1, 500), ("max_per_rack", 3, 90)] {
        let mut cluster = Large::new(Settings::default(), 600, "cpu:8");
        let (filler, app) = (cluster.app_of("bob"), cluster.app_of("alice"));
        let half = json!({"id": "half", "count": 300, "resources": {"cpu": 4}});
        cluster.call(filler, Some(half), &[]);
        let number = |node: &HostName| node.as_str()[1..].parse::<usize>().unwrap();
        let place = |node: usize| if field == "max_per_rack" { node / 20 } else { node };
        let mut held: Vec<(ContainerId, usize)> = Vec::new();
        let take = |held: &mut Vec<(ContainerId, usize)>, outcome: Outcome| {
            for (id, node) in outcome.grants {
                let count =
                    |is_it: &dyn Fn(usize) -> bool| held.iter().filter(|it| is_it(it.1)).count();
                let open = (0..600).filter(|at| count(&|it| place(it) == place(*at)) < most);
                let best =
                    open.min_by_key(|at| 4 * usize::from(*at < 300) + count(&|it| it == *at));
                assert_eq!(Some(number(&node)), best, "{field}");
                held.push((id, number(&node)));
            }
            outcome.work
        };
        let all = cluster.call(app, Some(json!({"id": "x", "count": count, field: most})), &[]);
        assert!(take(&mut held, all) < 3 * count + 300, "{field}");
        let mut random = fastrand::Rng::with_seed(21);
        let mut work = 0;
        for more in 1..=30 {
            let (released, _) = held.swap_remove(random.usize(..held.len()));
            let next =
                cluster.call(app, Some(json!({"id": "x", "count": count + more})), &[released]);
            work += take(&mut held, next);
        }
        assert!(work < 30 * 12, "{field} took {work}");
        assert_eq!(held.len(), count);
    }
}

#[test]
fn a_freed_slot_goes_to_the_fairest_of_many_and_the_rest_are_not_tried() {
    for (queue, cpus) in [(json!({}), "cpu:2"), (json!({"max": {"cpu": 4}}), "cpu:64")] {
        let mut cluster = Large::new(settings(json!({"default": queue})), 2, cpus);
        let apps = Vec::from_iter((0..300).map(|_| cluster.app_of("alice")));
        for app in &apps {
            cluster.send(*app, Some(json!({"id": "x", "count": 2})), &[]);
        }
        let mut held = Vec::from_iter(cluster.settle().grants.into_iter().map(|(id, _)| id));
        assert_eq!(Vec::from_iter(held.iter().map(|id| id.app)), apps[..4]);
        // Of those that hold nothing, the oldest that still wants one goes first.
        for expected in [0, 1, 2, 3, 4, 5, 6, 7, 4, 5, 6, 7, 8] {
            let released = held.remove(0);
            let Outcome { grants, work, .. } = cluster.call(released.app, None, &[released]);
            assert_eq!(Vec::from_iter(grants.iter().map(|(id, _)| id.app)), [apps[expected]]);
            assert!(work <= 4, "{queue} took {work}");
            held.push(grants[0].0);
        }
    }
}

#[test]
fn each_users_headroom_follows_their_own_containers_and_the_queues() {
    let limits = json!({"default": {"max": {"cpu": 6}, "max_per_user": {"cpu": 4}}});
    let mut cluster = Large::new(settings(limits), 2, "cpu:8");
    let (alice, _) = (cluster.app_of("alice"), cluster.app_of("bob"));
    let cpus = |cluster: &Large| {
        let of = |name: &str| cluster.headroom.of(cluster.queues[0].queue, &name.parse().unwrap());
        ["alice", "bob"].map(|name| of(name).get(&Resource::Cpu) / 1000)
    };
    cluster.settle();
    assert_eq!(cpus(&cluster), [4, 4]);
    let held = cluster.call(alice, Some(json!({"id": "x", "count": 3})), &[]).grants;
    assert_eq!(cpus(&cluster), [1, 3]);
    cluster.call(alice, None, &[held[0].0, held[1].0]);
    assert_eq!(cpus(&cluster), [3, 4]);
    let settings = settings(json!({}));
    cluster.inner.apply(input::Reload { settings }).unwrap();
    cluster.settle();
    assert_eq!(cpus(&cluster), [15, 15]);
}

#[test]
fn a_constraint_on_the_name_looks_only_at_those_nodes() {
    let mut cluster = Large::new(Settings::default(), 600, "cpu:8");
    let app = cluster.app_of("alice");
    for (constraint, node) in
        [("name == N599", "n599"), ("speed > 6 && name in [n0, n598.lan]", "n598")]
    {
        let Outcome { grants, work, .. } =
            cluster.call(app, Some(json!({"id": node, "constraint": constraint})), &[]);
        assert_eq!((grants[0].1.as_str(), work < 8), (node, true), "it took {work}");
    }
    let joining = joining("other", "r0", "cpu:8", &["name=alias"]);
    cluster.inner.apply(input::RegisterNode { joining }).unwrap();
    let asked = json!({"id": "alias", "constraint": "name == alias"});
    assert_eq!(cluster.call(app, Some(asked), &[]).grants[0].1.as_str(), "other");
}

#[test]
fn a_gang_keeps_to_one_model_of_gpu_with_no_look_at_every_node() {
    let work_on = |nodes: usize| {
        let mut large = Large::new(Settings::default(), 0, "");
        for at in 0..nodes {
            let model = ["h", "v", "a"][at % 3];
            let mut joining = joining(&format!("{model}{at}"), "r", "cpu:1;gpu:1", &[]);
            let gpus = joining.description.offer.sets.get_mut(&Resource::Gpu).unwrap();
            gpus[0].labels = Labels::new([("name", model)]).unwrap();
            large.inner.apply(input::RegisterNode { joining }).unwrap();
        }
        let app = large.app_of("alice");
        let mut gang = |id| {
            let asked = json!({"id": id, "gang": id, "count": 8, "resources": {"gpu": 1}});
            large.call(app, Some(asked), &[])
        };
        let [.., last] = ["a", "b", "c", "d"].map(&mut gang);
        let models = Vec::from_iter(last.grants.iter().map(|(_, node)| &node.as_str()[..1]));
        assert_eq!(models, [models[0]; 8]);
        last.work
    };
    let [few, many] = [300, 3000].map(work_on);
    assert!(many < 2 * few, "{few} on few nodes, and {many} on many");
}
