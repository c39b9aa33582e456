//! The protocol of `yarn rmadmin`. Hadoop's clients send no token by it.

use std::sync::Arc;

use creel_common::wire::ReloadQuery;
use creel_hadoop::messages::Empty;
use creel_hadoop::{Call, Class, Identity, Message, Peer};
use creel_rm::service::Service;
use creel_rm::service::access::{Admin, Right};

use super::{Answer, SignedIn};
use crate::proxy::account_of;

/// All of these are in the one file.
const RELOADS: [&str; 5] = [
    "refreshQueues",
    "refreshAdminAcls",
    "refreshClusterMaxPriority",
    "refreshSuperUserGroupsConfiguration",
    "refreshUserToGroupsMappings",
];

pub async fn answer(
    service: &Arc<Service>,
    signed_in: SignedIn,
    peer: &Peer,
    call: Call<'_>,
) -> Answer<Vec<u8>> {
    if !RELOADS.contains(&&*call.method) {
        return Err(call.unsupported());
    }
    let admin = match peer.identity {
        Identity::Claimed(_) => {
            account_of(peer.ends()).await.and_then(|uid| Admin::of_account(uid.parse().ok()?))
        }
        _ => Admin::of(signed_in.caller).ok().filter(|_| signed_in.acts_for.is_none()),
    };
    let admin = admin.ok_or_else(|| {
        Class::AccessControl.saying(
            "this takes one of kerberos.admins, or the resource manager's own account on its machine; `creel admin reload` takes a token",
        )
    })?;
    service.reload(admin, ReloadQuery { force: None }).await?;
    Ok(Empty {}.encode_to_vec())
}
