//! `creel node`

use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::Result;
use creel_common::access::Principal;
use creel_common::labels::Labels;
use creel_common::launch::Mount;
use creel_common::names::{Address, HostName, Rack};
use creel_common::resources::{Offer, Resource};
use creel_common::server::{read_secret, termination};
use creel_common::text::ParseError;
use creel_common::time::Span;
use creel_nodemanager::{
    AuxService, DescriptionOptions, FetchProxy, FreeSpace, HealthChecks, IsolationOptions, Options,
    StorageOptions, TlsOptions,
};
use creel_rm::ADMIN_TOKEN_FILE;

use crate::UsageError;
use crate::daemon::{Certificates, Logging, announce, host_and_port};

const ISOLATION: &str = "Isolation";
const DISK: &str = "Disk";
const FAILURES: &str = "Health and failures";

/// Run a node manager, which offers this machine to a cluster
///
/// It detects the hardware, and keeps trying until the resource manager answers. Containers go
/// on running when it stops, and it adopts them if it is back within timeouts.node, by default 30s.
#[derive(clap::Args)]
pub struct Args {
    /// The resource manager, and any standbys
    #[arg(long, value_name = "URL[,URL]", value_delimiter = ',', required = true)]
    rm: Vec<String>,
    /// A copy of the resource manager's node.token, which no other account may read
    #[arg(long, value_name = "FILE")]
    token_file: PathBuf,
    /// Where the node's identity, containers and logs are kept; its name is bound to this
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// The node's name [default: the host name]
    #[arg(long)]
    name: Option<HostName>,
    /// The rack that it is in [default: /default-rack]
    #[arg(long)]
    rack: Option<Rack>,
    /// A TOML or JSON file of its rack, labels and resources, read again on SIGHUP; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A label; a bare KEY means KEY=true. Repeat it for more
    #[arg(long = "label", value_name = "KEY[=VALUE]")]
    labels: Vec<String>,
    /// A program that prints more labels, one KEY=VALUE to a line
    #[arg(long, value_name = "FILE")]
    label_script: Option<PathBuf>,
    /// The time between its runs [default: 60s]
    #[arg(long, value_name = "DURATION")]
    label_interval: Option<Span>,
    /// Overrides what is detected, key by key, as in 'cpu:8;memory:16GiB;ports:[31000-32000];licences:2'
    #[arg(long, value_name = "LIST", value_parser = resource_list)]
    resources: Option<String>,
    /// Nested labels on resources, or on their members, as in 'gpu: {0: {slot: left}, *: {driver: 550}}'
    #[arg(long, alias = "resources_info", value_name = "LABELS")]
    resources_info: Option<String>,
    /// An hwloc export (`lstopo --of xml`) to report in place of this machine's hardware
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// Where the resource manager reads logs from; port 0 picks a free port
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8042", value_parser = host_and_port)]
    listen: String,
    /// Also speak YARN's RPC, as on 0.0.0.0:8041; only such nodes run YARN applications
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    yarn_listen: Option<String>,
    /// An auxiliary service for YARN's containers, and the command that runs it. Repeat it for more [default: mapreduce_shuffle, where clear text is allowed]
    #[arg(long = "aux-service", value_name = "NAME[=COMMAND]", requires = "yarn_listen")]
    aux_services: Vec<AuxService>,
    /// The address that others reach this node at [default: that of --listen, or else the host name]
    #[arg(long, value_name = "HOST")]
    advertise: Option<Address>,
    /// Whom containers run as: an account, or `submitter` [default: under root, a UID for each user; otherwise you]
    #[arg(long, value_name = "USER", help_heading = ISOLATION)]
    run_as: Option<String>,
    /// The users, @groups or '*' that it serves [default: everyone if it gives each a UID and a sandbox; otherwise only its first user]
    #[arg(long, value_name = "WHOM", value_delimiter = ',', help_heading = ISOLATION)]
    allow_users: Vec<Principal>,
    /// Where users' UIDs are taken from, with no --run-as [default: 1900000000-1999999999]
    #[arg(long, value_name = "FIRST-LAST", value_parser = uid_range, help_heading = ISOLATION)]
    uid_range: Option<RangeInclusive<u32>>,
    /// A folder of this machine that every container gets, even one in an image. Repeat it for more
    #[arg(long = "mount", value_name = "SRC:DST[:ro]", help_heading = ISOLATION)]
    mounts: Vec<Mount>,
    /// Make no namespaces, so that containers see the host's processes, /tmp and GPUs
    #[arg(long, help_heading = ISOLATION)]
    no_sandbox: bool,
    /// Make no cgroups, and only watch memory by polling
    #[arg(long, help_heading = ISOLATION)]
    no_cgroups: bool,
    /// Let containers use more CPU than they were granted, while others leave it idle
    #[arg(long, help_heading = ISOLATION)]
    cpu_burst: bool,
    /// The most processes and threads in a container; it needs cgroups
    #[arg(long, value_name = "COUNT", default_value_t = 8192, value_parser = clap::value_parser!(u32).range(1..=1 << 22), help_heading = ISOLATION)]
    max_processes: u32,
    /// The most that one of a launch's files may be, or that an archive or an image's layer may unpack to
    #[arg(long, value_name = "SIZE", default_value = "8GiB", value_parser = bytes, help_heading = DISK)]
    max_file_size: u64,
    /// The size of the cache of files and images' layers, beyond which what was used longest ago is dropped
    #[arg(long, value_name = "SIZE", default_value = "10GiB", value_parser = bytes, help_heading = DISK)]
    max_cache_size: u64,
    /// A proxy to fetch launches' files and images through; containers are not told it
    #[arg(long, value_name = "URL", env = "CREEL_FETCH_PROXY", hide_env_values = true, help_heading = DISK)]
    fetch_proxy: Option<String>,
    /// The hosts, domains and networks to fetch from without that proxy
    #[arg(long, value_name = "LIST", help_heading = DISK)]
    fetch_no_proxy: Option<String>,
    /// The most of a container's stdout that is kept, of its stderr, and of its other logs together
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = bytes, help_heading = DISK)]
    max_log_size: u64,
    /// How long a container's logs, and the files that it wrote, are kept after it ends; those files go sooner if the disk runs short
    #[arg(long, value_name = "DURATION", default_value = "7d", help_heading = DISK)]
    log_retention: Span,
    /// A shared folder to copy logs to when a container ends; give the resource manager the same
    #[arg(long, value_name = "DIR", help_heading = DISK)]
    log_archive: Option<PathBuf>,
    /// With less free under --data-dir it is unhealthy, as in 5GiB or 10% [default: the lesser of 1GiB and 10%]
    #[arg(long, value_name = "SIZE", help_heading = FAILURES)]
    min_free_disk: Option<FreeSpace>,
    /// A program that makes it unhealthy by failing, or by printing a line that starts with ERROR
    #[arg(long, value_name = "FILE", help_heading = FAILURES)]
    health_script: Option<PathBuf>,
    /// The time between its runs
    #[arg(long, value_name = "DURATION", default_value = "30s", help_heading = FAILURES)]
    health_interval: Span,
    /// Stop the containers if no resource manager answers for this long [default: never]
    #[arg(long, value_name = "DURATION", value_parser = at_least_a_second, help_heading = FAILURES)]
    stop_when_cut_off: Option<Span>,
    /// Stop the containers on TERM or INT, instead of leaving them to be adopted
    #[arg(long, help_heading = FAILURES)]
    stop_containers_on_exit: bool,
    /// Allow clear text beyond loopback, where whoever can see the network can read tokens
    #[arg(long, help_heading = "TLS")]
    plain_http: bool,
    #[command(flatten)]
    certificates: Certificates,
    #[command(flatten)]
    logging: Logging,
}

fn resource_list(text: &str) -> Result<String, ParseError> {
    Offer::default().override_with(text).map(|()| text.to_owned())
}

fn bytes(text: &str) -> Result<u64, &'static str> {
    let mib = Resource::Memory.parse_amount(text);
    mib.map(|mib| mib << 20).or(Err("give a whole number of MiB, such as 500MiB or 2GiB"))
}

fn uid_range(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    let range = text
        .split_once('-')
        .and_then(|(first, last)| Some(first.trim().parse().ok()?..=last.trim().parse().ok()?));
    range
        .filter(|it| !it.is_empty() && *it.start() >= 1000 && *it.end() < 1 << 31)
        .ok_or("give FIRST-LAST, ascending, between 1000 and 2147483647")
}

fn at_least_a_second(text: &str) -> Result<Span, ParseError> {
    let span = text.parse()?;
    if span < Span::from_secs(1) {
        return Err(ParseError("it must be at least 1s".to_owned()));
    }
    Ok(span)
}

pub async fn run(args: Args) -> Result<()> {
    args.logging.start();
    let labels = Labels::from_flags(args.labels.iter().map(String::as_str))
        .map_err(|error| UsageError(format!("--label: {error}")))?;
    let exceptions = args.fetch_no_proxy.unwrap_or_default();
    let fetch_proxy = (args.fetch_proxy.map(|url| FetchProxy::new(&url, &exceptions)).transpose())
        .map_err(|error| UsageError(format!("--fetch-proxy: {error}")))?;
    let (tls, trust) = args.certificates.load()?;
    // Beside its resource manager, a node is given the token in that one's data directory.
    let token_file = std::path::absolute(&args.token_file)?;
    let beside = token_file.parent().filter(|it| it.join(ADMIN_TOKEN_FILE).exists());
    let hidden = beside.map(PathBuf::from).into_iter().collect();
    let options = Options {
        rm_urls: args.rm.join(","),
        trust,
        transport: TlsOptions { certificate: tls, plain_http: args.plain_http },
        join_token: read_secret(&args.token_file)?,
        data_dir: args.data_dir,
        listen: args.listen,
        yarn_listen: args.yarn_listen,
        aux_services: args.aux_services,
        profile: DescriptionOptions {
            name: args.name,
            advertise: args.advertise,
            rack: args.rack,
            labels,
            resources: args.resources.unwrap_or_default(),
            resources_info: args.resources_info.unwrap_or_default(),
            topology_file: args.topology,
            config_file: args.config,
            label_script: args.label_script,
            label_interval: args.label_interval,
        },
        health: HealthChecks {
            min_free_disk: args.min_free_disk,
            script: args.health_script,
            interval: args.health_interval,
        },
        isolation: IsolationOptions {
            run_as: args.run_as,
            allow_users: args.allow_users,
            uid_range: args.uid_range,
            use_cgroups: !args.no_cgroups,
            use_sandbox: !args.no_sandbox,
            mounts: args.mounts,
            hidden,
            cpu_burst: args.cpu_burst,
            max_processes: args.max_processes,
            max_log_bytes: args.max_log_size,
        },
        storage: StorageOptions {
            max_file_bytes: args.max_file_size,
            max_cache_bytes: args.max_cache_size,
            fetch_proxy,
            log_retention: args.log_retention,
            log_archive: args.log_archive,
        },
        stop_when_cut_off: args.stop_when_cut_off,
        stop_containers_on_exit: args.stop_containers_on_exit,
    };
    creel_nodemanager::run(options, announce, termination()?).await
}
