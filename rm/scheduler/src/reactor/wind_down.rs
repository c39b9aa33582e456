//! Closes the requests and stops the containers of an application or an attempt that has ended, so
//! many in each slice.

use creel_common::ids::AppId;
use creel_common::lifecycle::CompletionReason;
use creel_common::time::Timestamp;

use super::Scheduler;
use crate::keys::ContainerKey;
use crate::state::apps::WindingDown;

const ITEMS_PER_STEP: u32 = 256;

impl Scheduler {
    /// Gives each application its turn, until `budget` is spent. Returns the work done, in plain attempts.
    pub(super) fn go_on_winding_down(&mut self, budget: usize, now: Timestamp) -> usize {
        let mut work = 0;
        while work < budget
            && let Some(id) = self.winding_down.pop_front()
        {
            let step = self.state.apps.get(&id).and_then(|app| app.winding_down);
            step.into_iter().for_each(|step| self.wind_down(id, step, now));
            work += 2 * ITEMS_PER_STEP as usize;
        }
        work
    }

    /// For most, the first step does it all.
    pub(super) fn wind_down(&mut self, id: AppId, step: WindingDown, now: Timestamp) {
        let next = match step {
            WindingDown::Closing(first) => {
                match self.state.requests.close_some(id, first, ITEMS_PER_STEP, &self.state.nodes) {
                    Some(next) => Some(WindingDown::Closing(next)),
                    None => self.stop_some(id, 0, now),
                }
            }
            WindingDown::Stopping(first) => self.stop_some(id, first, now),
        };
        self.state.apps.get_mut(&id).into_iter().for_each(|app| app.winding_down = next);
        self.winding_down.extend(next.map(|_| id));
        self.changed_apps.insert(id);
        self.state.requests.touch(id);
    }

    fn stop_some(&mut self, id: AppId, first: u64, now: Timestamp) -> Option<WindingDown> {
        let app = &self.state.apps[&id];
        // A master that has called `finish` is still reading the reply.
        let spared = app.master_container.filter(|_| app.record.final_status.is_some());
        let (unwanted, next) = {
            let mut live = app.containers.within(first..u64::MAX);
            let unwanted = live
                .by_ref()
                .take(ITEMS_PER_STEP as usize)
                .filter(|it| !app.is_current(it.request));
            (
                Vec::from_iter(unwanted.map(|it| it.grant.id.number)),
                live.next().map(|it| it.grant.id.number),
            )
        };
        for number in unwanted.into_iter().filter(|number| Some(*number) != spared) {
            self.stop(ContainerKey { app: id, number }, CompletionReason::Killed, now);
        }
        next.map(WindingDown::Stopping)
    }
}
