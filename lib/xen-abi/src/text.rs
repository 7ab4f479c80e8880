//! Text in the ABI's fixed, NUL-terminated fields.

use core::ffi::c_char;

use crate::{Errno, Result};

/// The field's text, up to its NUL or to the first byte that is not UTF-8.
pub fn read(field: &[c_char]) -> &str {
    // SAFETY: `c_char` and `u8` have the same size and no invalid values.
    let bytes = unsafe { core::slice::from_raw_parts(field.as_ptr().cast::<u8>(), field.len()) };
    let text = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
    text.utf8_chunks().next().map_or("", |chunk| chunk.valid())
}

/// A field that holds `text`; `EINVAL` if it does not fit or contains a NUL.
pub fn field<const N: usize>(text: &str) -> Result<[c_char; N]> {
    if text.len() >= N || text.contains('\0') {
        return Err(Errno::EINVAL);
    }
    Ok(core::array::from_fn(|i| text.as_bytes().get(i).map_or(0, |byte| *byte as c_char)))
}
