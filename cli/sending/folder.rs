//! Lists what is to be sent of a folder, or of one file.

use std::fs::File;
use std::path::{Component, Path};
use std::sync::Arc;

use anyhow::{Context, Result};
use creel_client::content::{Upload, entry_of};
use creel_common::content::{Entry, EntryKind, check_tree_size};
use creel_common::text::quoted;
use ignore::WalkBuilder;

use super::hash_cache::HashCache;
use crate::output;

/// As `.gitignore`, which it overrules.
const OWN_RULES: &str = ".creelignore";

pub fn list(path: &Path, cache: &mut HashCache) -> Result<Upload> {
    let (root, metadata) = (path.canonicalize()?, path.metadata()?);
    if !metadata.is_dir() {
        let mut entries = Vec::from_iter(entry_of("file".to_owned(), &metadata));
        entries.iter_mut().for_each(|entry| cache.fill_in(entry, &metadata));
        return Ok(Upload { entries, open: Arc::new(move |_| File::open(&root)) });
    }
    // Outside a repository, the rules of the folders above were not written for this one.
    let is_in_repository = root.ancestors().any(|folder| folder.join(".git").exists());
    let mut walk = WalkBuilder::new(&root);
    walk.hidden(false).ignore(false).require_git(is_in_repository).parents(is_in_repository);
    walk.add_custom_ignore_filename(OWN_RULES).current_dir(&root).sort_by_file_name(Ord::cmp);
    let (mut entries, mut links_out) = (Vec::new(), Vec::new());
    for found in walk.filter_entry(|it| it.file_name() != ".git").build().skip(1) {
        let found = found?;
        let inner = found.path().strip_prefix(&root)?;
        let not_text = |what| {
            format!(
                "the {what} of {} is not UTF-8; rename it, or list it in {OWN_RULES}",
                inner.display()
            )
        };
        let name = inner.to_str().with_context(|| not_text("name"))?.to_owned();
        if found.path_is_symlink() {
            let target = found.path().read_link()?;
            links_out.extend(leads_out(&target, found.depth()).then(|| name.clone()));
            let target = target.to_str().with_context(|| not_text("target"))?.to_owned();
            entries.push(Entry { target, ..Entry::new(name, EntryKind::Link, 0o777) });
        } else {
            let metadata = found.metadata()?;
            let mut entry = entry_of(name, &metadata);
            entry.iter_mut().for_each(|entry| cache.fill_in(entry, &metadata));
            entries.extend(entry);
        }
        check_tree_size(entries.len(), 0).with_context(|| format!("list some in {OWN_RULES}"))?;
    }
    if let [first, others @ ..] = &links_out[..] {
        let more = if others.is_empty() {
            String::new()
        } else {
            format!(", like {} more,", others.len())
        };
        output::note(format_args!(
            "creel: {}{more} is a link that leads out of the folder, so only the link is sent",
            quoted(first)
        ));
    }
    Ok(Upload { entries, open: Arc::new(move |name| File::open(root.join(name))) })
}

fn leads_out(target: &Path, depth: usize) -> bool {
    let step = |depth: usize, part| match part {
        Component::Normal(_) => Some(depth + 1),
        Component::CurDir => Some(depth),
        Component::ParentDir => depth.checked_sub(1),
        _ => None,
    };
    target.components().try_fold(depth - 1, step).is_none()
}
