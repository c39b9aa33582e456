//! Where things are in the data directory.
//!
//! ```text
//! ca.pem                        a copy of --ca-file, which masters can read
//! containers/CONTAINER          markers, until the resource manager has stored the exit
//! containers/CONTAINER.binding  the CPUs that it keeps to, if any, likewise
//! containers/CONTAINER.usage    what it was last seen to use, likewise
//! apps/APP/shared/              @app.dir@, until the application ends
//! apps/APP/CONTAINER/           the working directory, likewise, or until its logs go
//! apps/APP/downloads/           files fetched with no checksum, until the application ends
//! cache/SHA256[.UID]            files fetched with one, for each account that could read them
//! cache/at-DIGEST[.UID]         likewise, with a time of modification
//! incoming/                     files that are being fetched
//! logs/APP/CONTAINER/           stdout and stderr
//! unarchived/CONTAINER          says that its logs have yet to reach the archive
//! ```

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result};
use creel_common::ids::{AppId, ContainerId};
use creel_common::server::log_file;

use crate::supervisor::Markers;

/// Paths are text, because tokens expand to them.
#[derive(Clone)]
pub struct Layout {
    root: Arc<str>,
}

impl Layout {
    pub fn create(data_dir: &Path) -> Result<Self> {
        let root = data_dir.to_str().context("the data directory's path must be UTF-8")?;
        // What was being fetched when the last node manager ended is of no use.
        let _ = fs::remove_dir_all(data_dir.join("incoming"));
        // Containers pass through `apps` and `logs` to their own directories, but cannot list them.
        for (name, mode) in [
            ("containers", 0o700),
            ("cache", 0o700),
            ("incoming", 0o700),
            ("unarchived", 0o700),
            ("apps", 0o711),
            ("logs", 0o711),
        ] {
            let path = data_dir.join(name);
            DirBuilder::new()
                .recursive(true)
                .mode(mode)
                .create(&path)
                .with_context(|| format!("cannot create {}", path.display()))?;
        }
        Ok(Self { root: root.into() })
    }

    /// Returns the file's path. A master that is starting finds it whole.
    pub fn keep_authorities(&self, pem: &str) -> Result<String> {
        let (draft, path) =
            (format!("{}/incoming/ca.pem", self.root), format!("{}/ca.pem", self.root));
        let kept = fs::write(&draft, pem).and_then(|()| fs::rename(draft, &path));
        kept.with_context(|| format!("cannot write {path}")).map(|()| path)
    }

    pub fn markers(&self, id: ContainerId) -> Markers {
        Markers::at(format!("{}/containers/{id}", self.root).into())
    }

    /// Holds the application's shared directory and its working directories.
    pub fn app_root(&self, app: AppId) -> String {
        format!("{}/apps/{app}", self.root)
    }

    pub fn app_dir(&self, app: AppId) -> String {
        format!("{}/shared", self.app_root(app))
    }

    pub fn work_dir(&self, id: ContainerId) -> String {
        format!("{}/{id}", self.app_root(id.app))
    }

    pub fn logs_dir(&self) -> PathBuf {
        Path::new(&*self.root).join("logs")
    }

    pub fn log_dir(&self, id: ContainerId) -> PathBuf {
        log_file::folder(&self.logs_dir(), id)
    }

    pub fn unarchived_mark(&self, id: ContainerId) -> PathBuf {
        format!("{}/unarchived/{id}", self.root).into()
    }

    pub fn unarchived(&self) -> Result<Vec<ContainerId>> {
        self.ids_in("unarchived")
    }

    pub fn downloads_dir(&self, app: AppId) -> PathBuf {
        Path::new(&self.app_root(app)).join("downloads")
    }

    pub fn cache_dir(&self) -> PathBuf {
        Path::new(&*self.root).join("cache")
    }

    pub fn incoming_dir(&self) -> PathBuf {
        Path::new(&*self.root).join("incoming")
    }

    pub fn containers(&self) -> Result<Vec<ContainerId>> {
        self.ids_in("containers")
    }

    pub fn apps(&self) -> Result<Vec<AppId>> {
        self.ids_in("apps")
    }

    fn ids_in<Id: FromStr>(&self, name: &str) -> Result<Vec<Id>> {
        let path = format!("{}/{name}", self.root);
        let entries = fs::read_dir(&path)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .with_context(|| format!("cannot list {path}"))?;
        Ok(entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
    }
}
