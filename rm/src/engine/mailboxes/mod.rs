//! Committed events and orders, held for long polls until they are acknowledged.

mod app;
mod node;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use creel_common::ids::{AppId, AttemptId, ContainerId};
use creel_common::names::HostName;
use creel_common::preparation::Preparation;
use creel_common::resources::Resources;
use creel_scheduler::{AppEvent, Headroom, Messages, NodeMessage};
use dashmap::DashMap;
use foldhash::fast::RandomState;
use parking_lot::RwLock;
use tokio::sync::mpsc;

pub use app::{AppMailbox, Delivery};
pub use node::NodeMailbox;

/// Why a mailbox will get nothing more.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Closed {
    /// Its attempt or its session has ended.
    Ended,
    /// The term has, and the next one will have a new mailbox.
    TermOver,
}

/// One for each active application, and one for each running node.
pub struct Mailboxes {
    apps: DashMap<AppId, Arc<AppMailbox>, RandomState>,
    /// By name in lower case.
    nodes: DashMap<Box<str>, Arc<NodeMailbox>, RandomState>,
    /// Those of them whose last report had any container that was being prepared.
    preparing: DashMap<Box<str>, Arc<NodeMailbox>>,
    /// For those that were lost in this term: when, and how long they had been silent.
    lost: DashMap<Box<str>, (Instant, Duration)>,
    headroom: RwLock<Headroom>,
    due_to_wake: mpsc::UnboundedSender<Arc<NodeMailbox>>,
}

impl Mailboxes {
    /// `due_to_wake` is sent each node that has new orders.
    pub fn new(due_to_wake: mpsc::UnboundedSender<Arc<NodeMailbox>>) -> Self {
        let (apps, nodes, preparing, lost, headroom) = Default::default();
        Self { apps, nodes, preparing, lost, headroom, due_to_wake }
    }

    pub fn app(&self, id: AppId) -> Option<Arc<AppMailbox>> {
        self.apps.get(&id).map(|mailbox| mailbox.clone())
    }

    pub fn node(&self, name: &HostName) -> Option<Arc<NodeMailbox>> {
        self.nodes.get(&*name.folded()).map(|mailbox| mailbox.clone())
    }

    /// How long it is since the node was heard from, if it has been in this term.
    pub fn silence(&self, name: &HostName) -> Option<Duration> {
        match self.node(name) {
            Some(mailbox) => mailbox.session.map(|_| mailbox.liveness.silence()),
            None => self.lost.get(&*name.folded()).map(|lost| lost.0.elapsed() + lost.1),
        }
    }

    pub fn headroom(&self, mailbox: &AppMailbox) -> Resources {
        let queue = mailbox.queue();
        self.headroom.read().of(queue, &mailbox.user)
    }

    pub fn attempts_where(&self, test: impl Fn(&AppMailbox) -> bool) -> Vec<AttemptId> {
        let found = self.apps.iter().filter(|entry| test(entry));
        found.map(|entry| AttemptId { app: *entry.key(), attempt: entry.attempt }).collect()
    }

    pub fn nodes_where(&self, test: impl Fn(&NodeMailbox) -> bool) -> Vec<Arc<NodeMailbox>> {
        self.nodes.iter().filter(|entry| test(entry)).map(|entry| entry.clone()).collect()
    }

    pub fn set_preparing(&self, node: &Arc<NodeMailbox>, now: BTreeMap<ContainerId, Preparation>) {
        match now.is_empty() {
            true => self.preparing.remove(&*node.name.folded()).map(|(_, it)| it),
            false => self.preparing.insert(node.name.folded().into(), node.clone()),
        };
        *node.preparing.lock() = now;
    }

    /// The application's containers that a node last said it was preparing.
    pub fn preparing(&self, app: AppId) -> Vec<(ContainerId, HostName, Preparation)> {
        let mut found = Vec::new();
        for mailbox in self.preparing.iter() {
            let reported = mailbox.preparing.lock();
            let own = reported.iter().filter(|(id, _)| id.app == app);
            found.extend(own.map(|(id, progress)| (*id, mailbox.name.clone(), *progress)));
        }
        found
    }

    pub fn deliver(&self, Messages { statuses, mut events, for_nodes, headroom }: Messages) {
        if let Some(headroom) = headroom {
            self.headroom.write().update(headroom);
        }
        // Statuses are in order of application. Each then takes its events in one step, so that
        // a poll never sees grants beside an `outstanding` that still counts them.
        events.sort_by_key(AppEvent::app);
        let mut events = events.into_iter().peekable();
        for status in statuses {
            let id = status.app;
            let its_events = std::iter::from_fn(|| events.next_if(|event| event.app() == id));
            if status.state.has_ended() {
                its_events.for_each(drop);
                self.apps.remove(&id).inspect(|(_, mailbox)| mailbox.close(Closed::Ended));
            } else {
                let mut mailbox =
                    self.apps.entry(id).or_insert_with(|| Arc::new(AppMailbox::new(&status)));
                if mailbox.attempt != status.attempt {
                    *mailbox = Arc::new(mailbox.hand_over(&status));
                }
                mailbox.deliver(&status, its_events);
            }
        }
        for (name, message) in for_nodes {
            self.deliver_to_node(name, message);
        }
    }

    fn deliver_to_node(&self, name: HostName, message: NodeMessage) {
        let ended = match message {
            NodeMessage::Order(order) => {
                if let Some(mailbox) = self.node(&name)
                    && mailbox.deliver(order)
                {
                    // The receiver lasts as long as the term.
                    let _ = self.due_to_wake.send(mailbox);
                }
                return;
            }
            NodeMessage::Expected { identity, session } => self
                .nodes
                .insert(name.folded().into(), Arc::new(NodeMailbox::new(name, identity, session))),
            NodeMessage::Lost => {
                let key: Box<str> = name.folded().into();
                match self.silence(&name).filter(|_| self.nodes.contains_key(&key)) {
                    Some(silence) => drop(self.lost.insert(key.clone(), (Instant::now(), silence))),
                    None => drop(self.lost.remove(&key)),
                }
                self.nodes.remove(&key).map(|(_, mailbox)| mailbox)
            }
        };
        if let Some(mailbox) = ended {
            mailbox.close(Closed::Ended);
            self.set_preparing(&mailbox, BTreeMap::new());
        }
    }

    /// Sends every parked poll away, to come back in the next term.
    pub fn close(&self) {
        self.apps.iter().for_each(|mailbox| mailbox.close(Closed::TermOver));
        self.nodes.iter().for_each(|mailbox| mailbox.close(Closed::TermOver));
    }
}
