//! Where the targets get their bytes from, and how they cut them up.

use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, memfd_create};

/// What the files in a folder of the repository hold whose names end so, in a fixed order.
pub fn files(folder: &str, ending: &str) -> Vec<Vec<u8>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder);
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    paths.retain(|path| path.to_string_lossy().ends_with(ending));
    paths.sort();
    paths.iter().map(|path| std::fs::read(path).expect("reading a sample")).collect()
}

pub fn file_in_memory() -> File {
    memfd_create("input", MemfdFlags::CLOEXEC).expect("memfd_create").into()
}

/// The first `N` bytes, with zeros for those that are missing, and the rest.
pub fn split<const N: usize>(input: &[u8]) -> ([u8; N], &[u8]) {
    let first = std::array::from_fn(|at| input.get(at).copied().unwrap_or(0));
    (first, input.get(N..).unwrap_or_default())
}
