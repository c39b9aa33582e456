//! `creel node`

use std::path::PathBuf;

use anyhow::Result;
use creel_common::labels::Labels;
use creel_common::names::{Address, HostName, Rack};
use creel_common::resources::{Offer, Resource};
use creel_common::server::{read_secret, termination};
use creel_common::text::ParseError;
use creel_common::time::Span;
use creel_nodemanager::{Options, Profile};

use crate::UsageError;
use crate::daemon::{Logging, announce, host_and_port};

/// Run a node manager, which offers this machine to a cluster
///
/// It detects the hardware, and keeps trying until the resource manager answers. Containers go
/// on running when it stops, and it adopts them when it starts again.
#[derive(clap::Args)]
pub struct Args {
    /// The resource manager; several are tried in turn
    #[arg(long, value_name = "URL[,URL]", value_delimiter = ',', required = true)]
    rm: Vec<String>,
    /// A copy of the resource manager's node.token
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
    /// The address that others reach this node at [default: that of --listen, or else the host name]
    #[arg(long, value_name = "HOST")]
    advertise: Option<Address>,
    /// The account that containers run as [default: nobody under root, and otherwise the invoking user]
    #[arg(long, value_name = "USER")]
    run_as: Option<String>,
    /// The most that one of a launch's files may be, or that an archive may unpack to
    #[arg(long, value_name = "SIZE", default_value = "8GiB", value_parser = |text: &str| Resource::Memory.parse_amount(text))]
    max_file_size: u64,
    /// Stop the containers on TERM or INT, instead of leaving them to be adopted
    #[arg(long)]
    stop_containers_on_exit: bool,
    #[command(flatten)]
    logging: Logging,
}

fn resource_list(text: &str) -> Result<String, ParseError> {
    Offer::default().override_with(text).map(|()| text.to_owned())
}

pub async fn run(args: Args) -> Result<()> {
    args.logging.start();
    let labels = Labels::from_flags(args.labels.iter().map(String::as_str))
        .map_err(|error| UsageError(format!("--label: {error}")))?;
    let options = Options {
        rm_urls: args.rm,
        join_token: read_secret(&args.token_file)?,
        data_dir: args.data_dir,
        listen: args.listen,
        profile: Profile {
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
        run_as: args.run_as,
        max_file_bytes: args.max_file_size << 20,
        stop_containers_on_exit: args.stop_containers_on_exit,
    };
    creel_nodemanager::run(options, announce, termination()?).await
}
