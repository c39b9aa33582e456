//! Who may do what. Each type here is made only for a caller that has the right it names.

use creel_common::ids::{AppId, AttemptId};
use creel_common::names::{HostName, UserName};
use creel_common::problem::{Code, Problem};

use super::Service;

/// Whom a valid token speaks for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Caller {
    Admin(UserName),
    User(UserName),
    Viewer,
    /// The holder of a token of the role `node`, which only joins.
    Joiner,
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
            Self::User(_) => "a user's token",
            Self::Viewer => "a viewer's token",
            Self::Joiner => "the token for joining nodes",
            Self::Node { .. } => "a node's credential",
            Self::App(_) => "an application's token",
        };
        Problem::new(Code::Forbidden, format!("this takes {wanted}, not {held}"))
    }
}

/// May manage tokens and nodes, and run the check.
pub struct Admin(());

impl Right for Admin {
    fn of(caller: Caller) -> Result<Self, Problem> {
        match caller {
            Caller::Admin(_) => Ok(Self(())),
            _ => Err(caller.refusal("an admin's token")),
        }
    }
}

/// May submit applications as this user.
pub struct Submitter(pub(super) UserName);

impl Right for Submitter {
    fn of(caller: Caller) -> Result<Self, Problem> {
        match caller {
            Caller::Admin(user) | Caller::User(user) => Ok(Self(user)),
            _ => Err(caller.refusal("a user's or an admin's token")),
        }
    }
}

/// May read the cluster and its queues, and list applications.
pub struct Reader {
    /// A user lists only their own.
    pub(super) only_apps_of: Option<UserName>,
}

impl Right for Reader {
    fn of(caller: Caller) -> Result<Self, Problem> {
        match caller {
            Caller::Admin(_) | Caller::Viewer => Ok(Self { only_apps_of: None }),
            Caller::User(user) => Ok(Self { only_apps_of: Some(user) }),
            _ => Err(caller.refusal("a user's, a viewer's or an admin's token")),
        }
    }
}

/// May read nodes.
pub struct NodeReader(());

impl Right for NodeReader {
    fn of(caller: Caller) -> Result<Self, Problem> {
        match caller {
            Caller::App(_) => Ok(Self(())),
            _ => Reader::of(caller).map(|_| Self(())),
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
pub struct Registrant(pub(super) Option<JoinedNode>);

impl Right for Registrant {
    fn of(caller: Caller) -> Result<Self, Problem> {
        match caller {
            Caller::Joiner => Ok(Self(None)),
            Caller::Node { .. } => JoinedNode::of(caller).map(Some).map(Self),
            _ => Err(caller.refusal("a token of the role node, such as the one in node.token")),
        }
    }
}

/// May read one application, which exists.
pub struct AppReader {
    pub(super) app: AppId,
    /// Launch specs may hold secrets, so a viewer does not see them.
    pub(super) sees_specs: bool,
}

/// May act for one application, which exists, and read its logs.
pub struct AppManager {
    pub(super) app: AppId,
    /// Who this is, for the application's diagnostics.
    pub(super) actor: String,
    /// The attempt that a master's token is for. Only the current one may change anything.
    pub(super) attempt: Option<u32>,
}

impl Service {
    /// An application's token is renewed for as long as the application is active, with nothing
    /// for its master to do. It lapses `timeouts.app_token` after that.
    pub async fn authenticate(&self, token: &str) -> Result<Caller, Problem> {
        let caller = self.tokens.authenticate(token)?;
        let Caller::App(AttemptId { app, .. }) = caller else { return Ok(caller) };
        let term = self.term()?;
        if term.mailboxes.app(app).is_some() {
            return Ok(caller);
        }
        let lapses_at = self
            .stored_app(app)
            .await?
            .record
            .finished_at
            .map(|time| time + term.timeouts.app_token);
        match lapses_at.filter(|time| *time <= self.clock.now()) {
            Some(time) => Err(Problem::new(
                Code::Unauthenticated,
                format!("the token lapsed at {time}, since {app} had ended"),
            )),
            None => Ok(caller),
        }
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
        self.app_manager(caller, app)
            .await
            .map(|manager| AppReader { app: manager.app, sees_specs: true })
    }

    pub async fn app_manager(
        &self,
        caller: Caller,
        app: Result<AppId, Problem>,
    ) -> Result<AppManager, Problem> {
        let actor = match &caller {
            Caller::Admin(user) | Caller::User(user) => user.to_string(),
            Caller::App(_) => "its own master".to_owned(),
            _ => return Err(caller.refusal("the token of the application, its owner or an admin")),
        };
        let app = app?;
        let is_allowed = match &caller {
            Caller::App(attempt) => attempt.app == app && self.owner_of(app).await.map(|_| true)?,
            Caller::User(user) => self.owner_of(app).await? == *user,
            _ => self.owner_of(app).await.map(|_| true)?,
        };
        if !is_allowed {
            return Err(Problem::new(
                Code::Forbidden,
                format!("{app} is not this token's application"),
            ));
        }
        let attempt = if let Caller::App(id) = caller { Some(id.attempt) } else { None };
        Ok(AppManager { app, actor, attempt })
    }

    async fn owner_of(&self, app: AppId) -> Result<UserName, Problem> {
        match self.term()?.mailboxes.app(app) {
            Some(mailbox) => Ok(mailbox.user.clone()),
            None => Ok(self.stored_app(app).await?.record.user),
        }
    }
}
