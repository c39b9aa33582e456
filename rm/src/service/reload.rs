//! Reads the configuration file again.

use std::sync::Arc;

use creel_common::problem::{Code, Problem};
use creel_common::wire::Reloaded;

use super::access::Admin;
use super::{Service, to_completion};
use crate::config::Config;

impl Service {
    pub async fn reload(self: &Arc<Self>, _: Admin) -> Result<Reloaded, Problem> {
        let service = self.clone();
        to_completion(async move { service.reload_alone().await }).await
    }

    async fn reload_alone(&self) -> Result<Reloaded, Problem> {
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

        let (term, settings) = (self.term()?, config.settings.clone());
        let mut warnings = config.warnings.clone();
        let found = term.engine.call(|scheduler, now| scheduler.on_reload(settings, now)).await?;
        warnings.extend(found.into_iter().filter(|warning| !config.warnings.contains(warning)));
        *term.timeouts.write() = config.timeouts;
        *self.config.write() = Arc::new(config);
        self.groups.forget();
        tracing::info!("the configuration is reloaded");
        warnings.iter().for_each(|warning| tracing::warn!("{}", warning.detail));
        Ok(Reloaded { warnings })
    }
}
