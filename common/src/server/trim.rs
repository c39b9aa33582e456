//! Gives freed memory back to the system at once.
//!
//! The allocator keeps it for a second or more, and other threads seldom reuse it. So the steps of a
//! large call, which are on different threads, would each add to its peak.

use std::sync::OnceLock;

static TRIM: OnceLock<fn()> = OnceLock::new();

/// For the binary, which knows its allocator. The first call stands.
pub fn trim_memory_with(trim: fn()) {
    TRIM.get_or_init(|| trim);
}

/// It may take milliseconds, so it is not for a thread that serves others.
pub fn trim_memory() {
    TRIM.get().into_iter().for_each(|trim| trim());
}
