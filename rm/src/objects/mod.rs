//! The store of packs: a folder, or a bucket. It knows nothing of users, or of what a pack holds.
//!
//! ```text
//! id                          says which store this is, wherever it is moved or mounted
//! packs/CLUSTER/EPOCH/NUMBER  so that what a crash left unrecorded is found without listing the rest
//! ```

mod location;
mod room;

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{GetOptions, GetResultPayload, ObjectStore, ObjectStoreExt};
use tokio::sync::{Mutex, MutexGuard, OnceCell};

pub use location::StoreLocation;
pub use room::Disks;

use crate::store::Pack;

const ID: &str = "id";
const PIECE_BYTES: u64 = 512 << 10;

pub struct Objects {
    store: Arc<dyn ObjectStore>,
    folder: Option<PathBuf>,
    pub disks: Disks,
    /// Its ID, and this cluster's folder in it.
    names: OnceCell<(String, u64)>,
    disk: Mutex<()>,
    /// The epoch whose folders are known to be on the disk.
    flushed_epoch: AtomicU32,
}

pub fn is_not_found(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(object_store::Error::NotFound { .. }))
}

/// An upload must not push the database out of the kernel's cache.
fn flush_and_forget(file: &File) -> std::io::Result<()> {
    file.sync_all()?;
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
    Ok(())
}

impl Objects {
    /// It calls no server. `database` is SQLite's file, or where that would be.
    pub fn open(location: &StoreLocation, database: PathBuf) -> Result<Self> {
        let (store, folder) =
            location.open().with_context(|| format!("cannot use the store {location}"))?;
        let disks = Disks::new(folder.clone(), database);
        let (names, disk, flushed_epoch) = Default::default();
        Ok(Self { store, disks, folder, names, disk, flushed_epoch })
    }

    /// A store that has none is given one, so only the leader may ask. It comes before any other call.
    pub async fn id(&self, cluster: impl Future<Output = Result<u64>>) -> Result<&str> {
        let find = async || match self.read_id().await {
            Err(error) if is_not_found(&error) => {
                let id = uuid::Uuid::new_v4().simple().to_string();
                self.store.put(&ID.into(), format!("{id}\n").into()).await?;
                self.flush_with_folders(&ID.into(), 1).await?;
                Ok(id)
            }
            found => found,
        };
        let names = async || anyhow::Ok((find().await?, cluster.await?));
        Ok(&self.names.get_or_try_init(names).await?.0)
    }

    fn names(&self) -> Result<&(String, u64)> {
        self.names.get().context("the store has not been opened")
    }

    fn folder_of(&self, epoch: u32) -> Result<Path> {
        Ok(format!("packs/{}/{epoch}", self.names()?.1).into())
    }

    pub fn path_of(&self, pack: Pack) -> Result<Path> {
        Ok(format!("{}/{}", self.folder_of(pack.epoch)?, pack.id).into())
    }

    async fn read_id(&self) -> Result<String> {
        let bytes = self.store.get(&ID.into()).await?.bytes().await?;
        Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
    }

    /// Fails if it is no longer the store that it was, as when a share has been unmounted.
    pub async fn check_is_same(&self) -> Result<()> {
        let is_same = match self.read_id().await {
            Err(error) if is_not_found(&error) => false,
            now => now? == self.names()?.0,
        };
        anyhow::ensure!(is_same, "the store has lost its file {ID}, and may be unmounted");
        Ok(())
    }

    pub fn is_folder(&self) -> bool {
        self.folder.is_some()
    }

    /// To hold while a large pack is flushed and recorded. The database may be on the same disk, and
    /// each of its commits then waits for all that is being flushed.
    pub async fn turn_at_disk(&self) -> Option<MutexGuard<'_, ()>> {
        self.folder.as_ref()?;
        Some(self.disk.lock().await)
    }

    /// In a folder, a power cut could lose the pack until it has been flushed.
    pub async fn put(&self, pack: Pack, bytes: Bytes) -> Result<()> {
        if self.folder.is_some() {
            self.check_is_same().await?;
        }
        Ok(self.store.put(&self.path_of(pack)?, bytes.into()).await.map(drop)?)
    }

    pub async fn flush(&self, pack: Pack) -> Result<()> {
        let path = self.path_of(pack)?;
        let is_first = self.flushed_epoch.load(Relaxed) != pack.epoch;
        self.flush_with_folders(&path, if is_first { path.parts().count() } else { 1 }).await?;
        self.flushed_epoch.store(pack.epoch, Relaxed);
        Ok(())
    }

    /// The file, and then so many of the folders that it is in.
    async fn flush_with_folders(&self, path: &Path, folders: usize) -> Result<()> {
        let Some(top) = &self.folder else { return Ok(()) };
        let file = top.join(path.as_ref());
        let flush = move || {
            let mut all = file.ancestors().take(1 + folders);
            all.try_for_each(|it| flush_and_forget(&File::open(it)?))
        };
        Ok(tokio::task::spawn_blocking(flush).await??)
    }

    pub async fn read(
        &self,
        pack: Pack,
        range: Range<u64>,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let options = GetOptions::new().with_range(Some(range.clone()));
        let path = self.path_of(pack)?;
        let found = self.store.get_opts(&path, options).await?;
        anyhow::ensure!(found.range == range, "{path} has been cut short");
        Ok(match found.payload {
            GetResultPayload::Stream(pieces) => pieces.err_into().boxed(),
            // The library's own pieces are 8 KiB, and each costs a change of thread.
            GetResultPayload::File(file, _) => {
                let file = Arc::new(file);
                let read = move |start: u64| {
                    let (file, bytes) = (file.clone(), PIECE_BYTES.min(range.end - start));
                    let read = tokio::task::spawn_blocking(move || {
                        let mut piece = vec![0; bytes as usize];
                        file.read_exact_at(&mut piece, start).map(|()| Bytes::from(piece))
                    });
                    async { Ok(read.await??) }
                };
                stream::iter((range.start..range.end).step_by(PIECE_BYTES as usize))
                    .map(read)
                    .buffered(2)
                    .boxed()
            }
        })
    }

    pub async fn delete(&self, packs: &[Pack]) -> Result<()> {
        let paths = packs.iter().map(|pack| self.path_of(*pack)).collect::<Result<Vec<_>>>()?;
        let mut deleted = self.store.delete_stream(stream::iter(paths).map(Ok).boxed());
        while let Some(outcome) = deleted.next().await {
            outcome
                .map(drop)
                .map_err(anyhow::Error::from)
                .or_else(|error| if is_not_found(&error) { Ok(()) } else { Err(error) })?;
        }
        Ok(())
    }

    /// The IDs of an epoch's packs.
    pub fn list(&self, epoch: u32) -> Result<BoxStream<'static, Result<u64>>> {
        let id = |it: object_store::ObjectMeta| async move {
            Ok(it.location.filename().and_then(|name| name.parse().ok()))
        };
        Ok(self.store.list(Some(&self.folder_of(epoch)?)).err_into().try_filter_map(id).boxed())
    }

    /// Removes what was being written when an epoch ended, which the library neither lists nor removes.
    pub async fn remove_drafts(&self, epoch: u32) -> Result<()> {
        let Some(top) = &self.folder else { return Ok(()) };
        let folder = top.join(self.folder_of(epoch)?.as_ref());
        let remove = move || {
            let all = std::fs::read_dir(folder).into_iter().flatten().flatten();
            all.filter(|it| it.file_name().as_encoded_bytes().contains(&b'#'))
                .try_for_each(|draft| std::fs::remove_file(draft.path()))
        };
        Ok(tokio::task::spawn_blocking(remove).await??)
    }
}
