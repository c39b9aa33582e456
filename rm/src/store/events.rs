//! The cluster's stream of events. `0008_schema.sql` has its shape.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use creel_common::ids::AppId;
use creel_common::lifecycle::EventType;
use creel_common::time::Timestamp;
use creel_common::wire::EventFacts;
use creel_scheduler::{
    ClusterEventRecord, CompletionRecord, GrantRecord, Journal, NodeKey, Subject,
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::Store;
use super::bundles::{Search, read_at, search};
use super::database::Db;
use super::documents::{from_json, to_json};
use super::recovery::ascending;
use super::requests::StoredRequest;
use super::tables::{Kind, row, select, write};

/// Reading any event of a run means reading those before it.
const LONGEST_RUN: u64 = 1000;
const ROWS_READ_AT_ONCE: i64 = 256;

/// An event's place in the stream. The epoch tells it from one that a restore has forgotten.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Position {
    pub epoch: u32,
    pub number: u64,
}

/// Some of one application's grants or completions: the first one's key, and how many.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Run(u32, u64, u64, u64);

#[derive(Debug, Serialize, Deserialize)]
pub enum Entry {
    #[serde(rename = "e")]
    One(EventType, Box<EventFacts>),
    #[serde(rename = "g")]
    Grants(Run),
    #[serde(rename = "c")]
    Completions(Run),
}

impl Run {
    fn app(self) -> AppId {
        AppId { number: self.0, cluster_timestamp: self.1 }
    }
}

impl Entry {
    pub fn events(&self) -> u64 {
        match self {
            Self::One(..) => 1,
            Self::Grants(run) | Self::Completions(run) => run.3,
        }
    }

    pub fn kind(&self) -> EventType {
        match self {
            Self::One(kind, _) => *kind,
            Self::Grants(_) => EventType::ContainerGranted,
            Self::Completions(_) => EventType::ContainerCompleted,
        }
    }

    pub fn app(&self) -> Option<AppId> {
        match self {
            Self::One(_, facts) => facts.app_id,
            Self::Grants(run) | Self::Completions(run) => Some(run.app()),
        }
    }
}

impl From<&ClusterEventRecord> for Entry {
    fn from(cluster_event: &ClusterEventRecord) -> Self {
        let ClusterEventRecord { kind, subject, detail } = cluster_event.clone();
        let base =
            EventFacts { detail: Some(detail).filter(|it| !it.is_empty()), ..Default::default() };
        let facts = match subject {
            Subject::Cluster => base,
            Subject::Node { name, rack, state } => EventFacts {
                node: Some(name),
                rack: Some(rack),
                state: Some(state.to_string()),
                ..base
            },
            Subject::App { id, name, user, queue, state } => EventFacts {
                app_id: Some(id),
                name: Some(name),
                user: Some(user),
                queue: Some(queue),
                state: Some(state.to_string()),
                ..base
            },
        };
        Self::One(kind, Box::new(facts))
    }
}

/// The events of one commit.
pub struct Batch {
    /// That of the event before its first, but for the epoch.
    pub before: Position,
    pub at: Timestamp,
    pub entries: Vec<Entry>,
}

/// An event of a container, whose node has yet to be named.
pub type Unnamed = (EventFacts, Option<NodeKey>);

row!(EventRow in "events", Kind::Appended { chunk_rows: 1 }, {
    last: i64,
    epoch: u32,
    at: i64,
    entries: String,
});

fn runs(keys: impl Iterator<Item = (AppId, u64)>) -> Vec<Run> {
    let (mut open, mut full) = (BTreeMap::<u32, Run>::new(), Vec::new());
    for (app, key) in keys {
        let new = Run(app.number, app.cluster_timestamp, key, 0);
        let run = open.entry(app.number).or_insert(new);
        if run.3 == LONGEST_RUN {
            full.push(std::mem::replace(run, new));
        }
        run.3 += 1;
    }
    full.extend(open.into_values());
    full
}

/// Returns the number of the last event, where `last` was that before.
pub(super) async fn append(
    db: &mut Db<'_>,
    journal: &Journal,
    Position { epoch, number: last }: Position,
    at: Timestamp,
) -> Result<u64> {
    // Within a commit, an application begins before its containers do, and ends after them.
    let cluster_events = |is_end: bool| {
        let all = journal.cluster_events.iter();
        all.filter(move |it| (it.kind == EventType::AppEnded) == is_end).map(Entry::from)
    };
    let grants = runs(journal.grants.iter().map(|it| (it.id.app, it.id.number)));
    let completions = runs(journal.completions.iter().map(|it| (it.container.app, it.event)));
    let entries: Vec<Entry> = cluster_events(false)
        .chain(grants.into_iter().map(Entry::Grants))
        .chain(completions.into_iter().map(Entry::Completions))
        .chain(cluster_events(true))
        .collect();
    let last = last + entries.iter().map(Entry::events).sum::<u64>();
    if !entries.is_empty() {
        let (last, at, entries) = (last.cast_signed(), at.0.cast_signed(), to_json(&entries));
        write(db, [EventRow { last, epoch, at, entries }].into_iter()).await?;
    }
    Ok(last)
}

pub(super) async fn last_position(db: &mut Db<'_>) -> Result<Position> {
    let query = db.dialect().select("last, epoch", "FROM events ORDER BY last DESC LIMIT 1");
    let (number, epoch) = db.all(query).await?.pop().unwrap_or_default();
    Ok(Position { epoch, number })
}

impl Store {
    /// It follows the last event that is stored.
    pub fn watch_events(&self) -> watch::Receiver<Position> {
        self.last_event.subscribe()
    }

    /// Some commits, from the one that has the event with this number, or else the oldest after it.
    pub async fn event_batches(&self, number: u64) -> Result<Vec<Batch>> {
        let mut query = select::<EventRow>(self.dialect());
        query.push("WHERE last >= ").push_bind(i64::try_from(number).unwrap_or(i64::MAX));
        query.push(" ORDER BY last LIMIT ").push_bind(ROWS_READ_AT_ONCE);
        let batch = |EventRow { last, epoch, at, entries }| {
            let entries: Vec<Entry> = from_json(&entries)?;
            let number = last.cast_unsigned().checked_sub(entries.iter().map(Entry::events).sum());
            let before = Position { epoch, number: number.context("stored events are damaged")? };
            Ok(Batch { before, at: Timestamp(at.cast_unsigned()), entries })
        };
        self.reader().await?.all(query).await?.into_iter().map(batch).collect()
    }

    /// An entry's events, in order. There are none for containers whose application is being removed.
    pub async fn expand(&self, entry: Entry) -> Result<Vec<Unnamed>> {
        let (run @ Run(.., first, count), is_end) = match entry {
            Entry::One(_, facts) => return Ok(vec![(*facts, None)]),
            Entry::Grants(run) => (run, false),
            Entry::Completions(run) => (run, true),
        };
        let mut snapshot = self.database.snapshot().await?;
        let (db, app) = (&mut snapshot, run.app());
        let kept = db.dialect().select("app", "FROM apps WHERE app = ?").bind(app.number);
        if db.all::<[u32; 1]>(kept).await?.is_empty() {
            return Ok(Vec::new());
        }
        let containers: Vec<(u64, Option<CompletionRecord>)> = if is_end {
            let from_first = Search { after: first - 1, limit: count as usize, ..Search::ALL };
            let ends: Vec<CompletionRecord> = search(db, app, from_first, |_| true).await?;
            ends.into_iter().map(|end| (end.container.number, Some(end))).collect()
        } else {
            (first..first + count).map(|number| (number, None)).collect()
        };
        let numbers = ascending(containers.iter().map(|(number, _)| *number));
        let grants: Vec<GrantRecord> = read_at(db, app, &numbers).await?;
        let revisions = ascending(grants.iter().map(|grant| grant.revision));
        let requests: Vec<StoredRequest> = read_at(db, app, &revisions).await?;
        let event = |(number, end): (u64, Option<CompletionRecord>)| {
            let grant = grants.get(numbers.binary_search(&number).ok()?)?;
            let request = &requests.get(revisions.binary_search(&grant.revision).ok()?)?.record;
            let exit = end.map(|end| end.exit);
            let facts = EventFacts {
                app_id: Some(app),
                container_id: Some(grant.id),
                request_id: Some(request.id.clone()),
                locality: Some(grant.locality),
                resources: Some(request.definition.as_ref()?.terms.resources.clone()),
                reason: exit.as_ref().map(|exit| exit.reason),
                exit_code: exit.as_ref().and_then(|exit| exit.exit_code),
                detail: exit.map(|exit| exit.diagnostics).filter(|it| !it.is_empty()),
                ..EventFacts::default()
            };
            Some((facts, Some(grant.node)))
        };
        let events: Option<Vec<Unnamed>> = containers.into_iter().map(event).collect();
        events.with_context(|| format!("a container of {app} is missing"))
    }
}
