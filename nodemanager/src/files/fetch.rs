//! Reads one URL with its container's account and environment, and none of the node manager's.
//!
//! Each fetch has a thread and a runtime of its own, so its files, sockets and lookups of names are
//! all that account's. It is no process of the user's, who could then read the operator's proxy.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use anyhow::{Result, anyhow, bail, ensure};
use creel_common::launch::Placement;
use creel_common::resources::Resource;
use creel_common::time::Timestamp;
use futures_util::TryStreamExt;
use reqwest::Url;
use reqwest::redirect::Policy;
use sha2::{Digest, Sha256};
use tokio::sync::oneshot;

use super::fetcher::{Fetcher, cause_alone};
use super::progress::Transfer;
use super::{check_sum, hdfs, local, s3};
use crate::storage::cancel::Cancellation;

pub(super) struct Fetch {
    url: Url,
    sha256: Option<String>,
    modified: Option<Timestamp>,
    fetcher: Fetcher,
    limit_bytes: u64,
}

impl Fetch {
    pub fn new(url: &Url, placement: &Placement, fetcher: Fetcher, limit_bytes: u64) -> Self {
        let (sha256, modified) = (placement.sha256.clone(), placement.modified);
        Self { url: url.clone(), sha256, modified, fetcher, limit_bytes }
    }

    /// True if the URL was a folder's, which is written as a tar.
    pub async fn write_to(self, file: File, transfer: Arc<Transfer>) -> Result<bool> {
        let ((cancellation, _waiting), (sender, outcome)) =
            (Cancellation::new(), oneshot::channel());
        let thread = std::thread::Builder::new().name("fetch".to_owned());
        thread.spawn(move || _ = sender.send(self.run(file, &transfer, &cancellation)))?;
        outcome.await?
    }

    fn run(&self, file: File, transfer: &Transfer, cancellation: &Cancellation) -> Result<bool> {
        let is_hdfs = matches!(self.url.scheme(), "hdfs" | "viewfs");
        // Its reader takes the account itself, and for good.
        if !is_hdfs {
            self.fetcher.take_account()?;
        }
        let mut sink = Sink {
            file: BufWriter::with_capacity(256 << 10, file),
            hasher: self.sha256.as_ref().map(|_| Sha256::new()),
            bytes: 0,
            limit_bytes: self.limit_bytes,
            transfer,
            cancellation,
        };
        let is_folder = if self.url.scheme() == "file" {
            self.read(&mut sink)?
        } else {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let fetch = async {
                match self.url.scheme() {
                    _ if is_hdfs => self.read_hdfs(&mut sink).await,
                    "s3a" => self.read_s3(&mut sink).await.map(|()| false),
                    _ => self.download(&mut sink).await.map(|()| false),
                }
            };
            runtime.block_on(async {
                tokio::select! {
                    done = fetch => done,
                    () = cancellation.cancelled() => bail!("it was stopped"),
                }
            })?
        };
        sink.flush()?;
        sink.hasher.map_or(Ok(()), |hasher| check_sum(hasher, self.sha256.as_deref()))?;
        Ok(is_folder)
    }

    fn read(&self, sink: &mut Sink<'_>) -> Result<bool> {
        let path = self.url.to_file_path().map_err(|()| anyhow!("it names another host"))?;
        let mut file = local::open(&path)?;
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            ensure!(self.sha256.is_none(), "it is a folder, which has no sha256");
            local::pack(&path, sink)?;
        } else {
            sink.expect(metadata.len())?;
            io::copy(&mut io::BufReader::with_capacity(256 << 10, &mut file), sink)?;
        }
        let since_1970 = file.metadata()?.modified()?.duration_since(SystemTime::UNIX_EPOCH);
        self.check_time(Timestamp(since_1970.unwrap_or_default().as_millis() as u64))?;
        Ok(metadata.is_dir())
    }

    /// To the second, since some clients see no finer.
    fn check_time(&self, actual: Timestamp) -> Result<()> {
        match self.modified.filter(|expected| actual.0 / 1000 != expected.0 / 1000) {
            Some(expected) => bail!("it was modified at {actual}, and not at {expected}"),
            None => Ok(()),
        }
    }

    async fn read_hdfs(&self, sink: &mut Sink<'_>) -> Result<bool> {
        let mut reader = hdfs::Reader::start(&self.url, &self.fetcher)?;
        let hdfs::Found { is_folder, bytes, modified } = reader.found().await?;
        ensure!(!is_folder || self.sha256.is_none(), "it is a folder, which has no sha256");
        self.check_time(modified)?;
        sink.expect(bytes)?;
        reader.copy_to(sink).await.map(|()| is_folder)
    }

    async fn read_s3(&self, sink: &mut Sink<'_>) -> Result<()> {
        let object = s3::open(&self.url, &self.fetcher).await?;
        self.check_time(Timestamp(object.meta.last_modified.timestamp_millis().unsigned_abs()))?;
        sink.expect(object.meta.size)?;
        let mut pieces = object.into_stream();
        while let Some(piece) = pieces.try_next().await? {
            sink.write_all(&piece)?;
        }
        Ok(())
    }

    async fn download(&self, sink: &mut Sink<'_>) -> Result<()> {
        let client = self.fetcher.client(Policy::default)?;
        let mut response = client.get(self.url.clone()).send().await.map_err(cause_alone)?;
        ensure!(response.status().is_success(), "the server answered {}", response.status());
        sink.expect(response.content_length().unwrap_or(0))?;
        while let Some(piece) = response.chunk().await.map_err(cause_alone)? {
            sink.write_all(&piece)?;
        }
        Ok(())
    }
}

/// The file being written, within the node's limit.
struct Sink<'a> {
    file: BufWriter<File>,
    hasher: Option<Sha256>,
    bytes: u64,
    limit_bytes: u64,
    transfer: &'a Transfer,
    cancellation: &'a Cancellation,
}

impl Sink<'_> {
    fn expect(&self, bytes: u64) -> io::Result<()> {
        self.transfer.total_bytes.store(bytes, Relaxed);
        self.check_size(bytes)
    }

    fn check_size(&self, bytes: u64) -> io::Result<()> {
        if bytes <= self.limit_bytes {
            return Ok(());
        }
        let limit = Resource::Memory.show(self.limit_bytes >> 20);
        Err(io::Error::other(format!("it is larger than this node's --max-file-size of {limit}")))
    }
}

impl Write for Sink<'_> {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        self.cancellation.check()?;
        self.bytes += piece.len() as u64;
        self.check_size(self.bytes)?;
        self.transfer.bytes.store(self.bytes, Relaxed);
        self.hasher.iter_mut().for_each(|hasher| hasher.update(piece));
        self.file.write_all(piece).map(|()| piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
