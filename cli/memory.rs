//! How the binary gets its memory.

use creel_common::server::Metered;
use mimalloc::MiMalloc;

// One thread allocates what another frees, at which the system's allocator is slow.
#[global_allocator]
static ALLOCATOR: Metered<MiMalloc> = Metered(MiMalloc);

// SAFETY: mimalloc declares it so, and it may be called at any time on any thread.
unsafe extern "C" {
    safe fn mi_collect(force: bool);
}

pub fn trim() {
    mi_collect(true);
}

/// Runs before the allocator's own start, which would take a huge page.
#[cfg(target_os = "linux")]
#[used]
// SAFETY: the section lists functions to call before `main`, and this one only makes a system call.
#[unsafe(link_section = ".init_array.00050")]
static BEGIN_WITH_SMALL_PAGES: extern "C" fn() = {
    extern "C" fn begin() {
        creel_common::server::allow_huge_pages(false);
    }
    begin
};
