//! Shows how far a transfer has got: as a bar on a terminal, and elsewhere as a line now and then.

use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use creel_client::content::Progress;
use creel_common::content::show_bytes;
use indicatif::{ProgressBar, ProgressStyle};

use crate::output;

const BAR_INTERVAL: Duration = Duration::from_millis(200);
const LINE_INTERVAL: Duration = Duration::from_secs(5);
const BAR: &str = "{msg} {wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}";

/// It is gone once this is dropped.
pub struct ProgressLine(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl ProgressLine {
    pub fn show(doing: String, progress: Arc<Progress>) -> Self {
        let (alive, dropped) = mpsc::channel();
        let draw = move || {
            let (is_terminal, mut bar) = (std::io::stderr().is_terminal(), None);
            let interval = if is_terminal { BAR_INTERVAL } else { LINE_INTERVAL };
            while dropped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                let [done, total] = [&progress.done, &progress.total].map(|it| it.load(Relaxed));
                if !is_terminal {
                    output::note(format_args!(
                        "creel: {doing}: {} of {}",
                        show_bytes(done),
                        show_bytes(total)
                    ));
                    continue;
                }
                let bar = bar.get_or_insert_with(|| {
                    let style = ProgressStyle::with_template(BAR)
                        .unwrap_or_else(|_| ProgressStyle::default_bar());
                    ProgressBar::new(total)
                        .with_style(style)
                        .with_message(doing.escape_debug().to_string())
                });
                bar.set_length(total);
                bar.set_position(done);
            }
            bar.inspect(ProgressBar::finish_and_clear);
        };
        Self(std::thread::Builder::new().spawn(draw).ok().map(|thread| (alive, thread)))
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        if let Some((alive, thread)) = self.0.take() {
            drop(alive);
            let _ = thread.join();
        }
    }
}
