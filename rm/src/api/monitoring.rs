//! Watching the cluster: its metrics, events, usage and history.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::http::HeaderMap;
use axum::http::header::{ACCEPT, AUTHORIZATION};
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use creel_common::problem::Problem;
use creel_common::server::metrics::Scrape;
use creel_common::server::{Query, acquire_all_permits, bearer_token, check_room_to_stream};
use creel_common::time::Span;
use creel_common::wire::{
    ClusterEvent, DailyUsage, DailyUsageQuery, Events, EventsQuery, History, HistoryQuery, Page,
    UsageQuery, UsageTotal,
};
use futures_util::{Stream, StreamExt, stream};

use super::extract::As;
use super::route::routes;
use super::{Reply, Route, State};
use crate::service::access::{Caller, Reader, Right};
use crate::service::{Service, Subscription};

/// So often a quiet stream tells its position, which also keeps proxies from closing it.
const QUIET_TIME: Span = Span::from_secs(10);

pub fn routes() -> Vec<Route> {
    routes![metrics, events, usage, daily_usage, history]
}

async fn reader(service: &Service, headers: &HeaderMap) -> Result<Reader, Problem> {
    Reader::of(service.authenticate(bearer_token(headers)?).await?)
}

/// Read the metrics
///
/// With `metrics.anonymous_reads`, it needs no token.
#[utoipa::path(get, path = "/metrics", tag = "cluster",
    responses((status = 200, description = "In Prometheus's text format.", content_type = "text/plain", body = String)))]
async fn metrics(service: State, headers: HeaderMap) -> Result<Scrape, Problem> {
    let is_open = service.config().metrics.anonymous_reads && !headers.contains_key(AUTHORIZATION);
    let reader =
        if is_open { Reader::of(Caller::Viewer)? } else { reader(&service, &headers).await? };
    acquire_all_permits().await?;
    Ok(service.metrics(reader).await)
}

/// Read or follow the cluster's events
///
/// With `Accept: text/event-stream` they are server-sent events, and `Last-Event-ID` takes the
/// place of `after`. A user is told of nodes, and of the applications that they could list.
#[utoipa::path(get, path = "/v1/events", tag = "cluster", params(EventsQuery),
    responses((status = 200, description = "The events after `after`.", content((Events = "application/json"), (String = "text/event-stream")))))]
async fn events(
    service: State,
    As(reader): As<Reader>,
    headers: HeaderMap,
    Query(mut query): Query<EventsQuery>,
) -> Result<Response, Problem> {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    query.after = header("last-event-id").map(str::to_owned).or(query.after);
    let is_stream = header(ACCEPT.as_str()).is_some_and(|it| it.contains("text/event-stream"));
    let mut subscription = service.subscribe(&query)?;
    let wait = query.wait.filter(|_| !is_stream);
    if is_stream || wait > Some(Span::ZERO) {
        check_room_to_stream()?;
    }
    let items = service.events(&reader, &mut subscription, wait).await?;
    if is_stream {
        return Ok(Sse::new(follow(service.0, headers, subscription, items)).into_response());
    }
    // The token may have stopped working during the wait.
    self::reader(&service, &headers).await?;
    Ok(Json(Events { items, next: subscription.cursor(), more: subscription.is_behind })
        .into_response())
}

/// It ends at any refusal, which the client then meets as it connects again.
fn follow(
    service: Arc<Service>,
    headers: HeaderMap,
    subscription: Subscription,
    first: Vec<ClusterEvent>,
) -> impl Stream<Item = Result<Event, Infallible>> {
    let first = stream::iter(frames(&first, &subscription));
    let later =
        stream::unfold((service, headers, subscription), |(service, headers, mut it)| async {
            let caller = reader(&service, &headers).await.ok()?;
            let events = service.events(&caller, &mut it, Some(QUIET_TIME)).await.ok()?;
            reader(&service, &headers).await.ok()?;
            Some((stream::iter(frames(&events, &it)), (service, headers, it)))
        });
    first.chain(later.flatten()).map(Ok)
}

fn frames(events: &[ClusterEvent], subscription: &Subscription) -> Vec<Event> {
    if events.is_empty() {
        return vec![Event::default().id(subscription.cursor())];
    }
    let frame = |it: &ClusterEvent| {
        Event::default().id(&it.id).event(it.r#type.as_str()).json_data(it).ok()
    };
    events.iter().filter_map(frame).collect()
}

/// List resource-seconds by user, queue or application
///
/// Totals by user and by queue outlast the applications' records. A user is told of their own
/// usage, and of that in the queues which they administer.
#[utoipa::path(get, path = "/v1/usage", tag = "cluster", params(UsageQuery),
    responses((status = 200, description = "A page of totals.", body = Page<UsageTotal>)))]
async fn usage(
    service: State,
    As(reader): As<Reader>,
    Query(query): Query<UsageQuery>,
) -> Reply<Page<UsageTotal>> {
    acquire_all_permits().await?;
    service.usage(reader, query).await.map(Json)
}

/// List resource-seconds by day, user and queue
///
/// Days are in UTC, and today's figures run up to now. A user is told of their own usage, and of
/// that in the queues which they administer.
#[utoipa::path(get, path = "/v1/usage/daily", tag = "cluster", params(DailyUsageQuery),
    responses((status = 200, description = "A page, in that order.", body = Page<DailyUsage>)))]
async fn daily_usage(
    service: State,
    As(reader): As<Reader>,
    Query(query): Query<DailyUsageQuery>,
) -> Reply<Page<DailyUsage>> {
    acquire_all_permits().await?;
    service.daily_usage(reader, query).await.map(Json)
}

/// Read the cluster's use over time
#[utoipa::path(get, path = "/v1/cluster/history", tag = "cluster", params(HistoryQuery),
    responses((status = 200, description = "At most 301 samples.", body = History)))]
async fn history(
    service: State,
    As(reader): As<Reader>,
    Query(query): Query<HistoryQuery>,
) -> Reply<History> {
    service.history(reader, query).map(Json)
}
