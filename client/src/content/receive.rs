//! Reads chunks and trees from the store, and checks each against its hash.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use creel_common::content::{
    CHUNK_BYTES, ContentHash, Entry, HEADER_BYTES, MAX_LISTED_CHUNKS, TreeReader,
};
use creel_common::wire::ChunkList;

use super::{Content, Tries, blocking};
use crate::{Download, Error};

/// A connection that is silent for this long is taken for dead.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

/// Some chunks, in order. After a broken connection it asks for the rest.
pub struct Chunks<'a> {
    content: &'a Content,
    wanted: VecDeque<ContentHash>,
    reply: Option<Reply>,
}

struct Reply {
    download: Download,
    unread: Bytes,
    chunks_left: usize,
}

impl Reply {
    async fn read(&mut self, bytes: usize, content: &Content) -> Result<Vec<u8>, Error> {
        let mut all = Vec::with_capacity(bytes);
        while all.len() < bytes {
            if self.unread.is_empty() {
                let piece = content.in_time(self.download.next_piece()).await?;
                self.unread = piece.ok_or_else(|| content.broken("its reply was cut short"))?;
            }
            all.extend_from_slice(&self.unread.split_to(self.unread.len().min(bytes - all.len())));
        }
        Ok(all)
    }
}

impl Chunks<'_> {
    /// `None` after the last.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let mut tries = Tries::default();
        while let Some(&hash) = self.wanted.front() {
            match self.read(hash).await {
                Ok(chunk) => {
                    self.wanted.pop_front();
                    self.content.progress.moved.fetch_add(chunk.len() as u64, Relaxed);
                    return Ok(Some(chunk));
                }
                Err(error) => tries.after(error, self.content.patience).await?,
            }
        }
        Ok(None)
    }

    async fn read(&mut self, hash: ContentHash) -> Result<Vec<u8>, Error> {
        let content = self.content;
        let mut reply = match self.reply.take() {
            Some(reply) => reply,
            None => {
                let list = ChunkList {
                    chunks: self.wanted.iter().take(MAX_LISTED_CHUNKS).copied().collect(),
                };
                let download =
                    content.in_time(content.client.read_chunks(&content.query, &list)).await?;
                Reply { download, unread: Bytes::new(), chunks_left: list.chunks.len() }
            }
        };
        let damaged = || Error::File(format!("chunk {hash} is damaged in the cluster's store"));
        let header = reply.read(HEADER_BYTES, content).await?;
        let bytes = header.first_chunk().map(|header| ContentHash::in_header(header).1);
        let bytes = bytes.filter(|bytes| *bytes as u64 <= CHUNK_BYTES).ok_or_else(damaged)?;
        let chunk = reply.read(bytes, content).await?;
        if ContentHash::of(&chunk) != hash {
            return Err(damaged());
        }
        reply.chunks_left -= 1;
        if reply.chunks_left > 0 {
            self.reply = Some(reply);
        } else {
            // Only a connection whose reply has been read to its end is used again.
            let _ = content.in_time(reply.download.next_piece()).await;
        }
        Ok(chunk)
    }
}

impl Content {
    pub fn chunks(&self, wanted: impl IntoIterator<Item = ContentHash>) -> Chunks<'_> {
        Chunks { content: self, wanted: wanted.into_iter().collect(), reply: None }
    }

    /// The entries of each of these trees.
    pub async fn trees(&self, trees: &[ContentHash]) -> Result<Vec<Vec<Entry>>, Error> {
        let uncounted = Self { progress: Default::default(), ..self.clone() };
        let (mut roots, mut all) = (uncounted.chunks(trees.iter().copied()), Vec::new());
        let parse = |tree: ContentHash, mut reader: TreeReader, chunk: Vec<u8>| {
            let not_a_tree = move |error| Error::File(format!("{tree} is not a tree: {error}"));
            blocking(move || reader.read(&chunk).map(|part| (reader, part)).map_err(not_a_tree))
        };
        while let Some(root) = roots.next().await? {
            let tree = trees[all.len()];
            let (mut reader, mut whole) = parse(tree, TreeReader::default(), root).await?;
            let mut parts = uncounted.chunks(whole.parts);
            while let Some(chunk) = parts.next().await? {
                let part;
                (reader, part) = parse(tree, reader, chunk).await?;
                whole.entries.extend(part.entries);
            }
            all.push(whole.entries);
        }
        Ok(all)
    }

    async fn in_time<T>(&self, step: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        tokio::time::timeout(LONGEST_SILENCE, step)
            .await
            .map_err(|_| self.broken("it timed out"))?
    }

    fn broken(&self, cause: &str) -> Error {
        Error::NoReply { url: self.client.origin(), cause: cause.to_owned() }
    }
}
