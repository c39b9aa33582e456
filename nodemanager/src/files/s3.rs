//! Reads an `s3a:` URL with one application's keys.

use anyhow::{Result, anyhow, ensure};
use creel_hadoop::Site;
use creel_hadoop::hdfs::path_of;
use creel_hadoop::messages::Credentials;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::client::{HttpClient, HttpConnector};
use object_store::{ClientOptions, GetResult, ObjectStoreExt, RetryConfig};
use reqwest::Url;
use reqwest::redirect::Policy;

use super::fetcher::Fetcher;

/// In the node manager's environment. Without it, no metadata address is ever called.
const METADATA_VARIABLE: &str = "AWS_METADATA_ENDPOINT";
/// Each key's variable, and its name among Hadoop's settings.
const KEYS: [(Key, &str, &str); 3] = [
    (Key::AccessKeyId, "AWS_ACCESS_KEY_ID", "access.key"),
    (Key::SecretAccessKey, "AWS_SECRET_ACCESS_KEY", "secret.key"),
    (Key::Token, "AWS_SESSION_TOKEN", "session.token"),
];

/// The container's proxies and authorities, in place of the node manager's.
#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

/// It reads the site's settings as the container's account, so it uses no key that is kept from that.
pub async fn open(url: &Url, fetcher: &Fetcher) -> Result<GetResult> {
    let (site, bucket) =
        (Site::load(Site::folder_in_environment().as_deref())?, url.host_str().unwrap_or_default());
    let credentials = Credentials::read(&fetcher.hadoop_tokens).unwrap_or_default();
    let names = |name: &str| [format!("fs.s3a.bucket.{bucket}.{name}"), format!("fs.s3a.{name}")];
    let setting = |name: &str| names(name).iter().find_map(|it| site.get(it));
    let variable = |name: &str| fetcher.env.get(name).filter(|it| !it.is_empty()).cloned();
    let carried =
        |name: &str| names(name).iter().find_map(|it| credentials.secret(it)).map(str::to_owned);

    let retry = RetryConfig { max_retries: 3, ..RetryConfig::default() };
    let mut builder =
        AmazonS3Builder::new().with_bucket_name(bucket).with_retry(retry).with_allow_http(true);
    builder = builder.with_http_connector(Connector(fetcher.client(Policy::none)?));
    if let Some(region) = variable("AWS_REGION").or_else(|| setting("endpoint.region")) {
        // It becomes a part of the host's name.
        let is_plain = region.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it));
        ensure!(is_plain, "a region's name has only letters, digits and hyphens");
        builder = builder.with_region(region);
    }
    let own_endpoint = variable("AWS_ENDPOINT_URL");
    if let Some(endpoint) = own_endpoint.clone().or_else(|| setting("endpoint")) {
        let is_clear =
            setting("connection.ssl.enabled").is_some_and(|it| it.eq_ignore_ascii_case("false"));
        let scheme = if endpoint.contains("://") {
            ""
        } else if is_clear {
            "http://"
        } else {
            "https://"
        };
        builder = builder.with_endpoint(format!("{scheme}{endpoint}"));
    }
    // The keys all come from one place. The site's are only for its own server.
    let sites = KEYS.map(|it| setting(it.2).filter(|_| own_endpoint.is_none()));
    let sources = [KEYS.map(|it| variable(it.1)), KEYS.map(|it| carried(it.2)), sites];
    let keys = sources.into_iter().find(|keys| keys[0].is_some());
    // The machine's role must not be shown to a server or a proxy that a user chose.
    let is_own_way =
        own_endpoint.is_some() || fetcher.has_own_proxy() || fetcher.has_own_authorities();
    let metadata = std::env::var(METADATA_VARIABLE).ok().filter(|it| !it.is_empty() && !is_own_way);
    let is_anonymous = keys.is_none() && metadata.is_none();
    builder = match (keys, metadata) {
        (Some(values), _) => {
            let given = KEYS.into_iter().zip(values).filter_map(|(it, value)| Some((it.0, value?)));
            given.fold(builder, |builder, (key, value)| builder.with_config(key, value))
        }
        (None, Some(address)) => builder.with_metadata_endpoint(address),
        (None, None) => builder.with_skip_signature(true),
    };
    let path = object_store::path::Path::parse(path_of(url)?)?;
    builder.build()?.get(&path).await.map_err(|error| match error {
        object_store::Error::NotFound { .. } => anyhow!("there is no such object"),
        object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. } => match is_anonymous {
            true => anyhow!("the bucket needs keys; give AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, as secrets"),
            false => anyhow!("the server refused the keys"),
        },
        // The server's own words may repeat a key.
        other => anyhow!("{}", anyhow::Error::from(other).root_cause().to_string().split('<').next().unwrap_or_default()),
    })
}
