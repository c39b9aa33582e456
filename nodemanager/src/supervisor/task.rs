//! Makes a container's directories, and starts its process in them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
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
    Gid, Pid, Uid, chdir, dup2_stderr, dup2_stdin, dup2_stdout, fchdir, setgid, setgroups, setpgid,
    setsid, setuid, write,
};

use super::exec::{Executor, Failure, Program, Step};
use super::log_files::LogFiles;
use super::output::Output;
use super::stdin::Stdin;
use super::{TaskSpec, affinity};
use crate::isolation::AccountIds;
use crate::sandbox::Sandbox;
use crate::sandbox::scratch::Scratch;
use crate::storage::spares::{SpareFolder, rename_unless_taken};

const SECONDS_TO_ENTER: u32 = 30;

/// What is made for a supervisor's first container, and serves those that follow it.
pub struct Enclosure {
    executor: RefCell<Executor>,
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
        let executor = Executor::new(account.is_some())?.into();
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

    pub fn start(&mut self, task: &TaskSpec) -> Result<Started> {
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
        let work_dir = work_dir.context("cannot enter the working directory")?;
        let (stdin, input) = task
            .has_stdin
            .then(|| Stdin::open(task))
            .transpose()
            .context("cannot make a pipe")?
            .unzip();
        let streams = (input.as_ref().map(AsFd::as_fd), [stdout.1.as_fd(), stderr.1.as_fd()]);
        let leader = self.spawn(
            task,
            &Program::new(&task.command, &task.env)?,
            work_dir,
            streams,
            Leads::Group,
        );
        let leader = leader.map_err(|failure| explain(failure, task, &task.command))?;
        Ok(Started { leader, outputs: [stdout.0, stderr.0], stdin })
    }

    /// Starts another process in a running container. It leads a session, with these as its stdin, stdout and stderr.
    pub fn enter(
        &self,
        task: &TaskSpec,
        (command, env): (&[String], &BTreeMap<String, String>),
        [input, output, errors]: &[OwnedFd; 3],
        is_terminal: bool,
    ) -> Result<Pid, (Errno, String)> {
        let work_dir = match &self.sandbox {
            Some(sandbox) => sandbox.find_work_dir(&task.work_dir),
            None => File::open(&task.work_dir).map(OwnedFd::from).map_err(Into::into),
        };
        let ready = work_dir
            .context("cannot enter the working directory")
            .and_then(|it| Ok((it, Program::new(command, env)?)));
        let (work_dir, program) = ready.map_err(|error| (Errno::EINVAL, format!("{error:#}")))?;
        let streams = (Some(input.as_fd()), [output.as_fd(), errors.as_fd()]);
        // Nothing is enforced until it has executed, and the container's own processes can stop it
        // first. The alarm then ends this supervisor, and its node manager ends the container.
        nix::unistd::alarm::set(SECONDS_TO_ENTER);
        let process = self.spawn(task, &program, work_dir, streams, Leads::Session { is_terminal });
        nix::unistd::alarm::cancel();
        process.map_err(|failure| (failure.1, explain(failure, task, command).to_string()))
    }

    fn spawn(
        &self,
        task: &TaskSpec,
        program: &Program,
        work_dir: OwnedFd,
        (input, outputs): (Option<BorrowedFd<'_>>, [BorrowedFd<'_>; 2]),
        leads: Leads,
    ) -> Result<Pid, Failure> {
        let groups =
            task.run_as.iter().flat_map(|ids| &ids.groups).copied().map(Gid::from_raw).collect();
        let (procs_files, sandbox) = (&self.procs_files[..], self.sandbox.as_ref());
        let child = Child { task, procs_files, sandbox, input, outputs, leads, work_dir, groups };
        // SAFETY: a supervisor has one thread, and reads its signals from a descriptor.
        let process = unsafe { self.executor.borrow_mut().spawn(program, &|| child.prepare()) };
        // The setting goes with the memory, which the two shared.
        allow_huge_pages(false);
        process
    }
}

pub struct Started {
    /// It leads a group of its own.
    pub leader: Pid,
    pub outputs: [Output; 2],
    pub stdin: Option<Stdin>,
}

pub struct TaskPipe {
    pub reader: PipeReader,
    pub writer: PipeWriter,
}

pub fn pipe_for(task: &TaskSpec) -> io::Result<TaskPipe> {
    let (reader, writer) = io::pipe()?;
    give_to_account(&reader, task).map(|()| TaskPipe { reader, writer })
}

/// So that the container can open it again by name, as `/dev/stdin` or `/dev/tty`.
pub fn give_to_account(stream: impl AsFd, task: &TaskSpec) -> io::Result<()> {
    task.run_as
        .iter()
        .try_for_each(|ids| std::os::unix::fs::fchown(&stream, Some(ids.uid), Some(ids.gid)))
}

#[derive(Clone, Copy, PartialEq)]
enum Leads {
    Group,
    Session { is_terminal: bool },
}

/// What a new process does before it runs the command.
struct Child<'a> {
    task: &'a TaskSpec,
    procs_files: &'a [File],
    sandbox: Option<&'a Sandbox>,
    input: Option<BorrowedFd<'a>>,
    outputs: [BorrowedFd<'a>; 2],
    leads: Leads,
    work_dir: OwnedFd,
    groups: Vec<Gid>,
}

impl Child<'_> {
    fn prepare(&self) -> Result<(), Failure> {
        self.confine().map_err(|error| (Step::Confining, error))?;
        self.task.chdir.iter().try_for_each(chdir).map_err(|error| (Step::EnteringDirectory, error))
    }

    fn confine(&self) -> nix::Result<()> {
        match self.leads {
            Leads::Group => setpgid(Pid::from_raw(0), Pid::from_raw(0))?,
            Leads::Session { .. } => _ = setsid()?,
        }
        self.input.into_iter().try_for_each(dup2_stdin)?;
        dup2_stdout(self.outputs[0])?;
        dup2_stderr(self.outputs[1])?;
        if self.leads == (Leads::Session { is_terminal: true }) {
            rustix::process::ioctl_tiocsctty(self.outputs[0])
                .map_err(|it| Errno::from_raw(it.raw_os_error()))?;
        }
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

fn explain((step, error): Failure, task: &TaskSpec, command: &[String]) -> anyhow::Error {
    let (what, path) = match (step, &task.chdir) {
        (Step::Running, _) => {
            (format!("cannot run {}", quoted(&command[0])), Path::new(&command[0]))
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
