//! A caller with a token of its own, whose applications send asks as plain JSON.

use anyhow::{Result, ensure};
use creel_client::Client;
use creel_common::credentials::{Role, Secret};
use creel_common::ids::AppId;
use creel_common::wire::{Submission, TokenCall};
use creel_load::{ResourceManager, RouteConnection};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

pub const QUEUE: &str = "q0";

pub struct Caller {
    client: Client,
    token: Secret,
}

pub struct App {
    pub id: AppId,
    master: Caller,
}

/// The asks of one call, and how many containers they are to be granted.
#[derive(Default)]
pub struct Asks {
    pub asks: Vec<Value>,
    pub granted: usize,
}

#[derive(Deserialize)]
struct Reply {
    cursor: u64,
    allocated: Vec<IgnoredAny>,
    outstanding: usize,
}

impl Caller {
    pub async fn user(manager: &ResourceManager, name: &str) -> Result<Self> {
        Self::new(manager, Role::User, Some(name)).await
    }

    pub async fn new(manager: &ResourceManager, role: Role, user: Option<&str>) -> Result<Self> {
        let user = user.map(str::parse).transpose()?;
        let call = TokenCall { role, user, ttl: None, may_act_for: Vec::new() };
        Ok(Self::with_token(&manager.admin, manager.admin.issue_token(&call).await?.token))
    }

    fn with_token(client: &Client, token: Secret) -> Self {
        Self { client: client.with_token(token.clone()), token }
    }

    pub async fn connect(&self, path: &str) -> Result<RouteConnection> {
        RouteConnection::open(&self.client, path, &self.token).await
    }

    pub async fn submit(&self) -> Result<App> {
        self.submit_to(QUEUE).await
    }

    pub async fn submit_to(&self, queue: &str) -> Result<App> {
        let (name, queue) = ("bench".to_owned(), Some(queue.to_owned()));
        let app =
            self.client.submit(&Submission { name, queue, ..Submission::default() }, None).await?;
        Ok(App { id: app.id, master: Self::with_token(&self.client, app.token) })
    }

    /// Submits an application, and returns once it has its grants.
    pub async fn start(&self, Asks { asks, granted }: Asks) -> Result<App> {
        let app = self.submit().await?;
        let mut connection = app.connect("allocate").await?;
        // The wait also lets the scheduler try asks that are never granted.
        let (mut call, mut got) = (json!({"wait": "100ms"}), 0);
        call["ask"] = asks.into();
        loop {
            let reply: Reply = serde_json::from_slice(&connection.post(&call).await?)?;
            got += reply.allocated.len();
            if got >= granted {
                ensure!(got == granted, "{got} containers were granted, and not {granted}");
                return Ok(app);
            }
            let is_coming = reply.outstanding + reply.allocated.len() > 0;
            ensure!(is_coming, "only {got} of {granted} containers were granted");
            call = json!({"wait": "1s", "ack": reply.cursor});
        }
    }

    pub async fn kill(&self, app: &App) -> Result<()> {
        self.client.kill(app.id).await?;
        Ok(())
    }
}

impl App {
    /// To one of its own routes, as its master.
    pub async fn connect(&self, route: &str) -> Result<RouteConnection> {
        self.master.connect(&format!("/v1/apps/{}/{route}", self.id)).await
    }
}

impl Asks {
    /// One ask for `count` containers, which all fit.
    pub fn one(count: usize, mut terms: Value) -> Self {
        (terms["id"], terms["count"]) = ("all".into(), count.into());
        Self { asks: vec![terms], granted: count }
    }

    /// An ask for each of `count` containers, which all fit.
    pub fn each(count: usize, terms: impl Fn(usize) -> Value) -> Self {
        let ask = |number| {
            let mut ask = terms(number);
            ask["id"] = format!("a{number}").into();
            ask
        };
        Self { asks: (0..count).map(ask).collect(), granted: count }
    }

    /// The same, where none fits.
    pub fn waiting(count: usize, terms: impl Fn(usize) -> Value) -> Self {
        Self { granted: 0, ..Self::each(count, terms) }
    }
}
