//! Tells running masters of the nodes that have changed, many nodes to one record.
//!
//! Every master hears of every node, so with many of them the news is gathered for a while. Meanwhile
//! a node's own record says that it is news, and a restart loses none.

use std::collections::BTreeSet;
use std::sync::Arc;

use creel_common::lifecycle::AppState;
use creel_common::time::{Span, Timestamp};

use super::Scheduler;
use crate::keys::NodeKey;
use crate::records::{AppEvent, AppEventKind, AppEventRecord, EventBody, NodeChange, NodesEvent};
use crate::state::timers::Timer;

/// Well below the events that one reply holds.
const NODES_PER_RECORD: usize = 1024;
/// After each announcement, the next waits a little for each application that was told beyond a few.
const APPS_WITHOUT_REST: u64 = 16;
const MILLIS_PER_APP: u64 = 5;
const LONGEST_REST: Span = Span::from_secs(10);

#[derive(Default)]
pub struct NodeNews {
    nodes: BTreeSet<NodeKey>,
    rests_until: Timestamp,
}

impl Scheduler {
    pub(super) fn note_news(&mut self, node: NodeKey) {
        self.node_news.nodes.insert(node);
        self.timers.set(Timer::NodeNews, Some(self.node_news.rests_until));
    }

    pub(super) fn announce_news(&mut self, now: Timestamp) {
        let waiting = std::iter::from_fn(|| self.node_news.nodes.pop_first());
        let keys = Arc::<[NodeKey]>::from_iter(waiting.take(NODES_PER_RECORD));
        for key in keys.iter() {
            let record = self.state.nodes.mark_as_told(*key);
            self.output.journal.nodes.insert(*key, record.clone());
        }
        let (nodes, mut told) = (self.node_changes(&keys), 0_u64);
        for app in self.app_ids() {
            if self.state.apps[&app].record.state == AppState::Running {
                let number =
                    self.emit(AppEvent::Nodes(NodesEvent { app, number: 0, nodes: nodes.clone() }));
                let body = EventBody::App(AppEventKind::NodesChanged { nodes: keys.clone() });
                self.output.journal.app_events.push(AppEventRecord { app, number, body });
                told += 1;
            }
        }
        let rest = Span::from_millis(told.saturating_sub(APPS_WITHOUT_REST) * MILLIS_PER_APP);
        self.node_news.rests_until = now + rest.min(LONGEST_REST);
        let is_more = !self.node_news.nodes.is_empty();
        self.timers.set(Timer::NodeNews, is_more.then_some(self.node_news.rests_until));
    }

    /// What masters are told of these nodes, both as it happens and in recovery.
    pub(super) fn node_changes(&self, keys: &[NodeKey]) -> Arc<[NodeChange]> {
        let nodes = keys.iter().filter_map(|key| self.state.nodes.get(*key));
        nodes.map(|it| NodeChange { node: it.description().clone(), state: it.state() }).collect()
    }
}
