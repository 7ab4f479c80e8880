//! The README and `docs/` as tests see them: their pages, their examples, and who runs each.

mod fates;
mod markdown;

pub use fates::{RUN, Runner};
pub use markdown::{Example, examples, pages, repository};

#[cfg(doctest)]
#[doc = include_str!(concat!(env!("OUT_DIR"), "/rust.md"))]
struct RustExamples;
