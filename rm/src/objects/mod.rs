//! The store of packs: a folder, or a bucket. It knows nothing of users, or of what a pack holds.
//!
//! ```text
//! id                  says which store this is, wherever it is moved or mounted
//! packs/EPOCH/NUMBER  so that what a crash left unrecorded is found without listing the rest
//! ```

mod location;
mod room;

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{GetOptions, GetResultPayload, ObjectStore, ObjectStoreExt};
use tokio::sync::OnceCell;

pub use location::StoreLocation;
pub use room::Disks;

use crate::store::Pack;

const ID: &str = "id";
const PIECE_BYTES: u64 = 512 << 10;

pub struct Objects {
    store: Arc<dyn ObjectStore>,
    folder: Option<PathBuf>,
    pub disks: Disks,
    id: OnceCell<String>,
}

fn folder_of(epoch: u32) -> Path {
    Path::from(format!("packs/{epoch}"))
}

fn path_of(pack: Pack) -> Path {
    Path::from(format!("packs/{}/{}", pack.epoch, pack.id))
}

pub fn is_not_found(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(object_store::Error::NotFound { .. }))
}

impl Objects {
    /// It calls no server. `database` is SQLite's file, or where that would be.
    pub fn open(location: &StoreLocation, database: PathBuf) -> Result<Self> {
        let (store, folder) =
            location.open().with_context(|| format!("cannot use the store {location}"))?;
        Ok(Self { store, disks: Disks::new(folder.clone(), database), folder, id: OnceCell::new() })
    }

    /// A store that has none is given one, so only the leader may ask.
    pub async fn id(&self) -> Result<&str> {
        let find = async || match self.read_id().await {
            Err(error) if is_not_found(&error) => {
                let id = uuid::Uuid::new_v4().simple().to_string();
                self.store.put(&ID.into(), format!("{id}\n").into()).await?;
                Ok(id)
            }
            found => found,
        };
        self.id.get_or_try_init(find).await.map(String::as_str)
    }

    async fn read_id(&self) -> Result<String> {
        let bytes = self.store.get(&ID.into()).await?.bytes().await?;
        Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
    }

    /// Fails if it is no longer the store that it was, as when a share has been unmounted.
    pub async fn check_is_same(&self) -> Result<()> {
        let is_same = match self.read_id().await {
            Err(error) if is_not_found(&error) => false,
            now => now? == self.id().await?,
        };
        anyhow::ensure!(is_same, "the store has lost its file {ID}, and may be unmounted");
        Ok(())
    }

    /// It returns once the pack is on disk.
    pub async fn put(&self, pack: Pack, bytes: Bytes) -> Result<()> {
        if self.folder.is_some() {
            self.check_is_same().await?;
        }
        Ok(self.store.put(&path_of(pack), bytes.into()).await.map(drop)?)
    }

    pub async fn read(
        &self,
        pack: Pack,
        range: Range<u64>,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let options = GetOptions::new().with_range(Some(range.clone()));
        let found = self.store.get_opts(&path_of(pack), options).await?;
        anyhow::ensure!(found.range == range, "pack {} has been cut short", path_of(pack));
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
        let paths = Vec::from_iter(packs.iter().map(|pack| Ok(path_of(*pack))));
        let mut deleted = self.store.delete_stream(stream::iter(paths).boxed());
        while let Some(outcome) = deleted.next().await {
            outcome
                .map(drop)
                .map_err(anyhow::Error::from)
                .or_else(|error| if is_not_found(&error) { Ok(()) } else { Err(error) })?;
        }
        Ok(())
    }

    /// The IDs of an epoch's packs.
    pub fn list(&self, epoch: u32) -> BoxStream<'static, Result<u64>> {
        let id = |it: object_store::ObjectMeta| async move {
            Ok(it.location.filename().and_then(|name| name.parse().ok()))
        };
        self.store.list(Some(&folder_of(epoch))).err_into().try_filter_map(id).boxed()
    }

    /// Removes what was being written when an epoch ended, which the library neither lists nor removes.
    pub async fn remove_drafts(&self, epoch: u32) -> Result<()> {
        let Some(folder) = self.folder.as_ref().map(|it| it.join(folder_of(epoch).as_ref())) else {
            return Ok(());
        };
        let remove = move || {
            let all = std::fs::read_dir(folder).into_iter().flatten().flatten();
            all.filter(|it| it.file_name().as_encoded_bytes().contains(&b'#'))
                .try_for_each(|draft| std::fs::remove_file(draft.path()))
        };
        Ok(tokio::task::spawn_blocking(remove).await??)
    }
}
