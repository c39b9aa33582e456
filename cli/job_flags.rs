//! The flags that describe a job, which `creel run`, `creel submit` and `creel shell` share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use creel_client::Client;
use creel_client::job::{self, Dir, Group, JobFile, Unsent, Values};
use creel_common::constraint::{Constraint, Preference};
use creel_common::labels::LabelKey;
use creel_common::launch::{FileSpec, ImageRef, Mount, WhenCutOff};
use creel_common::names::{HostName, Rack, UserName};
use creel_common::resource_request::Alignment;
use creel_common::resources::{Resource, Resources};
use creel_common::sharing::{Partition, Weight};
use creel_common::time::Span;

use crate::UsageError;
use crate::app_name::AppName;

/// What a group of a job file would say.
#[derive(Default, clap::Args)]
#[command(next_help_heading = "Tasks")]
pub struct TaskFlags {
    /// The number of tasks [default: 1]
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// A task for each value, which it finds in @param.NAME@, as in lr=0.1,0.01 or seed=1..3. Repeat it for every combination
    #[arg(long = "param", value_name = "NAME=VALUES", value_parser = param, conflicts_with = "count")]
    params: Vec<(String, Values)>,
    /// A CSV file with a row of parameters' names, and then a row for each task
    #[arg(long = "params", value_name = "FILE", conflicts_with = "count")]
    params_file: Option<PathBuf>,
    /// A task for each file that matches, such as 'hdfs:///logs/*', on a node that holds it. It finds the file's URL in @task.input@
    #[arg(long, value_name = "PATTERN", conflicts_with_all = ["count", "params", "params_file", "gang"])]
    each: Option<String>,
    /// The most tasks at once
    #[arg(long, value_name = "TASKS", value_parser = clap::value_parser!(u64).range(1..), conflicts_with = "gang")]
    max_running: Option<u64>,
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
    /// Give the tasks this secret of yours, as a variable of that name; see `creel secret`. Repeat it for more
    // Plain text here, since clap would repeat a value that was given by mistake.
    #[arg(long = "secret", value_name = "NAME")]
    secrets: Vec<String>,
    /// Send this folder as the tasks' working directory, less what .gitignore and .creelignore name
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Keep the files that match, such as 'out/**', for `creel get`. Repeat it for more
    #[arg(long = "output", value_name = "GLOB")]
    outputs: Vec<String>,
    /// Leave stdin unread. `creel run` otherwise passes it to a job's only task
    #[arg(long)]
    pub no_stdin: bool,
    /// A local file, or a URL, to place in each task's directory; archives are unpacked
    #[arg(long = "file", value_name = "FILE")]
    files: Vec<String>,
    /// Start the tasks here, and not in their own directories or the image's; they must see this path
    #[arg(long, value_name = "DIR")]
    chdir: Option<PathBuf>,
    /// Stop a task that has run this long
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
    /// Say where the tasks would start now, or why they would wait, and run nothing
    #[arg(long)]
    pub dry_run: bool,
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
}

/// What the top of a job file would say, and which they overrule.
#[derive(clap::Args)]
#[command(next_help_heading = "Application")]
pub struct AppFlags {
    /// The application's name [default: the image's, the program's or the job file's]
    #[arg(long)]
    name: Option<String>,
    /// Give up if no task has a container after this long
    #[arg(long, value_name = "DURATION")]
    start_deadline: Option<Span>,
    /// The queue to run in
    #[arg(long)]
    pub queue: Option<String>,
    /// Its share of the queue, up to the queue's max_app_weight [default: 1]
    #[arg(long, conflicts_with = "dry_run")]
    weight: Option<Weight>,
    /// Higher goes first among your own applications, or among all in a queue that sets max_app_priority [default: 0]
    #[arg(long, allow_negative_numbers = true, conflicts_with = "dry_run")]
    priority: Option<i32>,
    /// Run as this user's application; it takes a gateway's token, or an admin's
    #[arg(long, value_name = "USER", conflicts_with = "dry_run")]
    on_behalf_of: Option<UserName>,
    /// Start once this application has succeeded, and fail if it does not. Repeat it for more
    #[arg(long, value_name = "APP", conflicts_with = "dry_run")]
    after: Vec<AppName>,
}

impl AppFlags {
    pub async fn apply_to(&self, job: &mut JobFile, client: &Client) -> Result<()> {
        job.name = self.name.clone().or(job.name.take());
        job.queue = self.queue.clone().or(job.queue.take());
        job.on_behalf_of = self.on_behalf_of.clone().or(job.on_behalf_of.take());
        job.weight = self.weight.or(job.weight);
        job.priority = self.priority.or(job.priority);
        job.start_deadline = self.start_deadline.or(job.start_deadline);
        for app in &self.after {
            job.after.push(app.find(client).await?);
        }
        crate::sending::hadoop::find_inputs(client, job).await
    }
}

fn param(text: &str) -> Result<(String, Values)> {
    let Some((name, values)) = text.split_once('=') else {
        bail!("give NAME=VALUES, as in lr=0.1,0.01 or seed=1..3")
    };
    Ok((name.trim().to_owned(), values.parse()?))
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

impl TaskFlags {
    fn group(&self, command: Vec<String>) -> Result<Group> {
        if self.strict && self.each.is_none() && self.nodes.is_empty() && self.racks.is_empty() {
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
        let mut params = BTreeMap::new();
        if let Some((name, _)) =
            self.params.iter().find(|(name, it)| params.insert(name.clone(), it.clone()).is_some())
        {
            bail!(UsageError(format!(
                "--param {name} is given twice; put commas between its values"
            )));
        }
        let secrets: Result<_, _> = self.secrets.iter().map(|name| name.parse()).collect();
        Ok(Group {
            count: self.count,
            params,
            params_file: self.params_file.clone(),
            each: self.each.clone(),
            max_running: self.max_running,
            secrets: secrets.map_err(|error| UsageError(format!("--secret: {error}")))?,
            dir: self.dir.clone().map(Dir::Local),
            outputs: self.outputs.clone(),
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
            ..Group::new("task".parse()?, command)
        })
    }

    /// A job of one group, which has been checked, and what it has yet to send.
    pub fn job(&self, command: Vec<String>) -> Result<(JobFile, Unsent)> {
        // Not the arguments, which may hold secrets, while a name is shown to viewers.
        let program = command.first().and_then(|it| Path::new(it).file_name()?.to_str());
        let image = self.image.as_ref().and_then(|it| it.repository().rsplit('/').next());
        let name = Some(image.or(program).unwrap_or("run").to_owned());
        // A dry run needs no command.
        let command = if command.is_empty() && self.image.is_none() {
            vec!["true".to_owned()]
        } else {
            command
        };
        let (mut group, mut unsent) = (self.group(command)?, Unsent::default());
        let checked = group.prepare(Path::new(""), &mut unsent).and_then(|()| {
            job::check_gangs(std::slice::from_ref(&group)).map_err(|(_, problem)| problem)
        });
        checked.map_err(|problem| UsageError(problem.to_string()))?;
        Ok((JobFile { name, groups: vec![group], ..JobFile::default() }, unsent))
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
}

/// Elsewhere `disk` with a plain number is a custom resource, so here it would be a guess.
fn disk_size(text: &str) -> Result<u64, String> {
    match text.trim().parse::<f64>() {
        Ok(_) => Err("give it a unit, as in 20GiB".to_owned()),
        Err(_) => Resource::Disk.parse_amount(text).map_err(|error| error.to_string()),
    }
}
