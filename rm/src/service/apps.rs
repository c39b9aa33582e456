//! Reading, changing and ending applications.

use creel_common::ids::AppId;
use creel_common::lifecycle::Action;
use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::ResourceRequest;
use creel_common::time::Timestamp;
use creel_common::wire::{App, AppChange, AppsQuery, FinishCall, Page};
use creel_common::yarn::PORT_LABEL;
use creel_scheduler::{
    AppRecord, AppView, AuditRecord, Change, Cursor, RequestKey, State, Usage, input,
};

use super::access::{AppManager, AppMaster, AppReader, ManagerRole, Reader};
use super::audit::as_given;
use super::paging::Paging;
use super::{Service, present, store_failed};
use crate::store::{AppCount, AppFilter};

const MAX_DIAGNOSTICS_BYTES: usize = 64 << 10;
const WAITING_REQUESTS_SHOWN: usize = 100;

/// An application, with what YARN's reports say of it beyond its view.
pub struct AppDetail {
    pub view: AppView,
    pub waiting: Vec<WaitingRequest>,
}

pub struct WaitingRequest {
    pub key: RequestKey,
    pub request: ResourceRequest,
    pub outstanding: u64,
}

impl Service {
    pub async fn app(&self, reader: AppReader) -> Result<App, Problem> {
        self.present_app(reader.app).await
    }

    pub async fn change(&self, manager: AppManager, change: AppChange) -> Result<App, Problem> {
        let audit = AuditRecord::new(manager.name(), Action::AppChanged, manager.app)
            .with(as_given(&change));
        let AppManager { app, role } = manager;
        let AppChange { weight, priority, queue, max_lifetime } = change;
        let actor = match role {
            ManagerRole::Admin(user) => self.actor(user, true).await,
            ManagerRole::Owner(user) | ManagerRole::QueueAdmin(user) => {
                self.actor(user, false).await
            }
            ManagerRole::Master(_) => {
                let detail = "this takes the token of the application's owner or an admin; a master gives its weight as it registers";
                return Err(Problem::new(Code::Forbidden, detail));
            }
        };
        let owner = self.actor(self.stored_app(app).await?.record.user, false).await.identity;
        let change = Change { weight, priority, queue, max_lifetime };
        let by = actor.identity.user.clone();

        let input = input::ChangeApp { app, change, actor, owner };
        match self.audited(audit, |it| it.apply(input)).await {
            Err(problem) if problem.code == Code::AppEnded => return Err(self.ended(app).await),
            result => result?,
        }
        let changed = self.present_app(app).await?;
        tracing::info!(%app, %by, queue = %changed.queue, weight = %changed.weight, priority = changed.priority, "application changed");
        Ok(changed)
    }

    /// The highest priority that its owner may give it.
    pub async fn max_priority(&self, manager: &AppManager) -> Result<Option<i32>, Problem> {
        let app = manager.app;
        self.read(move |scheduler, _| scheduler.max_priority_of(app)).await
    }

    pub async fn fail_attempt(&self, manager: AppManager, attempt: u32) -> Result<(), Problem> {
        let (app, by) = (manager.app, manager.name());
        let audit = AuditRecord::new(&by, Action::AttemptFailed, app)
            .with(format_args!("attempt {attempt}"));
        self.audited(audit, move |it| it.apply(input::FailAttempt { app, attempt, by })).await
    }

    pub async fn kill(&self, manager: AppManager, why: &str) -> Result<App, Problem> {
        let why = &why[..why.floor_char_boundary(MAX_DIAGNOSTICS_BYTES)];
        let audit = AuditRecord::new(manager.name(), Action::AppKilled, manager.app).with(why);
        let (app, attempt) = (manager.app, manager.attempt());
        let who = if attempt.is_some() { "its own master".to_owned() } else { manager.name() };
        let by = if why.is_empty() { who } else { format!("{who}: {why}") };
        self.write(move |scheduler| {
            scheduler.check_attempt(app, attempt)?;
            if scheduler.progress(app).is_ok() {
                scheduler.apply(input::Audit { entry: audit })?;
            }
            scheduler.apply(input::Kill { app, by })
        })
        .await?;
        self.present_app(app).await
    }

    /// Repeating it is no error, but finishing an application that ended in another way is.
    pub async fn finish(
        &self,
        AppMaster { app, attempt }: AppMaster,
        FinishCall { status, diagnostics }: FinishCall,
    ) -> Result<App, Problem> {
        let mut diagnostics = diagnostics.unwrap_or_default();
        // A master that is failing should not fail to say so because its stack trace is long.
        diagnostics.truncate(diagnostics.floor_char_boundary(MAX_DIAGNOSTICS_BYTES));
        self.write(move |scheduler| {
            scheduler.check_attempt(app, attempt)?;
            scheduler.apply(input::Finish { app, status, diagnostics })
        })
        .await?;
        let finished = self.present_app(app).await?;
        if finished.final_status == Some(status) {
            Ok(finished)
        } else {
            Err(self.ended(app).await)
        }
    }

    pub async fn apps(&self, reader: Reader, query: AppsQuery) -> Result<Page<App>, Problem> {
        let paging = Paging::<u32>::new(query.limit, query.after)?;
        let scope = self.scope(&reader).await;
        let queue = self.queue_in_history(query.queue).await?;
        let filter = AppFilter {
            outlasted: None,
            scope,
            state: query.state,
            user: query.user,
            queue,
            name: query.name,
            kind: query.r#type,
            tag: query.tag,
            search: query.search.map(|text| text.trim().to_owned()),
            is_active: query.active,
            is_newest_first: query.newest_first.unwrap_or(false),
        };
        let stored =
            self.store.apps(&filter, paging.after, paging.wanted()).await.map_err(store_failed)?;
        // An empty list would say that the other user has no applications.
        if let (Some(scope), Some(other)) = (&filter.scope, &filter.user)
            && scope.user != *other
            && scope.queues.is_empty()
            && stored.is_empty()
            && paging.after == 0
        {
            let detail = "a user's token lists only the applications that the user may manage";
            return Err(Problem::new(Code::Forbidden, detail).at("user"));
        }
        let views = self
            .ask(move |it, now| stored.iter().map(|app| with_live_usage(it, app, now)).collect());
        Ok(paging.page(views.await?, |view: &AppView| view.record.id.number, present::app))
    }

    /// A queue that is no longer configured can still be in the history, under its path.
    pub(super) async fn queue_in_history(
        &self,
        name: Option<String>,
    ) -> Result<Option<String>, Problem> {
        let Some(name) = name else { return Ok(None) };
        self.read(move |scheduler, _| Some(scheduler.queue_path(&name).unwrap_or(name))).await
    }

    /// The records that the reader could list. `filter`'s own scope counts for nothing.
    pub async fn app_records(
        &self,
        reader: &Reader,
        filter: AppFilter,
        after: u32,
        limit: usize,
    ) -> Result<Vec<(AppRecord, Cursor)>, Problem> {
        let filter = AppFilter { scope: self.scope(reader).await, ..filter };
        self.store.apps(&filter, after, limit).await.map_err(store_failed)
    }

    pub async fn app_record(&self, reader: AppReader) -> Result<(AppRecord, Cursor), Problem> {
        self.stored_app(reader.app).await.map(|view| (view.record, view.cursor))
    }

    /// The records of other users' active applications whose pages may be on `port`, and the
    /// addresses of the nodes that listen on it. They are for the proxy's checks, and are never shown.
    pub async fn claims_on_port(
        &self,
        owner: UserName,
        port: u16,
    ) -> Result<(Vec<AppRecord>, Vec<String>), Problem> {
        self.read(move |scheduler, _| {
            let number = port.to_string();
            let names_it = |url: &String| url.contains(&number);
            let apps = scheduler.apps_with_pages();
            let apps = apps.filter(|it| it.user != owner && it.tracking_url.iter().any(names_it));
            let nodes = scheduler.node_descriptions();
            let nodes =
                nodes.filter(|it| it.port == port || it.labels.named(PORT_LABEL) == Some(&number));
            (apps.cloned().collect(), nodes.map(|it| it.address.to_string()).collect())
        })
        .await
    }

    pub async fn in_detail(
        &self,
        stored: Vec<(AppRecord, Cursor)>,
    ) -> Result<Vec<AppDetail>, Problem> {
        self.ask(move |scheduler, now| {
            let detail = |app: &(AppRecord, Cursor)| {
                let waiting = scheduler.waiting_requests(app.0.id).take(WAITING_REQUESTS_SHOWN);
                let waiting = waiting.map(|(key, request, outstanding)| WaitingRequest {
                    key,
                    request: request.clone(),
                    outstanding,
                });
                AppDetail { waiting: waiting.collect(), view: with_live_usage(scheduler, app, now) }
            };
            stored.iter().map(detail).collect()
        })
        .await
    }

    /// Of those that the reader could list.
    pub async fn app_counts(&self, reader: &Reader) -> Result<Vec<AppCount>, Problem> {
        self.store.app_counts(self.scope(reader).await.as_ref()).await.map_err(store_failed)
    }

    async fn present_app(&self, id: AppId) -> Result<App, Problem> {
        match self.ask(move |scheduler, now| scheduler.app(id, now)).await? {
            Some(view) => Ok(present::app(view)),
            None => self.stored_app(id).await.map(present::app),
        }
    }

    pub(super) async fn stored_app(&self, id: AppId) -> Result<AppView, Problem> {
        let mut stored = self.store.app(id).await.map_err(store_failed)?;
        if stored.is_none() {
            if self.read(move |scheduler, _| scheduler.may_learn_of_app(id)).await? {
                return Err(super::containers::not_yet_restored(id));
            }
            // A node may have brought it meanwhile.
            stored = self.store.app(id).await.map_err(store_failed)?;
        }
        let (record, cursor) =
            stored.ok_or_else(|| Problem::not_found(format_args!("application {id}")))?;
        Ok(view_of_stored(record, cursor))
    }

    /// Tells the master of an application that has ended how it ended.
    pub(super) async fn ended(&self, id: AppId) -> Problem {
        match self.stored_app(id).await {
            Ok(AppView { record: AppRecord { state, diagnostics, .. }, .. }) => {
                let cause =
                    if diagnostics.is_empty() { String::new() } else { format!(": {diagnostics}") };
                Problem::new(Code::AppEnded, format!("{id} has ended, as {state}{cause}"))
            }
            Err(problem) => problem,
        }
    }
}

/// The stored record is what matched a filter, so only the live figures are added.
pub(super) fn with_live_usage(
    scheduler: &State,
    (record, cursor): &(AppRecord, Cursor),
    now: Timestamp,
) -> AppView {
    match scheduler.app(record.id, now) {
        Some(live) => AppView { record: record.clone(), ..live },
        None => view_of_stored(record.clone(), *cursor),
    }
}

fn view_of_stored(record: AppRecord, cursor: Cursor) -> AppView {
    AppView {
        weight: record.weight,
        tally: record.tally.clone(),
        holdings: Default::default(),
        record,
        cursor,
        usage: Usage::default(),
        master_container: None,
        warnings: Vec::new(),
    }
}
