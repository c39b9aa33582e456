//! A running `creel rm`, `creel node` or `creel dev`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{SigHandler, Signal};

/// The binary under test, which finds only the dev clusters that were started under `home`.
pub fn creel(home: &Path) -> Command {
    // Tests that run in the background or under `nohup` would pass on that these are ignored.
    for inherited in [Signal::SIGINT, Signal::SIGHUP] {
        // SAFETY: the default disposition runs no handler.
        unsafe { nix::sys::signal::signal(inherited, SigHandler::SigDfl) }.unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_creel"));
    command
        .current_dir(home)
        .env("XDG_STATE_HOME", home)
        .env("XDG_CONFIG_HOME", home.join(".config"))
        .env("XDG_CACHE_HOME", home.join(".cache"))
        .env_remove("CREEL_STORE")
        .env_remove("CREEL_URL")
        .env_remove("CREEL_TOKEN")
        .env_remove("CREEL_CA_FILE")
        .env_remove("CREEL_DATABASE_URL")
        .stdin(Stdio::null());
    command
}

pub struct Daemon {
    process: Child,
    pub url: String,
    log_file: PathBuf,
}

impl Daemon {
    /// Waits until it is listening. If it exits instead, the error is its log.
    pub fn try_start(command: &mut Command, log_file: PathBuf) -> Result<Self, String> {
        let log = File::options().create(true).append(true).open(&log_file).unwrap();
        let mut process = command.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .next()
            .and_then(Result::ok)
            .unwrap_or_default();
        let mut daemon = Self {
            process,
            url: line.strip_prefix("listening on ").unwrap_or_default().to_owned(),
            log_file,
        };
        if daemon.url.is_empty() {
            assert_eq!(daemon.process.wait().unwrap().code(), Some(1), "{}", daemon.log());
            return Err(daemon.log());
        }
        Ok(daemon)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log_file).unwrap_or_default()
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&mut self, signal: Signal) {
        // Until it has been waited for, its PID cannot be another's.
        if self.process.try_wait().unwrap().is_none() {
            super::signal(self.pid(), signal);
        }
    }

    /// Sends `signal`, and returns the exit code.
    pub fn end(&mut self, signal: Signal) -> Option<i32> {
        self.signal(signal);
        self.signal(Signal::SIGCONT);
        self.process.wait().unwrap().code()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.end(Signal::SIGTERM);
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.log_file.display(), self.log());
        }
    }
}
