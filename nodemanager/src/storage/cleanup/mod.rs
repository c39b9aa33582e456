//! Removes what containers leave on the disk, on a thread of its own.
//!
//! What Creel placed goes when its container ends. What a task wrote stays as long as its logs,
//! unless the disk runs short, and then the oldest goes first. All that this needs to know is on
//! the disk, so a restart loses nothing, and no list grows in memory.
//!
//! Where a container is what fills the disk, `guard` has it stopped, and its own files go first.

mod blame;
mod disk;
mod guard;
mod leftovers;
mod room;

use std::collections::{BinaryHeap, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use creel_common::ids::{AppId, ContainerId};
use creel_common::lifecycle::CompletionReason;
use tokio::sync::oneshot;

pub use disk::{Disk, FreeSpace};
pub use guard::{Occupant, Occupants};

use crate::storage::layout::Layout;
use crate::storage::tree::{self, Space};
use crate::storage::{copies, layers, manifest};
use guard::Guard;
use leftovers::Leftover;

const DISK_INTERVAL: Duration = Duration::from_millis(250);
const MANIFEST_INTERVAL: Duration = Duration::from_secs(2);
/// So that a flood of them cannot keep the thread from looking at the disk.
const MESSAGES_AT_ONCE: usize = 256;
const SETS_AT_ONCE: usize = 32;
const OLDEST_AT_ONCE: usize = 4096;
const MOST_FIRST_TO_GO: usize = 256;
/// A cached file or layer can be fetched again, so it goes as if it were this much older than it is.
const CACHE_HANDICAP: Duration = Duration::from_secs(24 * 3600);

enum Message {
    ContainerEnded(ContainerId),
    /// With the bytes that it had reserved.
    ContainerFailed(ContainerId, CompletionReason, u64),
    AppEnded(AppId),
    /// Dropped once all the room that can be made has been.
    MakeRoom(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Cleaner {
    pub disk: Disk,
    /// How much of it containers can have.
    pub room: Space,
    /// Where what tasks wrote is kept.
    pub work_root: String,
    messages: mpsc::Sender<Message>,
}

impl Cleaner {
    pub fn start(
        layout: Layout,
        disk: Disk,
        retention: Duration,
        occupants: Box<dyn Occupants>,
    ) -> Result<Self> {
        let room =
            room::measure(&disk, &layout).context("cannot look at the data directory's disk")?;
        let (messages, received) = mpsc::channel();
        let (now, work_root) = (Instant::now(), layout.work_root().display().to_string());
        let state = CleanerThread {
            guard: Guard::new(occupants, layout.clone(), room),
            first_to_go: VecDeque::new(),
            layout,
            disk: disk.clone(),
            retention,
            next_manifests: now,
            next_expiry: now,
            oldest: Vec::new(),
            next_search: now,
            stuck: HashSet::new(),
        };
        let thread = std::thread::Builder::new().name("cleaner".to_owned());
        thread.spawn(move || state.run(&received)).context("cannot start the cleaner")?;
        Ok(Self { disk, room, work_root, messages })
    }

    /// None of its processes is left.
    pub fn on_container_ended(&self, id: ContainerId) {
        self.send(Message::ContainerEnded(id));
    }

    /// It comes before [`Self::on_container_ended`].
    pub fn on_container_failed(
        &self,
        id: ContainerId,
        reason: CompletionReason,
        reserved_bytes: u64,
    ) {
        self.send(Message::ContainerFailed(id, reason, reserved_bytes));
    }

    /// None of its containers is left.
    pub fn on_app_ended(&self, app: AppId) {
        self.send(Message::AppEnded(app));
    }

    /// Returns once the disk has room, or nothing more may go.
    pub async fn make_room(&self) {
        let (done, is_done) = oneshot::channel();
        self.send(Message::MakeRoom(done));
        let _ = is_done.await;
    }

    fn send(&self, message: Message) {
        // The thread lasts as long as any sender.
        let _ = self.messages.send(message);
    }
}

struct CleanerThread {
    layout: Layout,
    disk: Disk,
    retention: Duration,
    next_manifests: Instant,
    next_expiry: Instant,
    guard: Guard,
    /// What containers that filled the disk have left, or will.
    first_to_go: VecDeque<PathBuf>,
    /// The next to go when the disk is short, with the oldest last.
    oldest: Vec<Leftover>,
    next_search: Instant,
    /// What could not be removed, and is passed over until the next expiry.
    stuck: HashSet<PathBuf>,
}

impl CleanerThread {
    fn run(mut self, messages: &mpsc::Receiver<Message>) {
        let (mut waiting, mut next_reading) = (Vec::new(), Instant::now());
        loop {
            let pause = next_reading.saturating_duration_since(Instant::now());
            let first = match messages.recv_timeout(pause) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            for message in first.into_iter().chain(messages.try_iter().take(MESSAGES_AT_ONCE)) {
                match message {
                    Message::ContainerEnded(id) => {
                        self.guard.on_container_ended(id);
                        self.remove_placed_files(id);
                    }
                    Message::ContainerFailed(id, reason, reserved_bytes) => {
                        self.note_failure(id, reason, reserved_bytes);
                    }
                    Message::AppEnded(app) => {
                        if let Err(error) = leftovers::remove_app_dir(&self.layout, app) {
                            tracing::warn!(%error, "cannot clear away the directory of {app}");
                        }
                    }
                    Message::MakeRoom(done) => waiting.push(done),
                }
            }
            self.do_what_is_due();
            if next_reading <= Instant::now() {
                if !self.relieve_disk() {
                    waiting.clear();
                }
                waiting.retain(|done| !done.is_closed());
                next_reading = Instant::now() + DISK_INTERVAL;
            }
        }
    }

    fn do_what_is_due(&mut self) {
        if self.next_manifests <= Instant::now() {
            // Those of containers that ended just as a node manager did, or that never began.
            let ids = self.layout.manifests().unwrap_or_default();
            for id in ids.into_iter().filter(|id| !self.layout.marker_file(*id).exists()) {
                let path = self.layout.manifest(id);
                // A launch that is ordered again makes its markers, and then takes this lock.
                if let Ok(_alone) = manifest::lock(&path)
                    && !self.layout.marker_file(id).exists()
                {
                    self.remove_placed_files(id);
                }
            }
            copies::expired(&self.layout).take(SETS_AT_ONCE).for_each(|set| _ = self.remove(&set));
            self.next_manifests = Instant::now() + MANIFEST_INTERVAL;
        }
        if self.next_expiry <= Instant::now() {
            self.expire();
            let [shortest, longest] = [Duration::from_millis(100), Duration::from_secs(3600)];
            self.next_expiry = Instant::now() + (self.retention / 10).clamp(shortest, longest);
        }
    }

    fn remove_placed_files(&self, id: ContainerId) {
        let work_dir = PathBuf::from(self.layout.work_dir(id));
        let tidied = manifest::remove_unchanged(&self.layout, id)
            .and_then(|()| leftovers::remove_if_empty(&work_dir));
        if let Err(error) = tidied {
            tracing::warn!(%error, "cannot tidy {}", work_dir.display());
        }
    }

    fn expire(&mut self) {
        self.stuck.clear();
        let (layout, retention) = (self.layout.clone(), self.retention);
        let all = leftovers::work_dirs(&layout).chain(leftovers::log_dirs(&layout));
        for (_, path) in all.filter(|(time, _)| time.elapsed().is_ok_and(|age| age > retention)) {
            self.remove(&path);
        }
    }

    fn note_failure(&mut self, id: ContainerId, reason: CompletionReason, reserved_bytes: u64) {
        if reason == CompletionReason::OutOfDisk
            || self.disk.read().is_ok_and(|disk| self.guard.has_filled(id, reserved_bytes, &disk))
        {
            let of_app = self.layout.work_root().join(id.app.to_string());
            self.first_to_go.retain(|path| *path != of_app);
            self.first_to_go.push_front(of_app);
            self.first_to_go.push_front(self.layout.work_dir(id).into());
            self.first_to_go.truncate(MOST_FIRST_TO_GO);
        }
    }

    /// Removes what may go, or else stops a container that is at fault. True if anything was removed.
    fn relieve_disk(&mut self) -> bool {
        let culprit = self.disk.read().ok().and_then(|disk| self.guard.find_culprit(&disk));
        let has_freed = self.make_room();
        match culprit {
            _ if has_freed => self.guard.on_room_made(),
            Some(culprit) => self.guard.stop(culprit),
            None => {}
        }
        has_freed
    }

    /// False if the disk was not short, or nothing could go.
    ///
    /// It counts what it frees, since some file systems show that only later.
    fn make_room(&mut self) -> bool {
        let mut owed = self.disk.read().map(|it| it.shortfall()).unwrap_or_default();
        let (mut has_searched, mut has_freed) = (false, false);
        while owed != Space::default() {
            // These do not wait for the resource manager to store the exit.
            let first = self.first_to_go.iter().position(|path| path.exists());
            if let Some(path) = first.and_then(|at| self.first_to_go.remove(at)) {
                tracing::info!("{} filled the disk, and is removed", path.display());
                (owed, has_freed) = (owed.less(self.remove(&path).unwrap_or_default()), true);
                continue;
            }
            if !has_searched && (self.oldest.is_empty() || self.next_search <= Instant::now()) {
                self.find_oldest();
                has_searched = true;
            }
            let Some((_, path)) = self.oldest.pop() else { break };
            if self.guard.spares_results && leftovers::is_result(&path) {
                // The list now lacks one of the oldest.
                self.next_search = Instant::now();
                continue;
            }
            if leftovers::is_in_use(&self.layout, &path) {
                continue;
            }
            if let Some(freed) = self.remove(&path).filter(|freed| freed.inodes > 0) {
                tracing::info!("the disk is short of room, so {} is removed", path.display());
                (owed, has_freed) = (owed.less(freed), true);
            }
        }
        has_freed
    }

    fn find_oldest(&mut self) {
        let (start, mut oldest) = (Instant::now(), BinaryHeap::new());
        let aged = |used: SystemTime| used.checked_sub(CACHE_HANDICAP).unwrap_or(used);
        let cached = self.layout.cached_files().chain(layers::all(&self.layout));
        let cached = cached.map(|(used, _, path)| (aged(used), path));
        let copies = copies::all(&self.layout).map(|(_, path)| (SystemTime::UNIX_EPOCH, path));
        for leftover in cached.chain(copies).chain(leftovers::work_dirs(&self.layout)) {
            if !self.stuck.contains(&leftover.1) {
                oldest.push(leftover);
            }
            if oldest.len() > OLDEST_AT_ONCE {
                oldest.pop();
            }
        }
        self.oldest = oldest.into_sorted_vec();
        self.oldest.reverse();
        // A search of very many is used for longer.
        self.next_search = Instant::now() + start.elapsed() * 20;
    }

    fn remove(&mut self, path: &Path) -> Option<Space> {
        let is_layer = path.starts_with(self.layout.layers_dir());
        let removal = if is_layer { layers::evict(&self.layout, path) } else { tree::remove(path) };
        if let Err(error) = &removal {
            tracing::warn!(%error, "cannot remove {}", path.display());
            self.stuck.insert(path.to_owned());
        }
        removal.ok()
    }
}
