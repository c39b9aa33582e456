//! Brings folders on this machine into line with stored trees.
//!
//! A file takes its name only once it is whole. Until then it is a hidden draft, which the next try
//! goes on from. A chunk that the draft or the file's last version has is not fetched.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use creel_client::content::{Chunks, Content, Folder, set_metadata};
use creel_common::content::{ContentHash, Entry, EntryKind};
use rustix::fs::{AtFlags, Mode, OFlags, fchmod, openat, renameat, symlinkat, unlinkat};

/// Where one chunk of a file is to come from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Draft,
    LastVersion,
    Store,
}

/// Beside it.
fn draft_of(entry: &Entry) -> String {
    let (folder, hash) =
        (entry.path.trim_end_matches(|c| c != '/'), ContentHash::of(entry.path.as_bytes()));
    format!("{folder}.creel-{}.part", &hash.to_string()[..16])
}

fn chunk_in(file: Option<&File>, entry: &Entry, chunk: usize) -> Option<Vec<u8>> {
    let (file, (offset, bytes)) = (file?, entry.span_of(chunk));
    let mut content = vec![0; bytes];
    file.read_exact_at(&mut content, offset).ok()?;
    (ContentHash::of(&content) == entry.chunks[chunk]).then_some(content)
}

fn sources_of(entry: &Entry, folder: Option<&mut Folder>) -> Vec<Source> {
    let open = |folder: &mut Folder| {
        [draft_of(entry), entry.path.clone()].map(|it| folder.open_file(&it).ok())
    };
    let [draft, last] = folder.filter(|_| !entry.chunks.is_empty()).map(open).unwrap_or_default();
    let source = |chunk| {
        let places = [(&last, Source::LastVersion), (&draft, Source::Draft)];
        let found =
            places.into_iter().find(|(file, _)| chunk_in(file.as_ref(), entry, chunk).is_some());
        found.map_or(Source::Store, |(_, source)| source)
    };
    (0..entry.chunks.len()).map(source).collect()
}

pub async fn write(content: &Content, folders: &[(PathBuf, Vec<Entry>)]) -> Result<()> {
    let (mut plans, mut wanted) = (Vec::new(), Vec::new());
    for (path, entries) in folders {
        let mut folder = Folder::open(path, None).ok();
        for entry in entries {
            let sources = sources_of(entry, folder.as_mut());
            wanted.extend(
                entry
                    .chunks
                    .iter()
                    .zip(&sources)
                    .filter(|it| *it.1 == Source::Store)
                    .map(|it| *it.0),
            );
            plans.push(sources);
        }
    }
    let (mut chunks, mut plans) = (content.chunks(wanted), plans.into_iter());
    for (path, entries) in folders {
        let (mut folder, _alone) =
            open(path).with_context(|| format!("cannot write in {}", path.display()))?;
        for (entry, sources) in entries.iter().zip(&mut plans) {
            let written = match entry.kind {
                EntryKind::File => {
                    write_file(content, &mut folder, entry, &sources, &mut chunks).await
                }
                EntryKind::Folder => make_folder(&mut folder, entry).map_err(Into::into),
                EntryKind::Link => make_link(&mut folder, entry).map_err(Into::into),
            };
            written
                .with_context(|| format!("cannot write {}", path.join(&entry.path).display()))?;
        }
    }
    Ok(())
}

/// With a lock, where its disk has them, since two fetches would share their drafts.
fn open(path: &Path) -> io::Result<(Folder, File)> {
    std::fs::create_dir_all(path)?;
    let lock = File::open(path)?;
    let _ = lock.lock();
    Ok((Folder::open(path, None)?, lock))
}

fn make_folder(folder: &mut Folder, entry: &Entry) -> io::Result<()> {
    // Some disks keep no modes.
    let _ = fchmod(
        folder.make_folder(&entry.path)?,
        Mode::from_bits_truncate((entry.mode | 0o700) as _),
    );
    Ok(())
}

fn make_link(folder: &mut Folder, entry: &Entry) -> io::Result<()> {
    let (parent, name) = folder.make_way(&entry.path)?;
    let _ = unlinkat(parent, name, AtFlags::empty());
    Ok(symlinkat(&entry.target, parent, name)?)
}

async fn write_file(
    content: &Content,
    folder: &mut Folder,
    entry: &Entry,
    sources: &[Source],
    chunks: &mut Chunks<'_>,
) -> Result<()> {
    let (last, draft_path) = (folder.open_file(&entry.path).ok(), draft_of(entry));
    let (parent, draft_name) = folder.make_way(&draft_path)?;
    let is_whole =
        |file: &&File| file.metadata().is_ok_and(|it| it.is_file() && it.len() == entry.bytes);
    if let Some(file) = last
        .as_ref()
        .filter(is_whole)
        .filter(|_| sources.iter().all(|it| *it == Source::LastVersion))
    {
        content.progress.done.fetch_add(entry.bytes, Relaxed);
        let _ = (set_metadata(file, entry), unlinkat(parent, draft_name, AtFlags::empty()));
        return Ok(());
    }
    let flags =
        OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let draft = File::from(openat(parent, draft_name, flags, Mode::RUSR | Mode::WUSR)?);
    for (at, source) in sources.iter().enumerate() {
        let (offset, bytes) = entry.span_of(at);
        let chunk = match source {
            Source::Draft => chunk_in(Some(&draft), entry, at),
            Source::LastVersion => chunk_in(last.as_ref(), entry, at),
            Source::Store => chunks.next().await?,
        };
        let chunk = chunk.context("it was changed meanwhile; try again")?;
        ensure!(chunk.len() == bytes, "its tree gives a chunk the wrong size");
        if *source != Source::Draft {
            draft.write_all_at(&chunk, offset)?;
        }
        content.progress.done.fetch_add(bytes as u64, Relaxed);
    }
    draft.set_len(entry.bytes)?;
    let _ = set_metadata(&draft, entry);
    let name = entry.path.rsplit('/').next().unwrap_or(&entry.path);
    Ok(renameat(parent, draft_name, parent, name)?)
}
