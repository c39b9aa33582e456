//! Whom a fetch is for: the container's account, and the proxies and authorities of its environment.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use creel_common::names::UserName;
use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, ClientBuilder, NoProxy, Proxy, Url};
use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::local;
use crate::isolation::AccountIds;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_AUTHORITIES_BYTES: u64 = 4 << 20;
const AUTHORITIES_VARIABLE: &str = "SSL_CERT_FILE";

/// The operator's proxy, for a container that names none. It has no `Debug`, since it may hold a password.
#[derive(Clone)]
pub struct FetchProxy(Proxy);

impl FetchProxy {
    /// `exceptions` are hosts, domains and networks, as `no_proxy` lists them.
    pub fn new(url: &str, exceptions: &str) -> Result<Self> {
        let is_http = |url: &Url| matches!(url.scheme(), "http" | "https");
        let proxy = Url::parse(url).ok().filter(is_http).and_then(|url| Proxy::all(url).ok());
        let proxy = proxy.context("give a URL such as http://proxy.example.org:3128")?;
        Ok(Self(proxy.no_proxy(NoProxy::from_string(exceptions))))
    }
}

pub struct Fetcher {
    pub account: Option<AccountIds>,
    pub env: BTreeMap<String, String>,
    pub proxy: Option<FetchProxy>,
    pub user: UserName,
    /// The launch's Hadoop file of tokens. It may be empty.
    pub hadoop_tokens: Vec<u8>,
}

impl Fetcher {
    /// It changes only this thread, and those that it starts.
    pub fn take_account(&self) -> io::Result<()> {
        if let Some(AccountIds { uid, gid, groups, .. }) = &self.account {
            set_thread_groups(&Vec::from_iter(groups.iter().copied().map(Gid::from_raw)))?;
            set_thread_res_gid(None, Gid::from_raw(*gid), None)?;
            set_thread_res_uid(None, Uid::from_raw(*uid), None)?;
        }
        Ok(())
    }

    /// With them, a certificate says nothing to anyone else of who answered.
    pub fn has_own_authorities(&self) -> bool {
        self.env.contains_key(AUTHORITIES_VARIABLE)
    }

    pub fn has_own_proxy(&self) -> bool {
        let names_one = |name: &String| name.to_ascii_lowercase().ends_with("_proxy");
        self.env.keys().filter(|name| !name.eq_ignore_ascii_case("no_proxy")).any(names_one)
    }

    pub fn client(&self, redirects: fn() -> Policy) -> Result<Client> {
        self.client_through(&self.proxies()?, redirects)
    }

    /// One that uses no proxy.
    pub fn direct_client(&self, redirects: fn() -> Policy) -> Result<Client> {
        self.client_through(&[], redirects)
    }

    fn client_through(&self, proxies: &[Proxy], redirects: fn() -> Policy) -> Result<Client> {
        let build = |builder: ClientBuilder| {
            // The first call forgets the node manager's own variables.
            let builder = proxies.iter().cloned().fold(builder.no_proxy(), ClientBuilder::proxy);
            with_timeouts(builder).redirect(redirects()).build()
        };
        let builder = creel_client::http::with_system_roots();
        let client = match self.authorities() {
            Some(own) => build(builder.tls_certs_only(own)),
            // A machine with no certificates installed can still fetch plain HTTP.
            None => build(builder).or_else(|_| build(creel_client::http::plain())),
        };
        client.map_err(cause_alone)
    }

    /// As curl reads the variables, in order of precedence.
    fn proxies(&self) -> Result<Vec<Proxy>> {
        let variable = |name: &str| {
            let value = self.env.get(name).or_else(|| self.env.get(&name.to_ascii_uppercase()));
            value.filter(|value| !value.is_empty())
        };
        type Kind = fn(String) -> reqwest::Result<Proxy>;
        let kinds: [(&str, Kind); 3] =
            [("http_proxy", Proxy::http), ("https_proxy", Proxy::https), ("all_proxy", Proxy::all)];
        let mut proxies = Vec::new();
        for (name, kind) in kinds {
            let Some(url) = variable(name) else { continue };
            let proxy = kind(url.clone()).ok().with_context(|| format!("{name} is not a URL"))?;
            proxies
                .push(proxy.no_proxy(variable("no_proxy").and_then(|it| NoProxy::from_string(it))));
        }
        if proxies.is_empty() {
            proxies.extend(self.proxy.iter().map(|proxy| proxy.0.clone()));
        }
        Ok(proxies)
    }

    /// Those of the container's `SSL_CERT_FILE`, unless that is one of the files yet to be placed.
    fn authorities(&self) -> Option<Vec<Certificate>> {
        let path =
            self.env.get(AUTHORITIES_VARIABLE).map(PathBuf::from).filter(|it| it.is_absolute())?;
        let mut pem = Vec::new();
        local::open(&path).ok()?.take(MAX_AUTHORITIES_BYTES).read_to_end(&mut pem).ok()?;
        Certificate::from_pem_bundle(&pem).ok()
    }
}

pub fn with_timeouts(builder: ClientBuilder) -> ClientBuilder {
    builder.connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT)
}

/// A URL may hold a secret.
pub fn cause_alone(error: reqwest::Error) -> anyhow::Error {
    anyhow!("{}", anyhow::Error::from(error.without_url()).root_cause())
}
