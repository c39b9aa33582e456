//! Applies an allocate call. A large one goes in pieces, with other callers served between them.

use std::sync::Arc;

use creel_common::lifecycle::Warning;
use creel_common::problem::Problem;
use creel_common::server::trim_memory;
use creel_scheduler::{Allocated, LargeCall, input};

use super::access::AppMaster;
use super::to_completion;
use crate::engine::Term;
use crate::engine::mailboxes::AppMailbox;

/// A call with fewer frees too little to matter.
const PIECES_PER_TRIM: usize = 16;

pub async fn apply_call(
    term: &Arc<Term>,
    mailbox: &Arc<AppMailbox>,
    master @ AppMaster { app, attempt }: AppMaster,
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
            Box::pin(to_completion(apply_alone(term.clone(), mailbox.clone(), master, call)))
                .await?
        }
    };
    Box::pin(term.engine.ask(move |it, now| it.warnings_about(app, &unjudged, &warnings, now)))
        .await
}

/// Nothing is granted meanwhile, so what was checked still holds, and priorities within the call count.
async fn apply_alone(
    term: Arc<Term>,
    mailbox: Arc<AppMailbox>,
    master @ AppMaster { app, attempt }: AppMaster,
    call: Box<LargeCall>,
) -> Result<Allocated, Problem> {
    let _alone = mailbox.calls.write().await;
    let hold = |is_held| {
        term.engine.write(move |it| {
            it.check_attempt(app, attempt)?;
            it.apply(input::HoldGrants { app, is_held })
        })
    };
    hold(true).await??;
    let applied = apply_in_pieces(&term, master, *call).await;
    hold(false).await??;
    applied
}

async fn apply_in_pieces(
    term: &Term,
    AppMaster { app, attempt }: AppMaster,
    call: LargeCall,
) -> Result<Allocated, Problem> {
    let mut all = Allocated::default();
    let pieces = term.engine.ask_at_length(move |it, _| it.cut_into_pieces(app, call)).await??;
    let count = pieces.len();
    for (at, piece) in pieces.into_iter().enumerate() {
        if count > PIECES_PER_TRIM && (at % PIECES_PER_TRIM == 0 || at + 1 == count) {
            let _ = tokio::task::spawn_blocking(trim_memory).await;
        }
        let applied = term.engine.write(move |scheduler| {
            scheduler.check_attempt(app, attempt)?;
            // Here, since the thread that frees its memory is the one to reuse it.
            scheduler.apply(input::Allocate { app, call: piece.into() })
        });
        all.add(applied.await??);
    }
    Ok(all)
}
