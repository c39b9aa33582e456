//! Copies ended containers' logs to a shared folder, where they outlive this node.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use creel_common::ids::ContainerId;
use creel_common::server::log_file;
use creel_common::wire::{LogState, LogStream};

use crate::layout::Layout;

/// A container's exit waits this long for its copy, which then goes on without it.
const PATIENCE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_secs(10);

pub struct Archive {
    root: PathBuf,
    layout: Layout,
    /// One copy at a time, so that a share which hangs takes only one thread.
    copying: tokio::sync::Mutex<()>,
}

impl Archive {
    pub fn open(root: PathBuf, layout: Layout) -> Result<Arc<Self>> {
        let check = folders().create(&root).and_then(|()| tempfile::tempfile_in(&root));
        check.with_context(|| format!("cannot write to the log archive {}", root.display()))?;
        Ok(Arc::new(Self { root, layout, copying: Default::default() }))
    }

    pub async fn add(self: &Arc<Self>, id: ContainerId) {
        // If the disk is full there is still this one try.
        let _ = File::create(self.layout.unarchived_mark(id));
        let _ = tokio::time::timeout(PATIENCE, tokio::spawn(self.clone().copy(id))).await;
    }

    /// Tries again whatever failed, or was cut short by a restart.
    pub async fn catch_up(self: Arc<Self>) {
        loop {
            for id in self.layout.unarchived().unwrap_or_default() {
                if !self.clone().copy(id).await {
                    break;
                }
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn copy(self: Arc<Self>, id: ContainerId) -> bool {
        let (_turn, archive) = (self.copying.lock().await, self.clone());
        let copied = tokio::task::spawn_blocking(move || archive.copy_now(id))
            .await
            .unwrap_or_else(|panic| Err(panic.into()));
        match &copied {
            Ok(()) => drop(fs::remove_file(self.layout.unarchived_mark(id))),
            Err(error) => {
                tracing::warn!(container = %id, %error, "cannot archive its logs; trying again")
            }
        }
        copied.is_ok()
    }

    /// The folder appears whole, or not at all.
    fn copy_now(&self, id: ContainerId) -> io::Result<()> {
        let (from, to) = (self.layout.log_dir(id), log_file::folder(&self.root, id));
        if !from.exists() || to.exists() {
            return Ok(());
        }
        let draft = to.with_extension("draft");
        folders().create(&draft)?;
        let create =
            |path| File::options().write(true).create(true).truncate(true).mode(0o640).open(path);
        for stream in [LogStream::Stdout, LogStream::Stderr] {
            let mut copy = create(draft.join(stream.as_str()))?;
            // A container that has removed or replaced its log must not hold up the others.
            let is_whole = match log_file::open(&from, stream) {
                Ok(mut log) => io::copy(&mut log, &mut copy).map(|_| true)?,
                Err(_) => false,
            };
            if !is_whole || log_file::state(&from, stream, false) == LogState::Truncated {
                create(log_file::truncation_mark(&draft, stream))?;
            }
        }
        fs::rename(draft, to)
    }
}

/// Containers' accounts are in neither the owner's place nor the group's.
fn folders() -> DirBuilder {
    let mut builder = DirBuilder::new();
    builder.recursive(true).mode(0o770);
    builder
}
