//! One term after another. On PostgreSQL, each needs the lease, and a standby waits for it.
//!
//! The lease only decides who tries: the store refuses every write of an epoch that is over.
//!
//! Every write locks the row of `cluster` and checks its epoch. A new leader ends any session that
//! holds that row, and migrates in the transaction that raises the epoch, so no older release writes
//! to a newer schema. A leader stops answering when its lease ends by its own clock, or when it hears
//! that another has it. A standby has no scheduler, so taking over is the same as a restart.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use creel_common::credentials::Role;
use creel_common::problem::{Code, Problem};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::Service;
use super::published_files::{
    ADMIN_TOKEN_FILE, NODE_AUTHORITY_FILE, NODE_TOKEN_FILE, publish_certificate,
};
use crate::engine::{Term, TermFailure};
use crate::store::{Claim, LEASE, Lease, NewerSchema};

const RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
/// Between a standby's tries. It is most of the time that a failover takes.
const CLAIM_INTERVAL: Duration = Duration::from_millis(100);
/// Longer than that, so that a standby has its chance.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// A standby reads how far the leader has got, and the tokens, which it needs only for `/metrics`.
const CLAIMS_PER_READING: u32 = 10;
const CLAIMS_PER_TOKEN_RELOAD: u32 = 50;

#[derive(Clone)]
pub enum Leadership {
    /// On SQLite.
    Alone,
    /// Counted from before the claim was sent, so it ends before the lease does in the database.
    LeaderUntil(Instant),
    /// With the leader's URL, if there is one.
    Standby(Option<String>),
}

impl Leadership {
    pub fn check_leads(&self) -> Result<(), Problem> {
        let detail = match self {
            Self::Alone => return Ok(()),
            Self::LeaderUntil(end) if Instant::now() < *end => return Ok(()),
            Self::Standby(Some(url)) => format!("this resource manager is a standby; {url} leads"),
            _ => {
                "this resource manager knows of no leader, as during a failover or while the database is down; its log has the cause; try again shortly"
                    .to_owned()
            }
        };
        Err(Problem::new(Code::NotLeader, detail))
    }
}

/// Begins a term whenever this resource manager may lead.
pub struct TermRunner {
    pub service: Arc<Service>,
    pub data_dir: PathBuf,
    /// Told once it first leads, or finds that another does.
    pub started: Option<oneshot::Sender<()>>,
}

impl TermRunner {
    /// Until `stop` is told or dropped, or until it fails in a way that will not pass.
    pub async fn run(
        mut self,
        mut lease: Option<Lease>,
        stop: oneshot::Receiver<()>,
    ) -> Result<()> {
        let result = tokio::select! {
            error = self.hold_terms(&mut lease) => Err(error),
            _ = stop => Ok(()),
        };
        self.step_down(&mut lease).await;
        result
    }

    /// After a failed commit or a lost lease, memory may not match the store. So it is dropped, and read again.
    async fn hold_terms(&mut self, lease: &mut Option<Lease>) -> Error {
        let service = self.service.clone();
        loop {
            let cause = match lease {
                None => self.hold_term().await,
                Some(lease) => {
                    let until = self.campaign(lease).await;
                    tokio::select! {
                        biased;
                        cause = renew(&service, lease, until) => cause,
                        cause = self.hold_term() => cause,
                    }
                }
            };
            if self.started.is_some() || cause.is::<NewerSchema>() {
                return cause;
            }
            tracing::error!(
                "refusing calls until the state is read from the database again: {cause:#}"
            );
            self.step_down(lease).await;
            sleep(PAUSE_AFTER_FAILURE).await;
        }
    }

    async fn step_down(&self, lease: &mut Option<Lease>) {
        self.service.set_term(None);
        if let Some(lease) = lease
            && let Leadership::LeaderUntil(_) =
                self.service.set_leadership(Leadership::Standby(None))
        {
            lease.give_up().await;
        }
    }

    /// Returns why it ended.
    async fn hold_term(&mut self) -> Error {
        match self.begin_term().await {
            Ok(failure) => {
                self.announce();
                failure.cause().await
            }
            Err(error) => error,
        }
    }

    async fn begin_term(&self) -> Result<TermFailure> {
        let service = &self.service;
        service.choose_config().await?;
        let (term, failure) =
            Term::begin(&service.store, &service.config(), service.clock, service.timings.clone())
                .await?;
        service.record_config().await?;
        let authority = service.store.authority().await?;
        if service.ports.scheme == "https" {
            let file = self.data_dir.join(NODE_AUTHORITY_FILE);
            publish_certificate(&file, &authority.nodes.certificate)?;
        }
        service.node_client.set_authority(authority.nodes);
        service.tokens.reload().await?;
        for (file, role) in [(ADMIN_TOKEN_FILE, Role::Admin), (NODE_TOKEN_FILE, Role::Node)] {
            service.tokens.keep_in_file(&self.data_dir.join(file), role).await?;
        }
        service.set_term(Some(term));
        Ok(failure)
    }

    fn announce(&mut self) {
        let _ = self.started.take().map(|started| started.send(()));
    }

    /// Stands by until it has the lease, and returns when that ends.
    async fn campaign(&mut self, lease: &mut Lease) -> Instant {
        let (mut claims, mut last_news) = (0_u32, String::new());
        loop {
            let sent = Instant::now();
            let (leader, news) = match lease.claim(LEASE).await {
                Ok(Claim::Won) => return sent + LEASE,
                // Sending callers there would send them round in a circle.
                Ok(Claim::Lost(url)) if url == lease.url => {
                    (None, "an earlier resource manager at this URL has the lease".to_owned())
                }
                Ok(Claim::Lost(url)) => (Some(url.clone()), format!("{url} leads")),
                Err(error) => (None, format!("the database failed: {}", error.root_cause())),
            };
            if news != last_news {
                tracing::info!("standing by, since {news}");
            }
            if leader.is_some() && claims.is_multiple_of(CLAIMS_PER_TOKEN_RELOAD) {
                let _ = timeout(RENEWAL_INTERVAL, self.service.tokens.reload()).await;
            }
            if leader.is_some() && claims.is_multiple_of(CLAIMS_PER_READING) {
                let _ = timeout(RENEWAL_INTERVAL, self.service.store.follow_progress()).await;
            }
            self.service.set_leadership(Leadership::Standby(leader));
            self.announce();
            (claims, last_news) = (claims.wrapping_add(1), news);
            sleep(CLAIM_INTERVAL).await;
        }
    }
}

/// Keeps the lease, and returns why it was lost.
async fn renew(service: &Service, lease: &mut Lease, mut until: Instant) -> Error {
    let mut cause = anyhow!("this process was too slow, or was frozen");
    loop {
        service.set_leadership(Leadership::LeaderUntil(until));
        sleep(RENEWAL_INTERVAL).await;
        let sent = Instant::now();
        // Once it has run out, another may have led, even if the lease is free again.
        let claim = if sent < until { Some(lease.renew(LEASE).await) } else { None };
        match claim {
            Some(Ok(Claim::Won)) if Instant::now() < until => until = sent + LEASE,
            Some(Ok(Claim::Lost(url))) => return anyhow!("{url} has taken the lease"),
            Some(Err(error)) => cause = error,
            _ => return cause.context("the lease has run out"),
        }
    }
}
