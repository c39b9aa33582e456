//! One method for each route.

use std::time::Duration;

use creel_common::ids::{AppId, ContainerId, RequestId};
use creel_common::names::HostName;
use creel_common::problem::Code;
use creel_common::wire::{
    AllocateCall, AllocateReply, App, AppChange, AppsQuery, AuditEntry, AuditQuery, Check, Cluster,
    ConfirmCall, Confirmed, Container, ContainersQuery, DailyUsage, DailyUsageQuery, DrainCall,
    DryRun, DryRunResult, Events, EventsQuery, Explanation, FinishCall, Heartbeat, IssuedToken,
    LabelsCall, LogsQuery, Node, NodeRegistration, NodeSession, NodesQuery, Orders, Page,
    PageQuery, Queue, RecordingQuery, RegisterCall, Registered, RelayCall, ReloadPreview,
    ReloadQuery, Reloaded, RequestStatus, RequestsQuery, ResolvedTag, RevokedToken,
    STREAM_PROTOCOL, SignalCall, StreamLogQuery, Submission, Submitted, TokenCall, TokenInfo,
    UsageQuery, UsageTotal, YarnAccess,
};
use reqwest::header::{CONNECTION, UPGRADE};
use reqwest::{Method, RequestBuilder};

use crate::transport::REPLY_TIMEOUT;
use crate::{Backoff, Client, Download, Error, Log};

/// Short, so that a node tries a dead connection again well before it is taken for lost.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);

impl Client {
    fn get(&self, segments: &[&str]) -> RequestBuilder {
        self.request(Method::GET, segments)
    }

    fn post(&self, segments: &[&str], body: &impl serde::Serialize) -> RequestBuilder {
        self.request(Method::POST, segments).json(body)
    }

    /// With an `idempotency_key`, the call is safe to repeat.
    pub async fn submit(
        &self,
        submission: &Submission,
        idempotency_key: Option<&str>,
    ) -> Result<Submitted, Error> {
        let request = self.post(&["apps"], submission);
        self.reply(match idempotency_key {
            Some(key) => request.header("Idempotency-Key", key),
            None => request,
        })
        .await
    }

    /// Submits under a new idempotency key, and tries again for a moment if no reply comes.
    /// Each try has waited out a failover already.
    pub async fn submit_once(&self, submission: &Submission) -> Result<Submitted, Error> {
        const RETRIES: usize = 6;
        let (key, mut backoff) = (uuid::Uuid::new_v4().to_string(), Backoff::default());
        for _ in 0..RETRIES {
            match self.submit(submission, Some(&key)).await {
                Err(error) if error.is_transient() && error.code() != Some(Code::NotLeader) => {
                    backoff.pause().await
                }
                result => return result,
            }
        }
        self.submit(submission, Some(&key)).await
    }

    pub async fn register(&self, app: AppId, call: &RegisterCall) -> Result<Registered, Error> {
        self.reply(self.post(&["apps", &app.to_string(), "register"], call)).await
    }

    pub async fn allocate(&self, app: AppId, call: &AllocateCall) -> Result<AllocateReply, Error> {
        let timeout = REPLY_TIMEOUT + call.wait.unwrap_or_default().duration();
        self.reply_within(timeout, self.post(&["apps", &app.to_string(), "allocate"], call)).await
    }

    pub async fn finish(&self, app: AppId, call: &FinishCall) -> Result<App, Error> {
        self.reply(self.post(&["apps", &app.to_string(), "finish"], call)).await
    }

    pub async fn change(&self, app: AppId, change: &AppChange) -> Result<App, Error> {
        self.reply(self.request(Method::PATCH, &["apps", &app.to_string()]).json(change)).await
    }

    pub async fn explain(&self, app: AppId, query: &PageQuery) -> Result<Explanation, Error> {
        self.reply(self.get(&["apps", &app.to_string(), "explain"]).query(query)).await
    }

    pub async fn dry_run(&self, call: &DryRun) -> Result<DryRunResult, Error> {
        self.reply(self.post(&["explain"], call)).await
    }

    pub async fn kill(&self, app: AppId) -> Result<App, Error> {
        self.reply(self.request(Method::DELETE, &["apps", &app.to_string()])).await
    }

    pub async fn app(&self, app: AppId) -> Result<App, Error> {
        self.reply(self.get(&["apps", &app.to_string()])).await
    }

    pub async fn apps(&self, query: &AppsQuery) -> Result<Page<App>, Error> {
        self.reply(self.get(&["apps"]).query(query)).await
    }

    pub async fn request_status(&self, app: AppId, id: &RequestId) -> Result<RequestStatus, Error> {
        self.reply(self.get(&["apps", &app.to_string(), "requests", id.as_str()])).await
    }

    pub async fn requests(
        &self,
        app: AppId,
        query: &RequestsQuery,
    ) -> Result<Page<RequestStatus>, Error> {
        self.reply(self.get(&["apps", &app.to_string(), "requests"]).query(query)).await
    }

    pub async fn container(&self, id: ContainerId) -> Result<Container, Error> {
        self.reply(self.get(&["containers", &id.to_string()])).await
    }

    pub async fn containers(
        &self,
        app: AppId,
        query: &ContainersQuery,
    ) -> Result<Page<Container>, Error> {
        self.reply(self.get(&["apps", &app.to_string(), "containers"]).query(query)).await
    }

    /// It has no time limit, since a log may be long, or followed.
    pub async fn logs(&self, id: ContainerId, query: &LogsQuery) -> Result<Log, Error> {
        let response =
            self.send(self.get(&["containers", &id.to_string(), "logs"]).query(query)).await?;
        Ok(Log::in_body(self, response))
    }

    /// A running container's output, from its supervisor, on a connection of its own. It may end
    /// before the log does, and [`Self::logs`] has the rest.
    pub async fn stream_log(&self, id: ContainerId, query: &StreamLogQuery) -> Result<Log, Error> {
        let request = self.get(&["containers", &id.to_string(), "logs", "stream"]).query(query);
        let request = request.header(CONNECTION, "upgrade").header(UPGRADE, STREAM_PROTOCOL);
        Log::in_stream(self, self.send(request).await?).await
    }

    pub async fn signal(&self, id: ContainerId, call: &SignalCall) -> Result<Container, Error> {
        self.reply(self.post(&["containers", &id.to_string(), "signal"], call)).await
    }

    pub async fn cluster(&self) -> Result<Cluster, Error> {
        self.reply(self.get(&["cluster"])).await
    }

    pub async fn node(&self, name: &HostName) -> Result<Node, Error> {
        self.reply(self.get(&["nodes", name.as_str()])).await
    }

    pub async fn nodes(&self, query: &NodesQuery) -> Result<Page<Node>, Error> {
        self.reply(self.get(&["nodes"]).query(query)).await
    }

    pub async fn queue(&self, path: &str) -> Result<Queue, Error> {
        self.reply(self.get(&["queues", path])).await
    }

    pub async fn queues(&self, query: &PageQuery) -> Result<Page<Queue>, Error> {
        self.reply(self.get(&["queues"]).query(query)).await
    }

    pub async fn usage(&self, query: &UsageQuery) -> Result<Page<UsageTotal>, Error> {
        self.reply(self.get(&["usage"]).query(query)).await
    }

    pub async fn daily_usage(&self, query: &DailyUsageQuery) -> Result<Page<DailyUsage>, Error> {
        self.reply(self.get(&["usage", "daily"]).query(query)).await
    }

    pub async fn events(&self, query: &EventsQuery) -> Result<Events, Error> {
        let timeout = REPLY_TIMEOUT + query.wait.unwrap_or_default().duration();
        self.reply_within(timeout, self.get(&["events"]).query(query)).await
    }

    pub async fn issue_token(&self, call: &TokenCall) -> Result<IssuedToken, Error> {
        self.reply(self.post(&["admin", "tokens"], call)).await
    }

    pub async fn tokens(&self, query: &PageQuery) -> Result<Page<TokenInfo>, Error> {
        self.reply(self.get(&["admin", "tokens"]).query(query)).await
    }

    pub async fn revoke_token(&self, id: &str) -> Result<RevokedToken, Error> {
        self.reply(self.request(Method::DELETE, &["admin", "tokens", id])).await
    }

    pub async fn confirm_tokens(&self, call: &ConfirmCall) -> Result<Confirmed, Error> {
        self.reply(self.post(&["admin", "tokens", "confirm"], call)).await
    }

    pub async fn audit(&self, query: &AuditQuery) -> Result<Page<AuditEntry>, Error> {
        self.reply(self.get(&["admin", "audit"]).query(query)).await
    }

    pub async fn reload(&self) -> Result<Reloaded, Error> {
        self.reply(self.request(Method::POST, &["admin", "reload"])).await
    }

    pub async fn preview_reload(&self) -> Result<ReloadPreview, Error> {
        self.reply(self.request(Method::POST, &["admin", "reload", "dry-run"])).await
    }

    /// A reload that may drop access lists, limits or every queue.
    pub async fn force_reload(&self) -> Result<Reloaded, Error> {
        let request = self.request(Method::POST, &["admin", "reload"]);
        self.reply(request.query(&ReloadQuery { force: Some(true) })).await
    }

    /// It has no time limit, since a database may be large.
    pub async fn backup(&self) -> Result<Download, Error> {
        let response = self.send(self.request(Method::POST, &["admin", "backup"])).await?;
        Ok(Download(Log::in_body(self, response)))
    }

    pub async fn recording(&self, query: &RecordingQuery) -> Result<Download, Error> {
        let response = self.send(self.get(&["admin", "recording"]).query(query)).await?;
        Ok(Download(Log::in_body(self, response)))
    }

    pub async fn whoami(&self) -> Result<creel_common::wire::Whoami, Error> {
        self.reply(self.get(&["whoami"])).await
    }

    pub async fn check(&self) -> Result<Check, Error> {
        self.reply(self.get(&["admin", "check"])).await
    }

    pub async fn label_node(&self, name: &HostName, call: &LabelsCall) -> Result<Node, Error> {
        self.reply(self.request(Method::PUT, &["nodes", name.as_str(), "labels"]).json(call)).await
    }

    pub async fn drain_node(&self, name: &HostName, call: &DrainCall) -> Result<Node, Error> {
        self.reply(self.post(&["nodes", name.as_str(), "drain"], call)).await
    }

    pub async fn undrain_node(&self, name: &HostName) -> Result<Node, Error> {
        self.reply(self.request(Method::DELETE, &["nodes", name.as_str(), "drain"])).await
    }

    pub async fn remove_node(&self, name: &HostName) -> Result<(), Error> {
        self.send(self.request(Method::DELETE, &["nodes", name.as_str()]).timeout(REPLY_TIMEOUT))
            .await
            .map(drop)
    }

    pub async fn register_node(
        &self,
        registration: &NodeRegistration,
    ) -> Result<NodeSession, Error> {
        self.reply(self.post(&["nodes"], registration)).await
    }

    pub async fn relay(&self, id: ContainerId, call: &RelayCall) -> Result<Container, Error> {
        self.reply(self.post(&["containers", &id.to_string(), "relay"], call)).await
    }

    pub async fn resolve_tag(
        &self,
        id: ContainerId,
        call: &ResolvedTag,
    ) -> Result<ResolvedTag, Error> {
        self.reply(self.post(&["containers", &id.to_string(), "image"], call)).await
    }

    pub async fn yarn_access(&self) -> Result<YarnAccess, Error> {
        self.reply(self.request(Method::POST, &["yarn", "access"])).await
    }

    pub async fn heartbeat(&self, name: &HostName, heartbeat: &Heartbeat) -> Result<Orders, Error> {
        let timeout = HEARTBEAT_TIMEOUT + heartbeat.wait.unwrap_or_default().duration();
        self.reply_within(timeout, self.post(&["nodes", name.as_str(), "heartbeat"], heartbeat))
            .await
    }
}
