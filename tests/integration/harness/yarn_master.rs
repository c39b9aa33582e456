//! A master that speaks YARN's RPC.

use creel_common::ids::AppId;
use creel_hadoop::messages::*;
use creel_hadoop::{CONTAINER_PROTOCOL, MASTER_PROTOCOL};

use super::rpc::{Rpc, Thrown, yarn_access};
use super::{Cluster, until_some};

pub struct YarnMaster {
    pub app: AppId,
    pub token: Token,
    pub rpc: Rpc,
    pub response_id: i32,
    pub node_tokens: Vec<NodeToken>,
}

/// For `count` containers of 1 GiB and one core.
pub fn row(place: &str, count: i32, relax_locality: bool) -> AskRow {
    let size = YarnResource { memory: 1024, vcores: 1, others: Vec::new() };
    AskRow { place: place.to_owned(), size, count, relax_locality, ..AskRow::default() }
}

pub fn shell(command: &str) -> ContainerLaunchContext {
    ContainerLaunchContext { commands: vec![command.to_owned()], ..Default::default() }
}

impl Cluster {
    /// Nodes a and b, on 127.0.0.1 and 127.0.0.2, with 4 CPUs each.
    pub fn with_yarn(config: &str) -> Self {
        let mut cluster = Self::start_with(config, &["--yarn-listen=127.0.0.1:0"]);
        for (number, name) in (1..).zip(["a", "b"]) {
            let flags = [format!("--yarn-listen=127.0.0.{number}:0"), format!("--rack=/r{number}")];
            cluster.add_node(name, &[&flags[0], &flags[1], "--resources=cpu:4;memory:64GiB"]);
        }
        cluster
    }
}

impl YarnMaster {
    /// It has registered.
    pub fn unmanaged(cluster: &Cluster, request: RegisterRequest) -> Self {
        let mut client = Rpc::client(&cluster.admin);
        let id = client.submit(SubmissionContext { is_unmanaged: true, ..Default::default() });
        let mut master =
            Self::with_token(cluster, (&id).into(), client.report(&id).master_token.unwrap());
        master.register(request).unwrap();
        master
    }

    pub fn with_token(cluster: &Cluster, app: AppId, token: Token) -> Self {
        let rpc = Rpc::open(&yarn_access(&cluster.admin).0, MASTER_PROTOCOL, Some(&token)).unwrap();
        Self { app, token, rpc, response_id: 0, node_tokens: Vec::new() }
    }

    pub fn reconnect(&mut self, cluster: &Cluster) {
        self.rpc = Self::with_token(cluster, self.app, self.token.clone()).rpc;
    }

    pub fn register(&mut self, request: RegisterRequest) -> Result<RegisterResponse, Thrown> {
        let response: RegisterResponse = self.rpc.call("registerApplicationMaster", &request)?;
        (self.response_id, self.node_tokens) = (0, response.node_tokens.clone());
        Ok(response)
    }

    pub fn allocate(&mut self, request: AllocateRequest) -> Result<AllocateResponse, Thrown> {
        let request = AllocateRequest { response_id: self.response_id, ..request };
        let response: AllocateResponse = self.rpc.call("allocate", &request)?;
        self.response_id = response.response_id;
        self.node_tokens.extend(response.node_tokens.clone());
        Ok(response)
    }

    pub fn ask(&mut self, rows: impl Into<Vec<AskRow>>) -> Vec<YarnContainer> {
        self.allocate(AllocateRequest { ask: rows.into(), ..Default::default() }).unwrap().allocated
    }

    pub fn until<T>(&mut self, what: &str, found: impl Fn(AllocateResponse) -> Option<T>) -> T {
        until_some(what, || found(self.allocate(AllocateRequest::default()).unwrap()))
    }

    pub fn node_token(&self, container: &YarnContainer) -> &Token {
        &self.node_tokens.iter().find(|it| it.node == container.node).unwrap().token
    }

    pub fn node_of(&self, container: &YarnContainer) -> Rpc {
        Rpc::open(&container.node.address(), CONTAINER_PROTOCOL, Some(self.node_token(container)))
            .unwrap()
    }

    pub fn start(
        &self,
        container: &YarnContainer,
        launch: ContainerLaunchContext,
    ) -> Result<(), Thrown> {
        let items = vec![StartRequest { launch, token: container.token.clone() }];
        let response: StartResponse =
            self.node_of(container).call("startContainers", &StartRequests { items })?;
        match &response.failed[..] {
            [] if response.succeeded == [container.id.clone()] => Ok(()),
            [] => panic!("it neither started nor failed"),
            [Failure { exception, .. }, ..] => Err(format!(
                "{}: {}",
                exception.class.rsplit('.').next().unwrap(),
                exception.message
            )),
        }
    }

    /// Starts it, and waits for its end.
    pub fn run(
        &mut self,
        container: &YarnContainer,
        launch: ContainerLaunchContext,
    ) -> ContainerStatus {
        self.start(container, launch).unwrap();
        self.completion()
    }

    pub fn completion(&mut self) -> ContainerStatus {
        self.until("a container ends", |reply| reply.completed.into_iter().next())
    }
}
