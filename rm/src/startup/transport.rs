//! Whether the resource manager's port speaks TLS, and with which certificate.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use creel_common::server::{Listener, Tls};

use crate::engine::Clock;
use crate::service::published_files::{AUTHORITY_FILE, publish_certificate};
use crate::store::{PastTransport as Past, Store};

/// What the operator has said.
#[derive(Default)]
pub struct Transport {
    /// The operator's own.
    pub certificate: Option<Tls>,
    pub tls: Option<TlsMode>,
    /// Allows clear text beyond loopback.
    pub plain_http: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TlsMode {
    Required,
    /// The port takes clear text too, while a cluster moves over.
    Optional,
}

/// What a port is opened with.
pub struct ChosenTls {
    pub tls: Option<Tls>,
    /// The fingerprint that tokens carry.
    pub authority: Option<String>,
}

impl Transport {
    /// Remembers the choice, so that no later start changes it unasked.
    pub async fn choose(
        self,
        store: &Store,
        listener: &Listener,
        has_open_yarn_port: bool,
        advertise: Option<&str>,
        data_dir: &Path,
        clock: Clock,
    ) -> Result<ChosenTls> {
        let past = store.past_transport().await?;
        let is_own = self.uses_own_authority(past, !listener.is_loopback(), has_open_yarn_port)?;
        let scheme = if is_own || self.certificate.is_some() { "https://" } else { "http://" };
        if advertise.is_some_and(|url| !url.starts_with(scheme)) {
            bail!(
                "--advertise must begin with {scheme}, as this daemon speaks that; --plain-http and --tls choose"
            );
        }
        let (mut tls, mut fingerprint) = (self.certificate, None);
        if is_own {
            let authority = Arc::new(store.authority().await?);
            fingerprint = Some(authority.managers.fingerprint()?);
            publish_certificate(&data_dir.join(AUTHORITY_FILE), &authority.managers.certificate)?;
            tls = Some(Tls::signed_by(authority, hosts(advertise), move || clock.now())?);
        }
        if is_own != (past == Past::OwnAuthority) {
            store.save_transport(is_own).await?;
        }
        if let Some(tls) = &mut tls {
            tls.is_optional = self.tls == Some(TlsMode::Optional);
        }
        Ok(ChosenTls { tls, authority: fingerprint })
    }

    fn uses_own_authority(
        &self,
        past: Past,
        is_open: bool,
        has_open_yarn_port: bool,
    ) -> Result<bool> {
        Ok(match past {
            _ if self.certificate.is_some() => false,
            _ if self.tls.is_some() => true,
            // With YARN's port open, --plain-http is for that one, and no wish to give up TLS on this.
            Past::OwnAuthority => !self.plain_http || has_open_yarn_port,
            _ if self.plain_http || !(is_open || has_open_yarn_port) => false,
            Past::None => true,
            Past::Other => bail!(
                "this cluster has run without its own TLS, and a change would cut off its nodes and users, so choose: \
                 `--tls optional` takes both TLS and clear text while you move them over, \
                 `--tls required` takes only TLS from now on, \
                 and `--plain-http` stays on clear text; docs/cluster/security.md has the steps"
            ),
        })
    }
}

/// The addresses that a forwarded port is likely to be reached at. A name is known from the call.
fn hosts(advertise: Option<&str>) -> Vec<String> {
    let advertised = advertise.and_then(|url| url::Url::parse(url).ok());
    let advertised = advertised.as_ref().and_then(|url| url.host_str());
    let mut hosts = vec![Ipv4Addr::LOCALHOST.to_string(), Ipv6Addr::LOCALHOST.to_string()];
    hosts.extend(advertised.map(|host| host.trim_matches(['[', ']']).to_owned()));
    hosts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_changes_between_clear_text_and_tls_only_when_told_to() {
        for (past, flags, expected) in [
            (Past::None, "", Some(false)),
            (Past::None, "open", Some(true)),
            (Past::None, "tls", Some(true)),
            (Past::None, "yarn", Some(true)),
            (Past::None, "open plain yarn", Some(false)),
            (Past::None, "open plain yarn tls", Some(true)),
            (Past::Other, "", Some(false)),
            (Past::Other, "open", None),
            (Past::Other, "open plain", Some(false)),
            (Past::Other, "open tls", Some(true)),
            (Past::OwnAuthority, "", Some(true)),
            (Past::OwnAuthority, "open plain", Some(false)),
            (Past::OwnAuthority, "open plain yarn", Some(true)),
        ] {
            let has = |flag| flags.contains(flag);
            let tls = has("tls").then_some(TlsMode::Required);
            let transport = Transport { certificate: None, tls, plain_http: has("plain") };
            let is_own = transport.uses_own_authority(past, has("open"), has("yarn"));
            assert_eq!(is_own.ok(), expected, "{past:?} {flags}");
        }
    }
}
