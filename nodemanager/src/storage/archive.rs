//! Copies ended containers' logs to a shared folder, where they outlive this node.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use creel_common::ids::ContainerId;
use creel_common::server::log_file;
use creel_common::wire::{LogState, LogStream};
use rustix::io::Errno;

use super::layout::Layout;

/// A container's exit waits this long for its copy, which then goes on without it.
const WAIT_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_secs(10);
/// A share that is unmounted leaves an empty folder, which must not be taken for the archive.
const SENTINEL: &str = ".creel-archive";
/// Failures after which a round of retries takes the archive to be down.
const MOST_FAILURES: usize = 16;

pub struct Archive {
    root: PathBuf,
    layout: Layout,
    /// One copy at a time, so that a share which hangs takes only one thread.
    copying: tokio::sync::Mutex<()>,
}

impl Archive {
    pub async fn open(root: PathBuf, layout: Layout) -> Result<Arc<Self>> {
        let folder = root.clone();
        let check = tokio::task::spawn_blocking(move || {
            fs::create_dir_all(folder.parent().unwrap_or(&folder))?;
            make_folder(&folder)?;
            make_folder(&folder.join(SENTINEL))?;
            tempfile::tempfile_in(&folder)
        });
        let unwritable = || format!("cannot write to the log archive {}", root.display());
        match tokio::time::timeout(WAIT_TIMEOUT, check).await {
            Ok(checked) => drop(checked?.with_context(unwritable)?),
            Err(_) => tracing::warn!("the log archive {} does not answer", root.display()),
        }
        Ok(Arc::new(Self { root, layout, copying: Default::default() }))
    }

    pub async fn add(self: &Arc<Self>, id: ContainerId) {
        // If the disk is full there is still this one try.
        let _ = File::create(self.layout.unarchived_mark(id));
        let _ = tokio::time::timeout(WAIT_TIMEOUT, tokio::spawn(self.clone().copy(id))).await;
    }

    /// Tries again whatever failed, or was cut short by a restart.
    pub async fn retry_unarchived(self: Arc<Self>) {
        loop {
            let mut failures = 0;
            for id in self.layout.unarchived().unwrap_or_default() {
                failures += usize::from(failures < MOST_FAILURES && !self.clone().copy(id).await);
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn copy(self: Arc<Self>, id: ContainerId) -> bool {
        let (_guard, archive) = (self.copying.lock().await, self.clone());
        let copying = tokio::task::spawn_blocking(move || archive.copy_now(id));
        let copied = copying.await.unwrap_or_else(|panic| Err(panic.into()));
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
        if !self.root.join(SENTINEL).exists() {
            let root = self.root.display();
            let detail = format!("{root} has lost its {SENTINEL}, and may be unmounted");
            return Err(io::Error::other(detail));
        }
        draft.parent().into_iter().chain([&*draft]).try_for_each(make_folder)?;
        let create =
            |path| File::options().write(true).create(true).truncate(true).mode(0o640).open(path);
        let others = log_file::list(&from)?.into_iter().filter(|it| !it.is_a_stream());
        // A folder cannot have the name of a stream, which is always written.
        let is_free = |name: &String| !["stdout/", "stderr/"].iter().any(|it| name.starts_with(it));
        let streams = [LogStream::Stdout, LogStream::Stderr].map(|it| it.to_string());
        let mut marks = Vec::new();
        for name in streams.into_iter().chain(others.map(|it| it.name).filter(is_free)) {
            name.match_indices('/')
                .try_for_each(|(at, _)| make_folder(&draft.join(&name[..at])))?;
            let mut copy = create(draft.join(&name))?;
            // A container that has removed or replaced its log must not hold up the others.
            let is_whole = match log_file::open(&from, &name) {
                Ok(mut log) => io::copy(&mut log, &mut copy).map(|_| true)?,
                Err(error) if is_caused_by_container(&error) => false,
                Err(error) => return Err(error),
            };
            copy.sync_all()?;
            if !is_whole || log_file::state(&from, &name, false) == LogState::Truncated {
                marks.push(log_file::truncation_mark(&draft, &name));
            }
        }
        // Last, since a container may have taken a mark's name for something else.
        marks.iter().for_each(|mark| drop(File::create_new(mark)));
        fs::rename(draft, to)
    }
}

fn is_caused_by_container(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NotFound | ErrorKind::PermissionDenied | ErrorKind::InvalidData
    ) || matches!(Errno::from_io_error(error), Some(Errno::LOOP | Errno::NXIO))
}

/// For its owner and its group, which containers' accounts are not in.
fn make_folder(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o770).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        // The mask took some of that away. An inherited setgid bit stays.
        made => made.and_then(|()| {
            fs::set_permissions(path, Permissions::from_mode(path.metadata()?.mode() | 0o770))
        }),
    }
}
