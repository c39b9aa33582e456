//! What a front end does for a master whose protocol is not Creel's.

use std::sync::Arc;

use creel_common::ids::{AppId, ContainerId};
use creel_common::launch::LaunchSpec;
use creel_common::lifecycle::CompletionReason;
use creel_common::problem::{Code, Problem};
use creel_common::time::Timestamp;

use super::Scheduler;
use crate::decide::quota::{Growth, Limits};
use crate::records::{Allocation, Cursor};

impl Scheduler {
    pub(super) fn on_reply(&mut self, id: AppId, seq: u64, delivered: u64) {
        if let Some(cursor) = self.state.apps.get(&id).map(|app| app.cursor) {
            self.set_cursor(id, Cursor { seq, delivered, ..cursor });
            self.changed_apps.insert(id);
        }
    }

    pub(super) fn on_note(&mut self, id: AppId, name: &str, text: String) {
        self.change_record(id, |record| drop(record.notes.insert(name.to_owned(), text)));
    }

    pub(super) fn on_launch(
        &mut self,
        id: ContainerId,
        spec: Arc<LaunchSpec>,
    ) -> Result<(), Problem> {
        let call = Allocation { launch: vec![(id, spec.clone())], ..Allocation::default() };
        self.check_containers(self.active_app(id.app)?, &call)?;
        Growth::new(self, self.active_app(id.app)?, Limits::Quota).add_launch(id, &spec)?;
        if !self.is_task(id) {
            return Err(Problem::new(Code::NotRunning, format!("{id} has already ended")));
        }
        if let Some(exit) = self.refusal_to_launch(id.into(), &spec) {
            return Err(Problem::invalid("launch", exit.diagnostics));
        }
        self.launch(id, spec);
        Ok(())
    }

    pub(super) fn on_stop(&mut self, id: ContainerId, now: Timestamp) {
        if self.is_task(id) {
            self.stop(id.into(), CompletionReason::Stopped, now);
        }
    }
}
