//! A client command at a terminal of its own.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

pub struct Terminal {
    pub process: Child,
    keyboard: File,
    peer: OwnedFd,
    /// What has been shown since the last text that was expected.
    screen: String,
}

impl Terminal {
    /// It has 30 rows of 100 columns.
    pub fn start(command: &mut Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        set_size(&keyboard, 30, 100);
        let peer = || ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let process = command.stdin(peer()).stdout(peer()).stderr(peer()).spawn().unwrap();
        Self { process, peer: peer(), keyboard, screen: String::new() }
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits until `text` is shown, and returns what came before it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        loop {
            if let Some((before, after)) = self.screen.clone().split_once(text) {
                self.screen = after.to_owned();
                return before.to_owned();
            }
            let mut readable = [PollFd::new(self.keyboard.as_fd(), PollFlags::POLLIN)];
            let ready = poll(&mut readable, PollTimeout::try_from(super::PATIENCE).unwrap());
            assert_ne!(ready, Ok(0), "{text:?} is not in {:?}", self.screen);
            let mut piece = [0; 4096];
            let bytes = self.keyboard.read(&mut piece).unwrap();
            self.screen += &String::from_utf8_lossy(&piece[..bytes]);
        }
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        set_size(&self.keyboard, rows, columns);
        super::signal(self.process.id(), Signal::SIGWINCH);
    }

    /// The exit code. It must have left the terminal as it found it.
    #[track_caller]
    pub fn end(&mut self) -> Option<i32> {
        let status = super::until_some("it exits", || self.process.try_wait().unwrap());
        let modes = tcgetattr(&self.peer).unwrap().local_modes;
        assert!(modes.contains(LocalModes::ECHO | LocalModes::ICANON));
        status.code()
    }
}

fn set_size(terminal: &File, ws_row: u16, ws_col: u16) {
    tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
