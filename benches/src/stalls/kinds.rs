//! The heavy calls. Their sizes are for 10,000 nodes, and shrink with a smaller cluster.

use creel_load::Fleet;
use serde_json::{Value, json};

use crate::caller::Asks;

const FULL_SIZE: usize = 10_000;
const EXPRESSION_BYTES: usize = 4096;

pub struct Kind {
    pub name: &'static str,
    pub title: &'static str,
    /// What an application of the heavy user's has asked for, before the measurement.
    pub holds: fn(Round) -> Asks,
    pub call: Call,
}

#[derive(Clone, Copy)]
pub enum Call {
    /// By a new application, which is killed once it has its grants.
    Allocate(fn(Round) -> Asks),
    DryRun(fn(Round) -> Value),
    Explain,
    Register,
    /// Another application then takes its place.
    Kill,
    /// By a new application in a queue that is owed room, which is killed once its victims have notice.
    Preempt(fn(Round) -> Asks),
    /// By the admin, with a queue's weight changed.
    Reload,
}

pub const KINDS: &[Kind] = &[
    Kind {
        name: "prefer",
        title: "a GPU with 16 prefer items of 4 KiB",
        holds: nothing,
        call: Call::Allocate(|round| Asks::one(1, round.long_preferences())),
    },
    Kind {
        name: "constraints",
        title: "100 asks with unmet 4 KiB constraints",
        holds: nothing,
        call: Call::Allocate(|round| Asks::waiting(100, |at| round.long_constraint(at))),
    },
    Kind {
        name: "max-per-rack",
        title: "5,000 with max_per_rack",
        holds: nothing,
        call: Call::Allocate(|round| Asks::one(round.scaled(5000), json!({"max_per_rack": 20}))),
    },
    Kind {
        name: "max-per-node",
        title: "10,000 with max_per_node",
        // Half of each of half the nodes.
        holds: |round| {
            Asks::one(round.scaled(5000), json!({"resources": {"cpu": 32, "memory": "32GiB"}}))
        },
        call: Call::Allocate(|round| Asks::one(round.scaled(10_000), json!({"max_per_node": 1}))),
    },
    Kind {
        name: "names",
        title: "3,000 asks, each constrained to a name",
        holds: nothing,
        call: Call::Allocate(|round| {
            let on_node = |at| json!({"constraint": format!("name == {}", round.fleet.names[at])});
            Asks::each(round.scaled(3000), on_node)
        }),
    },
    Kind {
        name: "dry-run-constraint",
        title: "a dry run with a 4 KiB constraint",
        holds: nothing,
        call: Call::DryRun(|round| round.long_constraint(0)),
    },
    Kind {
        name: "dry-run-prefer",
        title: "a dry run with 16 prefer items of 4 KiB",
        holds: nothing,
        call: Call::DryRun(|round| round.long_preferences()),
    },
    Kind {
        name: "explain",
        title: "explaining 1,000 waiting asks",
        holds: waiting_asks,
        call: Call::Explain,
    },
    Kind {
        name: "gang",
        title: "a gang of 10,000",
        holds: nothing,
        call: Call::Allocate(|round| Asks::one(round.scaled(10_000), json!({"gang": "all"}))),
    },
    Kind {
        name: "gpu-gang",
        title: "a gang of 1,000 GPUs with prefer",
        holds: nothing,
        call: Call::Allocate(|round| {
            let terms =
                json!({"gang": "all", "resources": {"gpu": 1}, "prefer": ["max(gpu.memory)"]});
            Asks::one(round.scaled(1000), terms)
        }),
    },
    Kind {
        name: "asks",
        title: "a call of 50,000 asks",
        holds: nothing,
        call: Call::Allocate(|round| Asks::each(round.scaled(50_000), |_| json!({}))),
    },
    Kind {
        name: "kill",
        title: "killing 100,000 containers",
        holds: many_containers,
        call: Call::Kill,
    },
    Kind {
        name: "preempt",
        title: "preempting 10,000 of 100,000 containers",
        holds: many_containers,
        call: Call::Preempt(|round| {
            Asks::one(round.scaled(1000), json!({"resources": {"cpu": 64}}))
        }),
    },
    Kind {
        name: "register",
        title: "register, with 100,000 containers",
        holds: many_containers,
        call: Call::Register,
    },
    Kind {
        name: "reload",
        title: "a reload, with 1,000 waiting asks",
        holds: waiting_asks,
        call: Call::Reload,
    },
];

fn nothing(_: Round) -> Asks {
    Asks::default()
}

fn many_containers(round: Round) -> Asks {
    Asks::one(round.scaled(100_000), json!({}))
}

fn waiting_asks(round: Round) -> Asks {
    Asks::waiting(round.scaled(1000), |at| json!({"constraint": format!("cpu > {}", 1000 + at)}))
}

/// One turn of the heavy user's loop.
#[derive(Clone, Copy)]
pub struct Round<'a> {
    fleet: &'a Fleet,
    pub number: usize,
}

impl<'a> Round<'a> {
    pub fn new(fleet: &'a Fleet, number: usize) -> Self {
        Self { fleet, number }
    }

    fn scaled(self, count: usize) -> usize {
        (count * self.fleet.names.len().min(FULL_SIZE)).div_ceil(FULL_SIZE)
    }

    /// It asks for any of many labels that nothing has. No two are alike, so no cache helps.
    fn long_expression(self, prefix: &str, item: usize) -> String {
        let mut text = format!("{prefix}r{}i{item}", self.number);
        for term in (0..).map(|key| format!("||{prefix}k{key}")) {
            if text.len() + term.len() > EXPRESSION_BYTES {
                break;
            }
            text += &term;
        }
        text
    }

    fn long_constraint(self, item: usize) -> Value {
        json!({"constraint": self.long_expression("", item)})
    }

    fn long_preferences(self) -> Value {
        let prefer = Vec::from_iter((0..16).map(|item| self.long_expression("gpu.", item)));
        json!({"resources": {"gpu": 1}, "prefer": prefer})
    }
}
