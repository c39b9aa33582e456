//! A job's decisions, with no I/O and no clock. Times are since the master started.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use creel_common::ids::{ContainerId, RequestId};
use creel_common::launch::LaunchSpec;
use creel_common::lifecycle::CompletionReason;
use creel_common::names::HostName;
use creel_common::node::Exit;
use creel_common::wire::Container;

use super::avoidance::{Avoidance, Evidence};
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
    groups: Vec<Tasks>,
    positions: HashMap<RequestId, usize>,
    running: BTreeMap<ContainerId, Assignment>,
    avoidance: Avoidance,
}

impl Job {
    pub fn new(groups: Vec<Group>) -> Self {
        let positions =
            groups.iter().enumerate().map(|(at, group)| (group.name.clone(), at)).collect();
        Self {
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
        let Some(task) = task else { return container.reason.is_none() };
        self.assign(
            container.id,
            Assignment { group, task, node: container.node.clone(), since: Duration::ZERO },
        );
        if let Some(reason) = container.reason {
            let exit = Exit {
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
        Use::Launch(Box::new(self.groups[group].spec.for_task(task)))
    }

    fn assign(&mut self, id: ContainerId, assignment: Assignment) {
        self.groups[assignment.group].start(assignment.task);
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
        let next = tasks.end(&end, now - since, !self.avoidance.is_needed(&end.node), now);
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
mod tests {
    use CompletionReason::{Exited, LaunchFailed, NodeLost};
    use serde_json::json;

    use super::*;

    struct Run {
        job: Job,
        now: Duration,
        containers: u64,
    }

    impl Run {
        fn new(mut groups: serde_json::Value) -> Self {
            groups
                .as_array_mut()
                .unwrap()
                .iter_mut()
                .for_each(|group| group["command"] = json!(["x"]));
            Self {
                job: Job::new(serde_json::from_value(groups).unwrap()),
                now: Duration::ZERO,
                containers: 0,
            }
        }

        fn demand(&mut self) -> Vec<String> {
            self.job
                .demand(self.now)
                .into_iter()
                .map(|(group, count)| format!("{} {count}", group.name))
                .collect()
        }

        /// Grants the group a container on `node`, and ends it. Returns the task, and what follows.
        fn task(
            &mut self,
            group: &str,
            node: &str,
            reason: CompletionReason,
            code: i32,
        ) -> (u64, Next) {
            self.containers += 1;
            let id = ContainerId {
                number: self.containers,
                .."container_e01_1_0001_01_000001".parse().unwrap()
            };
            let (request, node): (RequestId, HostName) =
                (group.parse().unwrap(), node.parse().unwrap());
            let index = self.job.groups[self.job.positions[&request]].granted;
            assert!(matches!(
                self.job.on_grant(id, &request, index, &node, self.now),
                Use::Launch(_)
            ));
            assert_eq!(self.job.on_grant(id, &request, index, &node, self.now), Use::Ignore);
            let (end, next) = self
                .job
                .on_completion(
                    id,
                    Exit { reason, exit_code: Some(code), diagnostics: String::new() },
                    self.now,
                )
                .unwrap();
            (end.task, next)
        }
    }

    #[test]
    fn a_retry_keeps_its_task_and_raises_the_count_and_a_lost_node_costs_none() {
        let mut run = Run::new(
            json!([{"name": "a", "count": 2, "retries": 1}, {"name": "none", "count": 0, "after": ["a"]}, {"name": "b", "after": ["none"]}]),
        );
        assert_eq!(run.demand(), ["a 2"]);
        assert_eq!(run.task("a", "n", NodeLost, 0), (0, Next::RunAgain));
        assert_eq!(run.task("a", "n", Exited, 1), (0, Next::RunAgain));
        assert_eq!(run.demand(), ["a 4"]);
        assert_eq!(
            [run.task("a", "n", Exited, 0), run.task("a", "n", Exited, 0)],
            [(0, Next::Succeeded), (1, Next::Succeeded)]
        );
        assert_eq!((run.demand(), run.job.summary()), (vec!["b 1".to_owned()], None));
        run.task("b", "n", Exited, 0);
        assert_eq!(run.job.summary().unwrap().to_string(), "3 of 3 tasks succeeded");
    }

    #[test]
    fn a_failure_skips_what_comes_after_lets_the_rest_end_and_stops_services() {
        let groups = json!([{"name": "c", "after": ["b"]}, {"name": "b", "after": ["a"]}, {"name": "a", "count": 2}, {"name": "s", "restart": "always"}]);
        let mut run = Run::new(groups);
        assert_eq!((run.task("a", "n", Exited, 9), run.job.summary()), ((0, Next::Failed), None));
        run.task("a", "n", Exited, 0);
        let summary = run.job.summary().unwrap().to_string();
        assert!(
            summary.contains("1 failed:\n  a[0] on n: exited, code 9")
                && summary.contains("c did not run"),
            "{summary}"
        );
    }

    #[test]
    fn a_service_comes_back_ever_more_slowly() {
        let mut run = Run::new(json!([{"name": "s", "restart": "always"}]));
        for delay in [500, 1000, 2000] {
            assert_eq!(run.task("s", "n", Exited, 0), (0, Next::RunAgain));
            assert_eq!(
                (run.demand().len(), run.job.next_change()),
                (0, Some(run.now + Duration::from_millis(delay)))
            );
            run.now += Duration::from_millis(delay);
            assert_eq!((run.demand().len(), run.job.summary()), (1, None));
        }
    }

    #[test]
    fn a_crashing_service_is_never_kept_down_for_long_by_avoiding_its_node() {
        let mut run = Run::new(json!([{"name": "s", "restart": "always"}]));
        for delay in [500, 1000, 2000, 4000] {
            run.task("s", "n", Exited, 1);
            run.now += Duration::from_millis(delay);
            assert_eq!((run.demand().len(), run.job.avoided_nodes(run.now).len()), (1, 1));
            run.now += Duration::from_secs(2);
            assert_eq!(run.job.avoided_nodes(run.now).len(), 0);
        }
    }

    #[test]
    fn a_failing_node_is_avoided_for_a_while_unless_there_is_no_other() {
        let mut run = Run::new(json!([{"name": "a", "count": 9}]));
        for avoided in [0, 0, 1] {
            run.task("a", "flaky", Exited, 1);
            assert_eq!(run.job.avoided_nodes(run.now).len(), avoided);
        }
        run.now += Duration::from_secs(60);
        assert_eq!(run.task("a", "broken", LaunchFailed, 0), (3, Next::RunAgain));
        assert_eq!(run.job.avoided_nodes(run.now), ["broken".to_owned()].into());
        run.job.on_excluded(run.now);
        assert_eq!(
            (run.task("a", "broken", LaunchFailed, 0), run.job.avoided_nodes(run.now).len()),
            ((3, Next::Failed), 0)
        );
    }
}
