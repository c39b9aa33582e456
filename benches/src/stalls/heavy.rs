//! The user who sends one kind of heavy call, each as soon as the last is done.

use std::convert::Infallible;

use anyhow::Result;
use creel_load::{Fleet, ResourceManager};
use serde_json::json;

use super::kinds::{Call, Kind, Round};
use crate::caller::{App, Caller, QUEUE};

pub struct HeavyUser<'a> {
    manager: &'a ResourceManager,
    fleet: &'a Fleet,
    kind: &'a Kind,
    user: Caller,
    /// It has made the asks of [`Kind::holds`].
    app: App,
}

impl<'a> HeavyUser<'a> {
    pub async fn prepare(
        manager: &'a ResourceManager,
        fleet: &'a Fleet,
        kind: &'a Kind,
    ) -> Result<Self> {
        let user = Caller::user(manager, "heavy").await?;
        let app = user.start((kind.holds)(Round::new(fleet, 0))).await?;
        if matches!(kind.call, Call::Preempt(_)) {
            manager.reload_with("[queues.owed]\nguaranteed = \"50%\"\n").await?;
        }
        Ok(Self { manager, fleet, kind, user, app })
    }

    pub async fn call_for_ever(self, completed: &mut usize) -> Result<Infallible> {
        let Self { manager, fleet, kind, user, mut app } = self;
        loop {
            let round = Round::new(fleet, *completed);
            match kind.call {
                Call::Allocate(asks) => app = user.start(asks(round)).await?,
                Call::DryRun(terms) => {
                    let mut call = terms(round);
                    call["queue"] = QUEUE.into();
                    user.connect("/v1/explain").await?.post(&call).await?;
                }
                Call::Explain => drop(app.connect("explain?limit=1000").await?.get().await?),
                Call::Register => drop(app.connect("register").await?.post(&json!({})).await?),
                Call::Kill => user.kill(&app).await?,
                Call::Preempt(asks) => {
                    app = user.submit_to("owed").await?;
                    let mut call = json!({"ask": asks(round).asks, "wait": "100ms"});
                    let mut explain = app.connect("explain").await?;
                    let mut allocate = app.connect("allocate").await?;
                    while !String::from_utf8_lossy(&explain.get().await?).contains("preempting") {
                        allocate.post(&call).await?;
                        call = json!({"wait": "100ms"});
                    }
                }
                Call::Reload => {
                    let weight = 2 + round.number % 2;
                    manager.reload_with(&format!("[queues.extra]\nweight = {weight}\n")).await?;
                }
            }
            *completed += 1;
            // It gets ready for the next.
            match kind.call {
                Call::Allocate(_) | Call::Preempt(_) => user.kill(&app).await?,
                Call::Kill => app = user.start((kind.holds)(round)).await?,
                _ => {}
            }
        }
    }
}
