//! One supervisor's life: claim the container, run it, clear up after it, and record its exit.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Context;
use creel_common::lifecycle::CompletionReason;
use creel_common::node::Exit;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigHandler, Signal as NamedSignal, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, setsid};
use rustix::process::{Signal, WaitOptions, WaitStatus, getpid, kill_process_group, wait};

use super::processes::{ProcessIdentity, ProcessTree};
use super::{Claim, Job, Notice, task, watched_signals};

/// How often to look again for processes that are being killed.
const KILL_INTERVAL: Duration = Duration::from_millis(50);

pub fn supervise(job: &Job, boot_id: String) {
    // Before the claim, from which moment the node manager may move it.
    let pinned = job.affinity.assume().context("cannot pin it to its CPUs");
    let claimed = detach().and_then(|signals| {
        let is_first =
            job.markers.try_claim(&Claim { supervisor: ProcessIdentity::own()?, boot_id })?;
        Ok(is_first.then_some(signals))
    });
    let signals = match claimed {
        Ok(Some(signals)) => signals,
        Ok(None) => return,
        Err(error) => {
            return Notice {
                id: job.id,
                failure: Some(format!("cannot record the launch: {error}")),
            }
            .send();
        }
    };
    let started = pinned.and_then(|()| task::start(job));
    if started.is_ok() {
        // If the disk is full, the container has no `started` event, and runs all the same.
        let _ = job.markers.record_start(&job.discovery);
    }
    Notice { id: job.id, failure: None }.send();
    let _ = File::options().write(true).open("/dev/null").map(dup2_stdout);

    let exit = match started {
        Ok(leader) => Family { leader, status: None, signals }.run_to_end(job),
        Err(error) => Exit::new(CompletionReason::LaunchFailed, format!("{error:#}")),
    };
    // The exit is known only here, so it waits out a full disk.
    while job.markers.record_exit(&exit).is_err_and(|error| error.kind() != ErrorKind::NotFound) {
        std::thread::sleep(Duration::from_secs(1));
    }
}

/// Leaves the node manager's session and its pipes, and becomes the parent of all orphans below.
fn detach() -> io::Result<SignalFd> {
    setsid()?;
    nix::sys::prctl::set_name(c"creel-supervise")?;
    nix::sys::prctl::set_child_subreaper(true)?;
    // SAFETY: restoring the default installs no handler. Ignoring it would lose the exit status.
    unsafe { signal(NamedSignal::SIGCHLD, SigHandler::SigDfl) }?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null)?;
    dup2_stderr(&null)?;
    Ok(SignalFd::with_flags(&watched_signals(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

/// The container's processes: the one that was started, and all that descend from it.
struct Family {
    leader: Pid,
    /// How the leader ended, once it has been reaped.
    status: Option<WaitStatus>,
    signals: SignalFd,
}

impl Family {
    fn run_to_end(mut self, job: &Job) -> Exit {
        let deadline = job.timeout.map(|timeout| Instant::now() + timeout.duration());
        let mut reason = CompletionReason::Exited;
        let mut is_told_to_stop = false;
        while self.reap() && self.status.is_none() && reason == CompletionReason::Exited {
            if is_told_to_stop {
                reason = CompletionReason::Killed;
            } else if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                reason = CompletionReason::TimedOut;
            } else {
                is_told_to_stop = self.pause(deadline);
            }
        }

        let mut notes = Vec::new();
        if let Some(timeout) = job.timeout.filter(|_| reason == CompletionReason::TimedOut) {
            notes.push(format!("it ran past its timeout of {timeout}"));
        }
        if reason != CompletionReason::Exited && !self.ends_on_term(job.stop_grace.duration()) {
            notes.push(format!("it was still running {} after SIGTERM", job.stop_grace));
        }
        while self.reap() {
            self.signal(Signal::KILL);
            self.pause(Some(Instant::now() + KILL_INTERVAL));
        }

        let signal = self.status.and_then(WaitStatus::terminating_signal);
        notes.extend(signal.map(|number| match NamedSignal::try_from(number) {
            Ok(name) => format!("it was ended by {name}"),
            Err(_) => format!("it was ended by signal {number}"),
        }));
        let exit_code =
            self.status.and_then(WaitStatus::exit_status).or(signal.map(|number| 128 + number));
        Exit { reason, exit_code, diagnostics: notes.join("; ") }
    }

    /// Sends TERM, and says whether every process was gone within `grace`.
    fn ends_on_term(&mut self, grace: Duration) -> bool {
        let deadline = Instant::now() + grace;
        self.signal(Signal::TERM);
        while self.reap() {
            if deadline <= Instant::now() {
                return false;
            }
            self.pause(Some(deadline));
        }
        true
    }

    /// Collects those that have ended, and says whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status)))
                    if pid.as_raw_pid() == self.leader.as_raw() && self.status.is_none() =>
                {
                    self.status = Some(status)
                }
                Ok(Some(_)) | Err(rustix::io::Errno::INTR) => {}
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    /// Signals every descendant once, by group where it can, which also reaches one that is
    /// just being forked. Until a child is reaped, its group's ID cannot pass to a stranger.
    fn signal(&self, signal: Signal) {
        let own = getpid().as_raw_pid();
        let tree = ProcessTree::read();
        let descendants = tree.descendants_of(own);
        let children = descendants.iter().filter(|stat| stat.parent == own && stat.group != own);
        let groups: BTreeSet<i32> = children.map(|child| child.group).collect();
        // Errors mean that the process has just ended.
        for group in groups.iter().filter_map(|group| rustix::process::Pid::from_raw(*group)) {
            let _ = kill_process_group(group, signal);
        }
        for other in descendants.iter().filter(|stat| !groups.contains(&stat.group)) {
            other.identity.signal(signal);
        }
    }

    /// Waits for a signal or for `deadline`. True if the supervisor was told to stop.
    fn pause(&self, deadline: Option<Instant>) -> bool {
        // Rounded up, or it would spin through the last millisecond.
        let left = deadline.map(|deadline| {
            deadline.saturating_duration_since(Instant::now()) + Duration::from_millis(1)
        });
        let timeout =
            left.map_or(PollTimeout::NONE, |left| left.try_into().unwrap_or(PollTimeout::MAX));
        let _ = poll(&mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)], timeout);
        let received = std::iter::from_fn(|| self.signals.read_signal().ok()?);
        received.filter(|info| info.ssi_signo == Signal::TERM.as_raw().cast_unsigned()).count() > 0
    }
}
