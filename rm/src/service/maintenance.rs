//! Looking after the database: backups, and the retention of what is old.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use creel_common::lifecycle::Action;
use creel_common::problem::{Code, Problem};
use creel_common::server::release_permit;
use creel_common::time::{Span, Timestamp};
use creel_scheduler::AuditRecord;

use super::access::Admin;
use super::{Service, to_completion};

const SHORTEST_REST: Duration = Duration::from_secs(1);
/// A pass with many applications to look through rests this many times as long as it took.
const REST_PER_WORK: u32 = 100;
const LONGEST_REST: Duration = Duration::from_secs(60);

impl Service {
    pub async fn backup(self: &Arc<Self>, Admin(user): Admin) -> Result<File, Problem> {
        let service = self.clone();
        release_permit();
        to_completion(async move {
            let _lock = service.backing_up.lock().await;
            let made = service.store.backup(service.clock.now()).await;
            let file = made.map_err(|error| {
                Problem::new(Code::Unavailable, format!("cannot make a backup: {error:#}"))
            })?;
            // It has the signing key, so it is not handed over unrecorded.
            service.note(AuditRecord::new(user, Action::BackupMade, "")).await.map(|()| file)
        })
        .await
    }

    pub async fn enforce_retention(&self) -> ! {
        loop {
            if self.term().is_err() {
                tokio::time::sleep(SHORTEST_REST).await;
                continue;
            }
            let (retention, start) = (self.config().retention, Instant::now());
            let now = self.clock.now();
            let has_ages = self.store.may_remove_for_age(now).await.unwrap_or(false);
            let ago = |span: Span| {
                Timestamp(if has_ages { now.0.saturating_sub(span.millis()) } else { 0 })
            };
            if let Err(error) = self.store.remove_old_events(ago(retention.events), now).await {
                tracing::warn!("cannot remove old events: {error:#}");
            }
            if let Err(error) = self.store.remove_old_audit_entries(ago(retention.audit), now).await
            {
                tracing::warn!("cannot remove old entries of the audit log: {error:#}");
            }
            let cutoff = ago(retention.finished_apps);
            if let Err(error) = self.store.remove_old_node_history(cutoff, now).await {
                tracing::warn!("cannot remove old changes of nodes: {error:#}");
            }
            match self.store.remove_old_apps(cutoff, retention.max_finished_apps, now).await {
                Ok(0) => {}
                Ok(apps) => tracing::info!(apps, "finished applications are removed (retention)"),
                Err(error) => tracing::warn!("cannot remove finished applications: {error:#}"),
            }
            if let Err(error) = self.store.shrink_log().await {
                tracing::warn!("cannot shrink the database's write-ahead log: {error:#}");
            }
            let rest = (start.elapsed() * REST_PER_WORK).clamp(SHORTEST_REST, LONGEST_REST);
            tokio::time::sleep(rest).await;
        }
    }
}
