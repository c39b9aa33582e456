//! Users' secrets, and the other inputs that a node asks for as it launches a container.

use creel_common::credentials::Secret;
use creel_common::ids::ContainerId;
use creel_common::launch::RegistryLogin;
use creel_common::lifecycle::Action;
use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::secrets::{MAX_SECRET_BYTES, SecretName};
use creel_common::task::TaskAttempt;
use creel_common::wire::{LaunchInputs, Page, SecretCall, SecretInfo};
use creel_scheduler::AuditRecord;

use super::access::{ActingFor, JoinedNode};
use super::secrets_key::Keys;
use super::{Service, store_failed};
use crate::store::SealedSecret;

const MAX_SECRETS: usize = 256;

/// No user's name has a line break.
fn owner(user: &UserName, name: &SecretName) -> String {
    format!("{user}\n{name}")
}

impl SealedSecret {
    fn open(&self, user: &UserName, keys: &Keys) -> Option<Secret> {
        keys.open(&owner(user, &self.name), &self.sealed)
    }
}

impl Service {
    fn keys(&self) -> Result<Keys, Problem> {
        self.secrets_key.read().map_err(|error| {
            tracing::error!("cannot read the key of users' secrets: {error:#}");
            let detail =
                "the resource manager cannot read its key for secrets, and its log has the cause";
            Problem::new(Code::Unsupported, detail)
        })
    }

    pub async fn secrets(
        &self,
        ActingFor { user, .. }: ActingFor,
    ) -> Result<Page<SecretInfo>, Problem> {
        let (all, keys) =
            (self.store.secrets(&user, None).await.map_err(store_failed)?, self.keys()?);
        let info = |it: SealedSecret| SecretInfo {
            is_readable: it.open(&user, &keys).is_some(),
            name: it.name,
            set_at: it.set_at,
        };
        Ok(Page { items: all.into_iter().map(info).collect(), next: None })
    }

    pub async fn set_secret(
        &self,
        ActingFor { user, caller }: ActingFor,
        name: SecretName,
        SecretCall { value }: SecretCall,
    ) -> Result<SecretInfo, Problem> {
        self.term()?;
        Problem::check_limit("value", value.expose().len(), MAX_SECRET_BYTES, "bytes")?;
        if value.expose().is_empty() || value.expose().contains('\0') {
            let detail = "a secret has some text, and no NUL; encode other bytes, as with base64";
            return Err(Problem::invalid("value", detail));
        }
        if name.is_login() && RegistryLogin::in_secret(&value).is_none() {
            return Err(Problem::invalid("value", "a registry's login is USER:PASSWORD"));
        }
        let (keys, now) = (self.keys()?, self.clock.now());
        let known = self
            .store
            .secrets(&user, Some(std::slice::from_ref(&name)))
            .await
            .map_err(store_failed)?;
        let is_same =
            |it: &&SealedSecret| it.open(&user, &keys).is_some_and(|it| it.matches(value.expose()));
        // Docker's login is sent again with every job.
        if let Some(same) = known.iter().filter(|_| name.is_login()).find(is_same) {
            return Ok(SecretInfo { name, set_at: same.set_at, is_readable: true });
        }
        let sealed = keys.seal(&owner(&user, &name), &value).map_err(Problem::internal)?;
        let audit = AuditRecord::new(caller, Action::SecretSet, &user).with(&name);
        let set = self.store.set_secret((&user, &name), Some(sealed), MAX_SECRETS, audit, now);
        if !set.await.map_err(store_failed)? {
            let detail = format!("the limit is {MAX_SECRETS} secrets for one user; remove some");
            return Err(Problem::new(Code::LimitExceeded, detail));
        }
        Ok(SecretInfo { name, set_at: now, is_readable: true })
    }

    pub async fn remove_secret(
        &self,
        ActingFor { user, caller }: ActingFor,
        name: SecretName,
    ) -> Result<(), Problem> {
        self.term()?;
        let audit = AuditRecord::new(caller, Action::SecretRemoved, &user).with(&name);
        let removal =
            self.store.set_secret((&user, &name), None, MAX_SECRETS, audit, self.clock.now());
        let is_removed = removal.await.map_err(store_failed)?;
        is_removed.then_some(()).ok_or_else(|| Problem::not_found(format_args!("secret {name}")))
    }

    /// A node is given only what the spec of one of its own live containers names.
    pub async fn launch_inputs(
        &self,
        node: JoinedNode,
        id: ContainerId,
    ) -> Result<LaunchInputs, Problem> {
        let history = self.container_on(&node, id).await?;
        let spec = history.container.launch.as_deref().filter(|_| history.completion.is_none());
        let spec = spec
            .ok_or_else(|| Problem::new(Code::NotRunning, format!("{id} is not being launched")))?;
        let (user, mut inputs) = (self.owner_of(id.app).await?, LaunchInputs::default());
        if let Some(task) = TaskAttempt::of(spec).filter(|_| !spec.outputs.is_empty()) {
            let earlier =
                self.store.earlier_outputs(id.app, (&history.request.id, task.number), id.number);
            inputs.earlier_outputs = earlier.await.map_err(store_failed)?;
        }
        let logins = Vec::from_iter(spec.image.iter().flat_map(SecretName::of_logins));
        let names = [&spec.secrets[..], &logins].concat();
        let found = self.store.secrets(&user, Some(&names)).await.map_err(store_failed)?;
        let keys = found.first().map(|_| self.keys()).transpose()?;
        let value = |name: &SecretName| {
            let (sealed, keys) = found.iter().find(|it| it.name == *name).zip(keys.as_ref())?;
            Some(sealed.open(&user, keys).ok_or_else(|| {
                let detail = format!(
                    "the secret {name} was encrypted by a key that this resource manager lacks; set it again, or have an admin copy secrets.key from the one that had it"
                );
                Problem::new(Code::Unsupported, detail)
            }))
        };
        for name in &spec.secrets {
            let unset =
                || format!("{user} has no secret {name}; set it with `creel secret set {name}`");
            let secret = value(name).ok_or_else(|| Problem::new(Code::NotFound, unset()))?;
            inputs.secrets.insert(name.clone(), secret?);
        }
        let login = logins.iter().find_map(value).transpose()?;
        inputs.registry_login = login.as_ref().and_then(RegistryLogin::in_secret);
        Ok(inputs)
    }
}
