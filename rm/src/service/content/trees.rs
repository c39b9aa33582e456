//! Reads stored trees, a part at a time.

use std::collections::BTreeSet;

use creel_common::content::{ContentHash, Entry, EntryKind, MAX_PACK_BYTES, TreePart, TreeReader};
use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::text::quoted;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::objects_failed;
use super::reading::content_of;
use crate::service::Service;
use crate::store::Located;

const READS_AT_ONCE: usize = 4;
const HASHES_AT_ONCE: usize = 4096;
/// A larger part is parsed on another thread.
const SMALL_BYTES: usize = 16 << 10;
/// Of the JSON of all the trees in one call.
const MAX_TOTAL_MIB: usize = 256;

/// What some trees come to, once all of their chunks have been found.
#[derive(Default)]
pub(in crate::service) struct Survey {
    pub packs: Vec<u64>,
    /// The files of each, and their bytes.
    pub sizes: Vec<(u64, u64)>,
}

fn check_total(bytes: u64) -> Result<(), Problem> {
    Problem::check_limit("trees", bytes.div_ceil(1 << 20) as usize, MAX_TOTAL_MIB, "MiB of JSON")
}

async fn parse(
    tree: ContentHash,
    mut reader: TreeReader,
    chunk: Vec<u8>,
) -> Result<(TreeReader, TreePart), Problem> {
    let is_small = chunk.len() <= SMALL_BYTES;
    let read = move || reader.read(&chunk).map(|part| (reader, part));
    let read = if is_small {
        read()
    } else {
        tokio::task::spawn_blocking(read).await.map_err(Problem::internal)?
    };
    read.map_err(|error| Problem::new(Code::InvalidField, format!("{tree} is not a tree: {error}")))
}

impl Service {
    async fn whole_chunk(&self, chunk: Located) -> Result<Vec<u8>, Problem> {
        let pieces = self.read_spans(vec![(chunk.pack, content_of(&chunk))]).await?;
        pieces.map_ok(Vec::from).try_concat().await.map_err(objects_failed)
    }

    /// Gives `visit` the number of each tree with each part of its entries, for as long as that says
    /// true. Returns the packs that the parts were in.
    async fn walk<Visit: Future<Output = Result<bool, Problem>>>(
        &self,
        user: &UserName,
        trees: &[ContentHash],
        mut visit: impl FnMut(usize, Vec<Entry>) -> Visit,
    ) -> Result<BTreeSet<u64>, Problem> {
        let (roots, mut packs) = (self.locate_all(user, trees).await?, BTreeSet::new());
        let largest = roots.iter().map(|it| it.bytes as usize).max().unwrap_or(0);
        let mut turn = Some(self.content.turn(user, MAX_PACK_BYTES.min(largest * 64)).await?);
        let mut bytes_of_trees: u64 = roots.iter().map(|it| it.bytes).sum();
        check_total(bytes_of_trees)?;
        let mut read = |chunks: Vec<Located>| {
            packs.extend(chunks.iter().map(|it| it.pack.id));
            stream::iter(chunks).map(|it| self.whole_chunk(it)).buffered(READS_AT_ONCE)
        };
        let (mut roots, mut at) = (read(roots), 0);
        'trees: while let Some(root) = roots.try_next().await? {
            let (mut reader, TreePart { mut entries, parts }) =
                parse(trees[at], TreeReader::default(), root).await?;
            let parts = self.locate_all(user, &parts).await?;
            if !parts.is_empty() {
                bytes_of_trees += parts.iter().map(|it| it.bytes).sum::<u64>();
                check_total(bytes_of_trees)?;
                // A small root can name large parts. Nobody waits for a turn while they hold one.
                drop(turn.take());
                turn = Some(self.content.turn(user, MAX_PACK_BYTES).await?);
            }
            let mut parts = read(parts);
            loop {
                if !visit(at, entries).await? {
                    break 'trees;
                }
                let Some(part) = parts.try_next().await? else { break };
                (reader, TreePart { entries, .. }) = parse(trees[at], reader, part).await?;
            }
            at += 1;
        }
        Ok(packs)
    }

    /// Up to `most` of a tree's entries, from those that are `wanted`.
    pub(super) async fn entries(
        &self,
        user: &UserName,
        tree: ContentHash,
        most: usize,
        mut wanted: impl FnMut(&Entry) -> bool + Send,
    ) -> Result<Vec<Entry>, Problem> {
        let mut found = Vec::new();
        let gather = |_, entries: Vec<Entry>| {
            let room = most - found.len();
            found.extend(entries.into_iter().filter(&mut wanted).take(room));
            std::future::ready(Ok(found.len() < most))
        };
        self.walk(user, &[tree], gather).await?;
        Ok(found)
    }

    /// It fails unless every chunk of every file is stored.
    pub(in crate::service) async fn survey(
        &self,
        user: &UserName,
        trees: &[ContentHash],
    ) -> Result<Survey, Problem> {
        let (mut sizes, mut unchecked) = (vec![(0, 0); trees.len()], Vec::new());
        let packs = parking_lot::Mutex::new(BTreeSet::new());
        let check = async |files: Vec<Entry>| {
            let hashes = Vec::from_iter(files.iter().flat_map(|file| file.chunks.iter().copied()));
            let found = self.locate_all(user, &hashes).await?;
            let spans =
                files.iter().flat_map(|file| (0..file.chunks.len()).map(move |at| (file, at)));
            for ((file, at), chunk) in spans.zip(&found) {
                if file.span_of(at).1 as u64 != chunk.bytes {
                    let detail = format!("chunk {at} of {} has the wrong size", quoted(&file.path));
                    return Err(Problem::new(Code::InvalidField, detail));
                }
            }
            packs.lock().extend(found.iter().map(|it| it.pack.id));
            Ok(true)
        };
        let mut hashes = 0;
        let count = |at: usize, mut entries: Vec<Entry>| {
            entries.retain(|entry| entry.kind == EntryKind::File);
            for file in &entries {
                sizes[at] = (sizes[at].0 + 1, sizes[at].1 + file.bytes);
                hashes += 1 + file.chunks.len();
            }
            unchecked.extend(entries);
            let is_due = hashes >= HASHES_AT_ONCE;
            hashes = if is_due { 0 } else { hashes };
            check(if is_due { std::mem::take(&mut unchecked) } else { Vec::new() })
        };
        let of_parts = self.walk(user, trees, count).await?;
        check(unchecked).await?;
        Ok(Survey { packs: packs.into_inner().union(&of_parts).copied().collect(), sizes })
    }
}
