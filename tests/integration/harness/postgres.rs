//! A PostgreSQL server of a test's own, on a socket in a temporary folder.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal;
use nix::unistd::{Uid, User};
use tempfile::TempDir;

use super::{signal, stdout, until};

pub struct Postgres {
    server: Option<Child>,
    directory: TempDir,
}

impl Postgres {
    pub fn create() -> Self {
        let mut postgres = Self { server: None, directory: tempfile::tempdir().unwrap() };
        std::os::unix::fs::chown(&postgres.directory, Some(account().as_raw()), None).unwrap();
        let flags = ["--no-sync", "--encoding=UTF8", "--locale=C", "--username=creel", "data"];
        stdout(postgres.program("initdb").args(flags).output().unwrap());
        postgres.start();
        postgres
    }

    fn program(&self, name: &str) -> Command {
        let folder = std::env::var("CREEL_TEST_POSTGRES_BIN").expect("run make test-postgres");
        let mut command = Command::new(Path::new(&folder).join(name));
        command.current_dir(&self.directory).uid(account().as_raw());
        command
    }

    pub fn url(&self) -> String {
        format!("postgres:///postgres?user=creel&host={}", self.directory.path().display())
    }

    pub fn start(&mut self) {
        let mut server = self.program("postgres");
        server.args(["-D", "data", "-h", "", "-k"]).arg(self.directory.path());
        self.server = Some(server.stderr(Stdio::null()).spawn().unwrap());
        let mut probe = self.program("pg_isready");
        probe.args(["-q", "-U", "creel", "-h"]).arg(self.directory.path());
        until("PostgreSQL is up", || probe.status().unwrap().success());
    }

    /// With no checkpoint, so that its next start is a recovery.
    pub fn crash(&mut self) {
        if let Some(mut server) = self.server.take() {
            signal(server.id(), Signal::SIGQUIT);
            server.wait().unwrap();
        }
    }
}

/// It refuses to run as root.
fn account() -> Uid {
    let own = Uid::effective();
    if own.is_root() { User::from_name("nobody").unwrap().unwrap().uid } else { own }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}
