//! YARN's REST API, under `/ws/v1/cluster`.

mod actions;
mod apps;
mod attempts;
mod call;
mod cluster;
mod labels;
mod logs;
mod nodes;
mod reply;
mod report;
mod scheduler;
mod submit;
mod values;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::response::Response;
use axum::routing::any;
use creel_common::text::quoted;
use creel_rm::service::Service;

use call::Call;
use reply::{Fault, Format, Outcome};

const PREFIX: &str = "/ws/v1/cluster";

pub fn router() -> Router<Arc<Service>> {
    let paths = [PREFIX.to_owned(), format!("{PREFIX}/"), format!("{PREFIX}/{{*rest}}")];
    paths.iter().fold(logs::router(), |router, path| router.route(path, any(answer)))
}

async fn answer(State(service): State<Arc<Service>>, request: Request) -> Response {
    let format = Format::wanted_by(request.headers());
    // Boxed, since it has room for every route.
    match Box::pin(route(service, request)).await {
        Ok(reply) => reply.into_response(format),
        Err(fault) => fault.into_response(format),
    }
}

/// Declares each path, and the methods that it takes.
macro_rules! table {
    ($method:expr, $path:expr; $($pattern:pat => { $($verb:literal: $handler:expr),+ })+) => {
        match $path {
            $($pattern => match $method {
                $($verb => $handler.await,)+
                other => Err(Fault::wrong_method(other)),
            },)+
            other => Err(Fault::not_found(format!(
                "Creel does not have the route {} of YARN's API",
                quoted(&other.join("/"))
            ))),
        }
    };
}

async fn route(service: Arc<Service>, request: Request) -> Outcome {
    let (method, path) = (request.method().clone(), call::segments(request.uri().path()));
    let path = Vec::from_iter(path.iter().map(String::as_str));
    // Hadoop's own tools ask for this, and can send no token. It says only when the cluster began.
    if matches!(path[..], [] | ["info"])
        && method.is_safe()
        && !request.headers().contains_key(AUTHORIZATION)
    {
        return cluster::info(&service).await;
    }
    let (it, body) = Call::authenticate(service, request).await?;
    table! { if method == "HEAD" { "GET" } else { method.as_str() }, &path[..];
        [] | ["info"] => { "GET": cluster::info(&it.service) }
        ["userinfo"] => { "GET": cluster::user_info(&it) }
        ["metrics"] => { "GET": cluster::metrics(&it) }
        ["appstatistics"] => { "GET": cluster::app_statistics(&it) }
        ["scheduler"] => { "GET": scheduler::scheduler(&it) }
        ["apps"] => { "GET": apps::list(it), "POST": submit::submit(&it, body) }
        ["apps", "new-application"] => { "POST": submit::new_application(&it) }
        ["apps", id] => { "GET": apps::one(&it, id) }
        ["apps", id, "state"] => { "GET": actions::state(&it, id), "PUT": actions::kill(&it, id, body) }
        ["apps", id, "queue"] => { "GET": actions::queue(&it, id), "PUT": actions::move_to(&it, id, body) }
        ["apps", id, "priority"] => { "GET": actions::priority(&it, id), "PUT": actions::set_priority(&it, id, body) }
        ["apps", id, "timeouts"] => { "GET": actions::timeouts(&it, id) }
        ["apps", id, "timeouts", kind] => { "GET": actions::timeout(&it, id, kind) }
        ["apps", id, "timeout"] => { "PUT": actions::set_timeout(&it, id, body) }
        ["apps", id, "appattempts"] => { "GET": attempts::list(it, id) }
        ["apps", id, "appattempts", attempt] => { "GET": attempts::one(&it, id, attempt) }
        ["apps", id, "appattempts", attempt, "containers"] => { "GET": attempts::containers(it, id, attempt) }
        ["apps", id, "appattempts", attempt, "containers", one] => { "GET": attempts::container(&it, id, attempt, one) }
        ["containers", id, "signal", command] => { "POST": attempts::signal(&it, id, command) }
        ["nodes"] => { "GET": nodes::list(it) }
        ["nodes", id] => { "GET": nodes::one(&it, id) }
        ["nodes", id, "get-labels"] => { "GET": labels::of_node(&it, id) }
        ["nodes", id, "replace-labels"] => { "POST": labels::replace_on_node(&it, id) }
        ["get-node-labels"] => { "GET": labels::list(&it) }
        ["get-node-to-labels"] => { "GET": labels::by_node(&it) }
        ["label-mappings"] => { "GET": labels::mappings(&it) }
        ["add-node-labels"] => { "POST": labels::add(&it, body) }
        ["remove-node-labels"] => { "POST": labels::remove(&it) }
        ["replace-node-to-labels"] => { "POST": labels::replace_on_nodes(&it, body) }
    }
}
