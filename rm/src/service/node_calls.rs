//! Calls that the resource manager makes to a node, for a user.

use std::sync::OnceLock;
use std::time::Duration;

use creel_client::Trust;
use creel_common::ids::ContainerId;
use creel_common::lifecycle::{Action, ContainerState};
use creel_common::problem::{Code, Problem};
use creel_common::server::end_turn;
use creel_common::wire::{Container, SignalCall};
use creel_scheduler::{Deed, NodeRecord};
use reqwest::redirect::Policy;
use reqwest::{Method, RequestBuilder, Response, StatusCode};

use super::Service;
use super::access::AppManager;
use super::audit::as_given;

const NODE_TIMEOUT: Duration = Duration::from_secs(10);

/// Calls node managers, and goes nowhere else whatever they answer.
pub struct NodeClient {
    trust: Trust,
    /// Without TLS and with it. Each is set up at its first call, which an idle resource manager never makes.
    http: [OnceLock<reqwest::Client>; 2],
}

impl NodeClient {
    pub fn new(trust: Trust) -> Self {
        Self { trust, http: Default::default() }
    }

    fn http(&self, has_tls: bool) -> &reqwest::Client {
        self.http[usize::from(has_tls)].get_or_init(|| {
            let build = |it: reqwest::ClientBuilder| it.redirect(Policy::none()).build();
            // Where the system has no certificates, none is trusted, and each call says so.
            let trusting = has_tls.then(|| build(self.trust.builder()).ok()).flatten();
            trusting.unwrap_or_else(|| {
                build(creel_client::http::plain()).expect("it reads no certificates or settings")
            })
        })
    }
}

/// `what` is on a node, which cannot be used for this `cause`.
pub(super) fn unreachable(what: &str, node: &NodeRecord, cause: impl std::fmt::Display) -> Problem {
    let node = &node.description;
    let url = node.url();
    Problem::new(
        Code::NodeUnreachable,
        format!("{what} on node {}, at {url}, which {cause}", node.name),
    )
}

impl Service {
    pub(super) fn node_request(
        &self,
        method: Method,
        node: &NodeRecord,
        id: ContainerId,
        route: &str,
    ) -> RequestBuilder {
        let base = node.description.url();
        let request = self
            .node_client
            .http(node.description.tls)
            .request(method, format!("{base}/v1/containers/{id}/{route}"));
        request.bearer_auth(self.tokens.for_calling_node(&node.identity).expose())
    }

    pub async fn signal(
        &self,
        manager: AppManager,
        id: ContainerId,
        call: SignalCall,
    ) -> Result<Container, Problem> {
        const WHAT: &str = "the container is";
        let attempt = manager.attempt();
        self.call(move |scheduler, _| scheduler.check_attempt(id.app, attempt)).await??;
        let (history, node) = self.stored_container(id).await?;
        let not_running = |state| {
            Problem::new(Code::NotRunning, format!("{id} has no process to signal: it is {state}"))
        };
        if let state @ (ContainerState::Granted | ContainerState::Completed) = history.state() {
            return Err(not_running(state.as_str()));
        }
        // First, so that no signal is sent unrecorded.
        let deed = Deed::new(manager.name(), Action::ContainerSignalled, id);
        self.note(deed.with(as_given(&call))).await?;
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

/// The error is a clause about the node.
pub(super) async fn send(request: RequestBuilder) -> Result<Response, String> {
    end_turn();
    tokio::time::timeout(NODE_TIMEOUT, request.send())
        .await
        .map_err(|_| format!("did not answer in {}s", NODE_TIMEOUT.as_secs()))?
        .map_err(|error| format!("cannot be reached: {}", anyhow::Error::from(error).root_cause()))
}
