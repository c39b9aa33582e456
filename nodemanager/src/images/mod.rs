//! Pulls OCI images, and keeps their layers for containers to mount.
//!
//! What is cached gives nobody a right to it. For each application the node asks the registry for the
//! manifest with its user's login, unless that user was let in a moment ago. `pull` has the rule for layers.

mod blob;
mod challenge;
mod decompress;
mod manifest;
mod pull;
mod registry;
mod session;
mod unpack;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use creel_common::ids::{AppId, ContainerId};
use creel_common::launch::{Digest, ImageRef, RegistryLogin};
use creel_common::names::UserName;
use creel_common::preparation::Preparation;
use creel_common::wire::{LaunchOrder, ResolvedTag};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

pub use manifest::Process;

use crate::files::Cache;
use crate::storage::allowance::UnreservedRoom;
use crate::storage::layers::Layer;
use crate::supervisor::TaskSpec;
use manifest::Contents;
use pull::{Downloads, Meter, Pull};
use session::Session;

/// For so long after a registry has let a user pull an image, their new applications run it unasked.
const RIGHT_LASTS: Duration = Duration::from_secs(5 * 60);
/// An image is held for at least this long after its last container, for the application's next.
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

/// An image whose layers cannot be evicted until it is dropped.
pub struct Image {
    contents: Arc<Contents>,
    /// The lowest first.
    layers: Vec<Layer>,
}

impl Image {
    pub fn process(&self) -> &Process {
        &self.contents.process
    }

    /// The folders to mount, the lowest first. There is at least one.
    pub fn layers(&self) -> Vec<PathBuf> {
        self.layers.iter().map(Layer::root).collect()
    }
}

/// A question for the resource manager, which keeps one digest for each tag of an application.
pub struct TagCall {
    pub container: ContainerId,
    pub tag: ResolvedTag,
    pub reply: oneshot::Sender<Result<Option<Digest>>>,
}

pub struct Images {
    cache: Arc<Cache>,
    room: UnreservedRoom,
    downloads: Downloads,
    tag_calls: mpsc::UnboundedSender<TagCall>,
    uses: Mutex<HashMap<(AppId, ImageRef), Use>>,
    /// By the image's digest.
    rights: Mutex<HashMap<(UserName, ImageRef), Right>>,
    waiting: Mutex<BTreeMap<ContainerId, Arc<Meter>>>,
}

type Pulling = BoxFuture<'static, Result<Arc<Image>, String>>;

/// One application's use of an image on this node.
#[derive(Default)]
struct Use {
    /// Once it has pulled them, it may run them until it ends.
    contents: Option<Arc<Contents>>,
    image: Option<Arc<Image>>,
    is_recent: bool,
    /// It goes on for as long as any container waits for it.
    pull: Option<(WeakShared<Pulling>, Arc<Meter>)>,
}

struct Right {
    login: Option<RegistryLogin>,
    contents: Arc<Contents>,
    since: Instant,
}

impl Images {
    /// The receiver's calls must be answered.
    pub fn start(
        cache: Arc<Cache>,
        room: UnreservedRoom,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<TagCall>) {
        let (tag_calls, receiver) = mpsc::unbounded_channel();
        let (downloads, uses, rights, waiting) = Default::default();
        let images = Arc::new(Self { room, cache, downloads, tag_calls, uses, rights, waiting });
        tokio::spawn(Self::keep_sweeping(Arc::downgrade(&images)));
        (images, receiver)
    }

    /// The image for a container, pulled if need be. It can be dropped, and leaves nothing half done.
    pub async fn get(
        self: &Arc<Self>,
        name: &ImageRef,
        order: &LaunchOrder,
        task: &TaskSpec,
        login: &Option<RegistryLogin>,
    ) -> Result<Arc<Image>> {
        let (pulling, meter) = {
            let mut uses = self.uses.lock();
            let known = uses.entry((order.id.app, name.clone())).or_default();
            known.is_recent = true;
            if let Some(image) = &known.image {
                return Ok(image.clone());
            }
            let current = known.pull.as_ref();
            let joined = current.and_then(|(pull, meter)| Some((pull.upgrade()?, meter.clone())));
            let (pulling, meter) = joined
                .unwrap_or_else(|| self.begin(name, order, task, login, known.contents.clone()));
            known.pull = pulling.downgrade().map(|pull| (pull, meter.clone()));
            (pulling, meter)
        };
        self.waiting.lock().insert(order.id, meter);
        let _waiting = Waiting(self, order.id);
        pulling.await.map_err(|cause| anyhow!("cannot pull {name}: {cause}"))
    }

    /// How far the pull has got, for each container that waits for one. It touches no file.
    pub fn pulls(&self) -> BTreeMap<ContainerId, Preparation> {
        self.waiting.lock().iter().map(|(id, meter)| (*id, meter.read())).collect()
    }

    pub fn on_app_ended(&self, app: AppId) {
        self.uses.lock().retain(|(user, _), _| *user != app);
    }

    fn begin(
        self: &Arc<Self>,
        name: &ImageRef,
        order: &LaunchOrder,
        task: &TaskSpec,
        login: &Option<RegistryLogin>,
        known: Option<Arc<Contents>>,
    ) -> (Shared<Pulling>, Arc<Meter>) {
        let meter = Arc::new(Meter::default());
        let pull = Pull {
            images: self.clone(),
            name: name.clone(),
            container: order.id,
            user: order.user.clone(),
            login: login.clone(),
            session: Session::new(
                name.clone(),
                login.clone(),
                self.cache.fetcher_for(task, &order.user),
            ),
            meter: meter.clone(),
            allowance: Arc::new(self.room.allowance()),
        };
        let pulling = async move {
            let pulled = pull.run(known).await.map(Arc::new);
            if let Some(known) = pull.images.uses.lock().get_mut(&(pull.container.app, pull.name)) {
                (known.pull, known.is_recent) = (None, true);
                if let Ok(image) = &pulled {
                    known.contents = Some(image.contents.clone());
                    known.image = Some(image.clone());
                }
            }
            pulled.map_err(|error| format!("{error:#}"))
        };
        (pulling.boxed().shared(), meter)
    }

    async fn keep_sweeping(images: Weak<Self>) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            let Some(images) = images.upgrade() else { return };
            let _ = tokio::task::spawn_blocking(move || images.sweep()).await;
        }
    }

    /// Lets go of the images that nothing uses, so that they can be evicted.
    fn sweep(&self) {
        self.rights.lock().retain(|_, right| right.since.elapsed() < RIGHT_LASTS);
        let idle = Vec::from_iter(self.uses.lock().values_mut().filter_map(|known| {
            let is_running = known.image.as_ref().is_some_and(|it| Arc::strong_count(it) > 1);
            let was_recent = std::mem::replace(&mut known.is_recent, is_running);
            known.image.take_if(|_| !was_recent && !is_running)
        }));
        drop(idle);
        let is_pulling =
            |it: &Use| it.pull.as_ref().is_some_and(|(_, meter)| Arc::strong_count(meter) > 1);
        self.uses.lock().retain(|_, known| known.contents.is_some() || is_pulling(known));
        self.cache.quota.enforce();
    }
}

struct Waiting<'a>(&'a Images, ContainerId);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.lock().remove(&self.1);
    }
}
