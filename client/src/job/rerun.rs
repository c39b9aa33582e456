//! The part of a job that has yet to succeed.

use std::collections::{BTreeSet, HashMap, HashSet};

use creel_common::ids::RequestId;
use creel_common::lifecycle::CompletionReason;
use creel_common::wire::Container;

use super::{Group, JobFile};

/// The tasks of each group whose last attempts succeeded.
#[derive(Debug, Default)]
pub struct Succeeded(HashMap<RequestId, BTreeSet<u64>>);

impl Succeeded {
    /// Takes in an application's containers, in the order granted.
    pub fn add(&mut self, container: &Container) {
        let Some(task) = container.task.filter(|task| !task.is_service) else { return };
        let tasks = self.0.entry(container.request_id.group()).or_default();
        if (container.reason, container.exit_code) == (Some(CompletionReason::Exited), Some(0)) {
            tasks.insert(task.number);
        } else {
            tasks.remove(&task.number);
        }
    }
}

impl JobFile {
    /// Leaves out what has succeeded. The rest keep their numbers. A gang runs again whole.
    pub fn leave_out(&mut self, Succeeded(mut succeeded): Succeeded) {
        for group in &mut self.groups {
            let tasks = group.tasks();
            group.skip.extend(
                succeeded.remove(&group.name).into_iter().flatten().filter(|it| *it < tasks),
            );
        }
        let unfinished = self.groups.iter().filter(|group| group.tasks_to_run() > 0);
        let gangs = HashSet::<_>::from_iter(unfinished.filter_map(|group| group.gang.clone()));
        for group in self
            .groups
            .iter_mut()
            .filter(|it| it.gang.as_ref().is_some_and(|it| gangs.contains(it)))
        {
            group.skip.clear();
        }
        // An empty group still orders those before and after it.
        let is_done = |group: &mut Group| group.tasks() > 0 && group.tasks_to_run() == 0;
        let done =
            HashSet::<_>::from_iter(self.groups.extract_if(.., is_done).map(|group| group.name));
        self.groups.iter_mut().for_each(|group| group.after.retain(|name| !done.contains(name)));
    }
}
