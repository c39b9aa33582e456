//! Sends ended containers' logs to the cluster's store, where they outlive this node.
//!
//! An application's logs that end while others are on their way go together, in one pack.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use creel_client::Error;
use creel_client::content::{Upload, blocking, entry_of};
use creel_common::content::{Entry, EntryKind};
use creel_common::ids::{AppId, ContainerId};
use creel_common::problem::Code;
use creel_common::server::log_file;
use creel_common::wire::{ContainerResult, LogFile, LogState, ResultKind, ResultsCall};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::StoreAccess;
use crate::storage::layout::Layout;

/// A container's exit waits this long for its logs, which then go on without it.
const WAIT_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_secs(5);

pub struct LogSender {
    store: StoreAccess,
    layout: Layout,
    /// Each that is waiting or on its way, with whether it needs no other try. An application is here while it has a sender.
    queues: Mutex<HashMap<AppId, BTreeMap<ContainerId, watch::Sender<bool>>>>,
    /// No exit waits for a store that is down.
    is_failing: AtomicBool,
}

impl LogSender {
    pub fn new(store: StoreAccess, layout: Layout) -> Arc<Self> {
        Arc::new(Self { store, layout, queues: Mutex::default(), is_failing: false.into() })
    }

    pub async fn add(self: &Arc<Self>, id: ContainerId) {
        if !self.is_failing.load(Relaxed) {
            let mut outcome = self.enqueue(id);
            let sent =
                tokio::time::timeout(WAIT_TIMEOUT, outcome.wait_for(|is_done| *is_done)).await;
            if matches!(sent, Ok(Ok(_))) {
                return;
            }
        }
        // Until its exit is reported, its markers do as much.
        let _ = File::create(self.layout.unstored_mark(id));
    }

    /// Tries again whatever failed, or was cut short by a restart.
    pub async fn retry_unstored(self: Arc<Self>) {
        loop {
            let unstored = self.layout.unstored().unwrap_or_default();
            self.is_failing.fetch_and(!unstored.is_empty(), Relaxed);
            unstored.into_iter().for_each(|id| drop(self.enqueue(id)));
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    fn enqueue(self: &Arc<Self>, id: ContainerId) -> watch::Receiver<bool> {
        let mut queues = self.queues.lock();
        let queue = queues.entry(id.app).or_insert_with(|| {
            tokio::spawn(self.clone().send_queue(id.app));
            BTreeMap::new()
        });
        queue.entry(id).or_default().subscribe()
    }

    async fn send_queue(self: Arc<Self>, app: AppId) {
        let mut most = ResultsCall::MAX_RESULTS;
        loop {
            let batch = {
                let mut queues = self.queues.lock();
                let batch = Vec::from_iter(
                    queues.get(&app).into_iter().flat_map(BTreeMap::keys).take(most).copied(),
                );
                if batch.is_empty() {
                    return drop(queues.remove(&app));
                }
                batch
            };
            let sent = match self.send(app, &batch).await {
                // Its owner has just removed what nothing held yet.
                Err(error) if error.code() == Some(Code::NotFound) => self.send(app, &batch).await,
                sent => sent,
            };
            let is_failing = sent.as_ref().is_err_and(Error::is_transient);
            let was_failing = self.is_failing.swap(is_failing, Relaxed);
            match sent {
                Err(error) if is_failing => {
                    if !was_failing {
                        tracing::warn!("cannot store containers' logs; trying again: {error}");
                    }
                    return drop(self.queues.lock().remove(&app));
                }
                // One of them is at fault, and must not cost the others theirs.
                Err(Error::File(_)) if batch.len() > 1 => {
                    most = 1;
                    continue;
                }
                Err(error) => {
                    tracing::info!(container = %batch[0], "its logs stay only on this node: {error}")
                }
                Ok(()) => {}
            }
            for id in batch {
                let _ = fs::remove_file(self.layout.unstored_mark(id));
                self.queues
                    .lock()
                    .get_mut(&app)
                    .and_then(|it| it.remove(&id))
                    .inspect(|it| _ = it.send(true));
            }
        }
    }

    async fn send(&self, app: AppId, batch: &[ContainerId]) -> Result<(), Error> {
        let mut content = self.store.content_for(batch[0]).await;
        (content.query.logs, content.patience) = (true, Some(Duration::ZERO));
        let (layout, ids) = (self.layout.clone(), batch.to_vec());
        let find = move || {
            Ok(ids.into_iter().filter_map(|id| Some((id, upload_of(&layout, id)?))).unzip())
        };
        let (ids, uploads): (Vec<_>, Vec<_>) = blocking(find).await?;
        if ids.is_empty() {
            return Ok(());
        }
        let trees = content.send(uploads).await?;
        let results = ids
            .into_iter()
            .zip(trees)
            .map(|(container, (tree, _))| ContainerResult { container, tree });
        content
            .client
            .add_results(app, &ResultsCall { kind: ResultKind::Logs, results: results.collect() })
            .await
    }
}

/// A log that its container has removed or replaced is left out.
fn upload_of(layout: &Layout, id: ContainerId) -> Option<Upload> {
    let (folder, mut entries) = (layout.log_dir(id), BTreeMap::new());
    for LogFile { name, .. } in log_file::list(&folder).ok()? {
        let metadata = log_file::open(&folder, &name).and_then(|log| log.metadata());
        let entry = metadata.ok().and_then(|it| entry_of(name.clone(), &it));
        let Some(entry) = entry.filter(|it| it.check_outline().is_ok()) else { continue };
        let mark = log_file::truncation_mark(Path::new(""), &name).to_string_lossy().into_owned();
        if log_file::state(&folder, &name, false) == LogState::Truncated {
            entries.insert(mark.clone(), Entry::new(mark, EntryKind::File, 0o600));
        }
        entries.insert(name, entry);
    }
    let open = move |name: &str| log_file::open(&folder, name);
    (!entries.is_empty())
        .then(|| Upload { entries: entries.into_values().collect(), open: Arc::new(open) })
}
