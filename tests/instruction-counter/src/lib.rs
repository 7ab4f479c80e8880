//! Counts the instructions that a piece of a host test executes, so that the test can hold a cost
//! without asserting a time. It sets the CPU's trap flag, and so needs no performance counter.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::arch::asm;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// The numbers of other guests that [`assert_flat`] compares.
const CROWDS: [u16; 2] = [250, 2000];
/// A lookup in a tree grows with the logarithm, by 1.38 here. A pass over all guests grows by 8.
const TOLERANCE: f64 = 1.5;

thread_local! {
    static STEPS: AtomicU64 = const { AtomicU64::new(0) };
}

/// Leaves the allocator's own steps out of the count, since they depend on what ran before.
struct Uncounted;

#[global_allocator]
static ALLOCATOR: Uncounted = Uncounted;

fn uncounted<T>(work: impl FnOnce() -> T) -> T {
    let before = STEPS.with(|steps| steps.load(SeqCst));
    let result = work();
    STEPS.with(|steps| steps.store(before, SeqCst));
    result
}

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Uncounted {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the caller's own.
        uncounted(|| unsafe { System.alloc(layout) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the contract is the caller's own.
        uncounted(|| unsafe { System.dealloc(memory, layout) })
    }
}

extern "C" fn on_step(_: libc::c_int) {
    STEPS.with(|steps| steps.fetch_add(1, SeqCst));
}

/// The instructions that `work` executes on this thread. Each takes microseconds.
pub fn count(work: &mut impl FnMut()) -> u64 {
    STEPS.with(|steps| steps.store(0, SeqCst));
    // SAFETY: the handler touches only a thread-local number, and Linux runs it without the flag.
    // The assembly restores the stack.
    unsafe {
        libc::signal(libc::SIGTRAP, on_step as *const () as libc::sighandler_t);
        asm!("pushfq", "or qword ptr [rsp], 0x100", "popfq");
    }
    work();
    // SAFETY: the assembly restores the stack.
    unsafe { asm!("pushfq", "and qword ptr [rsp], -0x101", "popfq") };
    STEPS.with(|steps| steps.load(SeqCst))
}

/// Asserts that some work costs about the same in a small crowd and in a large one. `prepare` sets
/// up that many other guests, and returns the work.
#[track_caller]
pub fn assert_flat<Work: FnMut()>(mut prepare: impl FnMut(u16) -> Work) {
    let [few, many] = CROWDS.map(|others| count(&mut prepare(others)));
    println!("{few} instructions beside {} guests, {many} beside {}", CROWDS[0], CROWDS[1]);
    assert!(many as f64 <= few as f64 * TOLERANCE, "the cost grows with the number of guests");
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    #[test]
    #[should_panic = "the cost grows"]
    fn a_pass_over_all_guests_is_noticed() {
        super::assert_flat(|others| move || (0..others).for_each(|guest| _ = black_box(guest)));
    }
}
