//! Streams chunks, and the files that they make up, out of the store.

use std::ops::Range;

use bytes::Bytes;
use creel_common::content::{CHUNK_BYTES, ContentHash, Entry, HEADER_BYTES, MAX_LISTED_CHUNKS};
use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::server::{check_room_to_stream, release_permit};
use creel_common::wire::ChunkList;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};

use super::objects_failed;
use crate::objects::is_not_found;
use crate::service::access::ContentOwner;
use crate::service::{Service, store_failed};
use crate::store::{Located, Pack};

pub type Pieces = BoxStream<'static, anyhow::Result<Bytes>>;

pub(super) fn not_stored(hash: ContentHash) -> Problem {
    let detail = format!(
        "chunk {hash} is not stored; it may have expired or been removed, so send it again"
    );
    Problem::new(Code::NotFound, detail)
}

/// Where a chunk's own bytes are in its pack.
pub(super) fn content_of(chunk: &Located) -> Range<u64> {
    let start = chunk.start + HEADER_BYTES as u64;
    start..start + chunk.bytes
}

impl Service {
    /// In the order of `hashes`.
    pub(super) async fn locate_all(
        &self,
        user: &UserName,
        hashes: &[ContentHash],
    ) -> Result<Vec<Located>, Problem> {
        let found = self.locate(user, hashes).await?;
        let each = |hash: &ContentHash| match found.get(hash) {
            Some(located) if located.is_here => Ok(*located),
            Some(_) => Err(Problem::new(
                Code::NotFound,
                "these files are in a store that this resource manager does not have; standbys need a --store that they share, and a restore needs the old one",
            )),
            None => Err(not_stored(*hash)),
        };
        hashes.iter().map(each).collect()
    }

    /// As a pack, in the order asked.
    pub async fn read_chunks(
        &self,
        ContentOwner(user): ContentOwner,
        ChunkList { chunks }: ChunkList,
    ) -> Result<Pieces, Problem> {
        Problem::check_limit("chunks", chunks.len(), MAX_LISTED_CHUNKS, "chunks")?;
        check_room_to_stream()?;
        release_permit();
        let mut spans: Vec<(Pack, Range<u64>)> = Vec::new();
        for chunk in self.locate_all(&user, &chunks).await? {
            let end = content_of(&chunk).end;
            match spans.last_mut() {
                Some((pack, span)) if (*pack, span.end) == (chunk.pack, chunk.start) => {
                    span.end = end
                }
                _ => spans.push((chunk.pack, chunk.start..end)),
            }
        }
        self.read_spans(spans).await
    }

    pub(super) async fn read_file(
        &self,
        user: &UserName,
        file: &Entry,
        offset: u64,
    ) -> Result<Pieces, Problem> {
        let offset = offset.min(file.bytes);
        let chunks = self.locate_all(user, &file.chunks[(offset / CHUNK_BYTES) as usize..]).await?;
        let mut spans = Vec::from_iter(chunks.iter().map(|it| (it.pack, content_of(it))));
        spans.iter_mut().take(1).for_each(|(_, span)| span.start += offset % CHUNK_BYTES);
        self.read_spans(spans).await
    }

    /// The first is opened at once, so that a caller who tries again from where a stream broke is told why.
    pub(super) async fn read_spans(
        &self,
        spans: Vec<(Pack, Range<u64>)>,
    ) -> Result<Pieces, Problem> {
        let mut spans = spans.into_iter().filter(|(_, span)| !span.is_empty());
        let Some((pack, span)) = spans.next() else { return Ok(stream::empty().boxed()) };
        let objects = self.content.objects.clone();
        let first = match objects.read(pack, span).await {
            Err(error) if is_not_found(&error) => return Err(self.note_loss(pack).await?),
            first => first.map_err(objects_failed)?,
        };
        let open = move |(pack, span)| {
            let objects = objects.clone();
            async move { objects.read(pack, span).await }
        };
        Ok(first.chain(stream::iter(spans).then(open).try_flatten()).boxed())
    }

    /// As after a restore from a backup that is older than a deletion. The next upload then sends it again.
    async fn note_loss(&self, pack: Pack) -> Result<Problem, Problem> {
        let objects = &self.content.objects;
        objects.check_is_same().await.map_err(objects_failed)?;
        self.store.note_loss(pack).await.map_err(store_failed)?;
        tracing::warn!("the store has lost {}", objects.path_of(pack).map_err(objects_failed)?);
        Ok(Problem::new(Code::NotFound, "the store has lost some of these files; send them again"))
    }
}
