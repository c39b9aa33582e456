//! Bounds the memory that decoding a call may take, whatever its fields are.
//!
//! Two bytes of input can become a whole struct, so a call's size does not bound it. The
//! allocator counts for each thread, and a decoder's input ends once the count is too high.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::marker::PhantomData;

use nix::libc;

use crate::text::problem::{Code, Problem};

/// With the call itself and the allocator's slack, these come to under 8 times its size plus 32 MiB.
const TIMES_ITS_SIZE: usize = 6;
const BYTES_FOR_ANY_CALL: usize = 26 << 20;
/// Of those 32 MiB, what is left once threads, the database and the allocator have had theirs.
const BYTES_TO_WORK_WITH: usize = 22 << 20;
/// A multiple of every size of page.
const BYTES_MOVED_AT_ONCE: usize = 256 << 10;

thread_local! {
    /// Allocated less freed. It wraps, since only differences are read.
    static NET_BYTES: Cell<usize> = const { Cell::new(0) };
    static OPEN_ALLOWANCES: Cell<u32> = const { Cell::new(0) };
}

/// What this thread may still allocate for one call. It binds only under a [`Metered`] allocator.
pub struct Allowance {
    began_at: usize,
    call_bytes: usize,
    bytes: usize,
    on_one_thread: PhantomData<*const ()>,
}

impl Allowance {
    pub fn for_call_of(call_bytes: usize) -> Self {
        OPEN_ALLOWANCES.set(OPEN_ALLOWANCES.get() + 1);
        let bytes = call_bytes * TIMES_ITS_SIZE + BYTES_FOR_ANY_CALL;
        Self { began_at: NET_BYTES.get(), call_bytes, bytes, on_one_thread: PhantomData }
    }

    pub fn is_spent(&self) -> bool {
        self.spent() > self.bytes.cast_signed()
    }

    fn spent(&self) -> isize {
        NET_BYTES.get().wrapping_sub(self.began_at).cast_signed()
    }

    /// What acting on the call may take, beside what it has been decoded to.
    pub fn room_to_act(&self) -> usize {
        (8 * self.call_bytes + BYTES_TO_WORK_WITH).saturating_sub_signed(self.spent())
    }

    pub fn refusal(&self) -> Problem {
        let detail = format!(
            "this call has too many items for its size: reading it would take over {} MiB of memory, \
             and the limit is {TIMES_ITS_SIZE} times its size plus {} MiB; send fewer items in a call",
            self.bytes >> 20,
            BYTES_FOR_ANY_CALL >> 20
        );
        Problem::new(Code::LimitExceeded, detail)
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        OPEN_ALLOWANCES.set(OPEN_ALLOWANCES.get() - 1);
    }
}

/// An allocator that keeps the count for [`Allowance`].
pub struct Metered<A>(pub A);

#[inline]
fn count(allocated: usize, freed: usize) {
    // Allocators round up too, which is most of the cost of a short text.
    let rounded = |bytes: usize| bytes.wrapping_add(15) & !15;
    NET_BYTES.set(NET_BYTES.get().wrapping_add(rounded(allocated)).wrapping_sub(rounded(freed)));
}

// SAFETY: every block comes from `A` and goes back to it with its own layout. The counters have
// no destructor and a constant start, so using them neither allocates nor panics.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Metered<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 0);
        // SAFETY: the caller's promises are passed on.
        unsafe { self.0.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 0);
        // SAFETY: the caller's promises are passed on.
        unsafe { self.0.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(0, layout.size());
        // SAFETY: the caller's promises are passed on.
        unsafe { self.0.dealloc(block, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        count(new_size, layout.size());
        if (2 * BYTES_MOVED_AT_ONCE..new_size).contains(&layout.size()) && OPEN_ALLOWANCES.get() > 0
        {
            // SAFETY: the caller's promises are passed on, and the new size is the larger.
            return unsafe { self.grow_leaving_no_pages(block, layout, new_size) };
        }
        // SAFETY: the caller's promises are passed on.
        unsafe { self.0.realloc(block, layout, new_size) }
    }
}

impl<A: GlobalAlloc> Metered<A> {
    /// The blocks that a long list has outgrown would stay resident, at twice what is counted.
    ///
    /// # Safety
    ///
    /// As for `realloc`, and `new_size` is above the old size.
    #[cold]
    unsafe fn grow_leaving_no_pages(
        &self,
        old: *mut u8,
        layout: Layout,
        new_size: usize,
    ) -> *mut u8 {
        // SAFETY: the caller of `realloc` promises that this size suits this alignment.
        let new =
            unsafe { self.0.alloc(Layout::from_size_align_unchecked(new_size, layout.align())) };
        if new.is_null() {
            return new;
        }
        let mut moved = 0;
        while moved < layout.size() {
            let to_boundary = BYTES_MOVED_AT_ONCE - (old.addr() + moved) % BYTES_MOVED_AT_ONCE;
            let bytes = to_boundary.min(layout.size() - moved);
            // SAFETY: these bytes lie within both blocks, which are distinct. Only whole pages
            // inside the old block are given up, and its content is never read again.
            unsafe {
                new.add(moved).copy_from_nonoverlapping(old.add(moved), bytes);
                if bytes == BYTES_MOVED_AT_ONCE {
                    libc::madvise(old.add(moved).cast(), bytes, libc::MADV_DONTNEED);
                }
            }
            moved += bytes;
        }
        // SAFETY: the caller promises that `A` gave this block for this layout.
        unsafe { self.0.dealloc(old, layout) };
        new
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[global_allocator]
    static ALLOCATOR: Metered<std::alloc::System> = Metered(std::alloc::System);

    #[test]
    fn only_what_this_thread_still_holds_is_counted() {
        let older = black_box(vec![0_u8; 1 << 20]);
        let allowance = Allowance::for_call_of(1 << 20);
        drop(older);
        let elsewhere = std::thread::spawn(|| vec![0_u8; 64 << 20]).join().unwrap();
        let within = black_box(vec![0_u8; 32 << 20]);
        assert!(!allowance.is_spent());
        let beyond = black_box(vec![0_u8; 2 << 20]);
        assert!(allowance.is_spent());
        drop(beyond);
        assert!(!allowance.is_spent());
        drop((within, elsewhere));
    }

    #[test]
    fn a_list_keeps_its_items_as_it_grows() {
        let (_allowance, mut list) = (Allowance::for_call_of(0), Vec::new());
        (0..1_000_000_u32).for_each(|number| list.push([number; 3]));
        assert!(list.into_iter().eq((0..1_000_000).map(|number| [number; 3])));
    }
}
