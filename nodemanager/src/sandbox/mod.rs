//! Shows a container only what is its own, by Linux's namespaces.
//!
//! An application's containers on a node share [`AppNamespaces`], which hold their IPC and their
//! `/dev/shm`. Each supervisor is the first process of a PID namespace, so all that is in it dies
//! with the supervisor. It builds a [`Sandbox`], a mount namespace that its containers enter one
//! after another, and that it stays out of: no path that a user chose can then lead root astray.
//!
//! Nothing is mounted in the host's own namespace, so nothing can be left mounted there.

mod app;
mod dev;
mod mounts;
mod passwd;
mod root;
pub mod scratch;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use creel_common::capabilities::Capability;
use creel_common::launch::Mount;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::Uid;
use serde::{Deserialize, Serialize};

pub use app::{AppNamespaces, join};
pub use root::Sandbox;

use crate::isolation::{Account, AccountIds, IsolationOptions};
use crate::storage::layout::Layout;

/// Where the package keeps a resource manager's data.
const RESOURCE_MANAGER_DIR: &str = "/var/lib/creel";

/// What is in one container's sandbox.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SandboxSpec {
    pub data_dir: PathBuf,
    /// Folders of the host that look empty.
    pub hidden: Vec<PathBuf>,
    /// The name of its account.
    pub user: String,
    /// The unpacked layers of its image, bottom first. With none, it has the host's files.
    pub layers: Vec<PathBuf>,
    /// Where its image says to start, which is made if the image lacks it.
    pub image_work_dir: Option<PathBuf>,
    /// The device files of its GPUs.
    pub devices: Vec<PathBuf>,
    /// Those of any GPU, if their names may not show it. It has only those that are in `devices`.
    pub withheld_devices: Vec<PathBuf>,
    /// Those that the node chose, whose sources are found with the node's rights.
    pub node_mounts: Vec<Mount>,
    /// Those that its user chose, whose sources are found with its account's.
    pub user_mounts: Vec<Mount>,
}

/// What all of a node's sandboxes have in common.
pub struct Sandboxes {
    base: SandboxSpec,
    has_overlays: bool,
}

impl Sandboxes {
    /// Builds some on trial. If this node can have none, it says why.
    pub fn choose(options: &IsolationOptions, layout: &Layout) -> Result<Option<Self>> {
        let data_dir = layout.root().to_owned();
        let hidden = options.hidden.iter().map(PathBuf::as_path);
        let hidden = hidden.chain([RESOURCE_MANAGER_DIR.as_ref()]).flat_map(fs::canonicalize);
        let mut base = SandboxSpec {
            hidden: hidden.filter(|folder| *folder != data_dir).collect(),
            data_dir,
            user: "trial".to_owned(),
            layers: Vec::new(),
            image_work_dir: None,
            devices: Vec::new(),
            withheld_devices: Vec::new(),
            node_mounts: Vec::new(),
            user_mounts: Vec::new(),
        };
        let trial = match (options.use_sandbox, Uid::effective().is_root()) {
            (false, _) => Err(anyhow!("it has --no-sandbox")),
            (true, false) => Err(anyhow!("it does not run as root")),
            (true, true) => try_out(&base, false)
                .context("it needs Linux 5.12 and the right to make namespaces"),
        };
        if let Err(why) = trial {
            let what =
                "containers see the host's processes, /tmp and GPUs, and none can have an image";
            match options.use_sandbox && Uid::effective().is_root() {
                true => tracing::warn!("this node has no sandbox, so {what}: {why:#}"),
                false => tracing::info!("this node has no sandbox, so {what}: {why:#}"),
            }
            // Every folder is where it is on the host, and no other can be given.
            let is_met = |mount: &Mount| mount.source == mount.target && !mount.read_only;
            ensure!(
                options.mounts.iter().all(is_met),
                "--mount needs a sandbox, and this node has none"
            );
            return Ok(None);
        }
        let overlays = try_out(&base, true);
        let has_overlays = overlays
            .inspect_err(|why| tracing::warn!("this node cannot run images: {why:#}"))
            .is_ok();
        if !options.mounts.is_empty() {
            base.node_mounts.clone_from(&options.mounts);
            try_out(&base, false).context("cannot use --mount")?;
        }
        // Containers pass through it to their own folders, and all else in it is closed to them.
        fs::set_permissions(layout.root(), Permissions::from_mode(0o711))
            .context("cannot close the data directory")?;
        Ok(Some(Self { base, has_overlays }))
    }

    pub fn capabilities(&self) -> impl Iterator<Item = Capability> {
        std::iter::once(Capability::SANDBOX).chain(self.has_overlays.then_some(Capability::IMAGE))
    }

    pub fn spec(&self, account: &Account, user_mounts: Vec<Mount>) -> SandboxSpec {
        SandboxSpec { user: account.name.clone(), user_mounts, ..self.base.clone() }
    }
}

fn try_out(spec: &SandboxSpec, with_image: bool) -> Result<()> {
    let namespaces = AppNamespaces::create(&spec.data_dir)?;
    on_own_thread(|| {
        unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWPID)
            .context("cannot make a PID namespace")?;
        join(namespaces.descriptors())?;
        // Its files are in memory, or a full disk would pass for a node that can have no sandbox.
        let folder = mount_point(&spec.data_dir, app::SHM);
        let layers = Vec::from_iter(with_image.then(|| folder.join("layer")));
        layers.iter().try_for_each(fs::create_dir)?;
        let scratch = scratch::Scratch::create(&folder.join("scratch"))?;
        let account = AccountIds::nameless(u32::MAX - 1);
        Sandbox::build(&SandboxSpec { layers, ..spec.clone() }, Some(&account), scratch).map(drop)
    })
}

/// A thread's namespaces, and its root, end with it.
fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// An empty folder that only root can reach, on which namespaces mount what is theirs.
fn mount_point(data_dir: &Path, name: &str) -> PathBuf {
    data_dir.join("mounts").join(name)
}
