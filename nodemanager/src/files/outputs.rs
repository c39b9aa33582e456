//! Finds the files that a container's `outputs` match, and stores them.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use creel_client::content::{Content, Folder, Upload, entry_of};
use creel_common::content::{Entry, EntryKind, check_tree_size};
use creel_common::ids::ContainerId;
use creel_common::launch::OutputMatcher;
use creel_common::problem::Code;
use creel_common::text::quoted;
use creel_common::wire::{ContainerResult, ResultKind, ResultsCall};
use parking_lot::Mutex;
use rustix::fs::{CWD, FileType, OFlags, readlinkat};

use super::unpack::MAX_DEPTH;
use crate::storage::layout::Layout;
use crate::storage::manifest::Inputs;
use crate::storage::tree;

/// Returns how many files and links it has stored.
pub async fn store(
    content: &Content,
    id: ContainerId,
    layout: Layout,
    patterns: Vec<String>,
) -> Result<usize> {
    let find = move || find(layout.work_dir(id).as_ref(), &patterns, Inputs::of(&layout, id)?);
    let upload = tokio::task::spawn_blocking(find).await??;
    let count = upload.entries.iter().filter(|entry| entry.kind != EntryKind::Folder).count();
    let open = upload.open.clone();
    let send = async |upload| {
        let (tree, entries) = content.send(vec![upload]).await?.remove(0);
        let call = ResultsCall {
            kind: ResultKind::Outputs,
            results: vec![ContainerResult { container: id, tree }],
        };
        let kept = content.patiently(|| content.client.add_results(id.app, &call)).await;
        anyhow::Ok((kept, entries))
    };
    match send(upload).await? {
        // Its owner has just removed other results, which had some of the same files.
        (Err(error), entries) if error.code() == Some(Code::NotFound) => {
            send(Upload { entries, open }).await?.0?
        }
        (kept, _) => kept?,
    }
    Ok(count)
}

/// Root reads these, so it follows no link, and takes only what the container's account owns.
fn find(work_dir: &Path, patterns: &[String], inputs: Inputs) -> Result<Upload> {
    let top = match tree::open_folder(CWD, work_dir.as_os_str()) {
        // Its supervisor has taken it away, since it was empty.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Ok(Upload {
                entries: Vec::new(),
                open: Arc::new(|_| Err(ErrorKind::NotFound.into())),
            });
        }
        top => top.context("cannot open its working directory")?,
    };
    let mut search = Search { matcher: OutputMatcher::new(patterns)?, inputs, entries: Vec::new() };
    search.walk(&top, "", false)?;
    let (owner, folder) =
        (rustix::fs::fstat(&top)?.st_uid, Mutex::new(Folder::open(work_dir, None)?));
    let open = move |path: &str| {
        let file = folder.lock().open_file(path)?;
        let is_own = file.metadata()?.uid() == owner;
        is_own.then_some(file).ok_or_else(|| io::Error::other("it belongs to another account"))
    };
    Ok(Upload { entries: search.entries, open: Arc::new(open) })
}

struct Search {
    matcher: OutputMatcher,
    inputs: Inputs,
    entries: Vec<Entry>,
}

impl Search {
    /// All that is in a folder that matches is kept.
    fn walk(&mut self, folder: &OwnedFd, prefix: &str, keeps_all: bool) -> Result<()> {
        let mut names = Vec::from_iter(tree::names(folder)?);
        names.sort_unstable();
        for name in names {
            let path = format!("{prefix}{}", name.to_string_lossy());
            let (is_kept, at) =
                (keeps_all || self.matcher.matches(&path), || format!("at {}", quoted(&path)));
            let kind = tree::kind(&tree::stat(folder, &name).with_context(at)?);
            if is_kept && !self.inputs.has_unchanged(&path, folder, &name).with_context(at)? {
                ensure!(
                    name.to_str().is_some() && !prefix.contains(char::REPLACEMENT_CHARACTER),
                    "{}: its name is not UTF-8",
                    at()
                );
                let entry = if kind == FileType::Symlink {
                    let target = readlinkat(folder, &name, Vec::new())?.into_string();
                    let target = target
                        .ok()
                        .with_context(|| format!("{}: its target is not UTF-8", at()))?;
                    Some(Entry { target, ..Entry::new(path.clone(), EntryKind::Link, 0o777) })
                } else {
                    let found = std::fs::File::from(
                        tree::open(folder, &name, OFlags::PATH).with_context(at)?,
                    );
                    entry_of(path.clone(), &found.metadata()?)
                };
                entry.iter().try_for_each(Entry::check_outline)?;
                self.entries.extend(entry);
                check_tree_size(self.entries.len(), 0)?;
            }
            if kind == FileType::Directory && path.matches('/').count() < MAX_DEPTH {
                match tree::open_folder(folder, &name) {
                    Err(error) if !is_kept && error.kind() == ErrorKind::PermissionDenied => {}
                    inner => self.walk(&inner.with_context(at)?, &format!("{path}/"), is_kept)?,
                }
            }
        }
        Ok(())
    }
}
