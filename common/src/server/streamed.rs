//! Replies with long lists, which are written a piece at a time as the caller reads them.
//!
//! No thread waits for a slow caller: each piece is a short job of its own on the blocking pool.

use std::collections::VecDeque;
use std::io;

use axum::body::Body;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use serde::Serialize;

use super::respond::written_json;
use super::token_share::Buffered;
use crate::text::problem::Problem;
use crate::wire::Page;

/// A reply that is shorter is sent whole, with its length.
const PIECE_BYTES: usize = 256 << 10;

/// Writes one more item. False if it has none left.
type Step = Box<dyn FnMut(&mut Vec<u8>) -> io::Result<bool> + Send>;

/// A body in any format, made of texts and of items that are written only when their turn comes.
#[derive(Default)]
pub struct Streamed {
    steps: VecDeque<Step>,
    items: usize,
    items_written: usize,
}

impl Streamed {
    pub fn text(self, text: impl Into<Vec<u8>>) -> Self {
        self.each([text.into()].into_iter(), |piece, mut text| {
            piece.append(&mut text);
            Ok(())
        })
    }

    pub fn each<T>(
        mut self,
        mut items: impl ExactSizeIterator<Item = T> + Send + 'static,
        mut write: impl FnMut(&mut Vec<u8>, T) -> io::Result<()> + Send + 'static,
    ) -> Self {
        self.items += items.len();
        self.steps.push_back(Box::new(move |piece| match items.next() {
            Some(item) => write(piece, item).map(|()| true),
            None => Ok(false),
        }));
        self
    }

    /// As JSON, with commas between them.
    pub fn json_items(
        self,
        items: impl ExactSizeIterator<Item: Serialize> + Send + 'static,
    ) -> Self {
        self.each(items.enumerate(), |piece, (at, item)| {
            piece.extend((at > 0).then_some(b','));
            Ok(serde_json::to_writer(piece, &item)?)
        })
    }

    fn next_piece(&mut self) -> io::Result<Vec<u8>> {
        let mut piece = Vec::new();
        while piece.len() < PIECE_BYTES
            && let Some(step) = self.steps.front_mut()
        {
            if step(&mut piece)? {
                self.items_written += 1;
            } else {
                self.steps.pop_front();
            }
        }
        Ok(piece)
    }

    pub fn into_body(mut self) -> Result<Body, Problem> {
        let first = self.next_piece().map_err(Problem::internal)?;
        if self.steps.is_empty() {
            return Ok(first.into());
        }
        // What the rest is made from stays in memory, so its likely size counts against the token.
        let mut held = Buffered::new();
        let _ = held.add(first.len() / self.items_written * self.items);
        let rest = stream::try_unfold((self, held), |(mut rest, held)| async move {
            if rest.steps.is_empty() {
                return io::Result::Ok(None);
            }
            tokio::task::spawn_blocking(move || Ok(Some((rest.next_piece()?, (rest, held)))))
                .await?
        });
        Ok(Body::from_stream(stream::iter([Ok(first)]).chain(rest)))
    }
}

/// A JSON value, some of whose lists are empty and are filled as it is sent.
pub struct StreamedJson {
    so_far: Streamed,
    rest: String,
}

impl StreamedJson {
    pub fn new(outline: &impl Serialize) -> Result<Self, Problem> {
        let rest = serde_json::to_string(outline).map_err(Problem::internal)?;
        Ok(Self { so_far: Streamed::default(), rest })
    }

    /// Fills the next empty list that has this name.
    pub fn list(
        self,
        name: &str,
        items: impl ExactSizeIterator<Item: Serialize> + Send + 'static,
    ) -> Result<Self, Problem> {
        let empty = format!("\"{name}\":[]");
        let missing = || Problem::internal(format_args!("the reply has no empty list {name}"));
        let (head, rest) =
            self.rest.split_at(self.rest.find(&empty).ok_or_else(missing)? + empty.len() - 1);
        Ok(Self { so_far: self.so_far.text(head).json_items(items), rest: rest.to_owned() })
    }

    pub fn into_reply(self) -> Result<Response, Problem> {
        Ok(written_json(self.so_far.text(self.rest).into_body()?))
    }
}

/// For a page whose items can be large.
pub fn page_reply<T: Serialize + Send + 'static>(page: Page<T>) -> Result<Response, Problem> {
    let outline = Page::<()> { items: Vec::new(), next: page.next };
    StreamedJson::new(&outline)?.list("items", page.items.into_iter())?.into_reply()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use axum::body::{HttpBody, to_bytes};
    use futures_util::FutureExt;
    use serde_json::json;

    use super::super::token_share::{LastShare, Shares, acquire_all_permits};
    use super::*;

    #[tokio::test]
    async fn the_text_is_that_of_the_whole_value_and_a_short_one_has_its_length() {
        for count in [0, 1, 2, 100_000] {
            let value =
                |numbers: Vec<u32>| json!({"a": "\"b\":[]", "b": numbers, "c": numbers, "d": []});
            let json = StreamedJson::new(&value(Vec::new())).unwrap();
            let json = json.list("b", 0..count).unwrap().list("c", 0..count).unwrap();
            let body = json.into_reply().unwrap().into_body();
            assert_eq!(body.size_hint().exact().is_some(), count < 100_000);
            let text = to_bytes(body, usize::MAX).await.unwrap();
            assert_eq!(text, value(Vec::from_iter(0..count)).to_string());
        }
    }

    #[tokio::test]
    async fn a_reply_is_written_only_as_it_is_read_and_counts_against_its_token_until_it_is_dropped()
     {
        let made = Arc::new(AtomicUsize::new(0));
        let counter = made.clone();
        let items = (0..1000).map(move |_| {
            counter.fetch_add(1, Relaxed);
            "x".repeat(2 * PIECE_BYTES)
        });
        let slot = Shares::default().enter("token", &LastShare::default(), 9).unwrap();
        let may_call = || slot.run(acquire_all_permits()).now_or_never().unwrap().is_ok();
        let body = slot.run(async { Streamed::default().json_items(items).into_body() }).await;
        let mut pieces = body.unwrap().into_data_stream();
        assert_eq!(pieces.by_ref().take(3).count().await, 3);
        assert_eq!((made.load(Relaxed), may_call()), (3, false));
        drop(pieces);
        assert_eq!((Arc::strong_count(&made), may_call()), (1, true));
    }
}
