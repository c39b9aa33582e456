//! Applies an allocate call. A large one goes in pieces, with other callers served between them.

use std::sync::Arc;
use std::time::Duration;

use creel_common::ids::AppId;
use creel_common::lifecycle::Warning;
use creel_common::problem::Problem;
use creel_common::server::trim_memory;
use creel_common::time::Span;
use creel_scheduler::{Allocated, LargeCall, input};

use super::access::AppMaster;
use super::to_completion;
use crate::engine::Term;
use crate::engine::mailboxes::AppMailbox;

/// A call with fewer frees too little to matter.
const PIECES_PER_TRIM: usize = 16;
const WAIT_WHEN_OVERLOADED: Duration = Duration::from_millis(100);

pub async fn apply_call(
    term: &Arc<Term>,
    mailbox: &Arc<AppMailbox>,
    AppMaster { app, attempt }: AppMaster,
    whole: LargeCall,
) -> Result<Vec<Warning>, Problem> {
    let among_others = mailbox.calls.read().await;
    let tried = term.engine.write(move |scheduler| {
        scheduler.check_attempt(app, attempt)?;
        if !whole.more_asks.is_empty() || scheduler.is_large_call(app, &whole.call) {
            return Ok(Err(Box::new(whole)));
        }
        scheduler.apply(input::Allocate { app, call: whole.call }).map(Ok)
    });
    let tried = tried.await??;
    drop(among_others);
    let Allocated { warnings, unjudged } = match tried {
        Ok(applied) if applied.unjudged.is_empty() => return Ok(applied.warnings),
        Ok(applied) => applied,
        Err(call) => {
            let work = Box::pin(apply_in_pieces(term.clone(), app, mailbox.attempt, call));
            alone(term.clone(), mailbox.clone(), app, work).await??
        }
    };
    Box::pin(term.engine.ask(move |it, now| it.warnings_about(app, &unjudged, &warnings, now)))
        .await
}

/// Does `work` to its end, while the application makes no other call and is granted nothing. So what
/// it has checked still holds, and priorities within the call count.
pub async fn alone<T: Send + 'static>(
    term: Arc<Term>,
    mailbox: Arc<AppMailbox>,
    app: AppId,
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T, Problem> {
    to_completion(async move {
        let (_alone, attempt) = (mailbox.calls.write().await, mailbox.attempt);
        let hold = |is_held| {
            term.engine.write(move |it| {
                it.check_attempt(app, Some(attempt))?;
                it.apply(input::HoldGrants { app, is_held })
            })
        };
        hold(true).await??;
        // Only this, or the end of the attempt or the term, lifts the hold. So it must outlive a
        // panic in the work, and a full queue.
        let done = to_completion(async { Ok(work.await) }).await;
        while hold(false).await.is_err() && mailbox.poll(Span::ZERO, |_| ()).await.is_ok() {
            tokio::time::sleep(WAIT_WHEN_OVERLOADED).await;
        }
        done
    })
    .await
}

async fn apply_in_pieces(
    term: Arc<Term>,
    app: AppId,
    attempt: u32,
    call: Box<LargeCall>,
) -> Result<Allocated, Problem> {
    let mut all = Allocated::default();
    let cut = term.engine.ask_at_length(move |it, _| {
        let pieces = it.cut_into_pieces(app, *call)?;
        if pieces.len() > PIECES_PER_TRIM {
            trim_memory();
        }
        Ok::<_, Problem>(pieces)
    });
    let pieces = cut.await??;
    for (at, piece) in pieces.into_iter().enumerate() {
        if (at + 1) % PIECES_PER_TRIM == 0 {
            let _ = tokio::task::spawn_blocking(trim_memory).await;
        }
        let applied = term.engine.write(move |scheduler| {
            scheduler.check_attempt(app, Some(attempt))?;
            // Unpacked here, since the thread that frees its memory is the one to reuse it.
            scheduler.apply(input::Allocate { app, call: piece.into() })
        });
        all.add(applied.await??);
    }
    Ok(all)
}
