//! What a Hadoop client must be told in order to call this cluster.

use std::time::Duration;

use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::time::{Span, Timestamp};
use creel_common::wire::{YarnAccess, YarnManager};

use super::access::{Caller, Reader, Right, Submitter};
use super::{Service, YARN_USER_SCOPE, store_failed};

/// A standby that has been silent for longer has been taken away.
const REMEMBERED_FOR: Span = Span::from_secs(7 * 24 * 3600);
const TIME_BETWEEN_NOTES: Duration = Duration::from_secs(600);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

impl Service {
    /// With `user`, the Hadoop token is only for that user's applications.
    pub async fn yarn_access(
        &self,
        caller: Caller,
        token: &str,
        user: Option<UserName>,
    ) -> Result<YarnAccess, Problem> {
        Reader::of(caller.clone())?;
        let port = self.ports.yarn.ok_or_else(|| {
            let detail = "YARN's RPC is off; start the resource manager with --yarn-listen, or `creel dev` with --yarn";
            Problem::new(Code::NotFound, detail)
        })?;
        let mut identifier = format!("{YARN_USER_SCOPE}{}", self.tokens.issued_id(token)?);
        if user.is_some() {
            identifier +=
                &format!(",{}", self.acting_for(Submitter::of(caller)?, user).await?.user);
        }
        Ok(YarnAccess {
            port,
            password: self.tokens.yarn_password(&identifier),
            identifier,
            needs_privacy: self.ports.is_yarn_private,
            principal: self.realm.as_ref().map(|it| it.principal_as_written()),
            managers: self.yarn_managers().await?,
        })
    }

    pub async fn yarn_managers(&self) -> Result<Vec<YarnManager>, Problem> {
        if !self.may_have_standbys() {
            return Ok(Vec::new());
        }
        let since = Timestamp(self.clock.now().0.saturating_sub(REMEMBERED_FOR.millis()));
        self.store.yarn_managers(since).await.map_err(store_failed)
    }

    /// `url` is where standbys would send callers. It fails until a leader has migrated the database.
    pub async fn note_yarn_port(&self, url: Option<&str>) -> bool {
        let Some((url, port)) = url.zip(self.ports.yarn) else { return true };
        self.store.note_yarn_manager(url, port, self.clock.now()).await.is_ok()
    }

    pub async fn keep_noting_yarn_port(&self, url: Option<&str>) -> ! {
        loop {
            let is_noted = self.note_yarn_port(url).await;
            tokio::time::sleep(if is_noted { TIME_BETWEEN_NOTES } else { PAUSE_AFTER_FAILURE })
                .await;
        }
    }
}
