//! Stdout and stderr while tasks run: their output, notes for the person, and a progress bar.

mod line;
mod sink;

use std::io::{self, ErrorKind, IsTerminal};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use creel_common::task::TaskCounts;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::output;
use line::Line;
pub use line::Origin;
pub use sink::Sink;

/// Pieces of output that may wait for a slow reader. Beyond these, reading from the nodes waits.
const PIECES_IN_HAND: usize = 16;

enum Message {
    /// With no origin, they go to stdout as they are.
    Bytes(Option<Origin>, Vec<u8>, OwnedSemaphorePermit),
    TakeBack(u64, oneshot::Sender<bool>),
    Note(String),
    Progress(TaskCounts),
    Close,
}

/// One thread does all the writing, so a reader that stalls cannot stall the master's heartbeat.
#[derive(Clone)]
pub struct Console {
    messages: mpsc::UnboundedSender<Message>,
    room: Arc<Semaphore>,
}

/// Ends when the console is closed and has written everything, or when it cannot write.
pub type Closed = oneshot::Receiver<Result<()>>;

/// Why a console ended that had not been closed.
pub fn fault(closed: Result<Result<()>, oneshot::error::RecvError>) -> anyhow::Error {
    closed.ok().and_then(Result::err).unwrap_or_else(|| anyhow!("the output is closed"))
}

/// Whether stdout goes to a program or a file, and not to a person or to nowhere.
pub fn is_stdout_kept() -> bool {
    let is_null =
        || Ok::<_, io::Error>(Sink::of(io::stdout())?.is_same_as(&std::fs::metadata("/dev/null")?));
    !io::stdout().is_terminal() && !is_null().unwrap_or(false)
}

impl Console {
    pub fn open() -> Result<(Self, Closed)> {
        let (messages, received) = mpsc::unbounded_channel();
        let (report, closed) = oneshot::channel();
        let screen = Screen::open()?;
        std::thread::Builder::new()
            .name("console".to_owned())
            .spawn(move || report.send(screen.write_all(received)).is_ok())?;
        Ok((Self { messages, room: Arc::new(Semaphore::new(PIECES_IN_HAND)) }, closed))
    }

    /// Writes to stdout, with nothing added.
    pub async fn exact(&self, bytes: Vec<u8>) {
        self.write(None, bytes).await
    }

    /// Writes so that one task's line is not joined to another's.
    pub async fn live(&self, origin: Origin, bytes: Vec<u8>) {
        self.write(Some(origin), bytes).await
    }

    async fn write(&self, origin: Option<Origin>, bytes: Vec<u8>) {
        if !bytes.is_empty()
            && let Ok(permit) = self.room.clone().acquire_owned().await
        {
            self.send(Message::Bytes(origin, bytes, permit));
        }
    }

    /// Removes the last `bytes` from stdout, if that is a file which allows it.
    pub async fn truncate(&self, bytes: u64) -> bool {
        let (reply, replied) = oneshot::channel();
        self.send(Message::TakeBack(bytes, reply));
        replied.await.unwrap_or(false)
    }

    pub fn note(&self, text: impl std::fmt::Display) {
        self.send(Message::Note(format!("creel: {text}")));
    }

    /// Says on stderr whose output comes next.
    pub fn heading(&self, text: &str) {
        self.send(Message::Note(format!("==> {text} <==")));
    }

    pub fn progress(&self, progress: TaskCounts) {
        self.send(Message::Progress(progress));
    }

    pub fn close(&self) {
        self.send(Message::Close);
    }

    fn send(&self, message: Message) {
        // If the thread has gone, `Closed` says why.
        let _ = self.messages.send(message);
    }
}

struct Screen {
    stdout: Sink,
    stderr: Sink,
    line: Line,
    /// `None` where stdout and stderr are one, and so share `line`.
    stdout_line: Option<Line>,
    style: ProgressStyle,
    counts: TaskCounts,
    /// It draws nothing unless stderr is a terminal.
    bar: Option<ProgressBar>,
    /// Work goes on without stderr, but it does not end well.
    stderr_fault: Option<io::Error>,
}

impl Screen {
    fn open() -> Result<Self> {
        let (stdout, stderr) = (Sink::of(io::stdout())?, Sink::of(io::stderr())?);
        let are_one = stdout.is_same_as(stderr.metadata());
        Ok(Self {
            stdout,
            stderr,
            line: Line::new(io::stderr().is_terminal()),
            stdout_line: (!are_one).then(|| Line::new(io::stdout().is_terminal())),
            style: ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?,
            counts: TaskCounts::default(),
            bar: None,
            stderr_fault: None,
        })
    }

    fn write_all(mut self, mut messages: mpsc::UnboundedReceiver<Message>) -> Result<()> {
        let mut result = Ok(());
        while result.is_ok()
            && let Some(message) = messages.blocking_recv()
        {
            match message {
                Message::Bytes(origin, bytes, _room) => result = self.write(origin, bytes),
                Message::TakeBack(bytes, reply) => {
                    let _ = reply.send(self.stdout.truncate(bytes).unwrap_or(false));
                }
                Message::Note(text) => self.note(&text),
                Message::Progress(counts) => {
                    self.counts = counts;
                    self.draw_bar();
                }
                Message::Close => break,
            }
        }
        self.bar.inspect(ProgressBar::finish_and_clear);
        // So that the last note, or the shell's prompt, begins a line.
        let _ = self.stderr.write(self.line.finish());
        result?;
        self.stderr_fault.map_or(Ok(()), Err).context("cannot write to stderr")
    }

    fn write(&mut self, origin: Option<Origin>, bytes: Vec<u8>) -> Result<()> {
        let is_on_stdout = origin.as_ref().is_none_or(|it| it.is_on_stdout);
        let line = self.stdout_line.as_mut().filter(|_| is_on_stdout).unwrap_or(&mut self.line);
        let shown = match &origin {
            Some(origin) => line.render(origin, &bytes),
            None => {
                line.follow(None, &bytes);
                bytes
            }
        };
        // The bar would be drawn over an unfinished line.
        self.bar.take_if(|_| self.line.is_unfinished()).inspect(ProgressBar::finish_and_clear);
        let sink = if is_on_stdout { &mut self.stdout } else { &mut self.stderr };
        let written = match &self.bar {
            Some(bar) => bar.suspend(|| sink.write(&shown)),
            None => sink.write(&shown),
        };
        match written {
            Err(error) if is_on_stdout => return Err(error).context("cannot write to stdout"),
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Err(error.into()),
            Err(error) => self.stderr_fault = Some(error),
            Ok(()) if self.bar.is_none() => self.draw_bar(),
            Ok(()) => {}
        }
        Ok(())
    }

    fn note(&mut self, text: &str) {
        let mut write = || {
            let _ = self.stderr.write(self.line.finish());
            output::note(text);
        };
        match &self.bar {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    fn draw_bar(&mut self) {
        let TaskCounts { total, succeeded, failed, running, .. } = self.counts;
        // One task has the terminal to itself.
        if total > 1 && !self.line.is_unfinished() {
            let new = || ProgressBar::new(total).with_style(self.style.clone());
            let bar = self.bar.get_or_insert_with(new);
            bar.set_message(format!("done, {running} running, {failed} failed"));
            bar.set_position(succeeded + failed);
        }
    }
}
