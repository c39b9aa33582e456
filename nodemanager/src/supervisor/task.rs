//! Makes a container's directories, and starts its process in them.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, PipeWriter};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use creel_common::server::{USUAL_UMASK, allow_huge_pages, set_umask};
use creel_common::text::quoted;
use creel_common::wire::LogStream;
use nix::errno::Errno;
use nix::libc;
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{
    Gid, Pid, Uid, chdir, dup2_stderr, dup2_stdout, fchdir, setgid, setgroups, setpgid, setuid,
    write,
};

use super::exec::{Executor, Failure, Program, Step};
use super::log_files::LogFiles;
use super::output::Output;
use super::{TaskSpec, affinity};
use crate::isolation::AccountIds;
use crate::sandbox::Sandbox;
use crate::sandbox::scratch::Scratch;
use crate::storage::spares::{SpareFolder, rename_unless_taken};

/// What is made for a supervisor's first container, and serves those that follow it.
pub struct Enclosure {
    executor: Executor,
    /// Those by which a process joins its cgroup.
    procs_files: Vec<File>,
    pub sandbox: Option<Sandbox>,
    spare: Option<SpareFolder>,
    /// Those of its container. Between two, they are there only if they have been put away.
    logs: Option<LogFiles>,
}

impl Enclosure {
    pub fn build(task: &TaskSpec) -> Result<Self> {
        let account = task.run_as.as_ref();
        let sandbox = task.sandbox.as_ref().zip(task.scratch.as_ref());
        let sandbox = sandbox.map(|(spec, at)| Sandbox::build(spec, account, Scratch::create(at)?));
        let (sandbox, mut procs_files) = (sandbox.transpose()?, Vec::new());
        if let Some(cgroup) = &task.cgroup {
            cgroup.create(&task.limits, &task.affinity.cpus)?;
            procs_files = cgroup.procs_files().context("cannot join its cgroup")?;
        }
        make_directory(&task.app_dir, account)?;
        let spare = task.scratch.as_ref().map(|scratch| SpareFolder::at(scratch.join("work")));
        let executor = Executor::new(account.is_some())?;
        Ok(Self { executor, procs_files, sandbox, spare, logs: None })
    }

    /// Makes it ready for another container, once the processes of `task` are gone. False if it cannot be.
    pub fn clear(&mut self, task: &TaskSpec) -> bool {
        // Results are kept for as long as their log folder says, so it stays wherever there are any.
        let has_no_results = self.spare.as_mut().is_some_and(|spare| spare.keep(&task.work_dir));
        self.logs.take_if(|logs| !(has_no_results && logs.are_untouched()));
        self.sandbox.as_ref().is_none_or(Sandbox::clear)
            && task.cgroup.as_ref().is_none_or(|it| it.is_settled(&task.limits))
    }

    /// After [`Self::clear`]: whether the container wrote nothing, anywhere.
    pub fn was_silent(&self) -> bool {
        self.logs.is_some()
    }

    /// Keeps a silent container's log files for the next. Its exit must say first that they were empty.
    pub fn put_logs_away(&mut self, task: &TaskSpec) {
        self.logs
            .take_if(|logs| !spare_logs(task).is_some_and(|to| logs.put_away(&task.log_dir, &to)));
    }

    /// Returns the process, which leads a group of its own, and its stdout and stderr.
    pub fn start(&mut self, task: &TaskSpec) -> Result<(Pid, [Output; 2])> {
        if !self.spare.as_mut().is_some_and(|spare| spare.place(&task.work_dir)) {
            make_directory(&task.work_dir, task.run_as.as_ref())?;
            self.spare.iter_mut().for_each(|spare| spare.note_new(&task.work_dir));
        }
        let is_placed = |from: PathBuf| rename_unless_taken(&from, &task.log_dir);
        let logs = match self.logs.take().filter(|_| spare_logs(task).is_some_and(is_placed)) {
            Some(logs) => logs,
            None => {
                make_directory(&task.log_dir, task.run_as.as_ref())?;
                LogFiles::create_in(&task.log_dir, task.run_as.as_ref())?
            }
        };
        let [stdout, stderr] = self.logs.insert(logs).streams.clone();
        let stdout = Output::open(task, LogStream::Stdout, stdout).context("cannot make a pipe")?;
        let stderr = Output::open(task, LogStream::Stderr, stderr).context("cannot make a pipe")?;
        // Opened here, since the container's account may not be able to walk the path.
        let work_dir = match &self.sandbox {
            Some(sandbox) => sandbox.prepare(&task.work_dir),
            None => File::open(&task.work_dir).map(OwnedFd::from).map_err(Into::into),
        };
        let groups = task.run_as.iter().flat_map(|ids| &ids.groups);
        let child = Child {
            task,
            procs_files: &self.procs_files,
            sandbox: self.sandbox.as_ref(),
            outputs: [stdout.1, stderr.1],
            work_dir: work_dir.context("cannot enter the working directory")?,
            groups: groups.copied().map(Gid::from_raw).collect(),
        };
        let program = Program::new(&task.command, &task.env)?;
        // SAFETY: a supervisor has one thread, and reads its signals from a descriptor.
        let process = unsafe { self.executor.spawn(&program, &|| child.prepare()) };
        // The setting goes with the memory, which the two shared.
        allow_huge_pages(false);
        Ok((process.map_err(|failure| explain(failure, task))?, [stdout.0, stderr.0]))
    }
}

/// What a new process does before it runs the command.
struct Child<'a> {
    task: &'a TaskSpec,
    procs_files: &'a [File],
    sandbox: Option<&'a Sandbox>,
    outputs: [PipeWriter; 2],
    work_dir: OwnedFd,
    groups: Vec<Gid>,
}

impl Child<'_> {
    fn prepare(&self) -> Result<(), Failure> {
        self.confine().map_err(|error| (Step::Confining, error))?;
        self.task.chdir.iter().try_for_each(chdir).map_err(|error| (Step::EnteringDirectory, error))
    }

    fn confine(&self) -> nix::Result<()> {
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        dup2_stdout(&self.outputs[0])?;
        dup2_stderr(&self.outputs[1])?;
        self.procs_files.iter().try_for_each(|file| write(file, b"0").map(drop))?;
        if !self.task.affinity.cpus.is_empty() {
            affinity::follow_supervisor();
        }
        if let Some(sandbox) = self.sandbox {
            setns(sandbox.namespace(), CloneFlags::CLONE_NEWNS)?;
            prctl::set_no_new_privs()?;
        }
        fchdir(&self.work_dir)?;
        if self.sandbox.is_some() {
            // Or a `chdir` or a command in `/proc/self/fd` would lead out of the sandbox.
            // SAFETY: this process has its own table of descriptors, and uses none of these again.
            Errno::result(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) })?;
        }
        if let Some(ids) = &self.task.run_as {
            setgroups(&self.groups)?;
            setgid(Gid::from_raw(ids.gid))?;
            setuid(Uid::from_raw(ids.uid))?;
        }
        // After the change of account, which would clear it.
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        allow_huge_pages(true);
        // Under the node manager's own account, a stricter mask was meant for its files too.
        let inherited = set_umask(USUAL_UMASK);
        if self.task.run_as.is_none() {
            set_umask(USUAL_UMASK | inherited);
        }
        // SAFETY: restoring the default installs no handler. The spawner ignores no other signal.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }?;
        SigSet::empty().thread_set_mask()
    }
}

fn explain((step, error): Failure, task: &TaskSpec) -> anyhow::Error {
    let (what, path) = match (step, &task.chdir) {
        (Step::Running, _) => {
            (format!("cannot run {}", quoted(&task.command[0])), Path::new(&task.command[0]))
        }
        (Step::EnteringDirectory, Some(path)) => {
            (format!("cannot enter {} (chdir)", path.display()), path.as_path())
        }
        _ => ("cannot give it its account, cgroup and sandbox".to_owned(), Path::new("")),
    };
    let is_temporary = ["/tmp", "/var/tmp"].iter().any(|folder| path.starts_with(folder));
    let hint = match task.sandbox.as_ref().filter(|_| error == Errno::ENOENT) {
        Some(sandbox) if is_temporary && !path.starts_with(&sandbox.data_dir) => {
            "; a container has its own /tmp and /var/tmp, so send the file, or mount the folder"
        }
        Some(sandbox) if !sandbox.layers.is_empty() && matches!(step, Step::Running) => {
            "; the image lacks it, or its interpreter or loader, and files that are sent are in @container.work_dir@"
        }
        _ => "",
    };
    anyhow!("{what}: {}{hint}", io::Error::from(error))
}

fn spare_logs(task: &TaskSpec) -> Option<PathBuf> {
    task.scratch.as_ref().map(|scratch| scratch.join("logs"))
}

fn make_directory(path: &Path, owner: Option<&AccountIds>) -> Result<()> {
    let (uid, gid) = owner.map(|ids| (ids.uid, ids.gid)).unzip();
    let make = || {
        DirBuilder::new().recursive(true).mode(0o711).create(path)?;
        chown(path, uid, gid)?;
        fs::set_permissions(path, Permissions::from_mode(0o700))
    };
    make().with_context(|| format!("cannot create {}", path.display()))
}
