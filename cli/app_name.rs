//! An application as a person names it: by its ID, the end of its ID, or its name.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, bail};
use creel_client::Client;
use creel_common::ids::{AppId, ContainerId};
use creel_common::lifecycle::ContainerState;
use creel_common::names::UserName;
use creel_common::task::task_name;
use creel_common::text::{ParseError, quoted};
use creel_common::wire::{App, AppsQuery, Container, ContainersQuery, MAX_PAGE_ITEMS};

use crate::output;

const CHOICES_SHOWN: usize = 10;
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct AppName(String);

impl FromStr for AppName {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.is_empty() {
            return Err(ParseError("give an application's ID, its number or its name".to_owned()));
        }
        Ok(Self(text.to_owned()))
    }
}

/// An application, or one of its containers.
#[derive(Clone)]
pub enum Subject {
    App(AppName),
    Container(ContainerId),
}

impl FromStr for Subject {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        text.parse().map(Self::Container).or_else(|_| text.parse().map(Self::App))
    }
}

impl Subject {
    /// The container, or the only one that runs a task of the application, once one does. A name never means another user's.
    pub async fn running(&self, client: &Client) -> Result<ContainerId> {
        let app = match self {
            Self::Container(id) => return Ok(*id),
            Self::App(name) => name.find_to_change(client).await?,
        };
        let query = ContainersQuery {
            state: Some(ContainerState::Running),
            limit: Some(CHOICES_SHOWN),
            ..ContainersQuery::default()
        };
        let mut has_said = false;
        let running = loop {
            let mut running = client.containers(app, &query).await?.items;
            running.retain(|container| !container.request_id.is_master());
            if !running.is_empty() || client.app(app).await?.state.has_ended() {
                break running;
            }
            if !std::mem::replace(&mut has_said, true) {
                output::note(format_args!("creel: waiting for a task of {app} to start"));
            }
            tokio::time::sleep(PAUSE).await;
        };
        let choice = |it: &Container| {
            let task = it.task.map(|task| task_name(&it.request_id, task.number, task.attempt));
            format!(
                "\n  {}  {}  {}",
                it.id,
                task.unwrap_or_else(|| it.request_id.to_string()),
                it.node
            )
        };
        match &running[..] {
            [only] => Ok(only.id),
            [] => bail!("{app} has ended; see `creel status {app}`"),
            _ => bail!(
                "{app} has several running; give the ID of one, such as:{}",
                String::from_iter(running.iter().map(choice))
            ),
        }
    }
}

impl AppName {
    /// For reading. A name means the caller's own application, if there is one.
    pub async fn find(&self, client: &Client) -> Result<AppId> {
        self.look_up(client, false).await
    }

    /// For changing or killing. A name never means another user's application.
    pub async fn find_to_change(&self, client: &Client) -> Result<AppId> {
        self.look_up(client, true).await
    }

    async fn look_up(&self, client: &Client, must_own: bool) -> Result<AppId> {
        if let Ok(id) = self.0.parse() {
            return Ok(id);
        }
        let (text, caller) = (quoted(&self.0), client.whoami().await?.user);
        let numbered = self.by_number(client).await?;
        let mut named = self.by_name(client, caller.clone()).await?;
        if named.is_empty() && caller.is_some() {
            named = self.by_name(client, None).await?;
        }
        named.retain(|app| numbered.as_ref().is_none_or(|numbered| numbered.id != app.id));
        match (numbered, &named[..]) {
            (Some(app), []) => Ok(app.id),
            (None, []) => {
                bail!("no application has the name, or the ID, {text}; `creel apps` lists them")
            }
            (None, [app]) if must_own && Some(&app.user) != caller.as_ref() => {
                let App { user, id, .. } = app;
                bail!("{text} is {user}'s application, not yours; to mean it, give its ID: {id}")
            }
            (None, [app]) => Ok(app.id),
            (numbered, _) => {
                let choices = numbered.iter().chain(&named).take(CHOICES_SHOWN).map(|app| {
                    let App { id, user, state, .. } = app;
                    format!("\n  {id}  {user}  {state}  {}", output::time(app.submitted_at))
                });
                let choices = String::from_iter(choices);
                bail!("{text} is ambiguous; give the ID of one of these:{choices}")
            }
        }
    }

    /// `7`, `0007` and `21_0007` all end `application_1798561150421_0007`. None of them ends `…_0017`.
    async fn by_number(&self, client: &Client) -> Result<Option<App>> {
        let (before, digits) = self.0.rsplit_once('_').unwrap_or(("", &self.0));
        let number = digits.parse::<u32>().ok().filter(|_| !digits.starts_with('+'));
        let Some(number) = number else { return Ok(None) };
        let query = AppsQuery {
            search: Some(format!("application_0_{number}")),
            limit: Some(MAX_PAGE_ITEMS),
            ..AppsQuery::default()
        };
        let is_meant = |app: &App| {
            let start = format!("application_{}", app.id.cluster_timestamp);
            app.id.number == number && start.ends_with(before)
        };
        Ok(client.apps(&query).await?.items.into_iter().find(is_meant))
    }

    /// The newest that have the name. Those that have ended count only if none is active.
    async fn by_name(&self, client: &Client, user: Option<UserName>) -> Result<Vec<App>> {
        let mut query = AppsQuery {
            name: Some(self.0.clone()),
            user,
            active: Some(true),
            newest_first: Some(true),
            limit: Some(CHOICES_SHOWN),
            ..AppsQuery::default()
        };
        let active = client.apps(&query).await?.items;
        query.active = None;
        Ok(if active.is_empty() { client.apps(&query).await?.items } else { active })
    }
}
