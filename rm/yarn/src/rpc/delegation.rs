//! Delegation tokens, with which what a user starts can call the cluster as them.

use creel_common::wire::Whoami;
use creel_hadoop::credentials::USER_KIND;
use creel_hadoop::messages::{DelegationRequest, Empty, OneToken, Renewal, Token};
use creel_hadoop::{Class, Identity};
use creel_rm::service::YARN_USER_SCOPE;
use creel_rm::service::access::Right;

use super::Answer;
use super::client::Client;
use crate::hadoop_tokens::{UserToken, addresses, signed};

/// Without a ticket, the caller gets the token that it has, since a new one would outlive that.
pub async fn issue(
    client: &Client<'_>,
    DelegationRequest { renewer }: DelegationRequest,
) -> Answer<OneToken> {
    let tokens = &client.service.tokens;
    let identifier =
        match (&client.peer.identity, client.realm, Whoami::of(client.caller.clone())?.user) {
            (Identity::Token(identifier), ..) => identifier.clone(),
            (Identity::Kerberos { principal, .. }, Some(realm), Some(user)) => {
                let renewer = realm.user_of(&renewer).map(|it| it.to_string()).unwrap_or_default();
                let owner = client.acts_for.clone().unwrap_or(user.clone());
                format!(
                    "{YARN_USER_SCOPE}{},{owner},{renewer}",
                    tokens.delegate(principal, user).await?.id
                )
            }
            _ => {
                return Err(
                    Class::Yarn.saying("a delegation token is issued only for a Kerberos ticket")
                );
            }
        };
    let service = addresses(client.service, client.peer.local_address).await?;
    Ok(OneToken { token: signed(tokens, USER_KIND, &identifier, &service) })
}

/// Returns its ID and the caller's name, if they are its owner or its renewer.
fn check<'a>(client: &Client<'_>, token: &'a Token) -> Answer<(&'a str, String)> {
    let tokens = &client.service.tokens;
    let known = UserToken::verified(token, tokens);
    let UserToken { id, owner, renewer } =
        known.ok_or_else(|| Class::Yarn.saying("the token is not one of this cluster's"))?;
    let issued_to = tokens.find(id).ok().and_then(|it| it.user);
    let caller =
        Whoami::of(client.caller.clone())?.user.map(|it| it.to_string()).unwrap_or_default();
    let may = [owner, renewer, issued_to.as_ref().map(|it| it.as_str())].contains(&Some(&caller))
        && !caller.is_empty();
    may.then_some((id, caller)).ok_or_else(|| {
        Class::AccessControl.saying("only a token's owner and its renewer may do that")
    })
}

/// Each has all of its time from the start, so this only says how long that is.
pub async fn renew(client: &Client<'_>, OneToken { token }: OneToken) -> Answer<Renewal> {
    let (tokens, (id, _)) = (&client.service.tokens, check(client, &token)?);
    tokens.holder_of_issued(id).map_err(|it| Class::Yarn.saying(it))?;
    Ok(Renewal { expires_at: tokens.find(id)?.expires_at.map_or(i64::MAX as u64, |it| it.0) })
}

pub async fn cancel(client: &Client<'_>, OneToken { token }: OneToken) -> Answer<Empty> {
    let (id, by) = check(client, &token)?;
    if !token.is_delegated() {
        return Err(Class::Yarn.saying(
            "this token lasts as long as the Creel token that it stands for; revoke that",
        ));
    }
    client.service.tokens.cancel(id, &by).await?;
    Ok(Empty {})
}
