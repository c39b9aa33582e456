//! `creel rm`

use std::path::PathBuf;

use anyhow::Result;
use creel_common::server::{Tls, reloads, termination};
use creel_hadoop::Site;
use creel_rm::{
    ClusterOptions, Config, DatabaseUrl, Options, ResourceManager, StoreLocation, TlsMode,
    Transport,
};

use crate::UsageError;
use crate::daemon::{Certificates, Logging, announce, host_and_port};

/// Run the resource manager
///
/// The first start writes admin.token and node.token to the data directory. A later start
/// carries on from the database there, while containers go on running.
#[derive(clap::Args)]
pub struct Args {
    /// Where SQLite's database and the first tokens are kept
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Keep the state in PostgreSQL, as in postgres://USER@HOST/DATABASE. Of those that share it, one leads and the rest stand by
    // Plain text here, since clap would repeat a password that it failed to parse.
    #[arg(long, value_name = "URL", env = "CREEL_DATABASE_URL", hide_env_values = true)]
    database_url: Option<String>,
    /// Where standbys send callers while this one leads [default: from --listen, or else the host name]
    #[arg(long, value_name = "URL", value_parser = origin)]
    advertise: Option<String>,
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    certificates: Certificates,
    #[command(flatten)]
    logging: Logging,
}

/// The resource manager's flags that `creel dev` takes too.
#[derive(clap::Args)]
pub struct Server {
    /// The resource manager's address; port 0 picks a free port
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8088", value_parser = host_and_port)]
    pub listen: String,
    /// Also speak YARN's RPC, for Spark and other Hadoop clients, as on 0.0.0.0:8032
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    pub yarn_listen: Option<String>,
    /// Your site's Hadoop settings. If they turn Kerberos on, users sign in by it, and their HDFS tokens are renewed
    #[arg(long, value_name = "DIR")]
    hadoop_conf: Option<PathBuf>,
    /// A TOML file with queues, groups and timeouts; `creel admin reload` or SIGHUP reads it again
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Start though the file drops access lists or limits of the cluster's last one; the refusal gives its digest
    #[arg(long, value_name = "DIGEST")]
    accept_config: Option<String>,
    /// The shared folder that nodes archive logs to, which is looked in first
    #[arg(long, value_name = "DIR")]
    pub log_archive: Option<PathBuf>,
    /// Where users' files, results and logs are kept: a folder, or s3://BUCKET/PREFIX. Standbys must share it [default: store, in the data directory]
    // Plain text here, since clap would repeat a password that it failed to parse.
    #[arg(long, value_name = "PLACE", env = "CREEL_STORE", hide_env_values = true)]
    store: Option<String>,
    /// The key that encrypts users' secrets. Standbys must have the same [default: secrets.key, in the data directory]
    #[arg(long, value_name = "FILE")]
    secrets_key: Option<PathBuf>,
    /// The most open connections; a node takes up to three [default: 65536, or 3/4 of the limit on open files]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(8..))]
    max_connections: Option<u64>,
    /// Speak TLS: `required`, or `optional` while a cluster moves over from clear text [default: required beyond loopback, and once the cluster has used it]
    #[arg(long, value_name = "MODE", value_parser = tls_mode, help_heading = "TLS")]
    tls: Option<TlsMode>,
    /// Allow clear text beyond loopback, where whoever can see the network can read tokens
    #[arg(long, help_heading = "TLS")]
    plain_http: bool,
}

fn tls_mode(text: &str) -> Result<TlsMode, &'static str> {
    match text {
        "required" => Ok(TlsMode::Required),
        "optional" => Ok(TlsMode::Optional),
        _ => Err("give required or optional; for clear text alone, give --plain-http"),
    }
}

impl Server {
    pub async fn start(
        &self,
        data_dir: PathBuf,
        cluster_options: ClusterOptions,
        certificate: Option<Tls>,
    ) -> Result<ResourceManager> {
        let reloads = reloads()?;
        let config = self.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
        let store =
            self.store.as_deref().filter(|it| !it.is_empty()).map(str::parse::<StoreLocation>);
        let front_end = creel_yarn::front_end(
            &Site::load(self.hadoop_conf.as_deref())?,
            &own_host(&cluster_options)?,
        )?;
        ResourceManager::start(Options {
            store: store.transpose().map_err(|error| UsageError(format!("--store: {error}")))?,
            secrets_key: self.secrets_key.clone(),
            data_dir,
            listen: self.listen.clone(),
            yarn_listen: self.yarn_listen.clone(),
            config: config.accepting(self.accept_config.as_deref()),
            reloads,
            log_archive: self.log_archive.clone(),
            max_connections: self.max_connections,
            transport: Transport { certificate, tls: self.tls, plain_http: self.plain_http },
            cluster_options,
            front_end,
        })
        .await
    }
}

/// The name that its Kerberos principal has.
fn own_host(ClusterOptions { advertise, .. }: &ClusterOptions) -> Result<String> {
    match advertise.as_deref().and_then(|it| Some(url::Url::parse(it).ok()?.domain()?.to_owned())) {
        Some(name) => Ok(name),
        None => Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned()),
    }
}

pub async fn run(args: Args) -> Result<()> {
    args.logging.start();
    let terminated = termination()?;
    let (tls, trust) = args.certificates.load()?;
    let database = args.database_url.filter(|url| !url.is_empty());
    let database = database.as_deref().map(database_url).transpose()?;
    let cluster_options = ClusterOptions { database, advertise: args.advertise, trust };
    let mut terminated = std::pin::pin!(terminated);
    let manager = tokio::select! {
        manager = args.server.start(args.data_dir, cluster_options, tls) => manager?,
        () = &mut terminated => return Ok(()),
    };
    announce(&manager.url());
    manager.serve_until(terminated).await
}

pub fn database_url(text: &str) -> Result<DatabaseUrl> {
    Ok(text.parse().map_err(|error| UsageError(format!("--database-url: {error}")))?)
}

fn origin(text: &str) -> Result<String, &'static str> {
    let url = url::Url::parse(text).ok().filter(|url| url.has_host() && url.path() == "/");
    url.map(|url| url.origin().ascii_serialization())
        .ok_or("give a URL with no path, such as https://rm1.example.org:8088")
}
