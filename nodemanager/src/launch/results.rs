//! What follows a container's end, before that is reported: its outputs are stored.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::anyhow;
use creel_common::lifecycle::CompletionReason;
use creel_common::node::Exit;
use creel_common::preparation::{Preparation, PreparationStep};
use serde::{Deserialize, Serialize};

use super::monitor::ContainerMonitor;
use crate::files::outputs;

/// For a container that has been told to stop, whose room someone else may be owed.
const TIME_ONCE_STOPPED: Duration = Duration::from_secs(300);

/// Kept beside a container's markers, for whichever node manager sees it end.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Outputs {
    Wanted(Vec<String>),
    /// So many files and links.
    Stored(usize),
    Failed(String),
}

impl ContainerMonitor {
    pub(super) async fn store_outputs(&mut self, exit: &mut Exit) {
        let outcome = match self
            .markers
            .outputs()
            .filter(|_| self.started.is_some() || exit.exit_code.is_some())
        {
            Some(Outputs::Wanted(patterns)) => {
                let outcome = self.send_outputs(patterns).await;
                // The copies that it was given are about to go, so another try would find less.
                let _ = self.markers.record_outputs(&outcome);
                outcome
            }
            Some(outcome) => outcome,
            None => return,
        };
        let note = match outcome {
            Outputs::Stored(0) => "no file that it wrote matched its outputs".to_owned(),
            Outputs::Failed(cause) => {
                if (exit.reason, exit.exit_code) == (CompletionReason::Exited, Some(0)) {
                    exit.reason = CompletionReason::OutputsNotStored;
                }
                let folder = self.shared.context.layout.work_dir(self.id);
                format!(
                    "its outputs could not be stored, and are still in {folder} on its node: {cause}"
                )
            }
            _ => return,
        };
        exit.diagnostics += if exit.diagnostics.is_empty() { "" } else { "; " };
        exit.diagnostics += &note;
    }

    async fn send_outputs(&mut self, patterns: Vec<String>) -> Outputs {
        let (id, shared) = (self.id, &self.shared);
        let store = async {
            let content = shared.context.cache.store.content_for(id).await;
            let progress = content.progress.clone();
            let read = move || Preparation {
                step: PreparationStep::StoringOutputs,
                bytes: progress.done.load(Relaxed),
                total_bytes: Some(progress.total.load(Relaxed)),
                parts: 0,
                total_parts: None,
            };
            let _listed = shared.fetches.list(id, Arc::new(read));
            outputs::store(&content, id, shared.context.layout.clone(), patterns).await
        };
        let overdue = async {
            self.mailbox.until_stopped().await;
            tokio::time::sleep(TIME_ONCE_STOPPED).await;
        };
        let stored = tokio::select! {
            stored = Box::pin(store) => stored,
            () = overdue => Err(anyhow!("that took over {}s once it had been told to stop", TIME_ONCE_STOPPED.as_secs())),
        };
        stored.map_or_else(|error| Outputs::Failed(format!("{error:#}")), Outputs::Stored)
    }
}
