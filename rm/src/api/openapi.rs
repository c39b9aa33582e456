//! The OpenAPI document, generated from the routes.

use std::sync::LazyLock;

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use creel_common::wire::{LogStream, ProblemDocument, UsageBy, WindowSize};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;

use super::route::routes;
use super::{Route, schemas};

#[derive(OpenApi)]
#[openapi(
    info(title = "Creel", description = "The REST API of Creel's resource manager."),
    security(("token" = [])),
    components(schemas(ProblemDocument, LogStream, UsageBy, WindowSize))
)]
struct Preamble;

pub fn routes() -> Vec<Route> {
    routes![get_openapi]
}

/// Read this document
#[utoipa::path(get, path = "/openapi.json", tag = "cluster", security(()),
    responses((status = 200, description = "The OpenAPI document.", content_type = "application/json", body = Object)))]
async fn get_openapi() -> impl IntoResponse {
    static DOCUMENT: LazyLock<String> = LazyLock::new(openapi_json);
    ([(CONTENT_TYPE, "application/json")], DOCUMENT.as_str())
}

/// The text of `docs/openapi.json`.
pub fn openapi_json() -> String {
    let routes = super::routes().fold(OpenApiRouter::new(), |all, it| all.routes((it.describe)()));
    let mut document = Preamble::openapi().merge_from(routes.into_openapi());
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);

    let refusal = ResponseBuilder::new()
        .description("The call was refused. `code` says why.")
        .content("application/problem+json", Content::new(Some(Ref::from_schema_name("Problem"))))
        .build();
    for path in document.paths.paths.values_mut() {
        let methods =
            [&mut path.get, &mut path.post, &mut path.put, &mut path.patch, &mut path.delete];
        for operation in methods.into_iter().flatten() {
            operation.responses.responses.insert("default".to_owned(), refusal.clone().into());
        }
    }
    let mut document = serde_json::to_value(document).expect("the document has only string keys");
    schemas::fit_for_generators(&mut document);
    format!("{document:#}\n")
}
