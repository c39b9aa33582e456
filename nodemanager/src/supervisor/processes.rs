//! Finds processes in `/proc`, and makes sure of which one a PID means before signalling it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use creel_common::ids::ContainerId;
use creel_common::wire::SignalName;
use procfs_core::{FromRead, ProcError, process};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use super::{Claim, SUPERVISOR_NAME};
use crate::sandbox::scratch;

pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// Without process descriptors, no container could be followed or stopped.
pub fn check_pidfd() -> io::Result<()> {
    let own = pidfd_open(rustix::process::getpid(), PidfdFlags::empty())?;
    let (no_signal, no_details, no_flags) = (0, std::ptr::null::<nix::libc::siginfo_t>(), 0);
    // SAFETY: signal 0 only checks that one could be sent, and the kernel reads no memory.
    let result = unsafe {
        let call = nix::libc::SYS_pidfd_send_signal;
        nix::libc::syscall(call, own.as_raw_fd(), no_signal, no_details, no_flags)
    };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}

pub fn signal_named(name: SignalName) -> Option<Signal> {
    let signal: nix::sys::signal::Signal = format!("SIG{name}").parse().ok()?;
    Signal::from_named_raw(signal as i32)
}

/// One process of one boot. PIDs are reused, but not with the same start time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessIdentity {
    pub pid: i32,
    pub start_time: u64,
}

impl ProcessIdentity {
    /// As `/proc` knows it, which may be that of an outer PID namespace.
    pub fn own() -> io::Result<Self> {
        Stat::read("self").map(|stat| stat.identity)
    }

    /// False if it is gone.
    pub fn signal(self, signal: Signal) -> bool {
        matches!(self.open(), Ok(Some(handle)) if pidfd_send_signal(&handle, signal).is_ok())
    }

    /// The first process of a PID namespace stays so until all the others are gone.
    pub fn is_exiting(self) -> bool {
        Stat::read(self.pid)
            .is_ok_and(|stat| stat.identity == self && stat.is_exiting && !stat.is_zombie())
    }

    /// Lets it go on if something has stopped it, and says whether something had.
    pub fn resume(self) -> bool {
        let is_stopped = |stat: Stat| stat.identity == self && stat.is_stopped();
        Stat::read(self.pid).is_ok_and(is_stopped) && self.signal(Signal::CONT)
    }

    /// A handle that can only ever mean this process. `None` if it is gone.
    pub fn open(self) -> io::Result<Option<OwnedFd>> {
        let Some(pid) = Pid::from_raw(self.pid) else { return Ok(None) };
        let handle = match pidfd_open(pid, PidfdFlags::empty()) {
            // The last two mean that the number now belongs to a thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            result => result?,
        };
        // Checked after opening, when the handle can no longer change its meaning.
        match Stat::read(self.pid) {
            Ok(stat) => Ok((stat.identity == self).then_some(handle)),
            Err(error)
                if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::SRCH)) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

pub struct Stat {
    pub identity: ProcessIdentity,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    state: char,
    is_exiting: bool,
    /// Its own, and those of the children that it has waited for.
    pub cpu_ticks: u64,
    /// The size of its address space, and the pages of that in memory.
    pub footprint: [u64; 2],
}

impl Stat {
    pub fn read(pid: impl std::fmt::Display) -> io::Result<Self> {
        let stat = match process::Stat::from_read(File::open(format!("/proc/{pid}/stat"))?) {
            Err(ProcError::Io(error, _)) => return Err(error),
            stat => stat.map_err(io::Error::other)?,
        };
        Ok(Self {
            identity: ProcessIdentity { pid: stat.pid, start_time: stat.starttime },
            parent: stat.ppid,
            group: stat.pgrp,
            session: stat.session,
            state: stat.state,
            is_exiting: stat.flags & process::StatFlags::PF_EXITING.bits() != 0,
            cpu_ticks: (stat.utime + stat.stime).saturating_add_signed(stat.cutime + stat.cstime),
            footprint: [stat.vsize, stat.rss],
        })
    }

    fn is_zombie(&self) -> bool {
        self.state == 'Z'
    }

    pub fn is_stopped(&self) -> bool {
        self.state == 'T'
    }

    /// False also where it waits in the kernel, as for a disk, and takes its signals on the way out.
    pub fn can_run(&self) -> bool {
        matches!(self.state, 'R' | 'S')
    }

    /// Whether its stdin is a pipe, named or not, other than the one with the inode `except`.
    pub fn reads_a_pipe(&self, except: Option<u64>) -> bool {
        let stdin = fs::metadata(format!("/proc/{}/fd/0", self.identity.pid));
        stdin.is_ok_and(|it| it.file_type().is_fifo() && Some(it.ino()) != except)
    }
}

pub fn all_pids() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn all_processes() -> impl Iterator<Item = Stat> {
    all_pids().filter_map(|pid| Stat::read(pid).ok())
}

/// Every process at one moment, by its parent.
pub struct ProcessTree(BTreeMap<i32, Vec<Stat>>);

impl ProcessTree {
    pub fn read() -> Self {
        Self::of(all_processes())
    }

    pub fn of(processes: impl Iterator<Item = Stat>) -> Self {
        let mut children: BTreeMap<i32, Vec<Stat>> = BTreeMap::new();
        processes.for_each(|stat| children.entry(stat.parent).or_default().push(stat));
        Self(children)
    }

    pub fn descendants_of(&self, ancestor: i32) -> Vec<&Stat> {
        let (mut found, mut parents) = (Vec::new(), vec![ancestor]);
        while let Some(parent) = parents.pop() {
            // A reused PID could otherwise make the ancestor its own descendant.
            let children = self.0.get(&parent).into_iter().flatten();
            for child in children.filter(|child| child.identity.pid != ancestor) {
                parents.push(child.identity.pid);
                found.push(child);
            }
        }
        found
    }
}

/// False if this process has none.
pub fn signal_descendants(signal: Signal) -> bool {
    ProcessIdentity::own().is_ok_and(|own| signal_task(own, signal, true))
}

/// The live supervisor that writes to the logs in `log_dir`, for when its claim cannot be read.
pub fn find_supervisor(log_dir: &Path) -> Option<ProcessIdentity> {
    let log_dir = log_dir.canonicalize().unwrap_or_else(|_| log_dir.to_owned());
    let is_it = |stat: &Stat| {
        let process = Path::new("/proc").join(stat.identity.pid.to_string());
        let files = || fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
        fs::read(process.join("comm"))
            .is_ok_and(|name| name.trim_ascii_end() == SUPERVISOR_NAME.to_bytes())
            && files().any(|it| fs::read_link(it.path()).is_ok_and(|it| it.starts_with(&log_dir)))
    };
    // One of the container's own could take that name, but only later.
    all_processes().filter(is_it).map(|stat| stat.identity).min_by_key(|it| (it.start_time, it.pid))
}

/// Signals the process that a supervisor started, or `all` below it. False if there is none.
pub fn signal_task(supervisor: ProcessIdentity, signal: Signal, all: bool) -> bool {
    let tree = ProcessTree::read();
    // Checked after reading, so that the tree was not that of a stranger with its PID.
    if !matches!(supervisor.open(), Ok(Some(_))) {
        return false;
    }
    let mut descendants = tree.descendants_of(supervisor.pid);
    if !all {
        // Its other children are orphans, which began later.
        descendants.retain(|stat| stat.parent == supervisor.pid);
        descendants.sort_by_key(|stat| (stat.identity.start_time, stat.identity.pid));
        descendants.truncate(1);
    }
    descendants.into_iter().filter(|stat| !stat.is_zombie() && stat.identity.signal(signal)).count()
        > 0
}

/// Kills what a dead supervisor left: all in its cgroup, later processes that carry the container's ID, and
/// those in its session. The session counts only if it has `just_died`, since its ID may be reused after.
pub fn kill_orphans(container: ContainerId, claim: &Claim, just_died: bool) {
    const PAUSE: Duration = Duration::from_millis(10);
    if let Some(cgroup) = &claim.cgroup {
        while let members =
            Vec::from_iter(cgroup.processes().into_iter().filter_map(|pid| Stat::read(pid).ok()))
            && !members.is_empty()
        {
            // A PID that is still listed meant a member when its start time was read.
            let listed = cgroup.processes();
            members
                .iter()
                .filter(|it| listed.contains(&it.identity.pid))
                .for_each(|it| _ = it.identity.signal(Signal::KILL));
            // Under v1, a frozen process dies only once it is thawed.
            cgroup.set_frozen(false);
            std::thread::sleep(PAUSE);
        }
        // The last may take a moment more to leave.
        (0..100).take_while(|_| !cgroup.remove()).for_each(|_| std::thread::sleep(PAUSE));
    }
    if let Some(sandbox) = &claim.sandbox {
        // The kernel kills all that is in its PID namespace.
        while claim.supervisor.is_exiting() {
            std::thread::sleep(PAUSE);
        }
        return scratch::remove_if_unused(&sandbox.scratch);
    }
    let mark = format!("CREEL_CONTAINER_ID={container}");
    let is_orphan = |stat: &Stat| {
        let environment =
            || fs::read(format!("/proc/{}/environ", stat.identity.pid)).unwrap_or_default();
        !stat.is_zombie()
            && stat.identity.start_time >= claim.supervisor.start_time
            && (just_died && stat.session == claim.supervisor.pid
                || environment()
                    .split(|byte| *byte == 0)
                    .any(|variable| variable == mark.as_bytes()))
    };
    // Until a pass finds none, since one may fork while it is being killed.
    while all_processes()
        .filter(is_orphan)
        .filter(|stat| stat.identity.signal(Signal::KILL))
        .count()
        > 0
    {
        std::thread::sleep(PAUSE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pid_with_another_start_time_cannot_be_opened() {
        let own = ProcessIdentity::own().unwrap();
        assert!(own.open().unwrap().is_some());
        assert!(
            ProcessIdentity { start_time: own.start_time + 1, ..own }.open().unwrap().is_none()
        );
    }

    #[test]
    fn a_stranger_with_a_supervisors_pid_keeps_its_children() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let own = ProcessIdentity::own().unwrap();
        assert!(!signal_task(
            ProcessIdentity { start_time: own.start_time + 1, ..own },
            Signal::KILL,
            true
        ));
        assert!(child.try_wait().unwrap().is_none());
        child.kill().unwrap();
        child.wait().unwrap();
    }

    #[test]
    fn a_commands_name_cannot_pass_for_other_fields() {
        let named = std::thread::spawn(|| {
            fs::write("/proc/thread-self/comm", b"a) R 1 1 1 \xff").unwrap();
            Stat::read(rustix::thread::gettid().as_raw_pid()).unwrap()
        });
        let (stat, expected) = (named.join().unwrap(), Stat::read("self").unwrap());
        assert_eq!((stat.parent, stat.group), (expected.parent, expected.group));
    }
}
