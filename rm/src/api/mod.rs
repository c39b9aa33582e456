//! The REST API. Handlers only parse: who may call, and what happens, is for `service` to say.

mod admin;
mod apps;
mod cluster;
mod containers;
mod extract;
mod nodes;
mod openapi;

use std::sync::Arc;

use axum::{Json, Router};
use creel_common::problem::Problem;
use utoipa_axum::router::OpenApiRouter;

pub use openapi::openapi_json;

use crate::service::Service;

type Routes = OpenApiRouter<Arc<Service>>;
type State = axum::extract::State<Arc<Service>>;
type Reply<T> = Result<Json<T>, Problem>;

fn routes() -> Routes {
    [
        apps::routes(),
        containers::routes(),
        nodes::routes(),
        cluster::routes(),
        admin::routes(),
        openapi::routes(),
    ]
    .into_iter()
    .fold(Routes::new(), Routes::merge)
}

pub fn router(service: Arc<Service>) -> Router {
    Router::from(routes()).with_state(service)
}
