//! Carrying on from a backup. Anything may have happened since it was made, so nothing is started
//! on its word, and nothing is stopped for its silence. `take_back.rs` has what nodes add to it.

use std::sync::Arc;

use creel_common::ids::{AppId, RequestId};
use creel_common::lifecycle::{AppState, CompletionReason};
use creel_common::node::{Exit, NodeDescription};
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::ResourceRequest;
use creel_common::time::Timestamp;

use super::Scheduler;
use crate::keys::{NodeKey, RequestKey, RequestRef, listed};
use crate::records::{
    BOOT_BEFORE_RESTORE, NodeRecord, Order, RESTORED, Restoration, Restored, UNHEARD,
};

/// Numbers that are left unused, for each second in which they may have been given out.
const APPS_A_SECOND: u32 = 10;
const CONTAINERS_A_SECOND: u64 = 1000;
/// Two years, which leaves most numbers for later.
const MOST_SECONDS: u64 = 1 << 26;

impl Scheduler {
    pub(super) fn on_restore(&mut self, seconds: u64, now: Timestamp) {
        let seconds = seconds.min(MOST_SECONDS);
        let first = self.last_app_number.saturating_add(1);
        self.last_app_number = self.last_app_number.saturating_add(seconds as u32 * APPS_A_SECOND);
        self.output.journal.reserved_app_number = Some(self.last_app_number);
        let forgotten_apps = first..self.last_app_number.saturating_add(1);
        self.change_restoration(|it| {
            *it = Restoration {
                awaits_nodes: true,
                seconds,
                forgotten_apps,
                ..Restoration::default()
            };
        });
        for id in self.app_ids() {
            self.pause_restored_app(id, now);
        }
        for key in Vec::<NodeKey>::from_iter(self.state.nodes.iter().map(|node| node.key)) {
            let (node, boot_id) = (&self.state.nodes[key], BOOT_BEFORE_RESTORE.to_owned());
            let mut record = NodeRecord { boot_id, ..node.record.clone() };
            if node.is_alive() {
                let described: &mut NodeDescription = Arc::make_mut(&mut record.description);
                described.health_problem = Some(UNHEARD.to_owned());
            } else {
                // The node's record is newer than the containers', from the database that was replaced.
                for container in Vec::from_iter(node.containers.iter().copied()) {
                    let why = format!("{RESTORED}, and its node has been lost since");
                    self.complete(container, Exit::new(CompletionReason::Forgotten, why), now);
                }
            }
            self.set_node(Some(key), record);
        }
    }

    fn pause_restored_app(&mut self, id: AppId, now: Timestamp) {
        if self.active_app(id).is_err() {
            return;
        }
        self.mark_restored(id);
        let paused = self.pause_requests(id, true, now);
        let paused = Vec::from_iter(paused.iter().filter(|request| !request.is_master()));
        let mut notes = vec![RESTORED.to_owned()];
        if !paused.is_empty() {
            let ids = listed(paused.into_iter(), 10);
            notes.push(format!("these requests may have been served since, and are paused until they are asked again: {ids}"));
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

    /// Moves its containers' numbers past any that it may have had since the backup.
    pub(super) fn mark_restored(&mut self, id: AppId) {
        let skipped = self.state.restoration.seconds * CONTAINERS_A_SECOND;
        let Some(app) = self.state.apps.get_mut(&id) else { return };
        let first = app.last_container + 1;
        app.last_container += skipped;
        app.needs_checkpoint = true;
        let restored = Restored {
            at_event: Some(app.last_event),
            forgotten_containers: first..first + skipped,
            is_ownerless: app.record.restored.as_ref().is_some_and(|it| it.is_ownerless),
            ..Restored::default()
        };
        self.change_record(id, |record| record.restored = Some(restored));
    }

    /// Lowers the counts of waiting requests to what they have been granted. Returns their IDs.
    pub(super) fn pause_requests(
        &mut self,
        id: AppId,
        only_launching: bool,
        now: Timestamp,
    ) -> Vec<RequestId> {
        self.drop_reservations_of(id);
        let waiting = self.state.requests[id].all().iter().filter(|entry| {
            // The master's request of an application that was taken back has lost its spec.
            let launches = entry.request.terms.launch.is_some() || entry.request.id.is_master();
            let may_want_more = entry.waiting.is_some() || entry.terms().keep.is_some();
            may_want_more && !entry.cancelled && (!only_launching || launches)
        });
        let paused = Vec::from_iter(waiting.map(|entry| {
            let mut request = ResourceRequest { count: entry.granted, ..entry.request.clone() };
            if request.terms.keep.is_some() {
                std::sync::Arc::make_mut(&mut request.terms).keep = None;
            }
            request
        }));
        let ids = paused.iter().map(|request| request.id.clone()).collect();
        for request in paused {
            self.put_request(id, request, now);
        }
        ids
    }

    pub(super) fn put_request(
        &mut self,
        app: AppId,
        request: ResourceRequest,
        now: Timestamp,
    ) -> RequestKey {
        let (key, record) = self.state.requests.ask(app, request, &self.state.nodes, now);
        self.output.journal.requests.extend(record);
        key
    }

    /// Counts grants that the backup lacks, so that they are not made again.
    pub(super) fn raise_granted(&mut self, id: AppId, key: RequestKey, granted: u64) {
        let Some(app) = self.state.apps.get_mut(&id) else { return };
        app.needs_checkpoint = true;
        let granted = granted.min(app.last_container);
        self.forget_reservation(RequestRef {
            app: id,
            request: self.state.requests[id].leader(key),
        });
        self.state.requests.raise_granted(id, key, granted, &self.state.nodes);
        self.changed_apps.insert(id);
    }

    pub(super) fn change_restoration(&mut self, change: impl FnOnce(&mut Restoration)) {
        change(&mut self.state.restoration);
        self.output.journal.restoration = Some(self.state.restoration.clone());
    }

    pub(super) fn change_restored(&mut self, id: AppId, change: impl FnOnce(&mut Restored)) {
        let Some(old) = self.state.apps.get(&id).and_then(|app| app.record.restored.as_ref())
        else {
            return;
        };
        let mut new = old.clone();
        change(&mut new);
        if new != *old {
            self.change_record(id, |record| record.restored = Some(new));
        }
    }

    /// A master that calls is alive, and is answered from the events that there are now.
    pub(super) fn hear_master(&mut self, id: AppId) -> Result<(), Problem> {
        let app = self.active_app(id)?;
        if app.record.restored.as_ref().is_some_and(|it| it.is_ownerless) {
            let detail = format!(
                "{RESTORED} that lacks {id}, and no node could say whose it is; its tasks run to their ends"
            );
            return Err(Problem::new(Code::Forbidden, detail));
        }
        let is_in_place = app.record.master.is_none() || app.master_container.is_some();
        self.change_restored(id, |restored| {
            restored.at_event = None;
            restored.abandoned.take_if(|_| is_in_place);
        });
        Ok(())
    }

    pub(super) fn on_restore_noted(&mut self, id: AppId) {
        self.change_restored(id, |restored| restored.is_noted = true);
    }

    /// A master that did not come through a restore takes no task with it. True if this was one.
    pub(super) fn outlive_master(&mut self, id: AppId, cause: &str, now: Timestamp) -> bool {
        let Ok(app) = self.active_app(id) else { return false };
        if app.abandoned().is_none() {
            if app.restored_at_event().is_none() {
                return false;
            }
            self.abandon(id, format!("{cause}; {RESTORED}, so no other is started"), now);
        }
        true
    }

    fn abandon(&mut self, id: AppId, cause: String, now: Timestamp) {
        self.pause_requests(id, false, now);
        self.change_record(id, |record| record.diagnostics = cause.clone());
        self.change_restored(id, |restored| restored.abandoned = Some(cause));
        self.end_if_abandoned(id, now);
    }

    /// It waits for its tasks, and not for a master that hangs.
    pub(super) fn end_if_abandoned(&mut self, id: AppId, now: Timestamp) {
        let Some(app) = self.state.apps.get(&id).filter(|_| !self.state.restoration.awaits_nodes)
        else {
            return;
        };
        if let Some(cause) = app.abandoned()
            && app
                .containers
                .values()
                .all(|it| it.launch.is_none() || app.is_master_request(it.request))
        {
            self.end_app(id, AppState::Failed, None, cause.to_owned(), now);
        }
    }

    pub(super) fn on_nodes_overdue(&mut self, now: Timestamp) {
        self.change_restoration(|it| *it = Restoration::default());
        for (node, id) in std::mem::take(&mut self.unknown_folders) {
            match self.state.apps.get_mut(&id) {
                Some(app) => drop(app.launched_on.insert(node)),
                None => self.order(node, Order::Clean(id)),
            }
        }
        for id in self.app_ids() {
            let Ok(app) = self.active_app(id) else { continue };
            let Some(restored) = &app.record.restored else { continue };
            let lacks_master = app.record.master.is_some() && app.master_container.is_none();
            if restored.abandoned.is_none() && (lacks_master || restored.is_ownerless) {
                let cause = format!(
                    "{RESTORED}, and no node has its master; that may have run since, so it is not started again"
                );
                self.abandon(id, cause, now);
            }
            self.end_if_abandoned(id, now);
        }
    }
}
