//! How many tasks land on a preferred host, and how long they wait, on a cluster that is 80% full.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use creel_common::time::Span;
use creel_common::wire::AllocateCall;
use creel_load::{GrantChecker, Granted, Layout, LoadTest, RouteConnection};
use tokio::sync::{Mutex, Notify, mpsc};
use tokio::time::Instant;

use crate::Args;
use crate::report::Section;
use crate::report::Target::{AtLeast, AtMost};

const LAYOUT: Layout = Layout { nodes: 100, slots: 8, racks: 5, has_gpus: false };
const MASTERS: usize = 10;
const ARRIVALS_PER_SECOND: f64 = 128.0;
/// The tasks that arrive in these seconds count.
const COUNTED: std::ops::Range<f64> = 12.0..37.0;

#[derive(Clone, Copy)]
struct Task {
    arrival_secs: f64,
    length: Duration,
    hosts: [usize; 3],
}

/// Of one task that counts.
struct Outcome {
    is_node_local: bool,
    wait: Duration,
}

/// The same tasks as YARN was measured with. They go on arriving while the last that count may still wait.
fn tasks() -> Vec<Task> {
    let mut state = 1_u64;
    // SplitMix64.
    let mut uniform = || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) >> 11) as f64 / (1_u64 << 53) as f64
    };
    let (mut tasks, mut arrival_secs) = (Vec::new(), 0.0);
    while arrival_secs < COUNTED.end + 10.0 {
        arrival_secs -= (1.0 - uniform()).ln() / ARRIVALS_PER_SECOND;
        let (length, mut hosts) = (Duration::from_secs_f64(2.0 + 6.0 * uniform()), Vec::new());
        while hosts.len() < 3 {
            let host = (LAYOUT.nodes as f64 * uniform()) as usize;
            if !hosts.contains(&host) {
                hosts.push(host);
            }
        }
        tasks.push(Task { arrival_secs, length, hosts: [hosts[0], hosts[1], hosts[2]] });
    }
    tasks
}

pub async fn run(args: &Args) -> Result<()> {
    let rows =
        Section::new("Locality: 100 nodes of 8 slots, 128 tasks/s", args.repeat(sample).await?);
    let mean = |all: &Vec<Outcome>, figure: fn(&Outcome) -> f64| {
        all.iter().map(figure).sum::<f64>() / all.len() as f64
    };
    rows.figure("tasks counted", |all| all.len() as f64);
    rows.judge("% node-local", AtLeast(99.5), |all| {
        mean(all, |it| 100.0 * f64::from(it.is_node_local))
    });
    rows.judge("mean wait, ms", AtMost(10.0), |all| mean(all, |it| it.wait.as_secs_f64() * 1e3));
    Ok(())
}

async fn sample(args: &Args) -> Result<Vec<Outcome>> {
    let mut manager = args.start_manager().await?;
    let mut test = LoadTest::new(&manager, LAYOUT)?;
    test.join_nodes().await?;
    let (tasks, (outcomes, mut arrived)) = (tasks(), mpsc::unbounded_channel());
    let start = Instant::now() + Duration::from_millis(500);
    for number in 0..MASTERS {
        let [to_send, to_poll] = test.submit().await?;
        let own = (0..).zip(&tasks).skip(number).step_by(MASTERS);
        let agenda = own.map(|(request, task)| {
            ((start + Duration::from_secs_f64(task.arrival_secs), request), Step::Ask(*task))
        });
        let checker = GrantChecker::new(test.fleet.clone(), false);
        let books =
            Mutex::new(Books { checker, agenda: agenda.collect(), waiting: HashMap::new() });
        let master = Arc::new(Master { books, agenda_changed: Notify::new() });
        test.spawn(master.clone().send(to_send));
        test.spawn(master.poll(to_poll, outcomes.clone()));
    }
    let counted = tasks.iter().filter(|task| COUNTED.contains(&task.arrival_secs)).count();
    let mut all = Vec::new();
    while all.len() < counted {
        let next = async { arrived.recv().await.context("the masters have ended") };
        all.push(test.during(next).await?);
    }
    test.check().await?;
    test.stop().await;
    manager.kill().await?;
    Ok(all)
}

enum Step {
    Ask(Task),
    Release(Granted),
}

struct Books {
    checker: GrantChecker,
    /// By when it is due, and its request.
    agenda: BTreeMap<(Instant, u64), Step>,
    /// Each with its arrival.
    waiting: HashMap<u64, (Task, Instant)>,
}

/// It sends on one connection while it polls on another.
struct Master {
    books: Mutex<Books>,
    agenda_changed: Notify,
}

impl Master {
    async fn send(self: Arc<Self>, mut connection: RouteConnection) -> Result<Infallible> {
        loop {
            let (mut books, mut call) = (self.books.lock().await, AllocateCall::default());
            while let Some(due) =
                books.agenda.first_entry().filter(|it| it.key().0 <= Instant::now())
            {
                match due.remove_entry() {
                    ((arrival, request), Step::Ask(task)) => {
                        call.ask.push(books.checker.ask_near(request, task.hosts)?);
                        books.waiting.insert(request, (task, arrival));
                    }
                    (_, Step::Release(granted)) => {
                        call.release.push(books.checker.release(&granted))
                    }
                }
            }
            let next = books.agenda.keys().next().map(|(time, _)| *time);
            drop(books);
            if call != AllocateCall::default() {
                connection.post(&call).await?;
            }
            let changed = self.agenda_changed.notified();
            match next {
                Some(time) => drop(tokio::time::timeout_at(time, changed).await),
                None => changed.await,
            }
        }
    }

    async fn poll(
        self: Arc<Self>,
        mut connection: RouteConnection,
        outcomes: mpsc::UnboundedSender<Outcome>,
    ) -> Result<Infallible> {
        let mut call = AllocateCall { wait: Some(Span::from_secs(10)), ..AllocateCall::default() };
        loop {
            let reply = connection.post(&call).await?;
            let mut books = self.books.lock().await;
            for grant in books.checker.read(&reply)?.grants {
                let (task, arrival) =
                    books.waiting.remove(&grant.request).context("a task was granted twice")?;
                if COUNTED.contains(&task.arrival_secs) {
                    let wait = arrival.elapsed();
                    outcomes.send(Outcome { is_node_local: grant.is_node_local, wait })?;
                }
                let end = Instant::now() + task.length;
                books.agenda.insert((end, grant.request), Step::Release(grant));
                self.agenda_changed.notify_one();
            }
            call.ack = Some(books.checker.cursor());
        }
    }
}
