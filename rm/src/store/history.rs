//! Operators' queries, which reach what has left the scheduler's memory and never stall it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use creel_common::ids::{AppId, RequestId};
use creel_common::lifecycle::AppState;
use creel_common::names::UserName;
use creel_scheduler::{
    AppRecord, ContainerHistory, Cursor, NodeKey, NodeRecord, RequestKey, RequestView,
};
use sqlx::{QueryBuilder, Sqlite};

use super::Store;
use super::recovery::{read_checkpoint, read_containers, records};
use super::rows::{AppRow, CompletionRow, CursorRow, LaunchRow, NodeRow, RequestRow};
use super::sql::{push_in, read, read_appended, read_keyed, select};

/// The applications that one user owns, submitted for another, or administers.
#[derive(Debug)]
pub struct Scope {
    pub user: UserName,
    pub queues: Vec<String>,
}

#[derive(Debug, Default)]
pub struct AppFilter {
    pub scope: Option<Scope>,
    pub state: Option<AppState>,
    pub user: Option<UserName>,
    /// A full path, which also selects the queues below it.
    pub queue: Option<String>,
    pub name: Option<String>,
    pub kind: Option<String>,
    pub tag: Option<String>,
}

impl Store {
    pub async fn app(&self, id: AppId) -> Result<Option<(AppRecord, Cursor)>> {
        let mut query = select::<AppRow>();
        query.push("WHERE app = ").push_bind(id.number);
        Ok(self.read_apps(query).await?.pop().filter(|(record, _)| record.id == id))
    }

    pub async fn app_submitted_under(
        &self,
        user: &UserName,
        key: &str,
    ) -> Result<Option<AppRecord>> {
        let mut query = select::<AppRow>();
        query
            .push("WHERE user_name = ")
            .push_bind(user.as_str())
            .push(" AND idempotency_key = ")
            .push_bind(key);
        Ok(self.read_apps(query).await?.pop().map(|(record, _)| record))
    }

    pub async fn apps(
        &self,
        filter: &AppFilter,
        after: u32,
        limit: usize,
    ) -> Result<Vec<(AppRecord, Cursor)>> {
        let mut query = select::<AppRow>();
        query.push("WHERE app > ").push_bind(after);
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
        let push_within = |query: &mut QueryBuilder<Sqlite>, joint: &str, queue: &str| {
            query
                .push(joint)
                .push("instr(queue || '.', ")
                .push_bind(format!("{queue}."))
                .push(") = 1");
        };
        filter.queue.iter().for_each(|queue| push_within(&mut query, " AND ", queue));
        if let Some(Scope { user, queues }) = &filter.scope {
            query
                .push(" AND (")
                .push_bind(user.as_str())
                .push(" IN (user_name, json_extract(details, '$.submitted_by'))");
            queues.iter().for_each(|queue| push_within(&mut query, " OR ", queue));
            query.push(")");
        }
        if let Some(tag) = &filter.tag {
            query
                .push(" AND ")
                .push_bind(tag)
                .push(" IN (SELECT value FROM json_each(details, '$.tags'))");
        }
        query.push(" ORDER BY app LIMIT ").push_bind(limit as i64);
        self.read_apps(query).await
    }

    async fn read_apps(&self, query: QueryBuilder<Sqlite>) -> Result<Vec<(AppRecord, Cursor)>> {
        let db = &mut *self.readers.acquire().await?;
        let apps: Vec<AppRow> = read(db, query).await?;
        let numbers: Vec<u32> = apps.iter().map(|row| row.app).collect();
        let cursors: BTreeMap<u32, Cursor> = read_keyed::<CursorRow>(db, numbers)
            .await?
            .iter()
            .map(|row| (row.app, row.record()))
            .collect();
        let with_cursor = |row: AppRow| {
            let cursor = cursors.get(&row.app).copied().unwrap_or_default();
            Ok((row.record()?, cursor))
        };
        apps.into_iter().map(with_cursor).collect()
    }

    pub async fn request_key(&self, app: AppId, id: &RequestId) -> Result<Option<RequestKey>> {
        let query = sqlx::query_scalar(
            "SELECT request FROM requests WHERE app = ? AND request_id = ? ORDER BY revision DESC LIMIT 1",
        );
        Ok(query
            .bind(app.number)
            .bind(id.as_str())
            .fetch_optional(&self.readers)
            .await?
            .map(RequestKey))
    }

    /// The requests of a settled application, from `first` on.
    pub async fn settled_requests(
        &self,
        app: AppId,
        first: RequestKey,
        limit: usize,
    ) -> Result<Vec<RequestView>> {
        let db = &mut *self.readers.acquire().await?;
        let checkpoint = read_checkpoint(db, app).await?;
        let page = checkpoint.requests.iter().skip(first.0 as usize).take(limit);
        let revisions: BTreeSet<u64> =
            page.flat_map(|request| [request.defined_in, request.revision]).collect();
        let rows = read_appended(db, app, &Vec::from_iter(revisions)).await?;
        Ok(RequestView::settled(records(rows, app, RequestRow::record)?, &checkpoint)?)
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
        let mut query = QueryBuilder::new("SELECT container FROM grants WHERE app = ");
        query
            .push_bind(app.number)
            .push(" AND container > ")
            .push_bind(i64::try_from(after).unwrap_or(i64::MAX));
        if let Some(node) = node {
            query.push(" AND node = ").push_bind(node.0);
        }
        if let Some(request) = request {
            query
                .push(" AND revision IN (SELECT revision FROM requests WHERE app = ")
                .push_bind(app.number);
            query.push(" AND request_id = ").push_bind(request.as_str()).push(")");
        }
        query.push(" ORDER BY container LIMIT ").push_bind(limit as i64);
        let numbers: Vec<i64> = query.build_query_scalar().fetch_all(&self.readers).await?;
        Ok(numbers.into_iter().map(i64::cast_unsigned).collect())
    }

    /// The containers with these ascending numbers, each with its node.
    pub async fn containers(
        &self,
        app: AppId,
        numbers: &[u64],
    ) -> Result<Vec<(ContainerHistory, NodeRecord)>> {
        let mut snapshot = self.readers.begin().await?;
        let db = &mut *snapshot;
        let mut journal = read_containers(db, app, numbers, BTreeSet::new()).await?;
        let Some(first_event) = journal.grants.iter().map(|grant| grant.event).min() else {
            return Ok(Vec::new());
        };

        journal.launches = records(read_appended(db, app, numbers).await?, app, LaunchRow::record)?;

        let mut query = select::<CompletionRow>();
        query
            .push("WHERE app = ")
            .push_bind(app.number)
            .push(" AND event > ")
            .push_bind(first_event.cast_signed());
        push_in(query.push(" AND container"), numbers);
        // The scan stops as soon as every container has its completion.
        query.push(" LIMIT ").push_bind(journal.grants.len() as i64);
        journal.completions = records(read(db, query).await?, app, CompletionRow::record)?;

        let keys: Vec<u32> = journal.grants.iter().map(|grant| grant.node.0).collect();
        let nodes: BTreeMap<NodeKey, NodeRecord> =
            read_keyed(db, keys).await?.into_iter().map(NodeRow::record).collect::<Result<_>>()?;
        let with_node = |history: ContainerHistory| {
            let node = nodes
                .get(&history.container.grant.node)
                .context("a container's node is missing")?;
            Ok((history, node.clone()))
        };
        journal.container_histories()?.into_values().map(with_node).collect()
    }
}
