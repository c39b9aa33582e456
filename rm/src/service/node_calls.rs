//! Calls that the resource manager makes to a node, for a user.

use std::sync::OnceLock;
use std::time::Duration;

use creel_client::Trust;
use creel_common::ids::ContainerId;
use creel_common::lifecycle::{Action, ContainerState};
use creel_common::names::Address;
use creel_common::problem::{Code, Problem};
use creel_common::server::authority::Root;
use creel_common::server::release_permit;
use creel_common::time::Timestamp;
use creel_common::wire::{Container, ProblemDocument, STREAM_PROTOCOL, SignalCall};
use creel_scheduler::{AuditRecord, ContainerHistory, NodeRecord};
use reqwest::header::{CONNECTION, UPGRADE};
use reqwest::redirect::Policy;
use reqwest::{Certificate, Method, RequestBuilder, Response, StatusCode, Upgraded};
use serde::Serialize;

use super::Service;
use super::access::AppManager;
use super::audit::as_given;
use crate::engine::recovering;

const NODE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PROBLEM_BYTES: u64 = 4096;

/// Calls node managers, and goes nowhere else whatever they answer.
pub struct NodeClient {
    trust: Trust,
    /// It signs the certificates of nodes that have none of their own. Known before the first term.
    authority: OnceLock<Root>,
    /// Without TLS and with it. Each is set up at its first call, which an idle resource manager never makes.
    http: [OnceLock<reqwest::Client>; 2],
}

impl NodeClient {
    pub fn new(trust: Trust) -> Self {
        Self { trust, authority: OnceLock::new(), http: Default::default() }
    }

    pub fn set_authority(&self, root: Root) {
        self.authority.get_or_init(|| root);
    }

    /// A certificate for a node's `key`, as PEM. Only this client trusts it.
    pub(super) fn sign(
        &self,
        key: &str,
        address: &Address,
        now: Timestamp,
    ) -> Result<String, Problem> {
        let key =
            key.parse().map_err(|error| Problem::invalid("public_key", format!("{error}")))?;
        let host = address.to_string().trim_end_matches('.').to_owned();
        let signed = self.authority.get().ok_or_else(recovering)?.sign(&key, vec![host], now);
        signed.map_err(|error| Problem::invalid("node.address", format!("cannot sign it: {error}")))
    }

    fn http(&self, has_tls: bool) -> &reqwest::Client {
        self.http[usize::from(has_tls)].get_or_init(|| {
            let build = |it: reqwest::ClientBuilder| it.redirect(Policy::none()).build();
            let pem = self.authority.get().map(|root| root.certificate.as_bytes());
            let own = || pem.and_then(|pem| Certificate::from_pem(pem).ok());
            // Where the system has no certificates, only the cluster's own are trusted.
            let trusting = has_tls.then(|| build(self.trust.builder().tls_certs_merge(own())).ok());
            trusting.flatten().unwrap_or_else(|| {
                let builder = creel_client::http::plain().tls_certs_merge(own());
                build(builder).expect("it reads no files or settings")
            })
        })
    }
}

/// `what` is on a node, which cannot be used for this `cause`.
pub(super) fn unreachable(what: &str, node: &NodeRecord, cause: impl std::fmt::Display) -> Problem {
    let node = &node.description;
    let url = node.url();
    let detail = format!("{what} on node {}, at {url}, which {cause}", node.name);
    Problem::new(Code::NodeUnreachable, detail)
}

impl Service {
    pub(super) fn node_request(
        &self,
        method: Method,
        node: &NodeRecord,
        id: ContainerId,
        route: &str,
    ) -> RequestBuilder {
        let url = format!("{}/v1/containers/{id}/{route}", node.description.url());
        let request = self.node_client.http(node.description.tls).request(method, url);
        request.bearer_auth(self.tokens.for_calling_node(&node.identity).expose())
    }

    /// The container and its node, unless it can have no process.
    pub(super) async fn node_running(
        &self,
        id: ContainerId,
    ) -> Result<(ContainerHistory, NodeRecord), Problem> {
        let (history, node) = self.stored_container(id).await?;
        if let state @ (ContainerState::Granted | ContainerState::Completed) = history.state() {
            return Err(Problem::new(
                Code::NotRunning,
                format!("{id} has no process: it is {state}"),
            ));
        }
        Ok((history, node))
    }

    /// Opens the stream at the node's `route`, which leads on to the container's supervisor.
    pub(super) async fn open_stream(
        &self,
        id: ContainerId,
        route: &str,
        query: &(impl Serialize + Sync),
    ) -> Result<Upgraded, Problem> {
        let (_, node) = self.node_running(id).await?;
        let unreachable = |cause: String| unreachable("the container is", &node, cause);
        let request = self.node_request(Method::GET, &node, id, route).query(query);
        let request = request.header(CONNECTION, "upgrade").header(UPGRADE, STREAM_PROTOCOL);
        let response = send(request).await.map_err(unreachable)?;
        match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => {
                response.upgrade().await.map_err(|_| unreachable("closed the stream".to_owned()))
            }
            _ => Err(refusal_of(response, &node).await),
        }
    }

    pub async fn signal(
        &self,
        manager: AppManager,
        id: ContainerId,
        call: SignalCall,
    ) -> Result<Container, Problem> {
        const WHAT: &str = "the container is";
        let attempt = manager.attempt();
        self.read(move |scheduler, _| scheduler.check_attempt(id.app, attempt)).await??;
        let (history, node) = self.stored_container(id).await?;
        let not_running = |state| {
            Problem::new(Code::NotRunning, format!("{id} has no process to signal: it is {state}"))
        };
        if let state @ (ContainerState::Granted | ContainerState::Completed) = history.state() {
            return Err(not_running(state.as_str()));
        }
        // First, so that no signal is sent unrecorded.
        let audit = AuditRecord::new(manager.name(), Action::ContainerSignalled, id);
        self.note(audit.with(as_given(&call))).await?;
        let sent = send(self.node_request(Method::POST, &node, id, "signal").json(&call)).await;
        match sent.map_err(|cause| unreachable(WHAT, &node, cause))?.status() {
            StatusCode::NO_CONTENT => Ok(self.with_usage(history, &node, false)),
            StatusCode::CONFLICT => Err(not_running("starting, or has just ended")),
            StatusCode::NOT_FOUND => {
                Err(unreachable(WHAT, &node, "is too old a release to take signals"))
            }
            status => Err(unreachable(WHAT, &node, format_args!("answered {status}"))),
        }
    }
}

/// What to tell the caller, whose call the node has refused.
pub(super) async fn refusal_of(response: Response, node: &NodeRecord) -> Problem {
    let status = response.status();
    if status == StatusCode::NOT_FOUND {
        let name = &node.description.name;
        let detail = format!("node {name} is of an earlier release, which lacks that stream");
        return Problem::new(Code::Unsupported, detail);
    }
    let other = || unreachable("the container is", node, format_args!("answered {status}"));
    refusal_for_caller(response).await.unwrap_or_else(other)
}

/// A node's refusal, unless it is about the resource manager's own call.
async fn refusal_for_caller(response: Response) -> Option<Problem> {
    response.content_length().filter(|bytes| *bytes <= MAX_PROBLEM_BYTES)?;
    let read = tokio::time::timeout(NODE_TIMEOUT, response.json::<ProblemDocument>());
    let problem = Problem::from(read.await.ok()?.ok()?);
    matches!(
        problem.code,
        Code::NotRunning | Code::Unsupported | Code::Unavailable | Code::InvalidParameter
    )
    .then_some(problem)
}

/// The error is a clause about the node.
pub(super) async fn send(request: RequestBuilder) -> Result<Response, String> {
    release_permit();
    tokio::time::timeout(NODE_TIMEOUT, request.send())
        .await
        .map_err(|_| format!("did not answer in {}s", NODE_TIMEOUT.as_secs()))?
        .map_err(|error| format!("cannot be reached: {}", anyhow::Error::from(error).root_cause()))
}
