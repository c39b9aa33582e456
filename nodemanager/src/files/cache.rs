//! Fetches each URL once for this node.
//!
//! Bytes with a checksum are kept under it, for every application of the account that fetched them: knowing
//! a checksum is no right to read the file. So are those with a time of modification, under that and the URL.
//! With neither, nothing shows that a URL still has the same bytes, so they are kept only for the application that asked.

use std::collections::HashMap;
use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use creel_common::ids::AppId;
use creel_common::launch::Placement;
use creel_common::resources::Resource;
use creel_common::time::Timestamp;
use nix::fcntl::OFlag;
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};
use parking_lot::Mutex;
use reqwest::Url;
use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{OnceCell, oneshot};

use super::{check_sum, hex};
use crate::layout::Layout;
use crate::supervisor::Ids;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Cache {
    layout: Layout,
    /// Beyond this, the files that were used longest ago are dropped.
    room_bytes: u64,
    pub limit_bytes: u64,
    http: OnceCell<reqwest::Client>,
    /// Containers that want the same file wait for the first to fetch it.
    fetching: Mutex<HashMap<PathBuf, Weak<tokio::sync::Mutex<()>>>>,
}

impl Cache {
    pub fn new(layout: Layout, room_bytes: u64, limit_bytes: u64) -> Self {
        Self { layout, room_bytes, limit_bytes, http: OnceCell::new(), fetching: Mutex::default() }
    }

    /// A `file:` URL is read with the rights of `reader`, if that is not the node manager's own account.
    pub(super) async fn fetch(
        &self,
        url: &Url,
        placement: &Placement,
        app: AppId,
        reader: Option<&Ids>,
    ) -> Result<File> {
        let version = placement.modified.map(|time| {
            format!("at-{}", hex(Sha256::new_with_prefix(format!("{} {url}", time.0))))
        });
        let lasting_name = placement.sha256.as_deref().or(version.as_deref());
        let path = match lasting_name {
            Some(sum) => self
                .layout
                .cache_dir()
                .join(reader.map_or(sum.to_owned(), |ids| format!("{sum}.{}", ids.uid))),
            None => self.layout.downloads_dir(app).join(hex(Sha256::new_with_prefix(url.as_str()))),
        };
        let turn = self.turn_for(&path);
        let _alone = turn.lock().await;
        if let Ok(file) = File::open(&path) {
            let _ = file.set_modified(SystemTime::now());
            return Ok(file);
        }
        let file = self
            .download(url, placement, &path, reader)
            .await
            .with_context(|| format!("cannot fetch {}", without_secrets(url)))?;
        if lasting_name.is_some() {
            self.trim();
        }
        Ok(file)
    }

    pub fn trim(&self) {
        let entries = std::fs::read_dir(self.layout.cache_dir()).into_iter().flatten().flatten();
        let described = entries.filter_map(|entry| {
            entry.metadata().ok().and_then(|it| Some((it.modified().ok()?, it.len(), entry.path())))
        });
        let (mut files, mut kept_bytes) = (Vec::from_iter(described), 0);
        files.sort_unstable();
        for (_, bytes, path) in files.into_iter().rev() {
            if kept_bytes + bytes <= self.room_bytes {
                kept_bytes += bytes;
            } else {
                let _ = std::fs::remove_file(path);
            }
        }
    }

    fn turn_for(&self, path: &Path) -> Arc<tokio::sync::Mutex<()>> {
        let mut fetching = self.fetching.lock();
        fetching.retain(|_, turn| turn.strong_count() > 0);
        let turn = fetching.get(path).and_then(Weak::upgrade).unwrap_or_default();
        fetching.insert(path.to_owned(), Arc::downgrade(&turn));
        turn
    }

    async fn download(
        &self,
        url: &Url,
        placement: &Placement,
        destination: &Path,
        reader: Option<&Ids>,
    ) -> Result<File> {
        let mut source = self.open(url, reader).await?;
        let (file, draft) =
            tempfile::NamedTempFile::new_in(self.layout.incoming_dir())?.into_parts();
        let (mut file, mut hasher, mut bytes) = (tokio::fs::File::from_std(file), Sha256::new(), 0);
        self.check_size(source.declared_bytes().await)?;
        while let Some(piece) = source.next_piece().await? {
            bytes += piece.len() as u64;
            self.check_size(bytes)?;
            hasher.update(&piece);
            file.write_all(&piece).await?;
        }
        check_sum(hasher, placement.sha256.as_deref())?;
        source.check_is_of(placement.modified).await?;
        // It is never checked again, so a power cut must not leave part of it under its name.
        file.flush().await?;
        file.sync_all().await?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o711)
            .create(destination.parent().unwrap_or(destination))?;
        let whole = File::open(&draft)?;
        draft.persist(destination)?;
        Ok(whole)
    }

    fn check_size(&self, bytes: u64) -> Result<()> {
        ensure!(
            bytes <= self.limit_bytes,
            "it is larger than this node's --max-file-size of {}",
            Resource::Memory.show(self.limit_bytes >> 20)
        );
        Ok(())
    }

    async fn open(&self, url: &Url, reader: Option<&Ids>) -> Result<Incoming> {
        if url.scheme() == "file" {
            let path = url.to_file_path().map_err(|()| anyhow!("it names another host"))?;
            return Ok(Incoming::File(open_as(reader.cloned(), path).await?.into()));
        }
        let client = self.http.get_or_try_init(async || {
            let build = |builder: reqwest::ClientBuilder| {
                builder.connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT).build()
            };
            // A machine with no certificates installed can still fetch plain HTTP.
            build(creel_client::http::with_system_roots())
                .or_else(|_| build(creel_client::http::plain()))
        });
        let response = client.await?.get(url.clone()).send().await.map_err(cause_alone)?;
        if !response.status().is_success() {
            bail!("the server answered {}", response.status());
        }
        Ok(Incoming::Http(response))
    }
}

enum Incoming {
    File(tokio::fs::File),
    Http(reqwest::Response),
}

impl Incoming {
    async fn declared_bytes(&self) -> u64 {
        match self {
            Self::File(file) => file.metadata().await.map_or(0, |metadata| metadata.len()),
            Self::Http(response) => response.content_length().unwrap_or(0),
        }
    }

    /// To the second, since some clients see no finer.
    async fn check_is_of(&self, time: Option<Timestamp>) -> Result<()> {
        let (Self::File(file), Some(expected)) = (self, time) else { return Ok(()) };
        let since_1970 =
            file.metadata().await?.modified()?.duration_since(SystemTime::UNIX_EPOCH)?;
        let actual = Timestamp(since_1970.as_millis() as u64);
        ensure!(
            actual.0 / 1000 == expected.0 / 1000,
            "it was modified at {actual}, and not at {expected}"
        );
        Ok(())
    }

    async fn next_piece(&mut self) -> Result<Option<Vec<u8>>> {
        match self {
            Self::File(file) => {
                let mut piece = Vec::with_capacity(1 << 20);
                Ok((file.read_buf(&mut piece).await? > 0).then_some(piece))
            }
            Self::Http(response) => Ok(response.chunk().await.map_err(cause_alone)?.map(Vec::from)),
        }
    }
}

/// Opens a plain file with `account`'s rights, so that a URL reaches nothing that its container could not.
async fn open_as(account: Option<Ids>, path: PathBuf) -> Result<File> {
    let open = move || {
        // These calls change only this thread, which then ends.
        if let Some(Ids { uid, gid, groups }) = account {
            set_thread_groups(&groups.into_iter().map(Gid::from_raw).collect::<Vec<_>>())?;
            set_thread_res_gid(None, Gid::from_raw(gid), None)?;
            set_thread_res_uid(None, Uid::from_raw(uid), None)?;
        }
        let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
        let file = File::options().read(true).custom_flags(flags.bits()).open(path)?;
        ensure!(file.metadata()?.is_file(), "it is not a plain file");
        // /proc shows a process its own secrets, whatever its account.
        ensure!(fstatfs(&file)?.filesystem_type() != PROC_SUPER_MAGIC, "it is in /proc");
        Ok(file)
    };
    let (sender, opened) = oneshot::channel();
    std::thread::Builder::new().spawn(move || sender.send(open()))?;
    opened.await?
}

/// Diagnostics are shown to viewers, and a URL's password or query may be a secret.
fn without_secrets(url: &Url) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}://{}{port}{}", url.scheme(), url.host_str().unwrap_or_default(), url.path())
}

fn cause_alone(error: reqwest::Error) -> anyhow::Error {
    anyhow!("{}", anyhow::Error::from(error.without_url()).root_cause())
}
