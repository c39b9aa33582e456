//! Whose call a task is working on, so that what it uses of a shared thread can be put down to them.

use std::cell::RefCell;

use smol_str::SmolStr;

/// A user's name, whichever token they used. It is empty for nodes, and for a daemon's own work.
pub type CallerName = SmolStr;

tokio::task_local! {
    static CALLER: RefCell<CallerName>;
}

pub fn caller_name() -> CallerName {
    CALLER.try_with(|name| name.borrow().clone()).unwrap_or_default()
}

/// For the rest of the call, once its token has been checked.
pub fn set_caller_name(name: &str) {
    let _ = CALLER.try_with(|known| known.replace(name.into()));
}

pub fn for_caller<F: Future>(name: CallerName, work: F) -> impl Future<Output = F::Output> {
    CALLER.scope(name.into(), work)
}
