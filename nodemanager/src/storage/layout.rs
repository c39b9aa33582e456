//! Where things are in the data directory.
//!
//! ```text
//! ca.pem                        a copy of --ca-file, which masters can read
//! cached.json                   the images and large files that it holds, to tell the resource manager
//! room.json                     how much of the disk it offers by default
//! containers/CONTAINER          markers, until the resource manager has stored the exit
//! containers/CONTAINER.binding  the CPUs that it keeps to, if any, for as long
//! containers/CONTAINER.usage    what it was last seen to use, for as long
//! containers/CONTAINER.outputs  what to store when it ends, and then how that went, for as long
//! apps/APP/shared/              @app.dir@, until the application ends
//! apps/APP/downloads/           files fetched with no checksum, at most as long
//! apps/APP/services/NAME        what its master gave an auxiliary service, as long
//! work/CONTAINER/               the working directory, until its logs go or the disk is short
//! work/APP/                     what @app.dir@ held at the end, for as long
//! manifests/CONTAINER           what was placed in the working directory, until that is tidied
//! cache/SHA256[.UID]            files fetched with a checksum, for each account that could read them
//! cache/at-DIGEST[.UID]         files fetched with a time of modification
//! cache/pack-USER-RANDOM        chunks from the cluster's store
//! copies/OWNER.TREE.CONTAINER/  its files that a container left unchanged, for the owner's next
//! images/layers/DIFF_ID/        an image's layer, unpacked, which only root can reach
//! incoming/                     files that are being fetched or placed
//! tmp/CONTAINER/                /tmp and /var/tmp, for it and for those that follow it under its supervisor
//! mounts/                       empty folders, on which sandboxes mount what is theirs
//! spares/                       empty files, to serve as markers again
//! logs/CONTAINER/               stdout, stderr and any other logs, unless it wrote nothing at all
//! unarchived/CONTAINER          says that its logs have yet to reach the archive
//! unstored/CONTAINER            says that they have yet to reach the cluster's store
//! ```
//!
//! A container's paths spell out one ID, which leaves room in them for a Unix socket's name. The first
//! release made `apps/APP/CONTAINER/` and `logs/APP/CONTAINER/`, and those are used where they exist.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use creel_common::ids::{AppId, ContainerId};
use creel_common::server::log_file;

use super::tree;

/// Paths are text, because tokens expand to them.
#[derive(Clone)]
pub struct Layout {
    root: Arc<str>,
}

impl Layout {
    pub fn create(data_dir: &Path) -> Result<Self> {
        let root = data_dir.to_str().context("the data directory's path must be UTF-8")?;
        // What was being fetched when the last node manager ended is of no use.
        // The folders themselves stay, since a full disk might not let them be made again.
        for name in ["incoming", "spares"] {
            entries(&data_dir.join(name)).for_each(|path| _ = tree::remove(&path));
        }
        // Containers pass through the last three to their own directories, but cannot list them.
        for (name, mode) in [
            ("containers", 0o700),
            ("cache", 0o700),
            ("images/layers", 0o700),
            ("incoming", 0o700),
            ("unarchived", 0o700),
            ("unstored", 0o700),
            ("copies", 0o700),
            ("manifests", 0o700),
            ("spares", 0o700),
            ("tmp", 0o700),
            ("mounts/shm", 0o700),
            ("mounts/mqueue", 0o700),
            ("mounts/stage", 0o700),
            ("apps", 0o711),
            ("work", 0o711),
            ("logs", 0o711),
        ] {
            let path = data_dir.join(name);
            let made = DirBuilder::new().recursive(true).mode(mode).create(&path);
            made.with_context(|| format!("cannot create {}", path.display()))?;
        }
        Ok(Self { root: root.into() })
    }

    pub fn root(&self) -> &Path {
        Path::new(&*self.root)
    }

    pub fn scratch_root(&self) -> PathBuf {
        self.root().join("tmp")
    }

    /// Returns the file's path. A master that is starting finds it whole.
    pub fn write_ca_file(&self, pem: &str) -> Result<String> {
        let (draft, path) =
            (format!("{}/incoming/ca.pem", self.root), format!("{}/ca.pem", self.root));
        let kept = fs::write(&draft, pem).and_then(|()| fs::rename(draft, &path));
        kept.with_context(|| format!("cannot write {path}")).map(|()| path)
    }

    pub fn marker_file(&self, id: ContainerId) -> PathBuf {
        format!("{}/containers/{id}", self.root).into()
    }

    pub fn apps_dir(&self) -> PathBuf {
        Path::new(&*self.root).join("apps")
    }

    /// Holds the application's shared directory and its downloads.
    pub fn app_root(&self, app: AppId) -> String {
        format!("{}/apps/{app}", self.root)
    }

    pub fn app_dir(&self, app: AppId) -> String {
        format!("{}/shared", self.app_root(app))
    }

    pub fn work_root(&self) -> PathBuf {
        Path::new(&*self.root).join("work")
    }

    pub fn work_dir(&self, id: ContainerId) -> String {
        let nested = format!("{}/{id}", self.app_root(id.app));
        if Path::new(&nested).exists() { nested } else { format!("{}/work/{id}", self.root) }
    }

    pub fn manifest(&self, id: ContainerId) -> PathBuf {
        format!("{}/manifests/{id}", self.root).into()
    }

    pub fn manifests(&self) -> Result<Vec<ContainerId>> {
        self.ids_in("manifests")
    }

    pub fn logs_dir(&self) -> PathBuf {
        Path::new(&*self.root).join("logs")
    }

    pub fn log_dir(&self, id: ContainerId) -> PathBuf {
        let nested = log_file::folder(&self.logs_dir(), id);
        if nested.exists() { nested } else { self.logs_dir().join(id.to_string()) }
    }

    pub fn unarchived_mark(&self, id: ContainerId) -> PathBuf {
        format!("{}/unarchived/{id}", self.root).into()
    }

    pub fn unarchived(&self) -> Result<Vec<ContainerId>> {
        self.ids_in("unarchived")
    }

    pub fn unstored_mark(&self, id: ContainerId) -> PathBuf {
        format!("{}/unstored/{id}", self.root).into()
    }

    pub fn unstored(&self) -> Result<Vec<ContainerId>> {
        self.ids_in("unstored")
    }

    pub fn copies_dir(&self) -> PathBuf {
        self.root().join("copies")
    }

    pub fn downloads_dir(&self, app: AppId) -> PathBuf {
        Path::new(&self.app_root(app)).join("downloads")
    }

    pub fn services_dir(&self, app: AppId) -> PathBuf {
        Path::new(&self.app_root(app)).join("services")
    }

    pub fn cache_dir(&self) -> PathBuf {
        Path::new(&*self.root).join("cache")
    }

    /// Every fetched file that is kept: when it was last used, its size, and its path.
    pub fn cached_files(&self) -> impl Iterator<Item = (SystemTime, u64, PathBuf)> {
        let of_apps = self.apps().unwrap_or_default().into_iter().map(|it| self.downloads_dir(it));
        of_apps.chain([self.cache_dir()]).flat_map(|folder| entries(&folder)).filter_map(|path| {
            let metadata = path.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), path))
        })
    }

    pub fn layers_dir(&self) -> PathBuf {
        Path::new(&*self.root).join("images/layers")
    }

    pub fn holdings_file(&self) -> PathBuf {
        Path::new(&*self.root).join("cached.json")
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

/// What is in one of the node's own folders, if it can be listed.
pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
