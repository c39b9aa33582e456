//! Removes stored files: those that are old, those that their owner gives up, and what a crash left.

use std::sync::Arc;
use std::time::{Duration, Instant};

use creel_common::lifecycle::Action;
use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::server::release_permit;
use creel_common::time::{Span, Timestamp};
use creel_common::wire::Freed;
use creel_scheduler::AuditRecord;
use futures_util::TryStreamExt;

use super::objects_failed;
use crate::service::access::{ActingFor, AppOwner};
use crate::service::{Service, store_failed, to_completion};
use crate::store::{Pack, Unheld};

/// A pack that no application holds stays this long after its last use, for an upload to go on from.
const UNHELD_TIME: Span = Span::from_secs(24 * 3600);
/// It goes sooner if its user needs the room.
const UNHELD_TIME_WHEN_FULL: Span = Span::from_secs(3600);
/// Several, in case each ended too soon to finish. A restore skips far more, so it deletes nothing newer than its backup.
const EPOCHS_SWEPT: u32 = 8;
const PACKS_AT_ONCE: usize = 1000;
const RESTS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(600)];
/// A pass with many packs to look through rests this many times as long as it took.
const REST_PER_WORK: u32 = 100;

impl Service {
    pub async fn remove_results(self: &Arc<Self>, owner: AppOwner) -> Result<Freed, Problem> {
        let app = owner.app;
        if !self.stored_app(app).await?.record.state.has_ended() {
            let detail = format!("{app} has not ended, and may need its files; kill it, or wait");
            return Err(Problem::new(Code::NotEnded, detail));
        }
        self.note(AuditRecord::new(owner.name, Action::ResultsRemoved, app)).await?;
        release_permit();
        let service = self.clone();
        let remove = async move { service.release(app.number, service.in_a_moment()).await };
        Ok(Freed { bytes: to_completion(remove).await? })
    }

    /// Removes all of a user's packs that no application holds.
    pub async fn prune(
        self: &Arc<Self>,
        ActingFor { user, caller }: ActingFor,
    ) -> Result<Freed, Problem> {
        self.note(AuditRecord::new(caller, Action::StoragePruned, &user)).await?;
        release_permit();
        let service = self.clone();
        let prune = async move {
            let (store, used_before) = (service.store_id().await?, service.in_a_moment());
            service
                .delete_unheld(Unheld { store, used_before, user: Some(&user), among: None })
                .await
        };
        Ok(Freed { bytes: to_completion(prune).await? })
    }

    /// For a user at their quota. An upload that was refused is over, so what it had stored goes at once.
    pub(super) async fn make_room(&self, user: &UserName, is_logs: bool) -> Result<u64, Problem> {
        let refused_at = self.content.refusals.lock().remove(user);
        let idle_since = self.clock.now().0.saturating_sub(UNHELD_TIME_WHEN_FULL.millis());
        // Every container's logs would repeat the search.
        let Some(used_before) = refused_at.max((!is_logs).then_some(Timestamp(idle_since))) else {
            return Ok(0);
        };
        let store = self.store_id().await?;
        self.delete_unheld(Unheld { store, used_before, user: Some(user), among: None }).await
    }

    pub(super) fn in_a_moment(&self) -> Timestamp {
        self.clock.now() + Span::from_millis(1)
    }

    /// Returns the bytes that it has freed.
    async fn release(&self, app: u32, used_before: Timestamp) -> Result<u64, Problem> {
        let (store, mut freed) = (self.store_id().await?, 0);
        loop {
            let packs = self.store.release_some(app).await.map_err(store_failed)?;
            if packs.is_empty() {
                return Ok(freed);
            }
            freed += self
                .delete_unheld(Unheld { store, used_before, user: None, among: Some(&packs) })
                .await?;
        }
    }

    /// The rows go last, so that a crash leaves no pack unaccounted for.
    async fn delete_unheld(&self, which: Unheld<'_>) -> Result<u64, Problem> {
        let (mut after, mut freed) = (0, 0);
        loop {
            let ids = self.store.unheld_packs(which, after).await.map_err(store_failed)?;
            let Some(&last) = ids.last() else { return Ok(freed) };
            self.content.objects.check_is_same().await.map_err(objects_failed)?;
            let emptied = self.store.empty_packs(&ids, which.used_before).await;
            let (packs, bytes) = emptied.map_err(store_failed)?;
            self.content.objects.delete(&packs).await.map_err(objects_failed)?;
            self.store.forget_packs(&packs).await.map_err(store_failed)?;
            (after, freed) = (last, freed + bytes);
        }
    }

    pub async fn expire_content(&self) -> ! {
        let ([shortest, longest], mut swept) = (RESTS, 0);
        let (mut last_pass, mut rest) = (Instant::now(), Duration::ZERO);
        loop {
            let retention = self.config().retention.results;
            let epoch = self.store.epoch();
            let is_due = last_pass.elapsed() >= rest.max((retention.duration() / 10).min(longest));
            if self.term().is_ok() && (is_due || swept != epoch) {
                let began = Instant::now();
                let pass = async {
                    if std::mem::replace(&mut swept, epoch) != epoch {
                        self.sweep_before(epoch).await?;
                    }
                    self.expire(retention).await
                };
                if let Err(problem) = pass.await {
                    tracing::warn!("cannot remove old files from the store: {problem}");
                }
                (last_pass, rest) =
                    (Instant::now(), (began.elapsed() * REST_PER_WORK).min(longest));
            }
            tokio::time::sleep(shortest).await;
        }
    }

    async fn expire(&self, retention: Span) -> Result<(), Problem> {
        let now = self.clock.now();
        if !self.store.may_remove_for_age(now).await.map_err(store_failed)? {
            return Ok(());
        }
        let ago = |span: Span| Timestamp(now.0.saturating_sub(span.millis()));
        while let apps @ [_, ..] =
            &self.store.old_holders(ago(retention)).await.map_err(store_failed)?[..]
        {
            for app in apps {
                self.release(*app, ago(retention)).await?;
            }
        }
        let (store, used_before) = (self.store_id().await?, ago(UNHELD_TIME));
        self.delete_unheld(Unheld { store, used_before, user: None, among: None }).await.map(drop)
    }

    /// Deletes the packs that earlier epochs wrote and never recorded. The fence keeps them from doing so now.
    async fn sweep_before(&self, current: u32) -> Result<(), Problem> {
        let objects = &self.content.objects;
        self.store_id().await?;
        for epoch in current.saturating_sub(EPOCHS_SWEPT).max(1)..current {
            objects.remove_drafts(epoch).await.map_err(objects_failed)?;
            let mut listed = objects.list(epoch).map_err(objects_failed)?.try_chunks(PACKS_AT_ONCE);
            while let Some(mut ids) = listed.try_next().await.map_err(|it| objects_failed(it.1))? {
                let known = self.store.known_packs(&ids).await.map_err(store_failed)?;
                ids.retain(|id| !known.contains(id));
                let orphans = Vec::from_iter(ids.into_iter().map(|id| Pack { epoch, id }));
                objects.delete(&orphans).await.map_err(objects_failed)?;
            }
        }
        Ok(())
    }
}
