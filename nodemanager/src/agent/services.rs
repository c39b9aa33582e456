//! YARN's auxiliary services, which serve what containers have left on this node after those have ended.
//!
//! MapReduce's shuffle is built in. Any other is a program of the operator's, which runs as long as this does.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::process::Stdio;
use std::str::FromStr;
use std::time::{Duration, Instant};

use creel_common::capabilities::Capability;
use creel_common::ids::AppId;
use creel_common::text::ParseError;
use creel_hadoop::messages::ServiceEntry;
use creel_hadoop::shuffle;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::storage::layout::Layout;

const PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(30)];
pub const MAX_DATA_BYTES: usize = 64 << 10;

/// As `--aux-service` gives it.
#[derive(Clone)]
pub struct AuxService {
    name: String,
    /// A line of shell, unless it is built in.
    command: Option<String>,
}

impl FromStr for AuxService {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (name, command) = text.split_once('=').unwrap_or((text, ""));
        let (name, command) =
            (name.trim().to_owned(), Some(command.trim().to_owned()).filter(|it| !it.is_empty()));
        Capability::of_service(&name)?;
        match (name == shuffle::SERVICE, &command) {
            (true, Some(_)) => Err(ParseError(format!("{name} is built in, so give no command"))),
            (false, None) => {
                Err(ParseError(format!("give the command that runs it, as in {name}='java …'")))
            }
            _ => Ok(Self { name, command }),
        }
    }
}

pub struct Services {
    names: Vec<String>,
    /// The shuffle's.
    port: u16,
    layout: Layout,
}

impl Services {
    /// The shuffle is in clear text, so where that is not `allowed` the operator must name it.
    pub fn start(
        named: Vec<AuxService>,
        is_clear_text_allowed: bool,
        port: u16,
        layout: Layout,
    ) -> Self {
        let mut names = Vec::from_iter(is_clear_text_allowed.then(|| shuffle::SERVICE.to_owned()));
        for AuxService { name, command } in named {
            command
                .map(|command| tokio::spawn(keep_running(name.clone(), command, layout.clone())));
            names.push(name);
        }
        Self { names, port, layout }
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.iter().any(|it| it == name)
    }

    pub fn capabilities(&self) -> impl Iterator<Item = Capability> {
        self.names.iter().filter_map(|name| Capability::of_service(name).ok())
    }

    /// What a master is told of them.
    pub fn metadata(&self) -> Vec<ServiceEntry> {
        let (name, data) = (shuffle::SERVICE.to_owned(), u32::from(self.port).to_be_bytes().into());
        Vec::from_iter(self.has(&name).then_some(ServiceEntry { name, data }))
    }

    /// It is on the disk, so that it outlasts this process. It goes when the application ends.
    pub fn keep(&self, app: AppId, ServiceEntry { name, data }: &ServiceEntry) -> io::Result<()> {
        let folder = self.layout.services_dir(app);
        if fs::read(folder.join(name)).is_ok_and(|known| known == *data) {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(0o711).create(&folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(self.layout.incoming_dir())?;
        draft.write_all(data)?;
        Ok(draft.persist(folder.join(name)).map(drop)?)
    }
}

async fn keep_running(name: String, command: String, layout: Layout) {
    let [mut pause, longest] = PAUSES;
    loop {
        let (mut program, began) = (tokio::process::Command::new("/bin/sh"), Instant::now());
        // Creel's own may have this node's token.
        let is_own = |name: &OsStr| name.as_encoded_bytes().starts_with(b"CREEL_");
        program.env_clear().envs(std::env::vars_os().filter(|(name, _)| !is_own(name)));
        program.arg("-c").arg(format!("exec {command}")).env("CREEL_APPS_DIR", layout.apps_dir());
        program.stdin(Stdio::null()).stdout(io::stderr()).kill_on_drop(true);
        // SAFETY: it makes one system call, and allocates nothing.
        unsafe { program.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let how = program
            .status()
            .await
            .map_or_else(|error| error.to_string(), |status| status.to_string());
        pause = if began.elapsed() > longest { PAUSES[0] } else { longest.min(pause * 2) };
        tracing::warn!(
            "the auxiliary service {name} has ended ({how}), and starts again in {pause:?}"
        );
        tokio::time::sleep(pause).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_is_built_in_or_has_a_command() {
        let parse = |text: &str| text.parse::<AuxService>().map(|it| it.command).map_err(|it| it.0);
        assert_eq!(parse("mapreduce_shuffle"), Ok(None));
        assert_eq!(parse("mine = run a=b"), Ok(Some("run a=b".to_owned())));
        for (text, cause) in
            [("mine", "give the command"), ("mapreduce_shuffle=x", "built in"), ("../x=y", "name")]
        {
            assert!(parse(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
