//! Reads files a pack at a time, and sends the chunks that the store lacks.

use std::collections::HashSet;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use creel_common::content::{
    ContentHash, Entry, EntryKind, HEADER_BYTES, MAX_LISTED_CHUNKS, MAX_PACK_BYTES,
    MAX_PACK_CHUNKS, check_tree_size, encode_tree,
};
use creel_common::text::quoted;
use creel_common::wire::ChunkList;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Content, PACKS_AT_ONCE, blocking};
use crate::Error;

/// Sending less than this is quicker than asking whether it is needed.
const SMALL_BYTES: usize = 32 << 10;
/// In a tree's JSON.
const BYTES_PER_HASH: usize = 67;

/// Opens the file at an entry's path.
pub type Opener = Arc<dyn Fn(&str) -> io::Result<File> + Send + Sync>;

/// One tree to send. A file whose `chunks` are filled in is read only where the store lacks them.
pub struct Upload {
    pub entries: Vec<Entry>,
    pub open: Opener,
}

/// One chunk of one file.
#[derive(Clone, Copy)]
struct Piece {
    upload: usize,
    entry: usize,
    chunk: usize,
    bytes: usize,
}

/// A pack that is being put together.
#[derive(Default)]
struct Draft {
    bytes: Vec<u8>,
    /// Each chunk's hash, and where it ends.
    chunks: Vec<(ContentHash, usize)>,
}

/// Without its chunks. `None` for what is neither a file nor a folder.
pub fn entry_of(path: String, metadata: &Metadata) -> Option<Entry> {
    if metadata.is_dir() {
        return Some(Entry::new(path, EntryKind::Folder, metadata.mode()));
    }
    let millis =
        metadata.mtime().saturating_mul(1000).saturating_add(metadata.mtime_nsec() / 1_000_000);
    metadata.is_file().then(|| Entry {
        bytes: metadata.len(),
        modified_ms: millis.try_into().unwrap_or(0),
        ..Entry::new(path, EntryKind::File, metadata.mode())
    })
}

impl Draft {
    /// Fills the next of the bytes that it was made with.
    fn add(
        &mut self,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let start = self.chunks.last().map_or(0, |(_, end)| *end);
        let end = start + HEADER_BYTES + bytes;
        let (header, content) = self.bytes[start..end].split_at_mut(HEADER_BYTES);
        fill(content)?;
        let hash = ContentHash::of(content);
        header.copy_from_slice(&hash.header(bytes));
        self.chunks.push((hash, end));
        Ok(())
    }

    fn add_whole(&mut self, chunk: &[u8]) {
        let hash = ContentHash::of(chunk);
        self.bytes.extend(hash.header(chunk.len()).iter().chain(chunk));
        self.chunks.push((hash, self.bytes.len()));
    }

    fn has_room_for(&self, bytes: usize) -> bool {
        fits(self.bytes.len(), self.chunks.len(), bytes)
    }

    fn hashes(&self) -> Vec<ContentHash> {
        self.chunks.iter().map(|(hash, _)| *hash).collect()
    }

    /// Keeps one of each of `wanted`, and returns how many that is.
    fn keep(mut self, mut wanted: HashSet<ContentHash>) -> (Bytes, usize) {
        let (mut start, mut kept, mut count) = (0, 0, 0);
        for (hash, end) in self.chunks {
            if wanted.remove(&hash) {
                if kept < start {
                    self.bytes.copy_within(start..end, kept);
                }
                (kept, count) = (kept + end - start, count + 1);
            }
            start = end;
        }
        self.bytes.truncate(kept);
        (self.bytes.into(), count)
    }
}

fn fits(pack_bytes: usize, chunks: usize, more: usize) -> bool {
    chunks < MAX_PACK_CHUNKS && pack_bytes + HEADER_BYTES + more <= MAX_PACK_BYTES
}

fn in_packs(pieces: impl Iterator<Item = Piece>) -> Vec<(usize, Vec<Piece>)> {
    let mut packs: Vec<(usize, Vec<Piece>)> = Vec::new();
    for piece in pieces {
        if !packs.last().is_some_and(|(bytes, all)| fits(*bytes, all.len(), piece.bytes)) {
            packs.push(Default::default());
        }
        if let Some((bytes, all)) = packs.last_mut() {
            *bytes += HEADER_BYTES + piece.bytes;
            all.push(piece);
        }
    }
    packs
}

fn read(uploads: &[Upload], pieces: &[Piece], bytes: usize) -> Result<Draft, Error> {
    let mut draft = Draft { bytes: vec![0; bytes], chunks: Vec::new() };
    for piece in pieces {
        let upload = &uploads[piece.upload];
        let entry = &upload.entries[piece.entry];
        let fill = |content: &mut [u8]| {
            let file = (upload.open)(&entry.path)?;
            let read = file.read_exact_at(content, entry.span_of(piece.chunk).0);
            let now =
                entry_of(String::new(), &file.metadata()?).map(|it| (it.bytes, it.modified_ms));
            // Or it would arrive as part of one version and part of another.
            if now != Some((entry.bytes, entry.modified_ms)) {
                return Err(io::Error::other("it changed while it was being sent"));
            }
            read
        };
        let added = draft.add(piece.bytes, fill);
        added.map_err(|error| {
            Error::File(format!("cannot read {}: {error}", quoted(&entry.path)))
        })?;
    }
    Ok(draft)
}

fn check(entries: &[Entry]) -> Result<(), Error> {
    let least_json =
        entries.iter().map(|it| it.path.len() + it.chunk_count() * BYTES_PER_HASH).sum();
    let checked = entries.iter().try_for_each(Entry::check_outline);
    checked.and(check_tree_size(entries.len(), least_json)).map_err(|error| Error::File(error.0))
}

impl Content {
    /// Returns the hash of each tree, and its entries with their chunks filled in.
    pub async fn send(
        &self,
        uploads: Vec<Upload>,
    ) -> Result<Vec<(ContentHash, Vec<Entry>)>, Error> {
        uploads.iter().try_for_each(|upload| check(&upload.entries))?;
        let entries = || uploads.iter().flat_map(|upload| &upload.entries);
        let total = entries().map(|entry| entry.bytes).sum();
        self.progress.total.fetch_add(total, Relaxed);
        let lacked =
            self.missing(entries().flat_map(|it| it.chunks.iter().copied()).collect()).await?;
        let pieces = uploads.iter().enumerate().flat_map(|(upload, it)| {
            it.entries.iter().enumerate().flat_map(move |(entry, it)| {
                (0..it.chunk_count()).map(move |chunk| {
                    (
                        it.chunks.get(chunk),
                        Piece { upload, entry, chunk, bytes: it.span_of(chunk).1 },
                    )
                })
            })
        });
        let unsent = pieces.filter(|(known, _)| known.is_none_or(|hash| lacked.contains(hash)));
        let mut packs = in_packs(unsent.map(|(_, piece)| piece));
        let unsent: usize = packs.iter().flat_map(|(_, all)| all).map(|it| it.bytes).sum();
        self.progress.done.fetch_add(total - unsent as u64, Relaxed);

        // The trees go with the last of the files where that is small, so that a short task costs one call.
        let last = packs.pop_if(|(bytes, _)| *bytes <= SMALL_BYTES).unwrap_or_default();
        let uploads = Arc::new(uploads);
        let read = async |(bytes, pieces): (usize, Vec<Piece>)| {
            let uploads = uploads.clone();
            blocking(move || read(&uploads, &pieces, bytes).map(|draft| (draft, pieces))).await
        };
        let send = |pack: (usize, Vec<Piece>)| async {
            let _room = self.buffers.0.acquire_many(pack.0 as u32).await;
            let (draft, pieces) = read(pack).await?;
            let hashed = Vec::from_iter(pieces.iter().copied().zip(draft.hashes()));
            self.send_draft(draft).await?;
            self.progress.done.fetch_add(pieces.iter().map(|it| it.bytes as u64).sum(), Relaxed);
            Ok::<_, Error>(hashed)
        };
        let mut hashed =
            stream::iter(packs).map(send).buffer_unordered(PACKS_AT_ONCE).try_concat().await?;
        let (mut draft, pieces) = read(last).await?;
        self.progress.done.fetch_add(pieces.iter().map(|it| it.bytes as u64).sum(), Relaxed);
        hashed.extend(pieces.into_iter().zip(draft.hashes()));

        let uploads = Arc::into_inner(uploads).into_iter().flatten();
        let mut trees = Vec::from_iter(uploads.map(|upload| upload.entries));
        let encode = move || {
            for (Piece { upload, entry, chunk, .. }, hash) in hashed {
                let entry = &mut trees[upload][entry];
                entry.chunks.resize(entry.chunk_count(), hash);
                entry.chunks[chunk] = hash;
            }
            let encoded = |entries: Vec<Entry>| encode_tree(&entries).map(|it| (it, entries));
            trees
                .into_iter()
                .map(encoded)
                .collect::<Result<Vec<_>, _>>()
                .map_err(|it| Error::File(it.0))
        };
        let mut sent = Vec::new();
        for ((hash, chunks), entries) in blocking(encode).await? {
            self.add_chunks(&mut draft, &chunks).await?;
            sent.push((hash, entries));
        }
        self.send_draft(draft).await?;
        Ok(sent)
    }

    /// Stores `bytes` as the only file of a tree.
    pub async fn send_bytes(&self, name: &str, bytes: &[u8]) -> Result<ContentHash, Error> {
        let (mut file, mut draft) =
            (Entry::new(name.to_owned(), EntryKind::File, 0o600), Draft::default());
        let chunks = Vec::from_iter(bytes.chunks(creel_common::content::CHUNK_BYTES as usize));
        (file.bytes, file.chunks) =
            (bytes.len() as u64, chunks.iter().map(|it| ContentHash::of(it)).collect());
        let (tree, parts) = encode_tree(&[file]).map_err(|error| Error::File(error.0))?;
        self.add_chunks(&mut draft, &chunks).await?;
        self.add_chunks(&mut draft, &parts).await?;
        self.send_draft(draft).await.map(|()| tree)
    }

    /// Sends `draft` whenever it is full.
    async fn add_chunks(
        &self,
        draft: &mut Draft,
        chunks: &[impl AsRef<[u8]> + Sync],
    ) -> Result<(), Error> {
        for chunk in chunks {
            if !draft.has_room_for(chunk.as_ref().len()) {
                self.send_draft(std::mem::take(draft)).await?;
            }
            draft.add_whole(chunk.as_ref());
        }
        Ok(())
    }

    async fn send_draft(&self, draft: Draft) -> Result<(), Error> {
        let wanted = match draft.bytes.len() <= SMALL_BYTES {
            true => draft.hashes().into_iter().collect(),
            false => self.missing(draft.hashes()).await?,
        };
        let (pack, chunks) = draft.keep(wanted);
        if chunks > 0 {
            self.patiently(|| self.client.add_pack(&self.query, pack.clone())).await?;
            self.progress.moved.fetch_add((pack.len() - chunks * HEADER_BYTES) as u64, Relaxed);
        }
        Ok(())
    }

    /// Those that the store lacks.
    pub async fn missing(&self, hashes: Vec<ContentHash>) -> Result<HashSet<ContentHash>, Error> {
        let mut missing = HashSet::new();
        for batch in hashes.chunks(MAX_LISTED_CHUNKS) {
            let list = ChunkList { chunks: batch.to_vec() };
            missing.extend(
                self.patiently(|| self.client.missing_chunks(&self.query, &list)).await?.chunks,
            );
        }
        Ok(missing)
    }
}
