//! Writes a stream. Each function hands its bytes to `out`, in several pieces.

use crate::*;

fn words(words: &[u32], out: &mut impl FnMut(&[u8])) {
    words.iter().for_each(|word| out(&word.to_le_bytes()));
}

/// xl's header, with the text of a config.
pub fn config(config: &[u8], out: &mut impl FnMut(&[u8])) {
    let length = config.len() as u32;
    out(MAGIC);
    words(&[BYTE_ORDER, STREAM_V2, 0, 4 + length, length], out);
    out(config);
}

/// All that comes between that and libxc's first record. `xen` is its major and minor version.
pub fn start(xen: (u16, u16), out: &mut impl FnMut(&[u8])) {
    out(LIBXL_HEADER);
    words(&[0, LIBXC_CONTEXT, 0], out);
    out(LIBXC_MARKER);
    words(&[3_u32.swap_bytes(), 0, 0, X86_HVM, PAGE.ilog2(), xen.0.into(), xen.1.into()], out);
}

pub fn record(kind: u32, body: &[u8], out: &mut impl FnMut(&[u8])) {
    words(&[kind, body.len() as u32], out);
    out(body);
    out(&[0; 8][..body.len().next_multiple_of(8) - body.len()]);
}

/// Follows the records of the CPU's features.
pub fn end_of_static_data(out: &mut impl FnMut(&[u8])) {
    record(STATIC_DATA_END, &[], out);
}

/// `pages` has a page for each of the `frames` that is neither a hole nor zeros.
pub fn pages(frames: &[u64], pages: &[u8], out: &mut impl FnMut(&[u8])) {
    words(
        &[PAGE_DATA, (8 + size_of_val(frames) + pages.len()) as u32, frames.len() as u32, 0],
        out,
    );
    out(&alloc::vec::Vec::from_iter(frames.iter().flat_map(|frame| frame.to_le_bytes())));
    out(pages);
}

pub fn end(out: &mut impl FnMut(&[u8])) {
    words(&[END, 0, END, 0], out);
}
