//! Joins the frames of a stream to a command's terminal or pipes, or to a container's port.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::time::Duration;

use creel_client::session::{FrameWriter, read_frame};
use creel_common::wire::{Frame, MAX_FRAME_BYTES};
use futures_util::FutureExt;
use tokio::io::{
    AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf, duplex, split,
};
use tokio::net::TcpStream;
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::time::sleep;

use crate::supervisor::control::Stream;
use crate::supervisor::set_window_size;

/// Only a write shows that a caller has gone while its input is not being taken, or that its token has ended.
const SIGN_OF_LIFE_INTERVAL: Duration = Duration::from_secs(10);
/// What a command left running may keep its terminal open, so after its exit that is read only until it is quiet.
const QUIET: Duration = Duration::from_millis(50);

type Frames = ReadHalf<DuplexStream>;
type Caller = FrameWriter<WriteHalf<DuplexStream>>;

/// Returns the end for the caller. Its errors are callers that have gone.
fn serve<F>(session: impl FnOnce(Frames, std::sync::Arc<Caller>) -> F) -> DuplexStream
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let (own, callers) = duplex(2 * MAX_FRAME_BYTES);
    let (frames, caller) = split(own);
    let caller = std::sync::Arc::new(FrameWriter::new(caller));
    let session = session(frames, caller.clone());
    tokio::spawn(async move {
        let signs_of_life = async {
            loop {
                sleep(SIGN_OF_LIFE_INTERVAL).await;
                if caller.send(&Frame::Alive).await.is_err() {
                    break;
                }
            }
        };
        tokio::select! {
            _ = session => {}
            () = signs_of_life => {}
        }
    });
    callers
}

/// Returns when the caller has gone. Input that nothing reads any more is dropped.
async fn take_input(
    mut frames: Frames,
    input: impl AsyncWrite + Unpin,
    terminal: Option<OwnedFd>,
) -> io::Result<()> {
    let mut input = Some(input);
    while let Some(frame) = read_frame(&mut frames).await? {
        match (frame, &mut input, &terminal) {
            (Frame::Input(bytes), Some(open), None) if bytes.is_empty() => {
                let _ = open.shutdown().await;
                input = None;
            }
            (Frame::Input(bytes), Some(open), _) => _ = open.write_all(&bytes).await,
            (Frame::Resize(size), _, Some(terminal)) => _ = set_window_size(terminal, size),
            _ => {}
        }
    }
    Ok(())
}

pub fn exec(Stream { mut socket, descriptors }: Stream) -> io::Result<DuplexStream> {
    descriptors.iter().try_for_each(|it| rustix::io::ioctl_fionbio(it, true))?;
    // `None` if its supervisor has gone without a word.
    let exit = async move { socket.read_u8().await.ok() }.shared();
    let (input, output, errors, terminal) = match <[OwnedFd; 3]>::try_from(descriptors) {
        Ok([input, output, errors]) => {
            (input, output, Some(Receiver::from_owned_fd_unchecked(errors)?), None)
        }
        Err(mut only) => {
            let terminal =
                only.pop().ok_or_else(|| io::Error::other("its supervisor sent no terminal"))?;
            (terminal.try_clone()?, terminal.try_clone()?, None, Some(terminal))
        }
    };
    let (input, output) =
        (Sender::from_owned_fd_unchecked(input)?, Receiver::from_owned_fd_unchecked(output)?);
    Ok(serve(move |frames, caller| async move {
        let to_the_end = async {
            match errors {
                Some(errors) => {
                    _ = tokio::try_join!(
                        caller.send_all(output, Frame::Output),
                        caller.send_all(errors, Frame::Errors)
                    )?
                }
                None => show_terminal(output, &caller, exit.clone()).await?,
            }
            match exit.await {
                Some(code) => caller.send(&Frame::Exit(code)).await,
                None => Ok(()),
            }
        };
        tokio::select! {
            gone = take_input(frames, input, terminal) => gone,
            ended = to_the_end => ended,
        }
    }))
}

async fn show_terminal(
    mut terminal: Receiver,
    caller: &Caller,
    exit: impl Future + Clone,
) -> io::Result<()> {
    let mut piece = vec![0; MAX_FRAME_BYTES];
    loop {
        let quiet_after_exit = pin!(exit.clone().then(|_| sleep(QUIET)));
        tokio::select! {
            biased;
            read = terminal.read(&mut piece) => match read {
                Ok(bytes @ 1..) => caller.send(&Frame::Output(piece[..bytes].to_vec())).await?,
                _ => return Ok(()),
            },
            () = quiet_after_exit => return Ok(()),
        }
    }
}

/// A command that could not be started ends as it would in a shell.
pub fn not_started(code: u8, why: String) -> DuplexStream {
    serve(move |_, caller| async move {
        caller.send(&Frame::Errors(format!("creel: {why}\n").into_bytes())).await?;
        caller.send(&Frame::Exit(code)).await
    })
}

/// Each direction ends by itself, and the caller closes the stream once both have.
pub fn forward(connection: TcpStream) -> DuplexStream {
    let _ = connection.set_nodelay(true);
    let (output, input) = connection.into_split();
    serve(move |frames, caller| async move {
        let send = async {
            caller.send_all(output, Frame::Output).await?;
            std::future::pending().await
        };
        tokio::select! {
            gone = take_input(frames, input, None) => gone,
            failed = send => failed,
        }
    })
}
