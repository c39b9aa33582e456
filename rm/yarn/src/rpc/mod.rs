//! YARN's client and application-master protocols, over Hadoop's RPC.
//!
//! It has no state of its own. The ask table is the native requests and the response ID is in the
//! application's cursor. One command to the engine reads and changes both, so a restart finds them in
//! step. A node relays `startContainers` to the resource manager, so there is one way to launch.

mod allocate;
mod client;
mod cluster;
mod master;
mod reply;
mod reports;
mod submit;

use std::sync::Arc;

use creel_common::credentials::Secret;
use creel_common::names::UserName;
use creel_common::text::quoted;
use creel_hadoop::{
    CLIENT_PROTOCOL, Call, Class, Exception, Identity, MASTER_PROTOCOL, Peer, Protocols,
};
use creel_rm::service::access::Caller;
use creel_rm::service::{Service, YARN_USER_SCOPE};

use crate::hadoop_tokens::MASTER_SCOPE;

pub struct Rpc(pub Arc<Service>);

type Answer<T> = Result<T, Exception>;

/// Declares each method, and the function that takes its request.
macro_rules! methods {
    ($call:expr, $context:expr; $($name:literal => $handler:path,)+) => {
        match &*$call.method {
            $($name => Ok(creel_hadoop::Message::encode_to_vec(&$handler($context, $call.request()?).await?)),)+
            _ => Err($call.unsupported()),
        }
    };
}
use methods;

impl Rpc {
    /// It is asked at each call, so that a revoked token stops working at once.
    fn caller(&self, identity: &Identity, protocol: &str) -> Answer<Caller> {
        let wrong_kind =
            || Class::AccessControl.saying("the token is for another of YARN's protocols");
        match (protocol, identity) {
            (CLIENT_PROTOCOL, Identity::Token(identifier)) => {
                let id = identifier.strip_prefix(YARN_USER_SCOPE).ok_or_else(wrong_kind)?;
                Ok(self.0.tokens.holder_of_issued(id)?)
            }
            (CLIENT_PROTOCOL, Identity::Claimed(name)) if self.0.config().yarn.trust_user_names => {
                let user = name.parse::<UserName>().map_err(|it| Class::AccessControl.saying(it))?;
                Ok(Caller::User(user, Vec::new()))
            }
            (CLIENT_PROTOCOL, Identity::Claimed(_)) => Err(Class::AccessControl.saying(
                "Creel needs a token: run `creel yarn-env DIR`, and export the variables that it prints",
            )),
            (MASTER_PROTOCOL, Identity::Token(identifier)) => {
                let attempt = identifier.strip_prefix(MASTER_SCOPE).and_then(|it| it.parse().ok());
                attempt.map(Caller::App).ok_or_else(wrong_kind)
            }
            (MASTER_PROTOCOL, Identity::Claimed(_)) => {
                Err(Class::AccessControl.saying("a master needs its attempt's YARN_AM_RM_TOKEN"))
            }
            _ => Err(Class::NoSuchProtocol
                .saying(format_args!("Creel's resource manager does not serve {}", quoted(protocol)))),
        }
    }
}

impl Protocols for Rpc {
    fn password(&self, identifier: &str) -> Answer<Secret> {
        Ok(self.0.tokens.yarn_password(identifier))
    }

    fn admit(&self, Peer { identity, address, .. }: &Peer, protocol: &str) -> Answer<()> {
        let caller = self.caller(identity, protocol)?;
        if let (Identity::Claimed(_), Caller::User(user, _)) = (identity, caller) {
            tracing::warn!(%user, from = %address, "a caller's name is taken on trust (yarn.trust_user_names)");
        }
        Ok(())
    }

    async fn answer(&self, peer: &Peer, call: Call<'_>) -> Answer<Vec<u8>> {
        // A standby's knowledge of tokens may be old.
        self.0.check_ready()?;
        let caller = self.caller(&peer.identity, &call.protocol)?;
        self.0.work_for(&caller);
        match caller {
            Caller::App(attempt) => master::answer(&self.0, attempt, peer, call).await,
            caller => client::answer(&self.0, caller, peer, call).await,
        }
    }
}
