//! Removes what containers leave on the disk.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use creel_common::ids::ContainerId;

use crate::layout::Layout;

/// Removes the logs and working directories of containers that ended over `retention` ago.
pub async fn expire_logs(layout: Layout, retention: Duration) {
    loop {
        let layout = layout.clone();
        let _ = tokio::task::spawn_blocking(move || sweep(&layout, retention)).await;
        tokio::time::sleep(
            (retention / 10).clamp(Duration::from_millis(100), Duration::from_secs(3600)),
        )
        .await;
    }
}

fn sweep(layout: &Layout, retention: Duration) {
    let is_old = |path: &Path| {
        path.metadata()
            .and_then(|it| it.modified())
            .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > retention))
    };
    for app in entries(&layout.logs_dir()) {
        // It fails unless it is empty. One that is old is not about to get a container.
        if is_old(&app) && fs::remove_dir(&app).is_ok() {
            continue;
        }
        for logs in entries(&app).filter(|logs| is_old(logs)) {
            let id = logs.file_name().and_then(|name| name.to_str()?.parse::<ContainerId>().ok());
            if let Some(id) = id
                .filter(|id| !layout.markers(*id).exist() && !layout.unarchived_mark(*id).exists())
            {
                remove_tree(layout.work_dir(id).as_ref());
                remove_tree(&logs);
            }
        }
    }
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// A failure is logged.
pub fn remove_tree(path: &Path) {
    let removal = fs::remove_dir_all(path).or_else(|error| match error.kind() {
        // Some tools leave folders read-only. Root is not stopped by that, and so never changes a mode here.
        ErrorKind::PermissionDenied if !nix::unistd::Uid::effective().is_root() => {
            open_up(path).and_then(|()| fs::remove_dir_all(path))
        }
        ErrorKind::NotFound => Ok(()),
        _ => Err(error),
    });
    if let Err(error) = removal {
        tracing::warn!(%error, "cannot remove {}", path.display());
    }
}

fn open_up(top: &Path) -> io::Result<()> {
    let mut pending = vec![top.to_owned()];
    while let Some(directory) = pending.pop() {
        fs::set_permissions(&directory, Permissions::from_mode(0o700))?;
        pending.extend(
            entries(&directory).filter(|path| path.symlink_metadata().is_ok_and(|it| it.is_dir())),
        );
    }
    Ok(())
}
