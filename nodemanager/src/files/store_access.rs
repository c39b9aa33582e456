//! How this node reaches the cluster's store, for each of its containers.

use std::collections::HashMap;
use std::sync::Arc;

use creel_client::Client;
use creel_client::content::{Buffers, Content};
use creel_common::credentials::Secret;
use creel_common::ids::{AppId, ContainerId};
use creel_common::wire::ContentQuery;
use parking_lot::Mutex;
use tokio::sync::watch;

#[derive(Clone)]
pub struct StoreAccess {
    /// With connections of its own, so that no heartbeat waits behind a transfer.
    client: Client,
    /// The node's own, once it has joined.
    credential: watch::Sender<Option<Secret>>,
    buffers: Arc<Mutex<HashMap<AppId, Buffers>>>,
}

impl StoreAccess {
    pub fn new(client: Client) -> Self {
        Self { client, credential: watch::Sender::default(), buffers: Arc::default() }
    }

    pub fn on_joined(&self, credential: Secret) {
        self.credential.send_replace(Some(credential));
    }

    /// That of the container's owner. It waits until the node has joined, and then out any outage.
    pub async fn content_for(&self, id: ContainerId) -> Content {
        let mut changes = self.credential.subscribe();
        let credential = changes.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        let client =
            credential.map_or_else(|| self.client.clone(), |it| self.client.with_token(it));
        let mut all = self.buffers.lock();
        all.retain(|_, buffers| buffers.is_shared());
        let query = ContentQuery { container: Some(id), ..ContentQuery::default() };
        Content {
            patience: None,
            buffers: all.entry(id.app).or_default().clone(),
            ..Content::new(client, query)
        }
    }
}
