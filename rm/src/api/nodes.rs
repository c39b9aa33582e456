//! Nodes, and the protocol that their managers speak.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use creel_common::names::HostName;
use creel_common::problem::Problem;
use creel_common::server::{Body, Query, acquire_all_permits, json_reply, page_reply};
use creel_common::wire::{
    DrainCall, Heartbeat, LabelsCall, Node, NodeRegistration, NodeSession, NodesQuery, Orders,
    Page, PageQuery, RackLoad, Tenant,
};

use super::extract::{As, NodeInPath};
use super::route::routes;
use super::{Reply, Route, State};
use crate::service::access::{Admin, JoinedNode, NodeReader, Reader, Registrant};

pub fn routes() -> Vec<Route> {
    routes![
        list_nodes,
        register_node,
        get_node,
        list_tenants,
        list_racks,
        remove_node,
        label_node,
        drain_node,
        undrain_node,
        heartbeat
    ]
}

/// List nodes
#[utoipa::path(get, path = "/v1/nodes", tag = "nodes", params(NodesQuery),
    responses((status = 200, description = "A page of nodes, by name.", body = Page<Node>)))]
async fn list_nodes(
    service: State,
    As(reader): As<NodeReader>,
    Query(query): Query<NodesQuery>,
) -> Result<Response, Problem> {
    acquire_all_permits().await?;
    page_reply(service.nodes(reader, query).await?)
}

/// Read a node
#[utoipa::path(get, path = "/v1/nodes/{name}", tag = "nodes", params(("name" = HostName, Path)),
    responses((status = 200, description = "The node.", body = Node)))]
async fn get_node(
    service: State,
    As(reader): As<NodeReader>,
    NodeInPath(name): NodeInPath,
) -> Reply<Node> {
    service.node(reader, name).await.map(Json)
}

/// List a node's live containers
///
/// One whose application the caller could not list is shown without its owner.
#[utoipa::path(get, path = "/v1/nodes/{name}/containers", tag = "nodes", params(("name" = HostName, Path), PageQuery),
    responses((status = 200, description = "A page of containers.", body = Page<Tenant>)))]
async fn list_tenants(
    service: State,
    As(reader): As<Reader>,
    NodeInPath(name): NodeInPath,
    Query(query): Query<PageQuery>,
) -> Reply<Page<Tenant>> {
    acquire_all_permits().await?;
    service.node_containers(reader, name, query).await.map(Json)
}

/// List racks, with how full each node is
#[utoipa::path(get, path = "/v1/racks", tag = "nodes", params(PageQuery),
    responses((status = 200, description = "A page of racks, by path.", body = Page<RackLoad>)))]
async fn list_racks(
    service: State,
    As(reader): As<NodeReader>,
    Query(query): Query<PageQuery>,
) -> Reply<Page<RackLoad>> {
    acquire_all_permits().await?;
    service.racks(reader, query).await.map(Json)
}

/// Set the operator's labels of a node
///
/// They are stored, and win over the node's own. Waiting requests react at once, and running containers stay.
#[utoipa::path(put, path = "/v1/nodes/{name}/labels", tag = "admin", params(("name" = HostName, Path)), request_body = LabelsCall,
    responses((status = 200, description = "The node.", body = Node)))]
async fn label_node(
    service: State,
    As(admin): As<Admin>,
    NodeInPath(name): NodeInPath,
    Body(call): Body<LabelsCall>,
) -> Reply<Node> {
    service.label_node(admin, name, call).await.map(Json)
}

/// Drain a node
///
/// It gets no more work, across restarts too. With a deadline, its containers have notice now and are stopped then.
#[utoipa::path(post, path = "/v1/nodes/{name}/drain", tag = "admin", params(("name" = HostName, Path)), request_body = DrainCall,
    responses((status = 200, description = "The node.", body = Node)))]
async fn drain_node(
    service: State,
    As(admin): As<Admin>,
    NodeInPath(name): NodeInPath,
    Body(call): Body<DrainCall>,
) -> Reply<Node> {
    service.drain_node(admin, name, call).await.map(Json)
}

/// Undo a drain
#[utoipa::path(delete, path = "/v1/nodes/{name}/drain", tag = "admin", params(("name" = HostName, Path)),
    responses((status = 200, description = "The node.", body = Node)))]
async fn undrain_node(
    service: State,
    As(admin): As<Admin>,
    NodeInPath(name): NodeInPath,
) -> Reply<Node> {
    service.undrain_node(admin, name).await.map(Json)
}

/// Remove a lost or drained node
///
/// Its node manager exits, and its name is free for another data directory.
#[utoipa::path(delete, path = "/v1/nodes/{name}", tag = "admin", params(("name" = HostName, Path)),
    responses((status = 204, description = "It is removed.")))]
async fn remove_node(
    service: State,
    As(admin): As<Admin>,
    NodeInPath(name): NodeInPath,
) -> Result<StatusCode, Problem> {
    service.remove_node(admin, name).await.map(|()| StatusCode::NO_CONTENT)
}

/// Register a node
///
/// The first registration binds the name to `identity`, and another claimant gets 409.
#[utoipa::path(post, path = "/v1/nodes", tag = "node protocol", request_body = NodeRegistration,
    responses((status = 200, description = "The new session.", body = NodeSession)))]
async fn register_node(
    service: State,
    As(registrant): As<Registrant>,
    Body(registration): Body<NodeRegistration>,
) -> Reply<NodeSession> {
    registration.check_size()?;
    service.register_node(registrant, registration).await.map(Json)
}

/// Report containers, and wait for orders
///
/// A 409 `register_again` means that the session is over.
#[utoipa::path(post, path = "/v1/nodes/{name}/heartbeat", tag = "node protocol", params(("name" = HostName, Path)), request_body = Heartbeat,
    responses((status = 200, description = "The unacknowledged orders.", body = Orders)))]
async fn heartbeat(
    service: State,
    As(node): As<JoinedNode>,
    NodeInPath(name): NodeInPath,
    Body(heartbeat): Body<Heartbeat>,
) -> Result<Response, Problem> {
    const BYTES_PER_LAUNCH: usize = 640;
    let orders = service.heartbeat(node, name, heartbeat).await?;
    json_reply(&orders, 64 + BYTES_PER_LAUNCH * orders.launch.len())
}
