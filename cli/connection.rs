//! The flags that every client command takes.

use std::path::Path;

use anyhow::{Result, bail};
use creel_client::{Client, Trust};
use creel_common::credentials::Secret;
use creel_common::server::read_secret;

use crate::UsageError;
use crate::dev_registry::DevCluster;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection and output")]
pub struct Connection {
    /// The resource manager, and any standbys after commas [default: your running `creel dev`]
    #[arg(long, env = "CREEL_URL", global = true)]
    url: Option<String>,
    /// Your token; the variable keeps it out of the process list
    // Plain text here, since clap would repeat a value that it failed to parse.
    #[arg(long, env = "CREEL_TOKEN", hide_env_values = true, global = true)]
    token: Option<String>,
    /// The authority that signed its certificate, as PEM [default: the system's]
    #[arg(long, value_name = "FILE", env = "CREEL_CA_FILE", global = true)]
    ca_file: Option<String>,
    /// Print JSON, with the API's fields
    #[arg(long, global = true)]
    pub json: bool,
}

impl Connection {
    pub fn has_url(&self) -> bool {
        self.url.as_ref().is_some_and(|url| !url.is_empty())
    }

    pub fn client(&self) -> Result<Client> {
        let given = |value: &Option<String>| value.clone().filter(|value| !value.is_empty());
        let token = given(&self.token).map(|token| token.parse::<Secret>());
        let token = token.transpose().map_err(|error| UsageError(format!("--token: {error}")))?;
        let url = given(&self.url);
        let dev = || {
            DevCluster::running()
                .into_iter()
                .find(|dev| url.as_ref().is_none_or(|url| url.trim_end_matches('/') == dev.url))
        };
        let (url, token) = match (url.clone(), token) {
            (Some(url), Some(token)) => (url, token),
            (url, token) => match (dev(), url) {
                (Some(dev), _) => {
                    (dev.url, token.map_or_else(|| read_secret(&dev.token_file), Ok)?)
                }
                (None, Some(_)) => bail!(
                    "no token: give --token or CREEL_TOKEN; an admin's is in admin.token in the resource manager's data directory"
                ),
                (None, None) => bail!(
                    "no cluster: give --url or CREEL_URL, or start one on this machine with `creel dev`"
                ),
            },
        };
        let trust = Trust::of(self.ca_file.as_deref().map(Path::new))?;
        Ok(Client::trusting(&url, token, &trust).map_err(|error| UsageError(error.to_string()))?)
    }
}
