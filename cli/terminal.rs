//! Joins this process's terminal, or its pipes, to a command in a container.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context, Result};
use creel_client::Client;
use creel_client::session::{FrameWriter, read_frame};
use creel_common::ids::ContainerId;
use creel_common::wire::{ExecQuery, Frame, WindowSize};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::io::AsyncRead;
use tokio::signal::unix::{SignalKind, signal};

use crate::console::Sink;
use crate::stdin;

/// A node says that it is alive several times in this.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct TerminalFlags {
    /// Give it a terminal [default: if stdin and stdout are one here]
    #[arg(short = 't', long)]
    tty: bool,
    /// Give it pipes, and no terminal
    #[arg(short = 'T', long, conflicts_with = "tty")]
    no_tty: bool,
}

/// The terminal passes on every key, Ctrl-C too, until this is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let usual = tcgetattr(io::stdin()).ok()?;
        let mut raw = usual.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Drain, &raw).ok().map(|()| Self(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}

fn window_size() -> WindowSize {
    let size = tcgetwinsize(io::stdin()).or_else(|_| tcgetwinsize(io::stdout())).ok();
    let size = size.map(|it| WindowSize { columns: it.ws_col, rows: it.ws_row });
    size.filter(|it| it.columns > 0).unwrap_or(WindowSize { columns: 80, rows: 24 })
}

/// `None` once the stream has ended, or has been silent for too long.
pub async fn next_frame(stream: &mut (impl AsyncRead + Unpin)) -> Option<Frame> {
    tokio::time::timeout(LONGEST_SILENCE, read_frame(stream)).await.ok()?.ok()?
}

/// Returns the command's exit code. With no words, it is a shell.
pub async fn attach(
    client: &Client,
    id: ContainerId,
    words: &[String],
    flags: &TerminalFlags,
) -> Result<u8> {
    let has_terminal =
        flags.tty || !flags.no_tty && io::stdin().is_terminal() && io::stdout().is_terminal();
    let mut resizes = signal(SignalKind::window_change())?;
    let query = ExecQuery {
        command: (!words.is_empty()).then(|| serde_json::to_string(words)).transpose()?,
        terminal: has_terminal.then(window_size),
        term: std::env::var("TERM").ok().filter(|_| has_terminal),
    };
    let (mut frames, node) = tokio::io::split(client.exec(id, &query).await?);
    let (node, _raw) = (FrameWriter::new(node), has_terminal.then(RawMode::enter));
    // A stream that breaks is for the reader to report, since the exit may still be in it.
    let send_input = async {
        let mut pieces = stdin::read();
        while let Some(piece) = pieces.recv().await {
            if node.send(&Frame::Input(piece.context("cannot read stdin")?)).await.is_err() {
                break;
            }
        }
        let _ = node.send(&Frame::Input(Vec::new())).await;
        std::future::pending().await
    };
    let send_sizes = async {
        while resizes.recv().await.is_some() && has_terminal {
            let _ = node.send(&Frame::Resize(window_size())).await;
        }
        std::future::pending().await
    };
    let (mut stdout, mut stderr) = (Sink::of(io::stdout())?, Sink::of(io::stderr())?);
    let show_output = async {
        loop {
            let lost = || format!("the connection to {id} was lost, and the command is hung up on");
            match next_frame(&mut frames).await.with_context(lost)? {
                Frame::Output(bytes) => stdout.write(&bytes)?,
                Frame::Errors(bytes) => stderr.write(&bytes)?,
                Frame::Exit(code) => return Ok(code),
                _ => {}
            }
        }
    };
    tokio::select! {
        failed = send_input => failed,
        never = send_sizes => never,
        code = show_output => code,
    }
}
