//! Carrying on from a backup. Anything may have happened since it was made, so nothing is started on its word.

use creel_common::ids::AppId;
use creel_common::lifecycle::AppState;
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::ResourceRequest;
use creel_common::time::Timestamp;

use crate::apps::App;
use crate::explain::listed;
use crate::{NodeKey, NodeRecord, Scheduler};

/// No node has this boot ID, so none is trusted to remember all that it was sent.
pub(super) const BOOT_BEFORE_RESTORE: &str = "(restored)";
pub(super) const RESTORED: &str = "the resource manager was restored from a backup";

impl Scheduler {
    /// To be called just after recovering from a backup, before anything is scheduled.
    pub fn on_restore(&mut self, now: Timestamp) {
        for key in Vec::<NodeKey>::from_iter(self.nodes.iter().map(|node| node.key)) {
            let boot_id = BOOT_BEFORE_RESTORE.to_owned();
            self.set_node(Some(key), NodeRecord { boot_id, ..self.nodes[key].record.clone() });
        }
        self.app_ids().into_iter().for_each(|id| self.restore_with_care(id, now));
    }

    fn restore_with_care(&mut self, id: AppId, now: Timestamp) {
        let Some(app) = self.apps.get_mut(&id).filter(|app| !app.record.state.has_ended()) else {
            return;
        };
        app.restored_at_event = Some(app.last_event);
        if app.record.master.is_some() && app.master_container.is_none() {
            let cause = format!(
                "{RESTORED} in which its master had not started; it may have run since, so it is not started again"
            );
            return self.end_app(id, AppState::Failed, None, cause, now);
        }
        let launching = self.requests[id]
            .all()
            .iter()
            .filter(|entry| entry.waiting.is_some() && entry.request.terms.launch.is_some());
        let paused = Vec::from_iter(
            launching
                .map(|entry| ResourceRequest { count: entry.granted, ..entry.request.clone() }),
        );
        let mut notes = vec![RESTORED.to_owned()];
        if !paused.is_empty() {
            let ids = listed(paused.iter().map(|request| &request.id), 10);
            notes.push(format!("these requests may have been served since, and are paused until they are asked again: {ids}"));
        }
        for request in paused {
            let (_, record) = self.requests.ask(id, request, &self.nodes, now);
            self.output.journal.requests.extend(record);
        }
        self.change_record(id, |record| {
            // A new master would know only what the backup does.
            if let Some(policy) = &mut record.master {
                policy.max_attempts = 1;
                notes.push("its master will not be started again".to_owned());
            }
            record.diagnostics = notes.join("; ");
        });
    }
}

/// New events reuse the numbers of those that the backup lacks, so such a master would drop them as seen.
pub(super) fn check_not_ahead_of_backup(app: &App, ack: Option<u64>) -> Result<(), Problem> {
    let Some(last) = app.restored_at_event.filter(|last| ack > Some(*last)) else { return Ok(()) };
    let detail = format!(
        "{RESTORED} that ends at event {last}, and this master has seen later ones, so it cannot carry on from where it was"
    );
    Err(Problem::new(Code::StaleCall, detail).at("ack"))
}
