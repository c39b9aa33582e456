//! `creel login` and `creel logout`

use std::fs::{self, DirBuilder};
use std::io::{ErrorKind, IsTerminal};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use creel_client::{Client, Trust};
use creel_common::credentials::Secret;
use creel_common::document::Document;
use creel_common::server::{check_private, write_private, write_private_bytes};
use serde::{Deserialize, Serialize};

use crate::connection::Connection;
use crate::{UsageError, kerberos, output};

const LOGIN_FILE: &str = "login.json";
const AUTHORITY_FILE: &str = "ca.pem";

/// Save a cluster's URL and your token, so that other commands need neither
///
/// It takes the token from CREEL_TOKEN or standard input. With neither, it uses your Kerberos ticket
/// if the cluster takes one, or else asks. It checks the token with the cluster, and keeps both in
/// ~/.config/creel, where only you can read them.
#[derive(clap::Args)]
pub struct Args {
    /// The resource manager, and any standbys after commas [default: --url]
    #[arg(value_name = "URL")]
    cluster: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

/// What `creel login` saved.
#[derive(Serialize, Deserialize)]
pub struct Login {
    pub url: String,
    pub token: Secret,
    /// Absent where the system's authorities are trusted, or there is no TLS.
    pub ca_file: Option<PathBuf>,
}

fn directory() -> Option<PathBuf> {
    let config = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
    let config = config.filter(|path| path.is_absolute());
    Some(config.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("creel"))
}

impl Login {
    pub fn saved() -> Result<Option<Self>> {
        let Some(file) = directory().map(|it| it.join(LOGIN_FILE)).filter(|it| it.exists()) else {
            return Ok(None);
        };
        check_private(&file)?;
        // The parser's own error may quote the token.
        let login = Document::read(&file)?.parse().ok();
        let damaged = || format!("{} is damaged; run `creel login` again", file.display());
        login.map(Some).with_context(damaged)
    }

    /// Whether every one of `urls` is one that the token was saved for.
    pub fn is_for(&self, urls: &str) -> bool {
        let saved = Vec::from_iter(self.url.split(','));
        let given = Client::new(urls, self.token.clone()).map(|client| client.urls());
        given.is_ok_and(|given| given.split(',').all(|url| saved.contains(&url)))
    }
}

pub async fn run(Args { cluster, connection }: Args) -> Result<()> {
    let url = cluster.or(connection.url()).ok_or_else(|| {
        UsageError("give the cluster's URL, as in `creel login rm.example.org:8088`".to_owned())
    })?;
    let trust = Trust::of(connection.ca_file())?;
    let token = match connection.token()? {
        Some(token) => token,
        None => find_token(&url, &trust).await?,
    };
    let client = Client::trusting(&url, token.clone(), &trust);
    let client = client.map_err(|error| UsageError(error.to_string()))?;
    let whoami = client.whoami().await?;

    let directory = directory().context("there is no home directory")?;
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
    made.with_context(|| format!("cannot create {}", directory.display()))?;
    let ca_file = match client.authorities() {
        Some(pem) => {
            let file = directory.join(AUTHORITY_FILE);
            write_private_bytes(&file, pem.as_bytes()).map(|()| Some(file))?
        }
        None => None,
    };
    let login = Login { url: client.urls(), token, ca_file };
    write_private(&directory.join(LOGIN_FILE), &serde_json::to_string(&login)?)?;

    let (url, ca_file) = (login.url, login.ca_file);
    if connection.json {
        let (role, user) = (whoami.role, whoami.user);
        let fields =
            serde_json::json!({"url": url, "role": role, "user": user, "ca_file": ca_file});
        return output::json(&fields);
    }
    let name = whoami.user.map_or(format!("a {}", whoami.role), |user| user.to_string());
    output::line(format_args!("signed in to {url} as {name}"))?;
    if let Some(file) = ca_file {
        output::note(format_args!("Other programs, such as curl, can trust {}", file.display()));
    }
    Ok(())
}

async fn find_token(url: &str, trust: &Trust) -> Result<Secret> {
    let (mut line, terminal) = (String::new(), console::Term::stderr());
    let can_ask = std::io::stdin().is_terminal() && terminal.is_term();
    if !can_ask {
        std::io::stdin().read_line(&mut line).context("cannot read the token")?;
    }
    if line.is_empty() {
        match kerberos::token_from(url, trust).await {
            Ok(Some(token)) => return Ok(token),
            Ok(None) => {}
            Err(error) if !can_ask => {
                return Err(error.context("no token was given, and Kerberos failed"));
            }
            Err(error) if creel_hadoop::kerberos::has_ticket() => {
                output::note(format_args!("creel: not signing in by Kerberos: {error:#}"))
            }
            Err(_) => {}
        }
    }
    if can_ask {
        terminal.write_str("Token: ")?;
        line = terminal.read_secure_line()?;
    }
    Ok(line.parse().map_err(|error| UsageError(format!("standard input: {error}")))?)
}

pub fn log_out() -> Result<()> {
    let directory = directory().context("there is no home directory")?;
    remove(&directory.join(AUTHORITY_FILE))?;
    let was_saved = remove(&directory.join(LOGIN_FILE))?;
    output::line(if was_saved { "signed out" } else { "no login was saved" })
}

fn remove(file: &Path) -> Result<bool> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        done => done.map(|()| true).with_context(|| format!("cannot remove {}", file.display())),
    }
}
