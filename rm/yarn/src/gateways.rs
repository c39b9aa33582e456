//! What both of YARN's APIs check of a call that is, or should be, made for another user.

use creel_common::ids::AppId;
use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::text::quoted;
use creel_hadoop::messages::{Credentials, Token};
use creel_rm::service::Service;

/// A gateway has an owner's rights over all that it has submitted, and one user must not get those.
pub async fn check_owner(
    service: &Service,
    acts_for: Option<&UserName>,
    app: AppId,
) -> Result<(), Problem> {
    match acts_for {
        Some(user) if *user != service.owner_of(app).await? => {
            Err(Problem::new(Code::Forbidden, format!("{app} is not an application of {user}")))
        }
        _ => Ok(()),
    }
}

/// Says so if a job that would be `own`'s has a token in `file` that was got for somebody else.
pub fn wrong_owner(file: &[u8], own: &str) -> Result<Option<String>, Problem> {
    let credentials = Credentials::read(file)?;
    let mut delegations = credentials.each_token().filter_map(Token::delegation);
    let others = delegations
        .find(|it| !it.real_user.is_empty() && it.owner.split(['/', '@']).next() != Some(own));
    Ok(others.map(|it| {
        let proxied = quoted(&it.owner);
        format!("the job has the HDFS token of the proxy user {proxied}, but would belong to {own}")
    }))
}
