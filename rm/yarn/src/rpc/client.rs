//! The client protocol: its methods, and those that change an application.

use std::sync::Arc;

use creel_common::ids::{AppId, AttemptId, ContainerId};
use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::server::acquire_all_permits;
use creel_common::time::Timestamp;
use creel_common::wire::{AppChange, SignalCall};
use creel_hadoop::messages::{
    AboutAttempt, Empty, KillRequest, KillResponse, MoveRequest, NewTimeout, Priority,
    PriorityRequest, PriorityResponse, SignalRequest, TimeoutsRequest, TimeoutsResponse,
};
use creel_hadoop::{Call, Class, Exception, Peer};
use creel_rm::service::Service;
use creel_rm::service::access::{AppManager, AppReader, Caller, NodeReader, Reader, Right};
use creel_scheduler::NodeView;

use super::{Answer, Rpc, SignedIn, cluster, delegation, labels, methods, queues, reports, submit};
use crate::convert::{SIGNALS, lifetime};
use crate::gateways;
use crate::realm::SiteRealm;

/// Their replies may be large, however small the call is.
const LISTS: [&str; 9] = [
    "getApplications",
    "getContainers",
    "getClusterNodes",
    "getQueueInfo",
    "getNodeToLabels",
    "getLabelsToNodes",
    "getClusterNodeAttributes",
    "getNodesToAttributes",
    "getAttributesToNodes",
];

pub struct Client<'a> {
    pub service: &'a Arc<Service>,
    pub realm: Option<&'a SiteRealm>,
    pub caller: Caller,
    pub acts_for: Option<UserName>,
    /// A master, with its own token, is none.
    reader: Result<Reader, Problem>,
    pub peer: &'a Peer,
}

pub async fn answer(
    Rpc { service, realm }: &Rpc,
    SignedIn { caller, acts_for }: SignedIn,
    peer: &Peer,
    call: Call<'_>,
) -> Answer<Vec<u8>> {
    let client = Client {
        service,
        realm: realm.as_deref(),
        reader: Reader::of(caller.clone()),
        caller,
        acts_for,
        peer,
    };
    if LISTS.contains(&&*call.method) {
        acquire_all_permits().await?;
    }
    methods! { call, &client;
        "getNewApplication" => submit::new_application,
        "submitApplication" => submit::submit,
        "forceKillApplication" => kill,
        "moveApplicationAcrossQueues" => move_to,
        "updateApplicationPriority" => set_priority,
        "updateApplicationTimeouts" => set_lifetime,
        "failApplicationAttempt" => fail_attempt,
        "signalToContainer" => signal,
        "getApplicationReport" => reports::application,
        "getApplications" => reports::applications,
        "getApplicationAttemptReport" => reports::attempt,
        "getApplicationAttempts" => reports::attempts,
        "getContainerReport" => reports::container,
        "getContainers" => reports::containers,
        "getClusterMetrics" => cluster::metrics,
        "getClusterNodes" => cluster::nodes,
        "getClusterNodeLabels" => labels::all,
        "getNodeToLabels" => labels::by_node,
        "getLabelsToNodes" => labels::nodes_by_label,
        "getClusterNodeAttributes" => labels::attributes,
        "getNodesToAttributes" => labels::attributes_by_host,
        "getAttributesToNodes" => labels::hosts_by_attribute,
        "getQueueInfo" => queues::queue,
        "getQueueUserAcls" => queues::rights,
        "getDelegationToken" => delegation::issue,
        "renewDelegationToken" => delegation::renew,
        "cancelDelegationToken" => delegation::cancel,
        "getResourceProfiles" => no_profiles,
        "getResourceProfile" => no_profiles,
        "getResourceTypeInfo" => cluster::resource_types,
    }
}

impl Client<'_> {
    pub fn reader(&self) -> Result<&Reader, Problem> {
        self.reader.as_ref().map_err(Problem::clone)
    }

    pub async fn nodes(&self) -> Result<Vec<NodeView>, Problem> {
        self.service.node_views(NodeReader::of(self.caller.clone())?).await
    }

    pub async fn app_reader(&self, app: AppId) -> Result<AppReader, Problem> {
        gateways::check_owner(self.service, self.acts_for.as_ref(), app).await?;
        self.service.app_reader(self.caller.clone(), Ok(app)).await
    }

    pub async fn manager(&self, app: AppId) -> Result<AppManager, Problem> {
        if matches!(self.caller, Caller::App(_)) {
            return Err(Problem::new(Code::Forbidden, "a master's token only reads here"));
        }
        gateways::check_owner(self.service, self.acts_for.as_ref(), app).await?;
        self.service.app_manager(self.caller.clone(), Ok(app)).await
    }

    /// This daemon, as the caller reached it, but on another port.
    pub fn origin(&self, scheme: &str, port: u16) -> String {
        let ip = self.peer.local_address.ip().to_canonical();
        format!("{scheme}://{}", std::net::SocketAddr::new(ip, port))
    }
}

async fn kill(client: &Client<'_>, request: KillRequest) -> Answer<KillResponse> {
    client.service.kill(client.manager((&request.id).into()).await?, &request.diagnostics).await?;
    Ok(KillResponse { is_completed: true })
}

async fn move_to(client: &Client<'_>, MoveRequest { id, queue }: MoveRequest) -> Answer<Empty> {
    let change = AppChange { queue: Some(queue), ..AppChange::default() };
    client.service.change(client.manager((&id).into()).await?, change).await?;
    Ok(Empty {})
}

async fn set_priority(client: &Client<'_>, request: PriorityRequest) -> Answer<PriorityResponse> {
    let manager = client.manager((&request.id).into()).await?;
    let most = client.service.max_priority(&manager).await?.unwrap_or(i32::MAX);
    let change =
        AppChange { priority: Some(request.priority.value.min(most)), ..AppChange::default() };
    let value = client.service.change(manager, change).await?.priority;
    Ok(PriorityResponse { priority: Priority { value } })
}

async fn set_lifetime(
    client: &Client<'_>,
    TimeoutsRequest { id, items }: TimeoutsRequest,
) -> Answer<TimeoutsResponse> {
    let app = AppId::from(&id);
    let [NewTimeout { kind, expires_at }] = &items[..] else {
        return Err(Class::Yarn.saying("give one timeout, of the type LIFETIME"));
    };
    let expires_at: Timestamp = expires_at.parse().map_err(|error| Class::Yarn.saying(error))?;
    let record =
        async || client.service.app_record(client.app_reader(app).await?).await.map(|it| it.0);
    let max_lifetime = Some(expires_at.since(record().await?.submitted_at));
    client
        .service
        .change(client.manager(app).await?, AppChange { max_lifetime, ..AppChange::default() })
        .await?;
    let (expires_at, _) = lifetime(&record().await?, client.service.clock.now());
    Ok(TimeoutsResponse { items: vec![NewTimeout { kind: *kind, expires_at }] })
}

async fn fail_attempt(client: &Client<'_>, request: AboutAttempt) -> Answer<Empty> {
    let AttemptId { app, attempt } = (&request.id).into();
    client.service.fail_attempt(client.manager(app).await?, attempt).await?;
    Ok(Empty {})
}

/// Clients take this for a cluster that has none, as YARN has none by default.
async fn no_profiles(_: &Client<'_>, _: Empty) -> Answer<Empty> {
    Err(Class::FeatureNotEnabled.saying("Creel has no resource profiles"))
}

async fn signal(
    client: &Client<'_>,
    SignalRequest { id, command }: SignalRequest,
) -> Answer<Empty> {
    let id = ContainerId::from(&id);
    let known = (1..).zip(SIGNALS).find(|(number, _)| *number == command);
    let signal = known.and_then(|(_, (_, signal))| signal.parse().ok());
    let signal =
        signal.ok_or_else(|| Class::Yarn.saying(format_args!("there is no command {command}")))?;
    let sent =
        client.service.signal(client.manager(id.app).await?, id, SignalCall { signal, all: false });
    sent.await.map_err(|problem| Exception::of(problem, Class::ContainerNotFound))?;
    Ok(Empty {})
}
