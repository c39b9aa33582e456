//! What the resource manager has stored and may therefore tell, and who it has not heard from.

use std::collections::BTreeMap;

use creel_common::ids::AppId;
use creel_common::names::HostName;
use creel_common::time::{Span, Timestamp};
use creel_scheduler::{AppStatus, ContainerEvent, Messages, NodeMessage, Order};

pub const NODE_TIMEOUT: Span = Span::from_secs(4);
/// So long that only a master that has stopped calling meets it.
pub const MASTER_TIMEOUT: Span = Span::from_secs(15);

pub struct NodeMailbox {
    session: Option<u64>,
    pub orders: Vec<Order>,
    last_heard: Timestamp,
    is_given_up: bool,
}

#[derive(Default)]
pub struct Mailboxes {
    nodes: BTreeMap<String, NodeMailbox>,
    /// Each unacknowledged number, with its event if that is about a container.
    events: BTreeMap<AppId, BTreeMap<u64, Option<ContainerEvent>>>,
    /// The attempt of each master whose calls are due, and when it last made one.
    masters: BTreeMap<AppId, (u32, Timestamp)>,
}

impl Mailboxes {
    pub fn hear_node(
        &mut self,
        name: &HostName,
        session: u64,
        now: Timestamp,
    ) -> Option<&NodeMailbox> {
        let mailbox = self.nodes.get_mut(name.as_str());
        let mailbox = mailbox.filter(|it| it.session == Some(session) && !it.is_given_up)?;
        mailbox.last_heard = now;
        Some(mailbox)
    }

    pub fn hear_master(&mut self, app: AppId, now: Timestamp) {
        self.masters.entry(app).and_modify(|(_, last_heard)| *last_heard = now);
    }

    /// A node that has been silent too long, with its session. It is heard no more.
    pub fn give_up_node(&mut self, now: Timestamp) -> Option<(HostName, Option<u64>)> {
        let (name, it) =
            self.nodes.iter_mut().find(|(_, it)| it.last_heard + NODE_TIMEOUT < now)?;
        (it.last_heard, it.is_given_up) = (now, true);
        Some((name.parse().unwrap(), it.session))
    }

    /// An application whose master has been silent too long, with its attempt.
    pub fn give_up_master(&mut self, now: Timestamp) -> Option<(AppId, u32)> {
        let (app, (attempt, last_heard)) =
            self.masters.iter_mut().find(|(_, (_, heard))| *heard + MASTER_TIMEOUT < now)?;
        *last_heard = now;
        Some((*app, *attempt))
    }

    pub fn events(&self, app: AppId) -> Vec<(u64, Option<ContainerEvent>)> {
        self.events.get(&app).cloned().into_iter().flatten().collect()
    }

    pub fn deliver(&mut self, messages: Messages, now: Timestamp) {
        let Messages { statuses, events, for_nodes, .. } = messages;
        for event in events {
            let (app, last) = (event.app(), event.number());
            for number in last + 1 - event.length()..=last {
                let known = self.events.entry(app).or_default();
                let earlier = known.insert(number, event.of_container().cloned());
                assert!(earlier.is_none(), "{app} has two events numbered {number}");
            }
        }
        for AppStatus { app, attempt, state, awaits_master, cursor, .. } in statuses {
            self.events.entry(app).or_default().retain(|number, _| *number > cursor.acknowledged);
            let known = self.masters.remove(&app).filter(|(known, _)| *known == attempt);
            if !awaits_master && !state.has_ended() {
                self.masters.insert(app, known.unwrap_or((attempt, now)));
            }
        }
        for (name, message) in for_nodes {
            match message {
                NodeMessage::Expected { session, .. } => {
                    let (session, orders) = (session.map(|session| session.number), Vec::new());
                    let mailbox =
                        NodeMailbox { session, orders, last_heard: now, is_given_up: false };
                    self.nodes.insert(name.to_string(), mailbox);
                }
                NodeMessage::Order(order) => {
                    self.nodes.get_mut(name.as_str()).unwrap().orders.push(order)
                }
                NodeMessage::Lost => drop(self.nodes.remove(name.as_str())),
            }
        }
    }
}
