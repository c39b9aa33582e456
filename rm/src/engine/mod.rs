//! The one thread that owns the scheduler, and the mailboxes and timers that last as long as its term.

pub(crate) mod aside;
mod clock;
mod committer;
mod liveness;
pub mod mailboxes;
mod pacing;
mod slices;
mod term;
mod timings;
mod turns;

use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender, TrySendError};
use std::time::Instant;

use anyhow::Result;
use creel_common::problem::{Code, Problem};
use creel_common::server::{CallerName, caller_name};
use creel_common::time::Timestamp;
use creel_scheduler::{Apply, Output, Scheduler, State, Writer, within};
use tokio::sync::{mpsc as async_mpsc, oneshot};

pub use clock::Clock;
pub use term::{RESOURCE_MANAGER, Term, TermFailure};
pub use timings::Timings;

use crate::store::Store;
use aside::Askers;
use mailboxes::Mailboxes;
use slices::Decider;

/// Enough for every node of a large cluster to register at once.
const QUEUED_COMMANDS: usize = 65_536;
/// How far deciding may run ahead of the disk.
const UNCOMMITTED_SLICES: usize = 128;
/// In plain attempts, of about a microsecond. A longer search or question goes to another thread.
const LONGEST_SEARCH: usize = 2048;

type Command = Box<dyn FnOnce(&mut Writer<'_>) -> Reply + Send>;
/// Hands a command's result to its caller.
type Reply = Box<dyn FnOnce() + Send>;
type Commands = SyncSender<(CallerName, Command)>;

/// What one slice decided. Nobody hears of it before its journal is stored.
struct Slice {
    output: Output,
    replies: Vec<Reply>,
}

pub struct Engine {
    commands: Arc<Commands>,
    askers: Askers,
    timings: Arc<Timings>,
}

impl Engine {
    /// The receiver gets the error that ends the engine. Otherwise it ends when dropped.
    pub fn start(
        scheduler: Scheduler,
        store: Store,
        mailboxes: Arc<Mailboxes>,
        clock: Clock,
        timings: Arc<Timings>,
    ) -> Result<(Self, oneshot::Receiver<anyhow::Error>)> {
        let (commands, queued) = mpsc::sync_channel(QUEUED_COMMANDS);
        let (slices, decided) = async_mpsc::channel(UNCOMMITTED_SLICES);
        let failure = committer::spawn(decided, store, mailboxes, clock, timings.clone())?;
        let engine =
            Self { commands: commands.into(), askers: Askers::new(), timings: timings.clone() };
        let own = Arc::downgrade(&engine.commands);
        let decider = Decider::new(scheduler, (own, queued), slices, clock, timings);
        std::thread::Builder::new().name("engine".to_owned()).spawn(|| decider.run())?;
        Ok((engine, failure))
    }

    /// Takes a quick look at the scheduler. The result comes once all that it saw is on disk.
    pub async fn read<T: Send + 'static>(
        &self,
        view: impl FnOnce(&Scheduler, Timestamp) -> T + Send + 'static,
    ) -> Result<T, Problem> {
        self.write(|scheduler| view(scheduler, scheduler.now())).await
    }

    /// Reads what may take long. One that does is begun again, by [`Self::ask_at_length`].
    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl Fn(&State, Timestamp) -> T + Send + 'static,
    ) -> Result<T, Problem> {
        let tried =
            self.read(|it, now| within(LONGEST_SEARCH, || question(it, now)).ok_or(question));
        match tried.await? {
            Ok(answer) => Ok(answer),
            Err(question) => Box::pin(self.ask_at_length(question)).await,
        }
    }

    /// Reads a snapshot, on another thread.
    pub async fn ask_at_length<T: Send + 'static>(
        &self,
        question: impl FnOnce(&State, Timestamp) -> T + Send + 'static,
    ) -> Result<T, Problem> {
        let turn = self.askers.turn().await;
        let snapshot = self.read(|it, now| {
            let began = Instant::now();
            (Box::new(it.snapshot()), now, began.elapsed())
        });
        let ((state, now, took), (sender, answer)) = (snapshot.await?, oneshot::channel());
        let spawned = aside::spawn(move || {
            let began = Instant::now();
            let answer = question(&state, now);
            // First, so that the caller's next step need not copy what it shares.
            drop(state);
            drop(sender.send(answer));
            aside::rest(took, began.elapsed());
            drop(turn);
        });
        spawned.map_err(Problem::internal)?;
        answer.await.map_err(Problem::internal)
    }

    /// Reads and applies inputs in one step, which is stored as one. The result comes once it is.
    pub async fn write<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Writer<'_>) -> T + Send + 'static,
    ) -> Result<T, Problem> {
        let ((sender, receiver), queued) = (oneshot::channel(), Instant::now());
        self.queue(Box::new(move |scheduler| {
            let result = command(scheduler);
            Box::new(move || drop(sender.send(result)))
        }))?;
        let result = receiver.await.map_err(|_| recovering())?;
        self.timings.commands.observe(queued.elapsed().as_secs_f64());
        Ok(result)
    }

    /// Applies an input, for a caller that needs no answer.
    pub fn tell(&self, input: impl Apply + Send + 'static) -> Result<(), Problem> {
        self.queue(Box::new(move |scheduler| {
            let _ = scheduler.apply(input);
            Box::new(|| ())
        }))
    }

    fn queue(&self, command: Command) -> Result<(), Problem> {
        self.commands.try_send((caller_name(), command)).map_err(|error| match error {
            TrySendError::Full(_) => Problem::new(
                Code::Unavailable,
                "the resource manager is overloaded; try again shortly",
            ),
            TrySendError::Disconnected(_) => recovering(),
        })
    }
}

pub fn recovering() -> Problem {
    Problem::new(
        Code::Unavailable,
        "the resource manager is stopping, has stopped leading, or could not store its state, as on a full disk; its log has the cause; try again shortly",
    )
}
