//! Which configuration is in force: at a start, after a failover, and after a reload.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use creel_common::lifecycle::{Action, EventType, Warning};
use creel_common::problem::{Code, Problem};
use creel_common::wire::{ReloadQuery, Reloaded};
use creel_scheduler::{AuditRecord, input};
use tokio::signal::unix::Signal;
use tokio::task::spawn_blocking;

use super::access::Admin;
use super::leadership::Leadership;
use super::{Service, store_failed, to_completion};
use crate::config::Config;
use crate::engine::RESOURCE_MANAGER;

const LOSSES_SHOWN: usize = 20;

impl Service {
    pub async fn reload(
        self: &Arc<Self>,
        Admin(user): Admin,
        ReloadQuery { force }: ReloadQuery,
    ) -> Result<Reloaded, Problem> {
        let (service, audit) = (self.clone(), AuditRecord::new(user, Action::ConfigReloaded, ""));
        to_completion(async move { service.reload_under_lock(audit, force == Some(true)).await })
            .await
    }

    pub async fn reload_on(&self, mut hangups: Signal) -> ! {
        loop {
            hangups.recv().await;
            let audit =
                AuditRecord::new(RESOURCE_MANAGER, Action::ConfigReloaded, "").with("on SIGHUP");
            match self.reload_under_lock(audit, false).await {
                Ok(_) => {}
                Err(problem) if problem.code == Code::NotLeader => {
                    tracing::info!("SIGHUP: a standby reads its file when it comes to lead");
                }
                Err(problem) => tracing::error!("SIGHUP: {}", problem.detail),
            }
        }
    }

    async fn reload_under_lock(
        &self,
        mut audit: AuditRecord,
        is_forced: bool,
    ) -> Result<Reloaded, Problem> {
        let mut applied = self.reloading.lock().await;
        let (term, last) = (self.term()?, self.config());
        let refuse = |cause: String| {
            Problem::new(Code::InvalidConfig, format!("nothing was changed: {cause}"))
        };
        let config = read_again(&last).await.map_err(|error| refuse(error.to_string()))?;
        let (losses, mut warnings) = (config.losses(&last), config.warnings.clone());
        if !losses.is_empty() {
            if !is_forced {
                let cure = "run `creel admin reload --force`, or call with force=true";
                return Err(refuse(refusal(&config, &losses, cure)).at("force"));
            }
            audit.detail = dropping(&losses);
            warnings.push(Warning::new("safeguard_dropped", audit.detail.clone()));
        }

        let declared = self.store.declared_partitions().await.map_err(store_failed)?;
        let saved = self.store.save_config(&config.text, Some(audit), self.clock.now()).await;
        saved.map_err(store_failed)?;
        // Should this term end before the scheduler has it, the next begins with it.
        let (config, settings) = (Arc::new(config.clone()), config.settings_with(declared));
        *applied = Some(config.text.clone());
        *self.config.write() = config.clone();
        *term.timeouts.write() = config.timeouts;
        self.groups.forget();
        let reloaded = term.engine.write(|scheduler| {
            let (kind, detail) = (EventType::ConfigReloaded, String::new());
            scheduler.apply(input::Publish { kind, detail })?;
            scheduler.apply(input::Reload { settings })
        });
        let found = reloaded.await??;
        warnings.extend(found.into_iter().filter(|warning| !config.warnings.contains(warning)));
        tracing::info!("the configuration is reloaded");
        warnings.iter().for_each(|warning| tracing::warn!("{}", warning.detail));
        Ok(Reloaded { warnings })
    }

    /// Refuses a start that would drop a safeguard of the cluster's last configuration.
    pub async fn check_config(&self) -> Result<()> {
        let (config, stored) = (self.config(), self.store.config().await?);
        let losses = losses_since(stored.as_deref(), &config).await;
        let cure = format!("start with --accept-config {}", config.digest());
        ensure!(losses.is_empty() || config.is_accepted, refusal(&config, &losses, &cure));
        *self.reloading.lock().await = stored.filter(|text| *text == config.text);
        Ok(())
    }

    /// For one that comes to lead. Its own file counts only if that is new, valid and drops no safeguard.
    pub(super) async fn choose_config(&self) -> Result<()> {
        if matches!(*self.leadership.read(), Leadership::Alone) {
            return Ok(());
        }
        let mut applied = self.reloading.lock().await;
        let (last, stored) = (self.config(), self.store.config().await?);
        let own = async {
            let own =
                if last.path.is_some() { read_again(&last).await? } else { Config::default() };
            // Another leader may have reloaded its own since.
            if applied.as_ref() == Some(&own.text) {
                return Ok(None);
            }
            let losses = losses_since(stored.as_deref(), &own).await;
            let is_accepted = last.is_accepted && last.text == own.text;
            let cure = "run `creel admin reload --force`";
            ensure!(losses.is_empty() || is_accepted, refusal(&own, &losses, cure));
            Ok(Some(own))
        };
        let own = own.await.unwrap_or_else(|error: anyhow::Error| {
            tracing::error!("leading with the cluster's last configuration, since {error}");
            None
        });
        let config = match (own, stored) {
            (Some(own), _) => {
                *applied = Some(own.text.clone());
                own
            }
            (None, Some(text)) => Config { path: last.path.clone(), ..parse(text).await? },
            (None, None) => Config::clone(&last),
        };
        *self.config.write() = Arc::new(config);
        self.groups.forget();
        Ok(())
    }

    /// Stores the configuration that a term has begun with.
    pub(super) async fn record_config(&self) -> Result<()> {
        let (config, stored) = (self.config(), self.store.config().await?);
        if stored.as_ref() == Some(&config.text) {
            return Ok(());
        }
        let losses = losses_since(stored.as_deref(), &config).await;
        let detail =
            if losses.is_empty() { "on coming to lead".to_owned() } else { dropping(&losses) };
        let audit = stored
            .map(|_| AuditRecord::new(RESOURCE_MANAGER, Action::ConfigReloaded, "").with(detail));
        self.store.save_config(&config.text, audit, self.clock.now()).await
    }
}

pub(super) async fn read_again(config: &Config) -> Result<Config> {
    let path = config.path.clone().context("the resource manager was started without --config")?;
    Ok(spawn_blocking(move || Config::load(&path)).await??)
}

/// It looks up groups, which may be slow.
async fn parse(text: String) -> Result<Config> {
    Ok(spawn_blocking(move || Config::of_text(&text)).await??)
}

async fn losses_since(stored: Option<&str>, config: &Config) -> Vec<String> {
    let Some(text) = stored.filter(|text| *text != config.text) else { return Vec::new() };
    match parse(text.to_owned()).await {
        Ok(last) => config.losses(&last),
        Err(error) => vec![format!("settings that this release cannot read ({error})")],
    }
}

fn listed(losses: &[String]) -> String {
    match losses.split_at_checked(LOSSES_SHOWN) {
        Some((shown, rest @ [_, ..])) => format!("{}, and {} more", shown.join(", "), rest.len()),
        _ => losses.join(", "),
    }
}

fn dropping(losses: &[String]) -> String {
    format!("this drops {}", listed(losses))
}

fn refusal(config: &Config, losses: &[String], cure: &str) -> String {
    let subject = config.path.as_ref().map_or("going without --config".to_owned(), |path| {
        format!("{}, which may have been cut short,", path.display())
    });
    format!("{subject} would drop {}; if that is meant, {cure}", listed(losses))
}
