//! Where the store is, as `--store` gives it.

use std::fmt;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};

/// Its callers try again themselves, and a task holds its container meanwhile.
const TIME_TO_RETRY: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StoreLocation {
    Folder(PathBuf),
    Bucket { name: String, prefix: String },
}

impl FromStr for StoreLocation {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str = "give a folder, or s3://BUCKET/PREFIX, with its server and keys in AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
        match text.split_once("://") {
            None if !text.is_empty() => Ok(Self::Folder(text.into())),
            Some(("file", path)) if path.starts_with('/') => Ok(Self::Folder(path.into())),
            Some(("s3", rest)) => {
                let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                let is_name = !name.is_empty() && !name.contains([':', '@', '?']);
                is_name
                    .then(|| Self::Bucket { name: name.to_owned(), prefix: prefix.to_owned() })
                    .ok_or(FORMS)
            }
            _ => Err(FORMS),
        }
    }
}

impl fmt::Display for StoreLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Bucket { name, prefix } => write!(f, "s3://{name}/{prefix}"),
        }
    }
}

impl StoreLocation {
    /// With its folder, if it is one.
    pub(super) fn open(&self) -> Result<(Arc<dyn ObjectStore>, Option<PathBuf>)> {
        match self {
            Self::Folder(path) => {
                // The library's files are open to all, so they go below a folder that is not.
                let mut private = std::fs::DirBuilder::new();
                private.recursive(true).mode(0o700).create(path.join("packs"))?;
                let store = LocalFileSystem::new_with_prefix(path)?;
                Ok((Arc::new(store), Some(path.canonicalize()?)))
            }
            Self::Bucket { name, prefix } => {
                Ok((Arc::new(PrefixStore::new(bucket(name)?.build()?, prefix.as_str())), None))
            }
        }
    }
}

fn bucket(name: &str) -> Result<AmazonS3Builder> {
    use AmazonS3ConfigKey as Key;
    // That installs the provider of TLS, which the library's client needs.
    drop(creel_client::http::with_system_roots());
    let retry =
        RetryConfig { max_retries: 3, retry_timeout: TIME_TO_RETRY, ..RetryConfig::default() };
    let builder = AmazonS3Builder::from_env().with_bucket_name(name).with_retry(retry);
    let sources = [
        Key::AccessKeyId,
        Key::WebIdentityTokenFile,
        Key::ContainerCredentialsRelativeUri,
        Key::ContainerCredentialsFullUri,
        Key::MetadataEndpoint,
    ];
    // The library would otherwise call a cloud's metadata address, unasked.
    ensure!(
        sources.iter().any(|key| builder.get_config_value(key).is_some()),
        "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_METADATA_ENDPOINT to use this machine's role"
    );
    let endpoints = [Key::S3Endpoint, Key::Endpoint].map(|key| builder.get_config_value(&key));
    let is_clear = endpoints.into_iter().flatten().next().is_some_and(|it| it.starts_with("http:"));
    let allowed = builder.get_config_value(&Key::Client(ClientConfigKey::AllowHttp));
    ensure!(
        !is_clear || allowed.is_some_and(|it| it != "false"),
        "its endpoint is in clear text; use https, or set AWS_ALLOW_HTTP=true on a network that you trust"
    );
    Ok(builder)
}
