//! Lets any number of readers wait for consoles, which all come through one channel.
//!
//! The Console says only that something has happened. One thread then asks it about each console
//! that has readers, and wakes only the readers of those that have changed.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use console_protocol::Output;
use xoar_guests::sync::Monitor;

#[derive(Default)]
struct Progress {
    /// How much the VM had written at the last look, and whether it had ended.
    state: Option<(u64, bool)>,
    changes: u64,
}

/// The consoles that have readers, by their VM's serial number.
#[derive(Default)]
pub struct Followers(Monitor<BTreeMap<u64, Weak<Monitor<Progress>>>>);

/// One reader's interest in a console, until it is dropped.
pub struct Follower(Arc<Monitor<Progress>>);

impl Followers {
    pub fn follow(&self, serial: u64) -> Follower {
        let mut all = self.0.lock();
        Follower(all.get(&serial).and_then(Weak::upgrade).unwrap_or_else(|| {
            all.retain(|_, progress| progress.strong_count() > 0);
            let progress = Arc::default();
            all.insert(serial, Arc::downgrade(&progress));
            progress
        }))
    }

    /// Asks once about each console. With no answer, its readers are woken to find out why.
    pub fn refresh(&self, ask: impl Fn(u64) -> Option<Output>) {
        let all = self.0.lock().clone();
        for (serial, progress) in all {
            let Some(progress) = progress.upgrade() else { continue };
            let state = ask(serial).map(|output| (output.total, output.ended));
            if state.is_none() || state != progress.lock().state {
                progress.update(|old| *old = Progress { state, changes: old.changes + 1 });
            }
        }
    }
}

impl Follower {
    /// A reader takes this count before it reads, so that it misses no change.
    pub fn changes(&self) -> u64 {
        self.0.lock().changes
    }

    /// Returns whether the console has changed since the count `seen`, by the deadline.
    pub fn wait(&self, seen: u64, deadline: Instant) -> bool {
        let changed = |progress: &Progress| (progress.changes != seen).then_some(());
        Instant::now() < deadline && self.0.wait_for(deadline, changed).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::RefCell;

    #[test]
    fn each_console_is_asked_about_once_and_only_its_own_readers_are_woken() {
        let (followers, asked) = (Followers::default(), RefCell::new(Vec::new()));
        let readers = Vec::from_iter((0..300).map(|number| followers.follow(number % 3)));
        drop(followers.follow(7));
        let refresh = |totals: [u64; 3]| {
            followers.refresh(|serial| {
                asked.borrow_mut().push(serial);
                let total = totals[serial as usize];
                Some(Output { position: total, length: 0, total, ended: false })
            });
            Vec::from_iter(readers.iter().map(Follower::changes))
        };
        let (before, after) = (refresh([5, 5, 5]), refresh([5, 9, 5]));
        assert_eq!(*asked.borrow(), [0, 1, 2, 0, 1, 2]);
        assert!((0..300).all(|reader| (before[reader] != after[reader]) == (reader % 3 == 1)));
    }
}
