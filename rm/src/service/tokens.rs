//! Issues, checks and revokes tokens.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use creel_common::credentials::{Role, Secret, Signer};
use creel_common::ids::AttemptId;
use creel_common::names::{HostName, UserName};
use creel_common::problem::{Code, Problem};
use creel_common::server::{read_secret, write_private};
use creel_common::text::quoted;
use creel_common::time::Span;
use creel_common::wire::{IssuedToken, Page, PageQuery, TokenCall, TokenInfo};
use dashmap::DashMap;

use super::access::{Admin, Caller};
use super::paging::Paging;
use super::{store_failed, to_completion};
use crate::clock::Clock;
use crate::store::Store;

const MAX_PRINCIPALS: usize = 1000;

/// Only issued tokens are stored. Those of applications and nodes are recomputed from what they name.
#[derive(Clone)]
pub struct Tokens {
    signer: Signer,
    issued: Arc<DashMap<String, TokenInfo>>,
    store: Store,
    clock: Clock,
}

impl Tokens {
    pub async fn load(store: Store, clock: Clock) -> Result<Self> {
        let issued =
            store.tokens().await?.into_iter().map(|token| (token.id.clone(), token)).collect();
        Ok(Self {
            signer: Signer::new(&store.signing_key().await?),
            issued: Arc::new(issued),
            store,
            clock,
        })
    }

    pub(super) fn for_app(&self, attempt: AttemptId) -> Secret {
        self.signer.sign(&format!("app.{attempt}"))
    }

    pub(super) fn for_node(&self, name: &HostName, identity: &str) -> Secret {
        self.signer.sign(&format!("node.{identity}.{}", name.folded()))
    }

    /// What one node takes as proof that the resource manager is calling. It opens nothing here.
    pub(super) fn for_calling_node(&self, identity: &str) -> Secret {
        self.signer.sign(&format!("rm.{identity}"))
    }

    pub fn authenticate(&self, token: &str) -> Result<Caller, Problem> {
        let caller =
            match self.signer.verify(token).and_then(|identifier| identifier.split_once('.')) {
                Some(("issued", id)) => {
                    self.issued.get(id).map(|token| self.holder_of(&token)).transpose()?
                }
                Some(("app", attempt)) => attempt.parse().ok().map(Caller::App),
                Some(("node", node)) => node.split_once('.').and_then(|(identity, name)| {
                    Some(Caller::Node { name: name.parse().ok()?, identity: identity.to_owned() })
                }),
                _ => None,
            };
        caller.ok_or_else(|| {
            Problem::new(Code::Unauthenticated, "the token is not one of this cluster's")
        })
    }

    fn holder_of(&self, token: &TokenInfo) -> Result<Caller, Problem> {
        let expired_at = token.expires_at.filter(|time| *time <= self.clock.now());
        for (what, time) in [("was revoked", token.revoked_at), ("expired", expired_at)] {
            if let Some(time) = time {
                return Err(Problem::new(
                    Code::Unauthenticated,
                    format!("the token {what} at {time}; ask an admin for a new one"),
                ));
            }
        }
        let user = token.user.clone();
        Ok(match (token.role, user) {
            (Role::Admin, user) => Caller::Admin(user.unwrap_or_else(UserName::admin)),
            (Role::User, Some(user)) => Caller::User(user, token.may_act_for.clone()),
            (Role::Viewer | Role::User, _) => Caller::Viewer,
            (Role::Node, _) => Caller::Joiner,
        })
    }

    /// Writes a new token of `role` to `path`, unless one that works is there.
    pub async fn keep_in_file(&self, path: &Path, role: Role) -> Result<()> {
        if read_secret(path).is_ok_and(|token| self.authenticate(token.expose()).is_ok()) {
            return Ok(());
        }
        let issued =
            self.mint(TokenCall { role, user: None, ttl: None, may_act_for: Vec::new() }).await?;
        write_private(path, issued.token.expose())?;
        tracing::info!("wrote a new {role} token to {}", path.display());
        Ok(())
    }

    pub async fn issue(&self, _: Admin, call: TokenCall) -> Result<IssuedToken, Problem> {
        if call.role == Role::User && call.user.is_none() {
            return Err(Problem::invalid("user", "a token of the role user must name its user"));
        }
        if call.ttl == Some(Span::ZERO) {
            return Err(Problem::invalid("ttl", "ttl must be above 0; leave it out for no expiry"));
        }
        if call.role != Role::User && !call.may_act_for.is_empty() {
            return Err(Problem::invalid(
                "may_act_for",
                "may_act_for is for the role user; an admin acts for anyone, and the other roles submit nothing",
            ));
        }
        Problem::check_limit(
            "may_act_for",
            call.may_act_for.len(),
            MAX_PRINCIPALS,
            "users and groups",
        )?;
        self.mint(call).await
    }

    async fn mint(
        &self,
        TokenCall { role, user, ttl, may_act_for }: TokenCall,
    ) -> Result<IssuedToken, Problem> {
        let now = self.clock.now();
        // Random, so that a database restored from a backup cannot give an old token a new meaning.
        let id = uuid::Uuid::new_v4().simple().to_string();
        let info = TokenInfo {
            id,
            role,
            user,
            may_act_for,
            created_at: now,
            expires_at: ttl.map(|ttl| now + ttl),
            revoked_at: None,
        };
        let info = self.save(info).await?;
        Ok(IssuedToken { token: self.signer.sign(&format!("issued.{}", info.id)), info })
    }

    pub async fn revoke(&self, _: Admin, id: &str) -> Result<TokenInfo, Problem> {
        let token = self.issued.get(id).map(|token| token.clone());
        let token = token
            .ok_or_else(|| Problem::not_found(format_args!("token with the ID {}", quoted(id))))?;
        self.save(TokenInfo { revoked_at: token.revoked_at.or(Some(self.clock.now())), ..token })
            .await
    }

    async fn save(&self, token: TokenInfo) -> Result<TokenInfo, Problem> {
        let tokens = self.clone();
        to_completion(async move {
            tokens.store.save_token(&token).await.map_err(store_failed)?;
            tokens.issued.insert(token.id.clone(), token.clone());
            Ok(token)
        })
        .await
    }

    /// Oldest first.
    pub fn list(&self, _: Admin, query: PageQuery) -> Result<Page<TokenInfo>, Problem> {
        let paging = Paging::<String>::new(query.limit, query.after)?;
        let position = |token: &TokenInfo| format!("{}-{}", token.created_at.0, token.id);
        let tokens = self.issued.iter().map(|token| token.clone());
        let mut tokens: Vec<TokenInfo> =
            tokens.filter(|token| position(token) > paging.after).collect();
        tokens.sort_by_cached_key(position);
        Ok(paging.page(tokens, position, |token| token))
    }
}
