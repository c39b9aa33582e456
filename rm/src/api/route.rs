//! Pairs each handler with its description, which is built only for the OpenAPI document.
//! Building them all at the start would be a sixth of an idle resource manager's memory.

use std::sync::Arc;

use axum::handler::Handler;
use axum::routing::MethodRouter;
use utoipa_axum::PathItemExt;
use utoipa_axum::router::UtoipaMethodRouter;

use crate::service::Service;

type Describe = fn() -> UtoipaMethodRouter<Arc<Service>>;

pub struct Route {
    pub path: String,
    pub handler: MethodRouter<Arc<Service>>,
    pub describe: Describe,
}

impl Route {
    pub fn new<P: utoipa::Path, T: 'static>(
        _: P,
        handler: impl Handler<T, Arc<Service>>,
        describe: Describe,
    ) -> Self {
        let methods = P::methods().into_iter().map(|method| method.to_method_filter());
        let handler = methods.fold(MethodRouter::new(), |all, it| all.on(it, handler.clone()));
        Self { path: P::path(), handler, describe }
    }
}

/// The [`Route`]s of handlers that have `#[utoipa::path]`.
macro_rules! routes {
    ($($handler:ident),+ $(,)?) => {
        utoipa_axum::paste! {
            vec![$(
                $crate::api::Route::new([<__path_ $handler>], $handler, || utoipa_axum::routes!($handler))
            ),+]
        }
    };
}
pub(super) use routes;
