//! Gathers a history's entries, by node and by application.

use std::collections::BTreeMap;
use std::sync::Arc;

use creel_common::lifecycle::CompletionReason;
use creel_common::names::{GangName, HostName};
use creel_common::packed_ask::PackedAsk;
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::{Ask, LocalityLevel, PlaceCounts};
use creel_common::resources::Resources;
use creel_common::time::Timestamp;

use crate::keys::{NodeKey, RequestKey, Settings};
use crate::records::{HistoryEntry, PastApp, PastAsk, PastNode, PastTerms};

/// About what each takes of memory in a replay.
const BYTES_PER_APP: u64 = 3000;
const BYTES_PER_WISH: u64 = 1500;
const BYTES_PER_RECORD: u64 = 300;
const MOST_GIB: u64 = 4;

/// What a cluster was asked, and what it did, over one period.
#[derive(Default)]
pub struct History {
    pub(super) from: Timestamp,
    pub(super) to: Timestamp,
    settings: Settings,
    pub(super) nodes: BTreeMap<NodeKey, Vec<PastNode>>,
    pub(super) apps: BTreeMap<u32, AppHistory>,
    bytes: u64,
    is_whole: bool,
}

pub(super) struct AppHistory {
    pub app: PastApp,
    pub revisions: BTreeMap<u64, Revision>,
    pub runs: BTreeMap<u64, Run>,
}

pub(super) struct Revision {
    pub key: RequestKey,
    pub at: Timestamp,
    pub count: u64,
    pub wish: Option<Arc<Wish>>,
}

/// A request, less its count.
#[derive(Clone)]
pub(super) struct Wish {
    pub ask: PackedAsk,
    pub caps: Option<Arc<PlaceCounts>>,
    pub size: Resources,
    pub gang: Option<GangName>,
    pub is_master: bool,
    /// The closest level at which it names a place.
    pub named: Option<LocalityLevel>,
}

/// One container's life.
pub(super) struct Run {
    pub key: RequestKey,
    pub wish: Arc<Wish>,
    pub attempt: u32,
    pub node: HostName,
    pub locality: LocalityLevel,
    pub granted_at: Timestamp,
    pub end: Option<(Timestamp, CompletionReason)>,
}

impl History {
    /// What came after the period is left out. So is what refers to nothing, as where retention
    /// removed an application while it was being read.
    pub fn add(&mut self, entry: HistoryEntry) -> Result<(), Problem> {
        match entry {
            HistoryEntry::Period { from, to, settings } => {
                (self.from, self.to, self.settings) = (from, to, *settings);
            }
            HistoryEntry::Node(past) => self.nodes.entry(past.node).or_default().push(past),
            HistoryEntry::App(mut app) if app.submitted_at <= self.to => {
                app.finished_at.take_if(|time| *time > self.to);
                let (revisions, runs) = Default::default();
                self.apps.insert(app.number, AppHistory { app: *app, revisions, runs });
                self.bytes += BYTES_PER_APP;
            }
            HistoryEntry::Ask(PastAsk { app, revision, key, at, count, terms })
                if at <= self.to =>
            {
                let wish = terms.map(|terms| Arc::new(Wish::from(*terms)));
                if let Some(app) = self.apps.get_mut(&app) {
                    self.bytes += BYTES_PER_RECORD + u64::from(wish.is_some()) * BYTES_PER_WISH;
                    app.revisions.insert(revision, Revision { key, at, count, wish });
                }
            }
            HistoryEntry::Grant { app, container, attempt, revision, node, locality, at }
                if at <= self.to =>
            {
                if let Some(AppHistory { revisions, runs, .. }) = self.apps.get_mut(&app)
                    && let Some(Revision { key, wish: Some(wish), .. }) = revisions.get(&revision)
                    && let Some(past) = self.nodes.get(&node).and_then(|all| all.last())
                    && let Some(node) = past.description.as_ref().map(|it| it.name.clone())
                {
                    let (key, wish) = (*key, wish.clone());
                    let run = Run { key, wish, attempt, node, locality, granted_at: at, end: None };
                    runs.insert(container, run);
                    self.bytes += BYTES_PER_RECORD;
                }
            }
            HistoryEntry::Completion { app, container, reason, at } if at <= self.to => {
                let run = self.apps.get_mut(&app).and_then(|app| app.runs.get_mut(&container));
                run.into_iter().for_each(|run| run.end = Some((at, reason)));
            }
            HistoryEntry::End => self.is_whole = true,
            _ => {}
        }
        if self.bytes > MOST_GIB << 30 {
            let detail = format!(
                "the applications of that time have too many asks and containers to play in {MOST_GIB} GiB of memory; give a shorter time"
            );
            return Err(Problem::new(Code::LimitExceeded, detail));
        }
        Ok(())
    }

    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    pub fn has_work(&self) -> bool {
        self.apps.values().any(|app| !app.revisions.is_empty())
    }

    /// Those in force at its end.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }
}

impl Wish {
    /// The same on these nodes, or later on any other if they have no room.
    pub fn preferring(&self, nodes: impl IntoIterator<Item = HostName>) -> Arc<Self> {
        let ask = Ask {
            nodes: Some(nodes.into_iter().collect()),
            racks: Some(Vec::new()),
            relax_locality: Some(true),
            relax_to: Some(LocalityLevel::Any),
            prefer: Some(Vec::new()),
            ..self.ask.clone().into()
        };
        Arc::new(Self { ask: ask.into(), caps: None, named: None, ..self.clone() })
    }
}

impl From<PastTerms> for Wish {
    fn from(PastTerms { size, ask, caps }: PastTerms) -> Self {
        let levels = [
            (LocalityLevel::Node, ask.nodes.iter().flatten().next().is_some()),
            (LocalityLevel::Rack, ask.racks.iter().flatten().next().is_some()),
        ];
        Self {
            named: levels.into_iter().find_map(|(level, is_named)| is_named.then_some(level)),
            gang: ask.gang.clone(),
            is_master: ask.id.is_master(),
            ask: Ask { resources: Some(size.clone()), ..ask }.into(),
            caps,
            size,
        }
    }
}
