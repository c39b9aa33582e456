//! The node's side of the node protocol: register, then poll for orders and report changes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use creel_client::{Backoff, Client, Error};
use creel_common::credentials::Secret;
use creel_common::names::HostName;
use creel_common::node::NodeDescription;
use creel_common::problem::Code;
use creel_common::time::Span;
use creel_common::wire::{Heartbeat, NodeRegistration, NodeSession, Orders};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::agent::Agent;
use crate::description::Description;
use crate::identity::Identity;
use crate::state::NodeState;

const POLL_WAIT: Span = Span::from_secs(10);
/// Usage is reported this often, and sooner for a container that has just been measured for the first time.
const USAGE_INTERVAL: Duration = Duration::from_secs(3);
const NEW_USAGE_INTERVAL: Duration = Duration::from_millis(500);

/// The connection to whichever resource manager answers.
pub struct Link {
    /// These hold the token for joining.
    clients: Vec<Client>,
    failures: AtomicUsize,
    was_removed: AtomicBool,
    name: HostName,
    description: Description,
    identity: Identity,
    agent: Arc<Agent>,
    /// What the resource manager presents to this node. `None` until the node has joined.
    rm_token: Mutex<Option<Secret>>,
    stop_when_cut_off: Option<Span>,
    /// When the last call that was answered was sent. The resource manager counts silence from no earlier.
    last_contact: watch::Sender<Instant>,
}

impl Link {
    pub fn new(
        clients: Vec<Client>,
        description: Description,
        identity: Identity,
        agent: Arc<Agent>,
        stop_when_cut_off: Option<Span>,
    ) -> Result<Self> {
        ensure!(!clients.is_empty(), "a node needs the URL of a resource manager");
        let name = description.borrow().name.clone();
        Ok(Self {
            clients,
            name,
            failures: AtomicUsize::new(0),
            was_removed: AtomicBool::new(false),
            description,
            identity,
            agent,
            rm_token: Mutex::default(),
            stop_when_cut_off,
            last_contact: watch::Sender::new(Instant::now()),
        })
    }

    pub fn has_joined(&self) -> bool {
        self.rm_token.lock().is_some()
    }

    pub fn is_rm_token(&self, token: &str) -> bool {
        self.rm_token.lock().as_ref().is_some_and(|expected| expected.matches(token))
    }

    /// Returns at once unless the operator has asked for this.
    pub async fn stop_containers_when_cut_off(self: Arc<Self>) {
        let Some(patience) = self.stop_when_cut_off else { return };
        let mut contact = self.last_contact.subscribe();
        loop {
            let deadline = *contact.borrow_and_update() + patience.duration();
            if tokio::time::timeout_at(deadline, contact.changed()).await.is_err() {
                tracing::warn!(node = %self.name, "no resource manager has answered for {patience}, so every container is stopped");
                self.agent.apply(NodeState::on_cut_off);
                let _ = contact.changed().await;
            }
        }
    }

    fn note_contact(&self, sent: Instant) {
        self.last_contact.send_modify(|last| *last = sent.max(*last));
    }

    /// Keeps the node in the cluster through any outage. A new description is a new registration.
    /// It returns only a final refusal.
    pub async fn maintain(&self, after_first_try: impl FnOnce()) -> anyhow::Error {
        let mut after_first_try = Some(after_first_try);
        let mut backoff = Backoff::default();
        let (mut description, mut accepted) = (self.description.clone(), None);
        for tries in 0.. {
            let node = description.borrow_and_update().clone();
            let mut outcome = self.register(&node, tries).await;
            match (&outcome, &accepted) {
                (Ok(_), _) => accepted = Some(node),
                // A bad label must not cost the node its containers.
                (Err(error @ Error::Refused { status: 400 | 413 | 422, .. }), Some(accepted)) => {
                    tracing::warn!(node = %self.name, "the node's last description stays, since its new one is refused: {error}");
                    outcome = self.register(accepted, tries).await;
                }
                _ => {}
            }
            if let Some(error) = outcome
                .as_ref()
                .err()
                .filter(|error| !error.is_transient() && error.code() != Some(Code::StaleCall))
            {
                // Nobody wants its containers, and no node manager will come to stop them.
                if self.was_removed.load(Relaxed)
                    || error.code() == Some(Code::NameTaken) && self.has_joined()
                {
                    self.agent.stop_everything().await;
                }
                return anyhow!("{} refused this node: {error}", self.client().origin());
            }
            after_first_try.take().into_iter().for_each(|announce| announce());
            let end = match outcome {
                Err(error) => error,
                Ok(session) => {
                    backoff = Backoff::default();
                    tokio::select! {
                        end = self.follow_orders(&session) => end,
                        end = self.report_changes(&session) => end,
                        end = self.report_usage(&session) => end,
                        Ok(()) = description.changed() => continue,
                    }
                }
            };
            match end.code() {
                Some(Code::Superseded) => return end.into(),
                Some(Code::RegisterAgain) => tracing::info!(node = %self.name, "{end}"),
                _ => self.pause_after(&end, &mut backoff).await,
            }
        }
        anyhow!("this node manager has used up its registrations; restart it")
    }

    async fn register(&self, node: &NodeDescription, tries: u32) -> Result<NodeSession, Error> {
        let (containers, apps) = self.agent.apply(NodeState::on_registering);
        let registration = NodeRegistration {
            node: node.clone(),
            identity: self.identity.secret.clone(),
            incarnation: self.identity.incarnation,
            generation: self.identity.generation(tries),
            boot_id: self.identity.boot_id.clone(),
            containers,
            apps,
        };
        let (client, sent) = (self.client(), Instant::now());
        // Its own credential goes first, so that revoking the joining token strands no node.
        let rejoined = match self.identity.credential() {
            Some(credential) => {
                Some(client.with_token(credential).register_node(&registration).await)
            }
            None => None,
        };
        let is_removed =
            matches!(&rejoined, Some(Err(error)) if error.code() == Some(Code::NodeRemoved));
        self.was_removed.store(is_removed, Relaxed);
        // Only starting it again undoes a removal.
        let is_disowned = |result: &Result<_, Error>| {
            !(is_removed && self.has_joined())
                && matches!(result, Err(Error::Refused { status: 401 | 403, .. }))
        };
        let session = match rejoined.filter(|result| !is_disowned(result)) {
            Some(result) => result?,
            None => client.register_node(&registration).await?,
        };
        if let Err(error) = self.identity.keep_credential(&session.token) {
            tracing::warn!("the joining token will be needed again: {error:#}");
        }
        self.note_contact(sent);
        *self.rm_token.lock() = Some(session.rm_token.clone());
        self.agent.apply(|state| state.on_registered(&registration.containers, &session.disowned));
        tracing::info!(node = %self.name, containers = registration.containers.len(), "joined {}", client.origin());
        Ok(session)
    }

    async fn follow_orders(&self, session: &NodeSession) -> Error {
        let wait = self
            .stop_when_cut_off
            .map_or(POLL_WAIT, |it| Span::from_millis(it.millis() / 4).min(POLL_WAIT));
        let mut poll =
            Heartbeat { ack: Some(0), wait: Some(wait), ..self.empty_heartbeat(session) };
        loop {
            match self.send(session, &poll).await {
                Ok(mut orders) => {
                    // Only the node knows a URL at which the resource manager can be reached from here.
                    for master in
                        orders.launch.iter_mut().filter(|order| order.master_token.is_some())
                    {
                        master.spec.env.insert("CREEL_URL".to_owned(), self.client().origin());
                    }
                    poll.ack = Some(orders.cursor);
                    self.agent.apply(|state| state.on_orders(orders));
                }
                Err(end) => return end,
            }
        }
    }

    /// Runs beside the parked poll, so that an exit is reported at once.
    async fn report_changes(&self, session: &NodeSession) -> Error {
        loop {
            let report = Heartbeat {
                containers: self.agent.unreported().await,
                ..self.empty_heartbeat(session)
            };
            match self.send(session, &report).await {
                Ok(_) => self.agent.apply(|state| state.on_confirmed(&report.containers)),
                Err(end) => return end,
            }
        }
    }

    async fn report_usage(&self, session: &NodeSession) -> Error {
        let (mut reported, mut due) = (BTreeMap::new(), Instant::now());
        loop {
            if (due <= Instant::now() || self.agent.has_usage_beyond(&reported))
                && let usage = self.agent.usage()
                && usage != reported
            {
                let report =
                    Heartbeat { usage: Some(usage.clone()), ..self.empty_heartbeat(session) };
                if let Err(end) = self.send(session, &report).await {
                    return end;
                }
                (reported, due) = (usage, Instant::now() + USAGE_INTERVAL);
            }
            tokio::time::sleep(NEW_USAGE_INTERVAL).await;
        }
    }

    fn empty_heartbeat(&self, session: &NodeSession) -> Heartbeat {
        Heartbeat {
            incarnation: self.identity.incarnation,
            session: session.session,
            ack: None,
            wait: None,
            containers: Vec::new(),
            usage: None,
        }
    }

    /// Repeats a heartbeat until it is answered. An error ends the session.
    async fn send(&self, session: &NodeSession, heartbeat: &Heartbeat) -> Result<Orders, Error> {
        let mut backoff = Backoff::default();
        loop {
            let sent = Instant::now();
            match self
                .client()
                .with_token(session.token.clone())
                .heartbeat(&self.name, heartbeat)
                .await
            {
                Err(error) if error.is_transient() => self.pause_after(&error, &mut backoff).await,
                result => return result.inspect(|_| self.note_contact(sent)),
            }
        }
    }

    /// Each failure moves on to the next URL.
    fn client(&self) -> &Client {
        &self.clients[self.failures.load(Relaxed) % self.clients.len()]
    }

    async fn pause_after(&self, error: &Error, backoff: &mut Backoff) {
        if backoff.is_fresh() {
            tracing::warn!(node = %self.name, "{error}; trying again, while containers go on running");
        }
        self.failures.fetch_add(1, Relaxed);
        backoff.pause().await;
    }
}
