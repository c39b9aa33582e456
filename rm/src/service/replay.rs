//! Sends the cluster's history to `creel replay`, which does the work on its own machine.

use std::iter::once;

use anyhow::Result;
use creel_common::problem::Problem;
use creel_common::server::{check_room_to_stream, release_permit};
use creel_common::time::Timestamp;
use creel_common::wire::RecordingQuery;
use creel_scheduler::HistoryEntry;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use super::access::Admin;
use super::{Service, store_failed};

impl Service {
    pub async fn recording(
        &self,
        _: Admin,
        RecordingQuery { since }: RecordingQuery,
    ) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>, Problem> {
        check_room_to_stream()?;
        // All that came before is on disk once the engine has answered.
        let to = self.term()?.engine.read(|_, now| now).await?;
        let declared = self.store.declared_partitions().await.map_err(store_failed)?;
        let settings = Box::new(self.config().settings_with(declared));
        let kept_from = self.store.history_starts_at().await.map_err(store_failed)?;
        let from = Timestamp(since.map_or(0, |it| to.0.saturating_sub(it.millis()))).max(kept_from);
        release_permit();

        let pages = stream::try_unfold(self.store.history(from), async |mut pages| {
            let Some(journal) = pages.next().await? else { return Ok(None) };
            Ok(Some((lines(journal.history())?, pages)))
        });
        let alone = |entry| stream::iter([lines(once(entry))]);
        let period = alone(HistoryEntry::Period { from, to, settings });
        let all = period.chain(pages).chain(alone(HistoryEntry::End));
        Ok(all.inspect_err(|error| tracing::warn!("cannot read the recording: {error:#}")))
    }
}

fn lines(entries: impl Iterator<Item = HistoryEntry>) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    for entry in entries {
        serde_json::to_writer(&mut text, &entry)?;
        text.push(b'\n');
    }
    Ok(text)
}
