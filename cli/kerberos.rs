//! Exchanges this user's Kerberos ticket for a token.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use creel_client::{Client, Trust};
use creel_common::credentials::Secret;
use creel_common::wire::{IssuedToken, ProblemDocument};
use creel_hadoop::kerberos::ticket_for;

const TIMEOUT: Duration = Duration::from_secs(20);

/// `None` if the cluster does not use Kerberos. It tries each of `urls`, since a ticket is for one host.
pub async fn token_from(urls: &str, trust: &Trust) -> Result<Option<Secret>> {
    let client = Client::trusting(urls, "none".parse()?, trust)?;
    let (mut untried, mut failure) =
        (Vec::from_iter(client.urls().rsplit(',').map(str::to_owned)), anyhow!("no URL"));
    let mut redirects = 0..untried.len();
    while let Some(url) = untried.pop() {
        let call = || client.http().post(format!("{url}/v1/login")).timeout(TIMEOUT);
        // First with no ticket, to learn whether it leads and takes one.
        let asked = match call().send().await {
            Ok(asked) => asked,
            Err(error) => {
                failure =
                    anyhow!("no reply from {url}: {}", anyhow::Error::from(error).root_cause());
                continue;
            }
        };
        let header = |name| asked.headers().get(name).and_then(|it| it.to_str().ok());
        if let Some(leader) = header("location").and_then(|it| it.strip_suffix("/v1/login")) {
            let keeps_tls = leader.starts_with("https:") || !client.has_tls();
            untried.extend(redirects.next().filter(|_| keeps_tls).map(|_| leader.to_owned()));
        }
        let schemes = asked.headers().get_all("www-authenticate");
        match asked.status().as_u16() {
            401 if schemes.iter().any(|it| it == "Negotiate") => {}
            401 | 404 => return Ok(None),
            _ => {
                failure = anyhow!("{url}: {}", asked.json::<ProblemDocument>().await?.detail);
                continue;
            }
        }
        let host = asked.url().host_str().unwrap_or_default().to_owned();
        let ticket = ticket_for(&host)
            .with_context(|| format!("cannot get a ticket for HTTP/{host}; run `kinit`"))?;
        let header = format!("Negotiate {}", BASE64_STANDARD.encode(ticket));
        let reply = call().header("authorization", header).send().await?;
        if !reply.status().is_success() {
            bail!(reply.json::<ProblemDocument>().await?.detail);
        }
        return Ok(Some(reply.json::<IssuedToken>().await?.token));
    }
    Err(failure)
}
