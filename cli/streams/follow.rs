//! Follows containers that another process is the master of, by reading their records.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use creel_client::{Client, Error, all_pages, retrying};
use creel_common::ids::{AppId, ContainerId, RequestId};
use creel_common::launch::LaunchSpec;
use creel_common::lifecycle::{CompletionReason, ContainerState};
use creel_common::names::GangName;
use creel_common::time::Timestamp;
use creel_common::wire::{App, Container, ContainersQuery, MAX_PAGE_ITEMS};
use tokio::time::{Instant, sleep};

use super::reader::End;
use super::{OtherOutput, Start, Streams};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A large application is polled less often.
const REST_PER_WORK: u32 = 3;

/// One run of a gang, whose containers are granted at one instant.
#[derive(Default)]
struct GangRun {
    granted_at: Option<Timestamp>,
    live: HashSet<ContainerId>,
    succeeded: Vec<ContainerId>,
    has_failed: bool,
}

struct Follower<'a> {
    client: Client,
    streams: &'a mut Streams,
    /// Those that had not ended when last seen, and whether each had started.
    live: BTreeMap<ContainerId, bool>,
    gangs: HashMap<RequestId, Option<GangName>>,
    rounds: HashMap<GangName, GangRun>,
    has_caught_up: bool,
}

pub fn is_built_in_master(container: &Container) -> bool {
    container.request_id.is_master()
        && container.launch.as_ref().is_some_and(LaunchSpec::is_job_master)
}

pub fn end_of(container: &Container) -> Option<End> {
    container.reason.map(|reason| End::new(reason, container.usage.as_ref()))
}

fn start_of(container: &Container, other_output: OtherOutput, is_old: bool) -> Start<'_> {
    let Container { id, request_id: request, task, index, .. } = container;
    Start { id: *id, request, task: task.ok_or(*index), other_output, is_old }
}

/// Returns once the container has ended.
pub async fn container(streams: &mut Streams, id: ContainerId) -> Result<(), Error> {
    let (client, mut is_old) = (streams.shared.client.clone(), true);
    loop {
        let record = retrying(|| client.container(id), |_| ()).await?;
        if record.started_at.is_some() {
            streams.on_start(start_of(&record, OtherOutput::None, is_old));
            return until_ended(streams).await;
        }
        if record.reason.is_some() {
            return Ok(());
        }
        is_old = false;
        sleep(POLL_INTERVAL).await;
    }
}

/// Returns once every container that `streams` has heard of has ended.
pub async fn until_ended(streams: &mut Streams) -> Result<(), Error> {
    let client = streams.shared.client.clone();
    for id in streams.running() {
        loop {
            match end_of(&retrying(|| client.container(id), |_| ()).await?) {
                Some(end) => break streams.on_end(id, end, true),
                None => sleep(POLL_INTERVAL).await,
            }
        }
    }
    Ok(())
}

/// For an application that was ended before its master had heard of every start. Adds the
/// containers whose numbers are not among those `heard`, once they have ended.
pub async fn unheard(streams: &mut Streams, app: AppId, heard: &HashSet<u64>) -> Result<(), Error> {
    let client = streams.shared.client.clone();
    while retrying(|| client.app(app), |_| ()).await?.live_containers > 0 {
        sleep(POLL_INTERVAL).await;
    }
    let after = (1..).take_while(|number| heard.contains(number)).last().map(|it| it.to_string());
    let query =
        ContainersQuery { after, limit: Some(MAX_PAGE_ITEMS), ..ContainersQuery::default() };
    let list =
        async |query: &ContainersQuery| retrying(|| client.containers(app, query), |_| ()).await;
    for container in all_pages(query, list).await? {
        let is_unheard = container.started_at.is_some() && !heard.contains(&container.id.number);
        if let Some(end) = end_of(&container).filter(|_| is_unheard) {
            streams.on_start(start_of(&container, OtherOutput::Others, false));
            streams.on_end(container.id, end, true);
        }
    }
    Ok(())
}

/// Returns once the application has ended, and its last container is gone.
pub async fn app(streams: &mut Streams, id: AppId) -> Result<App, Error> {
    let (client, console) = (streams.shared.client.clone(), streams.shared.console.clone());
    let on_outage = |error: &Error| console.note(format_args!("{error}; trying again"));
    let (live, gangs, rounds) = Default::default();
    let mut follower =
        Follower { client: client.clone(), streams, live, gangs, rounds, has_caught_up: false };
    let mut query = ContainersQuery { limit: Some(MAX_PAGE_ITEMS), ..ContainersQuery::default() };
    let mut last_warning = None;
    loop {
        let began = Instant::now();
        // Read first, so that the list has every container of an application that has ended.
        let app = retrying(|| client.app(id), on_outage).await?;
        let page = retrying(|| client.containers(id, &query), on_outage).await?;
        query.after = page.items.last().map(|last| last.id.number.to_string()).or(query.after);
        // Read last and handled first, so that an end comes before what it led to.
        for container in follower.changed(id).await?.iter().chain(&page.items) {
            follower.observe(&app, container).await?;
        }
        let warning = app.warnings.first();
        if warning.map(|warning| &warning.code) != last_warning.as_ref() {
            last_warning = warning
                .inspect(|warning| console.note(&warning.detail))
                .map(|warning| warning.code.clone());
        }
        if page.next.is_none() {
            follower.on_caught_up();
            if app.state.has_ended() && app.live_containers == 0 {
                return Ok(app);
            }
            sleep(POLL_INTERVAL.max(began.elapsed() * REST_PER_WORK).min(10 * POLL_INTERVAL)).await;
        }
    }
}

impl Follower<'_> {
    /// The records of the live containers, but for those known to be running still.
    async fn changed(&self, app: AppId) -> Result<Vec<Container>, Error> {
        if self.live.is_empty() {
            return Ok(Vec::new());
        }
        let query = ContainersQuery {
            state: Some(ContainerState::Running),
            limit: Some(MAX_PAGE_ITEMS),
            ..ContainersQuery::default()
        };
        let list = async |query: &ContainersQuery| {
            retrying(|| self.client.containers(app, query), |_| ()).await
        };
        let mut running: HashMap<_, _> =
            all_pages(query, list).await?.into_iter().map(|it| (it.id, it)).collect();
        let mut changed = Vec::new();
        for (id, had_started) in &self.live {
            match running.remove(id) {
                Some(_) if *had_started => {}
                Some(container) => changed.push(container),
                None => changed.push(retrying(|| self.client.container(*id), |_| ()).await?),
            }
        }
        // In the order that they ended, so that their outputs are.
        changed.sort_by_key(|container| container.completed_at);
        Ok(changed)
    }

    async fn observe(&mut self, app: &App, container: &Container) -> Result<(), Error> {
        let (id, has_started) = (container.id, container.started_at.is_some());
        let had_started = self.live.remove(&id).unwrap_or(false);
        if has_started && !had_started {
            let other_output = match app.tasks {
                _ if is_built_in_master(container) => OtherOutput::Master,
                Some(tasks) if tasks.total == 1 => OtherOutput::Retries,
                _ => OtherOutput::Others,
            };
            self.streams.on_start(start_of(container, other_output, !self.has_caught_up));
        }
        let has_succeeded =
            (container.reason, container.exit_code) == (Some(CompletionReason::Exited), Some(0));
        let is_of_a_job = container.task.is_some() || app.tasks.is_some();
        let gang = if is_of_a_job { self.gang_of(container).await? } else { None };
        match end_of(container) {
            // Only its master knows whether a task that failed will run again.
            Some(end) => {
                let is_last = container.task.is_none() || has_succeeded && gang.is_none();
                self.streams.on_end(id, end, is_last);
            }
            None => _ = self.live.insert(id, has_started),
        }

        let Some(round) = gang.map(|name| self.rounds.entry(name).or_default()) else {
            return Ok(());
        };
        let granted_at = Some(container.granted_at);
        if granted_at > round.granted_at {
            *round = GangRun { granted_at, ..GangRun::default() };
        }
        match container.reason {
            _ if granted_at < round.granted_at => {}
            None => _ = round.live.insert(id),
            Some(_) => {
                round.live.remove(&id);
                round.succeeded.push(id);
                round.has_failed |= !has_succeeded;
            }
        }
        Ok(())
    }

    async fn gang_of(&mut self, container: &Container) -> Result<Option<GangName>, Error> {
        let Container { app_id, request_id, .. } = container;
        let is_alone = request_id.is_master() || request_id.group_and_task().1.is_some();
        if !is_alone && !self.gangs.contains_key(request_id) {
            let request = retrying(|| self.client.request_status(*app_id, request_id), |_| ());
            let gang = request.await?.gang;
            self.gangs.insert(request_id.clone(), gang);
        }
        Ok(self.gangs.get(request_id).cloned().flatten())
    }

    /// Every container so far has been seen, so no round lacks a member.
    fn on_caught_up(&mut self) {
        self.has_caught_up = true;
        for round in self.rounds.values_mut().filter(|it| it.live.is_empty() && !it.has_failed) {
            round.succeeded.drain(..).for_each(|id| self.streams.on_settled(id));
        }
    }
}
