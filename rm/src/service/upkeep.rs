//! Looking after the database: backups, and the retention of finished applications.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use creel_common::problem::{Code, Problem};
use creel_common::server::end_turn;
use creel_common::time::Timestamp;

use super::access::Admin;
use super::{Service, to_completion};

const SHORTEST_REST: Duration = Duration::from_secs(1);
/// A pass with many applications to look through rests this many times as long as it took.
const REST_PER_WORK: u32 = 100;
const LONGEST_REST: Duration = Duration::from_secs(60);

impl Service {
    pub async fn backup(self: &Arc<Self>, _: Admin) -> Result<File, Problem> {
        let service = self.clone();
        end_turn();
        to_completion(async move {
            let _alone = service.backing_up.lock().await;
            let made = service.store.backup(service.clock.now()).await;
            made.map_err(|error| {
                Problem::new(Code::Unavailable, format!("cannot make a backup: {error:#}"))
            })
        })
        .await
    }

    pub async fn enforce_retention(&self) -> ! {
        loop {
            let (retention, start) = (self.config().retention, Instant::now());
            let cutoff =
                Timestamp(self.clock.now().0.saturating_sub(retention.finished_apps.millis()));
            match self.store.remove_old_apps(cutoff, retention.max_finished_apps).await {
                Ok(0) => {}
                Ok(apps) => tracing::info!(apps, "finished applications are removed (retention)"),
                Err(error) => tracing::warn!("cannot remove finished applications: {error:#}"),
            }
            tokio::time::sleep(
                (start.elapsed() * REST_PER_WORK).clamp(SHORTEST_REST, LONGEST_REST),
            )
            .await;
        }
    }
}
