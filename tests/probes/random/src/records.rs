//! Draws a record of a guest's state that has the right shape, and odd numbers in it.

use alloc::vec;
use alloc::vec::Vec;

use fastrand::Rng;
use nanos::abi::sys;

use crate::arguments::edgy;

/// The type and the size of each part of a PVH guest's context, from Xen's `save.h`.
const PARTS: [(u16, usize); 7] =
    [(2, 1032), (5, 24), (6, 1024), (14, 240), (16, 600), (19, 8), (20, 24)];
const HEADER: u16 = 1;
const MAGIC_AND_VERSION: u64 = 1 << 32 | 0x5438_1286;

pub fn any(rng: &mut Rng) -> (u16, Vec<u8>) {
    let entries = rng.usize(..4);
    let (record, content) = match rng.u8(..8) {
        0 => (sys::XOAR_RECORD_tsc, sparse(rng, 24)),
        1 => (sys::XOAR_RECORD_params, sparse(rng, 8 + 16 * entries)),
        2 => (sys::XOAR_RECORD_cpuid, sparse(rng, 24 * entries)),
        3 => (sys::XOAR_RECORD_msrs, sparse(rng, 16 * entries)),
        4 => (rng.u32(..20), sparse(rng, 64)),
        _ => (sys::XOAR_RECORD_context, context(rng, entries)),
    };
    (record as u16, content)
}

fn context(rng: &mut Rng, parts: usize) -> Vec<u8> {
    let part = |kind: u16, vcpu: u16, content: &[u8]| {
        let size = (content.len() as u32).to_le_bytes();
        [&kind.to_le_bytes()[..], &vcpu.to_le_bytes(), &size, content].concat()
    };
    let mut all = part(HEADER, 0, &[&MAGIC_AND_VERSION.to_le_bytes()[..], &[0; 16]].concat());
    for _ in 0..parts {
        let (kind, size) = PARTS[rng.usize(..PARTS.len())];
        all.extend(part(kind, (rng.u8(..8) == 0).into(), &sparse(rng, size)));
    }
    [all, part(0, 0, &[])].concat()
}

/// Zeros pass most checks, so a few other words reach the later ones.
fn sparse(rng: &mut Rng, bytes: usize) -> Vec<u8> {
    let mut words = vec![0; bytes / 8];
    for _ in 0..rng.usize(..=words.len().min(6)) {
        let index = rng.usize(..words.len());
        words[index] = edgy(rng);
    }
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}
