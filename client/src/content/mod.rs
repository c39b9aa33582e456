//! Sends files to the cluster's store, and reads them back.
//!
//! Only the chunks that the other side lacks travel, so a transfer that is cut short goes on where it was.

mod folder;
mod receive;
mod send;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use creel_common::content::MAX_PACK_BYTES;
use creel_common::problem::Code;
use creel_common::wire::ContentQuery;
use tokio::sync::Semaphore;

pub use folder::{Folder, set_metadata};
pub use receive::Chunks;
pub use send::{Opener, Upload, entry_of};

use crate::{Backoff, Client, Error};

/// A resource manager that answers, and whose store fails, is not waited for as one that is down.
const TIME_FOR_STORE: Duration = Duration::from_secs(15);
/// Some are read and hashed while others are on their way, or wait for the store's disk.
const PACKS_AT_ONCE: usize = 6;

/// One user's part of the store.
#[derive(Clone)]
pub struct Content {
    pub client: Client,
    pub query: ContentQuery,
    /// How long a call waits out an outage. `None` is for ever.
    pub patience: Option<Duration>,
    pub progress: Arc<Progress>,
    pub buffers: Buffers,
}

/// Bounds the memory of the uploads that share it.
#[derive(Clone)]
pub struct Buffers(Arc<Semaphore>);

impl Default for Buffers {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(PACKS_AT_ONCE * MAX_PACK_BYTES)))
    }
}

impl Buffers {
    /// Whether any clone of it is left.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// How far a transfer has got, in bytes of files.
#[derive(Debug, Default)]
pub struct Progress {
    pub total: AtomicU64,
    /// With what did not need to travel.
    pub done: AtomicU64,
    pub moved: AtomicU64,
}

/// The tries of one call.
#[derive(Default)]
struct Tries {
    backoff: Backoff,
    first_failure: Option<Instant>,
    store_failing_since: Option<Instant>,
}

impl Tries {
    /// Pauses, or gives `error` back if there is to be no other try.
    async fn after(&mut self, error: Error, patience: Option<Duration>) -> Result<(), Error> {
        let failing_for = self.first_failure.get_or_insert_with(Instant::now).elapsed();
        let has_store_failed = error.code() == Some(Code::StorageFailed)
            && self.store_failing_since.get_or_insert_with(Instant::now).elapsed()
                >= TIME_FOR_STORE;
        if !error.is_transient() || has_store_failed || patience.is_some_and(|it| failing_for >= it)
        {
            return Err(error);
        }
        self.backoff.pause().await;
        Ok(())
    }
}

impl Content {
    /// The caller's own, unless `query` says otherwise. Its calls wait out an outage of two minutes.
    pub fn new(client: Client, query: ContentQuery) -> Self {
        let (progress, buffers) = Default::default();
        Self { client, query, patience: Some(Duration::from_secs(120)), progress, buffers }
    }

    /// Repeats a call, which must be safe to repeat, within its patience.
    pub async fn patiently<T, Call: Future<Output = Result<T, Error>>>(
        &self,
        mut call: impl FnMut() -> Call,
    ) -> Result<T, Error> {
        let mut tries = Tries::default();
        loop {
            match call().await {
                Err(error) => tries.after(error, self.patience).await?,
                done => return done,
            }
        }
    }
}

/// Work with files, on another thread.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|panic| Error::File(panic.to_string()))?
}
