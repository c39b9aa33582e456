//! Operators' queries, which reach what has left the scheduler's memory and never stall it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use creel_common::ids::{AppId, RequestId};
use creel_common::lifecycle::AppState;
use creel_common::names::UserName;
use creel_common::time::Timestamp;
use creel_scheduler::{
    AppRecord, ContainerHistory, Cursor, GrantRecord, NodeKey, NodeRecord, RequestKey, RequestView,
    is_within,
};

use super::Store;
use super::bundles::{Search, read_at, search};
use super::database::{Db, Statement};
use super::lines::{completed_container, completion_clue, node_clue, request_clue};
use super::recovery::{ascending, read_checkpoint, read_progress, records};
use super::requests::{StoredRequest, with_parts};
use super::rows::{AppRow, CursorRow, LaunchRow, NodeRow};
use super::tables::{read_appended, read_keyed, select};

/// The applications that one user owns, submitted for another, or administers.
#[derive(Debug, Clone)]
pub struct Scope {
    pub user: UserName,
    pub queues: Vec<String>,
    /// Those whose applications it sees if it submitted them. `None` is anyone.
    pub acts_for: Option<Vec<UserName>>,
}

impl Scope {
    pub fn administers(&self, queue: &str) -> bool {
        self.queues.iter().any(|administered| is_within(queue, administered))
    }

    pub fn covers_app(&self, app: &AppRecord) -> bool {
        self.covers(&app.user, app.submitted_by.as_ref(), &app.queue)
    }

    pub fn covers(&self, owner: &UserName, gateway: Option<&UserName>, queue: &str) -> bool {
        let may_act = || self.acts_for.as_ref().is_none_or(|users| users.contains(owner));
        self.user == *owner || gateway == Some(&self.user) && may_act() || self.administers(queue)
    }
}

/// How many stored applications are alike in these ways.
pub struct AppCount {
    pub state: AppState,
    pub kind: Option<String>,
    pub has_final_status: bool,
    pub count: u64,
}

#[derive(Debug, Clone, Default)]
pub struct AppFilter {
    pub scope: Option<Scope>,
    pub state: Option<AppState>,
    pub user: Option<UserName>,
    /// A full path, which also selects the queues below it.
    pub queue: Option<String>,
    pub name: Option<String>,
    pub kind: Option<String>,
    pub tag: Option<String>,
    pub search: Option<String>,
    pub is_active: Option<bool>,
    /// Selects those that had not ended by then.
    pub outlasted: Option<Timestamp>,
    pub is_newest_first: bool,
}

impl Store {
    pub async fn app(&self, id: AppId) -> Result<Option<(AppRecord, Cursor)>> {
        Ok(self.app_at(id.number).await?.filter(|(record, _)| record.id == id))
    }

    async fn app_at(&self, number: u32) -> Result<Option<(AppRecord, Cursor)>> {
        let mut query = select::<AppRow>(self.dialect());
        query.push_with("WHERE app = ?", number);
        Ok(self.read_apps(query).await?.pop())
    }

    /// The application that has this number, and whether retention may have removed one that did.
    pub async fn app_numbered(&self, number: u32) -> Result<(Option<AppRecord>, bool)> {
        let found = self.app_at(number).await?.map(|(record, _)| record);
        let removed: u32 = self.of_cluster("last_removed_app").await?;
        Ok((found, number <= removed))
    }

    pub async fn app_counts(&self, scope: Option<&Scope>) -> Result<Vec<AppCount>> {
        let status = self.dialect().text_field("details", "final_status");
        let each = format!(
            "FROM (SELECT state, kind, CASE WHEN state = 'failed' THEN {status} END AS status FROM apps \
             WHERE app > 0"
        );
        let mut query = self.dialect().select("state, kind, status, count(*)", each);
        scope.inspect(|scope| self.push_scope(&mut query, scope));
        query.push(") AS each_app GROUP BY state, kind, status");
        let rows = self.reader().await?.all(query).await?;
        let counted = |(state, kind, status, count): (String, _, Option<String>, _)| {
            Ok(AppCount { state: state.parse()?, kind, has_final_status: status.is_some(), count })
        };
        rows.into_iter().map(counted).collect()
    }

    pub async fn app_submitted_under(
        &self,
        user: &UserName,
        key: &str,
    ) -> Result<Option<AppRecord>> {
        let mut query = select::<AppRow>(self.dialect());
        query.push("WHERE user_name = ").push_bind(user.as_str());
        query.push(" AND idempotency_key = ").push_bind(key);
        Ok(self.read_apps(query).await?.pop().map(|(record, _)| record))
    }

    /// `after` is 0 for the first of them, in either order.
    pub async fn apps(
        &self,
        filter: &AppFilter,
        after: u32,
        limit: usize,
    ) -> Result<Vec<(AppRecord, Cursor)>> {
        let mut query = select::<AppRow>(self.dialect());
        let dialect = self.dialect();
        let is_before = filter.is_newest_first && after > 0;
        query.push(if is_before { "WHERE app < " } else { "WHERE app > " }).push_bind(after);
        query.push(match filter.is_active {
            Some(true) => " AND settled = 0 AND state IN ('accepted', 'running')",
            Some(false) => " AND state NOT IN ('accepted', 'running')",
            None => "",
        });
        if let Some(time) = filter.outlasted {
            query.push_with(" AND (finished_at IS NULL OR finished_at > ?)", time.0.cast_signed());
        }
        if let Some(text) = &filter.search {
            let number = text.rsplit('_').next().and_then(|digits| digits.parse::<u32>().ok());
            query.push(" AND (app = ").push_bind(number.unwrap_or(0));
            let found =
                dialect.position("lower(name || ' ' || user_name || ' ' || queue)", "lower(?)");
            query.push(" OR ").push_with(found, &**text).push(" > 0)");
        }
        for (column, value) in [
            ("state", filter.state.map(AppState::as_str)),
            ("user_name", filter.user.as_ref().map(UserName::as_str)),
            ("name", filter.name.as_deref()),
            ("kind", filter.kind.as_deref()),
        ] {
            if let Some(value) = value {
                query.push(format_args!(" AND {column} = ")).push_bind(value);
            }
        }
        filter.queue.iter().for_each(|queue| self.push_within(&mut query, " AND ", queue));
        filter.scope.iter().for_each(|scope| self.push_scope(&mut query, scope));
        if let Some(tag) = &filter.tag {
            let tags = dialect.texts_in_field("details", "tags");
            query.push_with(format!(" AND ? IN ({tags})"), &**tag);
        }
        query.push(if filter.is_newest_first { " ORDER BY app DESC" } else { " ORDER BY app" });
        query.push(" LIMIT ").push_bind(limit as i64);
        self.read_apps(query).await
    }

    fn push_within(&self, query: &mut Statement, joint: &str, queue: &str) {
        let found = self.dialect().position("queue || '.'", "?");
        query.push(joint).push_with(found, format!("{queue}.")).push(" = 1");
    }

    /// Selects what [`Scope::covers`].
    fn push_scope(&self, query: &mut Statement, Scope { user, queues, acts_for }: &Scope) {
        let gateway = self.dialect().text_field("details", "submitted_by");
        query.push_with(" AND (user_name = ?", user.as_str());
        query.push_with(format!(" OR {gateway} = ?"), user.as_str());
        if let Some(owners) = acts_for {
            query.push(" AND user_name IN (''");
            owners.iter().for_each(|owner| _ = query.push(", ").push_bind(owner.as_str()));
            query.push(")");
        }
        queues.iter().for_each(|queue| self.push_within(query, " OR ", queue));
        query.push(")");
    }

    async fn read_apps(&self, query: Statement) -> Result<Vec<(AppRecord, Cursor)>> {
        let db = &mut self.reader().await?;
        let apps: Vec<AppRow> = db.all(query).await?;
        let numbers: Vec<u32> = apps.iter().map(|row| row.app).collect();
        let cursors: Vec<CursorRow> = read_keyed(db, numbers).await?;
        let cursors = BTreeMap::from_iter(cursors.iter().map(|row| (row.app, row.record())));
        let with_cursor = |row: AppRow| {
            let cursor = cursors.get(&row.app).copied().unwrap_or_default();
            Ok((row.record()?, cursor))
        };
        apps.into_iter().map(with_cursor).collect()
    }

    pub async fn request_key(&self, app: AppId, id: &RequestId) -> Result<Option<RequestKey>> {
        let db = &mut self.reader().await?;
        Ok(revisions_of(db, app, id).await?.last().map(|request| request.record.key))
    }

    /// The requests of a settled application, from `first` on.
    pub async fn settled_requests(
        &self,
        app: AppId,
        first: RequestKey,
        limit: usize,
    ) -> Result<Vec<RequestView>> {
        let db = &mut self.reader().await?;
        let checkpoint = read_checkpoint(db, app).await?;
        let page = checkpoint.requests.iter().skip(first.0 as usize).take(limit);
        let revisions = ascending(page.flat_map(|request| [request.defined_in, request.revision]));
        let requests = read_at(db, app, &revisions).await?;
        Ok(RequestView::settled(with_parts(db, app, requests).await?, &checkpoint)?)
    }

    /// The numbers above `after` of an application's containers, live or not.
    pub async fn container_numbers(
        &self,
        app: AppId,
        request: Option<&RequestId>,
        node: Option<NodeKey>,
        after: u64,
        limit: usize,
    ) -> Result<Vec<u64>> {
        let db = &mut self.database.snapshot().await?;
        let revisions: Option<BTreeSet<u64>> = match request {
            Some(id) => {
                Some(revisions_of(db, app, id).await?.iter().map(|it| it.record.revision).collect())
            }
            None => None,
        };
        let is_wanted = |grant: &GrantRecord| {
            node.is_none_or(|node| grant.node == node)
                && revisions.as_ref().is_none_or(|wanted| wanted.contains(&grant.revision))
        };
        let clue = node.map(node_clue);
        let on_node = Search { after, clue: clue.as_deref(), limit, ..Search::ALL };
        Ok(search(db, app, on_node, is_wanted).await?.iter().map(|grant| grant.id.number).collect())
    }

    /// The containers with these ascending numbers, each with its node.
    pub async fn containers(
        &self,
        app: AppId,
        numbers: &[u64],
    ) -> Result<Vec<(ContainerHistory, NodeRecord)>> {
        let db = &mut self.database.snapshot().await?;
        let grants: Vec<GrantRecord> = read_at(db, app, numbers).await?;
        let Some(after) = grants.iter().map(|grant| grant.event).min() else {
            return Ok(Vec::new());
        };
        let mut journal = read_progress(db, app, numbers).await?;
        let requests =
            read_at(db, app, &ascending(grants.iter().map(|grant| grant.revision))).await?;
        journal.requests = with_parts(db, app, requests).await?;
        journal.launches = records(read_appended(db, app, numbers).await?, app, LaunchRow::record)?;

        let clue = (numbers.len() == 1).then(|| completion_clue(numbers[0]));
        // A line that is damaged passes, and is then refused.
        let sieve = &|line: &str| {
            completed_container(line).is_none_or(|number| numbers.binary_search(&number).is_ok())
        };
        // The search stops as soon as every container has its completion.
        let later = Search { after, clue: clue.as_deref(), sieve, limit: grants.len() };
        journal.completions = search(db, app, later, |_| true).await?;
        journal.grants = grants;

        let keys: Vec<u32> = journal.grants.iter().map(|grant| grant.node.0).collect();
        let nodes: BTreeMap<NodeKey, NodeRecord> =
            read_keyed(db, keys).await?.into_iter().map(NodeRow::record).collect::<Result<_>>()?;
        let with_node = |history: ContainerHistory| {
            let node = nodes.get(&history.container.grant.node).cloned();
            Ok((history, node.context("a container's node is missing")?))
        };
        journal.take_container_histories()?.into_iter().map(with_node).collect()
    }
}

async fn revisions_of(
    db: &mut Db<'_>,
    app: AppId,
    id: &RequestId,
) -> Result<Vec<StoredRequest<'static>>> {
    let clue = request_clue(id);
    let is_wanted = |request: &StoredRequest| request.record.id == *id;
    search(db, app, Search { clue: Some(&clue), ..Search::ALL }, is_wanted).await
}
