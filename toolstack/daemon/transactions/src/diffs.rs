//! The lists of changes of the latest transactions. They are in memory only: one that a user has
//! yet to decide on can be made again.

use std::collections::VecDeque;

use xoar_api::{Diff, FileChange};

/// One list may take this much memory, and all of them three times as much.
pub const MAX_DIFF_BYTES: usize = 3 << 20;

#[derive(Default)]
pub struct Diffs(VecDeque<(String, Diff)>);

pub fn bytes(change: &FileChange) -> usize {
    size_of::<FileChange>() + change.disk.len() + change.path.len()
}

impl Diffs {
    pub fn get(&self, id: &str) -> Option<Diff> {
        self.0.iter().find(|(own, _)| own == id).map(|(_, diff)| diff.clone())
    }

    pub fn put(&mut self, id: &str, diff: Diff) {
        self.0.retain(|(own, _)| own != id);
        self.0.push_back((id.into(), diff));
        let total =
            |all: &Self| all.0.iter().flat_map(|(_, it)| &it.changes).map(bytes).sum::<usize>();
        while self.0.len() > crate::record::MAX_OVER || total(self) > 3 * MAX_DIFF_BYTES {
            self.0.pop_front();
        }
    }
}
