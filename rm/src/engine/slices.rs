//! The engine's thread: some commands, some scheduling, and the slice goes to be stored.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use creel_common::server::{CallerName, allow_huge_pages};
use creel_common::time::Timestamp;
use creel_scheduler::{Scheduler, input};
use tokio::sync::mpsc::Sender;

use super::aside::{self, SNAPSHOTS_AT_ONCE};
use super::turns::Turns;
use super::{Clock, Command, Commands, LONGEST_SEARCH, QUEUED_COMMANDS, Reply, Slice, Timings};

/// A slice takes a few milliseconds, which is the most that it adds to anyone's call.
const TIME_FOR_COMMANDS: Duration = Duration::from_millis(1);
const ATTEMPTS_PER_SLICE: usize = 512;
/// Room that has just been freed is granted while its nodes are still in the processor's cache.
const CHANGES_PER_SLICE: usize = 64;
/// Work that no command is waiting for keeps in step with the disk, since the next call's commit
/// will have all that has gathered.
const WAIT_FOR_DISK: Duration = Duration::from_micros(200);
/// From this size on, the scheduler waits mostly for memory.
const NODES_FOR_HUGE_PAGES: usize = 500;

pub struct Decider {
    scheduler: Scheduler,
    /// For errands to send their results by. The thread ends when the engine is dropped.
    own: Weak<Commands>,
    commands: Receiver<(CallerName, Command)>,
    turns: Turns<Command>,
    /// Each errand has a clone.
    errands: Arc<()>,
    slices: Sender<Slice>,
    clock: Clock,
    timings: Arc<Timings>,
}

impl Decider {
    pub fn new(
        scheduler: Scheduler,
        (own, commands): (Weak<Commands>, Receiver<(CallerName, Command)>),
        slices: Sender<Slice>,
        clock: Clock,
        timings: Arc<Timings>,
    ) -> Self {
        let (turns, errands) = (Turns::new(), Arc::default());
        Self { scheduler, own, commands, turns, errands, slices, clock, timings }
    }

    pub fn run(mut self) {
        let is_large = Once::new();
        // None of the inputs in this file is ever refused.
        let _ =
            self.scheduler.at(self.clock.now()).apply(input::Delegate { above: LONGEST_SEARCH });
        while self.await_work() {
            if self.scheduler.running_nodes() >= NODES_FOR_HUGE_PAGES {
                is_large.call_once(|| allow_huge_pages(true));
            }
            let began = Instant::now();
            let replies = self.run_commands(began);
            let schedule = input::Schedule { budget: ATTEMPTS_PER_SLICE };
            let _ = self.scheduler.at(self.clock.now()).apply(schedule);
            self.begin_errand();
            let output = self.scheduler.take_output();
            self.timings.slices.observe(began.elapsed().as_secs_f64());
            if self.slices.blocking_send(Slice { output, replies }).is_err() {
                return;
            }
        }
    }

    /// False once the engine has been dropped.
    fn await_work(&mut self) -> bool {
        while self.turns.waiting() == 0 {
            let until = |deadline: Timestamp| deadline.since(self.clock.now()).duration();
            let idle = match self.scheduler.next_deadline() {
                _ if self.may_begin_errand() => Duration::ZERO,
                deadline => deadline.map_or(Duration::MAX, until),
            };
            let is_ahead = self.slices.capacity() < self.slices.max_capacity();
            match self.commands.recv_timeout(if is_ahead { idle.max(WAIT_FOR_DISK) } else { idle })
            {
                Ok((caller, command)) => self.turns.push(caller, command),
                Err(RecvTimeoutError::Timeout) if is_ahead && !self.slices.is_closed() => {}
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return false,
            }
        }
        true
    }

    fn run_commands(&mut self, began: Instant) -> Vec<Reply> {
        let Self { scheduler, commands, turns, clock, .. } = self;
        let (mut replies, mut last) = (Vec::new(), began);
        while replies.is_empty()
            || last - began < TIME_FOR_COMMANDS && scheduler.changes_in_output() < CHANGES_PER_SLICE
        {
            let arrived = commands.try_iter().take(QUEUED_COMMANDS.saturating_sub(turns.waiting()));
            arrived.for_each(|(caller, command)| turns.push(caller, command));
            let run = |command: Command| {
                replies.push(command(&mut scheduler.at(clock.now())));
                let before = std::mem::replace(&mut last, Instant::now());
                last - before
            };
            if !turns.serve(run) {
                break;
            }
        }
        replies
    }

    fn may_begin_errand(&self) -> bool {
        self.scheduler.has_errand() && Arc::strong_count(&self.errands) <= SNAPSHOTS_AT_ONCE
    }

    fn begin_errand(&mut self) {
        if !self.may_begin_errand() {
            return;
        }
        let began = Instant::now();
        let begun = self.scheduler.at(self.clock.now()).apply(input::BeginErrand {});
        let Ok(Some(errand)) = begun else { return };
        let (took, own, counted) = (began.elapsed(), self.own.clone(), self.errands.clone());
        let spawned = aside::spawn(move || {
            let caller = errand.user().map(|it| CallerName::from(it.as_str())).unwrap_or_default();
            let outcome = catch_unwind(AssertUnwindSafe(|| errand.run()));
            aside::rest(took, began.elapsed());
            let end: Command = Box::new(move |scheduler| {
                drop(counted);
                // A panic ends the term, as it would have on this thread.
                let _ = scheduler.apply(outcome.unwrap_or_else(|cause| resume_unwind(cause)));
                Box::new(|| ())
            });
            // It fails only once the term is over.
            let _ = own.upgrade().map(|own| own.send((caller, end)));
        });
        spawned.expect("no thread can be started, so the term must end");
    }
}
