//! Who may do what. Each type here is made only for a caller that has the right it names.

use std::collections::BTreeSet;

use creel_common::access::Principal;
use creel_common::credentials::Role;
use creel_common::ids::{AppId, AttemptId};
use creel_common::names::{HostName, UserName};
use creel_common::problem::{Code, Problem};
use creel_common::server::set_caller_name;
use creel_common::wire::{ContentQuery, Whoami};

use super::Service;
use crate::store::Scope;

/// Whom a valid token speaks for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Caller {
    Admin(UserName),
    /// With those that it may act for, if it is a gateway.
    User(UserName, Vec<Principal>),
    Viewer,
    /// The holder of a token of the role `node`, which only joins, with that token's ID.
    Joiner(String),
    /// A node that has joined, with the fingerprint of its data directory.
    Node {
        name: HostName,
        identity: String,
    },
    App(AttemptId),
}

/// A right that follows from the caller's role alone.
pub trait Right: Sized {
    fn of(caller: Caller) -> Result<Self, Problem>;
}

impl Caller {
    fn refusal(&self, wanted: &str) -> Problem {
        let held = match self {
            Self::Admin(_) => "an admin's token",
            Self::User(..) => "a user's token",
            Self::Viewer => "a viewer's token",
            Self::Joiner(_) => "the token for joining nodes",
            Self::Node { .. } => "a node's credential",
            Self::App(_) => "an application's token",
        };
        Problem::new(Code::Forbidden, format!("this takes {wanted}, not {held}"))
    }
}

/// May manage tokens and nodes, reload, and run the check.
pub struct Admin(pub(super) UserName);

impl Right for Admin {
    fn of(caller: Caller) -> Result<Self, Problem> {
        match caller {
            Caller::Admin(user) => Ok(Self(user)),
            _ => Err(caller.refusal("an admin's token")),
        }
    }
}

impl Admin {
    /// For a caller on this machine whose account could send the daemon a signal.
    pub fn of_account(uid: u32) -> Option<Self> {
        [0, nix::unistd::geteuid().as_raw()].contains(&uid).then(|| Self(UserName::admin()))
    }
}

/// May submit applications as this user, and on behalf of some others.
pub struct Submitter {
    pub(super) user: UserName,
    pub(super) is_admin: bool,
    pub(super) may_act_for: Vec<Principal>,
}

impl Right for Submitter {
    fn of(caller: Caller) -> Result<Self, Problem> {
        match caller {
            Caller::Admin(user) => {
                Ok(Self { user, is_admin: true, may_act_for: vec![Principal::Everyone] })
            }
            Caller::User(user, may_act_for) => Ok(Self { user, is_admin: false, may_act_for }),
            _ => Err(caller.refusal("a user's or an admin's token")),
        }
    }
}

/// May read the cluster and its queues, list applications, and make dry runs.
#[derive(Clone)]
pub struct Reader {
    pub(super) user: UserName,
    /// A user sees only the applications that they may manage.
    pub(super) sees_all: bool,
    may_act_for: Vec<Principal>,
}

impl Right for Reader {
    fn of(caller: Caller) -> Result<Self, Problem> {
        match caller {
            Caller::Admin(user) => Ok(Self { user, sees_all: true, may_act_for: Vec::new() }),
            Caller::Viewer => {
                Ok(Self { user: UserName::admin(), sees_all: true, may_act_for: Vec::new() })
            }
            Caller::User(user, may_act_for) => Ok(Self { user, sees_all: false, may_act_for }),
            _ => Err(caller.refusal("a user's, a viewer's or an admin's token")),
        }
    }
}

impl Right for Whoami {
    fn of(caller: Caller) -> Result<Self, Problem> {
        let role = match caller {
            Caller::Admin(_) => Role::Admin,
            Caller::User(..) => Role::User,
            _ => Role::Viewer,
        };
        let user = Reader::of(caller)?.user;
        Ok(Self { role, user: (role != Role::Viewer).then_some(user) })
    }
}

/// May read nodes.
pub struct NodeReader(pub(super) NodeReaderRole);

pub(super) enum NodeReaderRole {
    Reader(Reader),
    Master(AppId),
}

impl From<&Reader> for NodeReader {
    fn from(reader: &Reader) -> Self {
        Self(NodeReaderRole::Reader(reader.clone()))
    }
}

impl Right for NodeReader {
    fn of(caller: Caller) -> Result<Self, Problem> {
        match caller {
            Caller::App(attempt) => Ok(Self(NodeReaderRole::Master(attempt.app))),
            _ => Reader::of(caller).map(|it| Self::from(&it)),
        }
    }
}

/// May send heartbeats, and register again, as this one node.
pub struct JoinedNode {
    pub(super) name: HostName,
    pub(super) identity: String,
}

impl Right for JoinedNode {
    fn of(caller: Caller) -> Result<Self, Problem> {
        match caller {
            Caller::Node { name, identity } => Ok(Self { name, identity }),
            _ => Err(caller.refusal("the credential that the node got when it registered")),
        }
    }
}

/// May register a node: any that is new or, with a node's own credential, that one.
pub enum Registrant {
    /// With the ID of its token.
    Joiner(String),
    Node(JoinedNode),
}

impl Right for Registrant {
    fn of(caller: Caller) -> Result<Self, Problem> {
        match caller {
            Caller::Joiner(token) => Ok(Self::Joiner(token)),
            Caller::Node { .. } => JoinedNode::of(caller).map(Self::Node),
            _ => Err(caller.refusal("a token of the role node, such as the one in node.token")),
        }
    }
}

/// May read one application, which exists.
#[derive(Clone, Copy)]
pub struct AppReader {
    pub(super) app: AppId,
    /// Launch specs may hold secrets, so a viewer does not see them.
    pub(super) sees_specs: bool,
}

/// May change or kill one application, which exists, and read its logs.
pub struct AppManager {
    pub(super) app: AppId,
    pub(super) role: ManagerRole,
}

/// How a caller comes to manage an application.
pub(super) enum ManagerRole {
    Admin(UserName),
    /// Its owner, or the gateway that submitted it and may still act for them.
    Owner(UserName),
    QueueAdmin(UserName),
    /// With the attempt that its token is for. Only the current one may change anything.
    Master(u32),
}

/// May ask for containers and launch them, as the application's owner.
#[derive(Clone, Copy)]
pub struct AppMaster {
    pub(super) app: AppId,
    pub(super) attempt: Option<u32>,
}

/// May read and remove an application's stored files. It could run commands as the owner in any case.
pub struct AppOwner {
    pub(super) app: AppId,
    pub(super) user: UserName,
    /// The caller's, for the audit log.
    pub(super) name: String,
    is_master: bool,
}

impl AppOwner {
    pub fn unless_master(self) -> Result<Self, Problem> {
        let detail = "this takes the token of the application's owner or an admin, not its own";
        (!self.is_master).then_some(self).ok_or_else(|| Problem::new(Code::Forbidden, detail))
    }
}

/// May run commands in an application's containers, and reach their ports: its owner, or an admin.
pub struct Operator(pub(super) UserName);

/// May send this user's content, and read it by its hashes.
pub struct ContentOwner(pub(super) UserName);

/// May manage the secrets and the storage of `user`.
pub struct ActingFor {
    pub(super) user: UserName,
    pub(super) caller: UserName,
}

impl From<ActingFor> for ContentOwner {
    fn from(acting: ActingFor) -> Self {
        Self(acting.user)
    }
}

impl AppManager {
    /// For the audit log.
    pub(super) fn name(&self) -> String {
        match &self.role {
            ManagerRole::Admin(user) | ManagerRole::Owner(user) | ManagerRole::QueueAdmin(user) => {
                user.to_string()
            }
            ManagerRole::Master(_) => super::audit::MASTER.to_owned(),
        }
    }

    /// The attempt that the caller is the master of, if it is one.
    pub(super) fn attempt(&self) -> Option<u32> {
        if let ManagerRole::Master(attempt) = self.role { Some(attempt) } else { None }
    }

    /// A queue's admin may not, since that would let them run commands as any of its users.
    pub fn into_master(self) -> Result<AppMaster, Problem> {
        let app = self.app;
        if let ManagerRole::QueueAdmin(_) = self.role {
            let detail =
                format!("a queue's admin may change or kill {app}, but not act as its master");
            return Err(Problem::new(Code::Forbidden, detail));
        }
        Ok(AppMaster { app, attempt: self.attempt() })
    }
}

impl Service {
    /// Puts down to `caller` what the rest of this call takes of the engine. All of a user's
    /// tokens and applications share one part of it.
    pub fn work_for(&self, caller: &Caller) {
        match caller {
            Caller::Admin(user) | Caller::User(user, _) => set_caller_name(user.as_str()),
            Caller::Viewer => set_caller_name("(viewers)"),
            Caller::App(AttemptId { app, .. }) => {
                let mailbox = self.term().ok().and_then(|term| term.mailboxes.app(*app));
                set_caller_name(mailbox.as_ref().map_or("(ended)", |it| it.user.as_str()));
            }
            Caller::Joiner(_) | Caller::Node { .. } => {}
        }
    }

    /// An application's token is renewed for as long as the application is active, with nothing
    /// for its master to do. It lapses `timeouts.app_token` after that.
    pub async fn authenticate(&self, token: &str) -> Result<Caller, Problem> {
        self.unless_lapsed(self.tokens.authenticate(token)?).await
    }

    pub async fn unless_lapsed(&self, caller: Caller) -> Result<Caller, Problem> {
        self.work_for(&caller);
        let Caller::App(AttemptId { app, .. }) = caller else { return Ok(caller) };
        let term = self.term()?;
        if term.mailboxes.app(app).is_some() {
            return Ok(caller);
        }
        let record = match self.stored_app(app).await {
            Err(problem) if problem.code == Code::NotFound => {
                let detail = format!("the token is for {app}, which is no longer kept");
                return Err(Problem::new(Code::Unauthenticated, detail));
            }
            result => result?.record,
        };
        let mut users = std::iter::once(&record.user).chain(&record.submitted_by);
        if let Some(user) =
            users.find(|it| self.tokens.last_token_revoked_at(it) >= Some(record.submitted_at))
        {
            let detail = format!(
                "the token is for {app}, which has ended, and the last token of {user} was revoked"
            );
            return Err(Problem::new(Code::Unauthenticated, detail));
        }
        let lapses_at = record.finished_at.map(|time| time + term.timeouts.read().app_token);
        if let Some(time) = lapses_at.filter(|time| *time <= self.clock.now()) {
            let detail = format!("the token lapsed at {time}, since {app} had ended");
            return Err(Problem::new(Code::Unauthenticated, detail));
        }
        Ok(caller)
    }

    /// Checks the role before `app`, so that the wrong role is refused whatever it names.
    pub async fn app_reader(
        &self,
        caller: Caller,
        app: Result<AppId, Problem>,
    ) -> Result<AppReader, Problem> {
        if caller == Caller::Viewer {
            let app = app?;
            return self.owner_of(app).await.map(|_| AppReader { app, sees_specs: false });
        }
        let manager = self.app_manager(caller, app).await?;
        Ok(AppReader { app: manager.app, sees_specs: true })
    }

    pub async fn app_manager(
        &self,
        caller: Caller,
        app: Result<AppId, Problem>,
    ) -> Result<AppManager, Problem> {
        if !matches!(caller, Caller::Admin(_) | Caller::User(..) | Caller::App(_)) {
            return Err(caller.refusal("the token of the application, its owner or an admin"));
        }
        let app = app?;
        let role = match caller {
            Caller::App(attempt) if attempt.app == app => {
                self.owner_of(app).await.map(|_| Some(ManagerRole::Master(attempt.attempt)))?
            }
            Caller::Admin(user) => {
                self.owner_of(app).await.map(|_| Some(ManagerRole::Admin(user)))?
            }
            Caller::User(user, may_act_for) => self.manager_role(user, &may_act_for, app).await?,
            _ => None,
        };
        let role = role.ok_or_else(|| {
            Problem::new(Code::Forbidden, format!("{app} is not this token's application"))
        })?;
        Ok(AppManager { app, role })
    }

    pub async fn app_owner(&self, manager: AppManager) -> Result<AppOwner, Problem> {
        let (app, name, is_master) = (manager.app, manager.name(), manager.attempt().is_some());
        if let ManagerRole::QueueAdmin(_) = manager.role {
            let detail = format!(
                "a queue's admin may change or kill {app}, but not use its files or its stdin"
            );
            return Err(Problem::new(Code::Forbidden, detail));
        }
        Ok(AppOwner { app, user: self.owner_of(app).await?, name, is_master })
    }

    pub async fn operator(
        &self,
        AppManager { app, role }: AppManager,
    ) -> Result<Operator, Problem> {
        match role {
            ManagerRole::Admin(user) => Ok(Operator(user)),
            ManagerRole::Owner(user) if user == self.owner_of(app).await? => Ok(Operator(user)),
            _ => {
                let detail = format!(
                    "only the owner of {app} and the cluster's admins may enter its containers"
                );
                Err(Problem::new(Code::Forbidden, detail))
            }
        }
    }

    pub async fn acting_for(
        &self,
        submitter: Submitter,
        user: Option<UserName>,
    ) -> Result<ActingFor, Problem> {
        let caller = submitter.user.clone();
        let (owner, _) = self.owner_for(submitter, user).await.map_err(|it| it.at("user"))?;
        Ok(ActingFor { user: owner.identity.user, caller })
    }

    /// A node sends for any of its containers, and reads only for those that are live.
    pub async fn content_owner(
        &self,
        caller: Caller,
        query: &ContentQuery,
        is_read: bool,
    ) -> Result<ContentOwner, Problem> {
        let owner = match (caller, query.container) {
            (Caller::App(attempt), None) => self.owner_of(attempt.app).await?,
            (Caller::Node { name, identity }, Some(id)) => {
                let history = self.container_on(&JoinedNode { name, identity }, id).await?;
                if is_read && history.completion.is_some() {
                    return Err(Problem::new(Code::NotRunning, format!("{id} has ended")));
                }
                self.owner_of(id.app).await?
            }
            (caller, Some(_)) => return Err(caller.refusal("a node's credential").at("container")),
            (caller, None) => {
                return Ok(self
                    .acting_for(Submitter::of(caller)?, query.user.clone())
                    .await?
                    .into());
            }
        };
        if query.user.as_ref().is_some_and(|user| *user != owner) {
            let detail = "this token is only for the content of its application's owner";
            return Err(Problem::new(Code::Forbidden, detail).at("user"));
        }
        Ok(ContentOwner(owner))
    }

    pub(super) async fn manager_role(
        &self,
        user: UserName,
        may_act_for: &[Principal],
        app: AppId,
    ) -> Result<Option<ManagerRole>, Problem> {
        if self.owner_of(app).await? == user {
            return Ok(Some(ManagerRole::Owner(user)));
        }
        let record = self.stored_app(app).await?.record;
        if record.submitted_by.as_ref() == Some(&user)
            && self.actor(record.user, false).await.identity.is_in(may_act_for)
        {
            return Ok(Some(ManagerRole::Owner(user)));
        }
        let scope = self.scope_of(user).await;
        Ok(scope.administers(&record.queue).then_some(ManagerRole::QueueAdmin(scope.user)))
    }

    /// The applications that a reader may see. `None` is all of them.
    pub(super) async fn scope(&self, reader: &Reader) -> Option<Scope> {
        if reader.sees_all {
            return None;
        }
        let acts_for = self.owners_among(&reader.may_act_for).await;
        Some(Scope { acts_for, ..self.scope_of(reader.user.clone()).await })
    }

    /// Those of `principals` who have had an application. `None` is everyone.
    async fn owners_among(&self, principals: &[Principal]) -> Option<Vec<UserName>> {
        if principals.is_empty() || principals.contains(&Principal::Everyone) {
            return principals.is_empty().then(Vec::new);
        }
        let accounts = self.accounts().await.unwrap_or_default();
        let mut owners = Vec::new();
        for user in BTreeSet::from_iter(accounts.into_keys().map(|(user, _)| user)) {
            let identity = self.actor(user, false).await.identity;
            owners.extend(identity.is_in(principals).then_some(identity.user));
        }
        Some(owners)
    }

    async fn scope_of(&self, user: UserName) -> Scope {
        let identity = self.actor(user, false).await.identity;
        let queues = self.config().settings.administered_by(&identity);
        Scope { queues, user: identity.user, acts_for: Some(Vec::new()) }
    }

    pub async fn owner_of(&self, app: AppId) -> Result<UserName, Problem> {
        match self.term()?.mailboxes.app(app) {
            Some(mailbox) => Ok(mailbox.user.clone()),
            None => Ok(self.stored_app(app).await?.record.user),
        }
    }
}
