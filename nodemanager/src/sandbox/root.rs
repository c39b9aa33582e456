//! Builds the files that a container sees: the host's or an image's, with its own mounted over them.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use creel_common::launch::Mount;
use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{MountFlags, UnmountFlags, unmount};
use rustix::process::pivot_root;

use super::mounts::{self, OwnMounts, Tree, find};
use super::passwd::{GROUP, Names, PASSWD};
use super::scratch::{self, Scratch};
use super::{SandboxSpec, dev, mount_point};
use crate::isolation::AccountIds;

/// An image has the host's network, and so needs the host's view of it.
const NETWORK_FILES: [&str; 3] = ["/etc/resolv.conf", "/etc/hosts", "/etc/hostname"];
/// This daemon would answer for the host's `/etc/passwd`.
const NAME_CACHE: &str = "/run/nscd";

/// A mount namespace, for one container at a time.
pub struct Sandbox {
    namespace: OwnedFd,
    data_dir: (PathBuf, OwnedFd),
    scratch: Scratch,
    names: Option<Names>,
    is_over_hosts_names: bool,
    /// The host's paths that it has mounted or copied, and what each led to.
    sources: Vec<(PathBuf, Option<Inode>)>,
    /// Locked, which keeps them in the cache.
    _layers: Vec<File>,
}

type Inode = (u64, u64);

fn inode(path: &Path) -> Option<Inode> {
    path.metadata().ok().map(|it| (it.dev(), it.ino()))
}

fn own_namespace() -> io::Result<OwnedFd> {
    File::open("/proc/thread-self/ns/mnt").map(OwnedFd::from)
}

/// Does `work`, which moves the thread to another mount namespace, and then comes back.
fn and_come_back<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (outside, result) = (own_namespace()?, work());
    setns(outside, CloneFlags::CLONE_NEWNS).context("cannot leave its mount namespace")?;
    result
}

impl Sandbox {
    /// The calling thread must have joined its application's namespaces, and is there again afterwards.
    pub fn build(
        spec: &SandboxSpec,
        account: Option<&AccountIds>,
        scratch: Scratch,
    ) -> Result<Self> {
        and_come_back(|| {
            unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
            Self::fill(own_namespace()?, spec, account, scratch)
        })
    }

    fn fill(
        namespace: OwnedFd,
        spec: &SandboxSpec,
        account: Option<&AccountIds>,
        mut scratch: Scratch,
    ) -> Result<Self> {
        let paths = spec.node_mounts.iter().chain(&spec.user_mounts).map(|it| &*it.source);
        let sources = paths.chain([PASSWD]).map(|it| (it.into(), inode(it.as_ref()))).collect();

        // First all that comes from the data directory, which may lie under what is covered next.
        let data_dir = Tree::at(&spec.data_dir)?;
        let stage = mount_point(&spec.data_dir, "stage");
        mounts::fresh("tmpfs", &stage, "mode=755", MountFlags::NODEV)?;
        let layers = lock_layers(&spec.layers)?;
        let image = (!layers.is_empty()).then(|| mount_image(&layers, &stage)).transpose()?;
        let needs_name = account.filter(|ids| image.is_some() || !ids.has_name);
        let copies = needs_name.map(|_| name_files(&stage)).transpose()?;
        let temporary = scratch::FOLDERS.map(|(name, at)| (Tree::at(&scratch.path.join(name)), at));
        dev::build(&stage.join("dev"), spec, account).context("cannot make its /dev")?;
        let dev = Tree::at(&stage.join("dev"))?;

        // Then the covers, so that no mount brings in what is under them.
        let mut own = cover_hidden(spec, needs_name.is_some())?;
        let chosen = chosen_mounts(spec, account)?;
        own.add(own.attach(dev, "/dev".as_ref())?)?;

        let of_host = image.as_ref().map(|_| host_trees()).transpose()?;
        if let Some(root) = &image {
            enter(root).context("cannot enter the image")?;
            own.add(root)?;
        }
        let mut names = None;
        if let Some(((files, trees), ids)) = copies.zip(needs_name) {
            names = Some(Names::write(files, &spec.user, ids).context("cannot name it")?);
            for (tree, target) in trees.into_iter().zip([PASSWD, GROUP]) {
                own.attach(tree, target.as_ref())?;
            }
        }
        let is_over_hosts_names = names.is_some()
            && image.is_none()
            && chosen.iter().all(|(_, it)| !["/etc", PASSWD, GROUP].contains(&&*it.target));
        for (tree, target) in of_host.into_iter().flatten() {
            own.attach(tree, target.as_ref())?;
        }
        for (tree, target) in temporary {
            own.add(own.attach(tree?.restricted(false)?, target.as_ref())?)?;
        }
        for (tree, mount) in chosen {
            attach_chosen(&own, tree, mount, spec, account)
                .with_context(|| format!("cannot use the mount {mount}"))?;
        }
        // If it cannot be made, the start says so.
        spec.image_work_dir.iter().for_each(|folder| _ = own.point(folder, true));
        let attached = own.attach(data_dir, &spec.data_dir).context(
            "the node's data directory must keep its path, so nothing can be mounted above it",
        );
        let data_dir = (spec.data_dir.clone(), attached?);
        image.iter().try_for_each(mounts::make_read_only)?;
        scratch.keep_what_is_there()?;
        Ok(Self {
            namespace,
            data_dir,
            scratch,
            names,
            is_over_hosts_names,
            sources,
            _layers: layers,
        })
    }

    pub fn namespace(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }

    /// Makes it ready for a container, and returns that one's working directory as it will see it.
    pub fn prepare(&self, work_dir: &Path) -> Result<OwnedFd> {
        self.names.iter().try_for_each(|names| names.set_home(work_dir))?;
        self.find_work_dir(work_dir)
    }

    pub fn find_work_dir(&self, work_dir: &Path) -> Result<OwnedFd> {
        let (path, folder) = &self.data_dir;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(openat(folder, work_dir.strip_prefix(path)?, flags, Mode::empty())?)
    }

    /// The master of a new terminal among its own.
    pub fn new_terminal(&self) -> Result<OwnedFd> {
        and_come_back(|| {
            setns(&self.namespace, CloneFlags::CLONE_NEWNS)?;
            let terminals = find("/dev/pts".as_ref())?;
            let kind = nix::sys::statfs::fstatfs(&terminals)?.filesystem_type();
            anyhow::ensure!(
                kind == nix::sys::statfs::DEVPTS_SUPER_MAGIC,
                "a mount hides its /dev/pts"
            );
            let flags = OFlags::RDWR
                | OFlags::NOCTTY
                | OFlags::NOFOLLOW
                | OFlags::NONBLOCK
                | OFlags::CLOEXEC;
            Ok(openat(terminals, "ptmx", flags, Mode::empty())?)
        })
    }

    /// The kernel drops a mount whose file the host replaces, as `useradd` does. This mounts it again.
    pub fn restore_names(&self) -> Result<()> {
        let Some(names) = self.names.as_ref().filter(|_| self.is_over_hosts_names) else {
            return Ok(());
        };
        and_come_back(|| {
            setns(&self.namespace, CloneFlags::CLONE_NEWNS)?;
            for (copy, path) in names.files.iter().zip([PASSWD, GROUP]) {
                let (found, own) = (File::from(find(path.as_ref())?), copy.metadata()?);
                if found.metadata().map(|it| (it.dev(), it.ino()))? != (own.dev(), own.ino()) {
                    Tree::of(copy)?.attach(found)?;
                }
            }
            Ok(())
        })
    }

    /// Removes what a container left in `/tmp` and `/var/tmp`. False if some of it stays.
    pub fn clear(&self) -> bool {
        self.scratch.empty().is_ok()
    }

    /// False once one of its sources has been replaced, which a new sandbox would show.
    pub fn is_current(&self) -> bool {
        self.sources.iter().all(|(path, known)| known.is_some() && inode(path) == *known)
    }
}

fn cover_hidden(spec: &SandboxSpec, has_own_names: bool) -> Result<OwnMounts> {
    let mut own = OwnMounts::default();
    let hidden = spec.hidden.iter().map(PathBuf::as_path);
    for folder in hidden.chain(has_own_names.then(|| NAME_CACHE.as_ref())).filter(|it| it.is_dir())
    {
        mounts::fresh("tmpfs", folder, "mode=755", MountFlags::NODEV)?;
        own.add(find(folder)?)?;
    }
    // If it is under a cover, a mount that brings the cover in must have a place for it too.
    own.point(&spec.data_dir, true)?;
    // A GPU may have device files elsewhere too, as in a driver's own tree.
    mounts::forbid_devices(&find("/".as_ref())?)?;
    Ok(own)
}

/// The outermost come first, so that one can go inside another in whatever order they were given.
fn chosen_mounts<'a>(
    spec: &'a SandboxSpec,
    account: Option<&AccountIds>,
) -> Result<Vec<(Tree, &'a Mount)>> {
    let of_node = spec.node_mounts.iter().map(|it| Ok((source(it, None)?, it)));
    let of_user = spec.user_mounts.iter().map(|it| Ok((source(it, account)?, it)));
    let mut chosen = of_node.chain(of_user).collect::<Result<Vec<_>>>()?;
    chosen.sort_by_key(|(_, mount)| Path::new(&mount.target).components().count());
    Ok(chosen)
}

/// A layer that is there twice counts where it is higher, since an overlay takes each once.
fn lock_layers(layers: &[PathBuf]) -> Result<Vec<File>> {
    let distinct = layers.iter().enumerate().filter(|(at, it)| !layers[at + 1..].contains(it));
    let lock = |path| File::open(path).and_then(|layer| layer.lock_shared().map(|()| layer));
    distinct.map(|(_, path)| lock(path).context("cannot open a layer of its image")).collect()
}

/// What is written goes to memory, and is only ever mount points.
fn mount_image(layers: &[File], stage: &Path) -> Result<OwnedFd> {
    std::env::set_current_dir(stage)?;
    ["upper", "work", "root"].into_iter().try_for_each(fs::create_dir)?;
    // Named by descriptor, since all the options must fit in one page.
    let lower = layers.iter().rev().map(|layer| format!("/proc/self/fd/{}", layer.as_raw_fd()));
    let options =
        format!("upperdir=upper,workdir=work,lowerdir={}", Vec::from_iter(lower).join(":"));
    mounts::fresh("overlay", "root".as_ref(), &options, MountFlags::NODEV)?;
    Ok(find("root".as_ref())?)
}

/// The copies of `passwd` and `group`, to write and to mount.
fn name_files(stage: &Path) -> Result<([File; 2], [Tree; 2])> {
    let [passwd, group] = ["passwd", "group"].map(|name| stage.join(name));
    Ok(([File::create(&passwd)?, File::create(&group)?], [Tree::at(&passwd)?, Tree::at(&group)?]))
}

fn source(mount: &Mount, account: Option<&AccountIds>) -> Result<Tree> {
    let found = AccountIds::acting_as(account, || find(mount.source.as_ref()));
    let tree = found.and_then(|found| Tree::of(&found)?.restricted(mount.read_only));
    let whose = account.map(|ids| format!(" with the rights of its account, UID {}", ids.uid));
    tree.with_context(|| format!("cannot mount {}{}", mount.source, whose.unwrap_or_default()))
}

/// What an image needs of the host, and where.
fn host_trees() -> Result<Vec<(Tree, &'static str)>> {
    let mut trees = Vec::new();
    for path in ["/dev", "/proc"] {
        trees.push((Tree::at(path.as_ref())?, path));
    }
    for path in NETWORK_FILES.into_iter().chain(["/sys"]).filter(|it| Path::new(it).exists()) {
        trees.push((Tree::at(path.as_ref())?.restricted(true)?, path));
    }
    Ok(trees)
}

/// Makes `root` the root, and lets go of the host's.
fn enter(root: &OwnedFd) -> io::Result<()> {
    rustix::process::fchdir(root)?;
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")
}

fn attach_chosen(
    own: &OwnMounts,
    tree: Tree,
    mount: &Mount,
    spec: &SandboxSpec,
    account: Option<&AccountIds>,
) -> Result<()> {
    let target = Path::new(&mount.target);
    ensure!(!target.starts_with(&spec.data_dir), "its target is in the node's data directory");
    // Root's own answer would tell a user what is in folders that are closed to them.
    let account = account.filter(|_| !spec.node_mounts.contains(mount));
    match AccountIds::acting_as(account, || find(target)) {
        Ok(found) => Ok(tree.attach(found).map(drop)?),
        Err(error) if error.kind() == ErrorKind::NotFound => own.attach(tree, target).map(drop),
        Err(error) => Err(error.into()),
    }
}
