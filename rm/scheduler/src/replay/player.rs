//! Plays a history through a scheduler, standing in for the nodes and keeping the time.

use std::collections::{BTreeMap, BTreeSet};

use creel_common::ids::{AppId, ContainerId};
use creel_common::lifecycle::{CompletionReason, FinalStatus};
use creel_common::names::HostName;
use creel_common::node::{Drain, NodeDescription};
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::LocalityLevel;
use creel_common::sharing::Weight;
use creel_common::time::{Span, Timestamp};

use super::history::History;
use super::master::Master;
use super::nodes::{self, NodeChanges, Spell};
use super::tally::{Outcome, Period, Tally};
use super::tasks::{TIME_TO_STOP, is_interruption};
use super::workload::{MOMENT, Workload};
use super::{empty_scheduler, report};
use crate::keys::{Actor, Settings};
use crate::reactor::{Apply, Scheduler};
use crate::records::{
    Allocation, AppEvent, Change, ContainerEvent, EventKind, MasterPolicy, NewApp, NodeMessage,
    Order, RegisteringNode, input,
};

/// After the period, work for which nothing has happened in this long is taken never to start.
const LONGEST_IDLE: Span = Span::from_secs(3600);
/// No guess is shorter, so that a huge count that was never granted takes few steps.
const SHORTEST_GUESS: Span = Span::from_secs(1);

pub struct Comparison {
    pub from: Timestamp,
    pub to: Timestamp,
    pub happened: Outcome,
    pub replayed: Outcome,
    /// How many submissions and asks were refused in the replay, and why the first was.
    pub refused: Option<(u64, Problem)>,
}

pub fn replay_history(
    history: History,
    settings: Settings,
    changes: &NodeChanges,
) -> Result<Comparison, Problem> {
    let first = history.apps.values().map(|it| it.app.submitted_at).min().unwrap_or(history.to);
    let from = history.from.max(Timestamp(first.0.saturating_sub(MOMENT.millis())));
    let period = Period { from, to: history.to.max(from + MOMENT) };
    let apps = history.apps.into_values();
    let apps = Vec::from_iter(apps.filter(|it| it.app.finished_at.is_none_or(|end| end > from)));
    let queues = BTreeSet::from_iter(apps.iter().map(|it| &it.app.queue));
    let [mut happened, mut tally] = [(); 2].map(|()| Tally::new(period, queues.iter().copied()));
    let workloads = apps.into_iter().filter_map(|it| Workload::of(it, period, &mut happened));
    let mut workloads = Vec::from_iter(workloads);
    workloads.sort_by_key(|it| it.submit_at);
    let mut spells = nodes::spells(history.nodes, period);
    nodes::count_capacity(&spells, &mut happened);
    changes.apply(&mut spells, period)?;
    nodes::count_capacity(&spells, &mut tally);

    let scheduler = empty_scheduler(settings, from)?;
    let (due, drains, apps, stirred, refused) = Default::default();
    let mut player =
        Player { scheduler, period, now: from, due, drains, apps, stirred, tally, refused };
    player.play(spells, workloads)?;
    let Player { tally, refused, .. } = player;
    let (happened, replayed) = (happened.finish(), tally.finish());
    Ok(Comparison { from, to: period.to, happened, replayed, refused })
}

/// Of two at one time, the first here comes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    Stopped(ContainerId),
    Exit(ContainerId),
    Step(AppId),
    Finish(AppId),
}

struct App {
    master: Master,
    /// The master's own, with when it was granted.
    container: Option<(ContainerId, Timestamp)>,
    /// Since when it has had no master.
    down_since: Option<Timestamp>,
    last_event: u64,
    is_finishing: bool,
    /// How many containers it has waited for, and since when.
    waiting: (u64, Timestamp),
}

impl App {
    fn count_waiting(&mut self, count: u64, now: Timestamp, tally: &mut Tally) {
        let (before, since) = std::mem::replace(&mut self.waiting, (count, now));
        tally.waited(&self.master.workload.app.queue, before, (since, now));
    }
}

struct Player {
    scheduler: Scheduler,
    period: Period,
    now: Timestamp,
    due: BTreeSet<(Timestamp, Due)>,
    /// As they really were. The scheduler dates each by when it is played.
    drains: BTreeMap<HostName, Option<Drain>>,
    apps: BTreeMap<AppId, App>,
    /// Those whose masters may have a call to make.
    stirred: BTreeSet<AppId>,
    tally: Tally,
    refused: Option<(u64, Problem)>,
}

impl Player {
    fn play(&mut self, spells: Vec<Spell>, workloads: Vec<Workload>) -> Result<(), Problem> {
        let mut spells = spells.into_iter().peekable();
        let mut workloads = workloads.into_iter().peekable();
        let mut last_change = self.now;
        loop {
            while let Some(spell) = spells.next_if(|it| it.time.0 <= self.now) {
                self.change_node(spell)?;
            }
            while self.due.first().is_some_and(|(time, _)| *time <= self.now)
                && let Some((_, due)) = self.due.pop_first()
            {
                self.handle(due)?;
                last_change = self.now;
            }
            while let Some(workload) = workloads.next_if(|it| it.submit_at <= self.now) {
                self.submit(workload)?;
            }
            self.settle()?;
            let due = self.due.first().map(|(time, _)| *time);
            let next =
                [due, spells.peek().map(|it| it.time.0), workloads.peek().map(|it| it.submit_at)];
            let next = next.into_iter().flatten().min();
            let patience = next.unwrap_or(last_change + LONGEST_IDLE);
            let deadline = self.scheduler.next_deadline().filter(|time| *time <= patience);
            let Some(time) = deadline.or(next) else { break };
            self.now = self.now.max(time);
        }
        std::mem::take(&mut self.apps).into_values().for_each(|app| self.count_leftovers(app));
        Ok(())
    }

    fn apply<I: Apply>(&mut self, input: I) -> Result<I::Outcome, Problem> {
        self.scheduler.at(self.now).apply(input)
    }

    fn refuse(&mut self, problem: Problem) {
        self.refused.get_or_insert((0, problem)).0 += 1;
    }

    fn change_node(
        &mut self,
        Spell { is_up, drain, description, .. }: Spell,
    ) -> Result<(), Problem> {
        let (node, nodes) = (description.name.clone(), &self.scheduler.nodes);
        let known = nodes.directory.owner(&node).map(|key| &nodes[key]);
        if !is_up {
            let session = known.and_then(|it| it.session).map(|it| it.number);
            return self.apply(input::NodeSilent { node, session, timeout: Span::ZERO });
        }
        let held = known.into_iter().flat_map(|it| self.scheduler.containers_on(it));
        let joining = RegisteringNode {
            generation: known.map_or(0, |it| it.record.generation) + 1,
            containers: held.map(|it| report(it.container.grant.id, None)).collect(),
            ..RegisteringNode::first(NodeDescription::clone(&description))
        };
        let is_new_drain = self.drains.insert(node.clone(), drain).flatten() != drain;
        self.apply(input::RegisterNode { joining })?;
        match drain {
            _ if !is_new_drain => Ok(()),
            Some(it) => self.apply(input::Drain { node, deadline: it.deadline }),
            None => self.apply(input::Undrain { node }),
        }
    }

    /// As an admin, since who may submit is not known for the past.
    fn submit(&mut self, workload: Workload) -> Result<(), Problem> {
        let past = workload.app.clone();
        let owner = Actor { identity: past.owner.clone(), is_admin: true };
        let keep_containers = past.keeps_containers;
        let policy = MasterPolicy { max_attempts: u32::MAX, attempt_window: None, keep_containers };
        let new = |queue| NewApp {
            owner: owner.clone(),
            queue,
            weight: if past.is_weight_pinned { Weight::ONE } else { past.weight },
            priority: if past.is_priority_pinned { 0 } else { past.priority },
            master: workload.master.as_ref().map(|wish| (wish.ask.clone().into(), policy)),
            ..NewApp::new(past.number.to_string(), past.owner.user.clone())
        };
        // Where its queue is gone or has become a parent, the rules choose another.
        let is_gone =
            |it: &Problem| it.code == Code::InvalidField && it.field.as_deref() == Some("queue");
        let submitted = match self.apply(input::Submit { new: new(Some(past.queue.clone())) }) {
            Err(gone) if is_gone(&gone) => {
                self.apply(input::Submit { new: new(None) }).or(Err(gone))
            }
            submitted => submitted,
        };
        let (is_managed, has_begun) = (workload.master.is_some(), workload.began_at.is_some());
        let (master, down_since) = (Master::new(workload), is_managed.then_some(self.now));
        let mut app = App {
            master,
            container: None,
            down_since,
            last_event: 0,
            is_finishing: false,
            waiting: (0, self.now),
        };
        let id = match submitted {
            Ok(record) => record.id,
            Err(problem) => {
                self.refuse(problem);
                self.count_leftovers(app);
                return Ok(());
            }
        };
        if past.is_weight_pinned || past.is_priority_pinned {
            let weight = past.is_weight_pinned.then_some(past.weight);
            let priority = past.is_priority_pinned.then_some(past.priority);
            let change = Change { weight, priority, ..Change::default() };
            self.apply(input::ChangeApp { app: id, change, actor: owner, owner: past.owner })?;
        }
        if !has_begun {
            app.is_finishing = true;
            self.due.insert((past.finished_at.unwrap_or(self.period.to), Due::Finish(id)));
        }
        app.master.began_at = (!is_managed).then_some(self.now);
        self.apps.insert(id, app);
        self.stirred.insert(id);
        Ok(())
    }

    fn handle(&mut self, due: Due) -> Result<(), Problem> {
        match due {
            Due::Stopped(id) => self.report_end(id, CompletionReason::Killed)?,
            Due::Exit(id) => self.report_end(id, CompletionReason::Exited)?,
            Due::Step(app) => _ = self.stirred.insert(app),
            Due::Finish(app) => {
                let (status, diagnostics) = (FinalStatus::Succeeded, String::new());
                self.apply(input::Finish { app, status, diagnostics })?;
                if let Some((id, _)) = self.apps.get(&app).and_then(|app| app.container) {
                    self.report_end(id, CompletionReason::Exited)?;
                }
                self.stirred.insert(app);
            }
        }
        Ok(())
    }

    fn report_end(&mut self, id: ContainerId, reason: CompletionReason) -> Result<(), Problem> {
        let Some(live) = self.scheduler.live_container(id.into()) else { return Ok(()) };
        let host = &self.scheduler.nodes[live.grant.node];
        let Some(session) = host.session.map(|it| it.number) else { return Ok(()) };
        let node = host.name().clone();
        self.apply(input::NodeReports { node, session, reports: vec![report(id, Some(reason))] })
    }

    /// Does all that takes no time. As in a real cluster, room is granted again before a master hears of it.
    fn settle(&mut self) -> Result<(), Problem> {
        loop {
            self.apply(input::Schedule { budget: usize::MAX })?;
            if self.scheduler.next_deadline().is_some_and(|time| time <= self.now) {
                continue;
            }
            self.react()?;
            if self.stirred.is_empty() {
                return Ok(());
            }
            for id in std::mem::take(&mut self.stirred) {
                self.call(id)?;
            }
        }
    }

    fn call(&mut self, id: AppId) -> Result<(), Problem> {
        let Some(app) = self.apps.get_mut(&id) else { return Ok(()) };
        if has_ended(&self.scheduler, id) {
            app.count_waiting(0, self.now, &mut self.tally);
            if app.master.live.is_empty() && app.container.is_none() {
                self.apps.remove(&id).into_iter().for_each(|app| self.count_leftovers(app));
            }
            return Ok(());
        }
        if app.down_since.is_some() {
            app.count_waiting(app.master.waiting().saturating_add(1), self.now, &mut self.tally);
            return Ok(());
        }
        app.master.take_steps(self.now);
        app.count_waiting(app.master.waiting(), self.now, &mut self.tally);
        self.due.extend(app.master.next_step_at().map(|time| (time, Due::Step(id))));
        if app.master.is_done() && !std::mem::replace(&mut app.is_finishing, true) {
            let end = app.master.workload.tail.map_or(self.period.to, |tail| self.now + tail);
            self.due.insert((end, Due::Finish(id)));
        }
        let ack = Allocation { ack: Some(app.last_event), ..Allocation::default() };
        for call in [ack].into_iter().chain(app.master.calls()?) {
            let asked = Vec::from_iter(call.ask.iter().map(|ask| ask.id.clone()));
            if let Err(problem) = self.apply(input::Allocate { app: id, call }) {
                self.apps.entry(id).and_modify(|app| app.master.on_refusal(&asked));
                self.refuse(problem);
            }
        }
        Ok(())
    }

    fn react(&mut self) -> Result<(), Problem> {
        let messages = self.scheduler.take_output().messages;
        let ended = messages.statuses.iter().filter(|status| status.state.has_ended());
        self.stirred.extend(ended.map(|status| status.app));
        for event in messages.events {
            self.apps.entry(event.app()).and_modify(|app| app.last_event = event.number());
            self.stirred.insert(event.app());
            let AppEvent::Container(event) = event else { continue };
            match event.kind {
                EventKind::Granted { locality, .. } => self.on_grant(&event, locality),
                EventKind::Completed(exit) => self.on_end(event.container, exit.reason)?,
                _ => {}
            }
        }
        for (_, message) in messages.for_nodes {
            if let NodeMessage::Order(Order::Stop(id)) = message {
                self.due.insert((self.stop_time(id).unwrap_or(self.now), Due::Stopped(id)));
            }
        }
        Ok(())
    }

    /// One that is stopped about when it really was takes as long over that.
    fn stop_time(&self, id: ContainerId) -> Option<Timestamp> {
        let live = self.apps.get(&id.app)?.master.live.get(&id)?;
        let end = live.granted_at + live.task.as_ref()?.tries.last()?.cut_after?;
        (end <= self.now + TIME_TO_STOP).then_some(end)
    }

    fn on_grant(&mut self, event: &ContainerEvent, locality: LocalityLevel) {
        let (id, now, Period { from, to }) = (event.container, self.now, self.period);
        let Some(App { master, container, down_since, .. }) = self.apps.get_mut(&id.app) else {
            return;
        };
        let queue = master.workload.app.queue.clone();
        if let Some(wish) = master.workload.master.clone().filter(|_| event.request_id.is_master())
        {
            let is_first = master.began_at.is_none();
            let is_new = !is_first || master.workload.began_at != Some(from);
            if let Some(since) = down_since.take().filter(|_| is_new) {
                self.tally.granted(&queue, &wish, locality, (since, now));
            }
            if !master.workload.app.keeps_containers {
                master.forget_requests();
            }
            (*container, master.began_at) = (Some((id, now)), master.began_at.or(Some(now)));
            return;
        }
        // By then, what was never granted is no longer asked for.
        let to = to + MOMENT;
        let guess = master.workload.mean_run.map_or(to, |run| now + run.max(SHORTEST_GUESS));
        let Some((live, asked_at)) = master.on_grant(id, &event.request_id, now) else { return };
        if live.task.as_ref().is_none_or(|task| !task.is_carried) {
            self.tally.granted(&queue, &live.wish, locality, (asked_at, now));
        }
        let end = match live.task.as_ref().and_then(|task| task.tries.last()) {
            Some(known) if known.is_open => to.max(now + known.length),
            Some(known) => now + known.length,
            None => guess,
        };
        self.due.insert((end, Due::Exit(id)));
    }

    fn on_end(&mut self, id: ContainerId, reason: CompletionReason) -> Result<(), Problem> {
        let Some(App { master, container, down_since, .. }) = self.apps.get_mut(&id.app) else {
            return Ok(());
        };
        let queue = master.workload.app.queue.clone();
        if reason == CompletionReason::Preempted {
            self.tally.preempted(&queue);
        }
        if let Some((_, granted_at)) = container.take_if(|(own, _)| *own == id) {
            let wish = master.workload.master.iter();
            wish.for_each(|wish| self.tally.held(&queue, &wish.size, (granted_at, self.now)));
            *down_since = Some(self.now);
            return Ok(());
        }
        let is_stopped = matches!(reason, CompletionReason::Killed | CompletionReason::Stopped);
        let is_cut = (is_stopped || is_interruption(reason)) && !has_ended(&self.scheduler, id.app);
        let Some((live, others)) = master.on_end(id, is_cut, self.now) else { return Ok(()) };
        self.tally.held(&queue, &live.wish.size, (live.granted_at, self.now));
        others.into_iter().try_for_each(|container| self.apply(input::Stop { container }))
    }

    fn count_leftovers(&mut self, mut left: App) {
        left.count_waiting(0, self.period.to, &mut self.tally);
        let App { master, container, .. } = &left;
        let Workload { app, master: wish, .. } = &master.workload;
        let is_unstarted = wish.is_some() && master.began_at.is_none();
        self.tally.unserved(&app.queue, master.unserved().saturating_add(is_unstarted.into()));
        if let Some((wish, (_, granted_at))) = wish.as_ref().zip(*container) {
            self.tally.held(&app.queue, &wish.size, (granted_at, self.period.to));
        }
    }
}

fn has_ended(scheduler: &Scheduler, app: AppId) -> bool {
    scheduler.apps.get(&app).is_none_or(|it| it.record.state.has_ended())
}
