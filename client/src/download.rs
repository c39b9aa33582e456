//! Replies that are read a piece at a time: logs, backups and recordings.

use bytes::{Bytes, BytesMut};
use creel_common::wire::LogState;
use parking_lot::Mutex;
use reqwest::{Response, Upgraded, Url};
use tokio::io::AsyncReadExt;

use crate::transport::no_reply;
use crate::{Client, Error};

const PIECE_BYTES: usize = 64 << 10;

/// A container's output, as it arrives.
pub struct Log {
    client: Client,
    url: Url,
    state: LogState,
    source: Source,
}

enum Source {
    Body(Response),
    /// The lock is never taken. It keeps [`Log`] `Sync`.
    Stream(Mutex<Upgraded>),
}

impl Log {
    pub(crate) fn in_body(client: &Client, response: Response) -> Self {
        let header = response.headers().get(LogState::HEADER);
        let state =
            header.and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(LogState::Unknown);
        Self {
            client: client.clone(),
            url: response.url().clone(),
            state,
            source: Source::Body(response),
        }
    }

    pub(crate) async fn in_stream(client: &Client, response: Response) -> Result<Self, Error> {
        let url = response.url().clone();
        let stream = response.upgrade().await.map_err(|error| no_reply(&url, &error))?;
        Ok(Self {
            client: client.clone(),
            url,
            state: LogState::Unknown,
            source: Source::Stream(stream.into()),
        })
    }

    /// As it was when the reply began. A stream does not say.
    pub fn state(&self) -> LogState {
        self.state
    }

    /// `None` at the end.
    pub async fn next_piece(&mut self) -> Result<Option<Bytes>, Error> {
        let Self { client, url, source, .. } = self;
        let read = async {
            match source {
                Source::Body(response) => {
                    response.chunk().await.map_err(|error| no_reply(url, &error))
                }
                Source::Stream(stream) => {
                    let mut piece = BytesMut::with_capacity(PIECE_BYTES);
                    let read = stream.get_mut().read_buf(&mut piece).await;
                    let bytes = read.map_err(|error| no_reply(url, &error))?;
                    Ok((bytes > 0).then(|| piece.freeze()))
                }
            }
        };
        client.unless_replaced(url, read).await?
    }

    /// All of it, in memory.
    pub async fn bytes(mut self) -> Result<Bytes, Error> {
        let mut all = BytesMut::new();
        while let Some(piece) = self.next_piece().await? {
            all.extend_from_slice(&piece);
        }
        Ok(all.freeze())
    }
}

/// A backup, a recording or a stored file, as it arrives.
pub struct Download(pub(crate) Log);

impl Download {
    /// `None` at the end. One that is cut short gives an error.
    pub async fn next_piece(&mut self) -> Result<Option<Bytes>, Error> {
        self.0.next_piece().await
    }

    /// All of it, in memory.
    pub async fn bytes(self) -> Result<Bytes, Error> {
        self.0.bytes().await
    }
}
