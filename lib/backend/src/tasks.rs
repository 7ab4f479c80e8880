//! What the bus has yet to look at, in order and each thing once.

use std::collections::{BTreeSet, VecDeque};

use crate::driver::DeviceId;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    /// Watches the backend nodes.
    Watch,
    /// Watches a device's frontend.
    Follow(DeviceId),
    /// Finds the unknown devices of all domains, or of one.
    Scan(Option<u16>),
    /// Brings a device in line with its nodes.
    Visit(DeviceId),
}

#[derive(Default)]
pub struct Tasks {
    order: VecDeque<Task>,
    members: BTreeSet<Task>,
}

impl Tasks {
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    pub fn contains(&self, task: Task) -> bool {
        self.members.contains(&task)
    }

    /// A task that waits already keeps its place.
    pub fn push(&mut self, task: Task) {
        if self.members.insert(task) {
            self.order.push_back(task);
        }
    }

    pub fn pop(&mut self) -> Option<Task> {
        self.order.pop_front().inspect(|task| _ = self.members.remove(task))
    }
}
