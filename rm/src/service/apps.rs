//! Submitting, reading, changing and ending applications.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use creel_common::credentials::fingerprint;
use creel_common::ids::{AppId, AttemptId};
use creel_common::lifecycle::AppState;
use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::time::Span;
use creel_common::wire::{App, AppChange, AppsQuery, FinishCall, Page, Submission, Submitted};
use creel_scheduler::{
    Actor, AppRecord, AppView, Change, Cursor, Idempotency, MasterPolicy, NewApp, Usage,
};

use super::access::{AppManager, AppMaster, AppReader, Reader, Standing, Submitter};
use super::paging::Paging;
use super::{Service, present, store_failed, to_completion};
use crate::store::AppFilter;

const MAX_NAME_CHARS: usize = 256;
const DEFAULT_ATTEMPTS: u32 = 2;
const MOST_ATTEMPTS: u32 = 10_000;
const SHORTEST_ATTEMPT_WINDOW: Span = Span::from_millis(500);
const MAX_TAGS: usize = 64;
const MAX_DIAGNOSTICS_BYTES: usize = 64 << 10;

impl Service {
    pub async fn submit(
        self: &Arc<Self>,
        submitter: Submitter,
        submission: Submission,
        key: Option<String>,
    ) -> Result<Submitted, Problem> {
        check_submission(&submission)?;
        let (owner, submitted_by) =
            self.owner_for(submitter, submission.on_behalf_of.clone()).await?;
        let weight = submission.weight.unwrap_or_default();
        let idempotency = key.map(|key| {
            let submitted = serde_json::to_vec(&submission).unwrap_or_default();
            Idempotency { key, fingerprint: fingerprint(&submitted) }
        });
        let policy = MasterPolicy {
            max_attempts: submission.max_attempts.unwrap_or(DEFAULT_ATTEMPTS),
            attempt_window: submission.attempt_window,
            keep_containers: submission.keep_containers.unwrap_or(false),
        };
        let Submission {
            name,
            queue,
            r#type: kind,
            priority,
            tags,
            am,
            start_deadline,
            max_lifetime,
            ..
        } = submission;
        let (priority, master) = (priority.unwrap_or(0), am.map(|am| (am.into(), policy)));
        let new = NewApp {
            name,
            owner,
            submitted_by,
            queue,
            weight,
            kind,
            priority,
            tags,
            idempotency,
            master,
            start_deadline,
            max_lifetime,
        };
        let service = self.clone();
        let record = to_completion(async move { service.submit_once(new).await }).await?;
        Ok(Submitted {
            token: self.tokens.for_app(AttemptId { app: record.id, attempt: 1 }),
            id: record.id,
            state: AppState::Accepted,
            name: record.name,
            user: record.user,
            submitted_by: record.submitted_by,
            queue: record.queue,
            warnings: record.submission_warnings,
        })
    }

    /// Whose the application is, and the gateway, if it is submitted for someone else.
    async fn owner_for(
        &self,
        submitter: Submitter,
        on_behalf_of: Option<UserName>,
    ) -> Result<(Actor, Option<UserName>), Problem> {
        let Some(other) = on_behalf_of.filter(|other| *other != submitter.user) else {
            return Ok((self.actor(submitter.user, submitter.is_admin).await, None));
        };
        let owner = self.actor(other, false).await;
        if !owner.identity.is_in(&submitter.may_act_for) {
            let detail = format!(
                "this token may not act for {}; that takes one issued with `may_act_for`",
                owner.identity.user
            );
            return Err(Problem::new(Code::Forbidden, detail).at("on_behalf_of"));
        }
        Ok((owner, Some(submitter.user)))
    }

    async fn submit_once(&self, new: NewApp) -> Result<AppRecord, Problem> {
        let Some(idempotency) = &new.idempotency else {
            return self.call(|scheduler, now| scheduler.on_submit(new, now)).await?;
        };
        let mut hasher = DefaultHasher::new();
        let user = &new.owner.identity.user;
        (user, &idempotency.key).hash(&mut hasher);
        let _alone = self.submission_locks[hasher.finish() as usize % self.submission_locks.len()]
            .lock()
            .await;
        match self.store.app_submitted_under(user, &idempotency.key).await.map_err(store_failed)? {
            None => self.call(|scheduler, now| scheduler.on_submit(new, now)).await?,
            Some(earlier) if earlier.idempotency == new.idempotency => Ok(earlier),
            Some(earlier) => {
                let detail = format!(
                    "this key was used for a different submission, {}; use a new key",
                    earlier.id
                );
                Err(Problem::new(Code::IdempotencyKeyReused, detail).at("Idempotency-Key"))
            }
        }
    }

    pub async fn app(&self, reader: AppReader) -> Result<App, Problem> {
        self.present_app(reader.app).await
    }

    pub async fn change(
        &self,
        AppManager { app, standing }: AppManager,
        AppChange { weight, priority, queue }: AppChange,
    ) -> Result<App, Problem> {
        let actor = match standing {
            Standing::Admin(user) => self.actor(user, true).await,
            Standing::Owner(user) | Standing::QueueAdmin(user) => self.actor(user, false).await,
            Standing::Master(_) => {
                let detail = "this takes the token of the application's owner or an admin; a master gives its weight as it registers";
                return Err(Problem::new(Code::Forbidden, detail));
            }
        };
        let owner = self.actor(self.stored_app(app).await?.record.user, false).await.identity;
        let (change, by) = (Change { weight, priority, queue }, actor.identity.user.clone());

        match self
            .call(move |scheduler, now| scheduler.on_change(app, change, &actor, owner, now))
            .await?
        {
            Err(problem) if problem.code == Code::AppEnded => return Err(self.ended(app).await),
            result => result?,
        }
        let changed = self.present_app(app).await?;
        tracing::info!(%app, %by, queue = %changed.queue, weight = %changed.weight, priority = changed.priority, "application changed");
        Ok(changed)
    }

    pub async fn kill(&self, AppManager { app, standing }: AppManager) -> Result<App, Problem> {
        let (actor, attempt) = match standing {
            Standing::Admin(user) | Standing::Owner(user) | Standing::QueueAdmin(user) => {
                (user.to_string(), None)
            }
            Standing::Master(attempt) => ("its own master".to_owned(), Some(attempt)),
        };
        self.call(move |scheduler, now| {
            scheduler.check_attempt(app, attempt).map(|()| scheduler.on_kill(app, &actor, now))
        })
        .await??;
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
        self.call(move |scheduler, now| {
            scheduler
                .check_attempt(app, attempt)
                .map(|()| scheduler.on_finish(app, status, diagnostics, now))
        })
        .await??;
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
        let queue = match query.queue {
            // A queue that is no longer configured can still be in the history, under its path.
            Some(name) => Some(
                self.call(move |scheduler, _| scheduler.queue_path(&name).unwrap_or(name)).await?,
            ),
            None => None,
        };

        let filter = AppFilter {
            scope,
            state: query.state,
            user: query.user,
            queue,
            name: query.name,
            kind: query.r#type,
            tag: query.tag,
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
            return Err(Problem::new(
                Code::Forbidden,
                "a user's token lists only the applications that the user may manage",
            )
            .at("user"));
        }
        let views = self.call(|scheduler, now| {
            // The stored record is what matched the filter, so only the live figures are added.
            let view = |(record, cursor): (AppRecord, Cursor)| match scheduler.app(record.id, now) {
                Some(live) => AppView { record, ..live },
                None => settled_view(record, cursor),
            };
            stored.into_iter().map(view).collect()
        });
        Ok(paging.page(views.await?, |view: &AppView| view.record.id.number, present::app))
    }

    async fn present_app(&self, id: AppId) -> Result<App, Problem> {
        match self.call(move |scheduler, now| scheduler.app(id, now)).await? {
            Some(view) => Ok(present::app(view)),
            None => self.stored_app(id).await.map(present::app),
        }
    }

    pub(super) async fn stored_app(&self, id: AppId) -> Result<AppView, Problem> {
        let stored = self.store.app(id).await.map_err(store_failed)?;
        let (record, cursor) =
            stored.ok_or_else(|| Problem::not_found(format_args!("application {id}")))?;
        Ok(settled_view(record, cursor))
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

fn settled_view(record: AppRecord, cursor: Cursor) -> AppView {
    AppView {
        weight: record.weight,
        record,
        cursor,
        usage: Usage::default(),
        master_container: None,
        warnings: Vec::new(),
    }
}

fn check_submission(submission: &Submission) -> Result<(), Problem> {
    let Submission {
        am,
        max_attempts,
        attempt_window,
        keep_containers,
        start_deadline,
        max_lifetime,
        ..
    } = submission;
    if max_attempts.is_some_and(|most| !(1..=MOST_ATTEMPTS).contains(&most)) {
        return Err(Problem::invalid(
            "max_attempts",
            format!("max_attempts must be from 1 to {MOST_ATTEMPTS}"),
        ));
    }
    for (field, span) in [("start_deadline", start_deadline), ("max_lifetime", max_lifetime)] {
        if *span == Some(Span::ZERO) {
            return Err(Problem::invalid(
                field,
                format!("{field} must be above 0; leave it out for no limit"),
            ));
        }
    }
    if attempt_window.is_some_and(|window| window < SHORTEST_ATTEMPT_WINDOW) {
        let detail = format!(
            "attempt_window must be at least {SHORTEST_ATTEMPT_WINDOW}, or a broken master would be started for ever"
        );
        return Err(Problem::invalid("attempt_window", detail));
    }
    let about_attempts = [
        ("max_attempts", *max_attempts > Some(1)),
        ("attempt_window", attempt_window.is_some()),
        ("keep_containers", *keep_containers == Some(true)),
    ];
    if let Some((field, _)) = about_attempts.into_iter().find(|(_, is_set)| *is_set && am.is_none())
    {
        return Err(Problem::invalid(
            field,
            format!("{field} needs `am`: only a master that Creel starts can be started again"),
        ));
    }
    Problem::check_limit("tags", submission.tags.len(), MAX_TAGS, "tags")?;
    let named = [("name".to_owned(), &submission.name)]
        .into_iter()
        .chain(submission.r#type.iter().map(|kind| ("type".to_owned(), kind)));
    let tags = submission.tags.iter().enumerate().map(|(at, tag)| (format!("tags[{at}]"), tag));
    for (field, text) in named.chain(tags) {
        Problem::check_limit(&field, text.chars().count(), MAX_NAME_CHARS, "characters")?;
        if text.trim().is_empty() || text.contains('\0') {
            return Err(Problem::invalid(
                &field,
                format!("{field} must have some text, and no NUL"),
            ));
        }
    }
    Ok(())
}
