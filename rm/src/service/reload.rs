//! Reads the configuration file again.

use std::sync::Arc;

use creel_common::lifecycle::{Action, EventType};
use creel_common::problem::{Code, Problem};
use creel_common::wire::Reloaded;
use creel_scheduler::Deed;

use super::access::Admin;
use super::{Service, store_failed, to_completion};
use crate::config::Config;

impl Service {
    pub async fn reload(self: &Arc<Self>, admin: Admin) -> Result<Reloaded, Problem> {
        let service = self.clone();
        to_completion(async move { service.reload_alone(admin).await }).await
    }

    /// For one that is about to lead, since the last leader may have reloaded the file.
    pub fn refresh_config(&self) {
        match self.config().path.as_deref().map(Config::load) {
            Some(Ok(config)) => *self.config.write() = Arc::new(config),
            Some(Err(error)) => tracing::warn!("the configuration stays as it was: {error}"),
            None => {}
        }
        self.groups.forget();
    }

    async fn reload_alone(&self, Admin(user): Admin) -> Result<Reloaded, Problem> {
        let _alone = self.reloading.lock().await;
        let refuse = |cause: String| {
            Problem::new(Code::InvalidConfig, format!("nothing was changed: {cause}"))
        };
        let path = self.config().path.clone().ok_or_else(|| {
            refuse("the resource manager was started without --config".to_owned())
        })?;
        let loaded = tokio::task::spawn_blocking(move || Config::load(&path))
            .await
            .map_err(|error| Problem::new(Code::Internal, error.to_string()))?;
        let config = loaded.map_err(|error| refuse(error.to_string()))?;

        let declared = self.store.declared_partitions().await.map_err(store_failed)?;
        let (term, settings) = (self.term()?, config.settings_with(declared));
        let mut warnings = config.warnings.clone();
        let found = term
            .engine
            .call(|scheduler, now| {
                scheduler.publish(EventType::ConfigReloaded, "");
                scheduler.audit(Deed::new(user, Action::ConfigReloaded, ""));
                scheduler.on_reload(settings, now)
            })
            .await?;
        warnings.extend(found.into_iter().filter(|warning| !config.warnings.contains(warning)));
        *term.timeouts.write() = config.timeouts;
        *self.config.write() = Arc::new(config);
        self.groups.forget();
        tracing::info!("the configuration is reloaded");
        warnings.iter().for_each(|warning| tracing::warn!("{}", warning.detail));
        Ok(Reloaded { warnings })
    }
}
