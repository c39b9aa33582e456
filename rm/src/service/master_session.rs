//! Masters whose calls come through another protocol: to this daemon, or to a node that relays them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use creel_common::capabilities::Capability;
use creel_common::credentials::Signer;
use creel_common::ids::AppId;
use creel_common::ids::{AttemptId, ContainerId};
use creel_common::lifecycle::NodeState;
use creel_common::names::HostName;
use creel_common::problem::Problem;
use creel_common::resources::Resources;
use creel_common::text::quoted;
use creel_common::time::Span;
use creel_common::wire::{Container, RelayCall};
use creel_scheduler::{State, Writer, attempt_is_over, input};

use super::Service;
use super::access::{AppMaster, JoinedNode};
use super::large_calls::alone;
use crate::engine::mailboxes::{AppMailbox, Closed, Delivery};
use crate::engine::{Term, recovering};

/// One call of an application's current master, which may work on the scheduler in steps of its own.
pub struct MasterSession {
    pub attempt: AttemptId,
    term: Arc<Term>,
    mailbox: Arc<AppMailbox>,
    /// It is the one that [`Self::alone`] gave.
    is_alone: bool,
}

impl MasterSession {
    /// What `command` does is stored as one, and only while this attempt lasts.
    pub async fn write<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Writer<'_>) -> T + Send + 'static,
    ) -> Result<T, Problem> {
        let AttemptId { app, attempt } = self.attempt;
        let _call = self.mailbox.liveness.begin_call();
        let _among_others =
            if self.is_alone { None } else { Some(self.mailbox.calls.read().await) };
        let fenced = move |scheduler: &mut Writer<'_>| {
            scheduler.check_attempt(app, Some(attempt))?;
            Ok(command(scheduler))
        };
        self.term.engine.write(fenced).await?
    }

    /// For what costs more with a larger application.
    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl Fn(&State) -> T + Send + 'static,
    ) -> Result<T, Problem> {
        self.term.engine.ask(move |state, _| question(state)).await
    }

    /// Reads a snapshot, on another thread.
    pub async fn ask_at_length<T: Send + 'static>(
        &self,
        question: impl FnOnce(&State) -> T + Send + 'static,
    ) -> Result<T, Problem> {
        self.term.engine.ask_at_length(move |state, _| question(state)).await
    }

    /// Does `work` to its end, while the application makes no other call and is granted nothing.
    pub async fn alone<F: Future<Output: Send + 'static> + Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> F,
    ) -> Result<F::Output, Problem> {
        let Self { attempt, term, mailbox, .. } = self;
        let _call = mailbox.liveness.begin_call();
        let own = Self {
            attempt: *attempt,
            term: term.clone(),
            mailbox: mailbox.clone(),
            is_alone: true,
        };
        alone(term.clone(), mailbox.clone(), attempt.app, work(own)).await
    }

    /// Shows `read` the unacknowledged events.
    pub async fn events<T>(&self, read: impl FnOnce(Delivery<'_>) -> T) -> Result<T, Problem> {
        self.mailbox.poll(Span::ZERO, read).await.map_err(|closed| match closed {
            Closed::Ended => attempt_is_over(self.attempt.attempt),
            Closed::TermOver => recovering(),
        })
    }

    pub fn headroom(&self) -> Resources {
        self.term.mailboxes.headroom(&self.mailbox)
    }

    /// Whether a master has been answered in this term.
    pub fn is_taken(&self) -> bool {
        self.mailbox.is_taken.load(Relaxed)
    }

    pub fn take(&self) {
        self.mailbox.is_taken.store(true, Relaxed);
    }
}

impl Service {
    pub async fn master_session(&self, master: AppMaster) -> Result<MasterSession, Problem> {
        let (AppMaster { app, attempt }, term) = (master, self.term()?);
        let mailbox = self.mailbox(&term, app, attempt).await?;
        let attempt = AttemptId { app, attempt: mailbox.attempt };
        Ok(MasterSession { attempt, term, mailbox, is_alone: false })
    }

    /// Signs what only that node takes. For one that is gone, nothing takes it.
    pub fn node_signer(&self, name: &HostName) -> Signer {
        let mailbox = self.node_mailbox(name);
        Signer::new(&self.tokens.for_calling_node(mailbox.as_ref().map_or("", |it| &it.identity)))
    }

    /// A node may do this to the containers that were granted on it, as it could by itself.
    pub async fn relay(
        &self,
        node: JoinedNode,
        id: ContainerId,
        RelayCall { attempt, launch, stop, lacks_service }: RelayCall,
    ) -> Result<Container, Problem> {
        let (history, record) = self.stored_container(id).await?;
        if record.identity != node.identity {
            return Err(Problem::not_found(format_args!("container {id} on node {}", node.name)));
        }
        if let Some(service) = lacks_service {
            self.fail_unless_served(id.app, attempt, service).await?;
        }
        // A launch that is repeated has succeeded, even if its container has since ended.
        let launch = launch.filter(|_| history.container.launch.is_none());
        self.write(move |scheduler| {
            scheduler.check_attempt(id.app, Some(attempt))?;
            if stop {
                scheduler.apply(input::Stop { container: id })?;
            }
            launch.map_or(Ok(()), |spec| {
                scheduler.apply(input::Launch { container: id, spec: spec.into() })
            })
        })
        .await?;
        Ok(self.with_usage(history, &record, false))
    }

    /// Its master would otherwise ask for one container after another, and could start none.
    async fn fail_unless_served(
        &self,
        app: AppId,
        attempt: u32,
        service: String,
    ) -> Result<(), Problem> {
        let wanted = Capability::of_service(&service).ok();
        let is_served = self.ask(move |scheduler, _| {
            let mut nodes = scheduler.nodes("").filter(|it| it.state != NodeState::Lost);
            wanted
                .as_ref()
                .is_some_and(|wanted| nodes.any(|it| it.description.capabilities.contains(wanted)))
        });
        if is_served.await? {
            return Ok(());
        }
        let cause = format!(
            "it needs the auxiliary service {}, which no node runs; an operator adds one with `creel node --aux-service`",
            quoted(&service)
        );
        self.write(move |scheduler| {
            scheduler.check_attempt(app, Some(attempt))?;
            scheduler.apply(input::Fail { app, cause })
        })
        .await
    }
}
