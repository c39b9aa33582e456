//! Commands that `creel exec` runs in a container, beside its own.
//!
//! The caller is handed the command's terminal or pipes, so their bytes do not pass through here.
//! Its connection is told the exit code, and closing it hangs up on the command.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use creel_common::wire::WindowSize;
use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

use super::TaskSpec;
use super::control::{Answer, Exec, Reply};
use super::task::{Enclosure, TaskPipe, give_to_account, pipe_for};

const MOST_SESSIONS: usize = 32;
const MOST_REMEMBERED: usize = 1024;
const SHELL: [&str; 3] = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec /bin/sh"];

pub fn set_window_size(terminal: impl AsFd, size: WindowSize) -> io::Result<()> {
    Ok(tcsetwinsize(
        terminal,
        Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
    )?)
}

#[derive(Default)]
pub struct Sessions {
    /// Each command that has not been reaped, and its caller until that hangs up.
    running: Vec<(Pid, Option<UnixStream>)>,
    /// What they leave behind keeps their IDs.
    latest: VecDeque<Pid>,
}

impl Sessions {
    pub fn start(
        &mut self,
        enclosure: &Enclosure,
        task: &TaskSpec,
        exec: Exec,
        caller: &UnixStream,
    ) -> Answer {
        if self.running.iter().filter(|(_, caller)| caller.is_some()).count() >= MOST_SESSIONS {
            return Reply::Refused(format!(
                "the limit is {MOST_SESSIONS} commands at once in one container"
            ))
            .into();
        }
        let opened = match exec.terminal {
            Some(size) => open_terminal(enclosure, task, size),
            None => open_pipes(task).map_err(Into::into),
        };
        let ((descriptors, streams), caller) = match opened
            .and_then(|it| Ok((it, caller.try_clone()?)))
        {
            Ok(opened) => opened,
            Err(error) => {
                return Reply::Refused(format!("cannot give it a terminal or pipes: {error:#}"))
                    .into();
            }
        };
        let (command, mut env) =
            (exec.command.unwrap_or_else(|| SHELL.map(String::from).into()), task.env.clone());
        env.extend(exec.term.map(|term| ("TERM".to_owned(), term)));
        match enclosure.enter(task, (&command, &env), &streams, exec.terminal.is_some()) {
            Ok(pid) => {
                self.running.push((pid, Some(caller)));
                self.latest.truncate(MOST_REMEMBERED - 1);
                self.latest.push_front(pid);
                Answer { reply: Reply::Done, descriptors }
            }
            // As a shell's.
            Err((error, why)) => {
                Reply::NotStarted { code: if error == Errno::ENOENT { 127 } else { 126 }, why }
                    .into()
            }
        }
    }

    /// Whether a process in this session came from one of these commands.
    pub fn began(&self, session: i32) -> bool {
        self.latest.contains(&Pid::from_raw(session))
    }

    /// When one of these is readable, its caller has gone.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.running.iter().filter_map(|(_, caller)| caller.as_ref()).map(AsFd::as_fd)
    }

    pub fn hang_up_on_the_abandoned(&mut self) {
        let has_gone = |caller: &mut UnixStream| {
            !caller.read(&mut [0]).is_err_and(|it| it.kind() == ErrorKind::WouldBlock)
        };
        for (pid, caller) in &mut self.running {
            if caller.take_if(has_gone).is_some() {
                // Until it is reaped, its group's ID cannot pass to a stranger.
                [Signal::SIGHUP, Signal::SIGCONT]
                    .into_iter()
                    .for_each(|signal| _ = killpg(*pid, signal));
            }
        }
    }

    pub fn on_reaped(&mut self, pid: Pid, status: ExitStatus) {
        let code = status.code().or(status.signal().map(|number| 128 + number)).unwrap_or(255);
        for (_, caller) in self.running.extract_if(.., |(own, _)| *own == pid) {
            caller.inspect(|caller| _ = io::Write::write(&mut &*caller, &[code as u8]));
        }
    }
}

/// The caller's ends, and the command's stdin, stdout and stderr.
type Ends = (Vec<OwnedFd>, [OwnedFd; 3]);

fn open_pipes(task: &TaskSpec) -> io::Result<Ends> {
    let [input, output, errors]: [TaskPipe; 3] =
        [pipe_for(task)?, pipe_for(task)?, pipe_for(task)?];
    let callers = vec![input.writer.into(), output.reader.into(), errors.reader.into()];
    Ok((callers, [input.reader.into(), output.writer.into(), errors.writer.into()]))
}

fn open_terminal(enclosure: &Enclosure, task: &TaskSpec, size: WindowSize) -> anyhow::Result<Ends> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = match &enclosure.sandbox {
        Some(sandbox) => sandbox.new_terminal()?,
        None => openpt(flags)?,
    };
    unlockpt(&master)?;
    set_window_size(&master, size)?;
    let terminal = ioctl_tiocgptpeer(&master, flags)?;
    give_to_account(&terminal, task)?;
    let mut modes = tcgetattr(&terminal)?;
    modes.input_modes |= InputModes::IUTF8;
    tcsetattr(&terminal, OptionalActions::Now, &modes)?;
    Ok((vec![master], [terminal.try_clone()?, terminal.try_clone()?, terminal]))
}
