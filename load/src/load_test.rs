//! One simulated cluster on one resource manager: its nodes, its masters, and clearing up after them.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use creel_common::credentials::Role;
use creel_common::ids::AppId;
use creel_common::problem::Code;
use creel_common::time::Span;
use creel_common::wire::{DrainCall, Submission, Submitted, TokenCall};
use futures_util::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use tokio::task::{AbortHandle, JoinSet};
use uuid::Uuid;

use crate::{Fleet, Layout, ResourceManager, RouteConnection};

const CALLS_AT_ONCE: usize = 32;
const TIME_TO_END: Duration = Duration::from_secs(120);
/// In case the trial is killed before it can revoke its token for joining.
const TOKEN_LIFE: Span = Span::from_secs(3600);

pub struct LoadTest<'a> {
    pub manager: &'a ResourceManager,
    pub fleet: Arc<Fleet>,
    id: Uuid,
    /// Each runs until it is dropped, or finds a fault.
    load: JoinSet<Result<Infallible>>,
    masters: Vec<AbortHandle>,
    /// By number, those that still call.
    nodes: HashMap<usize, AbortHandle>,
    apps: Vec<AppId>,
    /// How many of `apps` have been killed.
    ended: usize,
    /// The next application may exist although its ID is unknown, if the trial was interrupted.
    is_submitting: bool,
    token_id: Option<String>,
}

impl<'a> LoadTest<'a> {
    pub fn new(manager: &'a ResourceManager, layout: Layout) -> Result<Self> {
        creel_common::server::raise_open_file_limit();
        let (files, _) =
            nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE)?;
        // A resource manager keeps a quarter for files, and is crowded at three quarters of the rest.
        let needed = (layout.nodes as u64 + 256) * 16 / 9;
        ensure!(
            needed <= files,
            "{} nodes need a limit of {needed} open files, and it is {files}; raise `ulimit -Hn`, or give fewer --nodes",
            layout.nodes
        );
        let fleet = Arc::new(Fleet::new(layout)?);
        Ok(Self {
            manager,
            fleet,
            id: Uuid::new_v4(),
            load: JoinSet::new(),
            masters: Vec::new(),
            nodes: HashMap::new(),
            apps: Vec::new(),
            ended: 0,
            is_submitting: false,
            token_id: None,
        })
    }

    pub async fn join_nodes(&mut self) -> Result<()> {
        let ttl = Some(TOKEN_LIFE);
        let call = TokenCall { role: Role::Node, user: None, ttl, may_act_for: Vec::new() };
        let issued = self.manager.admin.issue_token(&call).await?;
        self.token_id = Some(issued.info.id);
        let joiner = self.manager.admin.with_token(issued.token);
        let mut joined = stream::iter(0..self.fleet.names.len())
            .map(|number| {
                self.fleet.clone().join(&joiner, number).map_ok(move |life| (number, life))
            })
            .buffer_unordered(CALLS_AT_ONCE);
        while let Some((number, life)) = joined.try_next().await? {
            self.nodes.insert(number, self.load.spawn(life));
        }
        Ok(())
    }

    /// The node makes no more calls, as if it had lost power.
    pub fn silence_node(&mut self, number: usize) -> Result<()> {
        self.nodes
            .remove(&number)
            .with_context(|| format!("node {number} is not running"))?
            .abort();
        Ok(())
    }

    async fn submit_next(&mut self) -> Result<Submitted> {
        let (ResourceManager { admin, queues, .. }, number) = (self.manager, self.apps.len());
        let submission = Submission {
            name: format!("bench-{number}"),
            queue: queues.iter().cycle().nth(number).cloned(),
            r#type: Some("bench".to_owned()),
            ..Submission::default()
        };
        self.is_submitting = true;
        let submitted = admin.submit(&submission, Some(&format!("{}-{number}", self.id))).await;
        self.is_submitting = false;
        Ok(submitted.inspect(|app| self.apps.push(app.id))?)
    }

    /// Submits an application, and opens connections for its allocate calls.
    pub async fn submit<const CONNECTIONS: usize>(
        &mut self,
    ) -> Result<[RouteConnection; CONNECTIONS]> {
        let (app, admin) = (self.submit_next().await?, &self.manager.admin);
        let (path, mut connections) = (format!("/v1/apps/{}/allocate", app.id), Vec::new());
        for _ in 0..CONNECTIONS {
            connections.push(RouteConnection::open(admin, &path, &app.token).await?);
        }
        connections.try_into().ok().context("a connection is missing")
    }

    pub fn spawn(&mut self, load: impl Future<Output = Result<Infallible>> + Send + 'static) {
        self.masters.push(self.load.spawn(load));
    }

    /// Runs `work`, unless a node or a master finds a fault first.
    pub async fn during<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                biased;
                Some(ended) = self.load.join_next() => match ended {
                    // It was stopped on purpose.
                    Err(error) if error.is_cancelled() => {}
                    ended => match ended?.context("the load generator found a fault")? {},
                },
                result = &mut work => return result,
            }
        }
    }

    /// Waits for the masters to bring `condition` about.
    pub async fn until(&mut self, condition: impl Fn() -> bool) -> Result<()> {
        const PATIENCE: Duration = Duration::from_secs(600);
        let wait = tokio::time::timeout(PATIENCE, async {
            while !condition() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        });
        let granted =
            async { wait.await.context("the masters were not granted what they asked for") };
        self.during(granted).await
    }

    pub async fn pause(&mut self, time: Duration) -> Result<()> {
        self.during(tokio::time::sleep(time).map(Ok)).await
    }

    /// Has the resource manager recount everything.
    pub async fn check(&mut self) -> Result<()> {
        let (admin, nodes) = (&self.manager.admin, self.nodes.len() as u64);
        let (check, cluster) =
            self.during(async { Ok((admin.check().await?, admin.cluster().await?)) }).await?;
        ensure!(check.ok, "the resource manager's check failed: {:?}", check.problems);
        ensure!(cluster.running_nodes == nodes, "some nodes were lost");
        Ok(())
    }

    /// Returns once every connection of the load is closed.
    pub async fn stop(mut self) {
        self.load.shutdown().await;
    }

    /// Stops the masters and kills their applications, which leaves the nodes empty.
    pub async fn end_apps(&mut self) -> Result<()> {
        self.masters.drain(..).for_each(|master| master.abort());
        if self.is_submitting {
            // Under the same key, it is the same application.
            self.submit_next().await?;
        }
        let admin = &self.manager.admin;
        while let Some(app) = self.apps.get(self.ended) {
            admin.kill(*app).await?;
            self.ended += 1;
        }
        // A launched container ends when its node says so, or is lost.
        let deadline = Instant::now() + TIME_TO_END;
        while admin.cluster().await?.live_containers > 0 {
            ensure!(Instant::now() < deadline, "its containers have not ended");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        self.fleet.count_all_released();
        Ok(())
    }

    /// Takes its applications, its nodes and its token out of a resource manager that will be used again.
    pub async fn clean_up(mut self) -> Result<()> {
        self.end_apps().await?;
        self.load.shutdown().await;
        let admin = &self.manager.admin;
        let remove = async |number| {
            let name = &self.fleet.names[number];
            match admin.drain_node(name, &DrainCall::default()).await {
                Err(error) if error.code() == Some(Code::NotFound) => return Ok(()),
                drained => drained?,
            };
            anyhow::Ok(admin.remove_node(name).await?)
        };
        let nodes =
            stream::iter(0..self.fleet.names.len()).map(remove).buffer_unordered(CALLS_AT_ONCE);
        nodes.try_collect::<()>().await?;
        if let Some(id) = &self.token_id {
            admin.revoke_token(id).await?;
        }
        Ok(())
    }
}
