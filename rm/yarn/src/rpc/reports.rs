//! Reports of applications, their attempts and their containers.

use creel_common::ids::{AppId, AttemptId, ContainerId};
use creel_common::lifecycle::AppState;
use creel_common::node::NodeDescription;
use creel_common::problem::Problem;
use creel_common::resources::{Resource, ResourceSeconds};
use creel_common::wire::Whoami;
use creel_common::yarn::resource_name;
use creel_hadoop::messages::{
    AboutApplication, AboutAttempt, AboutContainer, ApplicationReport, ApplicationReports,
    ApplicationsRequest, AttemptReport, AttemptReports, ContainerReports, NumberEntry, Priority,
    TimeoutEntry, TimeoutReport, Token, UsageReport, YarnContainerReport,
};
use creel_hadoop::{Class, Exception, status_of};
use creel_rm::service::AppFilter;
use creel_rm::service::access::{AppReader, Right};
use creel_scheduler::{AppRecord, AppView, AttemptRecord, ContainerHistory, Holding};

use super::Answer;
use super::client::Client;
use crate::app_matcher::{AppMatcher, Listing};
use crate::convert::{
    APP_STATES, ATTEMPT_STATES, FINAL_STATUSES, app_state, app_type, attempt_end, attempt_state,
    diagnostics, final_status, label, launched_at, lifetime, number_of, priority_of, progress,
    queue_of,
};
use crate::hadoop_tokens;
use crate::notes;

const NOT_AVAILABLE: &str = "N/A";
/// A reply is made whole in memory.
const MOST_LISTED: usize = 20_000;

impl Client<'_> {
    async fn readable(&self, app: AppId) -> Answer<(AppRecord, AppReader)> {
        let reader = self.app_reader(app).await?;
        Ok((self.service.app_record(reader).await?.0, reader))
    }

    fn tracking_url(&self, app: AppId) -> String {
        format!(
            "{}/proxy/{app}/",
            self.origin(self.service.ports.yarn_scheme(), self.peer.local_address.port())
        )
    }
}

/// What its current master registered.
fn master_address(record: &AppRecord) -> (String, i32) {
    let registered = record.notes.get(notes::MASTER).filter(|_| record.state != AppState::Accepted);
    let (host, port) = registered.and_then(|it| it.rsplit_once(' ')).unwrap_or((NOT_AVAILABLE, ""));
    (host.to_owned(), port.parse().unwrap_or(-1))
}

fn own_page(record: &AppRecord) -> String {
    let url = record.notes.get(notes::HISTORY).or(record.tracking_url.as_ref());
    url.map_or(NOT_AVAILABLE, String::as_str).to_owned()
}

fn seconds(held: &ResourceSeconds) -> Vec<NumberEntry> {
    let entry =
        |it| NumberEntry { key: resource_name(&it).to_owned(), value: held.seconds(&it) as i64 };
    [Resource::Memory, Resource::Cpu].map(entry).into()
}

/// What it is, and how it stands.
fn basic_report(
    client: &Client<'_>,
    AppView { record, cursor, .. }: &AppView,
) -> ApplicationReport {
    ApplicationReport {
        id: record.id.into(),
        attempt: AttemptId { app: record.id, attempt: record.attempt }.into(),
        user: record.user.to_string(),
        queue: queue_of(record),
        name: record.name.clone(),
        kind: app_type(record.kind.as_deref()).to_owned(),
        state: number_of(app_state(record), &APP_STATES),
        // This enum alone begins at 0.
        final_status: number_of(final_status(record), &FINAL_STATUSES) - 1,
        progress: progress(record, cursor) as f32,
        tracking_url: client.tracking_url(record.id),
        // Disabled.
        log_aggregation: 1,
        is_unmanaged: record.master.is_none(),
        priority: Priority { value: record.priority },
        ..ApplicationReport::default()
    }
}

fn report(client: &Client<'_>, view: &AppView) -> ApplicationReport {
    let AppView { record, usage, holdings, tally, .. } = view;
    let reserved = Holding::sum(holdings.values()).reserved;
    let (host, rpc_port) = master_address(record);
    let (expires_at, remaining_seconds) = lifetime(record, client.service.clock.now());
    let shown = |label: &str, none: &str| if label.is_empty() { none } else { label }.to_owned();
    let submitted_at = record.submitted_at.0.cast_signed();
    ApplicationReport {
        host,
        rpc_port,
        diagnostics: diagnostics(view),
        original_tracking_url: own_page(record),
        tags: record.tags.clone(),
        submitted_at,
        started_at: submitted_at,
        launched_at: launched_at(record).0.cast_signed(),
        finished_at: record.finished_at.unwrap_or_default().0.cast_signed(),
        label: shown(record.notes.get(notes::LABEL).map_or("", String::as_str), "<Not set>"),
        master_label: shown(label(&record.master_partition), "<DEFAULT_PARTITION>"),
        timeouts: vec![TimeoutEntry {
            kind: 1,
            timeout: TimeoutReport { kind: 1, expires_at, remaining_seconds },
        }],
        usage: UsageReport {
            containers: usage.live_containers as i32,
            reserved_containers: reserved.containers as i32,
            used: (&usage.allocated).into(),
            reserved: (&reserved.resources).into(),
            needed: (&usage.allocated.plus(&reserved.resources)).into(),
            memory_seconds: tally.held.seconds(&Resource::Memory) as i64,
            vcore_seconds: tally.held.seconds(&Resource::Cpu) as i64,
            seconds: seconds(&tally.held),
            preempted_seconds: seconds(&tally.preempted.held),
        },
        ..basic_report(client, view)
    }
}

pub async fn application(
    client: &Client<'_>,
    request: AboutApplication,
) -> Answer<ApplicationReports> {
    let (service, app) = (client.service, AppId::from(&request.id));
    let stored = service.app_record(client.app_reader(app).await?).await?;
    // An unmanaged master has its token from here.
    let is_for_master = stored.0.master.is_none()
        && !stored.0.state.has_ended()
        && client.manager(app).await.and_then(|it| it.into_master()).is_ok();
    let attempt = AttemptId { app, attempt: stored.0.attempt };
    let user = client.acts_for.clone().or_else(|| Whoami::of(client.caller.clone()).ok()?.user);
    let user = user.filter(|_| stored.0.state == AppState::Running);
    let key = hadoop_tokens::key_for_clients(&service.tokens, attempt);
    let client_token = user.map(|it| Token::for_client_of_master(&key, attempt, it.to_string()));
    let details = service.in_detail(vec![stored]).await?;
    let items = details.iter().map(|detail| ApplicationReport {
        master_token: is_for_master.then(|| hadoop_tokens::of_master(&service.tokens, attempt)),
        client_token: client_token.clone(),
        ..report(client, &detail.view)
    });
    Ok(ApplicationReports { items: items.collect() })
}

pub async fn applications(
    client: &Client<'_>,
    request: ApplicationsRequest,
) -> Answer<ApplicationReports> {
    const OWN_SCOPE: i32 = 2;
    let (Client { service, caller, acts_for, .. }, reader) = (client, client.reader()?);
    let lower = |texts: Vec<String>| texts.iter().map(|it| it.trim().to_lowercase()).collect();
    let period = |from: Option<i64>, until: Option<i64>| {
        let [from, until] =
            [from.unwrap_or(0), until.unwrap_or(i64::MAX)].map(|it| it.max(0).cast_unsigned());
        Some(from..=until).filter(|it| *it != (0..=i64::MAX.cast_unsigned()))
    };
    Problem::check_limit("queues", request.queues.len(), 100, "queues")?;
    let mut queues = Vec::new();
    for name in request.queues.iter().filter(|_| !request.queues.iter().any(|it| it == "root")) {
        let path = service.queue_path(reader, name.clone()).await;
        queues.push(path.unwrap_or_else(|_| name.clone()));
    }
    let is_wanted = |state: &&str| request.states.contains(&number_of(state, &APP_STATES));
    let matcher = AppMatcher {
        states: APP_STATES.into_iter().filter(is_wanted).collect(),
        kinds: lower(request.kinds),
        tags: lower(request.tags),
        users: request.users,
        queues,
        started: period(request.started_from, request.started_until),
        finished: period(request.finished_from, request.finished_until),
        ..AppMatcher::default()
    };
    let user = Whoami::of(caller.clone())?.user.filter(|_| request.scope == OWN_SCOPE);
    let user = acts_for.clone().or(user);
    let limit = request.limit.filter(|it| *it < i64::MAX).map(|it| it.max(0) as usize);
    let filter = AppFilter { user, name: request.name, ..AppFilter::default() };
    let mut listing = Listing::new(filter, matcher, limit);
    let mut items = Vec::new();
    while let Some(chunk) = listing.next_chunk(service, reader).await? {
        items.extend(chunk.iter().map(|detail| report(client, &detail.view)));
        Problem::check_limit("limit", items.len(), MOST_LISTED, "applications in a reply")?;
    }
    Ok(ApplicationReports { items })
}

fn attempt_report(
    client: &Client<'_>,
    record: &AppRecord,
    attempt: &AttemptRecord,
) -> AttemptReport {
    let (end, is_current) = (attempt_end(record, attempt), attempt.number == record.attempt);
    let (host, rpc_port) =
        if is_current { master_address(record) } else { (NOT_AVAILABLE.to_owned(), -1) };
    AttemptReport {
        id: AttemptId { app: record.id, attempt: attempt.number }.into(),
        host,
        rpc_port,
        tracking_url: client.tracking_url(record.id),
        original_tracking_url: if is_current { own_page(record) } else { NOT_AVAILABLE.to_owned() },
        diagnostics: end.map_or("", |(_, cause)| cause).to_owned(),
        state: number_of(attempt_state(record, attempt), &ATTEMPT_STATES),
        master: attempt.master.as_ref().map(|it| it.container.into()),
        started_at: attempt.began_at.0.cast_signed(),
        finished_at: end.map_or(0, |(at, _)| at.0.cast_signed()),
    }
}

fn find(record: &AppRecord, id: AttemptId) -> Answer<&AttemptRecord> {
    let found = record.attempts.iter().find(|it| it.number == id.attempt);
    found.ok_or_else(|| Class::AttemptNotFound.saying(format_args!("there is no attempt {id}")))
}

pub async fn attempts(client: &Client<'_>, request: AboutApplication) -> Answer<AttemptReports> {
    let (record, _) = client.readable((&request.id).into()).await?;
    let items = record.attempts.iter().map(|it| attempt_report(client, &record, it)).collect();
    Ok(AttemptReports { items })
}

pub async fn attempt(client: &Client<'_>, request: AboutAttempt) -> Answer<AttemptReports> {
    let id = AttemptId::from(&request.id);
    let (record, _) = client.readable(id.app).await?;
    Ok(AttemptReports { items: vec![attempt_report(client, &record, find(&record, id)?)] })
}

fn container_report(
    client: &Client<'_>,
    history: &ContainerHistory,
    node: &NodeDescription,
) -> YarnContainerReport {
    let (grant, end) = (&history.container.grant, history.completion.as_deref());
    let (status, id) = (status_of(grant.id, end.map(|it| &it.exit)), grant.id);
    let origin = client.origin(client.service.ports.scheme, client.service.ports.http);
    YarnContainerReport {
        id: status.id,
        size: (history.container.size()).into(),
        node: node.into(),
        priority: Priority { value: priority_of(&history.request) },
        created_at: grant.at.0.cast_signed(),
        finished_at: end.map_or(0, |it| it.at.0.cast_signed()),
        diagnostics: status.diagnostics,
        log_url: format!("{origin}/#/apps/{}?logs={id}", id.app),
        exit_status: end.map_or(0, |_| status.exit_status),
        state: status.state,
        node_http_address: node.url(),
    }
}

/// The live ones, which all belong to the attempt that is running.
pub async fn containers(client: &Client<'_>, request: AboutAttempt) -> Answer<ContainerReports> {
    let id = AttemptId::from(&request.id);
    let (record, reader) = client.readable(id.app).await?;
    let is_running = attempt_end(&record, find(&record, id)?).is_none();
    let live = if is_running { client.service.live_containers(reader).await? } else { Vec::new() };
    let items = live.iter().map(|(it, node)| container_report(client, it, node)).collect();
    Ok(ContainerReports { items })
}

pub async fn container(client: &Client<'_>, request: AboutContainer) -> Answer<ContainerReports> {
    let id = ContainerId::from(&request.id);
    let found = client.service.container_history(client.readable(id.app).await?.1, id).await;
    let (history, node) =
        found.map_err(|problem| Exception::of(problem, Class::ContainerNotFound))?;
    Ok(ContainerReports { items: vec![container_report(client, &history, &node)] })
}
