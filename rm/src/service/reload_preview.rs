//! What a reload would change, worked out on a snapshot.

use std::collections::BTreeMap;

use creel_common::problem::{Code, Problem};
use creel_common::wire::{QueueChange, QueueShares, ReloadPreview};
use creel_scheduler::{Figures, State};

use super::access::Admin;
use super::reload::read_again;
use super::{Service, store_failed};

impl Service {
    pub async fn preview_reload(&self, _: Admin) -> Result<ReloadPreview, Problem> {
        let (term, last) = (self.term()?, self.config());
        let refuse = |error: anyhow::Error| Problem::new(Code::InvalidConfig, error.to_string());
        let config = read_again(&last).await.map_err(refuse)?;
        let declared = self.store.declared_partitions().await.map_err(store_failed)?;
        let settings = config.settings_with(declared);
        let tried = term.engine.ask_at_length(move |before, now| {
            let after = before.with_queues_of(settings, now);
            (queue_changes(before, &after), after.configuration_warnings())
        });
        let ((queues, found), mut warnings) = (tried.await?, config.warnings.clone());
        warnings.extend(found.into_iter().filter(|warning| !config.warnings.contains(warning)));
        let settings = config.changes_since(&last).map_err(Problem::internal)?;
        Ok(ReloadPreview { settings, drops: config.losses(&last), queues, warnings })
    }
}

fn queue_changes(before: &State, after: &State) -> Vec<QueueChange> {
    let mut changes = BTreeMap::new();
    for (state, is_after) in [(before, false), (after, true)] {
        for view in state.snapshot_queues().views() {
            let Figures { allocated, guaranteed, max, fair_share, .. } = view.total;
            let new = QueueChange { path: view.path.clone(), allocated, before: None, after: None };
            let change = changes.entry(view.path).or_insert(new);
            let shares = if is_after { &mut change.after } else { &mut change.before };
            *shares = Some(QueueShares { guaranteed, max, fair_share });
        }
    }
    changes.into_values().filter(|change| change.before != change.after).collect()
}
