//! Follows one container, by its markers and its supervisor, until it is gone.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use creel_common::ids::ContainerId;
use creel_common::launch::Placement;
use creel_common::lifecycle::CompletionReason;
use creel_common::node::{ContainerReport, Discovery, Exit};
use creel_common::server::log_file;
use creel_common::usage::{Level, Usage};
use rustix::process::{Signal, pidfd_send_signal};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use super::{Pinning, Spawner};
use crate::archive::Archive;
use crate::files::{Cache, place_all};
use crate::supervisor::{Claim, Job, Markers, Marks, kill_orphans};

const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub enum Message {
    /// The markers have changed.
    Look,
    /// No supervisor could take the job.
    Failed(String),
    Stop,
}

/// What a new container needs in order to start.
pub struct Launch {
    pub job: Arc<Job>,
    pub files: Vec<Placement>,
    pub cache: Arc<Cache>,
    pub spawner: Spawner,
}

pub struct Watch {
    pub id: ContainerId,
    pub markers: Markers,
    pub log_dir: PathBuf,
    pub boot_id: Arc<str>,
    pub pinning: Arc<Pinning>,
    pub archive: Option<Arc<Archive>>,
    pub messages: UnboundedReceiver<Message>,
    pub started: Option<Discovery>,
    pub observations: UnboundedSender<ContainerReport>,
}

impl Watch {
    /// `launch` is `None` for a container that was adopted.
    pub async fn run(mut self, launch: Option<Launch>) {
        let mut exit = self.see_through(launch).await;
        // A supervisor that was killed has left only its last figures.
        exit.usage = exit.usage.or_else(|| {
            self.markers.usage().map(|last| Box::new(Usage { current: Level::default(), ..last }))
        });
        exit.usage.iter_mut().for_each(|usage| usage.log_bytes = log_file::sizes(&self.log_dir));
        // Its logs are kept from now, however long ago they were written.
        let _ = File::open(&self.log_dir)
            .and_then(|directory| directory.set_modified(SystemTime::now()));
        self.pinning.release(self.id).await;
        if let Some(archive) = &self.archive {
            archive.add(self.id).await;
        }
        self.report(Some(exit));
    }

    async fn see_through(&mut self, launch: Option<Launch>) -> Exit {
        let mut is_stopping = false;
        if let Some(launch) = launch
            && let Err(exit) = self.launch(launch, &mut is_stopping).await
        {
            return exit;
        }
        self.pinning.catch_up(self.id).await;
        let claim = self.look().await.claim.filter(|claim| claim.boot_id == *self.boot_id);
        let mut just_died = false;
        while let Some(claim) = &claim {
            match self.follow(claim, &mut is_stopping).await {
                Ok(was_alive) => {
                    just_died = was_alive;
                    break;
                }
                // Out of descriptors, say. That is no reason to take a live container for dead.
                Err(error) => {
                    tracing::warn!(container = %self.id, %error, "cannot watch the supervisor; trying again")
                }
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        match (self.look().await.exit, claim) {
            (Some(exit), _) => exit,
            (None, None) => Exit::new(CompletionReason::NodeLost, "its node rebooted"),
            (None, Some(claim)) => {
                let id = self.id;
                let _ =
                    tokio::task::spawn_blocking(move || kill_orphans(id, &claim, just_died)).await;
                Exit::new(
                    CompletionReason::NodeLost,
                    "its supervisor was killed, so how it ended is unknown",
                )
            }
        }
    }

    /// Places the files, and hands the job to a supervisor. The error is how it ended instead.
    async fn launch(
        &mut self,
        Launch { job, files, cache, spawner }: Launch,
        is_stopping: &mut bool,
    ) -> Result<(), Exit> {
        let failed = |cause: String| Exit::new(CompletionReason::LaunchFailed, cause);
        if !files.is_empty() {
            let fetched = tokio::select! {
                fetched = cache.fetch_all(files, self.id.app, job.run_as.as_ref()) => fetched.map_err(|error| failed(format!("{error:#}")))?,
                // No other message can come before there is a supervisor.
                _ = self.messages.recv() => return Err(Exit::new(CompletionReason::Killed, "it was stopped while its files were fetched")),
            };
            let job = job.clone();
            let placed = tokio::task::spawn_blocking(move || {
                place_all(fetched, &job.work_dir, job.run_as.as_ref(), cache.limit_bytes)
            });
            placed
                .await
                .unwrap_or_else(|panic| Err(panic.into()))
                .map_err(|error| failed(format!("{error:#}")))?;
        }
        self.pinning.make_way_for(self.id).await;
        self.get_claimed(job, &spawner, is_stopping).await.map_err(failed)
    }

    /// Sends the job until a supervisor has claimed it, since the spawner may die with it in hand.
    async fn get_claimed(
        &mut self,
        job: Arc<Job>,
        spawner: &Spawner,
        is_stopping: &mut bool,
    ) -> Result<(), String> {
        let mut patience = RETRY_PAUSE;
        spawner.send(job.clone());
        loop {
            match tokio::time::timeout(patience, self.messages.recv()).await {
                Ok(Some(Message::Stop)) => *is_stopping = true,
                // Withdrawing first makes sure that no copy of the job starts afterwards.
                Ok(Some(Message::Failed(cause))) if matches!(self.markers.withdraw(), Ok(true)) => {
                    return Err(cause);
                }
                _ if self.markers.claim().is_some() => return Ok(()),
                _ => {
                    spawner.send(job.clone());
                    patience *= 2;
                }
            }
        }
    }

    /// Returns once the supervisor has exited. False if it already had.
    async fn follow(&mut self, claim: &Claim, is_stopping: &mut bool) -> io::Result<bool> {
        let Some(supervisor) = claim.supervisor.open()? else { return Ok(false) };
        // SAFETY: an `OwnedFd` stays open and unchanged for as long as the `AsyncFd` owns it.
        let supervisor =
            unsafe { AsyncFd::register_with_interest(supervisor, Interest::READABLE) }?;
        loop {
            if *is_stopping {
                // It fails only if the supervisor has just exited.
                let _ = pidfd_send_signal(&supervisor, Signal::TERM);
            }
            if self.started.is_none() {
                self.look().await;
            }
            let has_started = self.started.is_some();
            if has_started {
                self.report(None);
            }
            tokio::select! {
                exited = supervisor.readable() => return exited.map(|_| true),
                Some(message) = self.messages.recv() => *is_stopping |= matches!(message, Message::Stop),
                // An adopted supervisor's notice went to the node manager before this one.
                () = tokio::time::sleep(RETRY_PAUSE), if !has_started => {}
            }
        }
    }

    /// Reads the markers. Being unable to is no reason to take a live container for dead.
    async fn look(&mut self) -> Marks {
        loop {
            match self.markers.read() {
                Ok(marks) => {
                    self.started.clone_from(&marks.started);
                    return marks;
                }
                Err(error) => {
                    tracing::warn!(container = %self.id, %error, "cannot read the markers; trying again")
                }
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    fn report(&self, exit: Option<Exit>) {
        // The receiver lasts as long as the runtime.
        let _ = self.observations.send(ContainerReport {
            id: self.id,
            started: self.started.clone(),
            exit,
        });
    }
}
