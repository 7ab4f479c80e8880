//! The CPU's random numbers.

use core::arch::x86_64::{__cpuid, _rdrand64_step};

const HAS_RDRAND: u32 = 1 << 30;
/// Intel advises this many tries for one number.
const TRIES: usize = 10;

/// Ends at once on a CPU that has none, and early on one whose generator has failed.
pub fn numbers() -> impl Iterator<Item = u64> {
    let has_any = __cpuid(1).ecx & HAS_RDRAND != 0;
    let draw = move |_| {
        let mut number = 0;
        // SAFETY: the CPU has the instruction.
        (has_any && unsafe { _rdrand64_step(&mut number) } == 1).then_some(number)
    };
    core::iter::from_fn(move || (0..TRIES).find_map(draw))
}
