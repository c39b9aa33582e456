//! `creel get`

mod earlier;
mod files;

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail, ensure};
use creel_client::content::Content;
use creel_client::{Client, all_pages};
use creel_common::content::{Entry, EntryKind, show_bytes};
use creel_common::ids::{ContainerId, RequestId};
use creel_common::launch::OutputMatcher;
use creel_common::lifecycle::AppState;
use creel_common::task::TaskAttempt;
use creel_common::wire::{App, ContentQuery, MAX_PAGE_ITEMS, Outputs, PageQuery};

use crate::app_name::Subject;
use crate::connection::Connection;
use crate::output::{self, counted};
use crate::progress::ProgressLine;
use crate::{UsageError, rerun};
use earlier::{Earlier, Fetch};

/// Of the tasks that are fetched together, whose lists are in memory at once.
const FILES_AT_ONCE: u64 = 4096;
const FAULTS_SHOWN: usize = 10;

/// Fetch the files that a job's --output kept, into DIR/GROUP/TASK/
///
/// Each task's come from its last attempt, whether or not that succeeded. Only what DIR lacks is
/// fetched, so it can be run again, or after it was cut short. It exits 1 if a task's outputs are missing.
#[derive(clap::Args)]
#[command(after_help = "Example: creel get train results/ --only '**/*.json'")]
pub struct Args {
    /// An application's ID, number or name, or the ID of one container
    #[arg(value_name = "APP")]
    subject: Subject,
    /// Where to put them
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// Only the task with this number. Repeat it for more
    #[arg(long = "task", value_name = "NUMBER")]
    tasks: Vec<u64>,
    /// Only the files that match. Repeat it for more
    #[arg(long, value_name = "GLOB")]
    only: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

/// Its group, and its number, which is a container's index where its master numbers no tasks.
type Task = (RequestId, u64);

fn task_of(request: &RequestId, task: Option<TaskAttempt>, index: u64) -> Task {
    (request.group(), task.map_or(index, |task| task.number))
}

pub async fn run(Args { subject, dir, tasks, only, connection }: Args) -> Result<()> {
    let matcher =
        OutputMatcher::new(&only).map_err(|it| UsageError(format!("--only: {}", it.detail)))?;
    let client = connection.client()?;
    let (id, container) = match subject {
        Subject::App(name) => (name.find(&client).await?, None),
        Subject::Container(id) => (id.app, Some(id)),
    };
    let app = client.app(id).await?;
    let is_wanted = |id: ContainerId, task: &Task| {
        container.is_none_or(|it| it == id) && (tasks.is_empty() || tasks.contains(&task.1))
    };
    // Before the outputs, so that none that is stored meanwhile is taken for missing.
    let expected = last_attempts(&client, &app, is_wanted).await?;
    let query = PageQuery { limit: Some(MAX_PAGE_ITEMS), after: None };
    let all = all_pages(query, async |query| client.outputs(id, query).await).await?;
    let all = all.into_iter().map(|it| (task_of(&it.request_id, it.task, it.index), it));
    let latest = BTreeMap::from_iter(all.filter(|(task, it)| is_wanted(it.container, task)));

    let content = Content::new(
        client,
        ContentQuery { user: Some(app.user.clone()), ..ContentQuery::default() },
    );
    let is_chosen = |entry: &Entry| {
        let mut paths =
            entry.path.match_indices('/').map(|(at, _)| &entry.path[..at]).chain([&*entry.path]);
        only.is_empty() || paths.any(|path| matcher.matches(path))
    };
    let files = fetch(&content, &latest, &dir, is_chosen).await?;
    let stored = HashSet::<_>::from_iter(latest.values().map(|it| it.container));
    let is_missing = |(task, (id, _)): &(Task, (ContainerId, String))| {
        !stored.contains(id) && latest.get(task).is_none_or(|it| it.container.number < id.number)
    };
    let missing = Vec::from_iter(expected.into_iter().filter(is_missing));
    if connection.json {
        output::json_list(latest.values().collect())?;
    }
    let [total, moved] =
        [&content.progress.total, &content.progress.moved].map(|it| show_bytes(it.load(Relaxed)));
    if files > 0 {
        let (files, tasks) = (counted(files, "file"), counted(latest.len() as u64, "task"));
        output::note(format_args!(
            "creel: {} has {files} of {tasks}, {total}; fetched {moved}",
            dir.display()
        ));
    }
    if !app.state.has_ended() || app.live_containers > 0 {
        output::note(format_args!(
            "creel: {id} has not ended, and a task's outputs are stored as it ends"
        ));
    }
    if !missing.is_empty() {
        let lines = missing.iter().take(FAULTS_SHOWN).map(|(task @ (group, number), (id, how))| {
            let stand_in =
                if latest.contains_key(task) { "; an earlier attempt's were fetched" } else { "" };
            format!("\n  {group}[{number}] ({id}): {how}{stand_in}")
        });
        bail!(
            "the last outputs of {} are not stored:{}",
            counted(missing.len() as u64, "task"),
            String::from_iter(lines)
        );
    }
    ensure!(
        files > 0 || !app.state.has_ended(),
        "{id} has no such files: {}",
        match latest.is_empty() {
            true => "a job keeps only what --output names, until that expires or is removed",
            false if only.is_empty() =>
                "no file that it wrote matched its --output, which is relative to each task's working directory",
            false => "none matches --only",
        }
    );
    Ok(())
}

/// Each task's last container that was to store outputs and has ended, and how. Those of a job that
/// has succeeded all have.
async fn last_attempts(
    client: &Client,
    app: &App,
    is_wanted: impl Fn(ContainerId, &Task) -> bool,
) -> Result<BTreeMap<Task, (ContainerId, String)>> {
    let mut last = BTreeMap::new();
    if app.state != AppState::Finished || app.tasks.is_none() {
        let note = |it: &creel_common::wire::Container| {
            let (task, has_outputs) = (
                task_of(&it.request_id, it.task, it.index),
                it.launch.as_ref().is_some_and(|it| !it.outputs.is_empty()),
            );
            if let Some(exit) = it
                .exit()
                .filter(|_| has_outputs && it.started_at.is_some() && is_wanted(it.id, &task))
            {
                last.insert(task, (it.id, exit.to_string()));
            }
        };
        rerun::each_container(client, app.id, note).await?;
    }
    Ok(last)
}

/// Returns how many files and links are in place.
async fn fetch(
    content: &Content,
    outputs: &BTreeMap<Task, Outputs>,
    dir: &std::path::Path,
    is_chosen: impl Fn(&Entry) -> bool,
) -> Result<u64> {
    let (progress, mut count) = (&content.progress, 0);
    progress.total.store(outputs.values().map(|it| it.bytes).sum(), Relaxed);
    let _line = ProgressLine::show("fetching".to_owned(), progress.clone());
    let (mut rest, mut earlier) = (outputs.iter().peekable(), Earlier::of(dir));
    while rest.peek().is_some() {
        let (mut batch, mut files) = (Vec::new(), 0);
        while let Some(next) = rest.next_if(|_| files < FILES_AT_ONCE) {
            files += 1 + next.1.files;
            batch.push(next);
        }
        let trees = content.trees(&Vec::from_iter(batch.iter().map(|(_, it)| it.tree))).await?;
        let mut fetches = Vec::new();
        for (((group, number), outputs), entries) in batch.into_iter().zip(trees) {
            ensure!(
                ![".", ".."].contains(&group.as_str()),
                "a group named {group} can have no folder"
            );
            let task = PathBuf::from(format!("{group}/{number}"));
            fetches.push(Fetch { task, tree: outputs.tree, entries });
        }
        earlier.make_way(content, &fetches).await?;
        let (mut folders, mut whole) = (Vec::new(), Vec::new());
        for Fetch { task, tree, mut entries } in fetches {
            let left_out = Vec::from_iter(entries.extract_if(.., |entry| !is_chosen(entry)));
            progress.total.fetch_sub(left_out.iter().map(|it| it.bytes).sum(), Relaxed);
            count += entries.iter().filter(|entry| entry.kind != EntryKind::Folder).count() as u64;
            folders.push((dir.join(&task), entries));
            whole.extend(left_out.is_empty().then_some((task, tree)));
        }
        folders.retain(|(_, entries)| !entries.is_empty());
        files::write(content, &folders).await?;
        whole.into_iter().for_each(|(task, tree)| earlier.note_whole(task, tree));
    }
    earlier.save();
    Ok(count)
}
