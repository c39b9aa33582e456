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
    /// Where it also listens on 127.0.0.1.
    pub port: Option<u16>,
}

impl Postgres {
    pub fn create() -> Self {
        let mut postgres = Self::stopped();
        postgres.start();
        postgres
    }

    pub fn stopped() -> Self {
        let postgres = Self::in_empty_folder();
        let flags = ["--no-sync", "--encoding=UTF8", "--locale=C", "--username=creel", "data"];
        stdout(postgres.program("initdb").args(flags).output().unwrap());
        postgres
    }

    fn in_empty_folder() -> Self {
        let directory = tempfile::tempdir().unwrap();
        std::os::unix::fs::chown(&directory, Some(account().as_raw()), None).unwrap();
        Self { server: None, directory, port: None }
    }

    /// A synchronous standby of this one, which is not yet started.
    pub fn replica(&self) -> Self {
        let replica = Self::in_empty_folder();
        let flags = ["-D", "data", "-R", "--no-sync", "--checkpoint=fast", "-d", &self.url()];
        stdout(replica.program("pg_basebackup").args(flags).output().unwrap());
        self.sql("ALTER SYSTEM SET synchronous_standby_names = '*'");
        self.sql("SELECT pg_reload_conf()");
        replica
    }

    /// Copies its data, for [`Self::go_back`].
    pub fn save(&self) {
        let flags = ["-D", "saved", "--no-sync", "--checkpoint=fast", "-d", &self.url()];
        stdout(self.program("pg_basebackup").args(flags).output().unwrap());
    }

    pub fn go_back(&mut self) {
        self.crash();
        let [data, saved] = ["data", "saved"].map(|name| self.directory.path().join(name));
        std::fs::remove_dir_all(&data).unwrap();
        std::fs::rename(saved, data).unwrap();
        self.start();
    }

    /// Writes a private file in its data directory.
    pub fn write(&self, name: &str, text: &str) {
        let path = self.directory.path().join("data").join(name);
        creel_common::server::write_private(&path, text).unwrap();
        std::os::unix::fs::chown(path, Some(account().as_raw()), None).unwrap();
    }

    pub fn sql(&self, statements: &str) -> String {
        let flags = ["-XAtq", "-v", "ON_ERROR_STOP=1", "-d", &self.url(), "-c", statements];
        stdout(self.program("psql").args(flags).output().unwrap())
    }

    /// It cannot pick a free port by itself.
    pub fn start_on_tcp(&mut self) {
        let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        self.port = Some(free.port());
        self.start();
    }

    fn program(&self, name: &str) -> Command {
        let folder = std::env::var("CREEL_TEST_POSTGRES_BIN").expect("run make test-postgres");
        let mut command = Command::new(Path::new(&folder).join(name));
        command.current_dir(&self.directory).uid(account().as_raw());
        command
    }

    pub fn url(&self) -> String {
        let (folder, port) = (self.directory.path().display(), self.port.unwrap_or(5432));
        format!("postgres:///postgres?user=creel&host={folder}&port={port}")
    }

    pub fn start(&mut self) {
        let mut server = self.program("postgres");
        let (host, port) = self.port.map_or(("", 5432), |port| ("127.0.0.1", port));
        server
            .args(["-D", "data", "-h", host, "-p", &port.to_string(), "-k"])
            .arg(self.directory.path());
        self.server = Some(server.stderr(Stdio::null()).spawn().unwrap());
        let mut probe = self.program("pg_isready");
        probe.args(["-q", "-d", &self.url()]);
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
