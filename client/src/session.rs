//! The frames that the streams of `exec` and `forward` carry, for either end.

use std::io::{self, ErrorKind};

use creel_common::wire::{Frame, MAX_FRAME_BYTES};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Mutex;

/// `None` once the other end has closed. It must not be dropped half way.
pub async fn read_frame(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Frame>> {
    let mut header = [0; Frame::HEADER_BYTES];
    match from.read_exact(&mut header).await {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
        read => read?,
    };
    let [kind, size @ ..] = header;
    let malformed = || io::Error::new(ErrorKind::InvalidData, "a frame is malformed");
    let size = Some(u32::from_be_bytes(size) as usize).filter(|size| *size <= MAX_FRAME_BYTES);
    let mut body = vec![0; size.ok_or_else(malformed)?];
    from.read_exact(&mut body).await?;
    Frame::decode(kind, body).map(Some).ok_or_else(malformed)
}

/// Lets several futures write whole frames to one stream.
pub struct FrameWriter<W>(Mutex<W>);

impl<W: AsyncWrite + Unpin> FrameWriter<W> {
    pub fn new(to: W) -> Self {
        Self(Mutex::new(to))
    }

    pub async fn send(&self, frame: &Frame) -> io::Result<()> {
        let mut to = self.0.lock().await;
        to.write_all(&frame.encode()).await?;
        to.flush().await
    }

    /// Sends all that `from` gives, and then an empty frame. Its errors count as its end.
    pub async fn send_all(
        &self,
        mut from: impl AsyncRead + Unpin,
        kind: fn(Vec<u8>) -> Frame,
    ) -> io::Result<()> {
        let mut piece = vec![0; MAX_FRAME_BYTES];
        loop {
            let bytes = from.read(&mut piece).await.unwrap_or(0);
            self.send(&kind(piece[..bytes].to_vec())).await?;
            if bytes == 0 {
                return Ok(());
            }
        }
    }
}
