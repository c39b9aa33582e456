//! YARN's routes for containers' logs. Those of its nodes are here too, and nodes send callers on.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{Path, Request, State};
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use creel_common::ids::ContainerId;
use creel_common::text::quoted;
use creel_common::wire::{LogFile, LogsQuery, MAX_PAGE_ITEMS, PageQuery};
use creel_rm::service::Service;
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::attempts::container_id;
use super::call::Call;
use super::reply::{Fault, Format, Reply};
use crate::convert::node_id;

const PATHS: [&str; 5] = [
    "/ws/v1/cluster/containers/{id}/logs",
    "/ws/v1/cluster/containers/{id}/logs/{*file}",
    "/ws/v1/node/containers/{id}/logs",
    "/ws/v1/node/containers/{id}/logs/{*file}",
    "/ws/v1/node/containerlogs/{id}/{*file}",
];

pub fn router() -> Router<Arc<Service>> {
    PATHS.into_iter().fold(Router::new(), |router, path| router.route(path, get(answer)))
}

async fn answer(
    State(service): State<Arc<Service>>,
    Path(named): Path<HashMap<String, String>>,
    request: Request,
) -> Response {
    let format = Format::wanted_by(request.headers());
    let reply = async {
        let (call, _) = Call::authenticate(service, request).await?;
        let id = container_id(named.get("id").map_or("", String::as_str))?;
        let (files, node) = (files_of(&call, id).await?, node_of(&call, id).await?);
        let Some(name) = named.get("file") else {
            return Ok(list(id, &node, files).into_response(format));
        };
        let missing = || Fault::not_found(format!("{id} has no log {}", quoted(name)));
        read(&call, id, &node, files.into_iter().find(|it| it.name == *name).ok_or_else(missing)?)
            .await
    };
    Box::pin(reply).await.unwrap_or_else(|fault| fault.into_response(format))
}

async fn files_of(call: &Call, id: ContainerId) -> Result<Vec<LogFile>, Fault> {
    let (mut files, mut after) = (Vec::new(), None);
    loop {
        let query = PageQuery { limit: Some(MAX_PAGE_ITEMS), after };
        let page = call.service.log_files(call.app_manager(id.app).await?, id, query).await?;
        files.extend(page.items);
        after = page.next;
        if after.is_none() {
            return Ok(files);
        }
    }
}

async fn node_of(call: &Call, id: ContainerId) -> Result<String, Fault> {
    let (_, node) = call.service.container_history(call.app_reader(id.app).await?, id).await?;
    Ok(node_id(&node))
}

fn list(id: ContainerId, node: &str, files: Vec<LogFile>) -> Reply {
    let file = |LogFile { name, bytes }| json!({"fileName": name, "fileSize": bytes.to_string(), "lastModifiedTime": "N/A"});
    let files = Vec::from_iter(files.into_iter().map(file));
    let info = json!({"containerLogInfo": files, "logAggregationType": "LOCAL", "containerId": id, "nodeId": node});
    Reply::bare("containerLogsInfoes", json!({"containerLogsInfo": info}))
}

/// Between the lines that YARN puts around it. `size` is so many of its first bytes or, below 0, of its last.
async fn read(
    call: &Call,
    id: ContainerId,
    node: &str,
    LogFile { name, bytes }: LogFile,
) -> Result<Response, Fault> {
    let size = call.number::<i64>("size")?.unwrap_or(i64::MAX);
    let mut room = size.unsigned_abs().min(bytes) as usize;
    let offset = if size < 0 { bytes - room as u64 } else { 0 };
    let query = LogsQuery { file: Some(name.clone()), offset, ..LogsQuery::default() };
    let (_, body) = call.service.logs(call.app_manager(id.app).await?, id, query).await?;
    let pieces = body.into_data_stream().scan((), move |(), piece| {
        let piece = (room > 0).then(|| piece.map(|mut it| it.split_to(room.min(it.len()))));
        room -= piece.iter().flatten().map(Bytes::len).sum::<usize>();
        std::future::ready(piece)
    });
    let before = format!(
        "Container: {id} on {node}\nLogAggregationType: LOCAL\nLogType:{name}\nLogLastModifiedTime:N/A\nLogLength:{bytes}\nLogContents:\n"
    );
    let [before, after] =
        [before, format!("End of LogType:{name}\n")].map(|it| stream::iter([Ok(it.into())]));
    let headers =
        [(CONTENT_TYPE, "text/plain; charset=utf-8"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(before.chain(pieces).chain(after))).into_response())
}
