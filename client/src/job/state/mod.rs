//! A job's decisions, with no I/O and no clock. Times are since the master started.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use creel_common::ids::{ContainerId, RequestId};
use creel_common::launch::LaunchSpec;
use creel_common::lifecycle::CompletionReason;
use creel_common::names::{GangName, HostName};
use creel_common::node::Exit;
use creel_common::wire::Container;

use super::avoidance::{Avoidance, Evidence};
use super::gang::Gang;
use super::tasks::{Tasks, is_own_doing};
use super::{Group, Next, Progress, Summary, TaskEnd};

/// What to do with a grant.
#[derive(Debug, PartialEq)]
pub enum Use {
    Launch(Box<LaunchSpec>),
    Release,
    /// It is already accounted for, from the history.
    Ignore,
}

struct Assignment {
    group: usize,
    task: u64,
    node: HostName,
    since: Duration,
}

pub struct Job {
    gangs: BTreeMap<GangName, Gang>,
    /// Containers to give back, since their gangs are to start again or have failed.
    unwanted: Vec<ContainerId>,
    groups: Vec<Tasks>,
    positions: HashMap<RequestId, usize>,
    running: BTreeMap<ContainerId, Assignment>,
    avoidance: Avoidance,
}

impl Job {
    pub fn new(groups: Vec<Group>) -> Self {
        let positions =
            groups.iter().enumerate().map(|(at, group)| (group.name.clone(), at)).collect();
        let mut gangs: BTreeMap<GangName, Gang> = BTreeMap::new();
        for (at, group) in groups.iter().enumerate() {
            group
                .gang
                .iter()
                .for_each(|name| gangs.entry(name.clone()).or_default().groups.push(at));
        }
        Self {
            gangs,
            unwanted: Vec::new(),
            groups: groups.into_iter().map(Tasks::new).collect(),
            positions,
            running: BTreeMap::new(),
            avoidance: Avoidance::default(),
        }
    }

    /// Takes in one container of an earlier attempt, in order of granting. The launch spec says
    /// which task it ran, so the resource manager's history is all the memory that a job needs.
    /// True if it is live and has no task yet.
    pub fn on_history(&mut self, container: &Container) -> bool {
        let Some(&group) = self.positions.get(&container.request_id) else { return false };
        self.groups[group].granted = container.index + 1;
        let task = container
            .launch
            .as_ref()
            .and_then(LaunchSpec::task)
            .filter(|task| *task < self.groups[group].group.tasks());
        // A gang's run is over only when each of its containers is, launched or not.
        let is_spent_member = container.reason.is_some() && self.gang_of(group).is_some();
        let seat = || {
            container
                .index
                .checked_rem(self.groups[group].group.tasks())
                .filter(|_| is_spent_member)
        };
        let Some(task) = task.or_else(seat) else { return container.reason.is_none() };
        self.assign(
            container.id,
            Assignment { group, task, node: container.node.clone(), since: Duration::ZERO },
        );
        if let Some(reason) = container.reason {
            let exit = Exit {
                usage: None,
                reason,
                exit_code: container.exit_code,
                diagnostics: container.diagnostics.clone(),
            };
            self.on_completion(container.id, exit, Duration::ZERO);
            // What is old says little about a node now.
            self.avoidance = Avoidance::default();
        }
        false
    }

    pub fn on_grant(
        &mut self,
        id: ContainerId,
        request: &RequestId,
        index: u64,
        node: &HostName,
        now: Duration,
    ) -> Use {
        match self.positions.get(request).map(|group| &mut self.groups[*group]) {
            Some(tasks) if index < tasks.granted => return Use::Ignore,
            Some(tasks) => tasks.granted = index + 1,
            None => {}
        }
        self.find_use(id, request, node, now)
    }

    /// Gives a container the lowest task of its group that needs one.
    pub fn find_use(
        &mut self,
        id: ContainerId,
        request: &RequestId,
        node: &HostName,
        now: Duration,
    ) -> Use {
        let found = self
            .positions
            .get(request)
            .and_then(|group| Some((*group, self.groups[*group].first_queued()?)));
        let Some((group, task)) = found else { return Use::Release };
        self.assign(id, Assignment { group, task, node: node.clone(), since: now });
        if self.gang_of(group).is_some_and(Gang::is_broken) {
            return Use::Ignore;
        }
        Use::Launch(Box::new(self.groups[group].spec.for_task(task)))
    }

    fn gang_of(&self, group: usize) -> Option<&Gang> {
        self.gangs.get(self.groups[group].group.gang.as_ref()?)
    }

    pub fn take_unwanted(&mut self) -> Vec<ContainerId> {
        let unwanted = std::mem::take(&mut self.unwanted);
        unwanted.into_iter().filter(|id| self.running.contains_key(id)).collect()
    }

    fn assign(&mut self, id: ContainerId, assignment: Assignment) {
        self.groups[assignment.group].start(assignment.task);
        self.unwanted
            .extend(self.gang_of(assignment.group).filter(|gang| gang.is_broken()).map(|_| id));
        self.running.insert(id, assignment);
    }

    /// `None` for a container that has no task, or whose end is already accounted for.
    pub fn on_completion(
        &mut self,
        container: ContainerId,
        exit: Exit,
        now: Duration,
    ) -> Option<(TaskEnd, Next)> {
        let Assignment { group, task, node, since } = self.running.remove(&container)?;
        let tasks = &mut self.groups[group];
        let end = TaskEnd { group: tasks.group.name.clone(), task, container, node, exit };
        let has_other_nodes = !self.avoidance.is_needed(&end.node);
        if let Some(gang) = tasks.group.gang.as_ref().and_then(|name| self.gangs.get_mut(name)) {
            let was_broken = gang.is_broken();
            let next =
                gang.end(&mut self.groups, group, end.clone(), now - since, has_other_nodes, now);
            if gang.is_broken() && !was_broken {
                self.unwanted.extend(
                    self.running
                        .iter()
                        .filter(|(_, other)| gang.groups.contains(&other.group))
                        .map(|(id, _)| *id),
                );
            }
            // One member's failure brings down others, so only a failed launch says anything of a node.
            if end.exit.reason == CompletionReason::LaunchFailed {
                self.avoidance.on_failure(&end.node, Evidence::LaunchFailed, now);
            }
            return Some((end, next));
        }
        let next = tasks.end(&end, now - since, has_other_nodes, now);
        if end.is_success() {
            self.avoidance.on_success(&end.node);
        } else if is_own_doing(end.exit.reason) {
            let evidence = match (end.exit.reason, tasks.restarts_at(task)) {
                (CompletionReason::LaunchFailed, _) => Evidence::LaunchFailed,
                (_, Some(time)) => Evidence::Restarting(time),
                _ if next == Next::RunAgain && tasks.queued() == 1 => Evidence::OnlyRetryLeft,
                _ => Evidence::TaskFailed,
            };
            self.avoidance.on_failure(&end.node, evidence, now);
        }
        Some((end, next))
    }

    /// The nodes being avoided are the only ones that some group can use.
    pub fn on_excluded(&mut self, now: Duration) {
        self.avoidance.on_stuck(now);
    }

    pub fn avoided_nodes(&mut self, now: Duration) -> BTreeSet<String> {
        self.avoidance.avoided(now)
    }

    /// Each group that has tasks to place, and the total of containers that it needs by now.
    pub fn demand(&mut self, now: Duration) -> Vec<(&Group, u64)> {
        self.groups.iter_mut().for_each(|tasks| tasks.wake_rested(now));
        let has_succeeded = self.successes();
        let ready = self
            .groups
            .iter()
            .filter(|tasks| tasks.queued() > 0 && self.earlier(tasks).all(|at| has_succeeded[at]));
        ready.map(|tasks| (&tasks.group, tasks.granted + tasks.queued())).collect()
    }

    fn earlier<'a>(&'a self, tasks: &'a Tasks) -> impl Iterator<Item = usize> + 'a {
        tasks.group.after.iter().filter_map(|name| self.positions.get(name).copied())
    }

    /// For each group, whether it and all before it have succeeded. An empty one may have before it is reached.
    fn successes(&self) -> Vec<bool> {
        let is_held = self.spread(|tasks| !tasks.is_over() || !tasks.failed.is_empty());
        is_held.into_iter().map(|is_held| !is_held).collect()
    }

    /// For each group, whether `test` holds for it or for any group before it.
    fn spread(&self, test: impl Fn(&Tasks) -> bool) -> Vec<bool> {
        let mut marks: Vec<bool> = self.groups.iter().map(test).collect();
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for (at, tasks) in self.groups.iter().enumerate() {
                if !marks[at] && self.earlier(tasks).any(|earlier| marks[earlier]) {
                    (marks[at], has_changed) = (true, true);
                }
            }
        }
        marks
    }

    /// When a back-off or an avoidance next ends.
    pub fn next_change(&self) -> Option<Duration> {
        self.groups.iter().filter_map(Tasks::next_rested).chain(self.avoidance.next_change()).min()
    }

    pub fn progress(&self) -> Progress {
        let sum = |count: fn(&Tasks) -> u64| self.groups.iter().map(count).sum();
        Progress {
            total: sum(|tasks| tasks.group.tasks()),
            succeeded: sum(|tasks| tasks.succeeded),
            failed: sum(|tasks| tasks.failed.len() as u64),
            running: sum(|tasks| tasks.running),
        }
    }

    /// `Some` once nothing more will run. Services keep a job going, unless it has failed.
    pub fn summary(&self) -> Option<Summary> {
        let is_doomed = self.spread(|tasks| !tasks.failed.is_empty());
        let is_skipped = |tasks: &Tasks| self.earlier(tasks).any(|at| is_doomed[at]);
        let has_failed = is_doomed.contains(&true);
        let is_done = |tasks: &Tasks| {
            tasks.is_over() || is_skipped(tasks) || has_failed && tasks.group.is_service()
        };
        self.groups.iter().all(is_done).then(|| Summary {
            tasks: self.progress(),
            failures: self.groups.iter().flat_map(|tasks| tasks.failed.values().cloned()).collect(),
            skipped: self
                .groups
                .iter()
                .filter(|tasks| is_skipped(tasks))
                .map(|tasks| tasks.group.name.clone())
                .collect(),
        })
    }
}

#[cfg(test)]
mod tests;
