//! One supervisor's life: it runs one container after another, for as long as each leaves nothing behind.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use creel_common::lifecycle::CompletionReason;
use creel_common::node::Exit;
use creel_common::usage::LogBytes;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout, setsid};

use super::channel::{Channel, Report};
use super::event_loop::{EventLoop, Inputs};
use super::markers::SandboxClaim;
use super::processes::ProcessIdentity;
use super::supervise::{TaskProcesses, wait_for_lease};
use super::task::Enclosure;
use super::{Claim, SUPERVISOR_NAME, TaskSpec, control, watched_signals};
use crate::sandbox;

pub struct Supervisor {
    inputs: Inputs,
    /// As the node manager sees it, from outside any PID namespace.
    identity: ProcessIdentity,
    boot_id: String,
    /// Its application's. They are held for a later node manager to take.
    namespaces: Option<[OwnedFd; 2]>,
    enclosure: Option<Enclosure>,
}

impl Supervisor {
    pub fn serve(mut channel: Channel, namespaces: Option<[OwnedFd; 2]>, boot_id: String) {
        let (identity, signals) = match set_up(namespaces.as_ref()) {
            Ok(ready) => ready,
            Err(error) => return channel.report(&Report::Failed(format!("{error:#}"))),
        };
        let inputs = Inputs { channel, signals, has_had_term: false };
        let mut supervisor = Self { inputs, identity, boot_id, namespaces, enclosure: None };
        let mut last: Option<Box<TaskSpec>> = None;
        while let Some(mut task) = supervisor.next_task() {
            // They keep the names that they were made with.
            if let Some(last) = last {
                (task.cgroup, task.scratch) = (last.cgroup, last.scratch);
            }
            let takes_another = supervisor.run(&task);
            last = Some(task);
            if !takes_another {
                break;
            }
        }
        if let Some(task) = last.filter(|_| supervisor.enclosure.is_some()) {
            supervisor.dismantle(&task);
        }
    }

    fn next_task(&mut self) -> Option<Box<TaskSpec>> {
        loop {
            self.inputs.read_signals();
            if self.inputs.has_had_term {
                return None;
            }
            if let Some(task) = self.inputs.channel.next_task() {
                let sandbox = self.enclosure.as_ref().and_then(|it| it.sandbox.as_ref());
                // The node manager then gives it to a new supervisor.
                return sandbox.is_none_or(|it| it.is_current()).then_some(task);
            }
            let sources = [self.inputs.channel.source()?, self.inputs.signals.as_fd()];
            let _ =
                poll(&mut sources.map(|it| PollFd::new(it, PollFlags::POLLIN)), PollTimeout::NONE);
        }
    }

    /// Claims a container, runs it, clears up after it, and records its exit. False if it takes no other.
    fn run(&mut self, task: &TaskSpec) -> bool {
        // Before the claim, from which moment the node manager may move it.
        let pinned = if self.enclosure.is_none() { task.affinity.apply() } else { Ok(()) };
        let claim = self.claim(task);
        let claimed = EventLoop::open(task, &mut self.inputs).and_then(|event_loop| {
            Ok(task.markers.try_claim(claim.clone())?.then_some(event_loop))
        });
        let mut event_loop = match claimed {
            Ok(Some(event_loop)) => event_loop,
            Ok(None) => return false,
            Err(error) => {
                let failure = Report::Failed(format!("cannot record the launch: {error}"));
                self.inputs.channel.report(&failure);
                return false;
            }
        };
        let claimed = |has_started| Report::Claimed { claim: claim.clone().into(), has_started };
        let has_to_wait = event_loop.is_lease_over();
        if has_to_wait {
            event_loop.inputs.channel.report(&claimed(false));
        }
        let started = wait_for_lease(&mut event_loop).and_then(|()| {
            let mut start = || {
                pinned.context("cannot pin it to its CPUs")?;
                match &mut self.enclosure {
                    Some(enclosure) => enclosure.start(task),
                    none => none.insert(Enclosure::build(task)?).start(task),
                }
            };
            start().map_err(|error| Exit::new(CompletionReason::LaunchFailed, format!("{error:#}")))
        });
        if started.is_ok() {
            // If the disk is full, the container has no `started` event, and runs all the same.
            let _ = task.markers.record_start(&task.discovery);
        }
        event_loop.inputs.channel.report(&claimed(started.is_ok()));
        let (mut exit, is_clean) = match started {
            Ok(started) => {
                TaskProcesses::new(task, started, event_loop, self.enclosure.as_ref()).run_to_end()
            }
            Err(exit) => (exit, false),
        };

        let may_get_another = !self.inputs.channel.is_closed && !self.inputs.has_had_term;
        let takes_another =
            is_clean && may_get_another && self.enclosure.as_mut().is_some_and(|it| it.clear(task));
        if !takes_another {
            self.dismantle(task);
        }
        if self.enclosure.as_ref().is_some_and(Enclosure::was_silent) {
            exit.usage.get_or_insert_default().log_bytes = Some(LogBytes::NONE);
        }
        // The node manager may be gone, so the exit waits out a full disk.
        while task.markers.record_exit(&exit).is_err() {
            std::thread::sleep(Duration::from_secs(1));
        }
        self.enclosure.iter_mut().for_each(|it| it.put_logs_away(task));
        self.inputs.channel.report(&Report::Ended { exit, takes_another });
        takes_another
    }

    fn claim(&self, task: &TaskSpec) -> Claim {
        let sandbox = task.scratch.clone().zip(self.namespaces.as_ref());
        Claim {
            supervisor: self.identity,
            boot_id: self.boot_id.clone(),
            cgroup: task.cgroup.clone(),
            control: Some(control::VERSION),
            has_lease: task.lease.is_some(),
            disk_mib: task.limits.disk_mib,
            sandbox: sandbox.map(|(scratch, namespaces)| SandboxClaim {
                scratch,
                namespaces: namespaces.each_ref().map(AsRawFd::as_raw_fd),
                memory_mib: task.limits.memory_mib,
            }),
        }
    }

    fn dismantle(&mut self, task: &TaskSpec) {
        self.enclosure = None;
        task.remove_enclosure();
    }
}

/// Leaves the node manager's session and its pipes, and becomes the parent of all orphans below.
fn set_up(namespaces: Option<&[OwnedFd; 2]>) -> Result<(ProcessIdentity, SignalFd)> {
    let detach = || {
        setsid()?;
        nix::sys::prctl::set_name(SUPERVISOR_NAME)?;
        nix::sys::prctl::set_child_subreaper(true)?;
        // SAFETY: restoring the default installs no handler. Ignoring it would lose the exit status.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(&null))?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        io::Result::Ok((ProcessIdentity::own()?, SignalFd::with_flags(&watched_signals(), flags)?))
    };
    let ready = detach().context("cannot start a supervisor")?;
    if let Some(namespaces) = namespaces {
        sandbox::join(namespaces.each_ref().map(AsFd::as_fd))?;
        // A kernel that is built without this only makes such clashes likelier.
        let _ = spread_pids(ready.0.pid);
    }
    Ok(ready)
}

/// Programs name files after their PIDs, in `/dev/shm` and on shared file systems. So each PID
/// namespace counts from a place of its own, and not from 2.
fn spread_pids(outer_pid: i32) -> Result<()> {
    const PRIME: u64 = 1_000_003;
    let most: u64 = std::fs::read_to_string("/proc/sys/kernel/pid_max")?.trim().parse()?;
    let last = 1 + u64::from(outer_pid.unsigned_abs()) * PRIME % (most - 1);
    Ok(std::fs::write("/proc/sys/kernel/ns_last_pid", last.to_string())?)
}
