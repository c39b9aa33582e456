//! Relays a container's output from its node, a piece at a time.

use std::time::Duration;

use axum::body::Bytes;
use creel_common::ids::ContainerId;
use creel_common::lifecycle::ContainerState;
use creel_common::problem::{Code, Problem};
use creel_common::wire::LogsQuery;
use futures_util::stream::{self, BoxStream, StreamExt};
use reqwest::StatusCode;

use super::Service;
use super::access::AppManager;

const NODE_TIMEOUT: Duration = Duration::from_secs(10);
const START_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub type LogBytes = BoxStream<'static, reqwest::Result<Bytes>>;

/// Calls node managers, and goes nowhere else whatever they answer.
pub struct NodeClient(reqwest::Client);

impl NodeClient {
    pub fn new() -> reqwest::Result<Self> {
        creel_client::http::plain().redirect(reqwest::redirect::Policy::none()).build().map(Self)
    }
}

impl Service {
    /// The output so far, which is empty for a container that never started.
    pub async fn logs(
        &self,
        _: AppManager,
        id: ContainerId,
        query: LogsQuery,
    ) -> Result<LogBytes, Problem> {
        let (history, node) = loop {
            let (history, node) = self.stored_container(id).await?;
            if !query.follow
                || history.container.start.is_some()
                || history.state() == ContainerState::Completed
            {
                break (history, node);
            }
            tokio::time::sleep(START_POLL_INTERVAL).await;
        };
        if history.container.launch.is_none() {
            return Ok(stream::empty().boxed());
        }

        let (name, base) =
            (&node.description.name, node.description.address.http_url(node.description.port));
        let unreachable = |cause: String| {
            Problem::new(
                Code::NodeUnreachable,
                format!("the logs are on node {name}, at {base}, which {cause}"),
            )
        };
        let request = (self.node_client.0.get(format!("{base}/v1/containers/{id}/logs")))
            .bearer_auth(self.tokens.for_calling_node(&node.identity).expose())
            .query(&query);
        let response = tokio::time::timeout(NODE_TIMEOUT, request.send())
            .await
            .map_err(|_| unreachable(format!("did not answer in {}s", NODE_TIMEOUT.as_secs())))?
            .map_err(|error| {
                unreachable(format!(
                    "cannot be reached: {}",
                    anyhow::Error::from(error).root_cause()
                ))
            })?;
        match response.status() {
            StatusCode::OK => {
                let pieces = stream::try_unfold(response, async |mut response| {
                    Ok(response.chunk().await?.map(|bytes| (bytes, response)))
                });
                Ok(pieces.boxed())
            }
            StatusCode::NOT_FOUND if history.container.start.is_none() => {
                Ok(stream::empty().boxed())
            }
            StatusCode::NOT_FOUND => Err(Problem::new(
                Code::NotFound,
                format!("node {name} no longer has the logs of {id}"),
            )),
            status => Err(unreachable(format!("answered {status}"))),
        }
    }
}
