//! Reads an `hdfs:` URL with one application's tokens.
//!
//! The library takes tokens and tickets only from its process's environment. So each read has a
//! process of its own, under the container's account, which is given nothing of the node manager's.

use std::io::{self, BufWriter, Write};
use std::process::{ExitCode, Stdio};

use anyhow::{Context, Result, bail, ensure};
use creel_common::time::Timestamp;
use creel_common::yarn::TOKENS_VARIABLE;
use creel_hadoop::Site;
use creel_hadoop::hdfs::{FileStatus, Hdfs, path_of};
use reqwest::Url;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};

use super::fetcher::Fetcher;

/// What the binary is started with, in order to be such a process.
pub const READER_ARGUMENT: &str = "read-hdfs";
const PIECE_BYTES: usize = 256 << 10;
/// A user chooses the server that it believes. The allocator reserves half of this at its start.
const MAX_MEMORY_BYTES: u64 = 2 << 30;
const TAR_BLOCK_BYTES: usize = 512;
const USER_VARIABLE: &str = "HADOOP_USER_NAME";

/// The reader's first line. The file follows, or a tar of the folder.
#[derive(Serialize, Deserialize)]
pub struct Found {
    pub is_folder: bool,
    pub bytes: u64,
    pub modified: Timestamp,
}

pub struct Reader {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl Reader {
    pub fn start(url: &Url, fetcher: &Fetcher) -> Result<Self> {
        let mut tokens = std::fs::File::from(rustix::fs::memfd_create(
            "tokens",
            rustix::fs::MemfdFlags::CLOEXEC,
        )?);
        tokens.write_all(&fetcher.hadoop_tokens)?;
        let mut command = Command::new("/proc/self/exe");
        command.args([READER_ARGUMENT, url.as_str()]).env_clear().current_dir("/");
        command.envs(
            Site::folder_in_environment()
                .map(|folder| (Site::VARIABLE, std::path::absolute(&folder).unwrap_or(folder))),
        );
        // Where there is no Kerberos, HDFS takes any name on trust.
        command.env(
            USER_VARIABLE,
            fetcher.env.get(USER_VARIABLE).map_or(fetcher.user.as_str(), String::as_str),
        );
        command.envs([
            (TOKENS_VARIABLE.0, "/proc/self/fd/0"),
            ("KRB5CCNAME", "MEMORY:none"),
            ("KRB5_CLIENT_KTNAME", "/dev/null"),
        ]);
        if let Some(account) = &fetcher.account {
            let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
            let groups = Vec::from_iter(account.groups.iter().copied().map(Gid::from_raw));
            let take_account = move || {
                set_thread_groups(&groups)?;
                set_thread_res_gid(gid, gid, gid)?;
                Ok(set_thread_res_uid(uid, uid, uid)?)
            };
            // SAFETY: it only makes system calls, and allocates nothing.
            unsafe { command.pre_exec(take_account) };
        }
        command.stdin(tokens).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut process = command.spawn().context("cannot start its reader")?;
        let pipe = process.stdout.take().context("its reader has no output")?;
        let _ = nix::fcntl::fcntl(&pipe, nix::fcntl::FcntlArg::F_SETPIPE_SZ(1 << 20));
        Ok(Self { process, output: BufReader::with_capacity(PIECE_BYTES, pipe) })
    }

    pub async fn found(&mut self) -> Result<Found> {
        let mut line = String::new();
        if (&mut self.output).take(4096).read_line(&mut line).await? == 0 {
            self.end().await?;
        }
        serde_json::from_str(&line).context("its reader said nothing")
    }

    pub async fn copy_to(mut self, sink: &mut impl Write) -> Result<()> {
        while let piece @ [_, ..] = self.output.fill_buf().await? {
            let bytes = sink.write_all(piece).map(|()| piece.len())?;
            self.output.consume(bytes);
        }
        self.end().await
    }

    async fn end(&mut self) -> Result<()> {
        let mut cause = Vec::new();
        if let Some(errors) = self.process.stderr.take() {
            errors.take(2048).read_to_end(&mut cause).await?;
        }
        match (self.process.wait().await?, String::from_utf8_lossy(&cause).trim()) {
            (status, _) if status.success() => Ok(()),
            (status, "") => bail!("its reader ended ({status})"),
            (_, cause) => bail!("{cause}"),
        }
    }
}

pub fn run_reader() -> ExitCode {
    let run = || {
        setrlimit(
            Resource::Data,
            Rlimit { current: Some(MAX_MEMORY_BYTES), maximum: Some(MAX_MEMORY_BYTES) },
        )?;
        // It is in no container's cgroup, so where memory runs out it should be the first to go.
        let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
        let url = Url::parse(&std::env::args().nth(2).unwrap_or_default())?;
        // The standard one would look through every byte for the ends of lines.
        let stdout =
            std::fs::File::from(std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?);
        let mut output = BufWriter::with_capacity(PIECE_BYTES, stdout);
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(read(&url, &mut output))?;
        anyhow::Ok(output.flush()?)
    };
    let Err(error) = run() else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "{error:#}");
    ExitCode::FAILURE
}

async fn read(url: &Url, output: &mut impl Write) -> Result<()> {
    let site = Site::load(Site::folder_in_environment().as_deref())?;
    let (hdfs, path) = (Hdfs::new(&site, url)?, path_of(url)?);
    let top = hdfs.status(&path).await?;
    let found = Found {
        is_folder: top.isdir,
        bytes: top.length as u64,
        modified: Timestamp(top.modification_time),
    };
    writeln!(output, "{}", serde_json::to_string(&found)?)?;
    if !top.isdir {
        return hdfs.read(&top, |piece| output.write_all(piece)).await;
    }
    let mut archive = tar::Builder::new(output);
    for entry @ FileStatus { isdir, length, .. } in &hdfs.list(&path, true).await? {
        let name = entry.path.strip_prefix(top.path.trim_end_matches('/')).unwrap_or(&entry.path);
        ensure!(name.starts_with('/'), "its NameNode lists a file that is not in it");
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(if *isdir {
            tar::EntryType::Directory
        } else {
            tar::EntryType::Regular
        });
        header.set_mode(u32::from(entry.permission) & 0o777 | if *isdir { 0o700 } else { 0o600 });
        header.set_mtime(entry.modification_time / 1000);
        header.set_size(*length as u64);
        // The library writes the header, and the bytes follow it as they arrive.
        archive.append_data(&mut header, &name[1..], io::empty())?;
        if !isdir {
            hdfs.read(entry, |piece| archive.get_mut().write_all(piece))
                .await
                .context(name.to_owned())?;
            archive
                .get_mut()
                .write_all(&vec![0; length.next_multiple_of(TAR_BLOCK_BYTES) - length])?;
        }
    }
    Ok(archive.finish()?)
}
