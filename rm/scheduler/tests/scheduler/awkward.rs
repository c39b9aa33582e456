//! Seeded workloads that are legal and awkward: every field of an ask, at small and huge sizes.
//! `AWKWARD_SEEDS=200` runs more of them.

use creel_common::ids::AppId;
use creel_common::labels::Labels;
use creel_common::lifecycle::WaitReason;
use creel_common::sharing::PlacementPolicy::{Auto, Pack, Spread};
use creel_common::time::Span;
use creel_common::topology::LinkKind;
use creel_scheduler::*;
use fastrand::Rng;
use serde_json::{Value, json};

use crate::cluster::settings;
use crate::engine::{BUDGET, Engine};
use crate::hardware::two_sockets;

const NODES: usize = 300;
const STEPS: usize = 14;
/// Besides placing, a slice has a share for each of waking, ranking and its last attempt.
const MOST_WORK: usize = 6 * BUDGET;
/// A gang is granted in one slice, whatever else is.
const LARGEST_GANG: usize = 600;
const MOST_CHANGES: usize = 3 * BUDGET;
/// Each of the other users may have a slice before the quiet one does.
const MOST_SLICES_WAITED: usize = 4;
const USERS: [&str; 2] = ["first", "second"];

fn node(number: usize) -> RegisteringNode {
    let mut node = two_sockets(&format!("n{number}"), 2, &[(0, 1, LinkKind::NvLink, 50)]);
    node.description.rack = format!("/r{}", number / 20).parse().unwrap();
    let labels = [("speed", (number * 7 % 97).to_string()), ("zone", format!("z{}", number % 3))];
    node.description.labels = Labels::new(labels).unwrap();
    node
}

struct Generator {
    random: Rng,
    ids: usize,
}

impl Generator {
    fn size(&mut self, huge: usize) -> usize {
        if self.random.bool() { self.random.usize(1..=3) } else { self.random.usize(1..=huge) }
    }

    /// Some of them are not there.
    fn names(&mut self, prefix: &str, present: usize, huge: usize) -> Value {
        let count = self.size(huge);
        (0..count).map(|_| format!("{prefix}{}", self.random.usize(..present + count))).collect()
    }

    fn expression(&mut self) -> String {
        let key = ["name", "zone", "gpu.index", "absent"][self.random.usize(..4)];
        let value = ["n", "z", "", "none"][self.random.usize(..4)];
        let terms =
            (0..self.size(80)).map(|_| format!("{key}=={value}{}", self.random.usize(..400)));
        Vec::from_iter(terms).join("||")
    }

    fn pick(&mut self, choices: Value) -> Value {
        choices[self.random.usize(..choices.as_array().unwrap().len())].clone()
    }

    fn field(&mut self, name: &str) -> Value {
        match name {
            "count" => self.size(LARGEST_GANG).into(),
            "resources" => self.pick(json!([
                {"cpu": 0.1}, {"cpu": 2, "gpu": 0.3}, {"cpu": 1, "gpu": 1}, {"cpu": 4, "gpu": 2},
                {"cpu": 1, "gpu": 3}, {"cpu": 12}, {"cpu": 1, "memory": "12GiB"}, {"cpu": 99}
            ])),
            "nodes" | "avoid_nodes" => self.names("n", NODES, 3000),
            "racks" => self.names("/r", NODES / 20, 1000),
            "needs_labels" => self.pick(json!([["zone"], ["absent"], vec!["speed"; 3000]])),
            "needs_capabilities" => json!(["not-invented-yet"]),
            "constraint" => self.expression().into(),
            "prefer" => {
                (0..self.size(6)).map(|_| self.expression()).chain(["max(speed)".into()]).collect()
            }
            "prefer_cached" => {
                (0..self.size(64)).map(|it| format!("example.org/image:{it}")).collect()
            }
            "relax_locality" | "exclusive_cpus" => self.random.bool().into(),
            "relax_to" => "rack".into(),
            "locality_wait" => self.pick(json!(["0s", "2s", "1h"])),
            "priority" => self.random.i32(-2..=2).into(),
            "max_per_node" | "max_per_rack" => self.size(30).into(),
            "numa" | "gpu_link" => self.pick(json!(["require", "prefer", "ignore"])),
            "partition" => "elsewhere".into(),
            "launch" => json!({"command": ["true"], "env": {"X": "x".repeat(self.size(100_000))}}),
            _ => unreachable!("{name}"),
        }
    }

    fn terms(&mut self) -> Value {
        const COMMON: [&str; 4] = ["count", "resources", "constraint", "prefer"];
        const OTHERS: [&str; 14] = [
            "nodes",
            "avoid_nodes",
            "racks",
            "needs_labels",
            "prefer_cached",
            "relax_locality",
            "exclusive_cpus",
            "relax_to",
            "locality_wait",
            "priority",
            "max_per_node",
            "max_per_rack",
            "numa",
            "gpu_link",
        ];
        let mut ask = json!({});
        let rare = ["launch", "needs_capabilities", "partition"];
        for (names, one_in) in [(&COMMON[..], 2), (&OTHERS, 6), (&rare, 20)] {
            for name in names {
                if self.random.usize(..one_in) == 0 {
                    ask[name] = self.field(name);
                }
            }
        }
        ask
    }

    fn asks(&mut self) -> Vec<Value> {
        let mut asks = match self.random.u8(..8) {
            // Very many, of few or of many sizes.
            0 => {
                let (sizes, nodes) = (self.size(3000), self.random.bool());
                let ask = |at: usize| {
                    let nodes = Vec::from_iter(nodes.then(|| format!("n{}", at % NODES)));
                    json!({"resources": {"cpu": 7, "memory": 9000 + at % sizes}, "nodes": nodes})
                };
                (0..3000).map(ask).collect()
            }
            1 | 2 => {
                let (members, same_rack) = (self.size(4), self.random.u8(..3) == 0);
                let mut gang = Vec::from_iter((0..members).map(|_| self.terms()));
                for ask in &mut gang {
                    ask.as_object_mut().unwrap().remove("partition");
                    ask["count"] = self.size(LARGEST_GANG / members).into();
                    (ask["gang"], ask["same_rack"]) = ("all".into(), same_rack.into());
                    if self.random.u8(..3) == 0 {
                        ask["within"] = "zone".into();
                    }
                }
                gang
            }
            _ => (0..self.size(4)).map(|_| self.terms()).collect(),
        };
        for ask in &mut asks {
            self.ids += 1;
            ask["id"] = format!("r{}", self.ids).into();
            // Each grant of the costliest is a search of its own, which would make the test slow.
            if ask["gang"].is_null() && !(ask["prefer"].is_null() && ask["constraint"].is_null()) {
                ask["count"] = ask["count"].as_u64().unwrap_or(1).min(5).into();
            }
        }
        asks
    }
}

fn step(engine: &mut Engine, generator: &mut Generator, apps: &mut [AppId]) {
    let (random, now) = (&mut generator.random, engine.cluster.now);
    let at = random.usize(..apps.len());
    let app = apps[at];
    match random.u8(..14) {
        0 => {
            engine.apply(input::Kill { app, by: String::new() }).unwrap();
            apps[at] = engine.app_of(USERS[at % USERS.len()]);
        }
        1 | 2 => {
            let release = engine.of(app).map(|it| it.container).filter(|_| random.bool()).collect();
            engine.call(app, Allocation { release, ..Allocation::default() }).unwrap();
        }
        3 => {
            let first = random.usize(..NODES / 20) * 20;
            for number in first..first + 20 {
                let node = format!("n{number}").parse().unwrap();
                engine.apply(input::Drain { node, deadline: Some(now) }).unwrap();
            }
        }
        4 => drop(engine.apply(input::RegisterNode { joining: node(NODES + random.usize(..99)) })),
        5 => drop(engine.apply(input::Reload { settings: engine.cluster.settings.clone() })),
        6 => {
            let names = generator.names("n", NODES, 3000);
            let names = names.as_array().unwrap().iter().filter_map(|it| it.as_str()?.parse().ok());
            let call = Allocation { blacklist_add: names.collect(), ..Allocation::default() };
            engine.call(app, call).unwrap();
        }
        _ => {
            // Only a field that needs another, which the generator does not see to, may be refused.
            if let Err(problem) = engine.ask(app, generator.asks()) {
                assert!(problem.detail.contains("exclusive_cpus"), "{problem}");
            }
        }
    }
}

fn run(seed: u64) -> usize {
    let mut generator = Generator { random: Rng::with_seed(seed), ids: 0 };
    let placement = [Auto, Spread, Pack][seed as usize % 3];
    let nodes = (0..NODES).map(node);
    let guaranteed = json!({"guaranteed": "40%"});
    let queues =
        json!({"first": guaranteed, "second": guaranteed, "quiet": {"preemptible": false}});
    let queues = if seed.is_multiple_of(2) { Settings::default() } else { settings(queues) };
    // Short enough for some to come due.
    let [preemption_grace, reserve_after] = [Span::from_secs(1); 2];
    let mut engine =
        Engine::new(Settings { placement, preemption_grace, reserve_after, ..queues }, nodes);
    let mut apps = Vec::from_iter((0..4).map(|at| engine.app_of(USERS[at % USERS.len()])));
    // It holds more than the others begin with, so they are ahead of it in line.
    let (quiet, mut asked) = (engine.app_of("quiet"), 0);
    let room = json!({"id": "room", "count": 40, "resources": {"cpu": 8}, "max_per_node": 1});
    engine.ask(quiet, vec![room]).unwrap();
    engine.settle();
    // Under `pack` it needs the nodes ranked too, which takes three turns.
    let patience = MOST_SLICES_WAITED * if placement == Pack { 4 } else { 1 };
    for _ in 0..STEPS {
        step(&mut engine, &mut generator, &mut apps);
        asked += 1;
        let id = format!("quiet{asked}");
        engine
            .ask(quiet, vec![json!({"id": id, "resources": {"cpu": 0.1, "memory": 16}})])
            .unwrap();
        let is_served = |engine: &Engine| {
            engine.of(quiet).any(|it| it.request_id.as_str() == id)
                || engine.reasons(quiet, 99).last() != Some(&WaitReason::Scheduling)
        };
        let mut waited = 0;
        while !is_served(&engine) && waited <= patience {
            let before = engine.live.len();
            engine.slice();
            // Grants to those who hold less are only fair.
            waited += usize::from(engine.live.len() <= before);
        }
        assert!(waited <= patience, "seed {seed}: the quiet user waited {waited} slices");
        if generator.random.bool() {
            engine.end_errand();
        }
        engine.cluster.now = engine.cluster.now + Span::from_millis(generator.random.u64(..600));
    }
    engine.settle();
    let Engine { most_work, most_changes, .. } = engine;
    assert!(most_work <= MOST_WORK, "seed {seed}: one input took {most_work}");
    assert!(most_changes <= MOST_CHANGES, "seed {seed}: one slice changed {most_changes}");
    for app in apps {
        let is_forgotten = engine.reasons(app, 3).contains(&WaitReason::Scheduling);
        assert!(!is_forgotten, "seed {seed}: a request of {app} has room, and waits");
    }
    engine.errands_begun
}

#[test]
fn no_input_takes_long_and_nothing_is_forgotten() {
    let seeds = std::env::var("AWKWARD_SEEDS").map_or(9, |it| it.parse().unwrap());
    let errands: usize = (0..seeds).map(run).sum();
    assert!(errands > 0, "no workload was awkward enough");
}
