//! Finds what `docker login` has saved for a registry.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use creel_common::credentials::Secret;
use creel_common::launch::{ImageRef, RegistryLogin};
use creel_common::text::quoted;
use serde::Deserialize;

use crate::output;

/// The name under which Docker keeps the login for Docker Hub.
const DOCKER_HUB_SERVER: &str = "https://index.docker.io/v1/";

/// A public image needs none, so a login that cannot be read is only remarked on.
pub fn saved(registry: &str) -> Option<RegistryLogin> {
    Config::read().and_then(|config| config.login(registry)).unwrap_or_else(|error| {
        output::note(format_args!("creel: no login is sent for {registry}: {error:#}"));
        None
    })
}

/// Docker's `config.json`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    auths: BTreeMap<String, Saved>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Saved {
    /// `USER:PASSWORD`, in Base64.
    auth: String,
    identitytoken: String,
}

impl Config {
    fn read() -> Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let folder = variable("DOCKER_CONFIG").or_else(|| Some(variable("HOME")?.join(".docker")));
        let Some(path) = folder.map(|it| it.join("config.json")) else {
            return Ok(Self::default());
        };
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        // The parser's own words could repeat a password.
        serde_json::from_slice(&bytes)
            .map_err(|error| anyhow!("{} is damaged at line {}", path.display(), error.line()))
    }

    fn login(&self, registry: &str) -> Result<Option<RegistryLogin>> {
        let server = if registry == ImageRef::DOCKER_HUB { DOCKER_HUB_SERVER } else { registry };
        let helper = self.cred_helpers.get(server).unwrap_or(&self.creds_store);
        if !helper.is_empty() {
            return ask_helper(helper, server);
        }
        let is_for_it = |name: &str| [host_of(server), registry].contains(&host_of(name));
        let Some((_, saved)) = self.auths.iter().find(|(name, _)| is_for_it(name)) else {
            return Ok(None);
        };
        if !saved.identitytoken.is_empty() {
            return Ok(login(RegistryLogin::REFRESH_TOKEN, &saved.identitytoken));
        }
        let decoded = BASE64.decode(&saved.auth).ok().and_then(|it| String::from_utf8(it).ok());
        let decoded = decoded.context("what `docker login` saved is not Base64")?;
        Ok(decoded.split_once(':').and_then(|(username, password)| login(username, password)))
    }
}

fn login(username: &str, password: &str) -> Option<RegistryLogin> {
    let login = RegistryLogin { username: username.to_owned(), password: Secret::new(password) };
    (!password.is_empty()).then_some(login)
}

/// Old releases of Docker saved a URL.
fn host_of(server: &str) -> &str {
    let rest = server.split_once("://").map_or(server, |(_, rest)| rest);
    rest.split('/').next().unwrap_or(rest)
}

fn ask_helper(helper: &str, server: &str) -> Result<Option<RegistryLogin>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Reply {
        username: String,
        secret: String,
    }
    let program = format!("docker-credential-{helper}");
    let ask = || {
        let mut command = Command::new(&program);
        let mut child = command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        // One that needs no name may have exited already.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(server.as_bytes()));
        child.wait_with_output()
    };
    let output = ask().with_context(|| format!("cannot run {}", quoted(&program)))?;
    if output.stdout.starts_with(b"credentials not found") {
        return Ok(None);
    }
    ensure!(output.status.success(), "{} ended with {}", quoted(&program), output.status);
    let reply = serde_json::from_slice::<Reply>(&output.stdout).ok();
    let reply = reply.with_context(|| format!("{} printed no login", quoted(&program)))?;
    Ok(login(&reply.username, &reply.secret))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_found_for_its_own_registry_alone() {
        let config = serde_json::json!({"auths": {
            "https://index.docker.io/v1/": {"auth": BASE64.encode("hub:a:b")},
            "host:5000": {"auth": BASE64.encode("me:secret")},
            "cloud.example.org": {"auth": BASE64.encode("0:"), "identitytoken": "refresh"},
            "emptied.example.org": {},
        }});
        let config: Config = serde_json::from_value(config).unwrap();
        for (registry, expected) in [
            ("docker.io", login("hub", "a:b")),
            ("host:5000", login("me", "secret")),
            ("cloud.example.org", login("<token>", "refresh")),
            ("emptied.example.org", None),
            ("host", None),
            ("host:500", None),
        ] {
            assert_eq!(config.login(registry).unwrap(), expected, "{registry}");
        }
    }
}
