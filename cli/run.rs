//! `creel run`

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use creel_client::job::{self, Group};
use creel_common::constraint::{Constraint, Preference};
use creel_common::labels::LabelKey;
use creel_common::launch::{FileSpec, ImageRef, Mount, WhenCutOff};
use creel_common::names::{HostName, Rack, UserName};
use creel_common::resource_request::Alignment;
use creel_common::resources::{Resource, Resources};
use creel_common::sharing::{Partition, Weight};
use creel_common::time::Span;
use creel_common::wire::{DryRun, Submission};

use crate::connection::Connection;
use crate::streams::View;
use crate::{UsageError, foreground, output, registry_login, why};

/// Run a command on the cluster, any number of times
///
/// A terminal shows the tasks' output as it comes. A pipe or a file gets each task's stdout once,
/// byte for byte. It exits 0 only if every task did and that output is whole, and with one task it
/// exits as that did. Ctrl-C kills them all. Each task has its number, from 0, in CREEL_TASK. The command
/// may hold tokens such as @task.index@, @node.name@ and @node.LABEL@.
#[derive(clap::Args)]
#[command(
    after_help = "Example: creel run -n 4 --max-per-node 1 -- echo task @task.index@ on @node.name@"
)]
pub struct Args {
    /// The number of tasks
    #[arg(short = 'n', long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    count: u64,
    /// Hardware threads for each task, to 0.001 [default: 1]
    #[arg(long, value_parser = |text: &str| Resource::Cpu.parse_amount(text))]
    cpu: Option<u64>,
    /// Memory for each task, such as 4GiB [default: 512MiB]
    #[arg(long, value_parser = |text: &str| Resource::Memory.parse_amount(text))]
    memory: Option<u64>,
    /// Room on the disk for each task, such as 20GiB; a task that uses more is stopped [default: none is reserved]
    #[arg(long, value_name = "SIZE", value_parser = disk_size)]
    disk: Option<u64>,
    /// GPUs for each task, or a share of one
    #[arg(long, value_parser = |text: &str| Resource::Gpu.parse_amount(text))]
    gpu: Option<u64>,
    /// Ports for each task, which it finds in @container.ports.0@ and up [default: 1 in a gang]
    #[arg(long, value_name = "COUNT", value_parser = |text: &str| Resource::Ports.parse_amount(text))]
    ports: Option<u64>,
    /// A node to prefer. Repeat it for more
    #[arg(long = "node", value_name = "NODE")]
    nodes: Vec<HostName>,
    /// A rack to prefer. Repeat it for more
    #[arg(long = "rack", value_name = "RACK")]
    racks: Vec<Rack>,
    /// Use only the named nodes and racks
    #[arg(long)]
    strict: bool,
    /// The most tasks at once on one node
    #[arg(long, value_name = "TASKS")]
    max_per_node: Option<u32>,
    /// Start all the tasks together or not at all, and run them all again if one fails; they find each other by @gang.hosts@, or by RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, as torch.distributed does
    #[arg(long)]
    gang: bool,
    /// Keep the gang on one rack
    #[arg(long, requires = "gang")]
    same_rack: bool,
    /// Keep the gang on nodes that have one value of this label, such as block
    #[arg(long, requires = "gang", value_name = "LEVEL")]
    within: Option<LabelKey>,
    /// The pool of nodes to run in
    #[arg(long)]
    partition: Option<Partition>,
    /// How many more times to run a task that fails
    #[arg(long, default_value_t = 0)]
    retries: u32,
    /// What a task does while its node is cut off: freeze, so that it can run again elsewhere, or run [default: freeze with --retries, or else run]
    #[arg(long, value_name = "HOW")]
    when_cut_off: Option<WhenCutOff>,
    /// Put its task's name before each line, even in a pipe, which then gets all tasks' lines as they come
    #[arg(long)]
    prefix: bool,
    /// Run in this OCI image, such as python:3.13. A private one is pulled with what `docker login` saved
    #[arg(long, value_name = "REF")]
    image: Option<ImageRef>,
    /// A program to run in place of the image's entrypoint, or '' for none
    #[arg(long, value_name = "PROGRAM", requires = "image")]
    entrypoint: Option<String>,
    /// Show the tasks a folder of their node at another path. Repeat it for more
    #[arg(long = "mount", value_name = "SRC:DST[:ro]", value_parser = mount)]
    mounts: Vec<Mount>,
    /// A variable for the tasks. Repeat it for more
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// A local file of up to 1 MiB, or a URL, to place in each task's directory; archives are unpacked
    #[arg(long = "file", value_name = "FILE")]
    files: Vec<String>,
    /// Start the tasks here, and not in their own directories or the image's; they must see this path
    #[arg(long, value_name = "DIR")]
    chdir: Option<PathBuf>,
    /// Stop a task that has run this long
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
    /// Give up if no task has a container after this long
    #[arg(long, value_name = "DURATION")]
    start_deadline: Option<Span>,
    /// The queue to run in
    #[arg(long)]
    queue: Option<String>,
    /// Its share of the queue, up to the queue's max_app_weight [default: 1]
    #[arg(long, conflicts_with = "dry_run")]
    weight: Option<Weight>,
    /// Higher goes first among your own applications, or among all in a queue that sets max_app_priority [default: 0]
    #[arg(long, allow_negative_numbers = true, conflicts_with = "dry_run")]
    priority: Option<i32>,
    /// Run as this user's application; it takes a gateway's token, or an admin's
    #[arg(long, value_name = "USER", conflicts_with = "dry_run")]
    on_behalf_of: Option<UserName>,
    /// Say where the tasks would start now, or why they would wait, and run nothing
    #[arg(long)]
    dry_run: bool,
    /// The application's name [default: the image's, or the program's]
    #[arg(long)]
    name: Option<String>,
    /// A condition on the labels of the node and its resources, such as 'ssd && cpu.frequency >= 3.5'
    #[arg(long = "where", value_name = "CONDITION")]
    constraint: Option<Constraint>,
    /// Ranks the nodes, by a condition or such as 'max(cpu.frequency)'. Repeat it to break ties
    #[arg(long)]
    prefer: Vec<Preference>,
    /// Give each task its hardware threads for itself
    #[arg(long)]
    exclusive_cpus: bool,
    /// Keep a task's cores and memory on one NUMA node, or on those of its GPUs: require, prefer or ignore
    #[arg(long, value_name = "HOW")]
    numa: Option<Alignment>,
    /// Whether a task's GPUs are to be linked to each other: require, prefer or ignore [default: prefer]
    #[arg(long, value_name = "HOW")]
    gpu_link: Option<Alignment>,

    /// The program and its arguments; no shell is involved unless you name one
    #[arg(required_unless_present_any = ["dry_run", "image"], trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("give NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// A relative source is taken from this directory.
fn mount(text: &str) -> Result<Mount> {
    if text.starts_with(['/', ':']) {
        return Ok(text.parse()?);
    }
    let (mut base, mut rest) = (std::env::current_dir()?, text);
    while let Some(below) = rest.strip_prefix("..").filter(|it| it.starts_with(['/', ':'])) {
        base.pop();
        rest = below.trim_start_matches('/');
    }
    Ok(format!("{}/{rest}", base.display()).parse()?)
}

impl Args {
    fn group(&self) -> Result<Group> {
        if self.strict && self.nodes.is_empty() && self.racks.is_empty() {
            bail!(UsageError("--strict needs a --node or a --rack".to_owned()));
        }
        let mut resources = Resources::task_default();
        for (resource, amount) in [
            (Resource::Cpu, self.cpu),
            (Resource::Memory, self.memory),
            (Resource::Disk, self.disk),
            (Resource::Gpu, self.gpu),
            (Resource::Ports, self.ports.or(self.gang.then_some(1))),
        ] {
            amount.inspect(|amount| resources.set(&resource, *amount));
        }
        // A token is left for the node to turn into a path.
        let chdir = match &self.chdir {
            Some(path) if !path.to_string_lossy().starts_with('@') => {
                Some(std::path::absolute(path)?)
            }
            other => other.clone(),
        };
        let mut group = Group {
            count: Some(self.count),
            retries: self.retries,
            when_cut_off: self.when_cut_off,
            env: self.gang_variables(&resources).chain(self.env.iter().cloned()).collect(),
            resources: Some(resources),
            nodes: Some(self.nodes.clone()),
            racks: Some(self.racks.clone()),
            relax_locality: Some(!self.strict),
            max_per_node: self.max_per_node,
            gang: self.gang.then(|| "all".parse()).transpose()?,
            same_rack: self.same_rack.then_some(true),
            within: self.within.clone(),
            partition: self.partition.clone(),
            constraint: self.constraint.clone(),
            prefer: (!self.prefer.is_empty()).then(|| self.prefer.clone()),
            exclusive_cpus: self.exclusive_cpus.then_some(true),
            numa: self.numa,
            gpu_link: self.gpu_link,
            image: self.image.clone(),
            entrypoint: (self.entrypoint.clone())
                .map(|program| Vec::from_iter((!program.is_empty()).then_some(program))),
            mounts: self.mounts.clone(),
            files: self.files.iter().map(|name| FileSpec::at_url(name)).collect(),
            chdir: chdir.map(|path| path.to_string_lossy().into_owned()),
            timeout: self.timeout,
            ..Group::new("task".parse()?, self.command.clone())
        };
        if !self.command.is_empty() || self.image.is_some() {
            let prepared = group.prepare(Path::new(""));
            let checked = prepared.and_then(|()| {
                job::check_gangs(std::slice::from_ref(&group)).map_err(|(_, problem)| problem)
            });
            checked.map_err(|problem| UsageError(problem.to_string()))?;
        }
        Ok(group)
    }

    /// What `torch.distributed` reads, and scripts that were written for `torchrun`.
    fn gang_variables(&self, size: &Resources) -> impl Iterator<Item = (String, String)> + use<> {
        // Scripts choose their GPU by LOCAL_RANK, and a task sees only its own, numbered from 0.
        let (local_rank, local_size) = match size.get(&Resource::Gpu) {
            0 => ("@gang.local_index@", "@gang.local_size@"),
            _ => ("0", "1"),
        };
        let port = (size.get(&Resource::Ports) > 0).then_some(("MASTER_PORT", "@gang.0.ports.0@"));
        let variables = [
            ("RANK", "@gang.index@"),
            ("WORLD_SIZE", "@gang.size@"),
            ("LOCAL_RANK", local_rank),
            ("LOCAL_WORLD_SIZE", local_size),
            ("MASTER_ADDR", "@gang.0.address@"),
        ];
        let wanted = self.gang.then(|| variables.into_iter().chain(port)).into_iter().flatten();
        wanted.map(|(name, value)| (name.to_owned(), value.to_owned()))
    }

    fn submission(&self) -> Submission {
        // Not the arguments, which may hold secrets, while a name is shown to viewers.
        let program = self.command.first().and_then(|it| Path::new(it).file_name()?.to_str());
        let image = self.image.as_ref().and_then(|it| it.repository().rsplit('/').next());
        Submission {
            name: self
                .name
                .clone()
                .unwrap_or_else(|| image.or(program).unwrap_or("run").to_owned()),
            queue: self.queue.clone(),
            r#type: Some("run".to_owned()),
            weight: self.weight,
            priority: self.priority,
            on_behalf_of: self.on_behalf_of.clone(),
            start_deadline: self.start_deadline,
            ..Submission::default()
        }
    }
}

pub async fn run(args: Args) -> Result<()> {
    let mut group = args.group()?;
    let client = args.connection.client()?;
    if args.dry_run {
        let mut call = DryRun::default().with_fields_of(group.ask(args.count));
        call.queue = args.queue;
        let result = client.dry_run(&call).await?;
        if args.connection.json {
            return output::json(&result);
        }
        return why::show_dry_run(&result, args.count);
    }
    registry_login::fill_in([(&group.image, &mut group.registry_login)]);
    let view =
        View { is_stdout_taken: args.connection.json, is_prefixed: args.prefix, ..View::default() };
    foreground::run(&client, &args.submission(), group, view).await
}

/// Elsewhere `disk` with a plain number is a custom resource, so here it would be a guess.
fn disk_size(text: &str) -> Result<u64, String> {
    match text.trim().parse::<f64>() {
        Ok(_) => Err("give it a unit, as in 20GiB".to_owned()),
        Err(_) => Resource::Disk.parse_amount(text).map_err(|error| error.to_string()),
    }
}
